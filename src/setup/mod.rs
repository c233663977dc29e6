//! Fetches and builds what backends need, once, into the user's cache folder.

#[cfg(any(feature = "docker", feature = "remote"))]
pub(crate) mod archive;
pub(crate) mod cache;
pub(crate) mod python;
pub(crate) mod sources;

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::SandboxError;

/// Tells the user about a one-off wait.
pub(crate) fn progress(message: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "pinfold: {message}").ok();
}

/// Runs a helper program and returns its stdout. A failure quotes the end of its stderr.
pub(crate) fn run(
    command: &mut Command,
    task: &str,
    advice: &str,
) -> Result<Vec<u8>, SandboxError> {
    const QUOTED_LINES: usize = 15;
    let failed =
        |cause: &str| SandboxError::unavailable(format!("could not {task}: {cause}"), advice);
    let output =
        command.stdin(Stdio::null()).output().map_err(|error| failed(&error.to_string()))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = stderr.trim().lines().collect();
    let quoted = lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n");
    Err(failed(&if quoted.is_empty() { output.status.to_string() } else { quoted }))
}

/// Writes a file that only its owner can read. Any file there is replaced whole or not at all.
pub(crate) fn write_privately(path: &Path, pieces: &[impl AsRef<[u8]>]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = fs_err::File::open(path.parent().unwrap_or(&path))?;
    let mut file = io::BufWriter::new(tempfile::NamedTempFile::new_in(folder.path())?);
    pieces.iter().try_for_each(|piece| file.write_all(piece.as_ref()))?;
    let (file, temporary) = file.into_inner()?.into_parts();
    file.sync_all()?;
    fs_err::rename(&temporary, &path)?;
    temporary.keep().ok();
    folder.sync_all()
}

/// Runs one-off work, such as a download or a build, off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, SandboxError> + Send + 'static,
) -> Result<T, SandboxError> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
