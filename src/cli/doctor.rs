//! `pinfold doctor` and `pinfold setup`.

use std::time::Instant;

use super::settings::Settings;
use super::{OTHER_FAILURE, SUCCESS, terminal};
use crate::setup::cache;
use crate::{Backend, Config, Result, SandboxBuilder, backend};

/// Tries each backend with the user's settings. It fails if theirs is not usable.
pub(super) async fn doctor(settings: &Settings) -> Result<u8> {
    let config = settings.load()?;
    let cache =
        cache::root().map_or_else(|error| error.to_string(), |path| path.display().to_string());
    terminal::print_line(&format!("{:8}{cache}", "cache"))?;

    let mut status = OTHER_FAILURE;
    for &backend in backend::ALL {
        let verdict = match probe(Config { backend, ..config.clone() }).await {
            Ok(description) => {
                if [backend, Backend::Auto].contains(&config.backend) {
                    status = SUCCESS;
                }
                format!("usable: {description}")
            }
            Err(error) => format!("not usable: {error}"),
        };
        terminal::print_line(&format!("{:8}{verdict}", backend.to_string()))?;
    }
    Ok(status)
}

pub(super) async fn setup(settings: &Settings) -> Result<u8> {
    let description = probe(settings.load()?).await?;
    terminal::print_line(&format!("ready: {description}"))?;
    Ok(SUCCESS)
}

async fn probe(config: Config) -> Result<String> {
    let started = Instant::now();
    let mut sandbox =
        SandboxBuilder::new(Config { authorized_imports: None, ..config }).start().await?;
    let version = sandbox.run("import sys; sys.version.split()[0]").await?.output;
    sandbox.cleanup().await?;
    Ok(format!(
        "CPython {version} on {}, first result in {:.0?}",
        sandbox.backend(),
        started.elapsed()
    ))
}
