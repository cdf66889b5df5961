//! Backs up one timeline of one etcd, for as long as it runs.
//!
//! Four loops run side by side: one reads the clock, one follows etcd, one writes the log, and one
//! takes, verifies and deletes bases. After a failed append the recorder reads the chain again, and
//! follows etcd from where the stored log ends. So it needs no state but the store's.

mod audit;
mod bases;
mod buffer;
mod follow;
mod handle;
mod upload;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use etcd::Connection;
use etcd::timeline::Timeline;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use self::buffer::Buffer;
pub use self::handle::{Progress, RecorderHandle};
use crate::clock::{Clock, now};
use crate::format::{Fault, Origin};
use crate::layout::{BaseId, Folder};
use crate::log::Addition;
use crate::{Catalog, Chain, ClusterName, Error, Result, Schedule, Store, log, retention};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// Each try at a base reads all of etcd, so its retries are further apart.
const LONGEST_BASE_RETRY: Duration = Duration::from_secs(120);

/// What may change while the recorder runs.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// A later store has to continue the first one.
    pub store: Store,
    pub connection: Arc<Connection>,
    pub schedule: Schedule,
    pub flush_interval: Duration,
    pub retention: Duration,
    /// How often to check that the objects are still there, and to delete the old ones.
    pub audit_interval: Duration,
    /// Each new value asks for one base.
    pub request: Option<String>,
    /// Set while a restore may be reading old objects.
    pub keeps_all: bool,
}

/// The etcd that is backed up.
pub struct Source {
    pub cluster: ClusterName,
    pub owner_id: String,
    /// The ID of the store whose backup this etcd was loaded from.
    pub restored_from: Option<String>,
    pub timeline: Arc<Timeline>,
    /// The recorder stores the oldest revision that its log and its base need. Compaction must not pass them.
    pub log_pin: Arc<AtomicI64>,
    pub base_pin: Arc<AtomicI64>,
}

/// Dropping it stops the recording, after a last try to store what it has.
pub struct Recorder {
    settings: watch::Sender<Settings>,
    handle: RecorderHandle,
}

impl Recorder {
    /// Returns the future that does the work. `on_change` is called when the bases or a failure change.
    pub fn new(
        source: Source,
        settings: Settings,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> (Self, impl Future<Output = ()> + Send + 'static) {
        let (sender, settings) = watch::channel(settings);
        let shared = Arc::new(Shared {
            source,
            settings,
            started: (now(), Instant::now()),
            faults: Mutex::default(),
            clock: Mutex::default(),
            progress: watch::Sender::default(),
            wanted: Mutex::default(),
            wakeup: Notify::new(),
            on_change: Box::new(on_change),
        });
        let handle = RecorderHandle(Arc::clone(&shared));
        let work = async move {
            tokio::select! {
                () = shared.read_clock() => {}
                () = shared.record() => {}
            }
            shared.source.log_pin.store(i64::MAX, Ordering::Relaxed);
            shared.source.base_pin.store(i64::MAX, Ordering::Relaxed);
        };
        (Self { settings: sender, handle }, work)
    }

    pub fn settings(&self) -> Settings {
        self.settings.borrow().clone()
    }

    pub fn update(&self, settings: Settings) {
        self.settings.send_if_modified(|old| std::mem::replace(old, settings) != *old);
    }

    pub fn handle(&self) -> &RecorderHandle {
        &self.handle
    }
}

/// What outlasts a failure.
struct Shared {
    source: Source,
    settings: watch::Receiver<Settings>,
    /// When it started, by both clocks.
    started: (i64, Instant),
    /// The faults that it has found, and may not have been able to store.
    faults: Mutex<HashMap<BaseId, Fault>>,
    clock: Mutex<Clock>,
    progress: watch::Sender<Progress>,
    /// The revision and the second that someone is waiting to see in the log.
    wanted: Mutex<(i64, i64)>,
    /// Makes the upload loop look at once.
    wakeup: Notify,
    on_change: Box<dyn Fn() + Send + Sync>,
}

/// The recording of one chain, until an append fails.
struct Recording<'a> {
    shared: &'a Shared,
    /// `None` once an append has failed or was cancelled.
    chain: tokio::sync::Mutex<Option<Arc<Chain>>>,
    buffer: Mutex<Buffer>,
}

impl Shared {
    fn settings(&self) -> Settings {
        self.settings.borrow().clone()
    }

    async fn stopped(&self) {
        let mut settings = self.settings.clone();
        while settings.changed().await.is_ok() {}
    }

