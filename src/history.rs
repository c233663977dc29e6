//! The record of a sandbox's steps.

use std::collections::VecDeque;
use std::fmt::Write;
use std::io;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{ErrorKind, State};

/// The format of [`History::to_json`]. It changes only if a field's meaning does.
const VERSION: u32 = 1;
/// The most of a text that the brief form has.
const BRIEF_CHARS: usize = 200;

/// A handle to a sandbox's most recent steps, within [`history_mb`](crate::Config::history_mb).
#[derive(Debug, Clone)]
pub struct History(Arc<Mutex<Steps>>);

#[derive(Debug, Clone)]
struct Steps {
    /// Each with its size.
    kept: VecDeque<(Arc<StepRecord>, usize)>,
    size: usize,
    limit: usize,
    dropped: u64,
}

/// One step. Values are in their JSON form, and one of more than 4 KiB is only described.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StepRecord {
    /// Its place among the sandbox's steps, from 1.
    pub number: u64,
    /// Its code.
    pub code: String,
    /// How it ended.
    pub outcome: StepOutcome,
    /// Its value, or its final answer.
    pub output: Json,
    /// What it wrote to stdout.
    pub logs: String,
    /// What it wrote to stderr.
    pub stderr: String,
    /// The type of each of its displays.
    pub displays: Vec<String>,
    /// Why it failed.
    pub error: Option<StepError>,
    /// Its tool calls, in the order in which it made them.
    pub tool_calls: Vec<CallRecord>,
    /// When it started.
    pub started: DateTime<Utc>,
    /// How many seconds it took.
    pub duration: f64,
}

/// How a step ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepOutcome {
    /// It ran to its end.
    Ok,
    /// It gave a final answer.
    FinalAnswer,
    /// The code failed.
    Error,
    /// Its caller stopped waiting, or the machinery failed. Any part of it may have run.
    #[default]
    Abandoned,
}

/// The fields of an [`InterpreterError`](crate::InterpreterError), and how far the step got.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "they are documented on `InterpreterError`")]
pub struct StepError {
    pub kind: ErrorKind,
    pub state: State,
    pub type_name: String,
    pub message: String,
    pub traceback: String,
    /// How many bytes of the code are known to have run to their end.
    pub completed: usize,
}

/// One call of a tool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CallRecord {
    /// The number of the step that made it.
    pub step: u64,
    /// The tool's name.
    pub tool: String,
    /// Each argument by its parameter's name, or by its position where that is not known.
    pub arguments: serde_json::Map<String, Json>,
    /// What became of it.
    pub outcome: CallOutcome,
    /// What it returned, the exception that it raised, or why it was refused.
    pub result: Json,
    /// The names of the rules that it broke.
    pub rules: Vec<String>,
    /// How many seconds it took.
    pub duration: f64,
}

/// What became of a tool call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    /// The tool is still running.
    #[default]
    Running,
    /// The tool returned.
    Returned,
    /// The tool raised an exception.
    Raised,
    /// The tool started, and the step ended before it did.
    Abandoned,
    /// The tool did not run, and the code got an exception.
    Blocked,
    /// The tool did not run, and the step ended.
    Stopped,
}

/// How much [`History::to_json`] says about each step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Its outcome, its timing, its tools' names and the start of its code.
    Brief,
    /// All that is known. `pinfold replay` reads this form.
    Full,
}

