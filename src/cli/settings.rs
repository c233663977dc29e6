//! The flags that set a sandbox up.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value as Json;

use crate::{Config, SandboxError};

#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Sandbox")]
pub(super) struct Settings {
    /// A TOML file of settings [env: PINFOLD_CONFIG]
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    config: Option<PathBuf>,
    /// Where the code runs: auto, wasm, local, docker, e2b or sandboxd [default: auto]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Seconds that a step may run; `inf` for no limit [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<f64>,
    /// Seconds that a step may take, tools included [default: 900]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    wall_timeout: Option<f64>,
    /// Memory for the code [default: 1024]
    #[arg(long, value_name = "MIB")]
    memory_mb: Option<u32>,
    /// Size of the workspace [default: 1024]
    #[arg(long, value_name = "MIB")]
    workspace_mb: Option<u32>,
    /// Characters kept of the output in `--json`, and of an error [default: 50000]
    #[arg(long, value_name = "COUNT")]
    max_log_chars: Option<usize>,
    /// Size of a step's value, above which it is only described [default: 16]
    #[arg(long, value_name = "MIB")]
    max_output_mb: Option<u32>,
    /// Size of a step's source [default: 1]
    #[arg(long, value_name = "MIB")]
    max_source_mb: Option<u32>,
    /// Size of a final answer [default: 256]
    #[arg(long, value_name = "MIB")]
    max_value_mb: Option<u32>,
    /// Allow only these imports, besides a base set
    #[arg(long, value_name = "MODULES", value_delimiter = ',')]
    authorized_imports: Option<Vec<String>>,
    /// Install a package, given as a requirement or an import name
    #[arg(long = "package", value_name = "REQUIREMENT")]
    packages: Option<Vec<String>>,
    /// Show a host folder to the code, read-only unless it ends in `:rw`
    #[arg(long = "mount", value_name = "SOURCE[:TARGET][:rw]")]
    mounts: Option<Vec<String>>,
    /// Set an environment variable for the code
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    #[serde(skip)]
    env: Vec<(String, String)>,
    /// Let the code use the network
    #[arg(long)]
    network: bool,
    /// Let the code start processes
    #[arg(long)]
    allow_subprocess: bool,
    /// Let the local backend run where the OS cannot confine it, with all your rights
    #[arg(long)]
    allow_unconfined: bool,
    /// The local backend's interpreter, or a virtual environment
    #[arg(long, value_name = "PATH")]
    #[serde(skip)]
    local_python: Option<PathBuf>,
    /// The image that the docker backend builds on [default: python:3.13-slim]
    #[arg(long, value_name = "IMAGE")]
    #[serde(skip)]
    docker_base_image: Option<String>,
}

impl Settings {
    pub(super) fn load(&self) -> Result<Config, SandboxError> {
        let Ok(Json::Object(mut given)) = serde_json::to_value(self) else {
            unreachable!("a struct is an object")
        };
        given.retain(|_, value| !matches!(value, Json::Null | Json::Bool(false)));
        let mut config = Config::load(self.config.as_deref(), given)?;
        config.env.extend(self.env.iter().cloned());
        config.local.python = self.local_python.clone().or(config.local.python);
        config.docker.base_image =
            self.docker_base_image.clone().unwrap_or(config.docker.base_image);
        Ok(config)
    }
}

/// Finite, since JSON has no infinity.
fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| !seconds.is_nan());
    seconds
        .map(|seconds| seconds.clamp(f64::MIN, f64::MAX))
        .ok_or_else(|| "expected a number".into())
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE")
}
