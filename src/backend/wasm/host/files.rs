//! `wasi:filesystem`, on the guest's mounts.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cap_fs_ext::{
    DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt, SystemTimeSpec,
};
use cap_std::fs::{FileType, Metadata, MetadataExt, OpenOptions};
use rustix::io::Errno;

use super::abi::{Answer, Args};
use super::call::Call;
use super::handles::{Handles, OpenFile, Resource};
use super::mounts::{self, Mounts, Place};
use crate::workspace::{ENTRY_SIZE, Folder};

/// The most that one call moves, so that deadlines are noticed between calls.
pub(super) const MAX_TRANSFER: usize = 16 << 20;

const NULL_DEVICE: &str = "/dev/null";

// Cases of `descriptor-type`.
const UNKNOWN: u8 = 0;
const DIRECTORY: u8 = 3;
const SYMLINK: u8 = 5;
const REGULAR_FILE: u8 = 6;

// Bits of `descriptor-flags`.
const READ: u8 = 1;
const WRITE: u8 = 2;
const MUTATE_DIRECTORY: u8 = 32;

pub(crate) struct Files {
    pub(crate) mounts: Mounts,
    pub(super) handles: Handles,
}

impl Files {
    pub(crate) fn new(mounts: Mounts) -> Self {
        Self { mounts, handles: Handles::default() }
    }

    /// The files of a fork, whose `folder` is a copy of this one's.
    pub(crate) fn fork(&self, folder: Arc<Folder>) -> io::Result<Self> {
        let mounts = self.mounts.with_folder(folder);
        let handles = self.handles.fork(|open| {
            let (old, new) = (self.mounts.locate(&open.path)?, mounts.locate(&open.path)?);
            let inode = Metadata::from_file(&open.file)?.ino();
            if old.dir.metadata(&old.path).is_ok_and(|named| named.ino() == inode) {
                let file = new.dir.open_with(new.path, OpenOptions::new().read(true).write(true));
                return file.map(cap_std::fs::File::into_std);
            }
            // It has been deleted or moved since it was opened. The fork gets a copy with no name.
            let mut copy = tempfile::tempfile()?;
            io::copy(
                &mut std::fs::File::open(format!("/dev/fd/{}", open.file.as_raw_fd()))?,
                &mut copy,
            )?;
            Ok(copy)
        })?;
        Ok(Self { mounts, handles })
    }

    pub(crate) fn commit(&mut self) {
        self.handles.commit();
    }

    pub(crate) fn roll_back(&mut self) {
        // As the OS would release the locks of a process that died.
        for lock in self.handles.roll_back() {
            self.mounts
                .locate_writable(&lock)
                .and_then(|place| place.dir.remove_dir(place.path))
                .ok();
        }
    }

    pub(crate) fn close_all(&mut self) {
        self.handles = Handles::default();
    }

    /// Serves a method of `descriptor`, or of `directory-entry-stream`.
    pub(super) fn serve(&mut self, call: Call, args: &mut Args<'_>) -> Answer {
        let align = match call {
            Call::Write | Call::Stat | Call::StatAt | Call::Identity | Call::IdentityAt => 8,
            Call::Open
            | Call::StreamAt
            | Call::StreamAtEnd
            | Call::Read
            | Call::List
            | Call::NextEntry
            | Call::ReadLink => 4,
            _ => 1,
        };
        let handle = args.u32();
        Answer::result(align, self.on_handle(call, handle, args))
    }

