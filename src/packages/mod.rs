//! Installs wheels on the host, into folders that a backend shows to its kernel.
//!
//! Nothing is ever built and no package is imported here, so a package's code runs only in a
//! sandbox.

mod requirement;
mod uv;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::requirement::Requirement;
pub use self::requirement::well_known_distribution;
use self::uv::Uv;
use crate::setup::{self, cache, progress, python};
use crate::{PerProcess, SandboxError};

/// Files in a cache entry: the packages, all that is pinned so far, and why Wasm cannot have them.
const SITE: &str = "site";
const PINS: &str = "pins.txt";
const NATIVE: &str = "native.txt";

/// Checking an entry means looking at each of its files, so a process does it once.
static CHECKED: PerProcess<Mutex<HashMap<Request, Arc<PackageSet>>>> =
    PerProcess::new(Mutex::default);

/// The interpreter that packages are installed for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PackageTarget {
    /// The Wasm guest, which takes pure-Python wheels only.
    Wasm,
    /// An interpreter on this machine.
    Native {
        /// Its program.
        executable: PathBuf,
        /// Its `sys.version`. Packages are installed again when it changes.
        version: String,
    },
    /// An interpreter somewhere else, such as in a container.
    Foreign {
        /// Its version, such as `3.13`.
        version: String,
        /// Its platform as uv names it, such as `x86_64-manylinux_2_36`.
        platform: String,
    },
}

/// Prints the version of Python and the platform of its wheels, as uv names them.
pub(crate) const PROBE: &str = "import platform, sys
assert sys.version_info >= (3, 11), 'Python 3.11 or newer is needed'
libc, version = platform.libc_ver()
minor = max(m for m in (17, 28, 31, 34, 36) if m <= int(version.split('.')[1])) if libc == 'glibc' else 0
print('%d.%d' % sys.version_info[:2], platform.machine() + (f'-manylinux_2_{minor}' if minor else '-unknown-linux-musl'))";

impl PackageTarget {
    /// The interpreter on which [`PROBE`] printed this line.
    pub(crate) fn probed(line: &str) -> Option<Self> {
        let is_word =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let (version, platform) = line.split_once(' ').filter(|(version, platform)| {
            version.starts_with("3.")
                && is_word(version)
                && is_word(platform)
                && !platform.starts_with('-')
        })?;
        Some(Self::Foreign { version: version.into(), platform: platform.into() })
    }
}

/// Packages that have been installed together.
#[derive(Debug)]
pub(crate) struct PackageSet {
    pub(crate) folder: PathBuf,
    /// The names that were asked for, without what they depend on.
    pub(crate) requested: Vec<String>,
    /// `name==version` for these and for the sets before them.
    pub(crate) pins: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Request {
    target: PackageTarget,
    requirements: BTreeSet<Requirement>,
    earlier_pins: BTreeSet<String>,
    index: Vec<Option<std::ffi::OsString>>,
}

/// Installs what the requirements add to `earlier`, whose versions stay as they are: its modules
/// may be imported already. `None` if there are no requirements.
pub(crate) async fn install(
    target: PackageTarget,
    requirements: &[String],
    earlier: Option<&PackageSet>,
) -> Result<Option<Arc<PackageSet>>, SandboxError> {
    if requirements.is_empty() {
        return Ok(None);
    }
    let request = Request {
        target,
        requirements: requirements
            .iter()
            .map(|text| Requirement::parse(text))
            .collect::<Result<_, _>>()?,
        earlier_pins: earlier.map(|set| set.pins.clone()).unwrap_or_default(),
        index: uv::index_variables(),
    };
    if let Some(set) = CHECKED.get().lock().get(&request).filter(|set| set.folder.is_dir()) {
        return Ok(Some(Arc::clone(set)));
    }
    setup::blocking(move || {
        let set = Arc::new(request.load()?);
        CHECKED.get().lock().insert(request, Arc::clone(&set));
        Ok(Some(set))
    })
    .await
}

impl Request {
    fn load(&self) -> Result<PackageSet, SandboxError> {
        let entry = cache::Entry::new("packages", self)?.ensure(|folder| self.build(folder))?;
        if let Ok(package) = std::fs::read_to_string(entry.path().join(NATIVE)) {
            let problem =
                format!("`{package}` has native code, and the wasm backend runs pure Python only");
            return Err(SandboxError::unavailable(problem, "use the local or docker backend"));
        }
        Ok(PackageSet {
            folder: entry.path().join(SITE),
            requested: self.requirements.iter().map(|each| each.name.clone()).collect(),
            pins: fs_err::read_to_string(entry.path().join(PINS))?
                .lines()
                .map(String::from)
                .collect(),
        })
    }

