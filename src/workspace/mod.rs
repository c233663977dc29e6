//! A sandbox's private files.

mod folder;
mod janitor;
mod view;
mod walk;

use std::io;
use std::time::SystemTime;

use async_trait::async_trait;

pub(crate) use self::folder::{Area, ENTRY_SIZE, Folder};
#[cfg(feature = "local")]
pub(crate) use self::janitor::new_private_folder;
pub(crate) use self::walk::walk;

/// The files in a sandbox's working directory. Paths are relative to it, and never lead out of it,
/// not even through a link.
#[async_trait]
pub trait Workspace: Send + Sync {
    /// Reads a regular file.
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>>;

    /// Writes a file, and any folders above it.
    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()>;

    /// What is at a path. A link is described, and not followed.
    async fn info(&self, path: &str) -> io::Result<FileInfo>;

    /// What is in a folder, in any order.
    async fn entries(&self, path: &str) -> io::Result<Vec<FileInfo>>;

    /// Makes a folder, and any above it. It may exist already.
    async fn make_folder(&self, path: &str) -> io::Result<()>;

    /// Moves a file or a folder, and makes any folders above its new place.
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a file, or a folder with all that is in it.
    async fn remove(&self, path: &str) -> io::Result<()>;

    /// The names in a folder, sorted. A folder's name ends in `/`.
    async fn list_files(&self, path: &str) -> io::Result<Vec<String>> {
        let marked = |entry: FileInfo| match entry.kind {
            FileKind::Folder => entry.name + "/",
            _ => entry.name,
        };
        let mut names: Vec<_> = self.entries(path).await?.into_iter().map(marked).collect();
        names.sort();
        Ok(names)
    }
}

/// One entry of a workspace. Like all else from a sandbox, it is untrusted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileInfo {
    /// The last part of its path.
    pub name: String,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When it was last changed.
    pub modified: SystemTime,
}

/// What an entry of a workspace is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link, with its target.
    Link(String),
    /// A pipe, a socket or a device.
    Other,
}

/// Adds the path to an error about it.
pub(crate) fn naming(path: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("workspace path {path:?}: {error}"))
}
