//! `kubectl etc status`.

use anyhow::Result;
use api::{
    BackupStatus, ConditionType, Conditions, EtcdBackupStore, EtcdCluster, EtcdClusterDrain,
    EtcdGateway, EtcdTenantImport, EtcdTenantMigration, EtcdTenantRestore, LeftoverKind,
    MemberSummary, ObjectKey,
};
use kube::Resource;
use serde::Serialize;

use crate::Exit;
use crate::arguments::Name;
use crate::output::{or_dash, show, size, table};
use crate::session::{Brief, Session};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    clusters: Vec<Cluster>,
    tenants: usize,
    ready_tenants: usize,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Cluster {
    #[serde(flatten)]
    key: ObjectKey,
    state: String,
    version: Option<String>,
    leader: Option<String>,
    members: Vec<MemberSummary>,
    db_size: Option<String>,
    tenants: i64,
    leftover_bytes: i64,
    backup_state: Option<String>,
    backup: Option<BackupStatus>,
}

#[derive(Serialize)]
struct Problem {
    kind: String,
    #[serde(flatten)]
    key: ObjectKey,
    reason: String,
    message: String,
}

fn problem(kind: &str, key: ObjectKey, conditions: &Conditions) -> Option<Problem> {
    let (reason, message) = match conditions.get(ConditionType::Ready) {
        Some(ready) if ready.status == "True" => return None,
        Some(ready) => (ready.reason.clone(), ready.message.clone()),
        None => (
            "Pending".to_owned(),
            "the operator has yet to look at it; check that it runs, and serves this namespace"
                .to_owned(),
        ),
    };
    Some(Problem { kind: kind.to_owned(), key, reason, message })
}

/// Those of the objects that `concerns` picks, as far as the user may see them.
async fn problems_of<K: Resource<DynamicType = ()>>(
    session: &Session,
    namespace: Option<&str>,
    concerns: impl Fn(&Brief) -> bool,
) -> Result<Vec<Problem>> {
    let all = session.list::<K, Brief>(namespace).await?.unwrap_or_default();
    Ok(all
        .iter()
        .filter(|it| concerns(it))
        .filter_map(|it| problem(&K::kind(&()), it.key(), &it.status.conditions))
        .collect())
}

pub async fn run(session: &Session, cluster: Option<Name>) -> Result<Exit> {
    let only = cluster.map(|it| session.key(&it));
    let (clusters, tenants) = session.fleet(only.as_ref()).await?;
    let (beside, everywhere) =
        only.as_ref().map_or((session.scope(), session.scope()), |it| (Some(&it.namespace), None));
    let is_all = only.is_none();
    let of_tenant = |it: &Brief| {
        let tenant = it.resolve(&it.spec.tenant_ref);
        (is_all && everywhere.is_none()) || tenants.iter().any(|it| Some(it.key()) == tenant)
    };
    let of_cluster = |drain: &Brief| {
        (is_all && everywhere.is_none())
            || clusters.iter().any(|it| Some(ObjectKey::of(it)) == drain.cluster())
    };
    let is_used = |it: &Brief| {
        let (name, used) = (it.key().name, |cluster: &EtcdCluster| {
            [
                cluster.gateway().map(str::to_owned),
                cluster.spec.backup.as_ref().map(|it| it.store_ref.name.clone()),
            ]
        });
        is_all || clusters.iter().flat_map(used).any(|it| it.as_ref() == Some(&name))
    };
    let others = tokio::try_join!(
        problems_of::<EtcdGateway>(session, beside, is_used),
        problems_of::<EtcdBackupStore>(session, beside, is_used),
        problems_of::<EtcdTenantRestore>(session, everywhere, |it| is_all || of_tenant(it)),
        problems_of::<EtcdTenantMigration>(session, None, of_tenant),
        problems_of::<EtcdTenantImport>(session, None, of_tenant),
        problems_of::<EtcdClusterDrain>(session, None, of_cluster),
    )?;
    let of_tenants = Vec::from_iter(
        tenants.iter().filter_map(|it| problem("EtcdTenant", it.key(), &it.status.conditions)),
    );
    let ready_tenants = tenants.len() - of_tenants.len();
    let of_clusters = clusters.iter().filter_map(|it| {
        problem("EtcdCluster", ObjectKey::of(it), &it.status.clone().unwrap_or_default().conditions)
    });
    let problems = [
        of_clusters.collect(),
        others.0,
        others.1,
        of_tenants,
        others.2,
        others.3,
        others.4,
        others.5,
    ]
    .into_iter()
    .flatten()
    .collect();
    let report = Report {
        clusters: clusters.into_iter().map(describe).collect(),
        tenants: tenants.len(),
        ready_tenants,
        problems,
    };
    show(session, &report, || report.text(!is_all))?;
    Ok(if report.problems.is_empty() { Exit::Fine } else { Exit::NotReady })
}

fn describe(cluster: EtcdCluster) -> Cluster {
    let (key, status) = (ObjectKey::of(&cluster), cluster.status.unwrap_or_default());
    let leftovers = status.leftovers.unwrap_or_default();
    Cluster {
        key,
        state: status.conditions.ready_reason().unwrap_or("Pending").to_owned(),
        version: status.version,
        leader: status.leader,
        members: status.members,
        db_size: status.db_size,
        tenants: status.tenants,
        leftover_bytes: [LeftoverKind::Retained, LeftoverKind::Stale, LeftoverKind::Orphaned]
            .iter()
            .map(|it| leftovers.total(*it).bytes)
            .sum(),
        backup_state: status.conditions.get(ConditionType::BackedUp).map(|it| it.reason.clone()),
        backup: status.backup,
    }
}

impl Report {
    fn text(&self, shows_members: bool) -> String {
        let clusters = self.clusters.iter().map(|it| {
            let healthy = it.members.iter().filter(|it| it.healthy).count();
            let until = it.backup.as_ref().and_then(|it| it.recoverable_until.as_ref());
            [
                it.key.to_string(),
                it.state.clone(),
                or_dash(it.version.as_ref()),
                format!("{healthy}/{}", it.members.len()),
                or_dash(it.db_size.as_ref()),
                it.tenants.to_string(),
                size(it.leftover_bytes),
                or_dash(it.backup_state.as_ref()),
                or_dash(until.map(|it| it.0)),
            ]
        });
        let members = self.clusters.iter().filter(|_| shows_members).flat_map(|cluster| {
            cluster.members.iter().map(|it| {
                let role = match it.learner {
                    true => "learner",
                    false if cluster.leader.as_ref() == Some(&it.name) => "leader",
                    false => "follower",
                };
                [it.name.clone(), role.to_owned(), it.healthy.to_string(), it.endpoint.clone()]
            })
        });
        let problems = self
            .problems
            .iter()
            .map(|it| [it.kind.clone(), it.key.to_string(), it.reason.clone(), it.message.clone()]);
        let parts = [
            table(
                [
                    "CLUSTER",
                    "STATE",
                    "VERSION",
                    "MEMBERS",
                    "SIZE",
                    "TENANTS",
                    "LEFTOVERS",
                    "BACKUP",
                    "BACKED UP UNTIL",
                ],
                clusters,
            ),
            table(["MEMBER", "ROLE", "HEALTHY", "ENDPOINT"], members),
            format!("Tenants that are Ready: {} of {}", self.ready_tenants, self.tenants),
            table(["NOT READY", "NAME", "REASON", "CAUSE AND FIX"], problems),
        ];
        Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("\n\n")
    }
}
