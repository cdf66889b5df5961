//! What a put, a get and a watch event cost in CPU and in latency. All three ways use TLS and a password.

use std::time::Instant;

use anyhow::{Context, Result};
use etcd_client::{Client, WatchOptions};
use futures::future::try_join_all;
use testbed::{Access, Etcd, Port, pki::Profile, process::Process, sandbox, sandbox::Folder};

use super::Served;
use crate::{
    Bench,
    report::{Samples, Target},
    stage::Mode,
    usage,
};

const CLIENTS: usize = 16;
const TURNS: usize = 20;
const VALUE: [u8; 256] = [b'v'; 256];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Put,
    Get,
    /// The put goes straight to etcd, so only its event takes the way that is measured.
    Event,
}

/// One way to a tenant's keys.
struct Way<'a> {
    client: Client,
    /// What its clients put before each key, and what etcd has there.
    prefixes: [String; 2],
    process: Option<&'a Process>,
}

/// One client's key.
struct Caller {
    client: Client,
    root: Client,
    keys: [String; 2],
    watch: Option<etcd_client::WatchStream>,
}

impl Caller {
    async fn new(way: &Way<'_>, root: &Client, call: Call, number: usize) -> Result<Self> {
        let keys = way.prefixes.each_ref().map(|prefix| format!("{prefix}{call:?}{number}"));
        let (mut client, mut watch) = (way.client.clone(), None);
        let revision =
            client.put(&*keys[0], VALUE, None).await?.header().context("no header")?.revision();
        if call == Call::Event {
            let options = WatchOptions::new().with_start_revision(revision + 1);
            watch.insert(client.watch(&*keys[0], Some(options)).await?).message().await?;
        }
        let mut caller = Self { client, root: root.clone(), keys, watch };
        caller.call(call).await.map(|()| caller)
    }

    async fn call(&mut self, call: Call) -> Result<()> {
        match (call, &mut self.watch) {
            (Call::Get, _) => drop(self.client.get(&*self.keys[0], None).await?),
            (_, None) => drop(self.client.put(&*self.keys[0], VALUE, None).await?),
            (_, Some(watch)) => {
                drop(tokio::try_join!(self.root.put(&*self.keys[1], VALUE, None), watch.message())?)
            }
        }
        Ok(())
    }
}