    fn on_handle(&mut self, call: Call, handle: u32, args: &mut Args<'_>) -> io::Result<Answer> {
        let answer = Answer::record();
        Ok(match call {
            Call::StreamAt | Call::StreamAtEnd => {
                self.handles.file(handle)?;
                let position = (call == Call::StreamAt).then(|| args.u64());
                answer.u32(self.handles.insert(Resource::Stream { file: handle, position })?)
            }
            Call::Read => {
                let data = self.read(handle, args.u64(), args.u64())?;
                let at_end = data.is_empty();
                answer.list(data, 1).u8(at_end.into())
            }
            Call::Write => {
                let data = args.list(1)?;
                self.write(handle, data, Some(args.u64()))?;
                answer.u64(data.len() as u64)
            }
            Call::SetSize => {
                let (open, size) = (self.handles.file_to_change(handle)?, args.u64());
                self.charge(open.own, size.saturating_sub(open.file.metadata()?.len()))?;
                open.file.set_len(size).map(|()| answer)?
            }
            // The sandbox's own files do not outlive it, so they need not reach the disk.
            Call::Sync => match self.handles.get(handle)? {
                Resource::File(open) if open.writable && !open.own => {
                    open.file.sync_data().map(|()| answer)?
                }
                _ => answer,
            },
            Call::Flags => match self.handles.folder(handle) {
                // `access` asks this of the root. A read-only mount refuses the write itself.
                Ok(_) => answer.u8(READ | WRITE | MUTATE_DIRECTORY),
                Err(_) => answer.u8(self.handles.file(handle)?.flags),
            },
            Call::Stat | Call::Identity => match self.handles.folder(handle) {
                Ok(path) => self.describe(path, true, call == Call::Stat)?,
                Err(_) => describe(
                    &Metadata::from_file(&self.handles.file(handle)?.file)?,
                    call == Call::Stat,
                ),
            },
            Call::SetTimes => {
                self.set_times(&self.handles.file(handle)?.path, args).map(|()| answer)?
            }
            Call::List => {
                let entries = self.list(self.handles.folder(handle)?)?;
                answer.u32(self.handles.insert(Resource::Listing { entries, next: 0 })?)
            }
            Call::NextEntry => {
                let Resource::Listing { entries, next } = self.handles.get_mut(handle)? else {
                    return Err(Errno::BADF.into());
                };
                let Some((kind, name)) = entries.get(*next) else { return Ok(answer.u8(0)) };
                *next += 1;
                Answer::case(1, 4, answer.u8(*kind).list(name.clone(), 1))
            }
            _ => self.on_path(call, handle, args)?,
        })
    }

    fn on_path(&mut self, call: Call, folder: u32, args: &mut Args<'_>) -> io::Result<Answer> {
        let takes_flags = matches!(
            call,
            Call::Open | Call::StatAt | Call::IdentityAt | Call::SetTimesAt | Call::HardLink
        );
        let follow = takes_flags && args.u32() & 1 == 1;
        let link_target = if call == Call::Symlink { args.path()? } else { "" };
        let path = self.path(folder, args)?;
        let answer = Answer::record();
        match call {
            Call::Open => {
                let resource = self.open(path, follow, args.u32(), args.u32())?;
                return Ok(answer.u32(self.handles.insert(resource)?));
            }
            Call::StatAt | Call::IdentityAt => {
                return self.describe(&path, follow, call == Call::StatAt);
            }
            Call::ReadLink if self.mounts.is_fixed_folder(&path) => return Err(Errno::INVAL.into()),
            Call::ReadLink => {
                let place = self.mounts.locate(&path)?;
                return Ok(
                    answer.list(place.dir.read_link(place.path)?.to_string_lossy().into_owned(), 1)
                );
            }
            Call::CreateFolder if self.mounts.is_fixed_folder(&path) => {
                return Err(Errno::EXIST.into());
            }
            Call::SetTimesAt => return self.set_times(&path, args).map(|()| answer),
            _ => {}
        }

        let place = self.mounts.locate_writable(&path)?;
        match call {
            Call::CreateFolder => {
                self.charge(place.own, ENTRY_SIZE)?;
                place.dir.create_dir(place.path)?;
                self.handles.note_folder(&path, true);
            }
            Call::RemoveFolder => {
                place.dir.remove_dir(place.path)?;
                self.handles.note_folder(&path, false);
            }
            Call::RemoveFile => place.dir.remove_file(place.path)?,
            Call::Rename => {
                let to = self.destination(&place, args)?;
                place.dir.rename(place.path, &to.dir, to.path)?;
            }
            Call::HardLink => {
                let to = self.destination(&place, args)?;
                self.charge(place.own, ENTRY_SIZE)?;
                place.dir.hard_link(place.path, &to.dir, to.path)?;
            }
            // In a host folder, a link would be a trap for whoever opens it next.
            Call::Symlink if place.own => {
                self.charge(true, ENTRY_SIZE)?;
                // Only a relative link can be followed inside a folder.
                let inside = self
                    .mounts
                    .locate(Path::new(link_target))
                    .ok()
                    .filter(|to| Arc::ptr_eq(&to.dir, &place.dir));
                let up: PathBuf = place.path.iter().skip(2).map(|_| "..").collect();
                place.dir.symlink(
                    inside.map_or_else(|| link_target.into(), |to| up.join(to.path)),
                    place.path,
                )?;
            }
            _ => return Err(Errno::PERM.into()),
        }
        Ok(answer)
    }

