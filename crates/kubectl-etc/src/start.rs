//! `kubectl etc move`, `drain` and `restore`. The first two take up the object of an earlier run.

use anyhow::{Context, Result, ensure};
use api::{
    ConditionStatus, ConditionType, Conditions, Cutover, DrainStatus, EtcdCluster,
    EtcdClusterDrain, EtcdTenant, EtcdTenantMigration, EtcdTenantRestore, MigrationSpec,
    MigrationStatus, ObjectKey, Phase, Reason, RestorePhase, names,
};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::Exit;
use crate::arguments::{Drain, Move, Restore, Wait};
use crate::follow::{Work, follow};
use crate::session::Session;

async fn create<K: Work>(api: &Api<K>, stem: &str, mut object: K) -> Result<K> {
    // The API server adds five characters.
    object.meta_mut().generate_name = Some(names::derived(stem, "-", names::LABEL_LIMIT - 5));
    object.meta_mut().name = None;
    Ok(api.create(&PostParams::default(), &object).await?)
}

/// Creates and follows `object`. If it is refused, it must not stay and start unattended later.
async fn attempt<K: Work>(
    (session, wait): (&Session, &Wait),
    api: Api<K>,
    (stem, object): (&str, K),
    is_pending: impl Fn(&K) -> bool,
) -> Result<Exit> {
    let object = create(&api, stem, object).await?;
    let name = object.name_any();
    let exit = follow(session, api.clone(), object, wait).await?;
    if matches!(exit, Exit::NotReady)
        && let refused = api.get(&name).await?
        && is_pending(&refused)
    {
        let unchanged = Preconditions { resource_version: refused.resource_version(), uid: None };
        api.delete(&name, &DeleteParams::default().preconditions(unchanged)).await.with_context(
            || format!("{name} cannot be deleted, so it starts by itself once the cause is gone"),
        )?;
        eprintln!("It has changed nothing, and is deleted again.");
    }
    Ok(exit)
}

/// Ends the wait, unless what holds the work up passes by itself.
fn refusal(conditions: &Conditions) -> Option<Exit> {
    use Reason::*;
    match conditions.ready_reason()?.parse().ok()? {
        InProgress | TenantBusy | KubernetesError => None,
        ClusterNotReady | GatewayNotReady | StoreNotReady => None,
        _ => Some(Exit::NotReady),
    }
}

async fn patch_spec<K: Work>(api: &Api<K>, object: &K, spec: Value) -> Result<K> {
    Ok(api
        .patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(json!({"spec": spec})))
        .await?)
}

pub async fn migration(session: &Session, arguments: &Move) -> Result<Exit> {
    let key = session.key(&arguments.tenant);
    let tenant: EtcdTenant = session.get(&key).await?;
    let source = tenant
        .current_cluster()
        .with_context(|| format!("{key} is not stored on any cluster yet"))?;
    let target = arguments.to.or_in(&source.namespace);
    let cluster: EtcdCluster = session.get(&target).await?;
    ensure!(cluster.metadata.deletion_timestamp.is_none(), "{target} is being deleted");
    let has_gateway = tenant.status.as_ref().is_some_and(|it| it.gateway.is_some());
    ensure!(
        target != *source || cluster.gateway().is_some() != has_gateway,
        "{key} is on {target} already"
    );
    let (api, cutover) = (
        Api::all(session.client.clone()),
        if arguments.stage { Cutover::Manual } else { Cutover::Automatic },
    );
    let is_earlier = |it: &EtcdTenantMigration| {
        (&it.spec.tenant_ref, &it.spec.source, &it.spec.target) == (&key, source, &target)
            && !it.phase().has_ended()
            && it.metadata.deletion_timestamp.is_none()
    };
    if let Some(earlier) = api.list(&ListParams::default()).await?.into_iter().find(is_earlier) {
        let migration = patch_spec(&api, &earlier, json!({"cutover": cutover})).await?;
        return follow(session, api, migration, &arguments.wait).await;
    }
    let stem = format!("{}-{}-to-{}", key.namespace, key.name, target.name);
    let spec = MigrationSpec { cutover, ..MigrationSpec::new(key, source.clone(), target) };
    let migration = (&*stem, EtcdTenantMigration::new("", spec));
    attempt((session, &arguments.wait), api, migration, |it| it.phase() == Phase::Pending).await
}

impl Work for EtcdTenantMigration {
    fn progress(status: &MigrationStatus) -> Option<String> {
        (status.total_keys > 0).then(|| format!("{} of {} keys", status.keys, status.total_keys))
    }

    fn pause(&self) -> Option<Exit> {
        let conditions = &self.status.as_ref()?.conditions;
        let is_staged = conditions.is(ConditionType::Synced, ConditionStatus::True)
            && self.spec.cutover == Cutover::Manual;
        refusal(conditions).or(is_staged.then_some(Exit::Staged))
    }
}

pub async fn drain(session: &Session, arguments: &Drain) -> Result<Exit> {
    let cluster =
        ObjectKey::of(&session.get::<EtcdCluster>(&session.key(&arguments.cluster)).await?);
    let mut spec = json!({
        "clusterRef": cluster,
        "targetSelector": arguments.selector,
        "parallelism": arguments.parallelism,
        "directTenants": arguments.direct_tenants,
    });
    spec.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    let api = Api::<EtcdClusterDrain>::all(session.client.clone());
    let is_earlier = |it: &EtcdClusterDrain| {
        it.spec.cluster_ref == cluster && it.metadata.deletion_timestamp.is_none()
    };
    let drain = match api.list(&ListParams::default()).await?.into_iter().find(is_earlier) {
        Some(earlier) => {
            // A merge patch would keep the old labels beside the new ones.
            let set = |(field, value)| json!({"op": "add", "path": format!("/spec/{field}"), "value": value});
            let changes = Value::from_iter(spec.as_object().into_iter().flatten().map(set));
            let patch = Patch::<()>::Json(serde_json::from_value(changes)?);
            api.patch(&earlier.name_any(), &PatchParams::default(), &patch).await?
        }
        None => {
            create(&api, &cluster.name, EtcdClusterDrain::new("", serde_json::from_value(spec)?))
                .await?
        }
    };
    follow(session, api, drain, &arguments.wait).await
}

impl Work for EtcdClusterDrain {
    fn progress(status: &DrainStatus) -> Option<String> {
        Some(format!("{} of {} moved, {} blocked", status.moved, status.total, status.blocked))
    }

    fn pause(&self) -> Option<Exit> {
        match self.status.as_ref()?.conditions.ready_reason()?.parse().ok()? {
            Reason::AwaitingCutover => Some(Exit::Staged),
            Reason::TenantsBlocked => Some(Exit::NotReady),
            _ => None,
        }
    }
}

pub async fn restore(session: &Session, arguments: &Restore) -> Result<Exit> {
    let tenant = ObjectKey::of(&session.get::<EtcdTenant>(&session.key(&arguments.tenant)).await?);
    let time = arguments.time.map(api::whole_seconds);
    let spec = json!({"tenantRef": {"name": tenant.name}, "time": time, "revision": arguments.revision, "dryRun": arguments.dry_run});
    let api = Api::namespaced(session.client.clone(), &tenant.namespace);
    let restore = (&*tenant.name, EtcdTenantRestore::new("", serde_json::from_value(spec)?));
    attempt((session, &arguments.wait), api, restore, |it| it.phase() == RestorePhase::Pending)
        .await
}

impl Work for EtcdTenantRestore {
    fn pause(&self) -> Option<Exit> {
        refusal(&self.status.as_ref()?.conditions)
    }
}
