//! Sets a sandbox up.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Sandbox;
use crate::{Backend, Config, Mount, Overrides, RemotePythonExecutor, Result, SandboxError, Tool};

/// Collects a sandbox's settings and tools.
#[derive(Debug)]
#[must_use]
pub struct SandboxBuilder {
    config: Result<Config, SandboxError>,
    tools: BTreeMap<String, Tool>,
}

impl SandboxBuilder {
    /// Starts from exactly this config, whatever the environment says.
    pub fn new(config: Config) -> Self {
        Self { config: Ok(config), tools: BTreeMap::new() }
    }

    pub(super) fn from_environment() -> Self {
        Self { config: Config::load(None, Overrides::new()), tools: BTreeMap::new() }
    }

    /// Changes any setting.
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        if let Ok(config) = &mut self.config {
            change(config);
        }
        self
    }

    /// Sets [`Config::backend`].
    pub fn backend(self, backend: Backend) -> Self {
        self.configure(|config| config.backend = backend)
    }

    /// Sets [`Config::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        self.configure(|config| config.timeout = Some(timeout.as_secs_f64()))
    }

    /// Sets [`Config::memory_mb`].
    pub fn memory_mb(self, memory_mb: u32) -> Self {
        self.configure(|config| config.memory_mb = memory_mb)
    }

    /// Sets [`Config::authorized_imports`].
    pub fn authorized_imports(self, modules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let modules = modules.into_iter().map(Into::into).collect();
        self.configure(|config| config.authorized_imports = Some(modules))
    }

    /// Adds to [`Config::packages`].
    pub fn packages(self, requirements: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.configure(|config| config.packages.extend(requirements.into_iter().map(Into::into)))
    }

    /// Adds to [`Config::mounts`].
    pub fn mount(self, mount: Mount) -> Self {
        self.configure(|config| config.mounts.push(mount))
    }

    /// Adds to [`Config::env`].
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.configure(|config| drop(config.env.insert(name.into(), value.into())))
    }

    /// Adds a tool. One named `final_answer` checks or converts the answer.
    pub fn tool(mut self, name: impl Into<String>, tool: Tool) -> Self {
        self.tools.insert(name.into(), tool);
        self
    }

    /// Starts the sandbox on the configured backend.
    pub async fn start(self) -> Result<Sandbox> {
        let config = self.config?;
        config.validate()?;
        let (executor, reason) = crate::backend::start(&config).await?;
        Sandbox::open(config, executor, reason, self.tools).await
    }

    /// Starts the sandbox on a backend of your own, whose kernel is waiting for its first request.
    pub async fn start_on(self, executor: impl RemotePythonExecutor + 'static) -> Result<Sandbox> {
        let config = self.config?;
        config.validate()?;
        Sandbox::open(config, Box::new(executor), "it was given".into(), self.tools).await
    }
}
