//! The common rules on tool calls, as settings.

use regex::Regex;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::SandboxError;

/// A rule on the calls of one tool. A call must meet each condition that is set.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// What messages call the rule. By default that is its tool's name.
    pub name: Option<String>,
    /// The tool, which may be `final_answer`.
    pub tool: String,
    /// A tool that must have returned before this one is called.
    pub after: Option<String>,
    /// How often the tool may run, over all steps.
    pub max_calls: Option<u64>,
    /// The parameter that the patterns are about. By default they are about all arguments.
    pub argument: Option<String>,
    /// A pattern that each text or number in the argument must match, from start to end.
    pub require: Option<Pattern>,
    /// A pattern that must not be found in any text or number in the argument.
    pub forbid: Option<Pattern>,
    /// What happens to a call that breaks the rule.
    pub severity: Severity,
    /// With [`Severity::Block`]: how many calls are blocked, before the next ones stop the step.
    pub attempts: Option<u64>,
}

/// What happens to a call that breaks a rule.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It runs, and the history notes the rule.
    Record,
    /// It does not run, and raises an exception that names the rule.
    #[default]
    Block,
    /// It does not run, and the step ends.
    Stop,
}

/// A regular expression, which takes linear time whatever the code passes.
#[derive(Debug, Clone)]
pub struct Pattern {
    pub(crate) anywhere: Regex,
    pub(crate) whole: Regex,
}

impl Rule {
    /// A rule on this tool, which has no conditions yet.
    pub fn on(tool: impl Into<String>) -> Self {
        Self { tool: tool.into(), ..Self::default() }
    }

    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.tool)
    }

    pub(super) fn validate(&self) -> Result<(), SandboxError> {
        let has_pattern = self.require.is_some() || self.forbid.is_some();
        let problem = if self.tool.is_empty() {
            "needs a `tool`"
        } else if self.argument.is_some() && !has_pattern {
            "has an `argument`, so it needs `require` or `forbid`"
        } else if self.after.is_none() && self.max_calls.is_none() && !has_pattern {
            "needs a condition: `after`, `max_calls`, `require` or `forbid`"
        } else if self.attempts.is_some() && self.severity != Severity::Block {
            "has `attempts`, which only the severity `block` takes"
        } else {
            return Ok(());
        };
        Err(SandboxError::Config(format!("the rule `{}` {problem}", self.name())))
    }
}

impl Pattern {
    /// Compiles it, in the syntax of the `regex` crate.
    pub fn new(pattern: &str) -> Result<Self, SandboxError> {
        let compile = |pattern: &str| {
            Regex::new(pattern).map_err(|error| SandboxError::Config(error.to_string()))
        };
        Ok(Self { anywhere: compile(pattern)?, whole: compile(&format!(r"\A(?:{pattern})\z"))? })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.anywhere.as_str() == other.anywhere.as_str()
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
