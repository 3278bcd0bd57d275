//! wireup's errors as Python's exceptions.

use pyo3::prelude::*;
use wireup_group::{Error, ErrorKind, Phase};

pub fn raise(py: Python<'_>, error: &Error) -> PyErr {
    exception(py, error).map_or_else(|failure| failure, PyErr::from_value)
}

pub fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let blamed: Vec<u32> = error.blamed().iter().map(|rank| rank.0).collect();
    let details = (error.kind().code(), error.message(), blamed, error.phase().code(), error.needed_bytes());
    py.import("wireup_group._errors")?.call_method1("make_error", details)
}

pub fn usage(problem: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Usage, Phase::Transfer, problem)
}
