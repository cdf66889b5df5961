//! A sidecar that admission adds to pods, as a service mesh or a log shipper would.

use anyhow::Result;
use serde_json::{Value, json};

use super::BUSYBOX;
use crate::{Kube, Object, kube::Webhook};

/// The sidecar reads this annotation of its pod through a volume, so it needs no `exec`.
const STATE: &str = "testbed.etcdetcetc.io/sidecar";
const PORT: u16 = 8099;

/// What the sidecar of one pod does. In a new pod it is `Ready`, and it never ends by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sidecar {
    Ready,
    /// It runs, and fails its readiness probe.
    Unready,
    /// It prints the panic of a damaged bbolt file and exits, at each start.
    Crashing,
}

impl Sidecar {
    /// The name of its container.
    pub const NAME: &str = "shipper";

    /// Adds the sidecar to each pod that is created in `namespace`, until the result is dropped.
    pub async fn inject(kube: &Kube, namespace: &str) -> Result<Webhook> {
        Webhook::start(kube, namespace, Self::add_to).await
    }

    /// Makes it the first container of a pod's manifest. It passes the `restricted` level.
    pub fn add_to(pod: &mut Value) {
        if pod["kind"] != "Pod" {
            return;
        }
        let script = format!(
            r#"trap exit TERM
            httpd -p {PORT} -h /dev/shm
            while :; do
              read -r state </sidecar/state
              case $state in
                Crashing) echo "panic: freepages: failed to get all reachable pages"; exit 2;;
                Unready) rm -f /dev/shm/ready;;
                *) : >/dev/shm/ready;;
              esac
              sleep 1 & wait $!
            done"#
        );
        let container = json!({
            "name": Self::NAME,
            "image": BUSYBOX,
            "command": ["sh", "-c", script],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": Self::NAME, "mountPath": "/sidecar"}],
            "readinessProbe": {"httpGet": {"path": "/ready", "port": PORT}, "periodSeconds": 1},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let field = json!({"fieldPath": format!("metadata.annotations['{STATE}']")});
        let items = json!([{"path": "state", "fieldRef": field}]);
        let volume = json!({"name": Self::NAME, "downwardAPI": {"items": items}});
        for (list, first) in [("containers", container), ("volumes", volume)] {
            let others = pod["spec"][list].as_array().cloned().unwrap_or_default();
            pod["spec"][list] = [first].into_iter().chain(others).collect();
        }
    }

    /// Has the sidecar of `pod` enter this state within seconds.
    pub async fn set(self, pod: &Object) -> Result<()> {
        pod.annotate(STATE, &format!("{self:?}")).await
    }
}
