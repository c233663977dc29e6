//! Copies a sandbox's files into a save, and out of one.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::{Sandbox, request};
use crate::saved::{SavedFile, SavedKind};
use crate::{FileInfo, FileKind, Result, SandboxError, Saved, Value, Workspace, config, workspace};

/// With whether it is the temporary one.
type Folder = (bool, Arc<dyn Workspace>);

const LISTABLE: u32 = 0o500;

impl Sandbox {
    fn folders(&mut self) -> Result<Vec<Folder>, SandboxError> {
        let temporary = self.executor()?.temp_folder().map(|folder| (true, folder));
        Ok([(false, self.workspace())].into_iter().chain(temporary).collect())
    }

    pub(super) async fn capture_files(&mut self, saved: &mut Saved) -> Result<()> {
        for (temporary, folder) in self.folders()? {
            self.capture_folder(saved, temporary, &*folder).await?;
        }
        Ok(())
    }

    async fn capture_folder(
        &mut self,
        saved: &mut Saved,
        temporary: bool,
        folder: &dyn Workspace,
    ) -> Result<()> {
        // A mount can show up inside the folder, and is not the sandbox's to give away.
        let root = Path::new(if temporary { "/tmp" } else { "/workspace" });
        let targets = self.config.mounts.iter().filter_map(|mount| mount.resolve().ok());
        let mounted: Vec<PathBuf> =
            targets.map(|(_, target)| Path::new("/workspace").join(target)).collect();
        let is_own = |path: &str| !mounted.contains(&root.join(path));

        let mut skip = |path: &str, reason: String| {
            saved.manifest.skipped.insert(root.join(path).display().to_string(), reason)
        };
        let entries = match workspace::walk(folder, "", |path, _| is_own(path)).await {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                skip("", error.to_string());
                Vec::new()
            }
            entries => entries?,
        };
        let mut room = config::bytes(self.config.workspace_mb);
        for (path, info) in entries.into_iter().filter(|(path, _)| is_own(path)) {
            let (kind, content) = match read_entry(folder, &path, &info, room).await {
                Ok(entry) => entry,
                // A thread or a process of the code's has deleted it since.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) => {
                    skip(&path, why_unsaveable(error)?.into());
                    continue;
                }
            };
            room -= content.len();
            let modified = info.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let (mode, modified) = (info.mode, modified.as_secs_f64());
            saved.manifest.files.push(SavedFile { temporary, path, kind, mode, modified });
            saved.contents.push(content.into());
        }
        Ok(())
    }

    pub(super) async fn restore_files(&mut self, saved: &Saved) -> Result<()> {
        let (folders, mut finishes) = (self.folders()?, Vec::new());
        for (file, content) in saved.manifest.files.iter().zip(&saved.contents) {
            let folder = folders.iter().find(|(temporary, _)| *temporary == file.temporary);
            let (_, folder) = folder.ok_or_else(|| {
                SandboxError::Unloadable(
                    "it has temporary files, and this backend takes none".into(),
                )
            })?;
            let mut target = None;
            match &file.kind {
                SavedKind::File { .. } => folder.write_file(&file.path, content).await?,
                SavedKind::Folder => folder.make_folder(&file.path).await?,
                SavedKind::Link { target: to } => target = Some(to),
            }
            let SavedFile { temporary, ref path, mode, modified, .. } = *file;
            let mode = mode & 0o777;
            finishes.push(Value::Tuple(vec![
                temporary.into(),
                path.into(),
                target.into(),
                mode.into(),
                modified.into(),
            ]));
        }
        if !finishes.is_empty() {
            // What is in a folder goes first, since a change to it sets the folder's time.
            finishes.reverse();
            self.call(request("finish_files", [finishes.into()])).await?;
        }
        Ok(())
    }
}

async fn read_entry(
    folder: &dyn Workspace,
    path: &str,
    info: &FileInfo,
    room: usize,
) -> io::Result<(SavedKind, Vec<u8>)> {
    match &info.kind {
        _ if path.contains(char::REPLACEMENT_CHARACTER) => Err(ErrorKind::InvalidInput.into()),
        FileKind::Folder if info.mode & LISTABLE != LISTABLE => {
            Err(ErrorKind::PermissionDenied.into())
        }
        FileKind::Folder => Ok((SavedKind::Folder, Vec::new())),
        FileKind::Link(target) => Ok((SavedKind::Link { target: target.clone() }, Vec::new())),
        FileKind::File => match folder.read_file(path).await? {
            content if content.len() > room => Err(ErrorKind::FileTooLarge.into()),
            content => Ok((SavedKind::File { size: content.len() }, content)),
        },
        FileKind::Other => Err(ErrorKind::InvalidInput.into()),
    }
}

/// Fails if it is not the file that is at fault.
fn why_unsaveable(error: io::Error) -> io::Result<&'static str> {
    match error.kind() {
        ErrorKind::FileTooLarge => Ok("with it, the files are larger than `workspace_mb`"),
        ErrorKind::PermissionDenied => Ok("its permissions do not let it be read"),
        ErrorKind::InvalidInput | ErrorKind::IsADirectory => {
            Ok("it is not a regular file with a name in UTF-8")
        }
        _ => Err(error),
    }
}