    /// Waits for `pause`, or until the settings change. Returns false once the recorder is dropped.
    async fn pause(&self, pause: Duration) -> bool {
        let mut settings = self.settings.clone();
        settings.mark_unchanged();
        !matches!(timeout(pause, settings.changed()).await, Ok(Err(_)))
    }

    async fn read_clock(&self) {
        loop {
            let fraction = Timestamp::now().subsec_nanosecond().unsigned_abs();
            // A millisecond more, since the timer's clock and the wall clock drift apart.
            sleep(Duration::from_millis(1001) - Duration::from_nanos(fraction.into())).await;
            let (connection, sent) = (self.settings().connection, now());
            if let Ok(revision) = connection.confirmed_revision(&self.source.timeline).await {
                self.clock.lock().add(sent, now(), revision);
                self.wakeup.notify_one();
            }
        }
    }

    async fn record(&self) {
        let (mut pause, mut abandoned, mut room_made) = (FIRST_RETRY, Vec::new(), None::<Instant>);
        self.source.log_pin.store(0, Ordering::Relaxed);
        loop {
            let began = Instant::now();
            let opened = tokio::select! {
                opened = self.open(&abandoned) => opened,
                () = self.stopped() => return,
            };

            let ended = match opened {
                Ok(chain) => {
                    let folder = chain.folder.clone();
                    let ended = Box::pin(Recording::new(self, chain).run()).await;
                    if matches!(ended, Err(Error::Gap(_))) {
                        abandoned.push(folder);
                    }
                    ended
                }
                Err(error) => Err(error),
            };
            let Err(error) = ended else { return };
            // A store that fails must not keep etcd from being compacted.
            self.source.log_pin.store(i64::MAX, Ordering::Relaxed);
            self.source.base_pin.store(i64::MAX, Ordering::Relaxed);
            if began.elapsed() > LONGEST_BASE_RETRY {
                pause = FIRST_RETRY;
            }
            let longest =
                if matches!(error, Error::Gap(_)) { LONGEST_BASE_RETRY } else { LONGEST_RETRY };
            let may_be_full = matches!(error, Error::Unreachable(_) | Error::AccessDenied(_))
                && pause > FIRST_RETRY;
            self.report(|progress| {
                if matches!(error, Error::Gap(_))
                    && !matches!(progress.failure, Some(Error::Gap(_)))
                {
                    progress.gap = Some((Instant::now(), error.clone()));
                }
                progress.failure = Some(error);
            });
            if may_be_full
                && room_made.is_none_or(|it| it.elapsed() >= self.settings().audit_interval)
            {
                room_made = Some(Instant::now());
                // It fails too if the store is down and not full.
                let _ = timeout(LONGEST_RETRY, Box::pin(self.make_room())).await;
            }
            if !self.pause(pause.min(longest)).await {
                return;
            }
            pause = (pause * 2).min(longest);
        }
    }

    /// Returns the chain to go on with. If there is none, it begins one.
    async fn open(&self, abandoned: &[Folder]) -> Result<Chain> {
        let Source { cluster, owner_id, restored_from, timeline, .. } = &self.source;
        let Settings { store, connection, .. } = self.settings();
        let origin = Origin {
            store_id: timeline.store_id.clone(),
            timeline: timeline.id.clone(),
            owner_id: owner_id.clone(),
            key_id: store.keys.id(),
            restored_from: restored_from.clone(),
        };
        let catalog = Catalog::read(&store, cluster).await?;
        let newest = catalog.chains.iter().find(|it| retention::is_own(&origin, &it.origin));
        let can_go_on = |chain: &&Chain| {
            (&chain.origin.timeline, &chain.origin.key_id) == (&origin.timeline, &origin.key_id)
                && !abandoned.contains(&chain.folder)
                && catalog.check_none_newer(chain, true).is_ok()
        };
        if let Some(chain) = newest.filter(can_go_on) {
            return Ok(chain.clone());
        }
        self.report(|progress| progress.chain = None);
        self.report_earlier(&catalog, &origin, None).await?;

        let highest = catalog.folders.iter().filter_map(Folder::number).max().unwrap_or(0);
        let mut folder = Folder::new(cluster, &timeline.id, highest);
        if !catalog.starting.contains(&(folder.clone(), origin.clone())) {
            folder = Folder::new(cluster, &timeline.id, highest.saturating_add(1));
            log::prepare(&store, &folder, &origin).await?;
        }
        // The log begins before the first base, so that it need not catch up after a slow one.
        log::begin(&store, folder, origin, connection.confirmed_revision(timeline).await?).await
    }

