//! A cluster that is backed up, its store, and the `backup` command.

use std::{
    ops::Deref,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use jiff::Timestamp;
use testbed::{operator, process, sandbox, sandbox::Folder};

use super::*;

pub const TAKE_BASE: &str = "etcdetcetc.io/backup";

/// Keys that `age-keygen` could have written. They protect nothing.
pub fn new_identity() -> String {
    use age::secrecy::ExposeSecret;
    format!("# created: today\n{}\n", age::pq::Identity::generate().to_string().expose_secret())
}

/// The S3 server of all tests. It takes 15 s to start.
pub async fn shared_s3() -> Result<&'static S3> {
    static SERVER: OnceCell<S3> = OnceCell::const_new();
    SERVER.get_or_try_init(S3::start).await
}

/// Where backups are kept, as a spec and as the command needs it.
#[derive(Clone)]
pub struct Vault {
    pub url: String,
    pub endpoint: Option<String>,
    pub credentials: Data,
    pub identity: Option<String>,
}

impl Vault {
    pub fn folder(path: &Path) -> Self {
        Self {
            url: format!("file://{}", path.display()),
            endpoint: None,
            credentials: Data::new(),
            identity: None,
        }
    }

    /// A path that no other test has, reached at `endpoint`.
    pub fn bucket(s3: &S3, endpoint: &str) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let url = format!("s3://{}/test-{}", S3::BUCKET, NEXT.fetch_add(1, Ordering::Relaxed));
        Self {
            url,
            endpoint: Some(endpoint.to_owned()),
            credentials: s3.credentials(),
            identity: None,
        }
    }

    pub fn encrypted(self) -> Self {
        Self { identity: Some(new_identity()), ..self }
    }

    /// Every object of a folder, in the order of their names.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let root = self.url.strip_prefix("file://").context("it is no folder")?;
        let (mut files, mut folders) = (Vec::new(), vec![PathBuf::from(root)]);
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir()? {
                let path = entry?.path();
                if path.is_dir() { folders.push(path) } else { files.push(path) }
            }
        }
        // An upload is written to `name#1` and then renamed.
        files.retain(|file| !file.to_string_lossy().contains('#'));
        files.sort();
        Ok(files)
    }

    /// Runs `etcdetcetc backup VERB URL ARGS`. A failure holds all that it printed.
    pub async fn command(&self, verb: &str, args: &[&str]) -> Result<String> {
        let folder = Folder::new("identity")?;
        let mut command = sandbox::command(OPERATOR)?;
        command.env_clear().envs(&self.credentials).args(["backup", verb, &self.url]).args(args);
        command.envs(self.endpoint.iter().map(|endpoint| ("AWS_ENDPOINT_URL", endpoint)));
        if let Some(identity) = &self.identity {
            command.args(["--identity", &folder.write("identity", identity)?]);
        }
        process::run(command).await
    }

    /// Runs `backup restore` for `cluster`, with the endpoints and credentials of `target`.
    pub async fn restore_into(
        &self,
        cluster: &Object,
        target: &Access,
        args: &[&str],
    ) -> Result<String> {
        let folder = Folder::new("target")?;
        let mut flags = vec![format!("--cluster={}/{}", cluster.namespace, cluster.name)];
        flags.push(format!("--endpoints={}", target.endpoints.join(",")));
        let identity = target.identity.as_ref();
        for (flag, pem) in [
            ("cacert", target.ca.as_ref()),
            ("cert", identity.map(|it| &it.cert)),
            ("key", identity.map(|it| &it.key)),
        ] {
            if let Some(pem) = pem {
                flags.push(format!("--{flag}={}", folder.write(flag, pem)?));
            }
        }
        flags.extend(
            target.login.iter().map(|it| format!("--user={}:{}", it.username, it.password)),
        );
        let flags: Vec<&str> =
            flags.iter().map(String::as_str).chain(args.iter().copied()).collect();
        self.command("restore", &flags).await
    }

    /// The first and the last second of each window that `backup list` shows.
    pub async fn windows(&self) -> Result<Vec<(Timestamp, Timestamp)>> {
        let window = |line: &str| {
            let mut times = line.split_whitespace().skip(1).map(|word| word.parse().ok());
            times.next()?.zip(times.next()?)
        };
        Ok(self.command("list", &[]).await?.lines().filter_map(window).collect())
    }
}

