//! `kubectl etc ctl`. The password goes through the environment, and the private key stays in this process.

use std::ffi::OsString;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use api::EtcdTenant;
use http::Uri;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::arguments::Name;
use crate::relay::{Relay, Upstream};
use crate::session::Session;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn run(session: &Session, tenant: &Name, arguments: &[OsString]) -> Result<ExitCode> {
    let key = session.key(tenant);
    let status = session.get::<EtcdTenant>(&key).await?.status.unwrap_or_default();
    let (secret, config_map) = status
        .secret_name
        .zip(status.config_map_name)
        .with_context(|| format!("{key} has no credentials yet; see `kubectl etc status`"))?;
    let secret = session.get::<Secret>(&key.sibling(secret)).await?.data.unwrap_or_default();
    let config = session.get::<ConfigMap>(&key.sibling(config_map)).await?.data.unwrap_or_default();
    let urls = ["externalEndpoints", "endpoints"]
        .iter()
        .filter_map(|it| config.get(*it))
        .flat_map(|it| it.split(','));
    let urls = urls
        .map(str::parse)
        .collect::<Result<Vec<Uri>, _>>()
        .context("the ConfigMap has an endpoint that is no URL")?;
    let (url, address, _forward) = reach(session, &urls).await?;
    let value = |key: &str| secret.get(key).map(|it| &*it.0);
    let ca = value("ca.crt").filter(|_| url.scheme_str() == Some("https"));
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let relay =
        Relay::bind(Upstream::new(address, host, ca, value("tls.crt").zip(value("tls.key")))?)?;

    let mut etcdctl = Command::new("etcdctl");
    for name in ["CACERT", "CERT", "KEY", "USER", "PASSWORD", "DISCOVERY_SRV"] {
        etcdctl.env_remove(format!("ETCDCTL_{name}"));
    }
    etcdctl.args(arguments).env("ETCDCTL_ENDPOINTS", relay.endpoint());
    // Only this user can reach the relay, which checks the server.
    etcdctl
        .env("ETCDCTL_INSECURE_TRANSPORT", "false")
        .env("ETCDCTL_INSECURE_SKIP_TLS_VERIFY", "true");
    if let Some((user, password)) = value("username").zip(value("password")) {
        etcdctl
            .env("ETCDCTL_USER", &*String::from_utf8_lossy(user))
            .env("ETCDCTL_PASSWORD", &*String::from_utf8_lossy(password));
    }
    let mut etcdctl =
        etcdctl.kill_on_drop(true).spawn().context("cannot run etcdctl; put it on your PATH")?;
    tokio::select! {
        status = etcdctl.wait() => Ok(status?.code().and_then(|it| u8::try_from(it).ok()).map_or(ExitCode::FAILURE, ExitCode::from)),
        error = relay.serve() => Err(error),
        _ = tokio::signal::ctrl_c() => Ok(ExitCode::from(130)),
    }
}

/// The first URL that answers, with the address to dial for it. A Service's name that does not is reached by a port-forward.
async fn reach<'a>(session: &Session, urls: &'a [Uri]) -> Result<(&'a Uri, String, Option<Child>)> {
    let port = |url: &Uri| {
        url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
    };
    let service = |url: &'a Uri| match *Vec::from_iter(url.host()?.split('.')) {
        [name, namespace, "svc", ..] => Some((url, name, namespace)),
        _ => None,
    };
    // Outside the cluster, a Service's name means nothing, or something else.
    let is_inside = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    for url in urls.iter().filter(|it| is_inside || service(it).is_none()) {
        let address = format!("{}:{}", url.host().unwrap_or_default(), port(url));
        if let Ok(Ok(_)) = timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await {
            return Ok((url, address, None));
        }
    }
    let Some((url, name, namespace)) = urls.iter().find_map(service) else {
        bail!("no endpoint answers: {urls:?}")
    };
    let mut kubectl = Command::new("kubectl");
    kubectl.args([
        "port-forward",
        "--address=127.0.0.1",
        &format!("--namespace={namespace}"),
        &format!("service/{name}"),
        &format!(":{}", port(url)),
    ]);
    kubectl.args(session.global.context.iter().map(|it| format!("--context={it}")));
    kubectl.envs(session.global.kubeconfig.iter().map(|it| ("KUBECONFIG", it)));
    let mut forward = kubectl
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("cannot run kubectl")?;
    let mut lines = BufReader::new(forward.stdout.take().context("kubectl has no output")?).lines();
    let line = timeout(FORWARD_TIMEOUT, lines.next_line())
        .await
        .ok()
        .and_then(Result::ok)
        .flatten()
        .unwrap_or_default();
    let address = line.strip_prefix("Forwarding from ").and_then(|it| it.split(' ').next()).with_context(|| {
        format!("cannot forward a port to the Service {namespace}/{name}; that needs pods/portforward there, unless the gateway has externalEndpoints")
    })?;
    // It prints a line for each connection, and would end on a closed pipe.
    tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
    Ok((url, address.to_owned(), Some(forward)))
}
