//! A real S3 server, which is SeaweedFS, and a fault proxy for it.

mod proxy;

use std::{
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use object_store::{
    Certificate, ClientOptions, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use serde_json::json;

pub use self::proxy::{S3Fault, S3Proxy};
use crate::{
    Data, Port, data,
    process::Process,
    sandbox::{self, Folder},
    tools,
};

/// Signatures must name one. The server takes any.
const REGION: &str = "us-east-1";
const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_KEY: &str = "AWS_SECRET_ACCESS_KEY";

struct User {
    key_id: &'static str,
    secret_key: &'static str,
    actions: &'static [&'static str],
}

const ADMIN: User =
    User { key_id: "testbed-admin", secret_key: "testbed-admin-secret", actions: &["Admin"] };
const READER: User = User {
    key_id: "testbed-reader",
    secret_key: "testbed-reader-secret",
    actions: &["Read", "List"],
};
const USERS: [User; 2] = [ADMIN, READER];

impl User {
    fn data(&self) -> Data {
        data([(KEY_ID, self.key_id), (SECRET_KEY, self.secret_key)])
    }
}

/// A running S3 server. Dropping it kills the server and removes its data.
///
/// Unlike Amazon's, it has real folders: a path cannot be both an object and a prefix, a listing
/// goes folder by folder, and one with a delimiter shows an emptied folder for a while.
#[derive(Debug)]
pub struct S3 {
    pub process: Process,
    port: Port,
    _sockets: Sweeper,
    _other_ports: Vec<Port>,
    _folder: Folder,
}

impl S3 {
    /// It takes writes once [`S3::start`] returns. Tests that share a server use different paths.
    pub const BUCKET: &str = "backups";

    /// Takes 15 seconds, nearly all of them an idle warm-up that no flag shortens. So share one.
    pub async fn start() -> Result<Self> {
        let folder = Folder::new("s3")?;
        let identities = USERS.map(|user| {
            let keys = json!({"accessKey": user.key_id, "secretKey": user.secret_key});
            json!({"name": user.key_id, "credentials": [keys], "actions": user.actions})
        });
        let users = folder.write("users.json", json!({"identities": identities}).to_string())?;

        let mut command = sandbox::command(tools::program("weed")?)?;
        // It reads settings from WEED_* and AWS_* variables, and from its working folder.
        command.env_clear().envs(sandbox::go_settings()).current_dir(folder.path());
        command.env("TMPDIR", folder.path());
        command.args(["-logtostderr", "server", "-s3", "-dir=.", &format!("-s3.config={users}")]);
        command.args(["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-s3.port.iceberg=0", "-s3.iam=false"]);
        // Without peers it holds no election.
        command.arg("-master.peers=none");
        // Volumes take room only as they fill.
        command.args(["-master.volumeSizeLimitMB=256", "-volume.max=256"]);
        command.args(["-volume.minFreeSpace=64MiB", "-volume.preStopSeconds=0"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);

        let (mut other_ports, mut sockets) = (Vec::new(), Vec::new());
        let mut listen = |service: &str| {
            let (http, grpc) = (Port::reserve()?, Port::reserve()?);
            command.arg(format!("-{service}.port={}", http.number()));
            command.arg(format!("-{service}.port.grpc={}", grpc.number()));
            // No flag moves these into the folder.
            sockets.push(format!("/tmp/seaweedfs-{service}-grpc-{}.sock", grpc.number()));
            other_ports.push(grpc);
            anyhow::Ok(http)
        };
        let port = listen("s3")?;
        let inner = [listen("master")?, listen("volume")?, listen("filer")?];
        other_ports.extend(inner);

        let sockets = Sweeper::new(&sockets)?;
        let process = Process::spawn(command, folder.file("weed.log"))?;
        let s3 =
            Self { process, port, _sockets: sockets, _other_ports: other_ports, _folder: folder };
        s3.ready().await?;
        Ok(s3)
    }

    /// Waits until the bucket takes writes, as is needed after a restart of the process.
    pub async fn ready(&self) -> Result<()> {
        let client = impatient_client(&self.endpoint(), None)?;
        let probe = Path::from("probe");
        let write = async || {
            // An admin's first write makes the bucket. The next one waits out the master's warm-up.
            client.put(&probe, "probe".into()).await?;
            client.put(&probe, "probe".into()).await?;
            Ok(client.delete(&probe).await?)
        };
        self.process.wait_until("S3 to take a write", write).await
    }

    /// Such as `http://127.0.0.1:20123`.
    pub fn endpoint(&self) -> String {
        self.port.url("http")
    }

    /// Keys that may do everything, as `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
    pub fn credentials(&self) -> Data {
        ADMIN.data()
    }

    /// Keys that may only read and list.
    pub fn read_only_credentials(&self) -> Data {
        READER.data()
    }

    /// A client of the bucket that may do everything. It belongs to the runtime that first uses it.
    pub fn client(&self) -> Result<AmazonS3> {
        self.client_with(&self.credentials())
    }

    pub fn client_with(&self, credentials: &Data) -> Result<AmazonS3> {
        Ok(builder(&self.endpoint(), credentials, None)?.build()?)
    }
}

/// An admin's client that tries each request once.
fn impatient_client(url: &str, ca: Option<&str>) -> Result<AmazonS3> {
    let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
    Ok(builder(url, &ADMIN.data(), ca)?.with_retry(once).build()?)
}

fn builder(url: &str, credentials: &Data, ca: Option<&str>) -> Result<AmazonS3Builder> {
    // Without keys, the client would ask the metadata address for some.
    let key = |name| credentials.get(name).with_context(|| format!("the credentials lack {name}"));
    let mut options = ClientOptions::new().with_allow_http(true).with_no_system_certificates(true);
    // Only a proxy of its own, here for no host, makes it ignore those of the environment.
    options = options.with_proxy_url(url).with_proxy_excludes("127.0.0.1");
    if let Some(ca) = ca {
        options = options.with_root_certificate(Certificate::from_pem(ca.as_bytes())?);
    }
    Ok(AmazonS3Builder::new()
        .with_client_options(options)
        .with_endpoint(url)
        .with_region(REGION)
        .with_bucket_name(S3::BUCKET)
        .with_access_key_id(key(KEY_ID)?)
        .with_secret_access_key(key(SECRET_KEY)?))
}

/// Removes files outside the sandbox when it is dropped or this process ends, however it ends.
#[derive(Debug)]
struct Sweeper(Child);

impl Sweeper {
    fn new(files: &[String]) -> Result<Self> {
        let mut command = Command::new("sh");
        command.args(["-c", r#"trap '' HUP INT TERM; read -r _; rm -f "$@""#, "sweeper"]);
        // Outside the sandbox's group, which is killed before it could act.
        command.args(files).process_group(0).stdin(Stdio::piped());
        Ok(Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        // Waiting closes its pipe first.
        let _ = self.0.wait();
    }
}
