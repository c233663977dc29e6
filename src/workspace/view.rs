//! The host's access to one area of a [`Folder`].

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use cap_fs_ext::{DirExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, File, MetadataExt, OpenOptions};

use super::folder::tree_size;
use super::{Area, ENTRY_SIZE, FileInfo, FileKind, Folder, Workspace, naming};

pub(super) struct View {
    pub(super) folder: Arc<Folder>,
    pub(super) area: Area,
}

impl View {
    /// Does something at a path, which an error then names.
    fn at<T>(&self, path: &str, act: impl FnOnce(&Dir, &Path) -> io::Result<T>) -> io::Result<T> {
        let inside = if path.is_empty() { "." } else { path };
        self.folder
            .open(self.area)
            .and_then(|root| act(&root, inside.as_ref()))
            .map_err(naming(path))
    }

    /// Makes the folders of a path, each of which counts toward the limit.
    fn make_folders(&self, root: &Dir, path: Option<&Path>) -> io::Result<()> {
        let Some(path) = path.filter(|path| path != &Path::new("") && !root.is_dir(path)) else {
            return Ok(());
        };
        self.folder.charge(ENTRY_SIZE * path.iter().count() as u64, || 0)?;
        root.create_dir_all(path)
    }
}

#[async_trait]
impl Workspace for View {
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        self.at(path, |root, path| {
            let (file, size) = open_regular(root, path, OpenOptions::new().read(true))?;
            let size = usize::try_from(size).ok().filter(|_| size <= self.folder.limit);
            let size = size.ok_or(ErrorKind::FileTooLarge)?;
            let mut data = Vec::with_capacity(size);
            file.take(size as u64).read_to_end(&mut data)?;
            Ok(data)
        })
    }

    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()> {
        self.at(path, |root, path| {
            let replaced = root.metadata(path).map_or(0, |metadata| metadata.len() + ENTRY_SIZE);
            self.folder.charge((data.len() as u64 + ENTRY_SIZE).saturating_sub(replaced), || 0)?;
            self.make_folders(root, path.parent())?;
            let options = &mut OpenOptions::new();
            open_regular(root, path, options.write(true).create(true).truncate(true))?
                .0
                .write_all(data)
        })
    }

    async fn info(&self, path: &str) -> io::Result<FileInfo> {
        self.at(path, describe)
    }

    async fn entries(&self, path: &str) -> io::Result<Vec<FileInfo>> {
        if path.is_empty() && self.folder.is_unused() {
            return Ok(Vec::new());
        }
        self.at(path, |root, path| {
            let folder = root.open_dir(path)?;
            let each =
                folder.entries()?.map(|entry| describe(&folder, entry?.file_name().as_ref()));
            // The code may be deleting files at this moment.
            each.filter(|info| !matches!(info, Err(error) if error.kind() == ErrorKind::NotFound))
                .collect()
        })
    }

    async fn make_folder(&self, path: &str) -> io::Result<()> {
        self.at(path, |root, path| self.make_folders(root, Some(path)))
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.at(from, |root, from| {
            root.symlink_metadata(from)?;
            self.make_folders(root, Path::new(to).parent())?;
            root.rename(from, root, to)
        })
    }

    async fn remove(&self, path: &str) -> io::Result<()> {
        self.at(path, |root, path| {
            if !root.symlink_metadata(path)?.is_dir() {
                return root.remove_file(path);
            } else if path.file_name().is_none() {
                return Err(ErrorKind::PermissionDenied.into());
            }
            // Removing recurses, and measuring refuses a tree that is too deep for that.
            tree_size(&root.open_dir_nofollow(path)?, 0)?;
            root.remove_dir_all(path)
        })
    }
}

/// Anything else that the code left there, such as a pipe, could block.
fn open_regular(root: &Dir, path: &Path, options: &mut OpenOptions) -> io::Result<(File, u64)> {
    let file = root.open_with(path, options.nonblock(true))?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(ErrorKind::IsADirectory.into());
    } else if !metadata.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
    }
    Ok((file, metadata.len()))
}

fn describe(folder: &Dir, path: &Path) -> io::Result<FileInfo> {
    let metadata = folder.symlink_metadata(path)?;
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => {
            FileKind::Link(folder.read_link_contents(path)?.display().to_string())
        }
        _ => FileKind::Other,
    };
    Ok(FileInfo {
        name: path.file_name().unwrap_or_default().display().to_string(),
        kind,
        size: metadata.len(),
        mode: metadata.mode() & 0o777,
        modified: metadata.modified()?.into_std(),
    })
}
