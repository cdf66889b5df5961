//! `etcdetcetc backup verify`: reads every object back.

use super::arguments::Selection;
use super::{catalogs, print, progress};
use crate::error::Error;

pub async fn run(selection: &Selection) -> Result<(), Error> {
    let (store, mut damaged) = (selection.store.open()?, 0);
    let mut report = |name: String, damage: &[backup::Error]| {
        damaged += usize::from(!damage.is_empty());
        if damage.is_empty() {
            print(format!("{name}: whole"))?;
        }
        damage.iter().try_for_each(|error| print(format!("{name}: damaged: {error}")))
    };
    for catalog in catalogs(&store, selection.cluster.as_ref()).await? {
        for unreadable in &catalog.unreadable {
            report(
                format!("{}/{}", catalog.cluster, unreadable.name()),
                std::slice::from_ref(&unreadable.error),
            )?;
        }
        for chain in catalog.chains.iter().rev().filter(|it| !it.bases().is_empty()) {
            let bar = progress(
                &format!("Verifying {}", catalog.cluster),
                "bases",
                Some(chain.bases().len() as u64),
            );
            let damage = backup::verify_chain(&store, chain, || bar.inc(1)).await?;
            drop(bar);
            if !damage.is_empty() || catalog.unreadable.iter().all(|it| it.name() != chain.name()) {
                report(format!("{}/{}", catalog.cluster, chain.name()), &damage)?;
            }
        }
    }
    match damaged {
        0 => Ok(()),
        count => Err(Error(format!(
            "damaged backups: {count}; `etcdetcetc backup list` shows which times are left"
        ))),
    }
}
