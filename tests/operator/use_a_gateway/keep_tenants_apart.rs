//! No call reaches a neighbour, and a tenant that has lost its access has lost it at once.

use std::time::Instant;

use etcd_client::{
    DeleteOptions, GetOptions, LeaseGrantOptions, LeaseTimeToLiveOptions, PutOptions, WatchOptions,
};
use testbed::etcd::{RawClient, RawStream};

use crate::support::*;

#[tokio::test]
async fn no_call_shows_or_changes_a_neighbours_keys_leases_history_or_size() -> Result<()> {
    let gated = Gated::start().await?;
    let (etcd, users) = (&gated.etcd, gated.etcd.users().await?);
    let ((owner, theirs), (_, ours)) =
        (gated.app("owner", tls_mode()).await?, gated.app("other", json!({})).await?);
    assert_eq!(etcd.users().await?, users, "a tenant has changed etcd's users");
    let (mut their, mut our) = (theirs.connect().await?, ours.connect().await?);
    let mut watch =
        our.watch("", Some(WatchOptions::new().with_all_keys().with_start_revision(1))).await?;
    let lease = their.lease_grant(600, None).await?.id();
    let first =
        their.put("key", "x".repeat(100_000), Some(PutOptions::new().with_lease(lease))).await?;
    their.put("key", "y".repeat(100_000), Some(PutOptions::new().with_lease(lease))).await?;
    let area = owner.area(etcd).await?;
    let stored = etcd.root().connect().await?.get(format!("{area}k/key"), None).await?;
    let physical = stored.kvs()[0].lease();

    assert_eq!(our.get("", Some(GetOptions::new().with_all_keys())).await?.count(), 0);
    assert_eq!(ours.get(&format!("{area}k/key")).await?, None);
    assert_eq!(our.delete("", Some(DeleteOptions::new().with_all_keys())).await?.deleted(), 0);
    assert!(our.leases().await?.leases().is_empty());
    for id in [lease, physical] {
        ensure_says(our.lease_revoke(id).await, "lease not found")?;
        ensure_says(
            our.put("key", "", Some(PutOptions::new().with_lease(id))).await,
            "lease not found",
        )?;
        assert_eq!(
            our.lease_time_to_live(id, Some(LeaseTimeToLiveOptions::new().with_keys()))
                .await?
                .ttl(),
            -1
        );
        our.lease_grant(600, Some(LeaseGrantOptions::new().with_id(id))).await?;
        our.lease_revoke(id).await?;
    }
    let ordered = etcd_client::Compare::lease("key", etcd_client::CompareOp::Greater, 7);
    ensure_says(
        our.txn(etcd_client::Txn::new().when([ordered])).await,
        "only be compared for equality",
    )?;
    let last = our.put("mine", "1", None).await?.header().context("no header")?.revision();
    our.compact(last, None).await?;
    // Status waits only a second for the first scan, and says 1 until that is done.
    let (our_status, their_status) = eventually("the sizes to be measured", async || {
        let statuses = (our.status().await?, their.status().await?);
        ensure!(statuses.0.db_size() != 1 && statuses.1.db_size() != 1, "{statuses:?}");
        Ok(statuses)
    })
    .await?;
    assert_eq!((our_status.db_size(), their_status.db_size()), (5, 100_003));
    assert_ne!(our_status.leader(), their_status.leader());
    ensure_says(our.defragment().await, "permission denied")?;
    ensure_says(our.snapshot().await, "permission denied")?;
    ensure_says(our.hash().await, "permission denied")?;
    ensure_says(our.member_add(["http://127.0.0.1:1"], None).await, "permission denied")?;
    ensure_says(our.user_add("root2", "x", None).await, "permission denied")?;
    let raise =
        our.alarm(etcd_client::AlarmAction::Activate, etcd_client::AlarmType::Nospace, None).await;
    ensure_says(raise, "permission denied")?;

    watch.message().await?;
    let seen = watch.message().await?.context("the watch has ended")?;
    assert_eq!(Vec::from_iter(seen.events().iter().map(|it| it.kv().unwrap().key())), [b"mine"]);
    let then = GetOptions::new().with_revision(first.header().context("no header")?.revision());
    assert_eq!(their.get("key", Some(then)).await?.kvs()[0].value()[0], b'x');
    assert_eq!(their.get("key", None).await?.kvs()[0].lease(), lease);

    // Neither a name, nor a certificate of another CA, nor a token with a changed name is a credential.
    let name = certificate(&theirs)?.common_name.context("no name")?;
    ensure_says(ours.clone().without_login().get("key").await, "user name is empty")?;
    ensure_says(ours.clone().with_login(&name, "").get("key").await, "authentication failed")?;
    assert!(
        theirs
            .clone()
            .with_identity(etcd.client_ca.issue(Profile::named(&name))?)
            .get("key")
            .await
            .is_err()
    );
    let mut raw = RawClient::connect(&ours).await?;
    raw.token = raw.token.map(|token| format!("{}.{name}", token.split('.').next().unwrap()));
    assert_eq!(
        raw.call("/v3/kv/range", br#"{"key":"a2V5"}"#).await?.unwrap_err().message,
        "etcdserver: invalid auth token"
    );

    // The gateway's own user reaches nothing but the areas.
    let config: Value =
        serde_json::from_str(&std::fs::read_to_string(gated.gateway.folder.file("config.json"))?)?;
    let [user, password] =
        ["username", "password"].map(|it| config["clusters"]["hub"][it].as_str().unwrap());
    etcd.root().with_login(user, password).ensure_denied("_etcdetcetc/store").await?;
    let secrets =
        [password, &ours.login.as_ref().unwrap().password, config["key"].as_str().unwrap()];
    let all_of_etcd = format!("{:?}", etcd.root().list("_").await?);
    for text in [gated.operator.log(), gated.gateway.replicas[0].process.log(), all_of_etcd] {
        assert!(secrets.iter().all(|secret| !text.contains(secret)));
    }
    Ok(())
}

/// A watch, a stream of renewals, an observer and a waiting lock on each replica. All have had an answer.
async fn open_streams(access: &Access) -> Result<Vec<RawStream>> {
    let mut client = access.connect().await?;
    let (holder, mut streams) = (client.lease_grant(600, None).await?.id(), Vec::new());
    let name = k8s_openapi::ByteString(holder.to_string().into());
    client.campaign(holder.to_string(), "", holder).await?;
    for replica in 0..2 {
        let raw = RawClient::connect(&through(access, replica)).await?;
        let calls = [
            ("watch", json!({"create_request": {"key": "a2V5"}})),
            ("lease/keepalive", json!({"ID": holder})),
            ("election/observe", json!({"name": name})),
            ("lock/lock", json!({"name": name})),
        ];
        for (path, request) in calls {
            let mut stream = raw.open(&format!("/v3/{path}")).await?;
            stream.send(request.to_string().as_bytes());
            match path {
                "lock/lock" => stream.finish(),
                _ => ensure!(stream.next().await?.is_ok(), "{path} is refused"),
            }
            streams.push(stream);
        }
    }
    let have_queued = async || {
        (access.list(&holder.to_string()).await?.len() == 3).then_some(()).context("not yet")
    };
    eventually("the locks to wait", have_queued).await?;
    Ok(streams)
}

#[tokio::test]
async fn rotation_deletion_and_a_withdrawn_namespace_end_open_streams_within_a_second() -> Result<()>
{
    let gated = Gated::with(roomy_etcd(), json!({}), |it| it.set("--rotation-grace", "0s")).await?;
    for case in ["password", "certificate", "deleted", "withdrawn"] {
        let mode = if case == "certificate" { "TLS" } else { "Password" };
        let (tenant, access) =
            gated.app(case, json!({"credentialMode": mode, "deletionPolicy": "Delete"})).await?;
        access.put("key", "secret").await?;
        let streams = open_streams(&access).await?;
        let gate = format!("_etcdetcetc/gw/meta/gates/{}", tenant.identity());
        let mut gate = gated.etcd.root().connect().await?.watch(gate, None).await?;
        gate.message().await?;
        match case {
            "deleted" => tenant.delete().await?,
            "withdrawn" => {
                // A full etcd takes no put, and must not keep a tenant in.
                raise_no_space(&gated.etcd).await?;
                gated.hub.patch_spec(json!({"allowedNamespaces": null})).await?
            }
            _ => tenant.annotate(ROTATE, "1").await?,
        }
        let user = access
            .login
            .as_ref()
            .map_or_else(|| certificate(&access).unwrap().common_name.unwrap(), |_| "-".into());
        let is_still_in = |it: &etcd_client::Event| {
            case == "certificate" && it.kv().unwrap().value_str().unwrap().contains(&user)
        };
        while gate.message().await?.context("the watch has ended")?.events().iter().all(is_still_in)
        {
        }
        // The time that a replica waits for a core does not count.
        for replica in &gated.gateway.replicas {
            replica.ready().await?;
        }
        let revoked = Instant::now();
        for mut stream in streams {
            let ended = stream.next().await?;
            ensure!(
                ended.as_ref().is_err_and(|it| it.code != 0),
                "{case}: a stream says {ended:?}"
            );
        }
        assert!(revoked.elapsed() < Duration::from_secs(1), "{case}: {:?}", revoked.elapsed());
        access.ensure_denied("key").await?;
    }
    Ok(())
}
