//! `kubectl etc top`.

use anyhow::Result;
use api::{AccessMode, Leftovers, ObjectKey, Usage};
use serde::Serialize;

use crate::arguments::Name;
use crate::output::{or_dash, show, size, table};
use crate::session::Session;
use crate::{Exit, load};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    tenant: ObjectKey,
    cluster: ObjectKey,
    /// How the tenant is served, or what kind of leftover this is.
    kind: &'static str,
    #[serde(flatten)]
    usage: Usage,
    calls_per_second: Option<f64>,
}

pub async fn run(session: &Session, cluster: Option<Name>) -> Result<Exit> {
    let (clusters, tenants) = session.fleet(cluster.map(|it| session.key(&it)).as_ref()).await?;
    let gateways = tenants
        .iter()
        .filter_map(|it| Some(it.status.cluster.as_ref()?.sibling(it.status.gateway.as_ref()?)));
    let load = load::measure(session, gateways.collect()).await;
    let live = tenants.iter().filter_map(|it| {
        let (tenant, cluster) = (it.key(), it.status.cluster.clone()?);
        let rates = it.status.gateway.as_ref().and_then(|name| load.get(&cluster.sibling(name)));
        Some(Row {
            calls_per_second: rates.map(|it| it.get(&tenant).copied().unwrap_or(0.0)),
            kind: if it.status.access == Some(AccessMode::Gateway) { "Gateway" } else { "Direct" },
            usage: it.status.usage.unwrap_or_default(),
            tenant,
            cluster,
        })
    });
    let left = clusters.iter().flat_map(|cluster| {
        let leftovers =
            cluster.status.iter().flat_map(|it| &it.leftovers).flat_map(|it| &it.largest);
        leftovers.map(|it| Row {
            tenant: it.tenant.clone(),
            cluster: ObjectKey::of(cluster),
            kind: it.kind.into(),
            usage: it.usage,
            calls_per_second: None,
        })
    });
    for cluster in &clusters {
        if cluster.status.iter().flat_map(|it| &it.leftovers).any(Leftovers::is_cut_short) {
            eprintln!("Only the largest leftovers of {} are shown.", ObjectKey::of(cluster));
        }
    }
    let mut rows = Vec::from_iter(live.chain(left));
    rows.sort_by_key(|it| std::cmp::Reverse(it.usage.bytes));
    let cells = |it: &Row| {
        let calls = or_dash(it.calls_per_second.map(f64::round));
        [
            it.tenant.to_string(),
            it.cluster.to_string(),
            it.kind.to_owned(),
            it.usage.keys.to_string(),
            size(it.usage.bytes),
            calls,
        ]
    };
    let text = || match &*rows {
        [] => "There are no tenants here. Try -A.".to_owned(),
        rows => {
            table(["TENANT", "CLUSTER", "KIND", "KEYS", "SIZE", "CALLS/S"], rows.iter().map(cells))
        }
    };
    show(session, &rows, text).map(|()| Exit::Fine)
}
