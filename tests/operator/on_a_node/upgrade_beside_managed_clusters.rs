//! The operator takes over the managed clusters of the last release.

use std::path::Path;

use testbed::{process, sandbox};

use crate::{
    support::*,
    upgrade_the_operator::{
        baseline::{Baseline, tenant},
        fixture::{Fixture, PLATFORM, TEAM},
    },
};

#[tokio::test]
async fn a_running_cluster_is_taken_over_without_a_restart() -> Result<()> {
    on_node(async |node| {
        let kube = node.plane.admin().await?;
        let mut fixture = Fixture::open(&kube, "4518a11/managed").await?;
        let hub = Managed(Cluster {
            object: kube.object(API_VERSION, "EtcdCluster", PLATFORM, "hub"),
            admin_secret: kube.secret(PLATFORM, "hub-admin"),
        });
        let member = fixture.text("EtcdCluster", "hub", "/status/managed/members/0/name")?;
        fixture.create(|kind| kind != "StatefulSet").await?;
        fixture.write_statuses().await?;
        write_data(&fixture, &member, &hub.data_of(node, &member).await?).await?;
        fixture.create(|kind| kind == "StatefulSet").await?;

        let (pod, root) = (hub.pod(&member), hub.root().await?);
        pod.wait_field("/status/containerStatuses/0/ready", json!(true)).await?;
        let status = async || root.call(async |client| client.status().await).await;
        let status = pod.eventually("etcd to serve", status).await?;
        let cluster_id = status.header().context("no header")?.cluster_id();
        assert_eq!(hub.text("/status/clusterId").await?, format!("{cluster_id:016x}"));

        let identity = async || {
            anyhow::Ok([
                pod.text("/metadata/uid").await?,
                pod.text("/status/containerStatuses/0/containerID").await?,
                hub.claim(&member).text("/metadata/uid").await?,
                hub.text("/status/managed/target/revision").await?,
            ])
        };
        let before = identity().await?;
        let baseline = Baseline::take(&kube, vec![root.clone()], None).await?;
        let operator =
            Operator::builder(&node.plane).namespace(PLATFORM).namespace(TEAM).start()?;
        kube.show_log_on_failure(operator.process.log_path());
        baseline.ensure_holds().await?;
        hub.ensure_settled().await?;
        assert_eq!(identity().await?, before);
        assert_eq!(pod.field("/metadata/deletionTimestamp").await?, Value::Null);

        // The operator also knows all the parts for its own.
        for name in ["password", "tls"] {
            tenant(&kube, name).ensure_works().await?;
            tenant(&kube, name).delete().await?;
        }
        hub.delete().await?;
        hub.gone().await?;
        hub.ensure_nothing_is_left().await?;
        for namespace in [PLATFORM, TEAM] {
            kube.namespace(namespace).delete().await?;
        }
        Ok(())
    })
    .await
}

/// Makes the member's data folder. Its name, peer URL and token give etcd the stored IDs.
async fn write_data(fixture: &Fixture, member: &str, folder: &Path) -> Result<()> {
    let mut etcd = Etcd::builder().start().await?;
    fixture.fill("hub", &etcd).await?;
    let password = fixture.text("Secret", "hub-admin", "/stringData/password")?;
    etcd.root().connect().await?.user_change_password("root", &password).await?;
    etcd.root_password = password;
    let snapshot = etcd.snapshot().await?;

    let peers = fixture.text("ConfigMap", member, "/data/ETCD_INITIAL_CLUSTER")?;
    let (_, url) = peers.split_once('=').context("no peer URL")?;
    let token = format!("{PLATFORM}_hub_{}", fixture.text("EtcdCluster", "hub", "/metadata/uid")?);
    let mut command = sandbox::command(Version::V3_5.program("etcdutl")?)?;
    command.env_clear().args(["snapshot", "restore"]).arg(snapshot.path());
    command.args(["--name", member, "--initial-cluster", &peers]);
    command.args(["--initial-advertise-peer-urls", url, "--initial-cluster-token", &token]);
    command.arg("--data-dir").arg(folder);
    process::run(command).await.map(drop)
}
