//! Runs uv, with the user's index settings and with building turned off.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::SandboxError;
use crate::setup::{self, python};

const ADVICE: &str = "check the names and versions, and that your package index can be reached";

/// uv reads its own settings but not pip's. Each of pip's keys, with uv's variables for the same.
const PIP_SETTINGS: &[(&str, &[&str])] = &[
    ("index-url", &["UV_DEFAULT_INDEX", "UV_INDEX_URL"]),
    ("extra-index-url", &["UV_INDEX", "UV_EXTRA_INDEX_URL"]),
    ("find-links", &["UV_FIND_LINKS"]),
    ("trusted-host", &["UV_INSECURE_HOST"]),
    ("cert", &["SSL_CERT_FILE"]),
    ("proxy", &["HTTPS_PROXY"]),
];

/// The variables that choose an index, for the cache's keys.
pub(super) fn index_variables() -> Vec<Option<std::ffi::OsString>> {
    let pip = [
        "PIP_INDEX_URL",
        "PIP_EXTRA_INDEX_URL",
        "PIP_FIND_LINKS",
        "PIP_CONFIG_FILE",
        "UV_CONFIG_FILE",
    ];
    let uv = PIP_SETTINGS[..3].iter().flat_map(|(_, variables)| *variables);
    pip.iter().chain(uv).map(std::env::var_os).collect()
}

pub(super) struct Uv {
    program: PathBuf,
    variables: Vec<(&'static str, String)>,
    no_index: bool,
}

impl Uv {
    pub(super) fn new() -> Result<Self, SandboxError> {
        let tools = python::pinned_tools("uv", include_str!("uv-requirements.txt"))?;
        let mut pip = Command::new(python::find(&["pip"]).unwrap_or_default());
        // Without pip there are no settings of pip's to follow.
        let listing =
            setup::run(pip.args(["-P", "-m", "pip", "config", "list"]), "", "").unwrap_or_default();
        let listing = String::from_utf8_lossy(&listing);

        let unset = |names: &[&str]| names.iter().all(|name| std::env::var_os(name).is_none());
        let variables =
            PIP_SETTINGS.iter().filter(|(_, names)| unset(names)).filter_map(|&(key, names)| {
                let values = pip_setting(&listing, key)?.replace("\\n", " ");
                let values = values.split_whitespace();
                let value = match key {
                    // pip skips a folder that does not exist, where uv would fail.
                    "find-links" => values.filter_map(link).collect::<Vec<_>>().join(","),
                    _ => values.collect::<Vec<_>>().join(" "),
                };
                (!value.is_empty()).then_some((names[0], value))
            });
        Ok(Self {
            program: tools.path().join("bin/uv"),
            variables: variables.collect(),
            no_index: pip_setting(&listing, "no-index")
                .is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase())),
        })
    }

    /// `uv pip <action>`, in a folder of the cache, where no project's settings apply.
    pub(super) fn pip(&self, action: &str, folder: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.args([
            "pip",
            action,
            "--quiet",
            "--color",
            "never",
            "--only-binary",
            ":all:",
            "--no-python-downloads",
        ]);
        command
            .args(self.no_index.then_some("--no-index"))
            .envs(self.variables.iter().cloned())
            .current_dir(folder);
        command
    }
}

pub(super) fn run(command: &mut Command, task: &str) -> Result<Vec<u8>, SandboxError> {
    setup::run(command, task, ADVICE)
}

/// The value that pip would use, from the lines of `pip config list`.
fn pip_setting<'a>(listing: &'a str, key: &str) -> Option<&'a str> {
    [":env:", "install", "global"].iter().find_map(|section| {
        let prefix = format!("{section}.{key}=");
        listing.lines().find_map(|line| Some(line.strip_prefix(&prefix)?.trim_matches(['\'', '"'])))
    })
}

fn link(place: &str) -> Option<String> {
    if place.contains("://") {
        Some(place.into())
    } else {
        Path::new(place).canonicalize().ok()?.to_str().map(String::from)
    }
}
