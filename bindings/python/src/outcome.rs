//! The results of operations, between a wait without the GIL and their way into Python.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use wireup_group::{Operands, Payload};

use crate::message::{Envelope, Message};

pub enum Outcome {
    Nothing,
    /// These two hold the caller's memory, so that it is let go with the GIL, and before the call returns.
    Sent(Payload),
    Operands(Operands),
    Filled(wireup_group::Message),
    Received(wireup_group::Message),
    Found(wireup_group::Envelope),
    Bytes(Vec<u8>),
    Shares(Vec<Vec<u8>>),
    /// Of a class that itself has operations.
    Object(Box<Make>),
}

type Make = dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send;

impl Outcome {
    pub fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Outcome::Nothing => Ok(py.None()),
            Outcome::Sent(_memory) => Ok(py.None()),
            Outcome::Operands(_memory) => Ok(py.None()),
            Outcome::Filled(message) => Envelope::from(&message).into_py_any(py),
            Outcome::Received(message) => Message::new(py, message).map(Py::into_any),
            Outcome::Found(envelope) => Envelope::from(&envelope).into_py_any(py),
            Outcome::Bytes(bytes) => bytes.into_py_any(py),
            Outcome::Shares(shares) => shares.into_py_any(py),
            Outcome::Object(make) => make(py),
        }
    }
}
