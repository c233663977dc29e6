//! Rust's results and errors as the classes in `pinfold._types`.

use pinfold::{CodeOutput, Display, Error, SandboxError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyType};

macro_rules! class {
    ($py:expr, $name:literal) => {{
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        CLASS.import($py, "pinfold._types", $name)?
    }};
}

pub(crate) fn code_output(
    step: CodeOutput,
    output: Bound<'_, PyAny>,
) -> PyResult<Bound<'_, PyAny>> {
    let py = output.py();
    let CodeOutput { logs, stderr, is_final_answer, state, duration, .. } = step;
    let displays = displays(py, &step.displays)?;
    class!(py, "CodeOutput").call1((
        output,
        logs,
        is_final_answer,
        stderr,
        displays,
        duration.as_secs_f64(),
        state.to_string(),
    ))
}

pub(crate) fn display<'py>(py: Python<'py>, display: &Display) -> PyResult<Bound<'py, PyAny>> {
    class!(py, "Display").call1((&display.mime, PyBytes::new(py, &display.data), &display.text))
}

fn displays<'py>(py: Python<'py>, displays: &[Display]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    displays.iter().map(|each| display(py, each)).collect()
}

pub(crate) fn exception(py: Python<'_>, error: impl Into<Error>) -> PyErr {
    let instance = |error| match error {
        Error::Interpreter(error) => class!(py, "InterpreterError").call1((
            error.message,
            error.kind.to_string(),
            error.state.to_string(),
            error.type_name,
            error.traceback,
            error.logs,
            error.stderr,
            displays(py, &error.displays)?,
        )),
        Error::Sandbox(error) => class!(py, "SandboxError").call1((error.to_string(),)),
    };
    instance(error.into()).map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn refusal(py: Python<'_>, problem: impl Into<String>) -> PyErr {
    exception(py, SandboxError::Config(problem.into()))
}
