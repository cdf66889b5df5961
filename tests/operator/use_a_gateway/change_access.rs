//! A migration takes a direct tenant to a gateway, to another gateway, and back.

use etcd_client::{GetOptions, PutOptions, WatchOptions};
use testbed::{Fault, Gateway};

use crate::support::*;

/// A tenant with a lease, whose keys and revisions are followed from one migration to the next.
struct Traveller {
    tenant: Tenant,
    lease: i64,
    detours: Data,
}

impl Traveller {
    async fn start(moving: &Moving, spec: Value) -> Result<Self> {
        let (tenant, detours) = (moving.tenant("app", spec).await?, moving.detours());
        let mut client = detour(tenant.access().await?, &detours).connect().await?;
        let lease = client.lease_grant(900, None).await?.id();
        for _ in 0..3 {
            client.put(tenant.key("leased"), "", Some(PutOptions::new().with_lease(lease))).await?;
        }
        Ok(Self { tenant, lease, detours })
    }

    async fn access(&self) -> Result<Access> {
        Ok(detour(self.tenant.access().await?, &self.detours))
    }

    /// Migrates under load, and checks what its clients find after their restart. `meanwhile` gets the cutover going.
    async fn go(
        &self,
        label: &str,
        [from, to]: [&Cluster; 2],
        wanted: &str,
        meanwhile: impl AsyncFn(&Object) -> Result<()>,
    ) -> Result<Object> {
        let (tenant, old) = (&self.tenant, self.access().await?);
        // Leaving a gateway on one etcd takes 1,000 writes within the pause, on a loaded machine.
        let spec = json!({"cutover": "Manual", "maxPause": "1m"});
        let migration = migrate(tenant, label, from, to, spec).await?;
        migration.wait_condition("Synced", "True").await?;
        let before = old.connect().await?.get(tenant.key("leased"), None).await?;
        let (seen, load) = (
            before.header().context("no header")?.revision(),
            Workload::start(tenant, &self.detours),
        );
        old.put(&tenant.key("missed"), label).await?;
        load.goes_on().await?;
        meanwhile(&migration).await?;
        migration.ready().await?;
        let history = tenant.explain(load.finish().await).await?;
        ensure!(
            tenant.text("/status/access").await? == wanted
                && tenant.field("/status/cluster").await? == to.reference()
        );
        let new = self.access().await?;
        history.ensure_held_by(&new).await?;
        ensure!(old.put(&tenant.key("late"), "").await.is_err(), "the old outputs still work");
        let mut client = new.connect().await?;
        let after = client.get(tenant.key("leased"), None).await?;
        ensure!(
            after.header().context("no header")?.revision() > seen
                && after.kvs()[0].lease() == self.lease
        );
        ensure!(
            wanted == "Direct" || format!("{:?}", after.kvs()) == format!("{:?}", before.kvs())
        );
        ensure!(client.lease_time_to_live(self.lease, None).await?.granted_ttl() == 900);

        let mut resumed = client
            .watch(tenant.key("missed"), Some(WatchOptions::new().with_start_revision(seen + 1)))
            .await?;
        resumed.message().await?;
        let answer = tokio::time::timeout(testbed::wait::PATIENCE, resumed.message())
            .await??
            .context("no answer")?;
        let has_missed_nothing = answer
            .events()
            .last()
            .and_then(|it| it.kv())
            .is_some_and(|kv| kv.value() == label.as_bytes());
        ensure!(
            if wanted == "Direct" { has_missed_nothing } else { answer.compact_revision() > seen },
            "{answer:?}"
        );
        delete_prefix(&new, &tenant.key("load/")).await?;
        Ok(migration)
    }
}

