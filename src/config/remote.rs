//! The settings of the backends that are reached over HTTP.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Seconds for which a sandbox outlives its client, unless a setting says otherwise.
const LIFETIME: u32 = 180;

/// The E2B backend's own settings.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct E2bConfig {
    /// The key.
    pub api_key: Option<ApiKey>,
    /// The control plane. By default it is `https://api.` and the domain.
    pub api_url: Option<String>,
    /// One address for all sandboxes. By default each has its own, under the domain.
    pub sandbox_url: Option<String>,
    /// The service's domain.
    pub domain: String,
    /// The template. It needs E2B's code interpreter, and Python 3.11 or newer.
    pub template: String,
    /// Labels for the sandbox.
    pub metadata: BTreeMap<String, String>,
    /// A sandbox to attach to, instead of creating one. Cleanup leaves it running.
    pub sandbox_id: Option<String>,
    /// Seconds for which the sandbox outlives this process, should it crash.
    pub lifetime: u32,
}

impl Default for E2bConfig {
    fn default() -> Self {
        Self {
            api_key: None,
            api_url: None,
            sandbox_url: None,
            domain: "e2b.app".into(),
            template: "code-interpreter-v1".into(),
            metadata: BTreeMap::new(),
            sandbox_id: None,
            lifetime: LIFETIME,
        }
    }
}

/// The sandboxd backend's own settings.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SandboxdConfig {
    /// The daemon.
    pub url: String,
    /// The key. For a daemon on this machine, it defaults to the one that the daemon generated.
    pub api_key: Option<ApiKey>,
    /// The template.
    pub template: String,
    /// Labels for the sandbox.
    pub metadata: BTreeMap<String, String>,
    /// A sandbox to attach to, instead of creating one. Cleanup leaves it running.
    pub sandbox_id: Option<String>,
    /// Seconds for which the sandbox outlives this process, should it crash.
    pub lifetime: u32,
}

impl Default for SandboxdConfig {
    fn default() -> Self {
        Self {
            url: "http://127.0.0.1:49900".into(),
            api_key: None,
            template: "base".into(),
            metadata: BTreeMap::new(),
            sandbox_id: None,
            lifetime: LIFETIME,
        }
    }
}

/// A key, which no debug output and no error shows.
#[derive(Clone, PartialEq, Eq)]
pub struct ApiKey(String);

impl ApiKey {
    /// The key in this text. Space around it, as a file or a paste leaves, is not part of it.
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl<'de> Deserialize<'de> for ApiKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer);
        text.map(|text| Self::new(&text)).map_err(|_| D::Error::custom("expected a string"))
    }
}
