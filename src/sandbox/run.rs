//! Runs one step.

use std::time::Instant;

use bytes::Bytes;

use super::capture::{Capture, Captured, Listener};
use super::exchange::{Ending, Stop};
use super::report::{self, Failure};
use super::{Outcome, Sandbox, request};
use crate::step::{self, Rejection, Rules, Step};
use crate::{CodeOutput, Error, InterpreterError, Object, Output, Result, Value, config};

/// The value of a statement is only there to be shown, so a large one is not worth copying out.
const MAX_IMPLICIT_OUTPUT: usize = 256 << 10;

impl Sandbox {
    /// Runs one step.
    ///
    /// Dropping the future abandons the step. To stop it and learn how it ended, use a
    /// [`canceller`](Self::canceller).
    pub async fn run(&mut self, code: &str) -> Result<CodeOutput> {
        self.run_step(code, None).await
    }

    /// Runs one step, and hands over all its output as it comes, however much there is.
    pub async fn run_streaming(
        &mut self,
        code: &str,
        mut on_output: impl FnMut(Output<'_>) + Send,
    ) -> Result<CodeOutput> {
        self.run_step(code, Some(&mut on_output)).await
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

    async fn run_step(&mut self, code: &str, listener: Option<Listener<'_>>) -> Result<CodeOutput> {
        let started = Instant::now();
        self.check_usable()?;
        self.check_size(code.len())?;
        let source = step::normalize(code);
        let step = self.analyze(&source).await?;

        let mut output_limit = config::bytes(self.config.max_output_mb);
        if step.implicit_value {
            output_limit = output_limit.min(MAX_IMPLICIT_OUTPUT);
        }
        let limits = [output_limit, self.config.value_limit(), self.config.max_log_chars];
        self.steps += 1;
        let (number, rewritten) = (self.steps.into(), step.rewritten.as_str().into());
        let run = request(
            "run",
            [
                number,
                source.as_ref().into(),
                rewritten,
                step.defines_code.into(),
                Value::Tuple(limits.map(Value::from).into()),
            ],
        );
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
                let statement = match &outcome.ending {
                    Ending::Failed(failure) => step.statement_at(&source, failure.line),
                    _ => None,
                };
                let Captured { logs, stderr, displays } = capture.finish();
                let error = self.error(outcome, &source, statement);
                return Err(Box::new(InterpreterError { logs, stderr, displays, ..error }).into());
            }
        };
        if let Some(notice) = report::state_notice(state) {
            capture.stderr(notice.as_bytes());
        }
        let Captured { logs, stderr, displays } = capture.finish();
        let duration = started.elapsed();
        Ok(CodeOutput { output, logs, stderr, displays, is_final_answer, state, duration })
    }

    async fn analyze(&mut self, source: &str) -> Result<Step> {
        let restricted = self.config.authorized_imports.is_some();
        let rules = Rules { tools: &self.tool_globals, restricted };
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
        // Enough for the description that stands in for a larger output.
        const MIN_LIMIT: usize = 64 << 10;
        if let Ok(output) = Value::decode(body, limit.max(MIN_LIMIT)) {
            return Ok(output);
        }
        let preview = match self.call(request("preview_output", [])).await {
            Ok(body) => Value::decode(&body, MIN_LIMIT).ok(),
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
