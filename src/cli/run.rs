//! `pinfold run`.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::settings::Settings;
use super::{SUCCESS, terminal};
use crate::{CodeOutput, Display, Error, Result, SandboxBuilder, config};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The script, or `-` to read it from stdin
    #[arg(required_unless_present = "code", conflicts_with = "code")]
    file: Option<PathBuf>,
    /// The code itself
    #[arg(short = 'c', allow_hyphen_values = true)]
    code: Option<OsString>,
    /// Print one JSON object with the result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

pub(super) async fn run(args: Args) -> Result<u8> {
    let (json, mut backend) = (args.json, None);
    let outcome = execute(args, &mut backend).await;
    if !json {
        terminal::print_value(&outcome?.output, ToString::to_string)?;
        return Ok(SUCCESS);
    }
    let status = outcome.as_ref().map_or_else(terminal::status, |_| SUCCESS);
    terminal::print_line(&to_json(outcome, backend).map_err(std::io::Error::from)?)?;
    Ok(status)
}

async fn execute(args: Args, backend: &mut Option<&'static str>) -> Result<CodeOutput> {
    let config = args.settings.load()?;
    // One byte more than the limit is enough to be refused for it.
    let limit = config::bytes(config.max_source_mb) as u64 + 1;
    let mut script = Vec::new();
    match &args.file {
        Some(path) if path.as_os_str() == "-" => {
            std::io::stdin().take(limit).read_to_end(&mut script)?
        }
        Some(path) => fs_err::File::open(path)?.take(limit).read_to_end(&mut script)?,
        None => 0,
    };

    let mut sandbox = SandboxBuilder::new(config).start().await?;
    *backend = Some(sandbox.backend());
    if let Some(path) = args.file.as_ref().filter(|path| path.as_os_str() != "-") {
        sandbox.send_variables([("__file__", &*path.to_string_lossy())]).await?;
    }
    let code = match args.code.map(OsString::into_string) {
        Some(Ok(code)) => Ok(code),
        Some(Err(raw)) => sandbox.decode_script(raw.into_vec()).await,
        None => sandbox.decode_script(script).await,
    };
    let outcome = terminal::run_step(&mut sandbox, &code?, !args.json).await;
    if let Err(error) = sandbox.cleanup().await {
        terminal::report(&error);
    }
    outcome
}

#[derive(Serialize)]
struct Report {
    output: Box<RawValue>,
    logs: String,
    stderr: String,
    displays: Vec<serde_json::Value>,
    is_final_answer: bool,
    backend: Option<&'static str>,
    error: Option<serde_json::Value>,
}

fn to_json(
    outcome: Result<CodeOutput>,
    backend: Option<&'static str>,
) -> serde_json::Result<String> {
    let (step, error) = match outcome {
        Ok(step) => (step, None),
        Err(Error::Interpreter(error)) => {
            let described = serde_json::to_value(&error)?;
            let (logs, stderr, displays) = (error.logs, error.stderr, error.displays);
            (CodeOutput { logs, stderr, displays, ..CodeOutput::default() }, Some(described))
        }
        Err(Error::Sandbox(error)) => {
            (CodeOutput::default(), Some(json!({"kind": "sandbox", "message": error.to_string()})))
        }
    };
    let display = |each: &Display| json!({"mime": each.mime, "text": each.text, "base64": BASE64_STANDARD.encode(&each.data)});
    serde_json::to_string(&Report {
        output: RawValue::from_string(step.output.to_json())?,
        logs: step.logs,
        stderr: step.stderr,
        displays: step.displays.iter().map(display).collect(),
        is_final_answer: step.is_final_answer,
        backend,
        error,
    })
}
