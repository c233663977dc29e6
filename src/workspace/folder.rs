//! A workspace in a folder on the host.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use cap_fs_ext::DirExt;
use cap_std::ambient_authority;
use cap_std::fs::Dir;
use parking_lot::Mutex;

use super::view::View;
use super::{Workspace, janitor};

/// What a file or a folder counts toward the limit, besides its content.
pub(crate) const ENTRY_SIZE: u64 = 4096;
/// A deeper tree counts as over the limit, so that measuring it needs little stack.
pub(super) const MAX_TREE_DEPTH: usize = 64;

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
    pub(super) limit: u64,
    /// At least the space in use. It only grows, until the limit prompts a new measurement.
    charged: AtomicU64,
    disk: Mutex<Disk>,
    /// Set if another process writes here, so that `charged` goes out of date.
    parent: Option<PathBuf>,
    /// Until then `charged` has to do, so that measuring takes at most a tenth of the time.
    rest_until: Mutex<Option<Instant>>,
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
            rest_until: None.into(),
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

    pub(crate) fn view(self: &Arc<Self>, area: Area) -> Arc<dyn Workspace> {
        Arc::new(View { folder: Arc::clone(self), area })
    }

    pub(crate) fn is_unused(&self) -> bool {
        matches!(*self.disk.lock(), Disk::Unused)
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
        let now = self.parent.is_some().then(Instant::now);
        if (total > self.limit || now > *self.rest_until.lock()) && growth <= self.limit {
            total = self
                .measure()
                .unwrap_or(u64::MAX)
                .saturating_add(unlinked())
                .saturating_add(growth);
            *self.rest_until.lock() = now.map(|started| started + started.elapsed() * 10);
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

    /// A folder with the same limit and the same files.
    pub(crate) fn duplicate(&self) -> io::Result<Self> {
        let mut copy = Self::new(0);
        copy.limit = self.limit;
        if !self.is_unused() {
            // This also refuses a tree that is too deep to copy.
            copy.charge(self.measure()?, || 0)?;
            for area in [Area::Work, Area::Temp] {
                copy_tree(&*self.open(area)?, &*copy.open(area)?)?;
            }
        }
        Ok(copy)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.remove().ok();
    }
}

fn copy_tree(from: &Dir, to: &Dir) -> io::Result<()> {
    for entry in from.entries()? {
        let entry = entry?;
        let (name, metadata) = (entry.file_name(), entry.metadata()?);
        if metadata.is_dir() {
            to.create_dir(&name)?;
            copy_tree(&entry.open_dir()?, &to.open_dir(&name)?)?;
        } else if metadata.is_symlink() {
            to.symlink_contents(from.read_link_contents(&name)?, &name)?;
        } else {
            from.copy(&name, to, &name)?;
        }
        to.set_symlink_times(&name, None, Some(metadata.modified()?.into()))?;
    }
    Ok(())
}

pub(super) fn tree_size(dir: &Dir, depth: usize) -> io::Result<u64> {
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
