//! The operator's real binary as a child process.

use std::{process::ExitStatus, sync::Arc, time::Duration};

use anyhow::Result;

use crate::{
    ControlPlane, Proxy,
    listener::Listener,
    process::Process,
    sandbox::{self, Folder},
};

/// The default `--resync-interval` here.
pub const RESYNC: Duration = Duration::from_secs(2);

/// The default `--rotation-grace` here.
pub const ROTATION_GRACE: Duration = Duration::from_secs(3);

/// A running operator. Dropping it kills it.
#[derive(Debug)]
pub struct Operator {
    pub process: Arc<Process>,
    _folder: Folder,
}

/// By default: all namespaces, the operator's own account, and intervals short enough for tests.
#[derive(Clone)]
#[must_use]
pub struct Builder<'a> {
    plane: &'a ControlPlane,
    url: String,
    namespaces: Vec<String>,
    flags: Vec<String>,
    env: Vec<(String, String)>,
}

impl Operator {
    pub fn builder(plane: &ControlPlane) -> Builder<'_> {
        let builder = Builder {
            plane,
            url: plane.api_server.url(),
            namespaces: Vec::new(),
            flags: Vec::new(),
            env: Vec::new(),
        };
        builder
            .set("--listen", "127.0.0.1:0")
            .set("--gateway-image", "localhost/etcdetcetc")
            // At rest, checks are most of what a test costs, and several tests share the cores.
            .set("--health-interval", "1s")
            .set("--resync-interval", &format!("{}s", RESYNC.as_secs()))
            .set("--rotation-grace", &format!("{}s", ROTATION_GRACE.as_secs()))
    }

    /// All that it has printed, across restarts.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn terminate(&self) -> Result<ExitStatus> {
        self.process.signal("TERM")?;
        self.process.exited().await
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    /// Kills it if it runs, and starts it with the same flags.
    pub fn restart(&self) -> Result<()> {
        self.process.restart()
    }

    /// Restarts it, and waits until the new process has reconciled an object of `kind`.
    pub async fn restart_and_reconcile(&self, kind: &str) -> Result<()> {
        self.kill();
        let earlier = self.log().len();
        self.restart()?;
        let reconciles = format!(r#"reconcile_duration_seconds_count{{kind="{kind}"}}"#);
        Listener::logged_after(self, earlier).await?.wait_metric(&reconciles, |n| n > 0.0).await?;
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.process.exit_status().is_none()
    }
}

impl Builder<'_> {
    /// Limits it to this namespace and those of other calls.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespaces.push(format!("--namespace={namespace}"));
        self
    }

    /// Sets a flag that takes a value, in place of any earlier setting.
    pub fn set(mut self, flag: &str, value: &str) -> Self {
        let start = format!("{flag}=");
        self.flags.retain(|earlier| !earlier.starts_with(&start));
        self.flags.push(start + value);
        self
    }

    /// Adds a flag that takes no value.
    pub fn switch(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Makes both intervals an hour, so that only a watch can explain what it does next.
    pub fn without_timers(self) -> Self {
        self.set("--health-interval", "1h").set("--resync-interval", "1h")
    }

    /// Leaves the intervals at the operator's own defaults.
    pub fn as_in_production(mut self) -> Self {
        self.flags
            .retain(|flag| flag.starts_with("--listen=") || flag.starts_with("--gateway-image="));
        self
    }

    /// Has it reach the API server through `proxy`.
    pub fn through(self, proxy: &Proxy) -> Self {
        Self { url: proxy.url().to_owned(), ..self }
    }

    pub fn start(self) -> Result<Operator> {
        let folder = Folder::new("operator")?;
        let kubeconfig = folder.write("kubeconfig", self.plane.operator_kubeconfig(&self.url))?;
        let mut command = sandbox::command(&self.plane.operator_program)?;
        command.arg("run").args(self.namespaces).args(self.flags);
        // The caller's ETCDETCETC_* and proxy variables must not steer it.
        command.env_clear().env("KUBECONFIG", kubeconfig).env("NO_COLOR", "1");
        command
            .envs(std::env::var_os("RUST_LOG").map(|filter| ("RUST_LOG", filter)))
            .envs(self.env);
        let process = Arc::new(Process::spawn(command, folder.file("operator.log"))?);
        Ok(Operator { process, _folder: folder })
    }
}
