//! Accepts connections until a signal comes, and then stops without dropping any work.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Daemon, routes};
use crate::SandboxError;

/// How long a load balancer may go on sending a replica requests after it has become unready.
const LINGER: Duration = Duration::from_secs(3);
/// A client that has vanished without a word is noticed after about four of these.
const KEEPALIVE: Duration = Duration::from_secs(15);
const BACKLOG: u32 = 4096;

pub(super) fn listen(address: SocketAddr) -> Result<TcpListener, SandboxError> {
    // Each sandbox may have a socket and some files open.
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).ok();

    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address).and_then(|()| socket.listen(BACKLOG)).map_err(|error| {
        SandboxError::unavailable(
            format!("cannot listen on {address}: {error}"),
            "give another `--listen`",
        )
    })
}

pub(super) async fn serve(daemon: Arc<Daemon>, listener: TcpListener) -> Result<(), SandboxError> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let joined = match daemon.cluster {
        Some(_) => daemon.announce().await,
        None => daemon.free_orphans().await,
    };
    joined.map_err(|error| SandboxError::unavailable(error, "check `store`"))?;
    tracing::info!(address = %listener.local_addr()?, "listening");

    let (router, closing) = (routes::router(&daemon), CancellationToken::new());
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let patience = daemon.settings.request_timeout();
                    daemon.tasks.spawn(converse(stream, router.clone(), patience, closing.clone()));
                }
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        let drained = async {
            daemon.drain().await;
            if daemon.cluster.is_some() {
                tokio::time::sleep(LINGER).await;
            }
        };
        // A second Ctrl-C does not wait. Sandboxes clean up after a process that has gone.
        tokio::select! { () = drained => true, _ = interrupt.recv() => false }
    };
    let is_drained = tokio::select! { is_drained = stop => is_drained, () = accept => false, () = daemon.keep_up() => false };

    drop(listener);
    if is_drained {
        daemon.leave().await;
        closing.cancel();
        daemon.tasks.close();
        tokio::time::timeout(daemon.settings.drain_timeout(), daemon.tasks.wait()).await.ok();
    }
    tracing::info!("stopped");
    Ok(())
}

async fn converse(
    stream: TcpStream,
    router: Router,
    patience: Duration,
    closing: CancellationToken,
) {
    stream.set_nodelay(true).ok();
    sockopt::set_socket_keepalive(&stream, true).ok();
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE).ok();
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE).ok();
    sockopt::set_tcp_keepcnt(&stream, 3).ok();

    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(patience);
    let connection =
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = std::pin::pin!(connection.with_upgrades());
    if closing.run_until_cancelled(&mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
