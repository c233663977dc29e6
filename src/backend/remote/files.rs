//! A remote sandbox's files, through the API of E2B's `envd`.

use std::borrow::Cow;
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
const TRANSFER_TIMEOUT: Duration = Duration::from_mins(30);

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
    path: String,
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
            request
                .query(&query)
                .multipart(Form::new().part("file", part))
                .timeout(TRANSFER_TIMEOUT)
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
        tokio::time::timeout(TRANSFER_TIMEOUT, http::body(reply, self.limit)).await?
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
        Ok(format!("{}/{}", self.root, names(path)?.join("/")))
    }
}

/// The way down from the root.
fn names(path: &str) -> io::Result<Vec<Cow<'_, str>>> {
    let mut names = Vec::new();
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => names.push(name.to_string_lossy()),
            Component::CurDir => {}
            Component::ParentDir if names.pop().is_some() => {}
            _ => {
                return Err(io::Error::new(
                    ErrorKind::PermissionDenied,
                    "it leads out of the workspace",
                ));
            }
        }
    }
    Ok(names)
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
        Ok(self.at("Stat", path).await?.entry.into_info(names(path)?.len().saturating_sub(1)))
    }

    async fn entries(&self, path: &str) -> io::Result<Vec<FileInfo>> {
        let (entries, depth) = (self.at("ListDir", path).await?.entries, names(path)?.len());
        Ok(entries.into_iter().map(|entry| entry.into_info(depth)).collect())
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
        if names(path)?.is_empty() {
            return Err(naming(path)(ErrorKind::PermissionDenied.into()));
        }
        // `envd` does not mind a path that is not there.
        self.at("Stat", path).await?;
        self.at("Remove", path).await.map(drop)
    }
}

impl Entry {
    /// `depth` is how far below the root its folder is.
    fn into_info(self, depth: usize) -> FileInfo {
        let kind = match (&*self.r#type, self.symlink_target) {
            // `envd` gives the place that a link leads to, and its own if it leads nowhere.
            (_, Some(target)) if target == self.path => FileKind::Other,
            (_, Some(target)) => {
                let root = Path::new(&self.path).ancestors().nth(depth + 1);
                let inside = root.and_then(|root| Path::new(&target).strip_prefix(root).ok());
                let relative =
                    inside.map(|inside| format!("{}./{}", "../".repeat(depth), inside.display()));
                FileKind::Link(relative.unwrap_or(target))
            }
            ("FILE_TYPE_FILE", _) => FileKind::File,
            ("FILE_TYPE_DIRECTORY", _) => FileKind::Folder,
            _ => FileKind::Other,
        };
        let size = self.size.as_u64().or_else(|| self.size.as_str()?.parse().ok()).unwrap_or(0);
        FileInfo {
            name: self.name,
            kind,
            size,
            mode: self.mode & 0o777,
            modified: self.modified_time.into(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_envd_has_resolved_stays_inside_the_workspace() {
        let link = |target: &str| {
            let (path, symlink_target) = ("/home/user/w/a/link".into(), Some(target.into()));
            Entry { path, symlink_target, ..Entry::default() }.into_info(1).kind
        };
        assert_eq!(link("/home/user/w/b"), FileKind::Link(".././b".into()));
        assert_eq!(link("/etc/hosts"), FileKind::Link("/etc/hosts".into()));
        assert_eq!(link("/home/user/w/a/link"), FileKind::Other);
    }
}
