//! The machine's own Python, which fetches and runs the pinned tools.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::{cache, progress, run};
use crate::SandboxError;

const CANDIDATES: &[&str] =
    &["python3", "python3.14", "python3.13", "python3.12", "python3.11", "python"];
const ADVICE: &str = "install Python 3.11 or newer with pip, or set PINFOLD_PYTHON to one";

static EMBEDDING: OnceLock<PathBuf> = OnceLock::new();

/// Names the interpreter that this process runs in, to be tried before those on `PATH`.
pub fn prefer_python(executable: PathBuf) {
    EMBEDDING.get_or_init(|| executable);
}

/// The first Python 3.11+ that has all of `modules`: `PINFOLD_PYTHON` alone, if that is set.
pub(crate) fn find(modules: &[&str]) -> Result<PathBuf, SandboxError> {
    const CHECK: &str = "import importlib.util as u, sys
assert sys.version_info >= (3, 11) and all(map(u.find_spec, sys.argv[1:]))
sys.stdout.write(sys.executable)";
    let named = std::env::var_os("PINFOLD_PYTHON").filter(|path| !path.is_empty());
    let candidates: Vec<PathBuf> = match &named {
        Some(path) => vec![path.into()],
        None => EMBEDDING
            .get()
            .cloned()
            .or_else(beside_this_program)
            .into_iter()
            .chain(CANDIDATES.iter().map(Into::into))
            .collect(),
    };
    let found = candidates.iter().find_map(|python| {
        let executable =
            run(Command::new(python).args(["-P", "-c", CHECK]).args(modules), "", "").ok()?;
        String::from_utf8(executable).ok()
    });
    found.map(PathBuf::from).ok_or_else(|| {
        let place = named.map_or("on PATH".into(), |path| format!("at `{}`", path.display()));
        SandboxError::unavailable(format!("no suitable Python was found {place}"), ADVICE)
    })
}

/// Installed from a wheel, the command is in a virtual environment that may not be on `PATH`.
fn beside_this_program() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("python3"))
}

/// Installs hash-pinned wheels into a folder of the cache, through the user's own pip settings.
pub(crate) fn pinned_tools(name: &str, requirements: &str) -> Result<cache::Entry, SandboxError> {
    cache::Entry::new(name, &requirements)?.ensure(|folder: &Path| {
        let python = find(&["pip"])?;
        progress(format_args!("fetching {name}"));
        let list = folder.join("requirements.txt");
        fs_err::write(&list, requirements)?;
        let mut pip = Command::new(python);
        pip.args(["-P", "-m", "pip", "install", "--quiet", "--require-hashes", "--no-deps"]);
        pip.args(["--only-binary", ":all:", "--no-compile", "--no-user", "--target"]).arg(folder);
        pip.arg("--requirement").arg(list).env("PIP_REQUIRE_VIRTUALENV", "0");
        let advice = "check that pip can reach your package index";
        run(&mut pip, &format!("fetch {name}"), advice).map(drop)
    })
}
