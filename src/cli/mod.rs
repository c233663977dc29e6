//! The `pinfold` command, as a function so that the Python package can install it too.

mod daemon;
mod doctor;
mod mcp;
mod repl;
mod replay;
mod run;
mod settings;
mod terminal;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use self::settings::Settings;
use crate::Error;

const SUCCESS: u8 = 0;
const CODE_FAILED: u8 = 1;
const OTHER_FAILURE: u8 = 2;

/// Run Python in an isolated sandbox.
#[derive(Parser)]
#[command(
    name = "pinfold",
    version,
    after_help = "Exit status: 0, 1 when the code failed, 2 for anything else."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script, and print its output and its value
    Run(run::Args),
    /// Run steps interactively in one sandbox
    Repl(Settings),
    /// Say which backends are usable, and what to do about the others
    Doctor(Settings),
    /// Fetch and build now what the first run would need
    Setup(Settings),
    /// Show a saved history of steps
    Replay(replay::Args),
    /// Serve one sandbox as a tool, over the Model Context Protocol on stdio
    Mcp(Settings),
    /// List your sandboxes in a daemon
    Ls(daemon::Daemon),
    /// Kill sandboxes in a daemon
    Kill(daemon::Kill),
}

/// Runs the command with these arguments, the first being its name. Returns its exit status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Cli::try_parse_from(args) {
        Ok(cli) => cli.command,
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { OTHER_FAILURE } else { SUCCESS };
        }
    };
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(async {
                match command {
                    Command::Run(args) => run::run(args).await,
                    Command::Repl(settings) => repl::repl(&settings).await,
                    Command::Doctor(settings) => doctor::doctor(&settings).await,
                    Command::Setup(settings) => doctor::setup(&settings).await,
                    Command::Replay(args) => replay::replay(&args),
                    Command::Mcp(settings) => mcp::serve(&settings).await,
                    Command::Ls(daemon) => daemon::list(&daemon).await,
                    Command::Kill(args) => daemon::kill(args).await,
                }
            });
            // After Ctrl-C, a build may still be running on a blocking thread.
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| terminal::report(&error))
}