impl<O> Scene<O> {
    /// Applies the EtcdBackupStore `vault` beside the clusters, with its Secrets.
    pub async fn apply_store(&self, vault: &Vault) -> Result<Object> {
        let mut spec = json!({"url": vault.url});
        if let Some(endpoint) = &vault.endpoint {
            self.apply_secret(&self.platform, "s3", &vault.credentials).await?;
            spec = with_fields(
                spec,
                &json!({"endpoint": endpoint, "credentialsSecretRef": {"name": "s3"}}),
            );
        }
        if let Some(identity) = &vault.identity {
            self.apply_secret(&self.platform, "age", &data([("identity", identity)])).await?;
            spec["encryptionSecretRef"] = json!({"name": "age"});
        }
        self.kube.apply(manifest("EtcdBackupStore", &self.platform, "vault", spec, json!({}))).await
    }
}

/// A `spec.backup` for the store `vault`, which flushes often. The fields of `extra` replace its own.
pub fn backup_spec(extra: Value) -> Value {
    json!({"backup": with_fields(json!({"storeRef": {"name": "vault"}, "flushInterval": "300ms"}), &extra)})
}

/// The cluster `hub`, on an etcd of its own, and backed up. Has every field of [`Scene`].
pub struct BackedUp {
    pub scene: Scene,
    pub etcd: Etcd,
    pub hub: Cluster,
    pub store: Object,
    pub vault: Vault,
    /// The operator's `--backup-dir`.
    pub folder: Folder,
}

impl BackedUp {
    /// In a folder.
    pub async fn start() -> Result<Self> {
        Self::with(Etcd::builder(), |vault| vault, json!({}), |operator| operator).await
    }

    /// In the shared S3 server, through a proxy that can fail.
    pub async fn in_bucket(backup: Value) -> Result<(Self, S3Proxy)> {
        let (s3, _) = tokio::try_join!(shared_s3(), shared_plane())?;
        let proxy = s3.proxy().await?;
        let vault = Vault::bucket(s3, proxy.url());
        Ok((Self::with(Etcd::builder(), |_| vault, backup, |operator| operator).await?, proxy))
    }

    /// `vault` is given a folder, and may change or replace it.
    pub async fn with(
        etcd: testbed::etcd::Builder,
        vault: impl FnOnce(Vault) -> Vault,
        backup: Value,
        configure: impl FnOnce(operator::Builder) -> operator::Builder,
    ) -> Result<Self> {
        let folder = Folder::new("backups")?;
        let scene =
            Scene::with(|operator| configure(operator.set("--backup-dir", &folder.file(""))));
        let (scene, etcd) = tokio::try_join!(scene, etcd.start())?;
        let vault = vault(Vault::folder(&folder.path().join("vault")));
        let store = scene.apply_store(&vault).await?;
        let mut spec = backup_spec(backup);
        if etcd.root().identity.is_some() {
            spec = with_fields(spec, &scene.issuer("hub-ca", &etcd.client_ca).await?);
        }
        let hub = scene.apply_cluster("hub", &etcd.root(), spec).await?;
        hub.ready().await?;
        hub.wait_condition("BackedUp", "True").await?;
        Ok(Self { scene, etcd, hub, store, vault, folder })
    }

    /// A Ready tenant in `team` with these keys under its prefix.
    pub async fn app(&self, name: &str, keys: &[(&str, &str)]) -> Result<(Tenant, Access)> {
        let tenant = self.tenant(&self.hub, name, json!({})).await?;
        let access = tenant.access().await?;
        for (key, value) in keys {
            access.put(&tenant.key(key), value).await?;
        }
        Ok((tenant, access))
    }

    /// Waits until the store has etcd's present revision, and returns that.
    pub async fn saved(&self) -> Result<i64> {
        let revision = self.etcd.revision().await?;
        let store_id = self.hub.text("/status/storeId").await?;
        let has_it = async || {
            let listed = self.vault.command("list", &[]).await?;
            let last =
                |line: &str| line.split_whitespace().nth(3)?.split_once('-')?.1.parse::<i64>().ok();
            let own = listed.lines().rev().filter(|line| line.contains(&store_id));
            ensure!(own.filter_map(last).next() >= Some(revision), "{listed}");
            Ok(revision)
        };
        self.hub.eventually("the backup to have every write", has_it).await
    }

