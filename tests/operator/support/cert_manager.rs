//! cert-manager's own controllers, for one namespace, and the Certificates of the guide.

use testbed::{
    chart::in_checkout,
    pki::Identity,
    process::{self, Process},
    sandbox::{self, Folder},
    tools,
};

use super::*;

const GROUP: &str = "cert-manager.io/v1";

pub struct CertManager {
    /// The CA of the issuer `etcd`.
    pub authority: Authority,
    kube: Kube,
    namespace: String,
    _process: Process,
    _folder: Folder,
}

impl CertManager {
    /// Makes the guide's two issuers, and applies its Certificates.
    pub async fn start(kube: &Kube, namespace: &str) -> Result<Self> {
        let command = |argument: &str| {
            let mut command = sandbox::command(tools::program("cert-manager")?)?;
            command.env_clear().env("KUBECONFIG", kube.kubeconfig()).arg(argument);
            anyhow::Ok(command)
        };
        kube.apply_yaml(&process::run(command("crds")?).await?).await?;
        eventually("its kinds", async || kube.list(GROUP, "Issuer", namespace).await).await?;
        let folder = Folder::new("cert-manager")?;
        let process = Process::spawn(command(namespace)?, folder.file("log"))?;
        kube.show_log_on_failure(process.log_path());

        let apply = async |kind: &str, name: &str, spec: Value| {
            let metadata = json!({"namespace": namespace, "name": name});
            kube.apply(
                json!({"apiVersion": GROUP, "kind": kind, "metadata": metadata, "spec": spec}),
            )
            .await
        };
        apply("Issuer", "self", json!({"selfSigned": {}})).await?;
        for name in ["etcd", "etcd-peers"] {
            let key = json!({"algorithm": "ECDSA", "encoding": "PKCS8"});
            let spec = json!({"isCA": true, "commonName": name, "secretName": name, "duration": "87600h", "privateKey": key, "issuerRef": {"name": "self"}});
            apply("Certificate", name, spec).await?.ready().await?;
            apply("Issuer", name, json!({"ca": {"secretName": name}})).await?.ready().await?;
        }
        let guide = std::fs::read_to_string(in_checkout("doc/how-to/use-cert-manager.md"))?;
        let blocks = guide.split("```yaml").skip(1).filter_map(|it| it.split("```").next());
        kube.apply_yaml(&Vec::from_iter(blocks).join("---").replace("etcd-system", namespace))
            .await?;
        let ca = kube.secret(namespace, "etcd").data().await?;
        let (authority, kube, namespace) = (
            Authority::from_pem(&ca["tls.crt"], &ca["tls.key"]),
            kube.clone(),
            namespace.to_owned(),
        );
        Ok(Self { authority, kube, namespace, _process: process, _folder: folder })
    }

    pub fn certificate(&self, name: &str) -> Object {
        self.kube.object(GROUP, "Certificate", &self.namespace, name)
    }

    /// Waits until the Certificate is Ready, and returns what its Secret has.
    pub async fn issued(&self, name: &str) -> Result<Identity> {
        self.certificate(name).ready().await?;
        let mut data = self.kube.secret(&self.namespace, name).data().await?;
        let (cert, key) =
            data.remove("tls.crt").zip(data.remove("tls.key")).context("it is empty")?;
        Ok(Identity { cert, key })
    }

    /// Has it renewed as `cmctl renew` does, and returns the new certificate, which has a new key.
    pub async fn renew(&self, name: &str) -> Result<Identity> {
        let old = self.issued(name).await?;
        let issuing = json!({"type": "Issuing", "status": "True", "reason": "ManuallyTriggered"});
        let patch =
            json!([{"op": "add", "path": "/status/conditions/-", "value": issuing}]).to_string();
        let arguments = [
            "patch",
            "certificate",
            name,
            "-n",
            &self.namespace,
            "--subresource=status",
            "--type=json",
            "--patch",
            &patch,
        ];
        let certificate = self.certificate(name);
        let is_renewed = async || {
            let status = certificate.field("/status").await?;
            // While it has a next key, an issuance is under way.
            ensure!(
                status["nextPrivateKeySecretName"].is_null() && status["conditions"][1].is_null(),
                "{status}"
            );
            let now = self.issued(name).await?;
            if now.key == old.key {
                self.kube.kubectl(&arguments).await?;
                anyhow::bail!("it has the old key");
            }
            Ok(now)
        };
        certificate.eventually("its renewal", is_renewed).await
    }
}

/// Passes if the server at `endpoint` shows this certificate now.
pub async fn ensure_serves(endpoint: &str, identity: &Identity) -> Result<()> {
    let mut openssl = sandbox::command("openssl")?;
    openssl.args(["s_client", "-connect", endpoint.trim_start_matches("https://")]);
    let (printed, leaf) =
        (process::output(openssl).await?.stdout, identity.cert.split("-----END").next());
    ensure!(
        String::from_utf8_lossy(&printed).contains(leaf.context("it is no PEM")?),
        "{endpoint} has another certificate"
    );
    Ok(())
}