    fn build(&self, folder: &Path) -> Result<(), SandboxError> {
        let python = match &self.target {
            PackageTarget::Wasm | PackageTarget::Foreign { .. } => python::find(&[])?,
            PackageTarget::Native { executable, .. } => executable.clone(),
        };
        let standard = standard_modules(&python)?;
        let wanted = self
            .requirements
            .iter()
            .filter(|each| !standard.contains(each.name.split('.').next().unwrap_or_default()));
        let wanted: Vec<_> = wanted.map(ToString::to_string).collect();
        fs_err::create_dir(folder.join(SITE))?;
        write_lines(&folder.join(PINS), &self.earlier_pins)?;
        if wanted.is_empty() {
            return Ok(());
        }

        let uv = Uv::new()?;
        let command = |action| {
            let mut command = uv.pip(action, folder);
            command.arg("--python").arg(&python);
            match &self.target {
                PackageTarget::Wasm => command.args(["--python-version", "3.14"]),
                PackageTarget::Foreign { version, platform } => {
                    command.args(["--python-version", version, "--python-platform", platform])
                }
                PackageTarget::Native { .. } => &mut command,
            };
            command
        };
        let task = format!("install {}", wanted.join(", "));
        progress(format_args!("resolving {}", wanted.join(", ")));
        write_lines(&folder.join("wanted.txt"), &wanted)?;
        let resolved = uv::run(
            command("compile").args([
                "wanted.txt",
                "--constraint",
                PINS,
                "--no-header",
                "--no-annotate",
            ]),
            &task,
        )?;
        let pins: BTreeSet<_> = String::from_utf8_lossy(&resolved)
            .lines()
            .filter(|line| line.contains("=="))
            .map(String::from)
            .collect();
        let added: Vec<_> = pins.difference(&self.earlier_pins).map(String::as_str).collect();
        write_lines(&folder.join(PINS), pins.union(&self.earlier_pins))?;
        if added.is_empty() {
            return Ok(());
        }

        progress(format_args!("installing {:.300}", added.join(", ")));
        write_lines(&folder.join("added.txt"), &added)?;
        let mut install = command("install");
        install.args([
            "--no-deps",
            "--link-mode",
            "copy",
            "--target",
            SITE,
            "--requirement",
            "added.txt",
        ]);
        match self.target {
            PackageTarget::Native { .. } => {
                uv::run(install.arg("--compile-bytecode"), &task).map(drop)
            }
            PackageTarget::Foreign { .. } => uv::run(&mut install, &task).map(drop),
            PackageTarget::Wasm => install_pure(install, folder, &task),
        }
    }
}

/// Versions were chosen for this machine, so that none is held back to an old one with no C in it.
/// Installing those for a platform that has no wheels of its own gets their pure ones, or fails.
fn install_pure(mut install: Command, folder: &Path, task: &str) -> Result<(), SandboxError> {
    let native = match uv::run(install.args(["--python-platform", "wasm32-pyodide2024"]), task) {
        Ok(_) => native_wheel(&folder.join(SITE))?,
        Err(error) if error.to_string().contains("No solution found") => {
            let reason = error.to_string();
            Some(
                reason
                    .split([' ', '\n'])
                    .find(|word| word.contains("=="))
                    .unwrap_or("a package")
                    .into(),
            )
        }
        Err(error) => return Err(error),
    };
    match native {
        // A verdict is cached too, so that `auto` reaches the next backend at once from now on.
        Some(package) => Ok(fs_err::write(folder.join(NATIVE), package)?),
        None => crate::backend::compile_for_wasm(&folder.join(SITE)),
    }
}

/// A wheel that was made for Pyodide, whose native code the guest cannot load either.
fn native_wheel(site: &Path) -> std::io::Result<Option<String>> {
    for entry in fs_err::read_dir(site)? {
        let path = entry?.path();
        let tags = std::fs::read_to_string(path.join("WHEEL")).unwrap_or_default();
        if tags.lines().any(|line| line.starts_with("Tag:") && !line.trim_end().ends_with("-any")) {
            return Ok(path.file_stem().map(|name| name.display().to_string()));
        }
    }
    Ok(None)
}

fn standard_modules(python: &Path) -> Result<BTreeSet<String>, SandboxError> {
    let mut command = Command::new(python);
    command.args(["-I", "-S", "-c", "import sys; print(*sys.stdlib_module_names)"]);
    let names = setup::run(&mut command, "run Python", "run `pinfold doctor`")?;
    Ok(String::from_utf8_lossy(&names).split_whitespace().map(String::from).collect())
}

fn write_lines(
    path: &Path,
    lines: impl IntoIterator<Item = impl AsRef<str>>,
) -> std::io::Result<()> {
    fs_err::write(
        path,
        lines.into_iter().map(|line| line.as_ref().to_owned() + "\n").collect::<String>(),
    )
}
