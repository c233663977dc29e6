//! Sees one request through: its output, its tool calls and its deadlines.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::audit::{Admission, Audit};
use super::capture::Capture;
use super::clock::{Alarm, Canceller, Clock, Limit};
use super::report::Failure;
use crate::executor::GRACE;
use crate::tool::FINAL_ANSWER;
use crate::value::Encoder;
use crate::{
    Config, Fault, Frame, FrameKind, RemotePythonExecutor, ToolCall, ToolError, ToolResult, Value,
    ValueError,
};

/// How long a busy exchange keeps its thread before it yields.
pub(super) const TIME_SLICE: Duration = Duration::from_millis(5);
/// Calls from the sandbox's threads that may be in progress at once.
const MAX_CONCURRENT_CALLS: usize = 64;
/// Tries at a final answer that a step still has when it has used up its tool calls.
const SPARE_ANSWERS: usize = 100;

/// How a request ended.
pub(super) enum Ending {
    Done(Bytes),
    Failed(Failure),
    /// The kernel has to be recovered.
    Fault(Fault),
}

/// Why the host ended a request early.
pub(super) enum Stop {
    FinalAnswer(Value),
    Timeout(Limit),
    Cancelled,
    TooManyCalls,
    /// A rule or the guard stopped it, for this reason.
    Guard(String),
}

/// The first item of a reply, as `kernels/pinfold_kernel/protocol.py` numbers them.
#[derive(Clone, Copy)]
enum Verdict {
    Return = 0,
    Raise = 1,
    Stop = 2,
    Refuse = 3,
}

struct Finished {
    call: u32,
    /// Its place in the audit.
    ticket: usize,
    is_final_answer: bool,
    result: ToolResult,
}

pub(super) struct Exchange<'a, 'listener> {
    executor: &'a mut dyn RemotePythonExecutor,
    config: &'a Config,
    /// `None` outside a step, where no tool may run.
    audit: Option<&'a mut Audit>,
    canceller: &'a Canceller,
    capture: &'a mut Capture<'listener>,
    running: FuturesUnordered<BoxFuture<'static, Finished>>,
    awaiting_reply: Vec<u32>,
    calls_made: usize,
    stop: Option<Stop>,
    abandon_at: Option<Instant>,
    settled: bool,
}

impl<'a, 'listener> Exchange<'a, 'listener> {
    pub(super) fn new(
        executor: &'a mut dyn RemotePythonExecutor,
        config: &'a Config,
        audit: Option<&'a mut Audit>,
        canceller: &'a Canceller,
        capture: &'a mut Capture<'listener>,
    ) -> Self {
        Self {
            executor,
            config,
            audit,
            canceller,
            capture,
            running: FuturesUnordered::new(),
            awaiting_reply: Vec::new(),
            calls_made: 0,
            stop: None,
            abandon_at: None,
            settled: false,
        }
    }

    pub(super) async fn run(mut self, request: Bytes, timeout: Duration) -> (Ending, Option<Stop>) {
        let ending = self.converse(request, timeout).await.unwrap_or_else(Ending::Fault);
        self.settled = true;
        (ending, self.stop.take())
    }

