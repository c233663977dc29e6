//! HTTP clients, and bounded reads of what they get.

use std::error::Error;
use std::io;
use std::time::Duration;

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use reqwest::{Client, Response, Url};
use tokio::io::{AsyncBufRead, AsyncReadExt};
use tokio::runtime::{self, Handle};
use tokio_util::io::StreamReader;

use crate::PerProcess;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer that has vanished without a word is noticed after about three of these.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// Shorter than a server's patience, so that no request meets a connection as it closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CLIENTS: usize = 8;

/// A client's connections work only on the runtime that made them.
type Kind = (runtime::Id, bool, bool);
static CLIENTS: PerProcess<Mutex<Vec<(Kind, Client)>>> = PerProcess::new(Mutex::default);

/// A shared client for these servers.
pub(super) fn client(urls: &[&Url]) -> io::Result<Client> {
    let secure = urls.iter().any(|url| url.scheme() == "https");
    let kind = (Handle::current().id(), secure, urls.iter().all(|url| is_loopback(url)));
    let mut clients = CLIENTS.get().lock();
    if let Some((_, client)) = clients.iter().find(|(each, _)| *each == kind) {
        return Ok(client.clone());
    }
    let client =
        builder(secure, kind.2).build().map_err(|error| io::Error::other(explain(&error)))?;
    clients.insert(0, (kind, client.clone()));
    clients.truncate(MAX_CLIENTS);
    Ok(client)
}

pub(crate) fn builder(secure: bool, direct: bool) -> reqwest::ClientBuilder {
    let mut builder = Client::builder()
        .user_agent(concat!("pinfold/", env!("CARGO_PKG_VERSION")))
        // A redirect would take the key to another server.
        .redirect(reqwest::redirect::Policy::none())
        // Closing the connection is how a cell is interrupted, and websockets need it too.
        .http1_only()
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .tcp_keepalive(KEEPALIVE)
        .tcp_keepalive_interval(KEEPALIVE)
        .tcp_keepalive_retries(2);
    if !secure {
        // Loading the system's certificates takes longer than a sandbox does to start.
        builder = builder.tls_certs_only([]);
    }
    if direct { builder.no_proxy() } else { builder }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub(super) fn reader(response: Response) -> impl AsyncBufRead + Send + Unpin {
    StreamReader::new(response.bytes_stream().map_err(|error| io::Error::other(explain(&error))))
}

/// The whole body, if it has at most `limit` bytes.
pub(crate) async fn body(response: Response, limit: usize) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    reader(response).take(limit as u64 + 1).read_to_end(&mut body).await?;
    if body.len() > limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(body) }
}

/// The innermost cause, which is the one that says what happened.
pub(crate) fn explain(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}