/// A replica's report of a busy tenant outlasts that tenant for a moment.
async fn wait_until_empty(etcd: &Etcd, counts: impl Fn(&str) -> bool) -> Result<()> {
    eventually("no key to be left", async || {
        let mut left = etcd.root().list("").await?;
        left.retain(|key, _| counts(key));
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_tenant_goes_to_a_gateway_on_another_etcd_then_to_a_second_gateway_and_back() -> Result<()>
{
    let moving = Moving::between(Etcd::builder().clients(Clients::MutualTls), roomy_etcd()).await?;
    let (hub, spare) = (&moving.source.cluster, &moving.target.cluster);
    moving.source.raise(3000).await?;
    let app =
        Traveller::start(&moving, json!({"credentialMode": "TLS", "deletionPolicy": "Delete"}))
            .await?;
    let (tenant, _main) = (&app.tenant, moving.scene.gateway_for(spare).await?);
    app.go("in", [hub, spare], "Gateway", cut_over).await?;
    // The load raises both revisions, and only filler would close the gap of 3,000 between them.
    let read = app.access().await?.connect().await?.get("any", None).await?;
    let shown = read.header().context("no header")?.revision();
    let gap = shown - moving.target.etcd.revision().await?;
    assert!(gap > 1500, "the target is only {gap} revisions behind its client");
    assert!(tenant.accounts(&moving.source.etcd).await?.is_empty());

    app.access().await?.put("/elsewhere", "").await?;
    let refused = migrate(tenant, "refused", spare, hub, json!({})).await?;
    refused.not_ready_saying("KeysOutsidePrefix", &["/elsewhere"]).await?;
    refused.delete().await?;
    refused.gone().await?;
    delete_prefix(&app.access().await?, "/elsewhere").await?;
    let failing = migrate(tenant, "failing", spare, hub, json!({"cutover": "Manual"})).await?;
    failing.wait_condition("Synced", "True").await?;
    app.access().await?.put("/later", "").await?;
    failing.not_ready_saying("KeysOutsidePrefix", &["/later"]).await?;
    failing.delete().await?;
    failing.gone().await?;

    let third = roomy_etcd().start().await?;
    let other = moving
        .scene
        .apply_cluster("other", &third.root(), json!({"gatewayRef": {"name": "second"}}))
        .await?;
    let _second = Gateway::start(
        &moving.scene.kube,
        OPERATOR.as_ref(),
        (&moving.scene.platform, "second"),
        1,
    )
    .await?;
    app.go("over", [spare, &other], "Gateway", cut_over).await?;
    assert_eq!(tenant.text("/status/gateway").await?, "second");
    assert_eq!(app.access().await?.get("/later").await?.as_deref(), Some(""));
    hub.patch_spec(json!({"gatewayRef": {"name": "second"}})).await?;
    let lower = migrate(tenant, "lower", &other, hub, json!({})).await?;
    lower.not_ready_saying("TargetTooSmall", &["FullLimits"]).await?;
    lower.delete().await?;
    lower.gone().await?;
    hub.patch_spec(json!({"gatewayRef": null})).await?;

    delete_prefix(&app.access().await?, "/later").await?;
    app.go("back", [&other, hub], "Direct", cut_over).await?;
    tenant.ensure_works().await?;
    tenant.delete().await?;
    tenant.gone().await?;
    for etcd in [&moving.source.etcd, &moving.target.etcd, &third] {
        wait_until_empty(etcd, |key| key.contains(&tenant.identity()) || key.contains("/gw/"))
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn it_does_so_on_its_own_etcd_although_the_operator_dies_at_each_commit() -> Result<()> {
    let moving = Moving::tapped_between(roomy_etcd(), roomy_etcd()).await?;
    let (hub, etcd) = (&moving.source.cluster, &moving.source.etcd);
    let app = Traveller::start(&moving, json!({"deletionPolicy": "Delete"})).await?;
    let (tenant, operator) = (&app.tenant, &moving.scene.operator);
    let pointless = migrate(tenant, "pointless", hub, hub, json!({})).await?;
    pointless.not_ready("SameStore").await?;
    pointless.delete().await?;
    pointless.gone().await?;
    let _gateway = moving.scene.gateway_for(hub).await?;
    let given_up = migrate(tenant, "given-up", hub, hub, json!({"cutover": "Manual"})).await?;
    given_up.wait_condition("Synced", "True").await?;
    given_up.delete().await?;
    given_up.gone().await?;
    assert_eq!(etcd.root().list("_etcdetcetc/gw/").await?, Data::new());

    // A direct tenant's record is written for the fence, and then for the move.
    let die_at = async |migration: &Object, kind: &str, write: usize| {
        moving.faults.arm_among(kind, Fault::Kill, write, operator);
        cut_over(migration).await?;
        // On the way back, each round of the copy first raises the revision.
        let struck = async || moving.faults.struck().context("not yet");
        testbed::wait::within(Duration::from_secs(300), "the fault", struck).await?;
        let copy = etcd.root().get(&format!("_etcdetcetc/copies/{}", tenant.identity())).await?;
        ensure!(copy.as_ref().is_some_and(|it| it.contains(r#""state":"Moved""#)), "{copy:?}");
        operator.restart()
    };
    let converted =
        app.go("in", [hub, hub], "Gateway", async |it| die_at(it, "(record)", 2).await).await?;
    assert!(tenant.accounts(etcd).await?.is_empty() && !tenant.keys_in(etcd).await?.is_empty());
    converted.patch_spec(json!({"deleteSourceAfter": "0s"})).await?;
    converted.wait_field("/status/sourceKeysDeleted", json!(true)).await?;
    assert_eq!(tenant.keys_in(etcd).await?, Data::new());
    let all = Some(GetOptions::new().with_prefix());
    let count = app.access().await?.connect().await?.get("", all).await?.count();
    tenant.wait_field("/status/usage/keys", json!(count)).await?;

    hub.patch_spec(json!({"gatewayRef": null})).await?;
    // The same manifest now means the way back.
    converted.delete().await?;
    converted.gone().await?;
    app.go("in", [hub, hub], "Direct", async |it| die_at(it, "(commit)", 1).await).await?;
    hub.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
    app.go("again", [hub, hub], "Gateway", cut_over).await?;
    tenant.delete().await?;
    tenant.gone().await?;
    assert!(tenant.accounts(etcd).await?.is_empty());
    wait_until_empty(etcd, |key| !key.starts_with("_etcdetcetc/store")).await
}
