//! Lists a tree of files that hostile code has made, and may be changing.

use std::io::{self, ErrorKind};

use super::folder::MAX_TREE_DEPTH;
use super::{FileInfo, FileKind, Workspace, naming};

const MAX_ENTRIES: usize = 1 << 18;

/// Each entry below the folder `top` with its path, a folder before what it holds. `descend` is
/// asked about each folder, and is given its path and its depth, which starts at 1. A folder that has
/// gone since, or cannot be read, counts as empty.
pub(crate) async fn walk(
    workspace: &dyn Workspace,
    top: &str,
    descend: impl Fn(&str, usize) -> bool,
) -> io::Result<Vec<(String, FileInfo)>> {
    let (mut found, mut folders) = (Vec::new(), vec![(top.to_owned(), 1)]);
    while let Some((folder, depth)) = folders.pop() {
        let refuse =
            |problem| Err(naming(&folder)(io::Error::new(ErrorKind::InvalidData, problem)));
        let mut entries = match workspace.entries(&folder).await {
            Err(error)
                if depth > 1
                    && matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) =>
            {
                continue;
            }
            entries => entries?,
        };
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        for info in entries {
            if found.len() == MAX_ENTRIES || depth > MAX_TREE_DEPTH {
                return refuse("there are too many files, or they are nested too deeply");
            } else if matches!(&*info.name, "" | "." | "..") || info.name.contains('/') {
                return refuse("the sandbox listed a name that no file can have");
            }
            let path = if folder.is_empty() {
                info.name.clone()
            } else {
                format!("{folder}/{}", info.name)
            };
            if info.kind == FileKind::Folder && descend(&path, depth) {
                folders.push((path.clone(), depth + 1));
            }
            found.push((path, info));
        }
    }
    Ok(found)
}
