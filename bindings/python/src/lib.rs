//! The native half of the Python package. It has few entry points, which take every argument by position: the names,
//! defaults and documentation that users see are in `python/wireup_group`.
//!
//! Two rules keep it free of deadlocks. No thread of wireup ever asks for the GIL: it rings a [`bell::Bell`], and a Python
//! object that it drops is released by the next call. And no thread that holds the GIL waits for a lock that is held
//! while Python runs.

mod agent;
mod bell;
mod collective;
mod error;
mod fork;
mod group;
mod join;
mod memory;
mod message;
mod outcome;
mod pending;
mod request;
mod task;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `wireup` command, and gives its exit status.
#[pyfunction]
fn command(arguments: Vec<OsString>) -> u8 {
    wireup_cli::run(arguments)
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<agent::Agent>()?;
    module.add_class::<agent::Prepared>()?;
    module.add_class::<agent::Region>()?;
    module.add_class::<agent::Remote>()?;
    module.add_class::<agent::RemoteRegion>()?;
    module.add_class::<agent::Transfer>()?;
    module.add_class::<bell::Bell>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<message::Envelope>()?;
    module.add_class::<message::Message>()?;
    module.add_class::<request::Request>()?;
    module.add_function(wrap_pyfunction!(agent::read_blob, module)?)?;
    module.add_function(wrap_pyfunction!(memory::apart, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(join::join, module)?)
}
