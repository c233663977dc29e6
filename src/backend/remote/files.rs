//! A remote sandbox's files, through the API of E2B's `envd`.

use std::io::{self, ErrorKind};
use std::path::{Component, Path};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use reqwest::multipart::{Form, Part};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use super::api::Refusal;
use super::http;
use super::lease::Address;
use crate::workspace::naming;
use crate::{FileInfo, FileKind, Workspace};

const PORT: u16 = 49983;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Clone)]
pub(super) struct Files {
    pub(super) address: Address,
    /// The folder, as `envd` names it. A relative one is in the user's home.
    pub(super) root: String,
    pub(super) limit: usize,
}

/// An entry, in protobuf's JSON: a zero is left out, and a 64-bit number is a string.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    name: String,
    r#type: String,
    size: Json,
    mode: u32,
    modified_time: DateTime<Utc>,
    symlink_target: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    entry: Entry,
    entries: Vec<Entry>,
}

impl Files {
    /// Writes a file. Returns its absolute path in the sandbox.
    pub(super) async fn upload(&self, path: &str, data: Bytes) -> io::Result<String> {
        #[derive(Deserialize)]
        struct Written {
            path: String,
        }
        let query = [("path", self.locate(path)?)];
        let request = || {
            let part = Part::stream_with_length(data.clone(), data.len() as u64).file_name("file");
            let request = self.address.request(PORT, Method::POST, "/files");
            request.query(&query).multipart(Form::new().part("file", part))
        };
        let api = &self.address.api;
        let [written]: [Written; 1] =
            api.json(api.retrying(request).await.map_err(failed)?).await?;
        Ok(written.path)
    }

    async fn download(&self, path: &str) -> io::Result<Vec<u8>> {
        let query = [("path", self.locate(path)?)];
        let request = || self.address.request(PORT, Method::GET, "/files").query(&query);
        let reply = self.address.api.retrying(request).await.map_err(failed)?;
        tokio::time::timeout(DOWNLOAD_TIMEOUT, http::body(reply, self.limit)).await?
    }

    async fn call<T: DeserializeOwned>(&self, method: &str, arguments: &Json) -> io::Result<T> {
        let (api, path) = (&self.address.api, format!("/filesystem.Filesystem/{method}"));
        let request = || {
            let request = self.address.request(PORT, Method::POST, &path);
            request.header("Connect-Protocol-Version", 1).json(arguments)
        };
        api.json(api.retrying(request).await.map_err(failed)?).await
    }

    async fn at(&self, method: &str, path: &str) -> io::Result<Reply> {
        let call = async { self.call(method, &json!({ "path": self.locate(path)? })).await };
        call.await.map_err(naming(path))
    }

    fn locate(&self, path: &str) -> io::Result<String> {
        let mut parts = Vec::new();
        for part in Path::new(path).components() {
            match part {
                Component::Normal(name) => parts.push(name.to_string_lossy()),
                Component::CurDir => {}
                Component::ParentDir if parts.pop().is_some() => {}
                _ => {
                    return Err(io::Error::new(
                        ErrorKind::PermissionDenied,
                        "it leads out of the workspace",
                    ));
                }
            }
        }
        Ok(format!("{}/{}", self.root, parts.join("/")))
    }
}

#[async_trait]
impl Workspace for Files {
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        self.download(path).await.map_err(naming(path))
    }

    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()> {
        if data.len() > self.limit {
            return Err(naming(path)(ErrorKind::StorageFull.into()));
        }
        self.upload(path, Bytes::copy_from_slice(data)).await.map(drop).map_err(naming(path))
    }

    async fn info(&self, path: &str) -> io::Result<FileInfo> {
        Ok(self.at("Stat", path).await?.entry.into())
    }

    async fn entries(&self, path: &str) -> io::Result<Vec<FileInfo>> {
        Ok(self.at("ListDir", path).await?.entries.into_iter().map(Into::into).collect())
    }

    async fn make_folder(&self, path: &str) -> io::Result<()> {
        match self.at("MakeDir", path).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.map(drop),
        }
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let places = json!({"source": self.locate(from)?, "destination": self.locate(to)?});
        self.call::<Reply>("Move", &places).await.map(drop).map_err(naming(from))
    }

    async fn remove(&self, path: &str) -> io::Result<()> {
        self.at("Remove", path).await.map(drop)
    }
}

impl From<Entry> for FileInfo {
    fn from(entry: Entry) -> Self {
        let kind = match (&*entry.r#type, entry.symlink_target) {
            (_, Some(target)) => FileKind::Link(target),
            ("FILE_TYPE_FILE", _) => FileKind::File,
            ("FILE_TYPE_DIRECTORY", _) => FileKind::Folder,
            _ => FileKind::Other,
        };
        let size = entry.size.as_u64().or_else(|| entry.size.as_str()?.parse().ok()).unwrap_or(0);
        Self {
            name: entry.name,
            kind,
            size,
            mode: entry.mode & 0o777,
            modified: entry.modified_time.into(),
        }
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is passed to `map_err`")]
fn failed(refusal: Refusal) -> io::Error {
    let kind = match refusal.status {
        Some(StatusCode::NOT_FOUND) => ErrorKind::NotFound,
        Some(StatusCode::CONFLICT) => ErrorKind::AlreadyExists,
        Some(StatusCode::FORBIDDEN) => ErrorKind::PermissionDenied,
        Some(StatusCode::BAD_REQUEST) => ErrorKind::InvalidInput,
        Some(StatusCode::INSUFFICIENT_STORAGE) => ErrorKind::StorageFull,
        _ => return io::Error::other(refusal.error.to_string()),
    };
    // The advice is about sandboxes, and this is about a file.
    match &refusal.error {
        crate::SandboxError::Unavailable { problem, .. } => io::Error::new(kind, problem.clone()),
        error => io::Error::new(kind, error.to_string()),
    }
}