impl History {
    pub(crate) fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Steps { kept: VecDeque::new(), size: 0, limit, dropped: 0 })))
    }

    /// The steps that are kept, oldest first.
    pub fn steps(&self) -> Vec<Arc<StepRecord>> {
        self.0.lock().kept.iter().map(|(step, _)| Arc::clone(step)).collect()
    }

    /// The kept step at this place, where 0 is the oldest.
    pub fn get(&self, index: usize) -> Option<Arc<StepRecord>> {
        self.0.lock().kept.get(index).map(|(step, _)| Arc::clone(step))
    }

    /// How many steps are kept.
    pub fn len(&self) -> usize {
        self.0.lock().kept.len()
    }

    /// Whether no step is kept.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many older steps have been dropped to make room.
    pub fn dropped(&self) -> u64 {
        self.0.lock().dropped
    }

    /// Forgets the steps. The variables stay, and so does what the rules have seen.
    pub fn reset(&self) {
        let mut steps = self.0.lock();
        (steps.kept, steps.size, steps.dropped) = (VecDeque::new(), 0, 0);
    }

    /// One JSON object, with `version`, `dropped` and `steps`.
    pub fn to_json(&self, detail: Detail) -> String {
        let steps = self.steps();
        let steps = steps.iter().map(|step| match detail {
            Detail::Brief => step.brief().to_string(),
            Detail::Full => serde_json::to_string(&**step).unwrap_or_default(),
        });
        let (dropped, steps) = (self.dropped(), steps.collect::<Vec<_>>().join(","));
        format!(r#"{{"version":{VERSION},"dropped":{dropped},"steps":[{steps}]}}"#)
    }

    /// Writes the full form to a file that only its owner can read, for `pinfold replay`.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        crate::setup::write_privately(path.as_ref(), &[self.to_json(Detail::Full)])
    }

    /// All the code as one script. What failed or was undone is there as comments.
    pub fn script(&self) -> String {
        let mut script = match self.dropped() {
            0 => String::new(),
            dropped => format!("# {dropped} earlier steps are no longer kept.\n\n"),
        };
        for step in self.steps() {
            let completed = match (&step.error, step.outcome) {
                (Some(error), _) if error.state == State::Kept => error.completed,
                (None, StepOutcome::Ok | StepOutcome::FinalAnswer) => step.code.len(),
                _ => 0,
            };
            let (ran, failed) = step.code.split_at_checked(completed).unwrap_or(("", &step.code));
            writeln!(script, "# Step {}\n{}", step.number, ran.trim_end()).ok();
            if !failed.is_empty() {
                let cause = step.error.as_ref().map_or("abandoned", |error| &error.type_name);
                let comment = format!("Failed ({}):\n{}", cause.escape_debug(), failed.trim_end());
                script.extend(comment.lines().flat_map(|line| ["# ", line, "\n"]));
            }
            script.push('\n');
        }
        script.replace('\0', "")
    }

    pub(crate) fn push(&self, step: Arc<StepRecord>) {
        let (size, mut steps) = (step.size(), self.0.lock());
        steps.size += size;
        steps.kept.push_back((step, size));
        // One large step must not take the record of itself along with the rest.
        while steps.size > steps.limit
            && (steps.kept.len() > 1 || steps.limit == 0)
            && let Some((_, size)) = steps.kept.pop_front()
        {
            steps.size -= size;
            steps.dropped += 1;
        }
    }

    /// A history of its own, with the same steps so far.
    pub(crate) fn fork(&self) -> Self {
        Self(Arc::new(Mutex::new(self.0.lock().clone())))
    }
}

impl StepRecord {
    fn brief(&self) -> Json {
        let start = |text: &str| format!("{text:.BRIEF_CHARS$}");
        json!({
            "number": self.number,
            "code": start(&self.code),
            "outcome": self.outcome,
            "error": self.error.as_ref().map(|error| start(&error.message)),
            "tools": self.tool_calls.iter().map(|call| &call.tool).collect::<Vec<_>>(),
            "duration": self.duration,
        })
    }

    fn size(&self) -> usize {
        let error =
            self.error.as_ref().map_or(0, |error| error.message.len() + error.traceback.len());
        let calls = self.tool_calls.iter().map(CallRecord::size).sum::<usize>();
        let text = self.code.len() + self.logs.len() + self.stderr.len();
        size_of::<Self>() + text + json_size(&self.output) + error + calls
    }
}

impl CallRecord {
    /// Whether the tool was started.
    pub fn ran(&self) -> bool {
        !matches!(self.outcome, CallOutcome::Blocked | CallOutcome::Stopped)
    }

    pub(crate) fn size(&self) -> usize {
        size_of::<Self>() + self.tool.len() + map_size(&self.arguments) + json_size(&self.result)
    }
}

fn json_size(json: &Json) -> usize {
    size_of::<Json>()
        + match json {
            Json::String(text) => text.len(),
            Json::Array(items) => items.iter().map(json_size).sum(),
            Json::Object(items) => map_size(items),
            _ => 0,
        }
}

fn map_size(items: &serde_json::Map<String, Json>) -> usize {
    items.iter().map(|(key, item)| size_of::<Json>() + key.len() + json_size(item)).sum()
}
