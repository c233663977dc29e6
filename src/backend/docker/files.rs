//! The workspace inside a container.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value as Json, json};

use super::relay::Relay;
use crate::Workspace;
use crate::workspace::naming;

const TIMEOUT: Duration = Duration::from_mins(2);

pub(super) struct Files {
    /// Replaced along with the container.
    pub(super) relay: Mutex<Arc<Relay>>,
    pub(super) limit: usize,
}

impl Files {
    pub(super) async fn call(
        &self,
        service: &str,
        arguments: &[Json],
        data: &[u8],
    ) -> io::Result<Vec<u8>> {
        let relay = Arc::clone(&self.relay.lock());
        let _insisting = relay.insist();
        tokio::time::timeout(TIMEOUT, relay.call(service, arguments, data, self.limit)).await?
    }
}

#[async_trait]
impl Workspace for Files {
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        self.call("read", &[json!(path), json!(self.limit)], &[]).await.map_err(naming(path))
    }

    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()> {
        if data.len() > self.limit {
            return Err(naming(path)(io::ErrorKind::StorageFull.into()));
        }
        self.call("write", &[json!(path)], data).await.map(drop).map_err(naming(path))
    }

    async fn list_files(&self, path: &str) -> io::Result<Vec<String>> {
        let names = self.call("list", &[json!(path)], &[]).await.map_err(naming(path))?;
        Ok(String::from_utf8_lossy(&names)
            .split('\0')
            .filter(|name| !name.is_empty())
            .map(String::from)
            .collect())
    }
}
