//! The backends, and the choice among them.

#[cfg(feature = "docker")]
mod docker;
#[cfg(any(feature = "docker", feature = "local"))]
mod framing;
#[cfg(all(feature = "local", target_os = "linux"))]
mod local;
#[cfg(any(feature = "docker", feature = "local"))]
mod signalled;
mod warm;
#[cfg(feature = "wasm")]
mod wasm;

use crate::{Backend, Config, RemotePythonExecutor, SandboxError};

type Executor = Box<dyn RemotePythonExecutor>;

/// The backends that `auto` tries, in order.
pub(crate) const ALL: &[Backend] = &[Backend::Wasm, Backend::Local, Backend::Docker];

/// A backend, and why it is the one.
type Started = (Executor, String);

/// Starts the configured backend, or takes one that was started ahead.
pub(crate) async fn start(config: &Config) -> Result<Started, SandboxError> {
    if config.warm == 0 {
        return start_cold(config).await;
    }
    let started = match warm::take(config) {
        Some(spare) => spare,
        None => start_cold(config).await?,
    };
    warm::refill(config);
    Ok(started)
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

async fn start_named(backend: Backend, config: &Config) -> Result<Executor, SandboxError> {
    match backend {
        #[cfg(feature = "wasm")]
        Backend::Wasm => Ok(Box::new(wasm::WasmExecutor::start(config).await?)),
        #[cfg(all(feature = "local", target_os = "linux"))]
        Backend::Local => Ok(Box::new(Box::pin(local::LocalExecutor::start(config)).await?)),
        #[cfg(feature = "docker")]
        Backend::Docker => Ok(Box::new(Box::pin(docker::DockerExecutor::start(config)).await?)),
        _ => Err(SandboxError::unavailable(
            format!("this build of Pinfold has no {backend} backend"),
            format!("build it with the `{backend}` feature, on a platform that has it"),
        )),
    }
}

/// Compiles pure-Python packages to the guest's bytecode, which only the guest can do.
pub(crate) fn compile_for_wasm(packages: &std::path::Path) -> Result<(), SandboxError> {
    #[cfg(feature = "wasm")]
    return wasm::compile_packages(packages);
    #[cfg(not(feature = "wasm"))]
    return Err(SandboxError::Config(format!("no Wasm guest to compile `{}`", packages.display())));
}
