//! `pinfold ls` and `pinfold kill`.

use std::path::PathBuf;

use super::{OTHER_FAILURE, SUCCESS, terminal};
use crate::backend::remote::Api;
use crate::{Config, Overrides, Result, SandboxError};

#[derive(clap::Args)]
#[command(
    after_help = "The key comes from PINFOLD_SANDBOXD_API_KEY, the config file, or a daemon on this machine."
)]
pub(super) struct Daemon {
    /// The daemon [default: http://127.0.0.1:49900]
    #[arg(long)]
    #[expect(clippy::doc_markdown, rustdoc::bare_urls, reason = "this is help text")]
    url: Option<String>,
    /// A TOML file of settings, with a `sandboxd` table
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct Kill {
    /// The sandboxes' ids
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    ids: Vec<String>,
    /// Kill all your sandboxes, paused ones too
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    daemon: Daemon,
}

impl Daemon {
    fn api(&self) -> Result<Api, SandboxError> {
        let mut config = Config::load(self.config.as_deref(), Overrides::new())?.sandboxd;
        config.url = self.url.clone().unwrap_or(config.url);
        Api::sandboxd(&config)
    }
}

pub(super) async fn list(daemon: &Daemon) -> Result<u8> {
    let row = |[id, template, state, started, ends, labels]: [&str; 6]| {
        let line = format!("{id:28}{template:14} {state:9}{started:21.19}{ends:21.19}{labels}");
        terminal::print_line(line.trim_end())
    };
    let sandboxes = daemon.api()?.list(None).await?;
    row(["ID", "TEMPLATE", "STATE", "STARTED (UTC)", "ENDS (UTC)", "METADATA"])?;
    for each in sandboxes {
        let labels =
            each.labels().map(|(key, value)| format!("{key}={value}").escape_debug().to_string());
        let ends = if each.state == "paused" { "-" } else { &each.end_at };
        row([
            &each.id,
            &each.template,
            &each.state,
            &each.started_at,
            ends,
            &labels.collect::<Vec<_>>().join(" "),
        ])?;
    }
    Ok(SUCCESS)
}

pub(super) async fn kill(Kill { mut ids, all, daemon }: Kill) -> Result<u8> {
    let (api, mut status) = (daemon.api()?, SUCCESS);
    if all {
        ids = api.list(None).await?.into_iter().map(|each| each.id).collect();
    }
    for id in ids {
        if api.kill(&id).await? {
            terminal::print_line(&id)?;
        } else if !all {
            terminal::report(&SandboxError::Config(format!("there is no sandbox {id:?}")).into());
            status = OTHER_FAILURE;
        }
    }
    Ok(status)
}
