//! What goes wrong, and how it heals.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::api::DeleteParams;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use testbed::{
    Object, Operator, Proxy,
    etcd::Member,
    eventually,
    node::{Rules, Sidecar},
    process::Process,
};

use crate::{
    environment::{Environment, Plane},
    managed,
    names::{OPERATORS, PLATFORM},
};

/// From less than an election to more than a call's deadline.
const OUTAGE_MILLISECONDS: std::ops::Range<u64> = 500..8000;
/// On top, for the kubelet to pass the change on and to report what came of it.
const SIDECAR_DELAY: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillLeader,
    KillOperators,
    RestartApiServer,
    KillMember,
    FreezeMember,
    /// Kills or freezes a replica.
    StopGateway,
    /// From the operator and the clients, but not from its peers.
    CutOffMember,
    /// From its peers, and sometimes from everyone.
    PartitionPod,
    /// In one pod or in all: they turn unready, or crash with the words of a damaged etcd.
    FailSidecars,
}

enum Outage<'a> {
    Killed(&'a Member),
    Frozen(&'a Member),
    GatewayStopped(&'a Process),
    CutOff(&'a Proxy),
    Partitioned(Rules),
    SidecarFailed(Box<Object>),
}

pub struct Outages<'a> {
    environment: &'a Environment,
    /// With when each ends.
    current: Vec<(Instant, Outage<'a>)>,
}

impl<'a> Outages<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self { environment, current: Vec::new() }
    }

    /// Says what it did, if the fault applies.
    pub async fn inflict(&mut self, fault: Fault, random: &mut StdRng) -> Result<Option<String>> {
        let environment = self.environment;
        let length = Duration::from_millis(random.random_range(OUTAGE_MILLISECONDS));
        let cluster = environment.external.choose(random).context("there is no cluster")?;
        let index = random.random_range(0..cluster.proxies.len());
        let member = &cluster.etcd.members[index];
        let name = format!("{} of {}", member.name, cluster.object.name);

        let (outage, done) = match (fault, &environment.plane) {
            (Fault::KillLeader, _) => {
                let lease = environment.kube.object(
                    "coordination.k8s.io/v1",
                    "Lease",
                    OPERATORS,
                    "etcdetcetc",
                );
                let leader: usize = lease.text("/spec/holderIdentity").await?.parse()?;
                environment.operators.get(leader).context("a stranger leads")?.kill();
                return Ok(Some(format!("kill operator {leader}, which leads")));
            }
            (Fault::KillOperators, _) => {
                environment.operators.iter().for_each(Operator::kill);
                return Ok(Some("kill both operators".to_owned()));
            }
            (Fault::RestartApiServer, plane) => {
                plane.restart_api_server()?;
                return Ok(Some("restart the API server".to_owned()));
            }
            (Fault::KillMember, Plane::OfNode(_)) if random.random_ratio(1, 3) => {
                let pod = managed::any_pod(&environment.kube, random).await?;
                let at_once = DeleteParams::default().grace_period(1);
                environment.kube.api("v1", "Pod", PLATFORM).delete(&pod.name, &at_once).await?;
                return Ok(Some(format!("delete {pod}")));
            }
            (Fault::KillMember, _) => {
                member.stop();
                (Outage::Killed(member), format!("kill {name}"))
            }
            (Fault::FreezeMember, _) => {
                member.freeze()?;
                (Outage::Frozen(member), format!("freeze {name}"))
            }
            (Fault::StopGateway, _) => {
                let replica =
                    environment.gateway.replicas.choose(random).context("there is no replica")?;
                let signal = if random.random() { "KILL" } else { "STOP" };
                replica.process.signal(signal)?;
                (
                    Outage::GatewayStopped(&replica.process),
                    format!("send {signal} to {}", replica.pod.name),
                )
            }
            (Fault::CutOffMember, _) => {
                cluster.proxies[index].stall();
                (Outage::CutOff(&cluster.proxies[index]), format!("cut off {name}"))
            }
            (Fault::PartitionPod, Plane::OfNode(node)) => {
                let closed: &[u16] = if random.random() { &[2379, 2380] } else { &[] };
                let pod = managed::any_pod(&environment.kube, random).await?;
                let partition =
                    node.partition(&[pod.text("/status/podIP").await?.parse()?], closed)?;
                (Outage::Partitioned(partition), format!("partition {pod}, closing {closed:?},"))
            }
            (Fault::FailSidecars, Plane::OfNode(_)) => {
                let state = if random.random() { Sidecar::Crashing } else { Sidecar::Unready };
                let pods = match random.random() {
                    true => managed::all_pods(&environment.kube).await?,
                    false => vec![managed::any_pod(&environment.kube, random).await?],
                };
                let length = length + SIDECAR_DELAY;
                for pod in &pods {
                    // First, as a call that fails may still have worked.
                    let outage = Outage::SidecarFailed(Box::new(pod.clone()));
                    self.current.push((Instant::now() + length, outage));
                    state.set(pod).await?;
                }
                return Ok(Some(format!(
                    "make the sidecars of {pods:?} {state:?} for {length:.1?}"
                )));
            }
            (Fault::PartitionPod | Fault::FailSidecars, Plane::Own(_)) => return Ok(None),
        };
        self.current.push((Instant::now() + length, outage));
        Ok(Some(format!("{done} for {length:.1?}")))
    }

    pub async fn heal_due(&mut self) -> Result<()> {
        let now = Instant::now();
        let due: Vec<_> = self.current.extract_if(.., |(end, _)| *end <= now).collect();
        for (end, outage) in due {
            match outage.heal().await {
                // The API server may be down.
                Err(_) if matches!(outage, Outage::SidecarFailed(_)) => {
                    self.current.push((end, outage))
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub async fn heal_all(&mut self) -> Result<()> {
        for (_, outage) in self.current.drain(..) {
            eventually("an outage to end", async || outage.heal().await).await?;
        }
        for cluster in &self.environment.external {
            cluster.etcd.start().await?;
        }
        Ok(())
    }
}

impl Outage<'_> {
    /// A partition ends when it is dropped.
    async fn heal(&self) -> Result<()> {
        match self {
            Self::Killed(member) => member.start()?,
            // It may have been killed since.
            Self::Frozen(member) if member.process.exit_status().is_some() => {}
            Self::Frozen(member) => member.thaw()?,
            Self::GatewayStopped(process) if process.exit_status().is_some() => {
                process.restart()?
            }
            Self::GatewayStopped(process) => process.signal("CONT")?,
            Self::CutOff(proxy) => proxy.restore(),
            Self::Partitioned(_rules) => {}
            Self::SidecarFailed(pod) if pod.exists().await? => Sidecar::Ready.set(pod).await?,
            Self::SidecarFailed(_) => {}
        }
        Ok(())
    }
}
