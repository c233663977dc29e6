//! What happens before a handler: who is asking, what did they send, and where is their sandbox?

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;

use super::super::Daemon;
use super::super::error::{ApiError, Reply};
use super::super::forward::{SERVED_BY, hops};
use super::super::hosted::Hosted;
use super::super::locate::{Intent, Place};
use super::super::tenant::{Tenant, Token};
use super::{body, signed};
use crate::config;

/// What the control plane takes. Metadata and variables stay in memory.
const MAX_CONTROL_BODY: usize = 256 << 10;
/// How often a request follows a sandbox that moves away under it.
const MAX_ROUNDS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Door {
    /// It takes an API key.
    Tenant,
    /// As that, and it makes a new sandbox, which any replica can.
    Create,
    /// It takes an API key, and has a sandbox's id in its path.
    Sandbox(Intent),
    /// It takes a sandbox's id and one of its tokens, in headers.
    Service,
}

/// A sandbox that is running here.
pub(super) struct Running(pub(super) Arc<Hosted>);

pub(super) async fn admit(
    State((daemon, door)): State<(Arc<Daemon>, Door)>,
    request: Request,
    next: Next,
) -> Reply {
    let (mut parts, unread) = request.into_parts();
    let (tenant, id) = match identify(&daemon, door, &mut parts).await {
        Ok(identity) => identity,
        Err(error) => return Err(body::refuse(unread, error)),
    };
    let mut limit = config::bytes(tenant.max_request_mb);
    if door != Door::Service {
        limit = limit.min(MAX_CONTROL_BODY);
    }
    let (body, _share) =
        body::read(&parts.headers, unread, &tenant, limit, daemon.settings.request_timeout())
            .await?;
    parts.extensions.insert(Arc::clone(&tenant));

    let errand = Errand { daemon, door, tenant, parts, body, next };
    match (door, id) {
        (Door::Service, Some(id)) => errand.follow(&id).await,
        // A change to a sandbox is seen through, even if its client has stopped waiting.
        (_, id) => {
            let tasks = errand.daemon.tasks.clone();
            let task = tasks.spawn(async move {
                if let Some(id) = id {
                    errand.follow(&id).await
                } else {
                    errand.serve_anywhere().await
                }
            });
            task.await.map_err(std::io::Error::from)?
        }
    }
}

/// The tenant, and the sandbox if the request is about one.
async fn identify(
    daemon: &Daemon,
    door: Door,
    parts: &mut Parts,
) -> Reply<(Arc<Tenant>, Option<String>)> {
    let header = |name| parts.headers.get(name).map(axum::http::HeaderValue::as_bytes);
    let refusal = |problem| ApiError::new(StatusCode::UNAUTHORIZED, problem);
    if door != Door::Service {
        let key = header("x-api-key").ok_or_else(|| refusal("there is no API key in X-API-KEY"))?;
        let tenant = daemon.tenants.by_key(key).ok_or_else(|| refusal("the API key is wrong"))?;
        let id = match door {
            Door::Sandbox(_) => {
                Some(Path::from_request_parts(parts, &()).await.map_err(ApiError::invalid)?.0)
            }
            _ => None,
        };
        return Ok((tenant, id));
    }
    let Some(id) = header("e2b-sandbox-id").and_then(|id| str::from_utf8(id).ok()) else {
        let signer = signed::signer(daemon, parts).await;
        let (tenant, id) =
            signer.ok_or_else(|| refusal("there is no E2b-Sandbox-Id, and no valid signature"))?;
        return Ok((tenant, Some(id)));
    };
    let tokens = [("x-access-token", Token::Access), ("e2b-traffic-access-token", Token::Traffic)];
    let tenant = tokens
        .into_iter()
        .find_map(|(name, kind)| daemon.tenants.by_token(id, kind, header(name)?));
    Ok((
        tenant.ok_or_else(|| refusal("the sandbox's access token is missing or wrong"))?,
        Some(id.into()),
    ))
}

