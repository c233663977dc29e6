//! Stands between the code and the tools: admits each call, and keeps the record of each step.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use chrono::Utc;

use crate::guard::{self, Ledger};
use crate::tool::FINAL_ANSWER;
use crate::{
    CallOutcome, CallRecord, CodeOutput, Config, Error, Guard, History, Proposal, Result, Rule,
    StepError, StepOutcome, StepRecord, Tool, ToolCall, ToolResult, Verdict, config,
};

/// A guard judges by all the calls so far, so none can be dropped. Past this, none is allowed.
const MAX_LEDGER_BYTES: usize = 256 << 20;
const MAX_RECORDED_ARGUMENTS: usize = 64;
const MAX_NAME_BYTES: usize = 100;

pub(super) type OnStep = Arc<dyn Fn(&StepRecord) + Send + Sync>;

pub(super) struct Audit {
    pub(super) tools: BTreeMap<String, Tool>,
    pub(super) guard: Option<Guard>,
    pub(super) on_step: Option<OnStep>,
    pub(super) history: History,
    pub(super) steps: u64,
    ledger: Ledger,
    ledger_bytes: usize,
    /// What the arguments and results of one step's calls may take of the history.
    budget: usize,
    current: Option<Current>,
}

/// The step that is running, or whose future was dropped.
struct Current {
    record: StepRecord,
    started: Instant,
    /// Where its calls start in the ledger, if that keeps calls.
    in_ledger: Option<usize>,
    call_bytes: usize,
    completed: usize,
}

pub(super) enum Admission {
    /// With the ticket by which to [`settle`](Audit::settle) it.
    Run(usize),
    Block(String),
    Stop(String),
}

impl Audit {
    pub(super) fn new(config: &Config) -> Self {
        let limit = config::bytes(config.history_mb);
        Self {
            tools: BTreeMap::new(),
            guard: None,
            on_step: None,
            history: History::new(limit),
            steps: 0,
            ledger: Ledger::default(),
            ledger_bytes: 0,
            budget: limit / 2,
            current: None,
        }
    }

    pub(super) fn fork(&mut self) -> Self {
        self.end(None);
        Self {
            tools: self.tools.clone(),
            guard: self.guard.clone(),
            on_step: self.on_step.clone(),
            history: self.history.fork(),
            ledger: self.ledger.clone(),
            current: None,
            ..*self
        }
    }

    pub(super) fn ledger(&mut self) -> Ledger {
        self.end(None);
        self.ledger.clone()
    }

    pub(super) fn set_ledger(&mut self, ledger: Ledger) {
        self.ledger_bytes = ledger.calls.iter().map(CallRecord::size).sum();
        self.ledger = ledger;
    }

    pub(super) fn tool(&self, name: &str) -> Option<Tool> {
        static ANSWER_AS_GIVEN: LazyLock<Tool> = LazyLock::new(|| {
            Tool::new(|call| call.bind(&["answer"]).map(|[answer]| answer))
                .with_parameters(["answer"])
        });
        self.tools.get(name).or_else(|| (name == FINAL_ANSWER).then(|| &*ANSWER_AS_GIVEN)).cloned()
    }

    /// Returns the step's number.
    pub(super) fn begin(&mut self, code: &str) -> u64 {
        self.end(None);
        self.steps = self.steps.saturating_add(1);
        let (number, code, started) = (self.steps, code.into(), Utc::now());
        let keeps_calls = self.guard.is_some() || !self.ledger.calls.is_empty();
        self.current = Some(Current {
            record: StepRecord { number, code, started, ..StepRecord::default() },
            started: Instant::now(),
            in_ledger: keeps_calls.then_some(self.ledger.calls.len()),
            call_bytes: 0,
            completed: 0,
        });
        number
    }

    /// Notes where the statement starts at which the step failed.
    pub(super) fn failed_at(&mut self, offset: usize) {
        if let Some(current) = &mut self.current {
            current.completed = offset;
        }
    }

    pub(super) async fn admit(
        &mut self,
        call: &ToolCall,
        tool: &Tool,
        rules: &[Rule],
    ) -> Admission {
        let call = Proposal::new(self.steps, call, &tool.signature);
        let mut verdicts: Vec<_> = rules
            .iter()
            .enumerate()
            .map(|rule| guard::judge(rule, &call, &mut self.ledger))
            .collect();
        if self.ledger_bytes > MAX_LEDGER_BYTES {
            verdicts.push(Verdict::stop("guard", "it cannot keep more calls; start a new sandbox"));
        }
        if let Some(Guard(judge)) = &self.guard
            && verdicts.iter().all(|verdict| verdict.strength() == 0)
        {
            verdicts.push(judge(&call, &self.ledger.calls).await);
        }

        let recorded = call.arguments.iter().take(MAX_RECORDED_ARGUMENTS);
        let mut record = CallRecord {
            step: call.step,
            tool: call.tool.into(),
            arguments: recorded
                .map(|(name, value)| {
                    (name[..name.floor_char_boundary(MAX_NAME_BYTES)].into(), value.brief())
                })
                .collect(),
            rules: verdicts.iter().filter_map(Verdict::rule).map(String::from).collect(),
            ..CallRecord::default()
        };
        let refusal = |rule, reason| {
            format!(
                "The rule '{rule}' refused this call of {}, which did not run: {reason}",
                call.tool
            )
        };
        let (outcome, reason) = match verdicts.into_iter().rev().max_by_key(Verdict::strength) {
            Some(Verdict::Block { rule, reason }) => (CallOutcome::Blocked, refusal(rule, reason)),
            Some(Verdict::Stop { rule, reason }) => (CallOutcome::Stopped, refusal(rule, reason)),
            _ => {
                self.count_start(call.tool);
                return Admission::Run(self.note(record));
            }
        };
        tracing::warn!(tool = call.tool, rules = ?record.rules, "refused a tool call");
        (record.outcome, record.result) = (outcome, reason.as_str().into());
        self.note(record);
        if outcome == CallOutcome::Blocked {
            Admission::Block(reason)
        } else {
            Admission::Stop(reason)
        }
    }

