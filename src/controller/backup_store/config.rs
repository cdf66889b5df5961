//! Reads a store's spec and Secrets, and checks them against what the operator allows.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use api::{BackupStoreSpec, Problem, Reason};
use backup::{Credentials, Keys, Location, S3Options, Store};

use super::{StoreScope, explain};
use crate::backups::OpenStore;
use crate::runtime::Outcome;
use crate::secret::Contents;
use crate::settings::Settings;

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";
const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";
const IDENTITY: &str = "identity";

#[derive(PartialEq)]
pub struct Config {
    location: Location,
    s3: Option<S3Options>,
    pub keys: Keys,
}

pub async fn read(scope: &mut StoreScope<'_>) -> Outcome<Config> {
    let object = Arc::clone(&scope.object);
    let spec = &object.spec;
    let location =
        Location::parse(&spec.url).map_err(|fault| Problem::invalid_field("spec.url", fault))?;
    let s3 = match location {
        Location::S3 { .. } => Some(s3_options(scope, spec).await?),
        Location::Folder(_) => None,
    };
    let mut keys = Keys::default();
    if let Some(reference) = &spec.encryption_secret_ref {
        let secret = scope.input_secret("spec.encryptionSecretRef", &reference.name).await??;
        let contents = Contents(&secret);
        let missing = || {
            contents.invalid(format!(
                "it has no {IDENTITY}; put the file that `age-keygen` writes there"
            ))
        };
        let file = contents.bytes(IDENTITY).ok_or_else(missing)?;
        keys =
            Keys::parse(file).map_err(|fault| contents.invalid(format!("{IDENTITY}: {fault}")))?;
    }
    Ok(Config { location, s3, keys })
}

async fn s3_options(scope: &mut StoreScope<'_>, spec: &BackupStoreSpec) -> Outcome<S3Options> {
    let (endpoint, region) = (spec.endpoint.clone(), spec.region.trim().to_owned());
    let Some(reference) = &spec.credentials_secret_ref else {
        if !spec.ambient_credentials || !scope.context.settings.allow_ambient_credentials {
            let fault = "it has to be true, and the operator has to run with --allow-ambient-credentials; or use spec.credentialsSecretRef";
            return Err(Problem::invalid_field("spec.ambientCredentials", fault).into());
        }
        return Ok(S3Options { endpoint, region, credentials: Credentials::Ambient, ca: None });
    };
    let secret = scope.input_secret("spec.credentialsSecretRef", &reference.name).await??;
    let contents = Contents(&secret);
    let value = |key: &str| {
        Ok::<_, Problem>(contents.line(key)?.map(|it| it.trim_start_matches('\u{feff}').trim()))
    };
    let pair = contents.pair((KEY_ID, value(KEY_ID)?), (SECRET_KEY, value(SECRET_KEY)?))?;
    let (id, secret) = pair.ok_or_else(|| {
        contents.invalid(format!("it has neither {KEY_ID} nor {SECRET_KEY}; add both"))
    })?;
    let credentials = Credentials::Keys {
        id: id.to_owned(),
        secret: secret.into(),
        token: value(SESSION_TOKEN)?.map(Into::into),
    };
    if !credentials.is_well_formed() {
        return Err(contents
            .invalid("a key is not one line of ASCII text; encode it in base64 only once")
            .into());
    }
    let ca = contents.trust()?.map(|bundle| bundle.to_pem().into_bytes());
    Ok(S3Options { endpoint, region, credentials, ca })
}

impl Config {
    pub fn open(&self, settings: &Settings) -> Result<OpenStore, Problem> {
        let location = match &self.location {
            Location::Folder(path) => {
                Location::Folder(make_folder(path, settings.backup_dir.as_deref())?)
            }
            bucket => bucket.clone(),
        };
        let store = Store::open(location, self.s3.as_ref(), self.keys.clone())
            .map_err(|it| explain(&it))?;
        let is_shared = self.s3.as_ref().is_none_or(|it| it.credentials == Credentials::Ambient);
        Ok(OpenStore { store, is_shared, is_probed: false, problem: None })
    }
}

/// Creates `path` if it lies under `allowed`, also once links are followed.
fn make_folder(path: &Path, allowed: Option<&Path>) -> Result<PathBuf, Problem> {
    let invalid = |fault: String| Problem::invalid_field("spec.url", fault);
    let allowed = allowed
        .ok_or_else(|| invalid("a folder needs an operator that runs with --backup-dir".into()))?;
    let failed = |error: std::io::Error| {
        let is_denied =
            matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem);
        let reason = if is_denied { Reason::AccessDenied } else { Reason::Unreachable };
        reason.because(format!(
            "cannot create {}: {error}; check the volume at --backup-dir",
            path.display()
        ))
    };
    let outside = || {
        invalid(format!(
            "the folder has to be under the operator's --backup-dir, {}",
            allowed.display()
        ))
    };
    let root = allowed.canonicalize().map_err(failed)?;
    let existing = path.ancestors().find_map(|it| it.canonicalize().ok());
    if !existing.is_some_and(|it| it.starts_with(&root)) {
        return Err(outside());
    }
    // Backups hold every tenant's keys, so only the operator's user and group may enter.
    let mut builder = std::fs::DirBuilder::new();
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o770)
        .recursive(true)
        .create(path)
        .map_err(failed)?;
    Some(path.canonicalize().map_err(failed)?)
        .filter(|it| it.starts_with(&root))
        .ok_or_else(outside)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_made_only_under_the_allowed_one() {
        let temp = tempfile::tempdir().unwrap();
        let [allowed, other] = ["backups", "backups2"].map(|name| temp.path().join(name));
        [&allowed, &other].iter().for_each(|it| std::fs::create_dir(it).unwrap());
        std::os::unix::fs::symlink(&other, allowed.join("link")).unwrap();
        assert!(make_folder(&allowed.join("a/b"), Some(&allowed)).unwrap().is_dir());
        for outside in [other.join("a"), allowed.join("link/a")] {
            assert_eq!(
                make_folder(&outside, Some(&allowed)).unwrap_err().reason,
                Reason::InvalidSpec
            );
        }
        assert!(make_folder(&allowed, None).unwrap_err().message.contains("--backup-dir"));
        assert_eq!(other.read_dir().unwrap().count(), 0);
    }
}
