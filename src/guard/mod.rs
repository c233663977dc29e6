//! Judges each tool call before it runs: first by the config's rules, then by the user's guard.

mod arguments;
mod rules;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

pub use self::arguments::Proposal;
pub(crate) use self::rules::{check_names, judge};
use crate::CallRecord;

type Judge = dyn Fn(&Proposal<'_>, &[CallRecord]) -> BoxFuture<'static, Verdict> + Send + Sync;

/// A function that judges each tool call, `final_answer` too, given the calls so far.
///
/// It needs no state of its own. The calls cover all steps, survive a rollback, and travel with a
/// fork or a save.
///
/// ```
/// use pinfold::{Guard, Verdict};
///
/// let guard = Guard::new(|call, earlier| {
///     if call.tool == "delete" && !earlier.iter().any(|each| each.tool == "backup" && each.ran()) {
///         return Verdict::block("backup-first", "call `backup` first");
///     }
///     Verdict::Allow
/// });
/// ```
#[derive(Clone)]
pub struct Guard(pub(crate) Arc<Judge>);

/// What is to become of a tool call.
#[derive(Debug, Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "`rule` names what was broken, and `reason` is for the model")]
pub enum Verdict {
    /// It runs.
    Allow,
    /// It runs, and the history notes the rule.
    Record { rule: String },
    /// It does not run, and raises a `ToolBlockedError`.
    Block { rule: String, reason: String },
    /// It does not run, and the step ends, whatever the code catches.
    Stop { rule: String, reason: String },
}

impl Guard {
    /// A guard that answers at once.
    pub fn new(
        judge: impl Fn(&Proposal<'_>, &[CallRecord]) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        Self::new_async(move |call, earlier| std::future::ready(judge(call, earlier)))
    }

    /// A guard that has to wait, as for a person's approval. It judges one call at a time, and its
    /// time counts toward the wall limit only.
    pub fn new_async<F: Future<Output = Verdict> + Send + 'static>(
        judge: impl Fn(&Proposal<'_>, &[CallRecord]) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |call, earlier| judge(call, earlier).boxed()))
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}

impl Verdict {
    /// A [`Block`](Self::Block).
    pub fn block(rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Block { rule: rule.into(), reason: reason.into() }
    }

    /// A [`Stop`](Self::Stop).
    pub fn stop(rule: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Stop { rule: rule.into(), reason: reason.into() }
    }

    pub(crate) fn rule(&self) -> Option<&str> {
        match self {
            Self::Allow => None,
            Self::Record { rule } | Self::Block { rule, .. } | Self::Stop { rule, .. } => {
                Some(rule)
            }
        }
    }

    pub(crate) fn strength(&self) -> u8 {
        match self {
            Self::Allow | Self::Record { .. } => 0,
            Self::Block { .. } => 1,
            Self::Stop { .. } => 2,
        }
    }
}

/// All that the rules and the guard have seen. It is a part of the save format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    pub(crate) tools: BTreeMap<String, Tally>,
    /// How many calls each rule has refused, by its name or else by its tool and its place.
    pub(crate) refusals: BTreeMap<String, u64>,
    /// Each call since there has been a guard.
    pub(crate) calls: Vec<CallRecord>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tally {
    pub(crate) started: u64,
    pub(crate) returned: u64,
}
