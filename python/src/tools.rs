//! Hands tool calls and streamed output to the thread that drives the step.
//!
//! Python code never runs inside a poll. It runs on the caller's own thread and stack, with the
//! caller's context variables, where it is free to block or to start another sandbox.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use pinfold::{Display, StepRecord, Tool, ToolCall, ToolError, ToolResult, Value};
use pyo3::exceptions::{PyException, PyRecursionError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tokio::sync::oneshot;

use crate::convert::{to_python, to_value};
use crate::core::Shared;

/// More than the history keeps of a value.
const RECORDED_ANSWER: usize = 16 << 10;

/// What one operation has for Python to do.
pub(crate) type Inbox = Mutex<VecDeque<Event>>;
/// The inbox of the operation that has the sandbox.
pub(crate) type CurrentInbox = Mutex<Option<Arc<Inbox>>>;

pub(crate) enum Event {
    Call { function: Arc<Py<PyAny>>, call: ToolCall, reply: oneshot::Sender<ToolResult> },
    Text { stream: &'static str, text: String },
    Display(Display),
    Step(Arc<Py<PyAny>>, Box<StepRecord>),
}

pub(crate) fn tool(function: Arc<Py<PyAny>>, current: Arc<CurrentInbox>) -> Tool {
    Tool::new_async(move |call| {
        let (reply, outcome) = oneshot::channel();
        if let Some(inbox) = &*current.lock() {
            inbox.lock().push_back(Event::Call { function: Arc::clone(&function), call, reply });
        }
        async {
            outcome
                .await
                .unwrap_or_else(|_| Err(ToolError::new("RuntimeError", "the tool was abandoned")))
        }
    })
}

/// A tool call that has not been answered yet.
#[pyclass(frozen, module = "pinfold._native")]
pub(crate) struct PendingCall {
    function: Arc<Py<PyAny>>,
    args: Py<PyTuple>,
    kwargs: Option<Py<PyDict>>,
    /// Whether a secondary thread of the sandbox made it.
    #[pyo3(get)]
    pub(crate) concurrent: bool,
    is_final_answer: bool,
    reply: Mutex<Option<oneshot::Sender<ToolResult>>>,
    shared: Arc<Shared>,
}

impl PendingCall {
    /// `None` if the call needs no more attention.
    pub(crate) fn new(
        py: Python<'_>,
        shared: &Arc<Shared>,
        function: Arc<Py<PyAny>>,
        call: ToolCall,
        reply: oneshot::Sender<ToolResult>,
    ) -> Option<Self> {
        // The step has been stopped since it asked.
        if reply.is_closed() {
            return None;
        }
        let ToolCall { name, args, kwargs, concurrent, .. } = call;
        let boundary = shared.boundary.bind(py);
        let arguments = || {
            let args = to_python(Value::Tuple(args), boundary)?.cast_into::<PyTuple>()?;
            let kwargs = (!kwargs.is_empty())
                .then(|| to_python(Value::dict(kwargs), boundary))
                .transpose()?;
            PyResult::Ok((
                args.unbind(),
                kwargs.map(Bound::cast_into).transpose()?.map(Bound::unbind),
            ))
        };
        match arguments() {
            Ok((args, kwargs)) => Some(Self {
                function,
                args,
                kwargs,
                concurrent,
                is_final_answer: name == "final_answer",
                reply: Mutex::new(Some(reply)),
                shared: Arc::clone(shared),
            }),
            Err(error) => {
                let problem = format!("the host cannot take this value: {}", error.value(py));
                reply.send(Err(ToolError::new("TypeError", problem))).ok();
                None
            }
        }
    }

    fn convert(&self, result: &Bound<'_, PyAny>) -> PyResult<Value> {
        let py = result.py();
        let boundary = self.shared.boundary.bind(py);
        if self.is_final_answer {
            // The caller gets the object itself, so this is only for the history.
            let describe = boundary.getattr(intern!(py, "split_for_history"))?;
            return to_value(result, &describe, RECORDED_ANSWER).or_else(|_| {
                Ok(describe.call1((result,))?.get_item(1)?.extract::<String>()?.into())
            });
        }
        let convert =
            |object| to_value(object, self.shared.split_result.bind(py), self.shared.value_limit);
        match convert(result) {
            Err(error) if error.is_instance_of::<PyRecursionError>(py) => {
                convert(&boundary.call_method1("handle", (result,))?)
            }
            converted => converted,
        }
    }

    fn answer(&self, result: ToolResult) {
        if let Some(reply) = self.reply.lock().take() {
            reply.send(result).ok();
        }
    }
}

#[pymethods]
impl PendingCall {
    /// Calls the tool, and answers with its outcome. An awaitable is returned instead, for the
    /// caller to await and then [`resolve`](Self::resolve) or [`reject`](Self::reject).
    pub(crate) fn invoke<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let kwargs = self.kwargs.as_ref().map(|kwargs| kwargs.bind(py));
        *self.shared.blocking_call.lock() = Some(Instant::now());
        let outcome = self.function.bind(py).call(self.args.bind(py), kwargs);
        *self.shared.blocking_call.lock() = None;
        match outcome {
            Ok(result) if is_awaitable(&result)? => Ok(Some(result)),
            Ok(result) => self.resolve(&result).map(|()| None),
            Err(error) => self.reject(error.into_value(py).bind(py)).map(|()| None),
        }
    }

    fn resolve(&self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        match self.convert(result) {
            Ok(value) => {
                let is_awaited = self.reply.lock().as_ref().is_some_and(|reply| !reply.is_closed());
                if self.is_final_answer && is_awaited {
                    self.shared.answer.lock().get_or_insert_with(|| result.clone().unbind());
                }
                self.answer(Ok(value));
            }
            Err(error) => self.reject(error.into_value(result.py()).bind(result.py()))?,
        }
        Ok(())
    }

    /// Raises the exception in the sandbox. One such as `KeyboardInterrupt` is raised here instead.
    fn reject(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = error.py();
        if !error.is_instance_of::<PyException>() {
            self.shared.cancel();
            return Err(PyErr::from_value(error.clone()));
        }
        let described = self.shared.boundary.bind(py).call_method1("describe", (error,))?;
        let (type_name, builtin, message, args): (_, _, _, Bound<'_, PyAny>) =
            described.extract()?;
        let args = match to_value(&args, self.shared.split_result.bind(py), self.shared.value_limit)
        {
            Ok(Value::Tuple(args)) => args,
            _ => Vec::new(),
        };
        self.answer(Err(ToolError { type_name, builtin, message, args }));
        Ok(())
    }
}

fn is_awaitable(result: &Bound<'_, PyAny>) -> PyResult<bool> {
    // Looking for an attribute that is missing raises an exception, which is slow.
    let is_data = result.is_none()
        || result.is_exact_instance_of::<PyString>()
        || result.is_exact_instance_of::<PyInt>()
        || result.is_exact_instance_of::<PyFloat>()
        || result.is_exact_instance_of::<PyList>()
        || result.is_exact_instance_of::<PyDict>();
    Ok(!is_data && result.get_type().hasattr(intern!(result.py(), "__await__"))?)
}
