//! The backends, and the choice among them.

#[cfg(feature = "wasm")]
mod wasm;

use crate::{Backend, Config, RemotePythonExecutor, SandboxError};

type Executor = Box<dyn RemotePythonExecutor>;

/// The backends that `auto` tries, in order.
pub(crate) const ALL: &[Backend] = &[Backend::Wasm];

/// Starts the configured backend. Also returns why it is the one.
pub(crate) async fn start(config: &Config) -> Result<(Executor, String), SandboxError> {
    if config.backend != Backend::Auto {
        return Ok((start_named(config.backend, config).await?, "it was asked for".into()));
    }
    let mut refusals = Vec::new();
    for &backend in ALL {
        match start_named(backend, config).await {
            Ok(executor) if refusals.is_empty() => {
                return Ok((executor, "it is the fastest, and meets the config".into()));
            }
            Ok(executor) => return Ok((executor, refusals.join("; "))),
            // No backend would accept it.
            Err(error @ SandboxError::Config(_)) => return Err(error),
            Err(error) => refusals.push(format!("{backend}: {error}")),
        }
    }
    let problem = format!("no backend can run this sandbox ({})", refusals.join(". "));
    Err(SandboxError::unavailable(problem, "`pinfold doctor` tells more"))
}

async fn start_named(backend: Backend, config: &Config) -> Result<Executor, SandboxError> {
    match backend {
        #[cfg(feature = "wasm")]
        Backend::Wasm => Ok(Box::new(wasm::WasmExecutor::start(config).await?)),
        _ => Err(SandboxError::unavailable(
            format!("this build of Pinfold has no {backend} backend"),
            format!("build it with the `{backend}` feature, on a platform that has it"),
        )),
    }
}

/// Runs one-off work, such as a download or a build, off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, SandboxError> + Send + 'static,
) -> Result<T, SandboxError> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
