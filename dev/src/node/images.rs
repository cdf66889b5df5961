//! The images on the node. It can pull none.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pack_image::{BIN, Image};

use crate::{
    eventually, process,
    sandbox::{self, Folder},
    tools,
};

/// Holds each installed etcd under the tag `v<version>`, laid out like the official image.
pub const ETCD_REPOSITORY: &str = "localhost/etcd";

/// A shell and the usual commands. It runs as root, unless a pod says otherwise.
pub const BUSYBOX: &str = "localhost/busybox:1";

pub(super) const PAUSE: &str = "localhost/pause:1";

pub(super) const HOST_BUSYBOX: &str = "/bin/busybox";

pub(super) async fn preload() -> Result<()> {
    eventually("containerd", async || process::run(ctr(&["version"])?).await).await?;
    let wait_for_a_signal = "trap exit TERM INT; busybox sleep 2147483647 & wait";
    let pause = Image {
        name: PAUSE.into(),
        programs: vec![HOST_BUSYBOX.into()],
        entrypoint: ["busybox", "sh", "-c", wait_for_a_signal].map(Into::into).into(),
        user: "65535:65535".into(),
        ..Image::default()
    };
    load(pause).await?;
    load(busybox().await?).await?;
    for (version, folder) in tools::etcd_releases() {
        let programs = ["etcd", "etcdctl", "etcdutl"].map(|name| folder.join(name));
        load(Image {
            name: format!("{ETCD_REPOSITORY}:v{version}"),
            // 3.4 has no etcdutl.
            programs: programs.into_iter().filter(|program| program.exists()).collect(),
            command: vec![format!("{BIN}/etcd")],
            env: sandbox::go_settings().map(|(name, value)| format!("{name}={value}")).collect(),
            ..Image::default()
        })
        .await?;
    }
    Ok(())
}

async fn busybox() -> Result<Image> {
    let mut list = sandbox::command(HOST_BUSYBOX)?;
    list.arg("--list");
    let link = |applet| (format!("/bin/{applet}"), format!("{BIN}/busybox"));
    Ok(Image {
        name: BUSYBOX.into(),
        programs: vec![PathBuf::from(HOST_BUSYBOX)],
        links: process::run(list).await?.lines().map(link).collect(),
        command: vec!["sh".into()],
        ..Image::default()
    })
}

pub(super) async fn load(image: Image) -> Result<()> {
    let folder = Folder::new("image")?;
    let archive = folder.path().join("image.tar");
    let path = archive.clone();
    tokio::task::spawn_blocking(move || image.write(&path)).await??;
    import(&archive).await
}

pub(super) async fn import(archive: &Path) -> Result<()> {
    let mut command = ctr(&["images", "import"])?;
    command.arg(archive);
    process::run(command).await.map(drop)
}

pub(super) async fn tag(name: &str, alias: &str) -> Result<()> {
    process::run(ctr(&["images", "tag", "--force", name, alias])?).await.map(drop)
}

fn ctr(args: &[&str]) -> Result<std::process::Command> {
    let mut command = sandbox::command("ctr")?;
    command.args(["--namespace", "k8s.io"]).args(args);
    Ok(command)
}
