//! Sets the modes and times of a sandbox's files on its behalf, since seccomp refuses them all.
//! `kernels/pinfold_local/metadata.py` is the other side.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use cap_fs_ext::{DirExt, SystemTimeSpec};
use cap_std::ambient_authority;
use cap_std::fs::{Dir, Permissions, PermissionsExt};
use rustix::io::Errno;

use crate::Value;

/// The kind of the frame that asks for this.
pub(super) const KIND: u8 = 128;

/// Serves a request about a file in one of `folders`. The answer is its `errno`, or zero.
pub(super) fn serve(request: &Bytes, folders: &[PathBuf]) -> Bytes {
    let errno = change(request, folders)
        .err()
        .map_or(0, |error| error.raw_os_error().unwrap_or(libc::EPERM));
    Value::from(errno).encode(usize::MAX).unwrap_or_default()
}

fn change(request: &Bytes, folders: &[PathBuf]) -> io::Result<()> {
    let request = Value::decode(request, 1 << 16).and_then(|request| request.to_serde());
    let (path, mode, accessed, modified): (PathBuf, Option<u32>, Option<u64>, Option<u64>) =
        request.map_err(|_| Errno::INVAL)?;
    let (folder, inside) = folders
        .iter()
        .find_map(|folder| Some((folder, path.strip_prefix(folder).ok()?)))
        .ok_or(Errno::PERM)?;
    let (dir, inside) =
        (Dir::open_ambient_dir(folder, ambient_authority())?, PathBuf::from(".").join(inside));
    let metadata = dir.metadata(&inside)?;
    // Opening anything else could block.
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(Errno::PERM.into());
    }
    if let Some(mode) = mode {
        // Never set-user-id. And a folder stays open to its owner, who must measure and remove it.
        let mode = mode & 0o777 | if metadata.is_dir() { 0o700 } else { 0 };
        return dir.set_permissions(inside, Permissions::from_mode(mode));
    }
    let time = |nanoseconds| {
        SystemTimeSpec::Absolute(cap_std::time::SystemTime::from_std(
            SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds),
        ))
    };
    dir.set_times(inside, accessed.map(time), modified.map(time))
}
