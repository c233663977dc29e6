//! Passes a request on to another replica, and its reply back.

use std::sync::Arc;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::sync::CancellationToken;

use super::Daemon;
use super::cluster::Cluster;
use super::error::{ApiError, Reply};
use crate::backend::remote::link::{self, Control};
use crate::backend::remote::{http, random_hex};

/// How many replicas a request has been through.
pub(super) const HOPS: &str = "x-pinfold-hops";
/// On each reply: the address of the replica that made it.
pub(super) const SERVED_BY: &str = "x-pinfold-replica";
/// More means that replicas disagree, and are sending it in a circle.
const MAX_HOPS: u32 = 5;

pub(super) fn hops(headers: &HeaderMap) -> u32 {
    headers.get(HOPS).and_then(|hops| hops.to_str().ok()?.parse().ok()).unwrap_or(0)
}

impl Daemon {
    /// `None` if there is nobody at the address, so that nothing was done.
    pub(super) async fn forward(
        self: &Arc<Self>,
        cluster: &Cluster,
        url: &str,
        (request, body): (&Parts, &Bytes),
    ) -> Reply<Option<Response>> {
        let hops = hops(&request.headers);
        if hops >= MAX_HOPS {
            return Err(ApiError::unavailable("the sandbox is moving between replicas"));
        }
        let mut headers = request.headers.clone();
        let upgrade =
            request.extensions.get::<OnUpgrade>().filter(|_| headers.contains_key(header::UPGRADE));
        // The body has been read and decoded here.
        for name in [
            header::HOST,
            header::CONTENT_LENGTH,
            header::CONTENT_ENCODING,
            header::TRANSFER_ENCODING,
            header::EXPECT,
        ] {
            headers.remove(name);
        }
        if upgrade.is_none() {
            headers.remove(header::CONNECTION);
        }
        headers.insert(HOPS, (hops + 1).into());
        let target =
            format!("{url}{}", request.uri.path_and_query().map_or("/", |path| path.as_str()));
        let sent = cluster
            .client
            .request(request.method.clone(), target)
            .headers(headers)
            .body(body.clone());
        let mut silence = Box::pin(cluster.silence(url));
        let reply = tokio::select! {
            reply = sent.send() => match reply {
                Ok(reply) => reply,
                Err(error) if error.is_connect() => return Ok(None),
                Err(error) => return Err(broke_off(&http::explain(&error))),
            },
            () = &mut silence => return Err(broke_off("it has stopped answering")),
        };

        let mut response = Response::new(Body::empty());
        (*response.status_mut(), *response.headers_mut()) =
            (reply.status(), reply.headers().clone());
        if let Some(upgrade) = upgrade.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            let tunnel = tunnel(upgrade.clone(), reply, self.draining.clone());
            self.tasks.spawn(futures_util::future::select(Box::pin(tunnel), silence).map(drop));
        } else {
            response.headers_mut().remove(header::CONNECTION);
            response.headers_mut().remove(header::TRANSFER_ENCODING);
            *response.body_mut() = {
                // An error cuts the reply off, where an end would pass for a whole one.
                let chunks = (Box::pin(reply.bytes_stream().map_err(drop)), silence);
                Body::from_stream(stream::try_unfold(chunks, |(mut chunks, mut silence)| async {
                    let chunk = tokio::select! { chunk = chunks.try_next() => chunk, () = &mut silence => Err(()) };
                    let chunk = chunk.map_err(|()| broke_off("its reply was cut"))?;
                    Reply::Ok(chunk.map(|chunk| (chunk, (chunks, silence))))
                }))
            };
        }
        Ok(Some(response))
    }

    /// For new work that reaches a replica which is stopping.
    pub(super) async fn forward_to_any(self: &Arc<Self>, request: (&Parts, &Bytes)) -> Reply {
        if let Some(cluster) = &self.cluster {
            let mut urls = cluster.ready(&self.store).await;
            urls.sort_by_cached_key(|_| random_hex(4));
            for url in urls {
                if let Some(response) = self.forward(cluster, &url, request).await? {
                    return Ok(response);
                }
            }
        }
        Err(ApiError::unavailable("the daemon is stopping"))
    }
}

fn broke_off(cause: &str) -> ApiError {
    let message =
        format!("the replica that has the sandbox broke off ({cause}); the request may have run");
    ApiError::new(StatusCode::BAD_GATEWAY, &message)
}

/// Joins two websockets. When this replica has to stop, the owner sends the client elsewhere as
/// soon as it is between two requests.
async fn tunnel(
    client: OnUpgrade,
    owner: reqwest::Response,
    draining: CancellationToken,
) -> Option<()> {
    let limits = Some(link::socket_limits());
    let client =
        WebSocketStream::from_raw_socket(TokioIo::new(client.await.ok()?), Role::Server, limits)
            .await;
    let owner =
        WebSocketStream::from_raw_socket(owner.upgrade().await.ok()?, Role::Client, limits).await;
    let ((to_client, from_client), (mut to_owner, from_owner)) = (client.split(), owner.split());

    let leave = Box::pin(async {
        draining.cancelled().await;
        Ok(Control::Leave.to_string().into())
    });
    let (mut from_client, mut leave) = (from_client.fuse(), stream::once(leave).fuse());
    // `None` if the client has gone.
    let until_the_owner_refuses = async {
        loop {
            let message = tokio::select! {
                Some(message) = leave.next() => message,
                message = from_client.next() => message?,
            };
            if to_owner.send(message.ok()?).await.is_err() {
                return Some(());
            }
        }
    };
    // An error must end the stream, or `forward` would not flush what came before it.
    let from_owner = from_owner.take_while(|message| {
        std::future::ready(message.as_ref().is_ok_and(|message| !message.is_close()))
    });
    let mut down = std::pin::pin!(from_owner.forward(to_client));
    tokio::select! {
        biased;
        sent = &mut down => return sent.ok(),
        refused = until_the_owner_refuses => refused?,
    }
    // The owner's last word may still be on its way.
    tokio::time::timeout(std::time::Duration::from_secs(2), down).await.ok()?.ok()
}
