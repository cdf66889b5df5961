//! `etcdetcetc backup restore`: writes a cluster or a tenant to an etcd that has no keys there yet.

use std::sync::Arc;

use api::ObjectKey;
use backup::restore::{History, Load};
use backup::{Catalog, Target};

use super::arguments::RestoreArguments;
use super::{print, progress};
use crate::accounts::identity;
use crate::error::Error;

pub async fn run(arguments: &RestoreArguments) -> Result<(), Error> {
    let (store, connection) = (arguments.store.open()?, Arc::new(arguments.connect()?));
    let target = arguments.time.map(Target::Time).or(arguments.revision.map(Target::Revision));
    let target = target.unwrap_or(Target::Latest);

    let bar = progress("Reading the backup", "keys", None);
    let catalog = Catalog::read(&store, &arguments.cluster).await?;
    let mut snapshot = catalog.snapshot(target, arguments.store_id.as_deref()).await?;
    let (load, advice) = match &arguments.tenant {
        None => {
            let advice = format!(
                "To serve its tenants, turn on auth, and apply an EtcdCluster with ownerId: {:?}.",
                snapshot.chain.origin.owner_id
            );
            (Load::of_store(&catalog, snapshot.clone(), None).await?, advice)
        }
        Some(tenant) => {
            let mut history = History::new(
                &identity::role(&ObjectKey::new(&tenant.namespace, &tenant.name)),
                target,
            );
            let origin = snapshot.chain.origin.clone();
            let found =
                history.search(&catalog, |it| it.origin.store_id == origin.store_id, None).await?;
            let found = found.map_or_else(|| history.finish(), Ok)?;
            snapshot = found.snapshot.clone();
            let advice = match found.record.area {
                Some(_) => "They have the names that its clients used.".to_owned(),
                None => format!("They are under {}.", found.record.prefix),
            };
            (Load::of_tenant(found), advice)
        }
    };
    load.check_target(&connection).await?;
    let size = load.check(|count| bar.inc(count)).await?;
    drop(bar);

    let bar = progress("Writing", "keys", Some(size.keys.unsigned_abs()));
    let loaded = load.run(connection, |count| bar.inc(count)).await;
    let written = bar.position();
    drop(bar);
    loaded.map_err(|error| match (written, &arguments.tenant) {
        (0, _) => Error::from(error),
        (_, Some(_)) => {
            Error(format!("{error}. Delete the keys that were written, and run the command again"))
        }
        (_, None) => Error(format!(
            "{error}. To go on, run the command again with --revision {}",
            snapshot.revision
        )),
    })?;
    print(format!(
        "Restored {} keys of {} at revision {}. {advice}",
        size.keys, arguments.cluster, snapshot.revision
    ))?;
    print("The keys have new revisions, so restart every client.")
}
