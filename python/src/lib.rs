//! `pinfold._native`: the Rust crate for Python. `python/pinfold` gives it its public shape.

mod convert;
mod core;
mod guard;
mod history;
mod operation;
mod tools;
mod types;

use std::ffi::OsString;

use pyo3::prelude::*;

/// A value is many small allocations, and glibc returns a large one's pages after each use.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the `pinfold` command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| pinfold::cli::main(args))
}

#[pyfunction]
fn well_known_distribution(module: &str) -> Option<&'static str> {
    pinfold::well_known_distribution(module)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    if let Ok(executable) = module.py().import("sys")?.getattr("executable")?.extract() {
        pinfold::prefer_python(executable);
    }
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("LIBRARIES", core::LIBRARIES)?;
    module.add("REENTRY", core::REENTRY)?;
    module.add_class::<core::Core>()?;
    module.add_class::<history::History>()?;
    module.add_class::<operation::Operation>()?;
    module.add_class::<tools::PendingCall>()?;
    module.add_function(wrap_pyfunction!(well_known_distribution, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