    /// Records how an admitted call ended.
    pub(super) fn settle(&mut self, ticket: usize, result: &ToolResult) {
        let Some(current) = &mut self.current else { return };
        let record = &mut current.record.tool_calls[ticket];
        record.duration = current.started.elapsed().as_secs_f64() - record.duration;
        let (outcome, result) = match result {
            Ok(value) => (CallOutcome::Returned, value.brief()),
            Err(error) => (CallOutcome::Raised, crate::Value::from(error.to_string()).brief()),
        };
        tracing::debug!(tool = record.tool, ?outcome, seconds = record.duration, "tool call");
        if let Some(tally) = self.ledger.tools.get_mut(&record.tool) {
            tally.returned += u64::from(outcome == CallOutcome::Returned);
        }
        if let Some(first) = current.in_ledger {
            let kept = &mut self.ledger.calls[first + ticket];
            (kept.outcome, kept.result, kept.duration) = (outcome, result.clone(), record.duration);
            self.ledger_bytes += kept.size();
        }
        record.outcome = outcome;
        if current.call_bytes <= self.budget {
            record.result = result;
            current.call_bytes += record.size();
        }
    }

    /// Completes the step's record. With `None`, its future was dropped.
    pub(super) fn end(&mut self, result: Option<&Result<CodeOutput>>) {
        let Some(Current { mut record, started, in_ledger, completed, .. }) = self.current.take()
        else {
            return;
        };
        let kept = &mut self.ledger.calls[in_ledger.unwrap_or_default()..];
        for call in record.tool_calls.iter_mut().chain(kept) {
            if call.outcome == CallOutcome::Running {
                (call.outcome, call.duration) = (CallOutcome::Abandoned, 0.0);
            }
        }
        if let Some(result) = result {
            record.duration = started.elapsed().as_secs_f64();
            describe(&mut record, result, completed);
        }
        tracing::debug!(outcome = ?record.outcome, seconds = record.duration, "step ended");
        let record = Arc::new(record);
        self.history.push(Arc::clone(&record));
        if let Some(on_step) = &self.on_step {
            on_step(&record);
        }
    }

    fn count_start(&mut self, tool: &str) {
        if let Some(tally) = self.ledger.tools.get_mut(tool) {
            tally.started += 1;
            return;
        }
        // A handle's method can be given any name, so the names are bounded like the calls.
        self.ledger_bytes += size_of::<CallRecord>() + tool.len();
        self.ledger.tools.insert(tool.into(), guard::Tally { started: 1, returned: 0 });
    }

    /// Returns the call's place among the step's.
    fn note(&mut self, mut record: CallRecord) -> usize {
        let Some(current) = &mut self.current else { return 0 };
        if current.in_ledger.is_some() {
            self.ledger_bytes += if record.ran() { 0 } else { record.size() };
            self.ledger.calls.push(record.clone());
        }
        if current.call_bytes > self.budget {
            record.arguments = serde_json::Map::new();
        }
        if record.ran() {
            // Until it is settled, this is when it started.
            record.duration = current.started.elapsed().as_secs_f64();
        } else {
            current.call_bytes += record.size();
        }
        current.record.tool_calls.push(record);
        current.record.tool_calls.len() - 1
    }
}

fn describe(record: &mut StepRecord, result: &Result<CodeOutput>, completed: usize) {
    let (logs, stderr, displays) = match result {
        Ok(step) => {
            record.outcome =
                if step.is_final_answer { StepOutcome::FinalAnswer } else { StepOutcome::Ok };
            record.output = step.output.brief();
            (&step.logs, &step.stderr, &step.displays)
        }
        Err(Error::Interpreter(error)) => {
            record.outcome = StepOutcome::Error;
            record.error = Some(StepError {
                kind: error.kind,
                state: error.state,
                type_name: error.type_name.clone(),
                message: error.message.clone(),
                traceback: error.traceback.clone(),
                completed,
            });
            (&error.logs, &error.stderr, &error.displays)
        }
        Err(Error::Sandbox(_)) => return,
    };
    (record.logs, record.stderr) = (logs.clone(), stderr.clone());
    record.displays = displays.iter().map(|display| display.mime.clone()).collect();
}
