//! The files inside a container.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::relay::Relay;
use crate::workspace::naming;
use crate::{FileInfo, FileKind, Meter, Usage, Workspace};

const TIMEOUT: Duration = Duration::from_mins(2);
/// Room for a listing, however small the workspace is.
const MIN_ANSWER: usize = 16 << 20;

#[derive(Clone)]
pub(super) struct Files {
    /// Replaced along with the container.
    relay: Arc<Mutex<Arc<Relay>>>,
    root: &'static str,
    limit: usize,
}

/// An entry, as `docker/pinfold_relay/files.py` describes it.
#[derive(Deserialize)]
struct Described {
    name: String,
    mode: u32,
    size: u64,
    modified_ns: u64,
    target: Option<String>,
}

impl Files {
    pub(super) fn new(relay: Arc<Relay>, limit: usize) -> Self {
        Self { relay: Arc::new(relay.into()), root: "/workspace", limit }
    }

    pub(super) fn temp(&self) -> Self {
        Self { root: "/tmp", ..self.clone() }
    }

    pub(super) fn relay(&self) -> Arc<Relay> {
        Arc::clone(&self.relay.lock())
    }

    pub(super) fn move_to(&self, relay: Arc<Relay>) {
        *self.relay.lock() = relay;
    }

    pub(super) async fn call(
        &self,
        service: &str,
        arguments: &[Json],
        data: &[u8],
    ) -> io::Result<Vec<u8>> {
        let relay = self.relay();
        let _insisting = relay.insist();
        let answer = relay.call(service, arguments, data, self.limit.max(MIN_ANSWER));
        tokio::time::timeout(TIMEOUT, answer).await?
    }

    async fn at(
        &self,
        service: &str,
        path: &str,
        more: &[Json],
        data: &[u8],
    ) -> io::Result<Vec<u8>> {
        let arguments = [&[json!(self.root), json!(path)], more].concat();
        self.call(service, &arguments, data).await.map_err(naming(path))
    }
}

#[async_trait]
impl Workspace for Files {
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        self.at("read", path, &[json!(self.limit)], &[]).await
    }

    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()> {
        if data.len() > self.limit {
            return Err(naming(path)(io::ErrorKind::StorageFull.into()));
        }
        self.at("write", path, &[], data).await.map(drop)
    }

    async fn info(&self, path: &str) -> io::Result<FileInfo> {
        Ok(serde_json::from_slice::<Described>(&self.at("info", path, &[], &[]).await?)?.into())
    }

    async fn entries(&self, path: &str) -> io::Result<Vec<FileInfo>> {
        let entries: Vec<Described> =
            serde_json::from_slice(&self.at("list", path, &[], &[]).await?)?;
        Ok(entries.into_iter().map(Into::into).collect())
    }

    async fn make_folder(&self, path: &str) -> io::Result<()> {
        self.at("make_folder", path, &[], &[]).await.map(drop)
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.at("rename", from, &[json!(to)], &[]).await.map(drop)
    }

    async fn remove(&self, path: &str) -> io::Result<()> {
        self.at("remove", path, &[], &[]).await.map(drop)
    }
}

#[async_trait]
impl Meter for Files {
    async fn read(&self) -> io::Result<Usage> {
        let (memory, cpu_ms) = serde_json::from_slice(&self.call("usage", &[], &[]).await?)?;
        Ok(Usage { memory, cpu: Duration::from_millis(cpu_ms) })
    }
}

impl From<Described> for FileInfo {
    fn from(Described { name, mode, size, modified_ns, target }: Described) -> Self {
        let kind = match (mode >> 12, target) {
            (_, Some(target)) => FileKind::Link(target),
            (0o10, _) => FileKind::File,
            (0o04, _) => FileKind::Folder,
            _ => FileKind::Other,
        };
        let modified = SystemTime::UNIX_EPOCH + Duration::from_nanos(modified_ns);
        Self { name, kind, size, mode: mode & 0o777, modified }
    }
}
