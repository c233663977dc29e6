//! A program that a client runs in a sandbox. `kernels/pinfold_host/command.py` is the other side.
//!
//! It is a step of a kernel of its own, so it is confined and watched like any code, and runs
//! beside the sandbox's cells.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::error::{ApiError, Reply};
use super::hosted::Hosted;
use super::kernel::{HOME, Kernel};
use super::record::ContextRecord;
use crate::{Backend, Output, Tool, ToolError, Value};

const STEP: &str =
    "__import__('pinfold_host.command').command.run(command, started, next_input, next_signal)";
const QUEUED_INPUTS: usize = 16;

/// As E2B's API has it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

pub(super) enum Event<'a> {
    Started(u32),
    Stdout(&'a str),
    Stderr(&'a str),
    /// With its exit status, which is negative for a signal, or with what went wrong.
    Ended(&'a Reply<i64>),
}

/// Returns whether it wants more.
pub(super) type Listener = Box<dyn Fn(&Event<'_>) -> bool + Send>;

pub(super) struct Command {
    pub(super) program: Program,
    pub(super) tag: Option<String>,
    /// `None` if it has no stdin. An item of `None` closes it.
    pub(super) input: Option<mpsc::Sender<Option<Bytes>>>,
    pub(super) signals: mpsc::Sender<i32>,
    pub(super) listeners: Mutex<Vec<Listener>>,
}

/// A kernel that is taken for one command, and free again when this is dropped.
struct Shell(Arc<Hosted>, Arc<Kernel>);

impl Command {
    /// Returns the command, and the future that runs it to its end.
    pub(super) async fn prepare(
        hosted: Arc<Hosted>,
        program: Program,
        tag: Option<String>,
        has_stdin: bool,
    ) -> Reply<(Arc<Self>, impl Future<Output = ()> + Send + use<>)> {
        let ((input, inputs), (signal, signals)) = (mpsc::channel(QUEUED_INPUTS), mpsc::channel(4));
        let input = has_stdin.then_some(input);
        let command =
            Arc::new(Self { program, tag, input, signals: signal, listeners: Mutex::default() });
        let (shell, running) = (Shell::take(hosted).await?, Arc::clone(&command));
        let tools = [
            ("started", running.registration(&shell.0)),
            ("next_input", waiting_tool(inputs, |input: Option<Bytes>| input.into())),
            ("next_signal", waiting_tool(signals, Value::from)),
        ];
        Ok((command, async move {
            let status = running.run(&shell, tools).await;
            shell.0.commands.lock().retain(|_, each| !Arc::ptr_eq(each, &running));
            // Free before the client hears, whose next command may come at once.
            drop(shell);
            running.tell(&Event::Ended(&status));
            running.listeners.lock().clear();
        }))
    }

    async fn run(&self, Shell(hosted, kernel): &Shell, tools: [(&str, Tool); 3]) -> Reply<i64> {
        let mut turn = hosted.turn(kernel, &[]).await?;
        let stop = turn.stop.clone();
        let run = async {
            turn.sandbox.send_tools(tools).await?;
            turn.sandbox.send_variables([("command", self.describe(hosted))]).await?;
            let on_output = |output: Output<'_>| match output {
                Output::Stdout(text) => self.tell(&Event::Stdout(text)),
                Output::Stderr(text) => self.tell(&Event::Stderr(text)),
                Output::Display(_) => {}
            };
            turn.sandbox.run_streaming(STEP, on_output).await
        };
        let step = stop.run_until_cancelled(run).await.ok_or_else(|| hosted.stopped());
        // The tools hold the sandbox, and this command.
        if step.is_ok() {
            turn.sandbox.send_tools(Vec::<(String, Tool)>::new()).await.ok();
        }
        let step = step?.map_err(|error| {
            ApiError::invalid(
                error
                    .to_string()
                    .split_once("due to: ")
                    .map_or(error.to_string(), |(_, cause)| cause.into()),
            )
        })?;
        Ok(step.output.as_i64().unwrap_or(-1))
    }

    fn describe(&self, hosted: &Hosted) -> Value {
        let Program { cmd, args, envs, cwd } = &self.program;
        let is_local = hosted.config.backend == Backend::Local;
        // On Local, a login shell could only complain that it may not read the host's profile.
        let skipped = usize::from(is_local && args.first().is_some_and(|first| first == "-l"));
        let argv: Vec<_> = [cmd].into_iter().chain(&args[skipped..]).collect();
        Value::dict([
            ("argv", Value::from(argv)),
            ("env", Value::dict(envs)),
            ("cwd", cwd.as_deref().map(super::kernel::inside_home).into()),
            ("stdin", self.input.is_some().into()),
        ])
    }

    fn registration(self: &Arc<Self>, hosted: &Arc<Hosted>) -> Tool {
        let (command, hosted) = (Arc::clone(self), Arc::downgrade(hosted));
        let once = std::sync::Once::new();
        Tool::new(move |call| {
            let (pid,): (u32,) = call.parse(&["pid"])?;
            once.call_once(|| {
                hosted
                    .upgrade()
                    .map(|hosted| hosted.commands.lock().insert(pid, Arc::clone(&command)));
                command.tell(&Event::Started(pid));
            });
            Ok(Value::None)
        })
    }

    fn tell(&self, event: &Event<'_>) {
        self.listeners.lock().retain(|listener| listener(event));
    }
}

impl Shell {
    async fn take(hosted: Arc<Hosted>) -> Reply<Self> {
        let free = hosted.shells.lock().iter_mut().find(|(_, is_busy)| !is_busy).map(
            |(kernel, is_busy)| {
                *is_busy = true;
                Arc::clone(kernel)
            },
        );
        if let Some(kernel) = free {
            return Ok(Self(hosted, kernel));
        }
        // A command's waiting tools stop the step's clock, so the template's limit goes to the wall's.
        let mut config = hosted.config.clone();
        config.wall_timeout =
            config.timeout.into_iter().chain(config.wall_timeout).reduce(f64::min);
        (config.max_tool_calls, config.history_mb) = (1_000_000, 0);
        let kernel = hosted
            .start_kernel(ContextRecord { cwd: HOME.into(), ..Default::default() }, config)
            .await?;
        hosted.shells.lock().push((Arc::clone(&kernel), true));
        if let Some(fate) = hosted.fate() {
            kernel.close().await;
            return Err(fate.clone());
        }
        Ok(Self(hosted, kernel))
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        for (kernel, is_busy) in &mut *self.0.shells.lock() {
            *is_busy &= !Arc::ptr_eq(kernel, &self.1);
        }
    }
}

/// A tool that returns the next item of a queue, once there is one.
fn waiting_tool<T: Send + 'static>(queue: mpsc::Receiver<T>, convert: fn(T) -> Value) -> Tool {
    let queue = Arc::new(tokio::sync::Mutex::new(queue));
    Tool::new_async(move |_| {
        let queue = Arc::clone(&queue);
        async move {
            queue
                .lock()
                .await
                .recv()
                .await
                .map(convert)
                .ok_or_else(|| ToolError::new("OSError", "closed"))
        }
    })
}