    pub(super) fn read(&self, file: u32, size: u64, position: u64) -> io::Result<Vec<u8>> {
        let mut data = vec![0; size.try_into().unwrap_or(MAX_TRANSFER).min(MAX_TRANSFER)];
        let size = self.handles.file(file)?.file.read_at(&mut data, position)?;
        data.truncate(size);
        data.shrink_to_fit();
        Ok(data)
    }

    /// Writes at a position, or with `None` at the end.
    pub(super) fn write(
        &mut self,
        file: u32,
        data: &[u8],
        position: Option<u64>,
    ) -> io::Result<()> {
        let open = self.handles.file_to_change(file)?;
        let size = open.file.metadata()?.len();
        let position = position.unwrap_or(size);
        self.charge(open.own, position.saturating_add(data.len() as u64).saturating_sub(size))?;
        open.file.write_all_at(data, position)
    }

    fn open(&self, path: PathBuf, follow: bool, how: u32, flags: u32) -> io::Result<Resource> {
        let [create, directory, exclusive, truncate] = [1, 2, 4, 8].map(|bit| how & bit != 0);
        let flags = flags.to_le_bytes()[0];
        let writable = flags & WRITE != 0;
        let changes = writable || create || truncate;
        if path == Path::new(NULL_DEVICE) {
            let file = std::fs::File::options().read(true).write(true).open(NULL_DEVICE)?;
            return Ok(Resource::File(Arc::new(OpenFile {
                file,
                path,
                flags,
                writable,
                own: false,
            })));
        }
        if self.mounts.is_fixed_folder(&path) {
            return if changes {
                Err(Errno::ISDIR.into())
            } else {
                Ok(Resource::Folder(path.into()))
            };
        }
        let place = if changes {
            self.mounts.locate_writable(&path)?
        } else {
            self.mounts.locate(&path)?
        };
        if create && !place.dir.exists(&place.path) {
            self.charge(place.own, ENTRY_SIZE)?;
        }
        let mut options = OpenOptions::new();
        options
            .read(flags & READ != 0 || !changes)
            .write(changes)
            .truncate(truncate)
            .nonblock(true);
        options.create(create).create_new(create && exclusive);
        options.follow(if follow { FollowSymlinks::Yes } else { FollowSymlinks::No });
        let file = place.dir.open_with(place.path, &options)?.into_std();
        match file.metadata()?.file_type() {
            kind if kind.is_dir() => Ok(Resource::Folder(path.into())),
            _ if directory => Err(Errno::NOTDIR.into()),
            kind if kind.is_file() => Ok(Resource::File(Arc::new(OpenFile {
                file,
                path,
                flags,
                writable,
                own: place.own,
            }))),
            // A pipe or a device could block the host.
            _ => Err(Errno::NOTSUP.into()),
        }
    }

    fn list(&self, path: &Path) -> io::Result<Arc<[(u8, String)]>> {
        let mut entries = BTreeMap::new();
        match self.mounts.locate(path).and_then(|place| place.dir.read_dir(place.path)) {
            Ok(on_disk) => {
                for entry in on_disk {
                    let entry = entry?;
                    entries
                        .insert(mounts::guest_name(&entry.file_name()), kind(entry.file_type()?));
                }
            }
            Err(_) if self.mounts.is_fixed_folder(path) => {}
            Err(error) => return Err(error),
        }
        entries.extend(self.mounts.fixed_children(path).into_iter().map(|name| (name, DIRECTORY)));
        Ok(entries.into_iter().map(|(name, kind)| (kind, name)).collect())
    }

