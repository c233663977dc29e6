//! One sandbox, whose methods each return an [`Operation`] for Python to drive.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use pinfold::{
    Canceller, Config, Output, Sandbox, SandboxBuilder, SandboxError, Saved, Tool, Unsaveable,
    Value, Workspace,
};
use pyo3::exceptions::{PyException, PyRecursionError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use tokio::sync::OwnedMutexGuard;

use crate::convert::{to_python, to_value};
use crate::guard;
use crate::history::History;
use crate::operation::{Finish, Operation};
use crate::tools::{self, CurrentInbox, Event, Inbox};
use crate::types::{self, exception};

pub(crate) const REENTRY: &str = "a tool cannot use the sandbox that called it, except for its files; \
    give the tool, or the sub-agent, a sandbox of its own";
/// Those whose values cross as data, if both sides have them.
pub(crate) const LIBRARIES: [&str; 3] = ["numpy", "pandas", "PIL"];
const PATIENCE: Duration = Duration::from_secs(10);

type Slot = Arc<tokio::sync::Mutex<Option<Sandbox>>>;
/// Each with its name, its documentation and what `signature_of` says.
type Tools = Vec<(String, Py<PyAny>, Option<String>, (Vec<String>, bool))>;
/// The tools, the guard and the callback after each step.
type Hooks = (Tools, Option<Py<PyAny>>, Option<Py<PyAny>>);
/// The backend's name, the reason for it, the sandbox's id and its history.
type Facts = (&'static str, String, Option<String>, History);

#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct Core {
    config: Config,
    shared: Arc<Shared>,
    /// Operations queue for it.
    sandbox: Slot,
    process: u32,
}

/// What an operation needs while it does not have the sandbox.
pub(crate) struct Shared {
    /// A `pinfold._boundary.Boundary`.
    pub(crate) boundary: Py<PyAny>,
    pub(crate) split_result: Py<PyAny>,
    pub(crate) value_limit: usize,
    /// The libraries whose values this process could not build.
    host_lacks: Vec<String>,
    /// When the synchronous tool that is running now was called.
    pub(crate) blocking_call: parking_lot::Mutex<Option<Instant>>,
    /// The running step's final answer, which stays on the host just as it is.
    pub(crate) answer: parking_lot::Mutex<Option<Py<PyAny>>>,
    /// The tools and callbacks that the sandbox holds, for the garbage collector to find.
    callables: parking_lot::Mutex<Vec<Weak<Py<PyAny>>>>,
    current: Arc<CurrentInbox>,
    started: OnceLock<(Canceller, Arc<dyn Workspace>)>,
}

impl Shared {
    pub(crate) fn cancel(&self) {
        if let Some((canceller, _)) = self.started.get() {
            canceller.cancel();
        }
    }

    /// A tool that uses its own sandbox from another thread would wait for itself. That cannot be
    /// told from a second caller, so neither waits long for one call of a blocking tool.
    async fn wait_for_turn(
        &self,
        sandbox: Slot,
    ) -> Result<OwnedMutexGuard<Option<Sandbox>>, SandboxError> {
        let mut turn = std::pin::pin!(sandbox.lock_owned());
        if let Some(turn) = (&mut turn).now_or_never() {
            return Ok(turn);
        }
        loop {
            let blocking_call = *self.blocking_call.lock();
            match tokio::time::timeout(PATIENCE, &mut turn).await {
                Ok(turn) => return Ok(turn),
                Err(_)
                    if blocking_call.is_some() && blocking_call == *self.blocking_call.lock() =>
                {
                    return Err(SandboxError::Config(format!(
                        "the sandbox has waited for one tool call for {PATIENCE:?}; {REENTRY}"
                    )));
                }
                Err(_) => {}
            }
        }
    }

    /// Puts a started sandbox in its slot.
    async fn settle(&self, sandbox: Sandbox, slot: &Slot) -> Facts {
        self.started.get_or_init(|| (sandbox.canceller(), sandbox.workspace()));
        let (id, history) = (sandbox.id().map(String::from), History(sandbox.history()));
        let facts = (sandbox.backend(), sandbox.backend_reason().to_owned(), id, history);
        *slot.lock().await = Some(sandbox);
        facts
    }

    fn hold(&self, callable: Py<PyAny>) -> Arc<Py<PyAny>> {
        let (callable, mut callables) = (Arc::new(callable), self.callables.lock());
        callables.retain(|each| each.strong_count() > 0);
        callables.push(Arc::downgrade(&callable));
        callable
    }

    pub(crate) fn is_serving(&self, inbox: &Arc<Inbox>) -> bool {
        self.current.lock().as_ref().is_some_and(|current| Arc::ptr_eq(current, inbox))
    }
}

/// An operation's exclusive use of the sandbox.
struct Turn {
    slot: OwnedMutexGuard<Option<Sandbox>>,
    inbox: Arc<Inbox>,
    shared: Arc<Shared>,
}

impl Turn {
    fn sandbox(&mut self) -> Result<&mut Sandbox, SandboxError> {
        self.slot.as_mut().ok_or(SandboxError::Closed)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.shared.current.lock() = None;
    }
}

#[pymethods]
impl Core {
    #[new]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts an owned path")]
    fn new(
        boundary: Bound<'_, PyAny>,
        file: Option<PathBuf>,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let py = boundary.py();
        let settings =
            to_value(settings, &boundary.getattr(intern!(py, "split_setting"))?, usize::MAX)?;
        let serde_json::Value::Object(settings) = (&settings).into() else {
            unreachable!("a dict is an object")
        };
        let config =
            Config::load(file.as_deref(), settings).map_err(|error| exception(py, error))?;
        Self::with_config(boundary, config)
    }

    /// Lets a sandbox be collected whose tools are methods of its owner.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // An operation that is under way has these references too.
        if Arc::strong_count(&self.shared) > 1 {
            return Ok(());
        }
        visit.call(&self.shared.boundary)?;
        visit.call(&self.shared.split_result)?;
        let callables = self.shared.callables.lock();
        callables.iter().filter_map(Weak::upgrade).try_for_each(|each| visit.call(&*each))
    }

    /// A core with the same settings, for a fork to go into.
    fn twin(&self, boundary: Bound<'_, PyAny>) -> PyResult<Self> {
        Self::with_config(boundary, self.config.clone())
    }

    #[getter]
    fn packages(&self) -> Vec<String> {
        self.config.packages.clone()
    }

    /// From the file `saved`, if there is one. Its result also has the libraries that it lacks.
    fn start(&self, py: Python<'_>, hooks: Hooks, saved: Option<PathBuf>) -> PyResult<Operation> {
        let (builder, (tools, guard, on_step)) = (SandboxBuilder::new(self.config.clone()), hooks);
        let mut builder =
            self.tools(tools).fold(builder, |builder, (name, tool)| builder.tool(name, tool));
        let (slot, shared) = (Arc::clone(&self.sandbox), Arc::clone(&self.shared));
        let attach_hooks = self.hooks(guard, on_step);
        let start = async move {
            if let Some(path) = saved {
                builder = builder.resume(Saved::read(path).await?);
            }
            let mut sandbox = builder.start().await?;
            attach_hooks(&mut sandbox);
            let absent = absent_libraries(&mut sandbox).await?;
            Ok((shared.settle(sandbox, &slot).await, absent))
        };
        self.operation(py, start.map(|outcome| finish(outcome, plain)), Arc::default(), None)
    }

    /// Starts `twin` as a fork of this one.
    fn fork(&self, py: Python<'_>, twin: &Self, hooks: Hooks, skip: bool) -> PyResult<Operation> {
        // Its tools must report to its own operations, and not to its parent's.
        let (tools, attach_hooks): (Vec<_>, _) =
            (twin.tools(hooks.0).collect(), twin.hooks(hooks.1, hooks.2));
        let (slot, shared) = (Arc::clone(&twin.sandbox), Arc::clone(&twin.shared));
        let fork = async move |mut turn: Turn| {
            let mut sandbox = turn.sandbox()?.fork_with(Unsaveable::skip_if(skip)).await?;
            attach_hooks(&mut sandbox);
            sandbox.send_tools(tools).await?;
            Ok(shared.settle(sandbox, &slot).await)
        };
        self.in_turn(py, None, fork, plain)
    }

    /// Its result is what was skipped.
    fn save(&self, py: Python<'_>, path: PathBuf, skip: bool) -> PyResult<Operation> {
        let save = async move |mut turn: Turn| {
            let saved = turn.sandbox()?.snapshot(Unsaveable::skip_if(skip)).await?;
            saved.write(path).await?;
            Ok(saved.skipped().clone())
        };
        self.in_turn(py, None, save, plain)
    }

    fn run(
        &self,
        py: Python<'_>,
        code: String,
        on_output: Option<Py<PyAny>>,
    ) -> PyResult<Operation> {
        let (streaming, shared) = (on_output.is_some(), Arc::clone(&self.shared));
        let run = async move |mut turn: Turn| {
            let inbox = Arc::clone(&turn.inbox);
            turn.shared.answer.lock().take();
            let forward = |output: Output<'_>| {
                inbox.lock().push_back(match output {
                    Output::Stdout(text) => Event::Text { stream: "stdout", text: text.into() },
                    Output::Stderr(text) => Event::Text { stream: "stderr", text: text.into() },
                    Output::Display(display) => Event::Display(display.clone()),
                });
            };
            let step = if streaming {
                turn.sandbox()?.run_streaming(&code, forward).await?
            } else {
                turn.sandbox()?.run(&code).await?
            };
            let answer = turn.shared.answer.lock().take().filter(|_| step.is_final_answer);
            let shared = Arc::clone(&turn.shared);
            Ok((turn.sandbox()?.make_readable(step, &shared.host_lacks).await?, answer))
        };
        self.in_turn(py, on_output, run, move |py, (mut step, answer)| {
            let boundary = shared.boundary.bind(py);
            let output = std::mem::take(&mut step.output);
            let output = answer
                .map_or_else(|| to_python(output, boundary), |answer| Ok(answer.into_bound(py)));
            let output = output.or_else(|error| {
                if error.is_instance_of::<PyException>(py) {
                    boundary.call_method1("unbuildable", (error,))
                } else {
                    Err(error)
                }
            });
            types::code_output(step, output?)
        })
    }

    fn send_tools(&self, py: Python<'_>, tools: Tools) -> PyResult<Operation> {
        let tools: Vec<_> = self.tools(tools).collect();
        self.in_turn(
            py,
            None,
            async |mut turn: Turn| turn.sandbox()?.send_tools(tools).await,
            nothing,
        )
    }

    /// With `again`, as `Sandbox::resend_variables`.
    fn send_variables(&self, variables: &Bound<'_, PyDict>, again: bool) -> PyResult<Operation> {
        let py = variables.py();
        let variables = variables.iter().collect::<Vec<_>>().into_iter().map(|(name, value)| {
            let name: String = name.extract()?;
            let converted = self.variable(&value);
            converted
                .map_err(|error| {
                    types::refusal(py, format!("variable `{name}` cannot be sent: {error}"))
                })
                .map(|value| (name, value))
        });
        let variables = variables.collect::<PyResult<Vec<_>>>()?;
        let send = async move |mut turn: Turn| {
            if again {
                turn.sandbox()?.resend_variables(variables).await
            } else {
                turn.sandbox()?.send_variables(variables).await
            }
        };
        self.in_turn(py, None, send, nothing)
    }

    fn get_variable(&self, py: Python<'_>, name: String) -> PyResult<Operation> {
        let (shared, problem) =
            (Arc::clone(&self.shared), format!("variable `{name}` cannot be built on the host"));
        let get = async move |mut turn: Turn| turn.sandbox()?.get_variable(&name).await;
        self.in_turn(py, None, get, move |py, value| {
            to_python(value, shared.boundary.bind(py))
                .map_err(|error| types::refusal(py, format!("{problem}: {error}")))
        })
    }

    fn delete_variable(&self, py: Python<'_>, name: String) -> PyResult<Operation> {
        self.in_turn(
            py,
            None,
            async move |mut turn: Turn| turn.sandbox()?.delete_variable(&name).await,
            nothing,
        )
    }

    fn variable_names(&self, py: Python<'_>) -> PyResult<Operation> {
        self.in_turn(py, None, async |mut turn: Turn| turn.sandbox()?.variable_names().await, plain)
    }

    /// Its result is the libraries that the sandbox still lacks.
    fn install_packages(&self, py: Python<'_>, requirements: Vec<String>) -> PyResult<Operation> {
        let install = async |mut turn: Turn| {
            let sandbox = turn.sandbox()?;
            sandbox.install_packages(requirements).await?;
            absent_libraries(sandbox).await
        };
        self.in_turn(py, None, install, plain)
    }

    fn missing_modules(&self, py: Python<'_>, modules: Vec<String>) -> PyResult<Operation> {
        self.in_turn(
            py,
            None,
            async |mut turn: Turn| turn.sandbox()?.missing_modules(modules).await,
            plain,
        )
    }

    fn read_file(&self, py: Python<'_>, path: String) -> PyResult<Operation> {
        let read = async move |workspace: Arc<dyn Workspace>| workspace.read_file(&path).await;
        self.on_files(py, read, |py, data| Ok(PyBytes::new(py, &data).into_any()))
    }

    fn write_file(
        &self,
        py: Python<'_>,
        path: String,
        data: pyo3::pybacked::PyBackedBytes,
    ) -> PyResult<Operation> {
        self.on_files(
            py,
            async move |workspace: Arc<dyn Workspace>| workspace.write_file(&path, &data).await,
            nothing,
        )
    }

    fn list_files(&self, py: Python<'_>, path: String) -> PyResult<Operation> {
        self.on_files(
            py,
            async move |workspace: Arc<dyn Workspace>| workspace.list_files(&path).await,
            plain,
        )
    }

    fn cancel(&self) {
        self.shared.cancel();
    }

    /// `None` in a forked child, to which the sandbox does not belong.
    fn cleanup(&self, py: Python<'_>) -> PyResult<Option<Operation>> {
        let cleanup = async |mut turn: Turn| match turn.slot.take() {
            Some(mut sandbox) => sandbox.cleanup().await,
            None => Ok(()),
        };
        self.shared.cancel();
        (self.process == std::process::id())
            .then(|| self.in_turn(py, None, cleanup, nothing))
            .transpose()
    }
}