/// A request that has been read whole, so that it can be tried in more than one place.
struct Errand {
    daemon: Arc<Daemon>,
    door: Door,
    tenant: Arc<Tenant>,
    parts: Parts,
    body: Bytes,
    next: Next,
}

impl Errand {
    async fn serve_anywhere(self) -> Reply {
        let may_start = self.door != Door::Create || !self.daemon.draining.is_cancelled();
        if may_start && let Some(response) = self.serve(None).await {
            return Ok(response);
        }
        self.daemon.forward_to_any((&self.parts, &self.body)).await
    }

    async fn follow(&self, id: &str) -> Reply {
        let Self { daemon, tenant, .. } = self;
        // Only the first replica goes by its memory, so that stale routes cannot make a circle.
        let cluster = daemon.cluster.as_ref();
        let mut remembered = cluster
            .filter(|_| hops(&self.parts.headers) == 0)
            .and_then(|cluster| cluster.route(id));
        let mut unreachable = None;
        for _ in 0..MAX_ROUNDS {
            let place = match (daemon.find_here(tenant, id), remembered.take()) {
                (Some(place), _) => place,
                (None, Some(url)) => Place::There(url),
                (None, None) => self.locate(id).await?,
            };
            let response = match (place, cluster) {
                (Place::Nowhere, _) if self.door != Door::Service => {
                    return Err(ApiError::not_found("The sandbox"));
                }
                (Place::Nowhere, _) => {
                    return Err(ApiError::dead(
                        "it was killed, has expired, or its daemon has stopped",
                    ));
                }
                (Place::Stored(_), _) if self.door == Door::Service => {
                    return Err(ApiError::dead("it is paused; connect to resume it"));
                }
                (Place::AnyOther, _) => {
                    Some(daemon.forward_to_any((&self.parts, &self.body)).await?)
                }
                (Place::There(url), Some(cluster)) if unreachable.as_ref() != Some(&url) => {
                    let response = daemon.forward(cluster, &url, (&self.parts, &self.body)).await?;
                    let served =
                        response.as_ref().filter(|response| response.status().as_u16() < 400);
                    cluster.set_route(
                        id,
                        served
                            .and_then(|response| response.headers().get(SERVED_BY)?.to_str().ok()),
                    );
                    unreachable = Some(url);
                    response
                }
                (Place::There(_) | Place::Lost, _) => {
                    return Err(ApiError::dead("the replica that had it is lost"));
                }
                (place, _) => self.serve(Some(place)).await,
            };
            if let Some(response) = response {
                return Ok(response);
            }
        }
        Err(ApiError::unavailable("the sandbox is moving between replicas"))
    }

    async fn locate(&self, id: &str) -> Reply<Place> {
        let intent = if let Door::Sandbox(intent) = self.door { intent } else { Intent::Use };
        let (daemon, tenant, id) =
            (Arc::clone(&self.daemon), Arc::clone(&self.tenant), id.to_owned());
        let task =
            self.daemon.tasks.spawn(async move { daemon.locate(&tenant, &id, intent).await });
        task.await.map_err(std::io::Error::from)?
    }

    /// `None` if the sandbox moved away before anything was done.
    async fn serve(&self, place: Option<Place>) -> Option<Response> {
        let mut request = Request::from_parts(self.parts.clone(), Body::from(self.body.clone()));
        place.map(|place| request.extensions_mut().insert(place));
        Some(self.next.clone().run(request).await)
            .filter(|response| response.status() != ApiError::MOVED)
    }
}

impl<S: Sync> FromRequestParts<S> for Running {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        match parts.extensions.get() {
            Some(Place::Here(hosted) | Place::Resumed(hosted)) => Ok(Self(Arc::clone(hosted))),
            _ => Err(ApiError::new(
                StatusCode::CONFLICT,
                "the sandbox is paused; connect to resume it",
            )),
        }
    }
}
