//! What a receive gives.

#![allow(unsafe_code)]

use std::ffi::c_int;

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use wireup_group::Buffer;

use crate::memory;

/// Who sent a message, and how long it is.
#[pyclass(frozen, subclass, get_all, module = "wireup_group")]
pub struct Envelope {
    /// The sender's rank.
    source: u32,
    /// The tag that it was sent with.
    tag: u64,
    /// The header that it was sent with.
    header: Vec<u8>,
    /// The length of its data.
    nbytes: usize,
}

impl From<&wireup_group::Envelope> for Envelope {
    fn from(it: &wireup_group::Envelope) -> Envelope {
        Envelope { source: it.source().0, tag: it.tag().0, header: it.header().to_vec(), nbytes: it.payload_bytes() }
    }
}

impl From<&wireup_group::Message> for Envelope {
    fn from(it: &wireup_group::Message) -> Envelope {
        Envelope { source: it.source().0, tag: it.tag().0, header: it.header().to_vec(), nbytes: it.payload().len() }
    }
}

#[pymethods]
impl Envelope {
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let Envelope { source, tag, nbytes, .. } = this.get();
        Ok(format!("<{} of {nbytes} bytes from rank {source}, tag {tag}>", this.get_type().name()?))
    }
}

/// A message in memory of its own, which it offers by the buffer protocol.
#[pyclass(frozen, extends = Envelope, module = "wireup_group")]
pub struct Message(Mutex<Buffer>);

impl Message {
    pub fn new(py: Python<'_>, message: wireup_group::Message) -> PyResult<Py<Message>> {
        let envelope = PyClassInitializer::from(Envelope::from(&message));
        Py::new(py, envelope.add_subclass(Message(Mutex::new(message.into_payload()))))
    }
}

#[pymethods]
impl Message {
    /// The data, without a copy.
    #[getter]
    fn data<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyMemoryView>> {
        PyMemoryView::from(this)
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let bytes = std::ptr::from_mut::<[u8]>(&mut this.get().0.lock());
        // SAFETY: the buffer is never replaced or resized, and its bytes are on the heap.
        unsafe { memory::export(this.as_any(), bytes, view, flags) }
    }
}
