//! The kind cluster and the local registry of the development loop. Each step may be repeated.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{process, workspace};

pub const CLUSTER: &str = "etcdetcetc";
const REGISTRY: &str = "etcdetcetc-registry";
/// `dev/kind/registry.yaml` tells Tilt of this port.
const REGISTRY_PORT: u16 = 5001;

pub fn up() -> Result<()> {
    require(&["docker", "kind", "kubectl"])?;
    if registry_exists()? {
        run(&["docker", "start", REGISTRY])?;
    } else {
        let port = format!("--publish=127.0.0.1:{REGISTRY_PORT}:5000");
        let name = format!("--name={REGISTRY}");
        run(&["docker", "run", "--detach", "--restart=always", &port, &name, "registry:3.0.0"])?;
    }
    let node = format!("{CLUSTER}-control-plane");
    if run(&["kind", "get", "clusters"])?.lines().any(|name| name == CLUSTER) {
        run(&["docker", "start", &node])?;
        run(&["kind", "export", "kubeconfig", "--name", CLUSTER])?;
    } else {
        run(&["kind", "create", "cluster", "--name", CLUSTER, "--config=dev/kind/cluster.yaml"])?;
    }

    let networks = "--format={{range $name, $_ := .NetworkSettings.Networks}}{{$name}} {{end}}";
    if !run(&["docker", "inspect", networks, REGISTRY])?
        .split_whitespace()
        .any(|name| name == "kind")
    {
        run(&["docker", "network", "connect", "kind", REGISTRY])?;
    }
    // By name, since the registry's address changes when Docker restarts.
    let folder = format!("/etc/containerd/certs.d/localhost:{REGISTRY_PORT}");
    let hosts = format!(r#"[host."http://{REGISTRY}:5000"]"#);
    let write = r#"mkdir -p "$1" && echo "$2" >"$1/hosts.toml""#;
    run(&["docker", "exec", &node, "sh", "-c", write, "sh", &folder, &hosts])?;
    let context = format!("--context=kind-{CLUSTER}");
    run(&["kubectl", &context, "apply", "--filename=dev/kind/registry.yaml"])?;
    eprintln!("The cluster kind-{CLUSTER} is up. Now run `tilt up`.");
    Ok(())
}

pub fn down() -> Result<()> {
    require(&["docker", "kind"])?;
    run(&["kind", "delete", "cluster", "--name", CLUSTER])?;
    if registry_exists()? {
        run(&["docker", "rm", "--force", "--volumes", REGISTRY])?;
    }
    Ok(())
}

fn registry_exists() -> Result<bool> {
    let names = run(&["docker", "ps", "--all", "--format={{.Names}}"]);
    Ok(names.context("is Docker running?")?.lines().any(|name| name == REGISTRY))
}

fn require(programs: &[&str]) -> Result<()> {
    let missing: Vec<_> = programs.iter().copied().filter(|it| !process::is_on_path(it)).collect();
    ensure!(missing.is_empty(), "install {}, or use the devcontainer", missing.join(" and "));
    Ok(())
}

fn run(words: &[&str]) -> Result<String> {
    process::output(Command::new(words[0]).args(&words[1..]).current_dir(workspace::root()))
}
