//! The guest's view of the file system: its workspace, `/tmp` and the user's mounts.
//!
//! A path is only routed here. Keeping it inside its folder, links included, is cap-std's job.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use rustix::io::Errno;

use crate::workspace::{Area, Folder};
use crate::{Mount, SandboxError};

const WORKSPACE: &str = "/workspace";
/// Where code that was written for E2B looks for its files.
const HOME: &str = "/home/user";

pub(crate) struct Mounts {
    pub(super) folder: Arc<Folder>,
    /// Longest target first, so that the innermost mount wins.
    mounted: Vec<(PathBuf, Source)>,
}

#[derive(Clone)]
enum Source {
    Own(Area),
    Host { dir: Arc<Dir>, writable: bool },
}

/// A path inside one mounted folder.
pub(super) struct Place {
    pub(super) dir: Arc<Dir>,
    pub(super) path: PathBuf,
    /// Whether it is in the sandbox's own folders, which have a size limit.
    pub(super) own: bool,
    pub(super) writable: bool,
}

impl Mounts {
    pub(crate) fn new(folder: Arc<Folder>, mounts: &[Mount]) -> Result<Self, SandboxError> {
        let mounted = vec![
            (WORKSPACE.into(), Source::Own(Area::Work)),
            (HOME.into(), Source::Own(Area::Work)),
            ("/tmp".into(), Source::Own(Area::Temp)),
        ];
        let mut all = Self { folder, mounted };
        mounts.iter().try_for_each(|mount| all.add(mount)).map(|()| all)
    }

    /// The same mounts, with another folder as the sandbox's own.
    pub(super) fn with_folder(&self, folder: Arc<Folder>) -> Self {
        Self { folder, mounted: self.mounted.clone() }
    }

    pub(crate) fn add(&mut self, mount: &Mount) -> Result<(), SandboxError> {
        let (source, target) = mount.resolve()?;
        let dir = Arc::new(Dir::open_ambient_dir(source, ambient_authority())?);
        self.mounted.insert(
            0,
            (join(Path::new(WORKSPACE), &target), Source::Host { dir, writable: mount.writable }),
        );
        self.mounted.sort_by_key(|(target, _)| std::cmp::Reverse(target.as_os_str().len()));
        Ok(())
    }

    pub(super) fn locate(&self, path: &Path) -> io::Result<Place> {
        let found = self
            .mounted
            .iter()
            .find_map(|(target, source)| Some((path.strip_prefix(target).ok()?, source)));
        let (inside, source) = found.ok_or(Errno::NOENT)?;
        let path = Path::new(".").join(inside).components().collect();
        Ok(match source {
            Source::Own(area) => {
                Place { dir: self.folder.open(*area)?, path, own: true, writable: true }
            }
            Source::Host { dir, writable } => {
                Place { dir: Arc::clone(dir), path, own: false, writable: *writable }
            }
        })
    }

    pub(super) fn locate_writable(&self, path: &Path) -> io::Result<Place> {
        let place = self.locate(path)?;
        if place.writable { Ok(place) } else { Err(Errno::ROFS.into()) }
    }

    /// Whether `path` is a folder whatever is on disk: a mount, or on the way to one.
    pub(super) fn is_fixed_folder(&self, path: &Path) -> bool {
        self.mounted.iter().any(|(target, _)| target.starts_with(path))
    }

    /// The names in the folder `path` that lead to a mount.
    pub(super) fn fixed_children(&self, path: &Path) -> BTreeSet<String> {
        let first_part = |(target, _): &(PathBuf, _)| {
            Some(target.strip_prefix(path).ok()?.iter().next()?.to_str()?.to_owned())
        };
        self.mounted.iter().filter_map(first_part).collect()
    }
}

/// Joins guest paths and resolves their `..`, which cannot climb above the guest's root.
pub(super) fn join(base: &Path, path: &Path) -> PathBuf {
    let mut joined = base.to_owned();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(joined.pop()),
            Component::CurDir => {}
            part => joined.push(part),
        }
    }
    joined
}

/// WASI's names are Unicode. Any other byte in a host's name is shown as a private-use character.
const ESCAPED_BYTES: u32 = 0x10_FF00;

pub(super) fn guest_name(name: &OsStr) -> String {
    let escape = |&byte| char::from_u32(ESCAPED_BYTES + u32::from(byte));
    let chunks = name.as_bytes().utf8_chunks();
    chunks
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(escape)))
        .collect()
}

pub(super) fn host_name(path: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(path.len());
    for c in path.chars() {
        match u32::from(c).checked_sub(ESCAPED_BYTES).and_then(|byte| u8::try_from(byte).ok()) {
            Some(byte) if !byte.is_ascii() => bytes.push(byte),
            _ => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    OsStr::from_bytes(&bytes).into()
}
