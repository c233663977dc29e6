//! The backends, and the choice among them.

#[cfg(feature = "docker")]
mod docker;
#[cfg(any(feature = "docker", feature = "local", feature = "remote"))]
pub(crate) mod framing;
#[cfg(all(feature = "local", target_os = "linux"))]
mod local;
#[cfg(feature = "remote")]
pub(crate) mod remote;
#[cfg(any(feature = "docker", feature = "local"))]
mod signalled;
mod warm;
#[cfg(feature = "wasm")]
mod wasm;

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};

use crate::{Backend, Config, Executor, RemotePythonExecutor, SandboxError};

/// The backends that `auto` tries, in order.
pub(crate) const ALL: &[Backend] = &[Backend::Wasm, Backend::Local, Backend::Docker];

/// A backend, and why it is the one.
type Started = (Executor, String);

/// Starts the configured backend, or takes one that was started ahead.
pub(crate) async fn start(config: &Config) -> Result<Started, SandboxError> {
    if config.warm == 0 {
        return start_cold(config).await;
    }
    let started = match warm::take(&for_pool(config)) {
        Some(spare) => spare,
        None => start_cold(config).await?,
    };
    keep_warm(config);
    Ok(started)
}

/// Has the config's spares started in the background, and kept for another while.
pub(crate) fn keep_warm(config: &Config) {
    if config.warm > 0 {
        warm::refill(&for_pool(config));
    }
}

/// No backend looks at the environment, so sandboxes that differ only in it share their spares.
fn for_pool(config: &Config) -> Config {
    Config { env: BTreeMap::new(), ..config.clone() }
}

async fn start_cold(config: &Config) -> Result<Started, SandboxError> {
    if config.backend != Backend::Auto {
        return Ok((start_named(config.backend, config).await?, "it was asked for".into()));
    }
    let (mut passed_over, mut refusals) = (Vec::new(), Vec::new());
    for &backend in ALL {
        match start_named(backend, config).await {
            Ok(executor) if refusals.is_empty() => {
                return Ok((executor, "it is the fastest, and meets the config".into()));
            }
            Ok(executor) => return Ok((executor, passed_over.join("; "))),
            // No backend would accept it.
            Err(error @ SandboxError::Config(_)) => return Err(error),
            Err(error) => {
                refusals.push(format!("{backend}: {error}"));
                passed_over.push(match error {
                    SandboxError::Unavailable { problem, .. } => problem,
                    error => error.to_string(),
                });
            }
        }
    }
    let problem = format!("no backend can run this sandbox ({})", refusals.join(". "));
    Err(SandboxError::unavailable(problem, "`pinfold doctor` tells more"))
}

/// Boxed, since some of these futures are large and a caller's stack may be small.
fn start_named(backend: Backend, config: &Config) -> BoxFuture<'_, Result<Executor, SandboxError>> {
    fn boxed<'a>(
        start: impl Future<Output = Result<impl RemotePythonExecutor + 'static, SandboxError>>
        + Send
        + 'a,
    ) -> BoxFuture<'a, Result<Executor, SandboxError>> {
        start.map_ok(|executor| Box::new(executor) as Executor).boxed()
    }
    match backend {
        #[cfg(feature = "wasm")]
        Backend::Wasm => boxed(wasm::WasmExecutor::start(config)),
        #[cfg(all(feature = "local", target_os = "linux"))]
        Backend::Local => boxed(local::LocalExecutor::start(config)),
        #[cfg(feature = "docker")]
        Backend::Docker => boxed(docker::DockerExecutor::start(config)),
        #[cfg(feature = "remote")]
        Backend::E2b => boxed(remote::E2bExecutor::start(config)),
        #[cfg(feature = "remote")]
        Backend::Sandboxd => boxed(remote::SandboxdExecutor::start(config)),
        _ => Box::pin(std::future::ready(Err(SandboxError::unavailable(
            format!("this build of Pinfold has no {backend} backend"),
            "build it with its default features, on a platform that has that backend",
        )))),
    }
}

/// Compiles pure-Python packages to the guest's bytecode, which only the guest can do.
pub(crate) fn compile_for_wasm(packages: &std::path::Path) -> Result<(), SandboxError> {
    #[cfg(feature = "wasm")]
    return wasm::compile_packages(packages);
    #[cfg(not(feature = "wasm"))]
    return Err(SandboxError::Config(format!("no Wasm guest to compile `{}`", packages.display())));
}
