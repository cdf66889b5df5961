//! `/healthz`, `/readyz`, `/metrics`, and `/status` for the operator.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use http::{StatusCode, header};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::collector::Metrics;
use crate::directory::Directory;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn serve(listener: TcpListener, directory: Arc<Directory>, stop: CancellationToken) {
    let mut registry = Registry::with_prefix("etcdetcetc_gateway");
    registry.register_collector(Box::new(Metrics(Arc::clone(&directory))));
    let (registry, reporter) = (Arc::new(registry), Arc::clone(&directory));
    let metrics = async move || {
        let encoded = tokio::task::spawn_blocking(move || {
            let mut text = String::new();
            prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
        });
        let text = encoded.await.ok().and_then(Result::ok).ok_or(StatusCode::INTERNAL_SERVER_ERROR);
        text.map(|text| ([(header::CONTENT_TYPE, OPEN_METRICS)], text))
    };
    // An etcd that is down must not take the other clusters' tenants with it, so one try is enough.
    let was_ready = CancellationToken::new();
    let readiness = async move || {
        if directory.backends().iter().all(|backend| backend.has_tried()) {
            was_ready.cancel();
        }
        match was_ready.is_cancelled() && !stop.is_cancelled() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
        }
    };
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route(
            "/status",
            get(async move || serde_json::to_string(&reporter.report()).unwrap_or_default()),
        );
    tokio::spawn(axum::serve(listener, routes).into_future());
}
