//! `envd`'s calls on files. They need no kernel, so they work while a cell runs.

use std::io;
use std::path::{Component, Path};
use std::sync::Arc;

use axum::Json;
use axum::extract::{self, FromRequest, Multipart, Request};
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Value as JsonValue, json};

use super::super::error::{ApiError, Reply};
use super::super::hosted::Hosted;
use super::super::kernel::HOME;
use super::super::tenant::Share;
use super::admit::Running;
use super::body;
use crate::backend::remote::link::TMPDIR;
use crate::{FileInfo, FileKind, Workspace, config, workspace};

#[derive(Deserialize)]
struct Target {
    path: Option<String>,
    signature: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    path: String,
    depth: usize,
    source: String,
    destination: String,
}

/// A path inside one of a sandbox's folders.
struct Spot {
    folder: Arc<dyn Workspace>,
    /// How clients name the folder.
    root: &'static str,
    path: String,
}

struct Download {
    data: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

pub(super) async fn download(Running(hosted): Running, uri: Uri) -> Reply {
    let Target { path, .. } = body::query(&uri)?;
    let spot = Spot::find(&hosted, &path.ok_or_else(|| ApiError::invalid("`path` is missing"))?)?;
    let data = at(&hosted, async move { Ok(spot.folder.read_file(&spot.path).await?) }).await?;
    // A client that does not read must not make the daemon hold file after file.
    let size = data.len().min(config::bytes(hosted.tenant.max_request_mb));
    let share = hosted.tenant.request_bytes.take(size)?;
    let data = Bytes::from_owner(Download { data, _share: share });
    // A browser must not run what the code has written, at the daemon's origin.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, data).into_response())
}

pub(super) async fn upload(
    Running(hosted): Running,
    request: Request,
) -> Reply<Json<Vec<JsonValue>>> {
    let Target { path, signature } = body::query(request.uri())?;
    let kind = request.headers().get(header::CONTENT_TYPE);
    let mut files = Vec::new();
    if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/")) {
        let mut parts = Multipart::from_request(request, &()).await.map_err(ApiError::invalid)?;
        while let Some(part) = parts.next_field().await.map_err(ApiError::invalid)? {
            // A signature covers the query's path, and no other.
            let name =
                path.clone().or(part.file_name().filter(|_| signature.is_none()).map(String::from));
            files.push((name, part.bytes().await.map_err(ApiError::invalid)?));
        }
    } else {
        files.push((path, Bytes::from_request(request, &()).await.map_err(ApiError::invalid)?));
    }
    let locate = |(path, data): (Option<String>, Bytes)| {
        Ok((
            Spot::find(&hosted, &path.ok_or_else(|| ApiError::invalid("`path` is missing"))?)?,
            data,
        ))
    };
    let files = files.into_iter().map(locate).collect::<Reply<Vec<_>>>()?;
    at(&hosted, async move {
        let mut written = Vec::new();
        for (spot, data) in files {
            spot.folder.write_file(&spot.path, &data).await?;
            let name = spot.path.rsplit('/').next();
            written.push(json!({"name": name, "type": "file", "path": spot.absolute(&spot.path)}));
        }
        Ok(Json(written))
    })
    .await
}

pub(super) async fn call(
    Running(hosted): Running,
    extract::Path(method): extract::Path<String>,
    body: Bytes,
) -> Reply<Json<JsonValue>> {
    if !["Stat", "ListDir", "MakeDir", "Move", "Remove"].contains(&&*method) {
        return Err(ApiError::unsupported(format_args!("filesystem.Filesystem/{method:.50}")));
    }
    let Arguments { path, depth, source, destination } = body::json(&body)?;
    let spot = Spot::find(&hosted, if method == "Move" { &source } else { &path })?;
    let destination = Spot::find(&hosted, &destination)?;
    let reply = at(&hosted, async move {
        match &*method {
            "ListDir" => return spot.list(depth).await,
            "MakeDir" => spot.make_folder().await?,
            "Move" => return spot.move_to(&destination).await.and(destination.entry().await),
            "Remove" => return spot.remove().await.map(|()| json!({})),
            _ => {}
        }
        spot.entry().await
    });
    reply.await.map(Json)
}

