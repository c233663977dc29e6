//! Keeps a remote sandbox alive for as long as this process uses it, and not much longer.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, RequestBuilder};
use serde_json::Value as Json;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::api::{Api, Grant};
use crate::SandboxError;

/// The most seconds that E2B takes in a refresh.
const MAX_REFRESH: u32 = 3600;

/// The way to one sandbox's services.
#[derive(Clone)]
pub(super) struct Address {
    pub(super) api: Api,
    pub(super) grant: Arc<Grant>,
}

impl Address {
    pub(super) fn request(&self, port: u16, method: Method, path: &str) -> RequestBuilder {
        self.api.service(&self.grant, port, method, path)
    }
}

pub(super) struct Lease {
    pub(super) address: Address,
    pub(super) lifetime: u32,
    /// Set while the sandbox is ours to kill, which one that we attached to never is.
    runtime: Option<Handle>,
    renewal: AbortOnDropHandle<()>,
}

impl Lease {
    /// Attaches to the sandbox `id`, or else creates one with these settings.
    pub(super) async fn take(
        api: Api,
        id: Option<&str>,
        lifetime: u32,
        network: bool,
        mut settings: Json,
    ) -> Result<Self, SandboxError> {
        if lifetime == 0 {
            return Err(SandboxError::Config("`lifetime` must be at least 1 second".into()));
        }
        settings["timeout"] = lifetime.into();
        settings["allow_internet_access"] = network.into();
        let grant = match id {
            Some(id) => api.connect(id, lifetime).await?,
            None => api.create(settings).await?,
        };
        // Asked once it runs: a paused one resumes with whatever its template allows now.
        if id.is_some() && !network && api.describe(&grant.id).await?.may_have_network() {
            return Err(SandboxError::unavailable(
                "the sandbox was not created without network, and `network` is off",
                "set `network` to attach to it",
            ));
        }
        Ok(Self::new(api, grant, lifetime, id.is_none()))
    }

    pub(super) fn new(api: Api, grant: Grant, lifetime: u32, is_ours: bool) -> Self {
        let address = Address { api, grant: Arc::new(grant) };
        let Address { api, grant } = address.clone();
        let renewal = AbortOnDropHandle::new(tokio::spawn(async move {
            let seconds = lifetime.min(MAX_REFRESH);
            let interval = Duration::from_secs(seconds.into()) / 4;
            loop {
                tokio::time::sleep(interval).await;
                // If the sandbox is gone, the next request says so.
                tokio::time::timeout(2 * interval, api.refresh(&grant.id, seconds)).await.ok();
            }
        }));
        Self { address, lifetime, runtime: is_ours.then(Handle::current), renewal }
    }

    pub(super) fn id(&self) -> &str {
        &self.address.grant.id
    }

    pub(super) async fn end(&mut self) -> Result<(), SandboxError> {
        self.renewal.abort();
        if self.runtime.is_some() {
            self.address.api.kill(self.id()).await?;
            self.runtime = None;
        }
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            let Address { api, grant } = self.address.clone();
            runtime.spawn(async move { api.kill(&grant.id).await });
        }
    }
}
