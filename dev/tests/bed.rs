//! The test bed's own promises, on which the operator's tests rest.
//!
//! This file also makes `cargo test --workspace` build the demo, which those tests run.

use std::time::Duration;

use anyhow::{Result, ensure};
use etcd_client::{AlarmAction, AlarmType, Compare, CompareOp, MemberAddOptions, Txn, TxnOp};
use futures::TryStreamExt;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, path::Path};
use testbed::{
    Etcd, Faults, Port, S3, S3Fault,
    etcd::{Clients, Version},
    eventually,
    pki::{Authority, KeyKind, Profile},
    process::{self, Process},
    sandbox::{self, Folder},
};

const DEMO: &str = env!("CARGO_BIN_EXE_demo");

#[tokio::test]
async fn a_missing_tool_is_an_error_that_says_how_to_get_it() -> Result<()> {
    let empty = Folder::new("no-tools")?;
    let mut demo = sandbox::command(DEMO)?;
    demo.args(["--once", "--operator=unused"]).env("TESTBED_TOOLS", empty.path());
    let error = process::run(demo).await.unwrap_err().to_string();
    assert!(error.contains("cargo xtask tools"), "{error}");
    Ok(())
}

#[test]
fn keys_are_written_in_the_format_asked_for() -> Result<()> {
    let authority = Authority::new("root")?;
    for (kind, label) in [
        (KeyKind::EcdsaPkcs8, "BEGIN PRIVATE KEY"),
        (KeyKind::EcdsaSec1, "BEGIN EC PRIVATE KEY"),
        (KeyKind::RsaPkcs8, "BEGIN PRIVATE KEY"),
        (KeyKind::RsaPkcs1, "BEGIN RSA PRIVATE KEY"),
    ] {
        let issuer = authority.intermediate(Profile::named("intermediate").key(kind))?;
        assert!(issuer.identity().key.contains(label), "{kind:?}");
        assert_eq!(
            issuer.issue(Profile::named("leaf"))?.cert.matches("BEGIN CERTIFICATE").count(),
            2
        );
    }
    Ok(())
}

/// `cargo xtask test --quick` leaves out modules of this name.
mod with_etcd {
    use super::*;

    #[tokio::test]
    async fn a_killed_run_leaves_no_process_and_no_file() -> Result<()> {
        let (folder, temp) = (Folder::new("killed")?, Folder::new("temp")?);
        // An operator that hangs holds the demo at a point where it has children and files.
        let pid_file = folder.file("pid");
        let script = folder.write("crds", "echo $$ >pid\nexec sleep 600\n")?;
        let mut command = sandbox::command(DEMO)?;
        command.arg("--operator=sh").current_dir(folder.path()).env("TMPDIR", temp.path());
        let demo = Process::spawn(command, format!("{script}.log"))?;
        let pid: u32 = demo
            .wait_until("a child", async || {
                Ok(std::fs::read_to_string(&pid_file)?.trim().parse()?)
            })
            .await?;
        assert_eq!(temp.path().read_dir()?.count(), 1);

        demo.kill();
        eventually("the watchdog", async || {
            ensure!(temp.path().read_dir()?.next().is_none(), "files remain");
            // Where nothing reaps orphans, a dead process stays listed, without a command line.
            ensure!(
                std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty(),
                "the child lives"
            );
            Ok(())
        })
        .await
    }

    #[tokio::test]
    async fn etcd_keeps_its_keys_over_a_restart_and_loses_them_in_a_wipe() -> Result<()> {
        let etcd = Etcd::builder().version(Version::V3_4).members(3).jwt("5m").start().await?;
        etcd.root().put("key", "value").await?;
        etcd.stop();
        etcd.start().await?;
        assert_eq!(etcd.root().get("key").await?.as_deref(), Some("value"));
        etcd.wipe().await?;
        assert_eq!(etcd.root().get("key").await?, None);
        Ok(())
    }

    #[tokio::test]
    async fn the_proxy_counts_only_writes_and_keeps_the_clients_identity() -> Result<()> {
        let etcd = Etcd::builder().clients(Clients::MutualTls).start().await?;
        let faults = Faults::new();
        let proxy = faults.before_etcd(&etcd).await?;
        let root = etcd.root().at([proxy.url().to_owned()]);
        let put_if_version = |version| {
            Txn::new()
                .when([Compare::version("key", CompareOp::Equal, version)])
                .and_then([TxnOp::put("key", "", None)])
        };

        let mut client = root.connect().await?;
        let mut watch = client.watch("key", None).await?;
        client.get("key", None).await?;
        client.alarm(AlarmAction::Get, AlarmType::None, None).await?;
        client.txn(put_if_version(7).or_else([TxnOp::get("key", None)])).await?;
        assert_eq!((faults.writes().len(), faults.logins()), (0, 1));

        client.txn(put_if_version(0)).await?;
        client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, None).await?;
        assert!(client.role_add("root").await.unwrap_err().to_string().contains("already exists"));
        assert_eq!(faults.writes().len(), 3);
        tokio::time::timeout(Duration::from_secs(30), async {
            while watch.message().await?.is_some_and(|reply| reply.events().is_empty()) {}
            anyhow::Ok(())
        })
        .await??;

