//! Sets a sandbox up.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Sandbox;
use super::audit::OnStep;
use crate::{
    Backend, Config, Executor, Guard, Mount, Overrides, RemotePythonExecutor, Result, Rule,
    SandboxError, Saved, StepRecord, Tool,
};

/// Collects a sandbox's settings and tools.
#[must_use]
pub struct SandboxBuilder {
    config: Result<Box<Config>, SandboxError>,
    tools: BTreeMap<String, Tool>,
    guard: Option<Guard>,
    on_step: Option<OnStep>,
    saved: Option<Box<Saved>>,
}

impl SandboxBuilder {
    /// Starts from exactly this config, whatever the environment says.
    pub fn new(config: Config) -> Self {
        Self::with(Ok(config))
    }

    pub(super) fn from_environment() -> Self {
        Self::with(Config::load(None, Overrides::new()))
    }

    fn with(config: Result<Config, SandboxError>) -> Self {
        Self {
            config: config.map(Box::new),
            tools: BTreeMap::new(),
            guard: None,
            on_step: None,
            saved: None,
        }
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

    /// Adds to [`Config::rules`].
    pub fn rule(self, rule: Rule) -> Self {
        self.configure(|config| config.rules.push(rule))
    }

    /// Has a guard judge each tool call that the rules allow.
    pub fn guard(self, guard: Guard) -> Self {
        Self { guard: Some(guard), ..self }
    }

    /// Calls this after each step, whether or not the step failed.
    pub fn on_step(self, callback: impl Fn(&StepRecord) + Send + Sync + 'static) -> Self {
        Self { on_step: Some(Arc::new(callback)), ..self }
    }

    /// Starts from a saved state, whose packages are added to the config's. It sets nothing else.
    pub fn resume(self, saved: Saved) -> Self {
        let builder = self.packages(saved.packages());
        Self { saved: Some(saved.into()), ..builder }
    }

    /// Starts the sandbox from a file that [`Sandbox::save`] wrote.
    pub async fn load(self, path: impl AsRef<Path>) -> Result<Sandbox> {
        self.resume(Saved::read(path).await?).start().await
    }

    /// Starts the sandbox on the configured backend.
    pub async fn start(self) -> Result<Sandbox> {
        Box::pin(self.open(None)).await
    }

    /// Starts the sandbox on a backend of your own, whose kernel is waiting for its first request.
    pub async fn start_on(self, executor: impl RemotePythonExecutor + 'static) -> Result<Sandbox> {
        Box::pin(self.open(Some(Box::new(executor)))).await
    }

    pub(crate) async fn open(self, given: Option<Executor>) -> Result<Sandbox> {
        let mut config = *self.config?;
        config.validate()?;
        // Its forks, and its spares, must mean the same folders after the host has changed its own.
        for mount in &mut config.mounts {
            mount.source = std::path::absolute(&mount.source)?;
        }
        let (executor, reason) = match given {
            Some(executor) => (executor, "it was given".into()),
            None => crate::backend::start(&config).await?,
        };
        let mut sandbox = Sandbox::new(config, executor, reason);
        (sandbox.audit.guard, sandbox.audit.on_step) = (self.guard, self.on_step);
        let opened = async {
            sandbox.open(self.tools).await?;
            match &self.saved {
                Some(saved) => Box::pin(sandbox.restore(saved, super::save::Misfit::Refuse)).await,
                None => Ok(()),
            }
        };
        match opened.await {
            Ok(()) => Ok(sandbox),
            // Dropping would do, but a remote sandbox is gone sooner and more surely this way.
            Err(error) => {
                Box::pin(sandbox.cleanup()).await.ok();
                Err(error)
            }
        }
    }
}

impl std::fmt::Debug for SandboxBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SandboxBuilder").field("config", &self.config).finish_non_exhaustive()
    }
}
