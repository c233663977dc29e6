//! A sandbox's private files.

mod folder;
mod janitor;

use std::io;

use async_trait::async_trait;

pub(crate) use self::folder::{Area, ENTRY_SIZE, Folder};
#[cfg(feature = "local")]
pub(crate) use self::janitor::new_private_folder;

/// The files in a sandbox's working directory. Paths are relative to it, and never lead out of it,
/// not even through a link.
#[async_trait]
pub trait Workspace: Send + Sync {
    /// Reads a regular file.
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>>;

    /// Writes a file, and any folders above it.
    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()>;

    /// The names in a folder, sorted. A folder's name ends in `/`.
    async fn list_files(&self, path: &str) -> io::Result<Vec<String>>;
}

/// Adds the path to an error about it.
pub(crate) fn naming(path: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("workspace path {path:?}: {error}"))
}
