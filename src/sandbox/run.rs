//! Runs one step.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;
use tracing::Instrument;

use super::capture::{Capture, Captured, Listener};
use super::exchange::{Ending, Stop};
use super::report::{self, Failure};
use super::{Outcome, Sandbox, request};
use crate::step::{self, Rejection, Rules, Step};
use crate::value::with_stack_for_nesting;
use crate::{CodeOutput, Error, InterpreterError, Object, Output, Result, State, Value, config};

type Environment = BTreeMap<String, String>;

/// The value of a statement is only there to be shown, so a large one is not worth copying out.
const MAX_IMPLICIT_OUTPUT: usize = 256 << 10;
const PREVIEW_CHARS: usize = 2000;
/// Enough for the description that stands in for a larger output.
const MIN_OUTPUT_LIMIT: usize = 64 << 10;

impl Sandbox {
    /// Runs one step.
    ///
    /// Dropping the future abandons the step. To stop it and learn how it ended, use a
    /// [`canceller`](Self::canceller).
    pub async fn run(&mut self, code: &str) -> Result<CodeOutput> {
        self.run_step(code, None, None).await
    }

    /// Runs one step, and hands over all its output as it comes, however much there is.
    pub async fn run_streaming(
        &mut self,
        code: &str,
        mut on_output: impl FnMut(Output<'_>) + Send,
    ) -> Result<CodeOutput> {
        self.run_step(code, None, Some(&mut on_output)).await
    }

    /// Decodes a script as `python3` does: by its BOM or its coding line, and otherwise as UTF-8.
    pub async fn decode_script(&mut self, script: impl Into<Bytes>) -> Result<String> {
        let script = script.into();
        self.check_size(script.len())?;
        let body = self.call(request("decode_source", [script.into()])).await?;
        match Value::decode(&body, self.config.value_limit()) {
            Ok(Value::Str(source)) => Ok(source),
            _ => Err(self.refuse(Failure::syntax("the script is not valid Unicode"), None)),
        }
    }

    /// Runs a notebook's cell, with these environment variables set while it does. Its output is
    /// a dict of the formats in which its value can be shown.
    #[cfg(feature = "daemon")]
    pub(crate) async fn run_cell(
        &mut self,
        code: &str,
        env: &Environment,
        listener: Listener<'_>,
    ) -> Result<CodeOutput> {
        self.run_step(code, Some(env), Some(listener)).await
    }

    /// `cell` is set for a notebook's cell.
    async fn run_step(
        &mut self,
        code: &str,
        cell: Option<&Environment>,
        listener: Option<Listener<'_>>,
    ) -> Result<CodeOutput> {
        self.check_usable()?;
        let fits = self.check_size(code.len());
        let source = if fits.is_ok() { step::normalize(code) } else { "".into() };
        let number = self.audit.begin(&source);
        let span = tracing::info_span!("step", backend = self.backend, number);
        let result = match fits {
            Ok(()) => self.execute(number, &source, cell, listener).instrument(span.clone()).await,
            Err(error) => Err(error),
        };
        span.in_scope(|| self.audit.end(Some(&result)));
        result
    }

    async fn execute(
        &mut self,
        number: u64,
        source: &str,
        cell: Option<&Environment>,
        listener: Option<Listener<'_>>,
    ) -> Result<CodeOutput> {
        let started = Instant::now();
        let step = self.analyze(source, cell.is_none()).await?;
        let mut output_limit = config::bytes(self.config.max_output_mb);
        if step.implicit_value {
            output_limit = output_limit.min(MAX_IMPLICIT_OUTPUT);
        }
        let (number, written) = (number.into(), source.into());
        let (rewritten, defines_code) = (step.rewritten.as_str().into(), step.defines_code.into());
        let run = if let Some(env) = cell {
            let (env, limit) = (Value::dict(env), output_limit.into());
            request("run_cell", [number, written, rewritten, defines_code, env, limit])
        } else {
            let limits = [output_limit, self.config.value_limit(), self.config.max_log_chars];
            let limits = Value::Tuple(limits.map(Value::from).into());
            request("run", [number, written, rewritten, defines_code, limits])
        };
        self.canceller.reset();
        let mut capture = Capture::new(self.config.max_log_chars, listener);
        let outcome = self.request(run, true, &mut capture).await?;

        let state = outcome.state;
        let (output, is_final_answer) = match outcome {
            Outcome { stop: Some(Stop::FinalAnswer(answer)), .. } => (answer, true),
            Outcome { ending: Ending::Done(body), stop: None, .. } => {
                (self.output(&body, output_limit).await?, false)
            }
            outcome => {
                let failure = if let Ending::Failed(failure) = &outcome.ending {
                    Some(failure)
                } else {
                    None
                };
                let statement = failure.and_then(|failure| step.statement_at(source, failure.line));
                let is_plain = cell.is_some() && outcome.stop.is_none() && state == State::Kept;
                let value = failure.filter(|_| is_plain).map(|failure| failure.message.clone());
                self.audit.failed_at(statement.as_ref().map_or(0, |span| span.start));
                let error =
                    self.error(outcome, source, statement.and_then(|span| source.get(span)));
                let Captured { logs, stderr, displays } = capture.finish();
                let error = InterpreterError { logs, stderr, displays, value, ..error };
                return Err(Box::new(error).into());
            }
        };
        if let Some(notice) = report::state_notice(state) {
            capture.stderr(notice.as_bytes());
        }
        let Captured { logs, stderr, displays } = capture.finish();
        let duration = started.elapsed();
        Ok(CodeOutput { output, logs, stderr, displays, is_final_answer, state, duration })
    }

    async fn analyze(&mut self, source: &str, final_answer: bool) -> Result<Step> {
        let restricted = self.config.authorized_imports.is_some();
        let rules = Rules { tools: &self.tool_globals, restricted, final_answer };
        match Step::analyze(source, rules, self.config.dialect) {
            Ok(step) => Ok(step),
            Err(Rejection::TooDeep) => {
                Err(self.refuse(Failure::syntax("the code is nested too deeply"), None))
            }
            Err(Rejection::Policy(violation, statement)) => {
                Err(self.refuse(Failure::policy(&violation), Some(&source[statement])))
            }
            Err(Rejection::Unparsed(problem)) => {
                self.canceller.reset();
                let check = request("check", [source.into()]);
                match self.request(check, false, &mut Capture::new(0, None)).await? {
                    // The import rules cannot be applied to code that the host cannot read.
                    Outcome { ending: Ending::Done(_), .. } if restricted => {
                        Err(self.refuse(Failure::syntax(problem), None))
                    }
                    Outcome { ending: Ending::Done(_), .. } => Ok(Step::verbatim(source)),
                    outcome => Err(Box::new(self.error(outcome, source, None)).into()),
                }
            }
        }
    }

    /// A step's output never fails the step. One that cannot be read is described instead.
    async fn output(&mut self, body: &Bytes, limit: usize) -> Result<Value> {
        if let Ok(output) = Value::decode(body, limit.max(MIN_OUTPUT_LIMIT)) {
            return Ok(output);
        }
        self.describe_output(PREVIEW_CHARS).await
    }

    /// Replaces the last step's value by the kernel's text for it, if it takes a library that the
    /// caller is `lacking`.
    #[doc(hidden)]
    pub async fn make_readable(
        &mut self,
        mut step: CodeOutput,
        lacking: &[impl AsRef<str>],
    ) -> Result<CodeOutput> {
        if !step.is_final_answer
            && !lacking.is_empty()
            && with_stack_for_nesting(|| step.output.needs(lacking))
        {
            step.output = self.describe_output(self.config.max_log_chars).await?;
        }
        Ok(step)
    }

    async fn describe_output(&mut self, chars: usize) -> Result<Value> {
        let preview = match self.call(request("preview_output", [chars.into()])).await {
            Ok(body) => Value::decode(&body, chars.saturating_mul(8).max(MIN_OUTPUT_LIMIT)).ok(),
            Err(Error::Interpreter(_)) => None,
            Err(error) => return Err(error),
        };
        let unknown = || Object::Opaque { type_name: "object".into(), text: "<object>".into() };
        Ok(preview.unwrap_or_else(|| unknown().into()))
    }

    fn check_size(&self, size: usize) -> Result<()> {
        let limit = self.config.max_source_mb;
        if size <= config::bytes(limit) {
            return Ok(());
        }
        let problem = format!(
            "the code is longer than the limit of {limit} MiB; pass data as a variable or a file"
        );
        Err(self.refuse(Failure::syntax(problem), None))
    }

    /// The error for a step that did not get as far as the kernel.
    fn refuse(&self, failure: Failure, statement: Option<&str>) -> Error {
        Box::new(failure.report("", statement, &self.config)).into()
    }
}