/// On the tenant's own threads: a large file takes a while.
async fn at<T: Send + 'static>(
    hosted: &Hosted,
    work: impl Future<Output = Reply<T>> + Send + 'static,
) -> Reply<T> {
    let pass = hosted.admit_call().await?;
    hosted.tenant.spawn(async move { (work.await, pass).0 }).await?
}

impl Spot {
    fn find(hosted: &Hosted, path: &str) -> Reply<Self> {
        let mut absolute = Path::new(HOME).to_owned();
        for part in Path::new(path).components().enumerate() {
            match part {
                (_, Component::ParentDir) => drop(absolute.pop()),
                (_, Component::CurDir) => {}
                (0, part) if part.as_os_str() == "~" => {}
                (_, part) => absolute.push(part),
            }
        }
        let (workspace, temp) = (Some(&hosted.workspace), hosted.handles.temp_folder.as_ref());
        let roots = [
            (HOME, workspace),
            ("/workspace", workspace),
            ("/tmp", temp.filter(|_| hosted.has_tmp())),
            (TMPDIR, temp),
        ];
        let spot = roots.into_iter().find_map(|(root, folder)| {
            let path = absolute.strip_prefix(root).ok()?.to_str()?.into();
            Some(Self { folder: Arc::clone(folder?), root, path })
        });
        spot.ok_or_else(|| {
            let also = if hosted.has_tmp() { " or in /tmp" } else { "" };
            ApiError::invalid(format!(
                "the path {path:.200?} is outside the sandbox's files, which are in {HOME}{also}"
            ))
        })
    }

    fn absolute(&self, path: &str) -> String {
        format!("{}/{path}", self.root).trim_end_matches('/').into()
    }

    async fn entry(&self) -> Reply<JsonValue> {
        Ok(json!({ "entry": self.describe(&self.path, &self.folder.info(&self.path).await?) }))
    }

    async fn list(&self, depth: usize) -> Reply<JsonValue> {
        let mut entries =
            workspace::walk(&*self.folder, &self.path, |_, level| level < depth).await?;
        entries.sort_by(|(a, _), (b, _)| Path::new(a).cmp(Path::new(b)));
        Ok(
            json!({ "entries": entries.iter().map(|(path, info)| self.describe(path, info)).collect::<Vec<_>>() }),
        )
    }

    async fn make_folder(&self) -> Reply<()> {
        if self.folder.info(&self.path).await.is_ok_and(|info| info.kind == FileKind::Folder) {
            return Err(ApiError::new(StatusCode::CONFLICT, "the folder exists already"));
        }
        Ok(self.folder.make_folder(&self.path).await?)
    }

    async fn move_to(&self, destination: &Self) -> Reply<()> {
        if Arc::ptr_eq(&self.folder, &destination.folder) {
            return Ok(self.folder.rename(&self.path, &destination.path).await?);
        }
        destination
            .folder
            .write_file(&destination.path, &self.folder.read_file(&self.path).await?)
            .await?;
        self.remove().await
    }

    async fn remove(&self) -> Reply<()> {
        match self.folder.remove(&self.path).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn describe(&self, path: &str, info: &FileInfo) -> JsonValue {
        let (kind, letter) = match info.kind {
            FileKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
            FileKind::Link(_) => ("FILE_TYPE_SYMLINK", 'L'),
            FileKind::File => ("FILE_TYPE_FILE", '-'),
            FileKind::Other => ("FILE_TYPE_UNSPECIFIED", '?'),
        };
        let bits = "rwxrwxrwx"
            .chars()
            .zip((0..9).rev())
            .map(|(c, bit)| if info.mode >> bit & 1 == 1 { c } else { '-' });
        // The code can set any time, and protobuf's end with the year 9999.
        let since_epoch = info.modified.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
        let modified = DateTime::<Utc>::UNIX_EPOCH
            + since_epoch.min(std::time::Duration::from_hours(24 * 365 * 8000));
        let permissions: String = [letter].into_iter().chain(bits).collect();
        let mut entry = json!({
            "name": info.name,
            "type": kind,
            "path": self.absolute(path),
            "size": info.size.to_string(),
            "mode": info.mode,
            "permissions": permissions,
            "owner": "user",
            "group": "user",
            "modifiedTime": modified,
        });
        if let FileKind::Link(target) = &info.kind {
            entry["symlinkTarget"] = target.as_str().into();
        }
        entry
    }
}
