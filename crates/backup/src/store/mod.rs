//! The calls to an object store. Each has a deadline, and no error quotes what the server sent.

mod location;

use std::error::Error as _;
use std::iter::successors;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};

pub use self::location::{Credentials, Location, S3Options};
use crate::layout::{Folder, Name};
use crate::{Error, Keys, Result};

/// No namespace has an underscore, so this is no cluster's folder.
const PROBE_FOLDER: &str = "_probe";

/// A bucket or a folder, with the keys of its backups. Clones share their connections.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// The location and the endpoint.
    place: Arc<(Location, Option<String>)>,
    pub(crate) keys: Keys,
    has_failed: Arc<AtomicBool>,
    /// Each probe uses one name, so that a store that refuses deletes does not fill up with them.
    probe_id: uuid::Uuid,
}

/// Equal only to its clones.
impl PartialEq for Store {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.place, &other.place)
    }
}

impl Store {
    /// `s3` is needed for a bucket. A folder has to exist.
    pub fn open(location: Location, s3: Option<&S3Options>, keys: Keys) -> Result<Self> {
        let objects = match (&location, s3) {
            (Location::Folder(path), _) => location::open_folder(path)?,
            (Location::S3 { bucket, path }, Some(s3)) => location::open_bucket(bucket, path, s3)?,
            (Location::S3 { .. }, None) => {
                return Err(Error::Invalid("it needs credentials".into()));
            }
        };
        let place = Arc::new((location, s3.and_then(|it| it.endpoint.clone())));
        Ok(Self {
            objects,
            place,
            keys,
            has_failed: Arc::default(),
            probe_id: uuid::Uuid::new_v4(),
        })
    }

    /// Whether a chain that was begun with `other` can go on with this store.
    pub fn continues(&self, other: &Self) -> bool {
        self.place == other.place && self.keys.id() == other.keys.id()
    }

    /// Whether a call has failed since the last probe began.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Tries every kind of call that backups need, on an object of its own.
    pub async fn probe(&self) -> Result<()> {
        self.has_failed.store(false, Ordering::Relaxed);
        let folder = Path::from(PROBE_FOLDER);
        let path = folder.clone().join(self.probe_id.to_string());
        let content = Bytes::from_static(b"etcdetcetc tries this store");
        self.overwrite(&path, content.clone().into()).await?;
        let tried = async {
            let lacks = |what: &str| Err(Error::Invalid(format!("the server {what}")));
            match self.create(&path, content.clone().into()).await {
                Err(Error::Conflict) => {}
                Err(error) => return Err(error),
                Ok(()) => {
                    return lacks(
                        "ignores If-None-Match, so two operators could overwrite each other's backups; upgrade it, or use another",
                    );
                }
            }
            if self.read(&path, 1..8).await?.map(|(bytes, _)| bytes) != Some(content.slice(1..8)) {
                return lacks("does not return what was just written; use another");
            }
            let listed: Vec<ObjectMeta> = self.list(&folder).try_collect().await?;
            if listed.iter().all(|object| object.location != path) {
                return lacks("does not list what was just written; use another");
            }
            Ok(())
        };
        let tried = tried.await;
        tried.and(self.delete(vec![path]).await)
    }

    /// Tries the credentials, and writes nothing.
    pub async fn check_access(&self) -> Result<()> {
        self.folders(&Path::from(PROBE_FOLDER)).await.map(drop)
    }

    /// Fails with `Conflict` if the object exists.
    pub(crate) async fn create(&self, path: &Path, content: PutPayload) -> Result<()> {
        match self.objects.put_opts(path, content, PutMode::Create.into()).await {
            Ok(_) => Ok(()),
            Err(object_store::Error::AlreadyExists { .. }) => Err(Error::Conflict),
            Err(error) => Err(self.failed("write to the store", &error)),
        }
    }

    pub(crate) async fn overwrite(&self, path: &Path, content: PutPayload) -> Result<()> {
        let written = self.objects.put(path, content).await;
        written.map(drop).map_err(|error| self.failed("write to the store", &error))
    }

    /// As much of `range` as the object has, and the object's size. `None` if it does not exist.
    pub(crate) async fn read(
        &self,
        path: &Path,
        range: Range<u64>,
    ) -> Result<Option<(Bytes, u64)>> {
        let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
        let read = async {
            let reply = self.objects.get_opts(path, options).await?;
            let size = reply.meta.size;
            Ok((reply.bytes().await?, size))
        };
        match read.await {
            Ok(found) => Ok(Some(found)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            // A range that begins past the end gives an error like any other.
            Err(error) => match self.objects.head(path).await {
                Ok(object) if object.size <= range.start => Ok(Some((Bytes::new(), object.size))),
                _ => Err(self.failed("read from the store", &error)),
            },
        }
    }

    /// Every object under `folder`, in no order.
    pub(crate) fn list(&self, folder: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        let store = self.clone();
        let listing = self.objects.list(Some(folder));
        listing.map_err(move |error| store.failed("list the store", &error)).boxed()
    }

    /// The names of the folders directly in `folder`.
    pub(crate) async fn folders(&self, folder: &Path) -> Result<Vec<String>> {
        let listed = self.objects.list_with_delimiter(Some(folder)).await;
        let listed = listed.map_err(|error| self.failed("list the store", &error))?;
        Ok(listed.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
    }

    pub(crate) async fn delete_from(&self, folder: &Folder, names: &[Name]) -> Result<()> {
        const BATCH: usize = 1000;
        for batch in names.chunks(BATCH) {
            self.delete(batch.iter().map(|name| folder.path_of(name)).collect()).await?;
        }
        Ok(())
    }

    async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let mut deletions = self.objects.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(outcome) = deletions.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failed("delete from the store", &error)),
            }
        }
        Ok(())
    }

    fn failed(&self, action: &str, error: &object_store::Error) -> Error {
        self.has_failed.store(true, Ordering::Relaxed);
        explain(action, error)
    }
}

/// Of an S3 server's reply it keeps the status and the code. The rest can repeat the request's credentials.
fn explain(action: &str, error: &object_store::Error) -> Error {
    use object_store::Error::{PermissionDenied, Unauthenticated};
    let root = successors(error.source(), |&cause| cause.source()).last();
    let text = root.map_or_else(|| error.to_string(), ToString::to_string);
    let word_after = |mark: &str| {
        let rest = text.split_once(mark)?.1;
        rest.split(|c: char| !c.is_ascii_alphanumeric()).next().filter(|word| word.len() <= 64)
    };
    let (status, code) = (word_after("status code: "), word_after("<Code>"));
    let cause = match (status, code) {
        (None, None) => text.chars().take(200).collect(),
        _ => format!("it answers {}", Vec::from_iter(status.into_iter().chain(code)).join(" ")),
    };
    let message = format!("cannot {action}: {cause}");
    let is_forbidden_file =
        root.and_then(|it| it.downcast_ref::<std::io::Error>()).is_some_and(|it| {
            use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
            matches!(it.kind(), PermissionDenied | ReadOnlyFilesystem)
        });
    if matches!(error, PermissionDenied { .. } | Unauthenticated { .. })
        || matches!(status, Some("401" | "403"))
        || is_forbidden_file
    {
        Error::AccessDenied(message)
    } else {
        Error::Unreachable(message)
    }
}
