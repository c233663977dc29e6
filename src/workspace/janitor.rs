//! Makes sure that workspaces are removed, even if this process is killed.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};

use parking_lot::Mutex;

use crate::PerProcess;

/// Copes with a tree of any depth, and with folders that were made unreadable.
const REMOVE: &str = r#"chmod -R u+rwX -- "$1"; rm -rf -- "$1""#;

static ROOT: PerProcess<Mutex<Option<Root>>> = PerProcess::new(Mutex::default);

struct Root {
    path: PathBuf,
    /// A shell waits for the end of this pipe, which the OS closes however the process ends.
    _lifeline: Option<ChildStdin>,
}

/// A new folder that is removed when this process ends, if not before.
pub(crate) fn new_private_folder() -> io::Result<PathBuf> {
    Ok(tempfile::tempdir_in(process_folder()?)?.keep())
}

fn process_folder() -> io::Result<PathBuf> {
    let mut root = ROOT.get().lock();
    if let Some(root) = root.as_ref().filter(|root| root.path.is_dir()) {
        return Ok(root.path.clone());
    }
    let private = std::fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("pinfold-").permissions(private).tempdir()?;
    let path = folder.path().canonicalize()?;
    // In the background and in its own group, it is neither our child nor hit by our Ctrl-C.
    let watch = format!("exec 3<&0; (read _ <&3; {REMOVE}) &");
    let mut launcher = shell(&watch, &path).stdin(Stdio::piped()).process_group(0).spawn()?;
    let lifeline = launcher.stdin.take();
    launcher.wait()?;
    let _ = folder.keep();
    *root = Some(Root { path: path.clone(), _lifeline: lifeline });
    Ok(path)
}

/// Removes a tree that is too odd for the standard library, which recurses.
pub(super) fn remove_by_force(path: &Path) -> io::Result<()> {
    if shell(REMOVE, path).stdin(Stdio::null()).status()?.success() {
        Ok(())
    } else {
        Err(io::Error::other(format!("could not remove `{}`", path.display())))
    }
}

fn shell(script: &str, path: &Path) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "pinfold-janitor"]).arg(path);
    command.current_dir("/").stdout(Stdio::null()).stderr(Stdio::null());
    command
}
