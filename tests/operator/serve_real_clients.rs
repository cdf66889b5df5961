//! Real consumers run on nothing but a tenant's Secret and ConfigMap.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::{
    Api,
    api::{ListParams, WatchEvent, WatchParams},
};
use testbed::{
    ApiServer,
    etcd::JsonClient,
    kube::config_map,
    patroni::{Patroni, PatroniRelease},
};

use crate::support::*;

#[tokio::test]
async fn two_kube_apiservers_share_one_etcd_and_see_only_their_own_objects() -> Result<()> {
    let (scene, etcd) =
        (Scene::start().await?, Etcd::builder().clients(Clients::MutualTls).start().await?);
    let hub = scene.issuing_hub(&etcd).await?;
    let mut guests = Vec::new();
    for name in ["first", "second"] {
        let tenant = scene.tenant(&hub, name, tls_mode()).await?;
        let (server, kube) = start_api_server(&tenant).await?;
        let api = Api::<ConfigMap>::namespaced(kube.client(), "default");
        let since = api
            .list(&ListParams::default())
            .await?
            .metadata
            .resource_version
            .context("no version")?;
        let watch = api.watch(&WatchParams::default(), &since).await?.boxed();
        guests.push((tenant, server, kube, api, watch));
    }

    for (tenant, _, kube, ..) in &guests {
        kube.apply(config_map("default", &tenant.name, &data([]))).await?;
    }
    for (tenant, _, _, api, watch) in &mut guests {
        let added = async || match watch.try_next().await? {
            Some(WatchEvent::Added(object)) => Ok(object.metadata.name),
            other => anyhow::bail!("{other:?}"),
        };
        assert_eq!(eventually("a watch event", added).await?.as_ref(), Some(&tenant.name));
        let listed = api.list(&ListParams::default()).await?;
        assert_eq!(
            listed.iter().flat_map(|object| &object.metadata.name).collect::<Vec<_>>(),
            [&tenant.name]
        );
        assert!(
            etcd.root()
                .get(&tenant.key(&format!("configmaps/default/{}", tenant.name)))
                .await?
                .is_some()
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_gateway_takes_a_password_and_keeps_to_the_prefix() -> Result<()> {
    let base64 = |text: &str| ByteString(text.into());
    for version in [Version::V3_4, Version::V3_5, Version::V3_6, Version::V3_7] {
        let etcd = Etcd::builder().version(version).clients(Clients::MutualTls).start().await?;
        let scene = Scene::start().await?;
        let tenant = scene.tenant(&scene.issuing_hub(&etcd).await?, "postgres", json!({})).await?;
        let access = tenant.ensure_works().await?;
        // The gateway refuses any certificate that has one.
        assert_eq!(certificate(&access)?.common_name, None);
        access.clone().without_login().ensure_denied(&tenant.key("leader")).await?;

        let gateway = JsonClient::login(&access).await?;
        let lease = gateway.post("lease/grant", json!({"TTL": 30})).await?["ID"].clone();
        let key = base64(&tenant.key("leader"));
        let acquire = json!({
            "compare": [{"key": key, "target": "CREATE", "create_revision": 0}],
            "success": [{"request_put": {"key": key, "value": base64("node-1"), "lease": lease}}],
        });
        assert_eq!(gateway.post("kv/txn", acquire.clone()).await?["succeeded"], true);
        assert_ne!(gateway.post("kv/txn", acquire).await?["succeeded"], true);
        assert_eq!(
            gateway.post("lease/keepalive", json!({"ID": lease})).await?["result"]["TTL"],
            "30"
        );
        assert_eq!(
            gateway.post("kv/range", json!({"key": key})).await?["kvs"][0]["value"],
            json!(base64("node-1"))
        );

        let denied =
            gateway.post("kv/put", json!({"key": base64("/service/leader")})).await.unwrap_err();
        assert!(denied.to_string().contains("permission denied"), "{denied}");
    }
    Ok(())
}

async fn patroni_leads(release: PatroniRelease, version: Version, clients: Clients) -> Result<()> {
    let etcd = Etcd::builder().version(version).clients(clients).start().await?;
    let scene = Scene::start().await?;
    let hub = match clients {
        Clients::MutualTls => scene.issuing_hub(&etcd).await?,
        _ => scene.hub(&etcd).await?,
    };
    let tenant = scene.tenant(&hub, "postgres", json!({})).await?;
    let (access, prefix) =
        (tenant.access().await?, tenant.config_map().data().await?["prefix"].clone());

    let patroni = Patroni::start(release, &access, &prefix, "orders", "node-1").await?;
    let leader =
        async || access.get(&tenant.key("orders/leader")).await?.context("there is no leader");
    assert_eq!(patroni.process.wait_until("Patroni to lead", leader).await?, "node-1");
    Ok(())
}

#[tokio::test]
async fn patroni_takes_the_leader_lock_with_a_password_alone() -> Result<()> {
    patroni_leads(PatroniRelease::Newest, Version::DEFAULT, Clients::Tls).await
}

#[tokio::test]
async fn patroni_takes_the_leader_lock_behind_a_client_certificate() -> Result<()> {
    patroni_leads(PatroniRelease::Newest, Version::DEFAULT, Clients::MutualTls).await
}

#[tokio::test]
async fn an_old_patroni_takes_the_leader_lock_on_an_old_etcd() -> Result<()> {
    patroni_leads(PatroniRelease::System, Version::Early3_5, Clients::Tls).await
}

/// APISIX starts with one read of every key that begins with its `prefix`, without a slash.
#[tokio::test]
async fn the_first_read_of_apisix_is_allowed_in_the_recipes_folder_only() -> Result<()> {
    let scene = Scene::start().await?;
    let tenant = scene.tenant(&scene.hub(shared_etcd().await?).await?, "app", json!({})).await?;
    let gateway = JsonClient::login(&tenant.access().await?).await?;
    let read = async |prefix: &str| {
        let mut end = prefix.as_bytes().to_vec();
        end[prefix.len() - 1] += 1;
        gateway
            .post(
                "kv/range",
                json!({"key": ByteString(prefix.into()), "range_end": ByteString(end)}),
            )
            .await
    };
    let recipe = include_str!("../../doc/how-to/connect-a-client.md");
    let folder =
        recipe.split("    prefix: /team-a_app/").nth(1).and_then(|it| it.split_whitespace().next());
    read(&tenant.key(folder.context("the recipe has no prefix")?)).await?;
    let denied = read(&tenant.config_map().data().await?["prefixRoot"]).await.unwrap_err();
    assert!(denied.to_string().contains("permission denied"), "{denied}");
    Ok(())
}

/// A kube-apiserver on what the tenant's outputs hold now.
async fn start_api_server(tenant: &Tenant) -> Result<(ApiServer, Kube)> {
    let prefix = &tenant.config_map().data().await?["prefixRoot"];
    let server = ApiServer::start(&tenant.access().await?, prefix).await?;
    let kube = server.admin().await?;
    Ok((server, kube))
}

/// Both need etcd's `Status`, which tells the API server that it can rely on its cache.
pub async fn ensure_lists_come_from_the_cache(kube: &Kube) -> Result<()> {
    const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
    let get = async |path: &str| {
        anyhow::Ok(kube.client().request_text(http::Request::get(path).body(Vec::new())?).await?)
    };
    ensure!(get(CONFIG_MAPS).await?.contains("stored"), "the list is incomplete");
    let series = r#"apiserver_watch_cache_consistent_read_total{fallback="false",group="",resource="configmaps",success="true"}"#;
    ensure!(get("/metrics").await?.contains(series), "no list was served from the cache");

    let streaming = "watch=true&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let events = get(&format!("{CONFIG_MAPS}?{streaming}&timeoutSeconds=1")).await?;
    ensure!(events.contains("stored") && events.contains("k8s.io/initial-events-end"), "{events}");
    Ok(())
}

#[tokio::test]
async fn a_kube_apiserver_lists_from_its_cache_and_is_replaced_within_a_rotation() -> Result<()> {
    let scene = Scene::with(|operator| operator.set("--rotation-grace", "15s")).await?;
    let hub = scene.issuing_hub(shared_mutual_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "guest", tls_mode()).await?;
    let (old, (_old_server, before)) = (tenant.access().await?, start_api_server(&tenant).await?);
    before.apply(config_map("default", "stored", &data([]))).await?;
    eventually("cached lists", async || ensure_lists_come_from_the_cache(&before).await).await?;

    assert_eq!(tenant.field(OLD_END).await?, Value::Null);
    tenant.annotate(ROTATE, "1").await?;
    let end: jiff::Timestamp = tenant
        .eventually("the end of the grace", async || tenant.text(OLD_END).await)
        .await?
        .parse()?;
    // What a rollout does: the new pod starts while the old one serves.
    let watch_the_old_one = async {
        tenant.revoked(&old).await?;
        anyhow::Ok(jiff::Timestamp::now())
    };
    let ((_new_server, after), revoked) =
        tokio::try_join!(start_api_server(&tenant), watch_the_old_one)?;
    assert!(revoked >= end, "the status promised {end}, and it ended at {revoked}");
    tenant.wait_field(OLD_END, Value::Null).await?;

    assert!(before.apply(config_map("default", "late", &data([]))).await.is_err());
    after.apply(config_map("default", "late", &data([]))).await?;
    eventually("cached lists", async || ensure_lists_come_from_the_cache(&after).await).await
}

#[tokio::test]
async fn a_kube_apiserver_is_moved_under_load_and_its_clients_watch_does_not_hang() -> Result<()> {
    let mutual = Etcd::builder().clients(Clients::MutualTls);
    let moving = Moving::between(mutual.clone(), mutual).await?;
    let tenant = moving.tenant("guest", tls_mode()).await?;
    // Without it, a revision that is not preserved would go unnoticed.
    moving.source.raise(3000).await?;
    let start = async || {
        let (server, kube) = start_api_server(&tenant).await?;
        anyhow::Ok((Api::<ConfigMap>::namespaced(kube.client(), "default"), kube, server))
    };
    let (api, kube, server) = start().await?;
    let mut last_seen =
        api.list(&ListParams::default()).await?.metadata.resource_version.context("no version")?;
    let mut watch = api.watch(&WatchParams::default(), &last_seen).await?.boxed();

    let (mut migration, mut created) = (None, Vec::new());
    for number in 0..5000 {
        match kube.apply(config_map("default", &format!("map-{number}"), &data([]))).await {
            Ok(map) => created.push(map.name),
            Err(_) => break,
        }
        let event = tokio::time::timeout(testbed::wait::PATIENCE, watch.try_next()).await??;
        if let Some(WatchEvent::Added(map)) = event {
            last_seen = map.metadata.resource_version.context("no version")?;
        }
        // Only after a write, or the fence could come before the first.
        if migration.is_none() {
            migration = Some(moving.migrate(&tenant, json!({})).await?);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    migration.context("the first write failed")?.ready().await?;
    assert!(kube.apply(config_map("default", "late", &data([]))).await.is_err());
    drop(server);

    let (api, kube, _server) = start().await?;
    let listed: Vec<_> = api
        .list(&ListParams::default())
        .await?
        .into_iter()
        .filter_map(|map| map.metadata.name)
        .collect();
    assert_eq!(created.iter().find(|name| !listed.contains(name)), None);
    let mut watch = api.watch(&WatchParams::default(), &last_seen).await?.boxed();
    kube.apply(config_map("default", "after", &data([]))).await?;
    eventually("the later change, or the word to list again", async || {
        match watch.try_next().await? {
            Some(WatchEvent::Added(map)) if map.metadata.name.as_deref() == Some("after") => Ok(()),
            Some(WatchEvent::Error(status)) if status.code == 410 => Ok(()),
            other => anyhow::bail!("{other:?}"),
        }
    })
    .await
}