    async fn converse(&mut self, request: Bytes, timeout: Duration) -> Result<Ending, Fault> {
        // A shared sandbox makes a request wait for its turn.
        tokio::select! {
            biased;
            sent = self.executor.send(Frame::new(FrameKind::Request, request)) => sent?,
            () = self.canceller.cancelled() => {
                self.interrupt(Stop::Cancelled).await?;
                return Err(Fault::Interrupted);
            }
        }
        let mut clock = Clock::start(timeout, crate::config::duration(self.config.wall_timeout));
        let (mut slice_end, mut alarm) = (Instant::now() + TIME_SLICE, Alarm::default());
        loop {
            // A guest that always has a frame ready would starve timers and other tasks.
            let now = Instant::now();
            if now >= slice_end {
                tokio::task::yield_now().await;
                slice_end = Instant::now() + TIME_SLICE;
            }
            let wake_at = self.enforce_deadlines(&clock, now).await?;
            let patient = self.abandon_at.is_none();
            tokio::select! {
                biased;
                Some(finished) = self.running.next(), if !self.running.is_empty() => {
                    self.finish_call(finished).await?;
                }
                frame = self.executor.receive(), if self.running.len() < MAX_CONCURRENT_CALLS => {
                    let Frame { kind, call, body } = frame?;
                    match kind {
                        FrameKind::Stdout => self.capture.stdout(&body),
                        FrameKind::Stderr => self.capture.stderr(&body),
                        FrameKind::Display => self.capture.display(&body),
                        FrameKind::Call => {
                            clock.pause();
                            self.start_call(call, &body, &clock).await?;
                        }
                        FrameKind::Done => return Ok(Ending::Done(body)),
                        FrameKind::Failed => return Failure::parse(&body).map(Ending::Failed),
                        FrameKind::Request | FrameKind::Reply => return Err(broken_protocol()),
                    }
                }
                () = self.canceller.cancelled(), if patient => {}
                () = alarm.by(wake_at) => {}
            }
            if self.running.is_empty() {
                clock.resume();
            }
        }
    }

    /// Interrupts the kernel if its time is up. Returns when to look again.
    async fn enforce_deadlines(&mut self, clock: &Clock, now: Instant) -> Result<Instant, Fault> {
        if let Some(abandon_at) = self.abandon_at {
            return if now < abandon_at { Ok(abandon_at) } else { Err(Fault::Interrupted) };
        }
        let (deadline, limit) = clock.next_deadline();
        if self.canceller.is_cancelled() {
            self.interrupt(Stop::Cancelled).await
        } else if now >= deadline {
            self.interrupt(Stop::Timeout(limit)).await
        } else {
            Ok(deadline)
        }
    }

    async fn interrupt(&mut self, stop: Stop) -> Result<Instant, Fault> {
        self.executor.interrupt();
        self.stop_calls(stop).await?;
        Ok(*self.abandon_at.insert(Instant::now() + GRACE))
    }

    /// Ends the step at its tool calls, now and from now on. The first reason stands.
    async fn stop_calls(&mut self, stop: Stop) -> Result<(), Fault> {
        self.stop.get_or_insert(stop);
        self.running.clear();
        while let Some(&call) = self.awaiting_reply.last() {
            self.reply(call, Verdict::Stop, &Value::None).await?;
        }
        Ok(())
    }

    /// As [`stop_calls`](Self::stop_calls). A secondary thread cannot end the step by itself.
    async fn stop_at(&mut self, call: u32, stop: Stop) -> Result<(), Fault> {
        if call == 0 { self.stop_calls(stop).await } else { self.interrupt(stop).await.map(drop) }
    }

    async fn start_call(&mut self, call: u32, body: &Bytes, clock: &Clock) -> Result<(), Fault> {
        self.awaiting_reply.push(call);
        if self.stop.is_some() {
            return self.reply(call, Verdict::Stop, &Value::None).await;
        }
        let request = match parse_call(body, self.config.value_limit(), call != 0) {
            Ok(request) => request,
            Err(error) => return self.raise(call, error.into()).await,
        };
        let is_final_answer = request.name == FINAL_ANSWER;
        self.calls_made += 1;
        let spare = if is_final_answer { SPARE_ANSWERS } else { 0 };
        if self.calls_made > self.config.max_tool_calls.saturating_add(spare) {
            return self.stop_at(call, Stop::TooManyCalls).await;
        }
        let Some((tool, audit)) =
            self.audit.as_deref_mut().and_then(|audit| Some((audit.tool(&request.name)?, audit)))
        else {
            let message = format!("tool '{:.100}' is not available now", request.name);
            return self.raise(call, ToolError::new("NameError", message)).await;
        };
        let admission = tokio::select! {
            biased;
            admission = audit.admit(&request, &tool, &self.config.rules) => admission,
            // The next turn stops the step.
            () = self.canceller.cancelled() => return Ok(()),
            () = async { tokio::time::sleep_until(clock.next_deadline().0.into()).await } => return Ok(()),
        };
        let ticket = match admission {
            Admission::Run(ticket) => ticket,
            Admission::Block(reason) => {
                return self.reply(call, Verdict::Refuse, &reason.into()).await;
            }
            Admission::Stop(reason) => return self.stop_at(call, Stop::Guard(reason)).await,
        };
        let finished = move |result| Finished { call, ticket, is_final_answer, result };
        let mut pending = tool.call(request);
        let Some(result) = (&mut pending).now_or_never() else {
            self.running.push(pending.map(finished).boxed());
            return Ok(());
        };
        self.finish_call(finished(result)).await
    }

