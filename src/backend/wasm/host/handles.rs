//! What the guest holds open, and what a rollback does to it.
//!
//! A rollback restores the guest's memory but not its files, so a buffer or a position from before
//! the step may be stale. A file that the step only read goes back to where it was. A file that
//! it may have written is closed, so that the guest gets an error instead of corrupting it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

// Handles that every guest has. The image already holds some of them.
pub(super) const STDIN: u32 = 1;
pub(super) const STDOUT: u32 = 2;
pub(super) const STDERR: u32 = 3;
pub(super) const ROOT: u32 = 4;
/// For what needs no state: a pollable that is always ready, the network, an error.
pub(super) const INERT: u32 = 5;

/// Each is a descriptor of the host process, which all sandboxes share.
const MAX_OPEN_FILES: usize = 512;
const MAX_HANDLES: usize = 4 * MAX_OPEN_FILES;
/// Each holds a folder's names in the host's memory.
const MAX_LISTED_NAMES: usize = 4 << 20;

#[derive(Clone)]
pub(super) enum Resource {
    File(Arc<OpenFile>),
    Folder(Arc<Path>),
    /// Reads or writes a file from a position, or with `None` appends to it.
    Stream {
        file: u32,
        position: Option<u64>,
    },
    Listing {
        entries: Arc<[(u8, String)]>,
        next: usize,
    },
    /// Expires at this reading of the monotonic clock.
    Timer(u64),
}

pub(super) struct OpenFile {
    pub(super) file: File,
    pub(super) path: PathBuf,
    pub(super) flags: u8,
    pub(super) writable: bool,
    pub(super) own: bool,
}

#[derive(Default)]
pub(super) struct Handles {
    open: BTreeMap<u32, Resource>,
    /// Numbers are never reused, so a handle that was closed stays an error.
    issued: u32,
    undo: Option<Undo>,
}

/// What the current request has done.
#[derive(Default)]
struct Undo {
    open: BTreeMap<u32, Resource>,
    written: BTreeSet<u32>,
    /// SQLite locks a database by making a folder beside it. Each lock taken (`true`) or released.
    locks: BTreeMap<PathBuf, bool>,
}

impl Handles {
    pub(super) fn insert(&mut self, resource: Resource) -> io::Result<u32> {
        let too_many = match &resource {
            _ if self.open.len() >= MAX_HANDLES => true,
            Resource::File(_) => self.files().count() >= MAX_OPEN_FILES,
            Resource::Listing { .. } => {
                self.open.values().map(Resource::names).sum::<usize>() > MAX_LISTED_NAMES
            }
            _ => false,
        };
        self.issued =
            self.issued.max(INERT).checked_add(1).filter(|_| !too_many).ok_or(Errno::DQUOT)?;
        self.undo();
        self.open.insert(self.issued, resource);
        Ok(self.issued)
    }

    pub(super) fn remove(&mut self, handle: u32) {
        if self.open.contains_key(&handle) {
            self.undo();
            self.open.remove(&handle);
        }
    }

    pub(super) fn get(&self, handle: u32) -> io::Result<&Resource> {
        Ok(self.open.get(&handle).ok_or(Errno::BADF)?)
    }

    pub(super) fn get_mut(&mut self, handle: u32) -> io::Result<&mut Resource> {
        self.undo();
        Ok(self.open.get_mut(&handle).ok_or(Errno::BADF)?)
    }

    pub(super) fn file(&self, handle: u32) -> io::Result<Arc<OpenFile>> {
        match self.get(handle)? {
            Resource::File(file) => Ok(Arc::clone(file)),
            _ => Err(Errno::ISDIR.into()),
        }
    }

    pub(super) fn file_to_change(&mut self, handle: u32) -> io::Result<Arc<OpenFile>> {
        let file = Some(self.file(handle)?).filter(|file| file.writable).ok_or(Errno::BADF)?;
        let undo = self.undo();
        if undo.open.contains_key(&handle) {
            undo.written.insert(handle);
        }
        Ok(file)
    }

    pub(super) fn folder(&self, handle: u32) -> io::Result<&Path> {
        match self.get(handle) {
            _ if handle == ROOT => Ok(Path::new("/")),
            Ok(Resource::Folder(path)) => Ok(path),
            other => Err(other.err().unwrap_or(Errno::NOTDIR.into())),
        }
    }

    /// The space taken by open files that have been deleted.
    pub(super) fn unlinked_size(&self) -> u64 {
        let metadata =
            self.files().filter(|open| open.own).filter_map(|open| open.file.metadata().ok());
        metadata.filter(|metadata| metadata.nlink() == 0).map(|metadata| metadata.len()).sum()
    }

    /// Notes that a folder was made or removed, in case it is a lock.
    pub(super) fn note_folder(&mut self, path: &Path, made: bool) {
        let is_lock = path.extension().is_some_and(|extension| extension == "lock")
            && self.files().any(|open| open.path == path.with_extension(""));
        if is_lock && self.undo().locks.remove(path).is_none() {
            self.undo().locks.insert(path.into(), made);
        }
    }

    /// The same handles, with each of the sandbox's own files replaced by `reopen`'s.
    pub(super) fn fork(&self, reopen: impl Fn(&OpenFile) -> io::Result<File>) -> io::Result<Self> {
        let mut open = self.open.clone();
        for resource in open.values_mut() {
            if let Resource::File(file) = resource
                && file.own
            {
                *file =
                    Arc::new(OpenFile { file: reopen(file)?, path: file.path.clone(), ..**file });
            }
        }
        Ok(Self { open, issued: self.issued, undo: None })
    }

    /// The last request stands.
    pub(super) fn commit(&mut self) {
        self.undo = None;
    }

    /// Undoes the last request. Returns the locks that it took, which nothing holds any more.
    pub(super) fn roll_back(&mut self) -> Vec<PathBuf> {
        let Some(Undo { open, written, locks }) = self.undo.take() else { return Vec::new() };
        self.open = open;
        let mut stale: BTreeSet<_> = written
            .iter()
            .filter_map(|&handle| Some(self.file(handle).ok()?.path.clone()))
            .collect();
        stale.extend(locks.keys().map(|lock| lock.with_extension("")));
        // A connection that could still read its journal would delete it without applying it.
        let journal_of_stale = |path: &Path| {
            path.to_str()
                .and_then(|path| path.strip_suffix("-journal"))
                .is_some_and(|db| stale.contains(Path::new(db)))
        };
        self.open.retain(|_, resource| match resource {
            Resource::File(open) => {
                !(open.writable && stale.contains(&open.path) || journal_of_stale(&open.path))
            }
            _ => true,
        });
        locks.into_iter().filter_map(|(lock, taken)| taken.then_some(lock)).collect()
    }

    fn files(&self) -> impl Iterator<Item = &OpenFile> {
        self.open.values().filter_map(|resource| match resource {
            Resource::File(file) => Some(&**file),
            _ => None,
        })
    }

    fn undo(&mut self) -> &mut Undo {
        self.undo.get_or_insert_with(|| Undo { open: self.open.clone(), ..Undo::default() })
    }
}

impl Resource {
    fn names(&self) -> usize {
        if let Self::Listing { entries, .. } = self { entries.len() } else { 0 }
    }
}
