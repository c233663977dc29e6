//! What a step gives back.

use std::time::Duration;

use bytes::Bytes;

use crate::{State, Value};

/// The result of a step that did not fail.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CodeOutput {
    /// The final answer, or else the value of the step's trailing expression.
    pub output: Value,
    /// What the step wrote to stdout.
    pub logs: String,
    /// What the step wrote to stderr.
    pub stderr: String,
    /// The step's figures and other rich output.
    pub displays: Vec<Display>,
    /// Whether the step called `final_answer`.
    pub is_final_answer: bool,
    /// [`State::Kept`], unless this step ran away after its final answer, or a dropped one
    /// before it had to be killed.
    pub state: State,
    /// How long the step took, tools included.
    pub duration: Duration,
}

/// Something that a step displayed. Like all else from a sandbox, its content is untrusted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Display {
    /// The type of `data`: `image/png`, `image/jpeg`, `image/svg+xml`, `text/html`,
    /// `text/markdown` or `text/plain`.
    pub mime: String,
    /// The content.
    pub data: Bytes,
    /// A short plain-text version.
    pub text: String,
}

/// A piece of output, handed over while the step is still running.
#[derive(Debug, Clone, Copy)]
pub enum Output<'a> {
    /// Text written to stdout.
    Stdout(&'a str),
    /// Text written to stderr.
    Stderr(&'a str),
    /// A figure or other rich output.
    Display(&'a Display),
}
