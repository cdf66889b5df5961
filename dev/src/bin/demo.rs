//! The product on this machine, with a walk-through or for the tutorial. `cargo xtask demo` runs it.

use std::{fs, os::unix::fs::symlink, path::PathBuf, sync::LazyLock, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use testbed::{
    Access, ControlPlane, Etcd, Gateway, Kube, Operator, etcd::Version, examples, kube::Guest,
    sandbox::Folder, tools,
};
use tokio::signal::unix::{SignalKind, signal};

/// Starts Kubernetes, two etcds, the operator and a gateway on loopback, and waits for Ctrl-C.
#[derive(Parser)]
struct Args {
    /// Exit after showing two tenants, a denial, a restore, a move, a gateway and a move behind it.
    #[arg(long)]
    once: bool,
    /// Show nothing, and leave the etcds empty for the tutorial.
    #[arg(long, conflicts_with = "once")]
    empty: bool,
    /// The operator's binary.
    #[arg(long, env = "TESTBED_OPERATOR")]
    operator: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the demo stops its servers and removes their files.
    tokio::select! {
        outcome = demo(&args) => outcome?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    println!("\nStopped everything and cleaned up.");
    Ok(())
}

async fn demo(args: &Args) -> Result<()> {
    // A folder that is named with --tools may hold any release.
    let releases = [Version::DEFAULT, Version::V3_7, Version::V3_5];
    let release = releases.into_iter().find(|it| it.number().is_ok()).unwrap_or(Version::DEFAULT);
    let builder = Etcd::builder().version(release);

    step(&format!("Starting two etcds, hub and spare: {} with TLS and auth", release.number()?));
    let (hub, spare) = (builder.clone().start().await?, builder.clone().start().await?);
    step("Starting kube-apiserver and installing the CRDs");
    let plane = ControlPlane::start_with(&args.operator, builder).await?;
    step("Starting the operator");
    let backups = Folder::new("backups")?;
    let operator = Operator::builder(&plane)
        .set("--backup-dir", &backups.file(""))
        .set("--health-interval", "5s")
        .set("--resync-interval", "10s")
        .start()?;

    let kube = plane.admin().await?;
    kube.show_log_on_failure(operator.process.log_path());
    step("Starting the gateway etcd-system/main, with two replicas");
    kube.create_namespace("etcd-system").await?;
    let _gateway = Gateway::start(&kube, &args.operator, ("etcd-system", "main"), 2).await?;

    if !args.empty {
        walk_through(&kube, &hub, &spare, &backups).await?;
        show_gateway(&kube).await?;
        move_control_plane(&kube).await?;
    }
    if args.once {
        return Ok(());
    }
    let folder = Folder::new("tutorial")?;
    let script = prepare_shell(&folder, &plane, &hub, &spare, &backups)?;
    step("Ready. For kubectl and etcdctl, run this in another terminal:");
    show(&format!("source {}", quoted(&script)));
    println!("The operator logs to {}", operator.process.log_path().display());
    println!("Press Ctrl-C to stop.");
    std::future::pending().await
}

/// Writes the files that the tutorial uses. Returns the path of a script that sets a shell up.
fn prepare_shell(
    folder: &Folder,
    plane: &ControlPlane,
    hub: &Etcd,
    spare: &Etcd,
    backups: &Folder,
) -> Result<String> {
    let bin = folder.path().join("bin");
    fs::create_dir(&bin)?;
    symlink(tools::program("kubectl")?.canonicalize()?, bin.join("kubectl"))?;
    symlink(hub.version.program("etcdctl")?.canonicalize()?, bin.join("etcdctl"))?;

    let mut script = format!("cd {}\nexport PATH=\"$PWD/bin:$PATH\"\n", quoted(&folder.file("")));
    let mut export = |name: &str, value: &str| {
        script += &format!("export {name}={}\n", quoted(value));
    };
    export("KUBECONFIG", plane.api_server.admin_kubeconfig());
    export("KUBECACHEDIR", &folder.file("cache"));
    export("BACKUP_DIR", &backups.path().to_string_lossy());
    for (name, etcd) in [("hub", hub), ("spare", spare)] {
        export(&format!("{}_ENDPOINT", name.to_uppercase()), &etcd.endpoints().join(","));
        fs::create_dir(folder.path().join(name))?;
        for (key, value) in etcd.root().secret() {
            folder.write(&format!("{name}/{key}"), value)?;
        }
    }
    folder.write("env.sh", script)
}

/// `text` as one word of a shell command.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Applies the examples, and uses the tenants that they make.
async fn walk_through(kube: &Kube, hub: &Etcd, spare: &Etcd, backups: &Folder) -> Result<()> {
    step("Applying dev/examples");
    show(&examples::apply(kube, hub).await?);
    step("Waiting for Ready");
    wait_and_list(kube, "etcdclusters").await?;
    wait_and_list(kube, "etcdtenants").await?;

    step("Using team-a's Secret and ConfigMap, as a pod would");
    let (team_a, own_prefix) = mount(kube, "team-a").await?;
    let (_, neighbours_prefix) = mount(kube, "team-b").await?;
    let key = format!("{own_prefix}greeting");
    team_a.put(&key, "hello").await?;
    let value = team_a.get(&key).await?.context("the key is gone")?;
    show(&format!("put {key}: OK\nget {key}: {value}"));
    let key = format!("{neighbours_prefix}greeting");
    team_a.ensure_denied(&key).await?;
    show(&format!("put {key}: denied\nget {key}: denied"));

    step("Backing hub up to a folder");
    examples::back_up(kube, &backups.path().join("vault")).await?;
    wait_and_list(kube, "etcdbackupstores").await?;

    step("Deleting team-a's key, and restoring its tenant");
    let (key, revision) = (format!("{own_prefix}greeting"), hub.revision().await?);
    team_a.call(async |etcd| etcd.delete(key.as_str(), None).await).await?;
    ensure!(team_a.get(&key).await?.is_none(), "the key is still there");
    show(&format!("del {key}: OK\nget {key}: not found"));
    show(&examples::apply_restore(kube, revision).await?);
    wait_and_list(kube, "etcdtenantrestores").await?;
    let value = team_a.get(&key).await?.context("the key did not come back")?;
    show(&format!("get {key} after the restore: {value}"));

    step("Moving team-a's tenant to the second etcd");
    show(&examples::apply_migration(kube, spare).await?);
    wait_and_list(kube, "etcdtenantmigrations").await?;
    let (moved, _) = mount(kube, "team-a").await?;
    let value = moved.get(&key).await?.context("the key did not move")?;
    team_a.ensure_denied(&key).await?;
    show(&format!("get {key} on the new endpoints: {value}\nget {key} on the old ones: denied"));
    Ok(())
}

/// Has hub serve new tenants through the gateway, and gives two of them the same key.
async fn show_gateway(kube: &Kube) -> Result<()> {
    step("Serving hub's new tenants through the gateway");
    show(&examples::apply_gateway_tenants(kube).await?);
    wait_and_list(kube, "etcdtenants").await?;
    let mut tenants = Vec::new();
    for team in ["team-a", "team-b"] {
        let (secret, config_map) =
            (kube.secret(team, "own-etcd"), kube.config_map(team, "own-etcd"));
        let access = Access::from_outputs(&secret.data().await?, &config_map.data().await?)?;
        access.put("/registry/owner", team).await?;
        tenants.push((team, access));
    }
    for (team, access) in tenants {
        show(&format!("every key that {team} sees: {:?}", access.list("").await?));
    }
    Ok(())
}

/// Moves a running Kubernetes control plane from hub to spare.
async fn move_control_plane(kube: &Kube) -> Result<()> {
    step("Starting a kube-apiserver and a controller-manager on a tenant of hub");
    show(&examples::apply_control_plane(kube).await?);
    kube.object("etcdetcetc.io/v1alpha1", "EtcdTenant", "team-a", "control-plane").ready().await?;
    let (secret, config_map) = (
        kube.secret("team-a", "control-plane-etcd"),
        kube.config_map("team-a", "control-plane-etcd"),
    );
    let guest =
        Guest::start(&Access::from_outputs(&secret.data().await?, &config_map.data().await?)?)
            .await?;
    step("Moving it to spare, while Deployments are scaled");
    let work = async {
        show(&examples::move_control_plane(kube).await?);
        wait_and_list(kube, "etcdtenantmigrations").await
    };
    let writes = guest.undisturbed_by(work).await?;
    show(&format!(
        "{writes} writes meanwhile: none failed, nothing restarted, and no informer listed again"
    ));
    Ok(())
}

async fn wait_and_list(kube: &Kube, kind: &str) -> Result<()> {
    kube.kubectl(&[
        "wait",
        "--for=condition=Ready",
        "--timeout=60s",
        "--all",
        "--all-namespaces",
        kind,
    ])
    .await?;
    show(&kube.kubectl(&["get", "--all-namespaces", "--output=wide", kind]).await?);
    Ok(())
}

/// The credentials and the prefix of the example tenant in `namespace`.
async fn mount(kube: &Kube, namespace: &str) -> Result<(Access, String)> {
    let secret = kube.secret(namespace, "app-etcd").data().await?;
    let config_map = kube.config_map(namespace, "app-etcd").data().await?;
    let prefix = config_map.get("prefix").context("the ConfigMap has no `prefix`")?;
    Ok((Access::from_outputs(&secret, &config_map)?, prefix.clone()))
}

fn step(text: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    println!("[{:4.1}s] {text}", START.elapsed().as_secs_f32());
}

fn show(text: &str) {
    for line in text.lines() {
        println!("        {line}");
    }
}
