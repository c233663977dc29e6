//! A workspace in a folder on the host.

use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use cap_fs_ext::OpenOptionsSyncExt;
use cap_std::ambient_authority;
use cap_std::fs::{Dir, File, OpenOptions};
use parking_lot::Mutex;

use super::{Workspace, janitor, naming};

/// What a file or a folder counts toward the limit, besides its content.
pub(crate) const ENTRY_SIZE: u64 = 4096;
/// A deeper tree counts as over the limit, so that measuring it needs little stack.
const MAX_TREE_DEPTH: usize = 64;

/// One of the two folders that a sandbox can write to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Area {
    Work,
    Temp,
}

impl Area {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Work => "workspace",
            Self::Temp => "tmp",
        }
    }
}

/// Most sandboxes never touch a file, so nothing exists on disk until one does.
pub(crate) struct Folder {
    limit: u64,
    /// At least the space in use. It only grows, until the limit prompts a new measurement.
    charged: AtomicU64,
    disk: Mutex<Disk>,
    /// Set if another process writes here, so that `charged` says nothing.
    parent: Option<PathBuf>,
    process: u32,
}

enum Disk {
    Unused,
    Created { path: PathBuf, work: Arc<Dir>, temp: Arc<Dir> },
    Removed,
}

impl Folder {
    pub(crate) fn new(limit_mb: u32) -> Self {
        Self {
            limit: u64::from(limit_mb) << 20,
            charged: AtomicU64::new(0),
            disk: Mutex::new(Disk::Unused),
            parent: None,
            process: std::process::id(),
        }
    }

    /// A workspace inside `parent`, for a process that writes to it directly.
    #[cfg(feature = "local")]
    pub(crate) fn watched(limit_mb: u32, parent: PathBuf) -> Self {
        let mut folder = Self::new(limit_mb);
        folder.parent = Some(parent);
        folder
    }

    #[cfg(feature = "local")]
    pub(crate) fn path(&self, area: Area) -> io::Result<PathBuf> {
        self.open(area)?;
        match &*self.disk.lock() {
            Disk::Created { path, .. } => Ok(path.join(area.name())),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    pub(crate) fn open(&self, area: Area) -> io::Result<Arc<Dir>> {
        let mut disk = self.disk.lock();
        if let Disk::Unused = *disk {
            let path = match &self.parent {
                Some(parent) => tempfile::tempdir_in(parent)?.keep(),
                None => janitor::new_private_folder()?,
            };
            let create = |area: Area| {
                let path = path.join(area.name());
                fs_err::create_dir(&path)?;
                Dir::open_ambient_dir(path, ambient_authority()).map(Arc::new)
            };
            *disk = Disk::Created { work: create(Area::Work)?, temp: create(Area::Temp)?, path };
        }
        match (&*disk, area) {
            (Disk::Created { work, .. }, Area::Work) => Ok(Arc::clone(work)),
            (Disk::Created { temp, .. }, Area::Temp) => Ok(Arc::clone(temp)),
            _ => Err(io::Error::other("this sandbox has been cleaned up")),
        }
    }

    /// Reserves room to grow. `unlinked` sums the open files that no longer have a name.
    pub(crate) fn charge(&self, growth: u64, unlinked: impl FnOnce() -> u64) -> io::Result<()> {
        let mut total = self.charged.load(Ordering::Relaxed).saturating_add(growth);
        if (total > self.limit || self.parent.is_some()) && growth <= self.limit {
            total = self
                .measure()
                .unwrap_or(u64::MAX)
                .saturating_add(unlinked())
                .saturating_add(growth);
        }
        if total > self.limit {
            let problem = format!("the workspace is limited to {} MiB", self.limit >> 20);
            return Err(io::Error::new(ErrorKind::StorageFull, problem));
        }
        self.charged.store(total, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn measure(&self) -> io::Result<u64> {
        let (work, temp) = (self.open(Area::Work)?, self.open(Area::Temp)?);
        Ok(tree_size(&work, 0)?.saturating_add(tree_size(&temp, 0)?))
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        if self.process != std::process::id() {
            return Ok(());
        }
        let disk = std::mem::replace(&mut *self.disk.lock(), Disk::Removed);
        let Disk::Created { path, work, temp } = disk else { return Ok(()) };
        tree_size(&work, 0)
            .and_then(|_| tree_size(&temp, 0))
            .and_then(|_| std::fs::remove_dir_all(&path))
            .or_else(|_| janitor::remove_by_force(&path))
    }

    /// Opens a regular file. Anything else that the code left there, such as a pipe, could block.
    fn open_file(&self, path: &Path, options: &mut OpenOptions) -> io::Result<(File, u64)> {
        let file = self.open(Area::Work)?.open_with(path, options.nonblock(true))?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(ErrorKind::IsADirectory.into());
        } else if !metadata.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
        }
        Ok((file, metadata.len()))
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let (file, size) = self.open_file(path, OpenOptions::new().read(true))?;
        let size = usize::try_from(size).ok().filter(|_| size <= self.limit);
        let size = size.ok_or(ErrorKind::FileTooLarge)?;
        let mut data = Vec::with_capacity(size);
        file.take(size as u64).read_to_end(&mut data)?;
        Ok(data)
    }

    fn write(&self, path: &Path, data: &[u8]) -> io::Result<()> {
        let work = self.open(Area::Work)?;
        let replaced = work.metadata(path).map_or(0, |metadata| metadata.len() + ENTRY_SIZE);
        self.charge((data.len() as u64 + ENTRY_SIZE).saturating_sub(replaced), || 0)?;
        if let Some(parent) = path.parent() {
            work.create_dir_all(parent)?;
        }
        let options = &mut OpenOptions::new();
        self.open_file(path, options.write(true).create(true).truncate(true))?.0.write_all(data)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.open(Area::Work)?.read_dir(Path::new(".").join(path))? {
            let entry = entry?;
            let suffix = if entry.file_type()?.is_dir() { "/" } else { "" };
            names.push(format!("{}{suffix}", entry.file_name().display()));
        }
        names.sort();
        Ok(names)
    }
}

#[async_trait]
impl Workspace for Folder {
    async fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        self.read(path.as_ref()).map_err(naming(path))
    }

    async fn write_file(&self, path: &str, data: &[u8]) -> io::Result<()> {
        self.write(path.as_ref(), data).map_err(naming(path))
    }

    async fn list_files(&self, path: &str) -> io::Result<Vec<String>> {
        self.list(path.as_ref()).map_err(naming(path))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.remove().ok();
    }
}

fn tree_size(dir: &Dir, depth: usize) -> io::Result<u64> {
    if depth > MAX_TREE_DEPTH {
        return Err(ErrorKind::StorageFull.into());
    }
    let mut total: u64 = 0;
    for entry in dir.entries()? {
        let entry = entry?;
        let size = entry.metadata().and_then(|metadata| {
            if metadata.is_dir() {
                tree_size(&entry.open_dir()?, depth + 1)
            } else {
                Ok(metadata.len())
            }
        });
        match size {
            Ok(size) => total = total.saturating_add(size).saturating_add(ENTRY_SIZE),
            // The code may be deleting files at this moment.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(total)
}
