//! The HTTP API: E2B's control plane, its code interpreter and its `envd`, at one address.

mod admit;
mod body;
mod cells;
mod connect;
mod contexts;
mod control;
mod files;
mod listing;
mod processes;
mod signed;
mod snapshots;
mod socket;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{DefaultBodyLimit, MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post};

use self::admit::Door;
use super::Daemon;
use super::error::ApiError;
use super::forward::SERVED_BY;
use super::locate::Intent;
use crate::backend::remote::link;

type App = State<Arc<Daemon>>;

pub(super) fn router(daemon: &Arc<Daemon>) -> Router {
    let behind = |door: Door| {
        let layer = from_fn_with_state((Arc::clone(daemon), door), admit::admit);
        move |routes: MethodRouter<Arc<Daemon>>| routes.route_layer(layer.clone())
    };
    let (tenant, new) = (behind(Door::Tenant), behind(Door::Create));
    let sandbox = |intent| behind(Door::Sandbox(intent));
    let (running, resumed, service) =
        (sandbox(Intent::Use), sandbox(Intent::Resume), behind(Door::Service));
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .route(signed::PROBE, get(signed::probe))
        // The control plane.
        .route("/sandboxes", new(post(control::create)).merge(tenant(get(listing::list))))
        .route("/v2/sandboxes", new(post(control::create)).merge(tenant(get(listing::list))))
        .route("/sandboxes/{id}", sandbox(Intent::Inspect)(get(control::info)))
        .route("/sandboxes/{id}", sandbox(Intent::Kill)(delete(control::kill)))
        .route("/sandboxes/{id}/connect", resumed(post(control::connect)))
        .route("/v2/sandboxes/{id}/connect", resumed(post(control::connect)))
        .route("/sandboxes/{id}/timeout", running(post(control::set_timeout)))
        .route("/sandboxes/{id}/refreshes", running(post(control::refresh)))
        .route("/sandboxes/{id}/metrics", running(get(control::metrics)))
        .route("/sandboxes/{id}/history", running(get(control::history)))
        .route("/sandboxes/{id}/pause", running(post(control::pause)))
        .route("/sandboxes/{id}/fork", running(post(control::fork)))
        .route("/sandboxes/{id}/snapshots", running(post(snapshots::create)))
        .route("/snapshots", tenant(get(snapshots::list)))
        .route("/templates/{snapshot}", tenant(delete(snapshots::delete)))
        // The code interpreter.
        .route("/execute", service(post(cells::execute)))
        .route("/contexts", service(post(contexts::create).get(contexts::list)))
        .route("/contexts/{context}", service(delete(contexts::remove)))
        .route("/contexts/{context}/restart", service(post(contexts::restart)))
        .route(link::PATH, service(get(socket::upgrade)))
        // envd.
        .route("/health", service(get(async || StatusCode::NO_CONTENT)))
        .route("/files", service(get(files::download).post(files::upload)))
        .route("/filesystem.Filesystem/{method}", service(post(files::call)))
        .route("/process.Process/{method}", service(post(processes::call)))
        .fallback(unsupported)
        .method_not_allowed_fallback(unsupported)
        // Each tenant has its own limit, which is enforced at the door.
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn_with_state(Arc::clone(daemon), observe))
        .with_state(Arc::clone(daemon))
}

async fn ready(State(daemon): App) -> Result<&'static str, ApiError> {
    if daemon.draining.is_cancelled() {
        Err(ApiError::unavailable("the daemon is stopping"))
    } else {
        Ok("ok\n")
    }
}

async fn metrics(State(daemon): App) -> impl IntoResponse {
    let text = daemon.metrics.render(daemon.sandboxes.lock().len());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

async fn unsupported(method: Method, uri: Uri) -> ApiError {
    ApiError::unsupported(format_args!("{method} {:.200}", uri.path()))
}

/// Counts and logs each request, by its route alone: a URL may hold a signature.
async fn observe(State(daemon): App, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let (started, method, style) =
        (Instant::now(), request.method().clone(), connect::Style::of(&request));
    let mut response = next.run(request).await;

    let (route, status) =
        (route.as_ref().map_or("other", MatchedPath::as_str), response.status().as_u16());
    daemon.metrics.request(route, status);
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        if error.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(%method, route, error = ?error.message, "a request failed");
        }
        response = style.map_or(response, |style| style.refuse(&error));
    }
    tracing::debug!(%method, route, status, seconds = started.elapsed().as_secs_f64(), "request");

    if let Some(url) = daemon.cluster.as_ref().and_then(|cluster| cluster.url.parse().ok()) {
        response.headers_mut().entry(SERVED_BY).or_insert(url);
    }
    // The client's next connection goes to a replica that is staying.
    if daemon.draining.is_cancelled() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
