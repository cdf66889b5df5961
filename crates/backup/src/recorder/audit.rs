//! Checks that a chain's objects are still there, and deletes those that retention lets go.

use super::{Recording, Shared};
use crate::clock::now;
use crate::format::{Base, Fault, Head, HeadState, Origin, Summary};
use crate::layout::{Folder, Name};
use crate::listing::Listing;
use crate::{Catalog, Chain, Error, Result, Store, log, retention};

impl Recording<'_> {
    /// Returns how many objects the chain has. `before` was stored before the listing, which has to show all of it.
    pub(super) async fn audit(&self, before: &Chain) -> Result<usize> {
        let (shared, store) = (self.shared, self.shared.settings().store);
        let listing = Listing::read(&store, &before.folder).await?;
        let mut surveyed = before.clone();
        surveyed.mark_missing(&listing);
        if let Some(cutoff) = shared.cutoff() {
            surveyed.summary = retention::trimmed(&surveyed.summary, cutoff);
        }
        // Damage to a base that is no longer kept is of no interest.
        let mut kept = before.clone();
        kept.summary.bases.drain(..before.bases().len() - surveyed.bases().len());
        if let Some(damage) = kept.mark_missing(&listing) {
            // Reported first, since a store that has lost objects may not take the next one.
            shared.note_faults(&kept, Some(damage));
        }
        let record = |summary: &mut Summary, _: &Chain| {
            summary
                .spans
                .retain(|span| surveyed.bases().first().is_none_or(|it| it.time <= span.until));
            summary.bases.clone_from(&surveyed.summary.bases);
        };
        let chain = self.edit(record).await?;

        let mut catalog = Catalog::read(&store, chain.cluster()).await?;
        let reads_back = |it: &Chain| {
            it.folder == chain.folder && it.sequence >= chain.sequence && it.damage.is_none()
        };
        if !catalog.chains.iter().any(reads_back) {
            let unreadable = catalog.unreadable.iter().find(|it| it.name() == chain.name());
            let missing = || Error::damaged(chain.folder.path_of(&Name::Head), "is missing");
            let damage = unreadable.map_or_else(missing, |it| it.error.clone());
            shared.report(|progress| progress.damage = Some(damage.clone()));
            *self.chain.lock().await = None;
            return Err(damage);
        }
        // On an idle etcd no append would show that an earlier failure is over.
        if chain.last.revision >= shared.source.timeline.reached().revision {
            shared.report(|progress| progress.failure = None);
        }
        let (all, cutoff) = (catalog.chains.clone(), shared.cutoff());
        let is_expired =
            |old: &mut Chain| cutoff.is_some_and(|it| retention::is_expired(old, &chain, &all, it));
        let expired: Vec<Chain> = catalog.chains.extract_if(.., is_expired).collect();
        shared.report_earlier(&catalog, &chain.origin, Some(&chain.folder)).await?;
        if cutoff.is_some() {
            let garbage = retention::garbage(&chain, &listing, now());
            store.delete_from(&chain.folder, &garbage).await?;
            let mut unused: Vec<_> = catalog.starting.into_iter().chain(catalog.expired).collect();
            unused.retain(|(folder, origin)| {
                retention::is_own(&chain.origin, origin) && folder.number() < chain.folder.number()
            });
            unused.extend(expired.into_iter().map(|old| (old.folder, old.origin)));
            for (folder, origin) in unused {
                delete_chain(&store, &folder, origin).await?;
            }
        }
        Ok(listing.count())
    }
}

impl Shared {
    /// The oldest second that has to stay recoverable. `None` while nothing may be deleted.
    fn cutoff(&self) -> Option<i64> {
        let (settings, (second, instant)) = (self.settings(), self.started);
        // A wall clock that jumps ahead must not make every base look old.
        let now = now().min(second.saturating_add_unsigned(instant.elapsed().as_secs() + 1));
        (!settings.keeps_all).then(|| now.saturating_sub_unsigned(settings.retention.as_secs()))
    }

    /// Deletes the parts of the bases that retention lets go, and writes nothing.
    ///
    /// The audit records a deletion before it makes it, which a full store does not allow.
    pub(super) async fn make_room(&self) -> Result<()> {
        let (store, current) = (self.settings().store, self.progress.borrow().chain.clone());
        let Some((current, cutoff)) = current.zip(self.cutoff()) else { return Ok(()) };
        let mut current = Chain::clone(&current);
        current.survey(&store).await?;
        let dropped =
            current.bases().len() - retention::trimmed(&current.summary, cutoff).bases.len();
        for base in &mut current.summary.bases[..dropped] {
            base.fault.get_or_insert(Fault::Damaged);
        }
        self.note_faults(&current, None);
        delete_parts(&store, &current.folder, &current.bases()[..dropped]).await?;
        let all = Catalog::read(&store, current.cluster()).await?.chains;
        for old in &all {
            if retention::is_expired(old, &current, &all, cutoff) {
                delete_parts(&store, &old.folder, old.bases()).await?;
            }
        }
        Ok(())
    }
}

async fn delete_parts(store: &Store, folder: &Folder, bases: &[Base]) -> Result<()> {
    let mut names: Vec<Name> = Listing::read(store, folder).await?.others.into_keys().collect();
    names.retain(
        |name| matches!(name, Name::Part(id, _) if bases.iter().any(|base| base.id == *id)),
    );
    store.delete_from(folder, &names).await
}

/// The head is marked first and deleted last, so that a chain that is half deleted does not look damaged.
async fn delete_chain(store: &Store, folder: &Folder, origin: Origin) -> Result<()> {
    log::set_head(store, folder, Head { origin, state: HeadState::Expired }).await?;
    let Listing { segments, others, .. } = Listing::read(store, folder).await?;
    let mut names: Vec<Name> = others.into_keys().filter(|name| *name != Name::Head).collect();
    names.extend(segments.into_iter().map(Name::Segment));
    store.delete_from(folder, &names).await?;
    store.delete_from(folder, &[Name::Head]).await
}