impl Core {
    fn with_config(boundary: Bound<'_, PyAny>, config: Config) -> PyResult<Self> {
        let py = boundary.py();
        boundary.setattr(intern!(py, "allow_pickle"), config.allow_pickle)?;
        let shared = Shared {
            split_result: boundary.getattr(intern!(py, "split_result"))?.unbind(),
            host_lacks: boundary.call_method0(intern!(py, "host_lacks"))?.extract()?,
            boundary: boundary.unbind(),
            value_limit: config.value_limit(),
            blocking_call: None.into(),
            answer: None.into(),
            callables: Vec::new().into(),
            current: Arc::default(),
            started: OnceLock::new(),
        };
        Ok(Self {
            config,
            shared: Arc::new(shared),
            sandbox: Arc::default(),
            process: std::process::id(),
        })
    }

    fn tools(&self, tools: Tools) -> impl Iterator<Item = (String, Tool)> {
        let shared = &self.shared;
        tools.into_iter().map(|(name, function, doc, (parameters, is_smolagents))| {
            let tool = tools::tool(shared.hold(function), Arc::clone(&shared.current));
            let tool = if is_smolagents { tool.with_dict_as_keywords() } else { tool };
            let tool = tool.with_parameters(parameters);
            (name, doc.into_iter().fold(tool, Tool::with_doc))
        })
    }