/// In microseconds. The ways take turns of `each` calls a client, so that both meet the same noise.
async fn cpu_per_call(
    ways: [&Way<'_>; 2],
    root: &Client,
    call: Call,
    each: usize,
) -> Result<[f64; 2]> {
    let cpu = |way: &Way<'_>| usage::cpu_time(way.process.context("no process")?);
    let mut groups = Vec::new();
    for way in ways {
        groups.push(try_join_all((0..CLIENTS).map(|it| Caller::new(way, root, call, it))).await?);
    }
    let before = [cpu(ways[0])?, cpu(ways[1])?];
    let repeat = async |caller: &mut Caller| {
        for _ in 0..each {
            caller.call(call).await?;
        }
        anyhow::Ok(())
    };
    for index in [0, 1].repeat(TURNS) {
        try_join_all(groups[index].iter_mut().map(repeat)).await?;
    }
    let used = [cpu(ways[0])? - before[0], cpu(ways[1])? - before[1]];
    Ok(used.map(|it| it.as_secs_f64() * 1e6 / (TURNS * each * CLIENTS) as f64))
}

async fn start_proxy(
    etcd: &Etcd,
    folder: &Folder,
    port: &Port,
    (direct, prefix): (&Access, &str),
) -> Result<(Process, Client)> {
    let identity = etcd.server_ca.issue(Profile::loopback_server())?;
    let mut command = sandbox::command(etcd.version.program("etcd")?)?;
    command.env_clear().args([
        "grpc-proxy",
        "start",
        "--namespace",
        prefix,
        "--endpoints",
        &etcd.endpoints()[0],
    ]);
    // With an advertised URL it calls itself, and exits since it does not trust its own certificate.
    command.args(["--listen-addr", &port.address().to_string(), "--advertise-client-url="]);
    // It takes no `--cacert` without a client certificate.
    command.args(["--data-dir", &folder.file("data"), "--insecure-skip-tls-verify"]);
    command.args([
        "--cert-file",
        &folder.write("tls.crt", &identity.cert)?,
        "--key-file",
        &folder.write("tls.key", &identity.key)?,
    ]);
    let (process, access) =
        (Process::spawn(command, folder.file("log"))?, direct.clone().at([port.url("https")]));
    let client = process.wait_until("grpc-proxy to serve", async || access.connect().await).await?;
    Ok((process, client))
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let served = Served::start(bench, Mode::Password).await?;
    let (etcd, (order, direct)) = (&served.hub.etcd, served.tenant("direct").await?);
    let (folder, port, root) =
        (Folder::new("grpc-proxy")?, Port::reserve()?, etcd.root().connect().await?);
    let proxied = format!("{}proxied/", order.prefix());
    let (proxy, client) = start_proxy(etcd, &folder, &port, (&direct, &proxied)).await?;
    let gateway = served.gateway(bench).await?;
    let (gated_order, gated) = served.tenant("gated").await?;
    let record = etcd.root().get(&format!("_etcdetcetc/tenants/{}", gated_order.role())).await?;
    let record: serde_json::Value = serde_json::from_str(&record.context("no record")?)?;
    let area = format!("_etcdetcetc/gw/{}/k/", record["area"]["id"].as_str().context("no area")?);
    served.operator.kill();
    let ways = [
        Way {
            client: direct.connect().await?,
            prefixes: [order.prefix(), order.prefix()],
            process: None,
        },
        Way { client, prefixes: [String::new(), proxied], process: Some(&proxy) },
        Way {
            client: gated.connect().await?,
            prefixes: [String::new(), area],
            process: Some(&gateway.replicas[0].process),
        },
    ];

    for call in [Call::Put, Call::Get, Call::Event] {
        let [mut cpu, mut medians, mut tails] = <[[Samples; 3]; 3]>::default();
        for _ in 0..bench.runs {
            let used = cpu_per_call([&ways[1], &ways[2]], &root, call, bench.scaled(100)).await?;
            cpu[1..].iter_mut().zip(used).for_each(|(cpu, used)| cpu.add(used));
            // One call at a time, by turns, so that all three meet the same disk and the same noise.
            let mut callers =
                try_join_all(ways.iter().map(|way| Caller::new(way, &root, call, 0))).await?;
            let mut times = <[Samples; 3]>::default();
            for _ in 0..bench.scaled(3000) {
                for (caller, times) in callers.iter_mut().zip(&mut times) {
                    let start = Instant::now();
                    caller.call(call).await?;
                    times.add(start.elapsed().as_secs_f64() * 1e6);
                }
            }
            for (index, way) in times.iter().enumerate() {
                let added = |quantile| {
                    way.quantile(quantile)
                        - if index == 0 { 0.0 } else { times[0].quantile(quantile) }
                };
                medians[index].add(added(0.5));
                tails[index].add(added(0.99));
            }
        }
        let report = &mut bench.report;
        let [proxy, own] = [("grpc-proxy", 1), ("the gateway", 2)].map(|(way, index)| {
            report.figure(&format!("{call:?}: CPU of {way}"), &cpu[index], "us")
        });
        report.target(
            &format!("{call:?}: CPU, the gateway / grpc-proxy"),
            own / proxy,
            "times",
            Target::AtMost(0.5),
        );
        for (name, [direct, proxy, own]) in [("median", &medians), ("p99", &tails)] {
            report.figure(&format!("{call:?}: {name}, direct"), direct, "us");
            let proxy =
                report.figure(&format!("{call:?}: {name}, added by grpc-proxy"), proxy, "us");
            let own = report.figure(&format!("{call:?}: {name}, added by the gateway"), own, "us");
            report.target(
                &format!("{call:?}: {name}, the gateway - grpc-proxy"),
                own - proxy,
                "us",
                Target::AtMost(0.0),
            );
        }
    }
    Ok(())
}
