//! The connection to the Docker engine.

use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error;

use crate::SandboxError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects as the `docker` command would, and agrees on an API version: distributions' engines
/// are years older than the client's default.
pub(super) async fn connect() -> Result<Docker, SandboxError> {
    let negotiate = async { Docker::connect_with_defaults()?.negotiate_version().await };
    let outcome = tokio::time::timeout(CONNECT_TIMEOUT, negotiate).await;
    outcome.unwrap_or(Err(Error::RequestTimeoutError)).map_err(|error| {
        let cause = describe(&error);
        if cause.contains("Permission denied") {
            SandboxError::unavailable(
                "this user may not use the Docker engine's socket",
                "add the user to the `docker` group, or set DOCKER_HOST to a rootless engine",
            )
        } else {
            SandboxError::unavailable(
                format!("the Docker engine cannot be reached ({cause})"),
                "install and start Docker, or set DOCKER_HOST",
            )
        }
    })
}

/// Maps an error of the engine's, met while trying to do `task`.
pub(super) fn failed(task: &str) -> impl Fn(Error) -> SandboxError {
    move |error| {
        SandboxError::unavailable(
            format!("Docker could not {task}: {}", describe(&error)),
            "check the `docker` settings and the engine",
        )
    }
}

pub(super) fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

/// The innermost cause is the one that says something.
fn describe(error: &Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. }
        | Error::DockerStreamError { error: message } => message.clone(),
        error => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
                error.source()
            });
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}