    async fn finish_call(&mut self, finished: Finished) -> Result<(), Fault> {
        let Finished { call, ticket, is_final_answer, result } = finished;
        if let Some(audit) = &mut self.audit {
            audit.settle(ticket, &result);
        }
        match result {
            Ok(answer) if is_final_answer => self.stop_at(call, Stop::FinalAnswer(answer)).await,
            // The next turn stops the step. Until then the code must not go on.
            _ if self.canceller.is_cancelled() => Ok(()),
            Ok(value) => match self.encode_reply(Verdict::Return, &value) {
                Ok(body) => self.send_reply(call, body).await,
                Err(error) => self.raise(call, error.into()).await,
            },
            Err(error) => self.raise(call, error).await,
        }
    }

    async fn raise(&mut self, call: u32, error: ToolError) -> Result<(), Fault> {
        let ToolError { type_name, builtin, message, args } = error;
        let parts = vec![type_name.into(), builtin.into(), message.into(), Value::Tuple(args)];
        self.reply(call, Verdict::Raise, &Value::Tuple(parts)).await
    }

    async fn reply(&mut self, call: u32, verdict: Verdict, value: &Value) -> Result<(), Fault> {
        let body = self.encode_reply(verdict, value);
        self.send_reply(call, body.map_err(|error| Fault::Crashed(error.to_string()))?).await
    }

    fn encode_reply(&self, verdict: Verdict, value: &Value) -> Result<Bytes, ValueError> {
        Encoder::tuple(&[&Value::Int(verdict as i64), value], self.config.value_limit())
    }

    async fn send_reply(&mut self, call: u32, body: Bytes) -> Result<(), Fault> {
        self.awaiting_reply.retain(|&each| each != call);
        self.executor.send(Frame { kind: FrameKind::Reply, call, body }).await
    }
}

impl Drop for Exchange<'_, '_> {
    /// The caller dropped the step's future, so nothing would enforce its deadline any more.
    fn drop(&mut self) {
        if !self.settled {
            self.executor.interrupt();
        }
    }
}

fn parse_call(body: &Bytes, limit: usize, concurrent: bool) -> Result<ToolCall, ValueError> {
    let malformed = || ValueError::Invalid("the tool call is malformed".into());
    let Value::Tuple(parts) = Value::decode_within(body, limit, 2)? else {
        return Err(malformed());
    };
    let Ok([Value::Str(name), Value::Tuple(args), Value::Dict(kwargs)]) =
        <[Value; 3]>::try_from(parts)
    else {
        return Err(malformed());
    };
    let named =
        |(key, value)| if let Value::Str(key) = key { Ok((key, value)) } else { Err(malformed()) };
    let kwargs = kwargs.into_iter().map(named).collect::<Result<_, _>>()?;
    Ok(ToolCall { name, args, kwargs, concurrent })
}

pub(super) fn broken_protocol() -> Fault {
    Fault::Crashed("it sent a message that makes no sense".into())
}