    /// A `descriptor-stat` if `whole`, and otherwise a `metadata-hash-value`.
    fn describe(&self, path: &Path, follow: bool, whole: bool) -> io::Result<Answer> {
        let on_disk = self.mounts.locate(path).and_then(|place| {
            if follow {
                place.dir.metadata(place.path)
            } else {
                place.dir.symlink_metadata(place.path)
            }
        });
        match on_disk {
            Err(_) if self.mounts.is_fixed_folder(path) => {
                Ok(if whole { stat(DIRECTORY, 1, 0, [(0, 0); 3]) } else { identity(path) })
            }
            on_disk => Ok(describe(&on_disk?, whole)),
        }
    }

    fn set_times(&self, path: &Path, args: &mut Args<'_>) -> io::Result<()> {
        let mut timestamp = || match (args.u32(), args.u64(), args.u32()) {
            (0, ..) => None,
            (1, ..) => Some(SystemTimeSpec::SymbolicNow),
            (_, seconds, nanoseconds) => SystemTime::UNIX_EPOCH
                .checked_add(Duration::new(seconds, nanoseconds % 1_000_000_000))
                .map(|time| SystemTimeSpec::Absolute(cap_std::time::SystemTime::from_std(time))),
        };
        let place = self.mounts.locate_writable(path)?;
        place.dir.set_times(place.path, timestamp(), timestamp())
    }

    fn path(&self, folder: u32, args: &mut Args<'_>) -> io::Result<PathBuf> {
        let path = Some(args.path()?).filter(|path| !path.is_empty()).ok_or(Errno::NOENT)?;
        Ok(mounts::join(self.handles.folder(folder)?, &mounts::host_name(path)))
    }

    /// The second path of a rename or a link, which must be in the same mount as the first.
    fn destination(&self, from: &Place, args: &mut Args<'_>) -> io::Result<Place> {
        let folder = args.u32();
        let to = self.mounts.locate_writable(&self.path(folder, args)?)?;
        if Arc::ptr_eq(&from.dir, &to.dir) { Ok(to) } else { Err(Errno::XDEV.into()) }
    }

    fn charge(&self, own: bool, growth: u64) -> io::Result<()> {
        if own && growth > 0 {
            self.mounts.folder.charge(growth, || self.handles.unlinked_size())
        } else {
            Ok(())
        }
    }
}

fn describe(metadata: &Metadata, whole: bool) -> Answer {
    if !whole {
        return identity((metadata.dev(), metadata.ino()));
    }
    let times = [
        (metadata.atime(), metadata.atime_nsec()),
        (metadata.mtime(), metadata.mtime_nsec()),
        (metadata.ctime(), metadata.ctime_nsec()),
    ];
    stat(kind(metadata.file_type()), metadata.nlink(), metadata.len(), times)
}

fn stat(kind: u8, links: u64, size: u64, times: [(i64, i64); 3]) -> Answer {
    times.into_iter().fold(
        Answer::record().u8(kind).u64(links).u64(size),
        |answer, (seconds, nanoseconds)| {
            // Each is a `some`, whose tag is aligned as the seconds are.
            answer
                .u64(1)
                .u64(seconds.try_into().unwrap_or(0))
                .u32(nanoseconds.try_into().unwrap_or(0))
        },
    )
}

fn identity(of: impl Hash) -> Answer {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    Answer::record().u64(hasher.finish()).u64(0)
}

fn kind(file_type: FileType) -> u8 {
    match file_type {
        kind if kind.is_dir() => DIRECTORY,
        kind if kind.is_file() => REGULAR_FILE,
        kind if kind.is_symlink() => SYMLINK,
        _ => UNKNOWN,
    }
}
