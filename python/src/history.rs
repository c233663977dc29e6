//! `Sandbox.history`.

use std::path::PathBuf;

use pinfold::{Detail, StepRecord};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList};

/// A sandbox's most recent steps, oldest first.
#[pyclass(frozen, sequence, module = "pinfold")]
pub(crate) struct History(pub(crate) pinfold::History);

#[pymethods]
impl History {
    /// How many older steps have been dropped to make room.
    #[getter]
    fn dropped(&self) -> u64 {
        self.0.dropped()
    }

    /// One JSON object. The brief form has each step's outcome, timing and tools' names.
    #[pyo3(signature = (*, brief = false))]
    fn to_json(&self, brief: bool) -> String {
        self.0.to_json(if brief { Detail::Brief } else { Detail::Full })
    }

    /// Writes the full form to a file, for `pinfold replay`.
    fn save(&self, path: PathBuf) -> PyResult<()> {
        Ok(self.0.save(path)?)
    }

    /// All the code as one script. What failed or was undone is there as comments.
    fn script(&self) -> String {
        self.0.script()
    }

    /// Forgets the steps. The variables stay, and so does what the rules have seen.
    fn reset(&self) {
        self.0.reset();
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.all(py)?.try_iter()
    }

    fn __getitem__<'py>(&self, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let Ok(number) = index.extract::<isize>() else {
            return self.all(index.py())?.as_any().get_item(index);
        };
        let place =
            usize::try_from(number).ok().or_else(|| self.0.len().checked_add_signed(number));
        let record = place.and_then(|place| self.0.get(place));
        step(index.py(), &*record.ok_or_else(|| PyIndexError::new_err("there is no such step"))?)
    }

    fn __repr__(&self) -> String {
        format!("<History of {} steps>", self.0.len())
    }
}

impl History {
    fn all<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        PyList::new(
            py,
            self.0.steps().iter().map(|each| step(py, each)).collect::<PyResult<Vec<_>>>()?,
        )
    }
}

pub(crate) fn step<'py>(py: Python<'py>, step: &StepRecord) -> PyResult<Bound<'py, PyAny>> {
    let text = serde_json::to_string(step).map_err(std::io::Error::from)?;
    py.import("pinfold._records")?.call_method1("read_step", (text,))
}
