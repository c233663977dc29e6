//! Words errors for the model that will read them.

use bytes::Bytes;
use serde::Deserialize;

use super::capture::truncate;
use super::clock::Limit;
use super::exchange::{Stop, broken_protocol};
use crate::step::Violation;
use crate::{Config, ErrorKind, Fault, InterpreterError, State, Value};

const MAX_FAILURE_BYTES: usize = 64 << 20;
/// How the message starts for a failure that belongs to no statement.
pub(super) const NO_STATEMENT: &str = "Code execution failed due to: ";
const MAX_TYPE_NAME_CHARS: usize = 200;
/// The most of a statement or a line that a message quotes.
const MAX_QUOTE_CHARS: usize = 2000;

/// An exception, as `kernels/pinfold_kernel/failure.py` describes it.
#[derive(Deserialize)]
pub(super) struct Failure {
    pub(super) kind: ErrorKind,
    type_name: String,
    pub(super) message: String,
    pub(super) line: usize,
    column: usize,
    traceback: String,
    /// Advice to follow the message.
    hint: String,
}

impl Failure {
    pub(super) fn parse(body: &Bytes) -> Result<Self, Fault> {
        let fields = Value::decode(body, MAX_FAILURE_BYTES).map_err(|_| broken_protocol())?;
        let (kind, type_name, message, line, column, traceback, hint) =
            fields.to_serde().map_err(|_| broken_protocol())?;
        Ok(Self { kind, type_name, message, line, column, traceback, hint })
    }

    /// A syntax error that the host found.
    pub(super) fn syntax(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Syntax, "SyntaxError", message.into())
    }

    pub(super) fn policy(violation: &Violation) -> Self {
        Self::new(ErrorKind::Policy, "PermissionError", violation.to_string())
    }

    fn new(kind: ErrorKind, type_name: &str, message: String) -> Self {
        Self {
            kind,
            type_name: type_name.into(),
            message,
            line: 0,
            column: 0,
            traceback: String::new(),
            hint: String::new(),
        }
    }

    /// The error of a step. `statement` is the top-level one that failed.
    pub(super) fn report(
        self,
        source: &str,
        statement: Option<&str>,
        config: &Config,
    ) -> InterpreterError {
        let type_name = truncate(&self.type_name, MAX_TYPE_NAME_CHARS);
        let cause = format!("{type_name}: {}{}", self.message, self.hint);
        let mut message = match (self.kind, statement) {
            (ErrorKind::Syntax, _) => {
                let line = self.line.max(1);
                format!(
                    "Code parsing failed on line {line} due to: {cause}{}",
                    self.pointer(source)
                )
            }
            (_, Some(statement)) => {
                let statement = truncate(statement, MAX_QUOTE_CHARS);
                format!("Code execution failed at line '{statement}' due to: {cause}")
            }
            (_, None) => format!("{NO_STATEMENT}{cause}"),
        };
        if self.kind == ErrorKind::Memory {
            message =
                format!("{}. {}", message.trim_end_matches([':', ' ', '.']), memory_advice(config));
        }
        InterpreterError {
            traceback: truncate(&self.traceback, config.max_log_chars),
            ..error(self.kind, &type_name, truncate(&message, config.max_log_chars))
        }
    }

    /// The offending line, with a caret under the place.
    fn pointer(&self, source: &str) -> String {
        let line = self.line.checked_sub(1).and_then(|index| source.split('\n').nth(index));
        let Some(line) = line else { return String::new() };
        let column = self.column.saturating_sub(1).min(line.chars().count());
        let skipped = column.saturating_sub(MAX_QUOTE_CHARS / 2);
        let shown: String = line.chars().skip(skipped).take(MAX_QUOTE_CHARS).collect();
        let blank = |c| if c == '\t' { '\t' } else { ' ' };
        let indent: String = shown.chars().take(column - skipped).map(blank).collect();
        format!("\n{shown}\n{indent}^")
    }
}

/// The error of a request that the host stopped. A final answer is no error, and gives `None`.
pub(super) fn stopped(stop: &Stop, config: &Config) -> Option<InterpreterError> {
    let timeout = |message| Some(error(ErrorKind::Timeout, "TimeoutError", message));
    match stop {
        Stop::FinalAnswer(_) => None,
        Stop::Timeout(Limit::Step(limit)) => timeout(format!(
            "Code execution exceeded the maximum execution time of {} seconds.",
            limit.as_secs_f64()
        )),
        Stop::Timeout(Limit::Wall(limit)) => timeout(format!(
            "Code execution exceeded the maximum execution time of {} seconds, tools included.",
            limit.as_secs_f64()
        )),
        Stop::Cancelled => Some(error(
            ErrorKind::Timeout,
            "CancelledError",
            "Code execution was cancelled.".into(),
        )),
        Stop::Guard(reason) => Some(error(
            ErrorKind::Policy,
            "ToolBlockedError",
            format!("Code execution was stopped. {reason}"),
        )),
        Stop::TooManyCalls => Some(error(
            ErrorKind::Policy,
            "PermissionError",
            format!(
                "Code execution exceeded the limit of {} tool calls in one step.",
                config.max_tool_calls
            ),
        )),
    }
}

pub(super) fn faulted(fault: &Fault, config: &Config) -> InterpreterError {
    let (kind, type_name, cause) = match fault {
        Fault::Interrupted => (ErrorKind::Timeout, "CancelledError", "was cancelled.".into()),
        Fault::OutOfMemory => (
            ErrorKind::Memory,
            "MemoryError",
            format!("ran out of memory. {}", memory_advice(config)),
        ),
        Fault::WorkspaceFull => (
            ErrorKind::Policy,
            "OSError",
            format!(
                "filled the workspace, which holds {} MiB. Delete some files.",
                config.workspace_mb
            ),
        ),
        Fault::StackOverflow => (
            ErrorKind::Crashed,
            "RecursionError",
            "overflowed the interpreter's stack. Use less recursion or less deeply nested data."
                .into(),
        ),
        Fault::Crashed(how) | Fault::Unavailable { problem: how, .. } => {
            (ErrorKind::Crashed, "SystemError", format!("crashed the interpreter: {how:.2000}."))
        }
    };
    error(kind, type_name, format!("Code execution {cause}"))
}

/// What a model needs to know about its variables, if they are not as its code left them.
pub(super) fn state_notice(state: State) -> Option<&'static str> {
    match state {
        State::Kept => None,
        State::RolledBack => Some(
            "The step was rolled back: variables are as they were before it. \
             Files that it wrote and tools that it called are not undone.",
        ),
        State::Lost => Some(
            "The sandbox was restarted: variables, functions and imports from earlier steps are \
             lost. Tools and the variables that you were given are still there.",
        ),
    }
}

fn memory_advice(config: &Config) -> String {
    format!(
        "The limit is {} MiB: work in smaller pieces, or `del` large variables.",
        config.memory_mb
    )
}

fn error(kind: ErrorKind, type_name: &str, message: String) -> InterpreterError {
    InterpreterError {
        kind,
        state: State::Kept,
        type_name: type_name.into(),
        message,
        traceback: String::new(),
        logs: String::new(),
        stderr: String::new(),
        displays: Vec::new(),
        value: None,
    }
}
