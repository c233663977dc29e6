//! The CPython that the local backend runs, and the files that it consists of.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use crate::setup::{self, python};
use crate::{PackageTarget, PerProcess, SandboxError};

/// Only `lib` of each prefix: a virtual environment can be a project's own folder.
const PROBE: &str = "import ctypes, json, os, site, sys
assert sys.version_info >= (3, 11), 'it is older than 3.11'
parts = 'lib', 'lib64', 'pyvenv.cfg', 'share/zoneinfo', 'ssl/cacert.pem', 'ssl/cert.pem'
files = [os.path.join(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in parts]
print(json.dumps({'executable': sys.executable, 'version': sys.version, 'files': files + site.getsitepackages()}))";

type Found = HashMap<Option<PathBuf>, Arc<Interpreter>>;
static FOUND: PerProcess<Mutex<Found>> = PerProcess::new(Mutex::default);

#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Interpreter {
    pub(super) executable: PathBuf,
    version: String,
    /// Its standard library and its packages. Some of these paths may not exist.
    pub(super) files: Vec<PathBuf>,
}

impl Interpreter {
    /// `configured` is a program, or the folder of a virtual environment.
    pub(super) async fn find(configured: Option<PathBuf>) -> Result<Arc<Self>, SandboxError> {
        if let Some(found) = FOUND.get().lock().get(&configured) {
            return Ok(Arc::clone(found));
        }
        setup::blocking(move || {
            let program = match &configured {
                Some(folder) if folder.is_dir() => folder.join("bin/python"),
                Some(program) => program.clone(),
                None => python::find(&[])?,
            };
            let (task, advice) = (
                format!("use `{}`", program.display()),
                "set `local.python` to CPython 3.11 or newer",
            );
            let facts = setup::run(
                Command::new(&program).args(["-I", "-c", PROBE]).env_clear().envs(path()),
                &task,
                advice,
            )?;
            let last_line =
                facts.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
            let found: Arc<Self> = serde_json::from_slice::<Self>(last_line)
                .map_err(|error| {
                    SandboxError::unavailable(format!("could not {task}: {error}"), advice)
                })?
                .into();
            FOUND.get().lock().insert(configured, Arc::clone(&found));
            Ok(found)
        })
        .await
    }

    pub(super) fn package_target(&self) -> PackageTarget {
        PackageTarget::Native { executable: self.executable.clone(), version: self.version.clone() }
    }
}

/// Enough for a version manager's shim to find its interpreter.
fn path() -> impl Iterator<Item = (std::ffi::OsString, std::ffi::OsString)> {
    std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME")
}