    /// Asks for a base, and waits until it is verified.
    pub async fn take_base(&self) -> Result<()> {
        let asked = Timestamp::now();
        self.hub.annotate(TAKE_BASE, &asked.to_string()).await?;
        let is_verified = async || {
            let time = async |field| {
                anyhow::Ok(
                    self.hub
                        .text(&format!("/status/backup/{field}"))
                        .await?
                        .parse::<Timestamp>()?,
                )
            };
            let (base, verified) = (time("lastBase").await?, time("lastVerified").await?);
            ensure!(base > asked && verified >= base, "{base}, {verified}");
            Ok(())
        };
        self.hub.eventually("a new base", is_verified).await
    }
}

impl Deref for BackedUp {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

impl Tenant {
    /// Applies an EtcdTenantRestore that writes to this tenant.
    pub async fn apply_restore(&self, name: &str, spec: Value) -> Result<Object> {
        let defaults = json!({"tenantRef": {"name": self.name}});
        self.kube()
            .apply(manifest("EtcdTenantRestore", &self.namespace, name, defaults, spec))
            .await
    }

    /// Also waits until the restore has ended, and fails unless it is complete. Returns its status.
    pub async fn restore(&self, name: &str, spec: Value) -> Result<Value> {
        let restore = self.apply_restore(name, spec).await?;
        let status = ended(&restore).await?;
        restore
            .explain(if status["phase"] == "Completed" {
                Ok(status)
            } else {
                Err(anyhow::anyhow!("it failed"))
            })
            .await
    }

    /// Returns a second at which the tenant had its present keys, once the backup has it.
    pub async fn moment(&self) -> Result<String> {
        // On a busy machine the operator may miss a second.
        for _ in 0..20 {
            let second = Timestamp::now().as_second() + 1;
            let time = Timestamp::from_second(second)?.to_string();
            let name = format!("{}-at-{second}", self.name);
            let dry_run = self.apply_restore(&name, json!({"time": time, "dryRun": true})).await?;
            if ended(&dry_run).await?["phase"] == "Completed" {
                return Ok(time);
            }
        }
        anyhow::bail!("no second can be restored")
    }

    /// Its keys in `etcd`, without their prefix.
    pub async fn keys_in(&self, etcd: &Etcd) -> Result<Data> {
        let (prefix, all) = (self.prefix(), etcd.root().list(&self.prefix()).await?);
        Ok(all.into_iter().map(|(key, value)| (key.replacen(&prefix, "", 1), value)).collect())
    }
}

/// Waits until a restore is `Completed` or `Failed`, and returns its status.
pub async fn ended(restore: &Object) -> Result<Value> {
    let has_ended = async || {
        let (ready, status) = (restore.condition("Ready").await?, restore.field("/status").await?);
        ensure!(status["phase"] == "Completed" || status["phase"] == "Failed", "{ready:?}");
        Ok(status)
    };
    restore.eventually("the restore to end", has_ended).await
}

/// The counts of a restore's status: put, deleted, unchanged and skipped.
pub fn counts(status: &Value) -> Value {
    json!([status["put"], status["deleted"], status["unchanged"], status["skipped"]])
}

/// Writes `count` keys of `size` bytes under `prefix`, in large transactions.
pub async fn fill(access: &Access, prefix: &str, count: usize, size: usize) -> Result<()> {
    use etcd_client::{Txn, TxnOp};
    let numbers: Vec<usize> = (0..count).collect();
    for batch in numbers.chunks((500_000 / size.max(1)).clamp(1, 100)) {
        let put = |number| TxnOp::put(format!("{prefix}{number:06}"), "x".repeat(size), None);
        let txn = Txn::new().and_then(Vec::from_iter(batch.iter().map(put)));
        access.call(async |client| client.txn(txn.clone()).await).await?;
    }
    Ok(())
}

pub async fn delete_prefix(access: &Access, prefix: &str) -> Result<()> {
    let all = || Some(etcd_client::DeleteOptions::new().with_prefix());
    access.call(async |client| client.delete(prefix, all()).await).await.map(drop)
}
