//! A sandbox's future, driven from Python: by blocking the thread, or from an event loop.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pinfold::PerProcess;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::core::Shared;
use crate::tools::{Event, Inbox, PendingCall};
use crate::types;

/// How often a blocked caller looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);

static RUNTIME: PerProcess<std::io::Result<Runtime>> = PerProcess::new(|| {
    tokio::runtime::Builder::new_multi_thread().thread_name("pinfold-io").enable_all().build()
});

/// Makes the operation's result, once the GIL is held again.
pub(crate) type Finish =
    Box<dyn for<'py> FnOnce(Python<'py>) -> PyResult<Bound<'py, PyAny>> + Send>;

enum Stage {
    Here(BoxFuture<'static, Finish>),
    /// On the runtime's threads, which give it back when it is done or needs Python.
    Away(JoinHandle<Stage>),
    Done(Finish),
    Gone,
}

#[pyclass(module = "pinfold._native")]
pub(crate) struct Operation {
    /// The mutex is never locked: it only makes the class `Sync`.
    stage: parking_lot::Mutex<Stage>,
    inbox: Arc<Inbox>,
    shared: Arc<Shared>,
    on_output: Option<Py<PyAny>>,
    runtime: &'static Runtime,
}

impl Operation {
    pub(crate) fn new(
        job: BoxFuture<'static, Finish>,
        inbox: Arc<Inbox>,
        shared: Arc<Shared>,
        on_output: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let runtime =
            RUNTIME.get().as_ref().map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(Self { stage: Stage::Here(job).into(), inbox, shared, on_output, runtime })
    }

    /// Passes on output up to the next tool call.
    fn next_call(&self, py: Python<'_>) -> PyResult<Option<PendingCall>> {
        loop {
            let Some(event) = self.inbox.lock().pop_front() else { return Ok(None) };
            let (stream, content) = match event {
                Event::Call { function, call, reply } => {
                    match PendingCall::new(py, &self.shared, function, call, reply) {
                        Some(call) => return Ok(Some(call)),
                        None => continue,
                    }
                }
                Event::Step(on_step, step) => {
                    on_step.call1(py, (crate::history::step(py, &step)?,))?;
                    continue;
                }
                Event::Text { stream, text } => (stream, text.into_bound_py_any(py)?),
                Event::Display(display) => ("display", types::display(py, &display)?),
            };
            if let Some(on_output) = &self.on_output {
                on_output.call1(py, (stream, content))?;
            }
        }
    }
}

impl Stage {
    /// Ready when the job is done, or has something for Python to do.
    fn poll(&mut self, inbox: &Inbox, context: &mut Context<'_>) -> Poll<()> {
        match self {
            Self::Here(job) => match job.poll_unpin(context) {
                Poll::Ready(finish) => *self = Self::Done(finish),
                Poll::Pending if inbox.lock().is_empty() => return Poll::Pending,
                Poll::Pending => {}
            },
            Self::Away(task) => {
                *self = std::task::ready!(task.poll_unpin(context)).unwrap_or(Self::Gone);
            }
            Self::Done(_) | Self::Gone => {}
        }
        Poll::Ready(())
    }
}

#[pymethods]
impl Operation {
    /// Blocks until the operation is done, and returns `None`. Plain tools are run on the way. A
    /// call that needs more is returned, with the tool's awaitable if it has made one.
    fn wait<'py>(
        &mut self,
        py: Python<'py>,
    ) -> PyResult<Option<(PendingCall, Option<Bound<'py, PyAny>>)>> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            while let Some(call) = self.next_call(py)? {
                if call.concurrent {
                    return Ok(Some((call, None)));
                } else if let Some(awaitable) = call.invoke(py)? {
                    return Ok(Some((call, Some(awaitable))));
                }
            }
            if self.done() {
                return Ok(None);
            }
            py.check_signals()?;
            let (stage, inbox, runtime) = (self.stage.get_mut(), &self.inbox, self.runtime);
            py.detach(|| {
                let _context = runtime.enter();
                let until = Instant::now() + SIGNAL_INTERVAL;
                while stage.poll(inbox, &mut Context::from_waker(&waker)).is_pending() {
                    let Some(left) = until.checked_duration_since(Instant::now()) else { break };
                    thread::park_timeout(left);
                }
            });
        }
    }

    /// Makes progress without blocking, and returns the next tool call if there is one. If there
    /// is none and it is not done, `wake` will be called from some thread.
    ///
    /// A short step runs right here, since changing threads costs more than it does. A longer one
    /// moves to the runtime, so that the event loop stays responsive.
    fn advance(&mut self, py: Python<'_>, wake: Py<PyAny>) -> PyResult<Option<PendingCall>> {
        let waker = Waker::from(Arc::new(CallPython(wake)));
        let (stage, inbox, runtime) = (self.stage.get_mut(), &self.inbox, self.runtime);
        let ready = py.detach(|| {
            let _context = runtime.enter();
            if let Stage::Here(_) = stage
                && stage.poll(inbox, &mut Context::from_waker(Waker::noop())).is_pending()
            {
                let (mut job, inbox) = (std::mem::replace(stage, Stage::Gone), Arc::clone(inbox));
                *stage = Stage::Away(runtime.spawn(async move {
                    poll_fn(|context| job.poll(&inbox, context)).await;
                    job
                }));
            }
            !matches!(stage, Stage::Away(_))
                || stage.poll(inbox, &mut Context::from_waker(&waker)).is_ready()
        });
        if !ready {
            return Ok(None);
        }
        let call = self.next_call(py)?;
        if call.is_none() && !self.done() {
            waker.wake();
        }
        Ok(call)
    }

    fn done(&mut self) -> bool {
        matches!(self.stage.get_mut(), Stage::Done(_) | Stage::Gone) && self.inbox.lock().is_empty()
    }

    /// The result, or the exception, of an operation that is done.
    fn result<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match std::mem::replace(self.stage.get_mut(), Stage::Gone) {
            Stage::Done(finish) => finish(py),
            _ => Err(types::refusal(py, "the operation has no result")),
        }
    }

    /// Stops a running step, which then still has to be driven to its end. Anything else is dropped.
    fn cancel(&mut self, py: Python<'_>) {
        self.on_output = None;
        if self.shared.is_serving(&self.inbox) {
            self.shared.cancel();
        } else {
            self.abandon(py);
        }
    }

    fn abandon(&mut self, py: Python<'_>) {
        let stage = std::mem::replace(self.stage.get_mut(), Stage::Gone);
        py.detach(|| {
            let _context = self.runtime.enter();
            if let Stage::Away(task) = &stage {
                task.abort();
            }
            drop(stage);
        });
        self.inbox.lock().clear();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

struct CallPython(Py<PyAny>);

impl Wake for CallPython {
    fn wake(self: Arc<Self>) {
        // It fails only if the loop has closed, and then nobody is waiting.
        Python::try_attach(|py| self.0.call0(py).map(drop).ok());
    }
}
