//! The two ways to fail: the code did, or the machinery did.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::{Display, ValueError};

/// The result of a sandbox's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any failure of a sandbox's operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The code failed. Show this to the model; the sandbox takes the next step.
    #[error(transparent)]
    Interpreter(#[from] Box<InterpreterError>),
    /// The machinery failed. Show this to a person.
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
}

/// A failure of the code in a sandbox. Its text is written for a model to act on.
#[derive(Debug, Clone, Serialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct InterpreterError {
    /// What went wrong.
    pub kind: ErrorKind,
    /// What became of the sandbox's variables.
    pub state: State,
    /// The name of the Python exception's type.
    pub type_name: String,
    /// The text of the error.
    pub message: String,
    /// The frames of the user's code, as Python prints them. Empty if no exception was raised.
    pub traceback: String,
    /// What the step wrote to stdout before it failed.
    #[serde(skip)]
    pub logs: String,
    /// What the step wrote to stderr before it failed.
    #[serde(skip)]
    pub stderr: String,
    /// What the step displayed before it failed.
    #[serde(skip)]
    pub displays: Vec<Display>,
    /// The exception's own text, whole. Only a notebook's cell sets it.
    #[serde(skip)]
    pub(crate) value: Option<String>,
}

/// What went wrong in a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The code did not compile, and none of it ran.
    Syntax,
    /// The code raised an exception.
    Exception,
    /// The code broke a rule of this sandbox.
    Policy,
    /// The step ran out of time, or was cancelled.
    Timeout,
    /// The step ran out of memory.
    Memory,
    /// The interpreter died.
    Crashed,
}

/// What became of a sandbox's variables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// They are as Python left them.
    #[default]
    Kept,
    /// They are as they were before the step.
    RolledBack,
    /// They are gone. Tools, sent variables and packages are back.
    Lost,
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A failure of the machinery around the code. Its text says what to try.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SandboxError {
    /// A setting or an argument is wrong. Nothing ran.
    #[error("{0}")]
    Config(String),
    /// Something that the backend needs is missing or broken. Nothing ran.
    #[error("{problem}; {advice}")]
    Unavailable {
        /// What is wrong.
        problem: String,
        /// What to try.
        advice: String,
    },
    /// A value could not be sent or fetched. The sandbox is unchanged.
    #[error("variable `{name}` cannot cross the sandbox's boundary: {problem}")]
    Variable {
        /// The variable's name.
        name: String,
        /// What is wrong with its value.
        problem: ValueError,
    },
    /// Some variables or files cannot be saved, or copied to a fork. Each is named, with the reason.
    #[error("{}; delete them, or ask to skip them", cannot_save(.0))]
    Unsaveable(BTreeMap<String, String>),
    /// A saved state is damaged, from a newer release, or needs what this sandbox lacks.
    #[error("cannot load the saved state: {0}")]
    Unloadable(String),
    /// A file or a channel failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The sandbox was cleaned up.
    #[error("this sandbox has been cleaned up; start a new one")]
    Closed,
    /// The sandbox was started before the process forked.
    #[error("this sandbox belongs to the parent process; start a new one after forking")]
    Forked,
}

impl SandboxError {
    /// An [`Unavailable`](Self::Unavailable) error.
    pub fn unavailable(problem: impl fmt::Display, advice: impl fmt::Display) -> Self {
        Self::Unavailable { problem: problem.to_string(), advice: advice.to_string() }
    }
}

pub(crate) fn cannot_save(reasons: &BTreeMap<String, String>) -> String {
    let each = reasons.iter().map(|(name, reason)| format!("`{name}` ({reason})"));
    format!("these cannot be saved: {}", each.collect::<Vec<_>>().join(", "))
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Sandbox(error.into())
    }
}