    /// Returns what gives a sandbox this core's guard and its callback.
    fn hooks(
        &self,
        guard: Option<Py<PyAny>>,
        on_step: Option<Py<PyAny>>,
    ) -> impl FnOnce(&mut Sandbox) + use<> {
        let current = Arc::clone(&self.shared.current);
        let [guard, on_step] = [guard, on_step].map(|each| Some(self.shared.hold(each?)));
        move |sandbox| {
            if let Some(judge) = guard {
                sandbox.set_guard(guard::guard(tools::tool(judge, Arc::clone(&current))));
            }
            if let Some(on_step) = on_step {
                sandbox.set_on_step(move |step| {
                    if let Some(inbox) = &*current.lock() {
                        inbox
                            .lock()
                            .push_back(Event::Step(Arc::clone(&on_step), step.clone().into()));
                    }
                });
            }
        }
    }

    fn variable(&self, object: &Bound<'_, PyAny>) -> PyResult<Value> {
        let (boundary, limit) = (self.shared.boundary.bind(object.py()), self.shared.value_limit);
        match to_value(object, &boundary.getattr("split_variable")?, limit) {
            // A pickle can hold what contains itself.
            Err(error) if error.is_instance_of::<PyRecursionError>(object.py()) => to_value(
                &boundary.call_method1("pickled", (object,))?,
                &boundary.getattr("split_variable")?,
                limit,
            ),
            converted => converted,
        }
    }

