//! Decides what is no longer needed. Pure. `cutoff` is the oldest second that has to stay recoverable.

use crate::Chain;

use crate::format::{Base, Origin, Summary};
use crate::layout::Name;
use crate::listing::Listing;

/// No base takes this long, so one that no chain lists by then was given up.
const ABANDONED_AFTER: i64 = 24 * 3600;

fn is_good(base: &Base) -> bool {
    base.verified.is_some() && base.fault.is_none()
}

/// The summary without the bases that a later, verified one has replaced for all times since `cutoff`.
pub(crate) fn trimmed(summary: &Summary, cutoff: i64) -> Summary {
    let mut summary = summary.clone();
    let oldest = summary.bases.iter().rposition(|base| base.time <= cutoff && is_good(base));
    if let Some(index) = oldest.filter(|index| *index > 0) {
        summary.bases.drain(..index);
        let start = summary.bases.first().map_or(0, |base| base.time);
        summary.spans.retain(|span| span.until >= start);
    }
    summary
}

/// The objects of `chain` that it does not need.
pub(crate) fn garbage(chain: &Chain, listing: &Listing, now: i64) -> Vec<Name> {
    let (Some(oldest), Some(newest)) = (chain.bases().first(), chain.bases().last()) else {
        return Vec::new();
    };
    let first_needed = oldest.first_segment.min(chain.last.summary_at);
    let segments =
        listing.segments.iter().take_while(|it| **it < first_needed).map(|it| Name::Segment(*it));
    let is_unneeded = |name: &Name, modified: i64| match name {
        Name::Head | Name::Segment(_) => false,
        // A base that is not listed may be one that another process is about to add.
        Name::Index(id) | Name::Part(id, _) => {
            chain.bases().iter().all(|base| base.id != *id)
                && (id.revision < newest.revision() || modified < now - ABANDONED_AFTER)
        }
    };
    let others = listing.others.iter().filter(|(name, modified)| is_unneeded(name, **modified));
    segments.chain(others.map(|(name, _)| *name)).collect()
}

/// Whether both are backups of one store by one operator.
pub(crate) fn is_own(current: &Origin, other: &Origin) -> bool {
    (&current.store_id, &current.owner_id) == (&other.store_id, &other.owner_id)
}

/// Whether `old` holds nothing from after `cutoff`. `all` are the cluster's chains.
pub(crate) fn is_expired(old: &Chain, current: &Chain, all: &[Chain], cutoff: i64) -> bool {
    // A chain of an idle etcd is not written, and still serves until the next one begins.
    let is_successor = |chain: &Chain| {
        is_own(&current.origin, &chain.origin)
            && chain.folder.number() > old.folder.number()
            && chain.summary.began <= cutoff
    };
    old.folder.number() < current.folder.number()
        && old.written() <= cutoff
        && is_own(&current.origin, &old.origin)
        && current.bases().last().is_some_and(is_good)
        && all.iter().any(is_successor)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::chain::tests::{chain, listing};
    use crate::format::Fault;

    #[test]
    fn an_old_chain_stays_for_the_retention_after_the_next_one_began() {
        let (idle, current) = (chain(1, &[10], 20), chain(2, &[500], 900));
        let all = [current.clone(), idle.clone()];
        assert!(!is_expired(&idle, &current, &all, 499));
        assert!(is_expired(&idle, &current, &all, 500));
        assert!(!is_expired(&current, &current, &all, 1000));

        let mut unverified = current.clone();
        unverified.summary.bases[0].verified = None;
        assert!(!is_expired(&idle, &unverified, &all, 1000));
        for edit in
            [|it: &mut Origin| it.store_id.push('x'), |it: &mut Origin| it.owner_id.push('x')]
        {
            let mut foreign = idle.clone();
            edit(&mut foreign.origin);
            assert!(!is_expired(&foreign, &current, &all, 1000));
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn every_second_since_the_cutoff_and_the_newest_verified_base_stay(
            bases in prop::collection::btree_map(1..90_i64, 0..4_u8, 1..8),
            cutoff in 0..120_i64,
        ) {
            let mut before = chain(1, &Vec::from_iter(bases.keys().copied()), 100);
            before.last.summary_at = before.sequence;
            for (base, state) in before.summary.bases.iter_mut().zip(bases.values()) {
                base.verified.take_if(|_| *state == 0);
                base.fault = (*state == 1).then_some(Fault::Damaged);
            }
            let mut listing = listing(&before);
            let mut after = Chain { summary: trimmed(&before.summary, cutoff), ..before.clone() };
            for name in garbage(&after, &listing, i64::MAX) {
                listing.others.remove(&name);
                listing.segments.retain(|it| Name::Segment(*it) != name);
            }
            prop_assert_eq!(after.mark_missing(&listing), None);
            let has = |chain: &Chain, second| chain.windows().iter().any(|it| (it.from..=it.until).contains(&second));
            prop_assert!((cutoff..=100).all(|second| has(&before, second) == has(&after, second)));
            let newest = |chain: &Chain| chain.bases().iter().rfind(|it| is_good(it)).cloned();
            prop_assert_eq!(newest(&before), newest(&after));
            let outdated = after.bases().iter().skip(1).filter(|it| it.time <= cutoff && is_good(it));
            prop_assert_eq!(outdated.count(), 0);
        }
    }
}
