//! A sandbox's settings. Rust, Python, TOML, `PINFOLD_*` variables and flags share these names.

mod mount;
mod remote;
mod rule;
pub(crate) mod sources;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::mount::Mount;
pub use self::remote::{ApiKey, E2bConfig, SandboxdConfig};
pub use self::rule::{Pattern, Rule, Severity};
pub use self::sources::Overrides;
use crate::SandboxError;

/// Stands for "no limit" without overflowing an `Instant`.
const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

/// A sandbox's settings. The defaults are safe: no network, no host files, and every limit on.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "each is a permission of its own")]
pub struct Config {
    /// Where the code runs.
    pub backend: Backend,
    /// Seconds that a step may run, not counting its tools. `None` is no limit.
    pub timeout: Option<f64>,
    /// Seconds that a step may take, tools included. `None` is no limit.
    pub wall_timeout: Option<f64>,
    /// Tool calls in one step.
    pub max_tool_calls: usize,
    /// Memory for the user's code, in MiB.
    pub memory_mb: u32,
    /// Characters kept of a step's stdout, of its stderr and of its error's text.
    pub max_log_chars: usize,
    /// Size of a step's non-final output, in MiB. A larger one comes back as `Opaque`.
    pub max_output_mb: u32,
    /// Size of one step's source, in MiB.
    pub max_source_mb: u32,
    /// Size of one value that crosses the boundary, in MiB.
    pub max_value_mb: u32,
    /// Size of the workspace, in MiB.
    pub workspace_mb: u32,
    /// If set, code may import only these and smolagents' base modules.
    pub authorized_imports: Option<Vec<String>>,
    /// Whose rules give a step's value and its predefined names.
    pub dialect: Dialect,
    /// Packages to install, as requirements (`pandas>=2`) or import names (`PIL`).
    pub packages: Vec<String>,
    /// Host folders that the code can see.
    pub mounts: Vec<Mount>,
    /// The code's environment variables. None of the host's are passed on.
    pub env: BTreeMap<String, String>,
    /// Whether the code may use the network.
    pub network: bool,
    /// Whether the code may start processes.
    pub allow_subprocess: bool,
    /// Whether objects that are not data may leave the sandbox as pickles. The Python package
    /// then loads them, which lets the sandbox run any code on the host.
    pub allow_pickle: bool,
    /// Whether the local backend may run where the OS cannot confine it, with all your rights.
    pub allow_unconfined: bool,
    /// The local backend's own settings.
    pub local: LocalConfig,
    /// The Docker backend's own settings.
    pub docker: DockerConfig,
    /// The E2B backend's own settings.
    pub e2b: E2bConfig,
    /// The sandboxd backend's own settings.
    pub sandboxd: SandboxdConfig,
    /// Rules that each tool call must keep.
    pub rules: Vec<Rule>,
    /// Memory for the history of steps, in MiB. Beyond it, the oldest are dropped.
    pub history_mb: u32,
    /// How many spare sandboxes with these same settings to keep started.
    pub warm: usize,
}

/// The Docker backend's own settings.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DockerConfig {
    /// The image to build on. It needs Python 3.11 or newer as `python3`.
    pub base_image: String,
    /// A Dockerfile that builds the base image instead. It has no context to `COPY` from.
    pub dockerfile: Option<PathBuf>,
    /// An image that this version of Pinfold has built, or one made from it. Nothing is built.
    pub image: Option<String>,
    /// How many CPUs' worth of time the container gets.
    pub cpus: f64,
    /// How many processes and threads it may have. About 40 are the backend's own.
    pub pids: u32,
    /// The OCI runtime, such as gVisor's `runsc`.
    pub runtime: Option<String>,
}

impl Default for DockerConfig {
    fn default() -> Self {
        Self {
            base_image: "python:3.13-slim".into(),
            dockerfile: None,
            image: None,
            cpus: 2.0,
            pids: 512,
            runtime: None,
        }
    }
}

/// The local backend's own settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LocalConfig {
    /// The interpreter, or the folder of a virtual environment.
    pub python: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            timeout: Some(30.0),
            wall_timeout: Some(900.0),
            max_tool_calls: 10_000,
            memory_mb: 1024,
            max_log_chars: 50_000,
            max_output_mb: 16,
            max_source_mb: 1,
            max_value_mb: 256,
            workspace_mb: 1024,
            authorized_imports: None,
            dialect: Dialect::Python,
            packages: Vec::new(),
            mounts: Vec::new(),
            env: BTreeMap::new(),
            network: false,
            allow_subprocess: false,
            allow_pickle: false,
            allow_unconfined: false,
            local: LocalConfig::default(),
            docker: DockerConfig::default(),
            e2b: E2bConfig::default(),
            sandboxd: SandboxdConfig::default(),
            rules: Vec::new(),
            history_mb: 16,
            warm: 0,
        }
    }
}

/// Where code runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// The first backend that starts and meets the whole config.
    Auto,
    /// CPython compiled to WebAssembly, in this process.
    Wasm,
    /// The machine's own CPython, in a child process that the OS confines.
    Local,
    /// A container that runs the Jupyter Kernel Gateway.
    Docker,
    /// A sandbox in E2B's cloud, or on a server with its API.
    E2b,
    /// A sandbox that a `sandboxd` daemon hosts.
    Sandboxd,
}

impl Backend {
    /// The one whose executor has this name.
    pub(crate) fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Whose rules give a step's value and its predefined names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dialect {
    /// A step's value is its trailing expression.
    Python,
    /// A trailing assignment, `if`, `for`, `def` or `class` has a value too, and `sqrt`, `log`
    /// and twelve more functions of `math` need no import.
    Smolagents,
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), SandboxError> {
        let invalid = |problem| Err(SandboxError::Config(problem));
        for (key, seconds) in [("timeout", self.timeout), ("wall_timeout", self.wall_timeout)] {
            if let Some(seconds) = seconds.filter(|seconds| seconds.is_nan() || *seconds <= 0.0) {
                return invalid(format!("`{key}` must be more than 0 seconds, not {seconds}"));
            }
        }
        for (key, size) in [
            ("memory_mb", self.memory_mb),
            ("max_source_mb", self.max_source_mb),
            ("max_value_mb", self.max_value_mb),
            ("docker.pids", self.docker.pids),
        ] {
            if size == 0 {
                return invalid(format!("`{key}` must be at least 1"));
            }
        }
        if !(0.01..=1024.0).contains(&self.docker.cpus) {
            return invalid("`docker.cpus` must be from 0.01 to 1024".into());
        }
        check_env(&self.env)?;
        self.rules.iter().try_for_each(Rule::validate)
    }

    /// `max_value_mb` in bytes.
    pub fn value_limit(&self) -> usize {
        bytes(self.max_value_mb)
    }
}

pub(crate) fn check_env<'a>(
    env: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<(), SandboxError> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    match env.into_iter().find(is_bad) {
        Some((name, _)) => {
            Err(SandboxError::Config(format!("`env` cannot hold the variable {name:?}")))
        }
        None => Ok(()),
    }
}

pub(crate) fn bytes(mebibytes: u32) -> usize {
    (mebibytes as usize).saturating_mul(1 << 20)
}

pub(crate) fn duration(seconds: Option<f64>) -> Duration {
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .map_or(CENTURY, |limit| limit.min(CENTURY))
}