    /// An operation that waits for the sandbox, does `work` with it and `convert`s the result.
    fn in_turn<T: Send + 'static, F: Future<Output = pinfold::Result<T>> + Send>(
        &self,
        py: Python<'_>,
        on_output: Option<Py<PyAny>>,
        work: impl FnOnce(Turn) -> F + Send + 'static,
        convert: impl for<'py> FnOnce(Python<'py>, T) -> PyResult<Bound<'py, PyAny>> + Send + 'static,
    ) -> PyResult<Operation> {
        let (sandbox, shared, inbox) =
            (Arc::clone(&self.sandbox), Arc::clone(&self.shared), Arc::<Inbox>::default());
        let own_inbox = Arc::clone(&inbox);
        let job = async move {
            let slot = match shared.wait_for_turn(sandbox).await {
                Ok(slot) => slot,
                Err(error) => return finish(Err(error.into()), convert),
            };
            *shared.current.lock() = Some(Arc::clone(&inbox));
            finish(work(Turn { slot, inbox, shared }).await, convert)
        };
        self.operation(py, job, own_inbox, on_output)
    }

    /// Files need no turn, so they can be used during a step.
    fn on_files<T: Send + 'static, F: Future<Output = std::io::Result<T>> + Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Arc<dyn Workspace>) -> F,
        convert: impl for<'py> FnOnce(Python<'py>, T) -> PyResult<Bound<'py, PyAny>> + Send + 'static,
    ) -> PyResult<Operation> {
        let (_, workspace) =
            self.shared.started.get().ok_or_else(|| exception(py, SandboxError::Closed))?;
        let job = work(Arc::clone(workspace))
            .map(|outcome| -> Finish { Box::new(|py| convert(py, outcome?)) });
        self.operation(py, job, Arc::default(), None)
    }

    fn operation(
        &self,
        py: Python<'_>,
        job: impl Future<Output = Finish> + Send + 'static,
        inbox: Arc<Inbox>,
        on_output: Option<Py<PyAny>>,
    ) -> PyResult<Operation> {
        if self.process != std::process::id() {
            return Err(exception(py, SandboxError::Forked));
        }
        Operation::new(job.boxed(), inbox, Arc::clone(&self.shared), on_output)
    }
}

/// Their values are sent as handles instead.
async fn absent_libraries(sandbox: &mut Sandbox) -> pinfold::Result<Vec<String>> {
    let libraries = LIBRARIES.map(String::from);
    if sandbox.takes_native_packages() {
        sandbox.missing_modules(libraries).await
    } else {
        Ok(libraries.into())
    }
}

fn finish<T: Send + 'static>(
    outcome: pinfold::Result<T>,
    convert: impl for<'py> FnOnce(Python<'py>, T) -> PyResult<Bound<'py, PyAny>> + Send + 'static,
) -> Finish {
    Box::new(|py| convert(py, outcome.map_err(|error| exception(py, error))?))
}

fn plain<T: for<'py> IntoPyObject<'py>>(py: Python<'_>, value: T) -> PyResult<Bound<'_, PyAny>> {
    value.into_bound_py_any(py)
}

#[expect(clippy::unnecessary_wraps, reason = "it is passed where conversions may fail")]
fn nothing(py: Python<'_>, (): ()) -> PyResult<Bound<'_, PyAny>> {
    Ok(py.None().into_bound(py))
}
