//! What the daemon knows about a sandbox, besides its state. It is a part of the stored format.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::error::{ApiError, Reply};
use crate::{Config, Unsaveable};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a choice of its own")]
pub(super) struct Record {
    pub(super) id: String,
    pub(super) tenant: String,
    pub(super) template: String,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) asked: Narrowing,
    pub(super) memory_mb: u32,
    pub(super) disk_mb: u32,
    pub(super) network: bool,
    pub(super) started_at: DateTime<Utc>,
    pub(super) end_at: DateTime<Utc>,
    pub(super) pause_on_timeout: bool,
    pub(super) resume_on_use: bool,
    /// Whether its client paused it. One that was saved in a drain still counts as running.
    pub(super) paused: bool,
    /// Whether a pause, a fork or a snapshot may leave out what cannot be saved.
    pub(super) skip_unsaveable: bool,
    /// Its kernels, the default one first. Only set in the store.
    pub(super) contexts: Vec<ContextRecord>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ContextRecord {
    pub(super) id: String,
    pub(super) cwd: String,
    pub(super) restarts: u64,
    /// The length of its save, among those that make up the sandbox's state.
    pub(super) size: usize,
}

/// What a client has asked for. It can only take away from the template.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Narrowing {
    pub(super) memory_mb: Option<u32>,
    pub(super) workspace_mb: Option<u32>,
    pub(super) network: Option<bool>,
    pub(super) allow_subprocess: Option<bool>,
}

impl Narrowing {
    /// Refuses a size that the template does not have.
    pub(super) fn check(self, template: &Config) -> Reply<()> {
        let sizes = [
            ("memory_mb", self.memory_mb, template.memory_mb),
            ("workspace_mb", self.workspace_mb, template.workspace_mb),
        ];
        match sizes.into_iter().find(|(_, asked, most)| asked.is_some_and(|asked| asked > *most)) {
            Some((setting, _, most)) => Err(ApiError::invalid(format!(
                "the template's `{setting}` is {most}, and a client cannot raise it"
            ))),
            None => Ok(()),
        }
    }

    /// What is not asked for again stays as narrow as it was.
    pub(super) fn or(self, before: Self) -> Self {
        Self {
            memory_mb: self.memory_mb.or(before.memory_mb),
            workspace_mb: self.workspace_mb.or(before.workspace_mb),
            network: self.network.or(before.network),
            allow_subprocess: self.allow_subprocess.or(before.allow_subprocess),
        }
    }

    pub(super) fn apply(self, template: &Config) -> Config {
        let mut config = template.clone();
        config.memory_mb = config.memory_mb.min(self.memory_mb.unwrap_or(u32::MAX));
        config.workspace_mb = config.workspace_mb.min(self.workspace_mb.unwrap_or(u32::MAX));
        config.network &= self.network.unwrap_or(true);
        config.allow_subprocess &= self.allow_subprocess.unwrap_or(true);
        config
    }
}

impl Record {
    pub(super) fn state(&self) -> &'static str {
        if self.paused { "paused" } else { "running" }
    }

    pub(super) fn unsaveable(&self) -> Unsaveable {
        Unsaveable::skip_if(self.skip_unsaveable)
    }

    pub(super) fn has_expired(&self) -> bool {
        !self.paused && self.end_at <= Utc::now()
    }

    /// As E2B's API describes a sandbox.
    pub(super) fn detail(&self) -> Json {
        json!({
            "sandboxID": self.id,
            "templateID": self.template,
            "alias": self.template,
            "clientID": "sandboxd",
            // The version from which the SDK uses all that is served here, and no more.
            "envdVersion": "0.5.7",
            "startedAt": self.started_at,
            "endAt": self.end_at,
            "cpuCount": cpu_count(),
            "memoryMB": self.memory_mb,
            "diskSizeMB": self.disk_mb,
            "allowInternetAccess": self.network,
            "state": self.state(),
            "metadata": self.metadata,
            "pausedRetentionSeconds": null,
            "expiresAt": null,
        })
    }
}

pub(super) fn cpu_count() -> usize {
    static COUNT: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *COUNT
}

pub(super) fn from_now(seconds: u32) -> DateTime<Utc> {
    Utc::now() + TimeDelta::seconds(seconds.into())
}
