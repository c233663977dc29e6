//! The backends whose sandboxes are made through E2B's API: E2B itself, and `sandboxd`.

mod api;
mod e2b;
mod files;
pub(crate) mod http;
mod lease;
pub(crate) mod link;
mod sandboxd;
mod socket;

use std::io;
use std::path::PathBuf;

pub(crate) use self::api::Api;
pub(super) use self::e2b::E2bExecutor;
pub(super) use self::sandboxd::SandboxdExecutor;
use crate::{Config, SandboxError};

const INTERPRETER_PORT: u16 = 49999;
/// In the [`daemon_folder`].
pub(crate) const KEY_FILE: &str = "sandboxd.key";

/// Where a daemon keeps its generated key, and by default its paused sandboxes.
pub(crate) fn daemon_folder() -> io::Result<PathBuf> {
    let named = std::env::var_os("PINFOLD_DATA_DIR").filter(|path| !path.is_empty());
    let folder = named.map(PathBuf::from).or_else(|| Some(dirs::data_local_dir()?.join("pinfold")));
    folder.ok_or_else(|| io::Error::other("there is no home folder; set PINFOLD_DATA_DIR"))
}

/// Random bytes in hex, which is safe in any name and any URL.
pub(crate) fn random_hex(digits: usize) -> String {
    let mut bytes = vec![0; digits.div_ceil(2)];
    getrandom::fill(&mut bytes).expect("the OS should have random numbers");
    format!("{:.digits$}", hex::encode(bytes))
}

fn refuse_mounts(config: &Config) -> Result<(), SandboxError> {
    if config.mounts.is_empty() {
        return Ok(());
    }
    let problem = format!("the {} backend cannot mount this machine's folders", config.backend);
    Err(SandboxError::unavailable(problem, "send the files with `write_file`"))
}