    /// Reports the windows of this store's chains other than `current`.
    async fn report_earlier(
        &self,
        catalog: &Catalog,
        origin: &Origin,
        current: Option<&Folder>,
    ) -> Result<()> {
        let mut windows = Vec::new();
        let is_own = |folder: &Folder| {
            folder.has_timeline_of(&Folder::new(&catalog.cluster, &origin.timeline, 0))
        };
        let mut damage =
            catalog.unreadable.iter().find(|it| is_own(&it.folder)).map(|it| it.error.clone());
        for chain in &catalog.chains {
            if Some(&chain.folder) != current && retention::is_own(origin, &chain.origin) {
                let mut chain = chain.clone();
                let (_, missing) = chain.survey(&catalog.store).await?;
                damage = damage.or(missing).or(chain.damage.clone());
                windows.extend(chain.windows());
            }
        }
        self.report(|progress| {
            progress.earlier_windows = Some(windows);
            progress.damage = progress.damage.take().or(damage);
        });
        Ok(())
    }

    /// Keeps the faults of `chain` out of the windows from now on, even if they cannot be stored.
    fn note_faults(&self, chain: &Chain, damage: Option<Error>) {
        *self.faults.lock() =
            chain.bases().iter().filter_map(|base| Some((base.id, base.fault?))).collect();
        self.report(|progress| {
            progress.chain = progress.chain.take().map(|it| self.with_faults(it));
            progress.damage = damage.or(progress.damage.take());
        });
    }

    fn with_faults(&self, mut chain: Arc<Chain>) -> Arc<Chain> {
        let faults = self.faults.lock();
        if chain.bases().iter().any(|base| base.fault.is_none() && faults.contains_key(&base.id)) {
            for base in &mut Arc::make_mut(&mut chain).summary.bases {
                base.fault = base.fault.or(faults.get(&base.id).copied());
            }
        }
        chain
    }

    fn report(&self, change: impl FnOnce(&mut Progress)) {
        let mut is_notable = false;
        self.progress.send_modify(|progress| {
            let before = progress.clone();
            change(progress);
            is_notable = progress.differs_notably(&before);
        });
        if is_notable {
            (self.on_change)();
        }
    }
}

impl<'a> Recording<'a> {
    fn new(shared: &'a Shared, chain: Chain) -> Self {
        let (chain, source) = (Arc::new(chain), &shared.source);
        source.timeline.saw_revision(chain.last.revision);
        source.log_pin.store(chain.last.revision - 1, Ordering::Relaxed);
        shared.report(|progress| progress.chain = Some(shared.with_faults(Arc::clone(&chain))));
        let buffer = Mutex::new(Buffer::after(&chain));
        Self { shared, chain: tokio::sync::Mutex::new(Some(chain)), buffer }
    }

    /// Succeeds only once the recorder is dropped.
    async fn run(self) -> Result<()> {
        let recording = async {
            let ended = tokio::select! {
                error = self.follow() => Err(error),
                error = self.maintain() => Err(error),
                () = self.shared.stopped() => Ok(()),
            };
            // What etcd has already sent may be all that is left of it.
            self.buffer.lock().is_closed = true;
            self.shared.wakeup.notify_one();
            Ok(ended)
        };
        let (ended, ()) = tokio::try_join!(recording, self.upload())?;
        ended
    }

    /// The chain as it is stored, once no append is under way.
    async fn chain(&self) -> Result<Arc<Chain>> {
        self.chain.lock().await.clone().ok_or_else(broken)
    }

    /// Appends what `addition` makes of the chain as it is then, if anything.
    async fn append(
        &self,
        addition: impl FnOnce(&Chain) -> Option<Addition>,
    ) -> Result<Arc<Chain>> {
        let mut current = self.chain.lock().await;
        let old = current.clone().ok_or_else(broken)?;
        let Some(addition) = addition(&old) else { return Ok(old) };
        *current = None;
        let new = Arc::new(log::append(&self.shared.settings().store, &old, addition).await?);
        self.shared.clock.lock().forget_before(new.last.last_mark.map_or(0, |mark| mark.until));
        self.shared.source.log_pin.store(new.last.revision - 1, Ordering::Relaxed);
        self.shared.report(|progress| {
            progress.chain = Some(self.shared.with_faults(Arc::clone(&new)));
            progress.failure = None;
        });
        Ok(Arc::clone(current.insert(new)))
    }
}

fn broken() -> Error {
    Error::Unreachable("a write to the store has failed".to_owned())
}
