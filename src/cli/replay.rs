//! `pinfold replay`: shows a saved history. It runs nothing.

use std::fmt::Write;
use std::io::Read;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value as Json;

use super::{SUCCESS, terminal};
use crate::{CallOutcome, CallRecord, Result, SandboxError, StepOutcome, StepRecord, Value};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A history in its full JSON form, or `-` to read it from stdin
    file: PathBuf,
}

#[derive(Deserialize)]
struct Saved {
    #[serde(default)]
    dropped: u64,
    steps: Vec<StepRecord>,
}

pub(super) fn replay(Args { file }: &Args) -> Result<u8> {
    let mut bytes = Vec::new();
    if file.as_os_str() == "-" {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        fs_err::File::open(file)?.read_to_end(&mut bytes)?;
    }
    let saved: Saved =
        serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|error| {
            SandboxError::Config(format!(
                "`{}` is not a history in its full form: {error}",
                file.display()
            ))
        })?;
    if saved.dropped > 0 {
        terminal::print_line(&format!("({} earlier steps were not kept)\n", saved.dropped))?;
    }
    for step in &saved.steps {
        terminal::print_line(&show(step))?;
    }
    Ok(SUCCESS)
}

fn show(step: &StepRecord) -> String {
    let outcome = match (step.outcome, &step.error) {
        (_, Some(error)) => format!("failed ({})", error.kind),
        (StepOutcome::FinalAnswer, _) => "final answer".into(),
        (StepOutcome::Abandoned, _) => "abandoned".into(),
        _ => "ok".into(),
    };
    let (started, took) = (step.started.naive_utc().to_string(), step.duration * 1000.0);
    let mut text = format!("Step {}: {outcome}, {took:.1} ms, {started:.19} UTC\n", step.number);
    // Every line has a margin, so that nothing which the code printed can pass for a part of the record.
    let mut section = |label: &str, content: &str| {
        for (index, line) in content.trim_end().lines().enumerate() {
            let (label, line) = (if index == 0 { label } else { "" }, line.replace('\r', "\\r"));
            writeln!(text, "{}", format!("{label:>9} | {line}").trim_end()).ok();
        }
    };
    section("code", &step.code);
    step.tool_calls.iter().for_each(|call| section("tool", &show_call(call)));
    section("stdout", &step.logs);
    section("stderr", &step.stderr);
    section("displays", &step.displays.join(", "));
    if !step.output.is_null() || step.outcome == StepOutcome::FinalAnswer {
        section("value", &repr(&step.output));
    }
    section("error", step.error.as_ref().map_or("", |error| &error.message));
    text
}

fn show_call(call: &CallRecord) -> String {
    let argument = |(name, value): (&String, _)| match name.parse::<usize>() {
        Ok(_) => repr(value),
        Err(_) => format!("{name}={}", repr(value)),
    };
    let arguments = call.arguments.iter().map(argument).collect::<Vec<_>>().join(", ");
    let outcome = match call.outcome {
        CallOutcome::Returned => format!("-> {}", repr(&call.result)),
        CallOutcome::Raised => format!("raised {}", call.result.as_str().unwrap_or_default()),
        CallOutcome::Blocked => "was blocked".into(),
        CallOutcome::Stopped => "stopped the step".into(),
        CallOutcome::Running | CallOutcome::Abandoned => "did not return".into(),
    };
    let rules = call.rules.iter().fold(String::new(), |all, rule| all + " [rule " + rule + "]");
    format!("{}({arguments}) {outcome}{rules}", call.tool)
}

fn repr(json: &Json) -> String {
    Value::from(json.clone()).repr()
}
