//! Where the other replicas are. Each keeps its own address in the store, and that is all: which
//! replicas there should be is for Kubernetes to decide.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use reqwest::{Client, Url};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::error::Reply;
use super::store::Store;
use crate::SandboxError;
use crate::backend::remote::http;

const REPLICAS: &str = "v1/replicas";
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);
/// A replica that has not written its address for this long is asked for nothing new. Its own
/// sandboxes are still sent to it: it may only have lost the store.
const SILENT: TimeDelta = TimeDelta::seconds(60);
/// After this long it is taken to be dead, and its address and its claims are deleted.
pub(super) const DEAD: TimeDelta = TimeDelta::hours(24);
/// How often a replica is checked on while requests wait for it, and how long it has to answer.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
/// Time to look a name up on a busy machine, and to send a lost first packet twice more.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ROUTES: usize = 100_000;

pub(super) struct Cluster {
    /// This replica's own address.
    pub(super) url: String,
    pub(super) client: Client,
    /// As last read, by name.
    replicas: Mutex<HashMap<String, Replica>>,
    /// The address of the replica that last served each sandbox. It keeps the store off the path
    /// of a step.
    routes: Mutex<HashMap<String, String>>,
    watches: Mutex<HashMap<String, Weak<CancellationToken>>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Replica {
    url: String,
    draining: bool,
    written: DateTime<Utc>,
}

impl Cluster {
    pub(super) fn new(url: &str) -> Result<Self, SandboxError> {
        let parsed = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let parsed = parsed.ok_or_else(|| {
            SandboxError::Config("`advertise` must be a URL such as http://10.0.0.7:49900".into())
        })?;
        let builder =
            http::builder(parsed.scheme() == "https", true).connect_timeout(CONNECT_TIMEOUT);
        Ok(Self {
            url: parsed.origin().ascii_serialization(),
            client: builder.build().map_err(std::io::Error::other)?,
            replicas: Mutex::default(),
            routes: Mutex::default(),
            watches: Mutex::default(),
        })
    }

    pub(super) async fn announce(&self, store: &Store, name: &str, draining: bool) -> Reply<()> {
        let replica = Replica { url: self.url.clone(), draining, written: Utc::now() };
        store.write(&format!("{REPLICAS}/{name}"), &replica).await
    }

    pub(super) async fn leave(store: &Store, name: &str) -> Reply<()> {
        store.delete(&format!("{REPLICAS}/{name}").into()).await
    }

    /// Whether the store has an address for this run.
    pub(super) async fn is_replica(store: &Store, name: &str) -> Reply<bool> {
        Ok(store.read::<Replica>(&format!("{REPLICAS}/{name}").into()).await?.is_some())
    }

    /// Reads the addresses again. If the store cannot be reached, the last ones stand.
    pub(super) async fn refresh(&self, store: &Store) -> Reply<()> {
        let objects = store.list(REPLICAS).await?;
        let read = objects.iter().map(|object| async move {
            let replica = store.read::<Replica>(&object.location).await?;
            if replica.as_ref().is_some_and(|replica| Utc::now() - replica.written > DEAD) {
                return store.delete(&object.location).await.map(|()| None);
            }
            Ok(object.location.filename().map(String::from).zip(replica))
        });
        let replicas = futures_util::future::try_join_all(read).await?;
        *self.replicas.lock() = replicas.into_iter().flatten().collect();
        Ok(())
    }

    pub(super) fn knows(&self, name: &str) -> bool {
        self.replicas.lock().contains_key(name)
    }

    /// The address of another replica. An earlier run at this one's own address is no more.
    pub(super) fn address(&self, name: &str) -> Option<String> {
        self.replicas
            .lock()
            .get(name)
            .map(|replica| replica.url.clone())
            .filter(|url| *url != self.url)
    }

    /// The addresses of all others.
    pub(super) async fn others(&self, store: &Store) -> Vec<String> {
        self.addresses(store, |_| true).await
    }

    /// The addresses of the others that take new sandboxes.
    pub(super) async fn ready(&self, store: &Store) -> Vec<String> {
        let is_ready =
            |replica: &Replica| !replica.draining && Utc::now() - replica.written < SILENT;
        self.addresses(store, is_ready).await
    }

    /// The address did not answer. If it has been silent in the store too, it is not asked again
    /// until it writes there.
    pub(super) async fn give_up_on(&self, store: &Store, url: &str) {
        let is_dead = |(_, replica): &(&String, &Replica)| {
            replica.url == url && Utc::now() - replica.written > SILENT
        };
        let names: Vec<_> =
            self.replicas.lock().iter().filter(is_dead).map(|(name, _)| name.clone()).collect();
        for name in names {
            Self::leave(store, &name).await.ok();
        }
    }

    /// Read anew, since a replica may have come or begun to drain after the last heartbeat.
    async fn addresses(&self, store: &Store, matches: impl Fn(&Replica) -> bool) -> Vec<String> {
        self.refresh(store).await.ok();
        let replicas = self.replicas.lock();
        let others =
            replicas.values().filter(|replica| replica.url != self.url && matches(replica));
        let mut urls: Vec<_> = others.map(|replica| replica.url.clone()).collect();
        urls.sort();
        urls.dedup();
        urls
    }

    /// Ends when the replica at this address stops answering. One that freezes, or whose machine
    /// goes, closes no connection, and a step may rightly be silent for long.
    pub(super) fn silence(&self, url: &str) -> impl Future<Output = ()> + Send + use<> {
        let mut watches = self.watches.lock();
        watches.retain(|_, watch| watch.upgrade().is_some_and(|watch| !watch.is_cancelled()));
        let watch = watches.get(url).and_then(Weak::upgrade).unwrap_or_else(|| {
            let watch = Arc::new(CancellationToken::new());
            watches.insert(url.into(), Arc::downgrade(&watch));
            let (client, url, own) =
                (self.client.clone(), format!("{url}/healthz"), Arc::clone(&watch));
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(CHECK_INTERVAL).await;
                    if Arc::strong_count(&own) == 1 {
                        return;
                    }
                    // One that refuses is finishing its last requests, or has closed them all.
                    let check = client.get(&url).timeout(CHECK_TIMEOUT).send().await;
                    if check.is_err_and(|error| error.is_timeout()) {
                        return own.cancel();
                    }
                }
            });
            watch
        });
        async move { watch.cancelled().await }
    }

    pub(super) fn route(&self, id: &str) -> Option<String> {
        self.routes.lock().get(id).cloned()
    }

    pub(super) fn set_route(&self, id: &str, url: Option<&str>) {
        let mut routes = self.routes.lock();
        if routes.len() >= MAX_ROUTES {
            routes.clear();
        }
        match url.filter(|url| *url != self.url) {
            Some(url) => routes.insert(id.into(), url.into()),
            None => routes.remove(id),
        };
    }
}
