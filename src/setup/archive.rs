//! Tar archives whose bytes depend only on their files' names and content.

use std::io;
use std::path::Path;

/// A folder of packages as an archive.
pub(crate) fn of_folder(folder: &Path) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    append_tree(&mut archive, Path::new("."), folder)?;
    archive.into_inner()
}

pub(crate) fn append_tree(
    archive: &mut tar::Builder<Vec<u8>>,
    name: &Path,
    folder: &Path,
) -> io::Result<()> {
    archive.append_data(&mut header(tar::EntryType::Directory, 0o755, 0), name, io::empty())?;
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        let name = name.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            append_tree(archive, &name, &entry.path())?;
        } else {
            append(archive, &name, &fs_err::read(entry.path())?)?;
        }
    }
    Ok(())
}

/// Every user may read the file and none may write it, whatever its mode on the host.
pub(crate) fn append(
    archive: &mut tar::Builder<Vec<u8>>,
    name: &Path,
    content: &[u8],
) -> io::Result<()> {
    archive.append_data(&mut header(tar::EntryType::Regular, 0o555, content.len()), name, content)
}

fn header(kind: tar::EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