        assert!(client.member_remove(7).await.is_err());
        let nobody = Port::reserve()?;
        client
            .member_add([nobody.url("https")], Some(MemberAddOptions::new().with_is_learner()))
            .await?;
        let refused =
            "POST /etcdserverpb.Cluster/MemberRemove (refused: etcdserver: member not found)";
        assert_eq!(faults.writes()[3..], [refused, "POST /etcdserverpb.Cluster/MemberAdd"]);

        let by_certificate = root.without_login();
        by_certificate.put("key", "as root").await?;
        let stranger = etcd.client_ca.issue(Profile::named("stranger"))?;
        by_certificate.clone().with_identity(stranger).ensure_denied("key").await?;

        proxy.cut();
        assert!(by_certificate.get("key").await.is_err());
        assert!(client.get("key", None).await.is_err());
        proxy.restore();
        assert_eq!(by_certificate.get("key").await?.as_deref(), Some("as root"));
        Ok(())
    }

    #[tokio::test]
    async fn s3_keeps_objects_and_checks_keys_and_its_proxy_counts_and_fails() -> Result<()> {
        let s3 = S3::start().await?;
        let (proxy, direct) = (s3.proxy().await?, s3.client()?);
        let store = proxy.client()?;
        let [top, one, two] = ["top", "top/one", "top/deep/two"].map(Path::from);
        let create = async |path, text: &'static str| {
            store.put_opts(path, text.into(), PutMode::Create.into()).await
        };
        let read = async |path| anyhow::Ok(direct.get(path).await?.bytes().await?);

        create(&one, "0123456789").await?;
        store.put(&two, "two".into()).await?;
        assert!(matches!(create(&one, "again").await, Err(Error::AlreadyExists { .. })));
        assert_eq!(store.get(&one).await?.bytes().await?, "0123456789");
        assert_eq!(store.get_range(&one, 2..5).await?, "234");
        assert_eq!(proxy.bytes_read(), 13);
        let all: Vec<_> = store.list(Some(&top)).map_ok(|it| it.location).try_collect().await?;
        assert_eq!(all, [two.clone(), one.clone()]);
        let level = store.list_with_delimiter(Some(&top)).await?;
        assert_eq!((level.common_prefixes, level.objects.len()), (vec!["top/deep".into()], 1));
        store.delete(&two).await?;
        assert!(matches!(store.get(&two).await, Err(Error::NotFound { .. })));
        assert_eq!(
            proxy.writes(),
            ["PUT /backups/top/one", "PUT /backups/top/deep/two", "POST /backups?delete"]
        );

        let reader = s3.client_with(&s3.read_only_credentials())?;
        assert_eq!(reader.list_with_delimiter(Some(&top)).await?.objects.len(), 1);
        assert!(matches!(reader.put(&two, "".into()).await, Err(Error::PermissionDenied { .. })));
        assert!(reader.delete(&one).await.is_err());
        assert_eq!(reader.get_range(&one, 0..1).await?, "0");
        for name in s3.credentials().into_keys() {
            let mut wrong = s3.credentials();
            wrong.insert(name, "wrong".into());
            let refused = s3.client_with(&wrong)?.get(&one).await;
            assert!(matches!(refused, Err(Error::PermissionDenied { .. })));
        }

        proxy.reset();
        proxy.set(S3Fault::Down);
        assert!(store.get(&one).await.is_err());
        proxy.set(S3Fault::Denied);
        assert!(matches!(store.get(&one).await, Err(Error::PermissionDenied { .. })));
        proxy.set(S3Fault::Full);
        let full = store.put(&two, vec![0; 8 << 20].into()).await.unwrap_err().to_string();
        assert!(full.contains("XMinioStorageFull"), "{full}");
        proxy.set(S3Fault::DenyDeletes);
        assert!(store.delete(&one).await.is_err());
        let moment = Duration::from_millis(100);
        proxy.set(S3Fault::Slow(moment * 2));
        assert!(tokio::time::timeout(moment, store.head(&one)).await.is_err());
        proxy.set(S3Fault::Stalled);
        let mut held = std::pin::pin!(store.head(&one));
        assert!(tokio::time::timeout(moment, &mut held).await.is_err());
        proxy.set(S3Fault::IgnoresConditions);
        held.await?;
        create(&one, "overwritten").await?;
        assert_eq!(read(&one).await?, "overwritten");
        assert_eq!(proxy.writes().len(), 1);

        let secure = s3.tls_proxy(&Authority::new("root")?).await?;
        let (strike, struck) = std::sync::mpsc::channel();
        secure.after_write(2, move || strike.send(()).unwrap());
        secure.client()?.put(&two, "answered".into()).await?;
        assert!(secure.client()?.put(&two, "unanswered".into()).await.is_err());
        struck.try_recv()?;
        assert_eq!(secure.struck().as_deref(), Some("PUT /backups/top/deep/two"));
        assert_eq!(read(&two).await?, "unanswered");
        Ok(())
    }
}
