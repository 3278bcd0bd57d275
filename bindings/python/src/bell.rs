//! How wireup's threads tell Python something without the GIL.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// Warnings beyond this many unread items are dropped. Every other item was asked for by its reader.
const MAX_UNREAD: usize = 1024;

pub enum Item {
    Object(Py<PyAny>),
    Warning(String),
    Addresses(Vec<SocketAddr>),
}

/// A queue, and a descriptor that is readable while it has items.
#[pyclass(frozen, module = "wireup_group._native")]
#[derive(Clone)]
pub struct Bell(Arc<Inner>);

struct Inner {
    items: Mutex<Vec<Item>>,
    reader: UnixStream,
    writer: UnixStream,
}

impl Bell {
    pub fn push(&self, item: Item) {
        let mut items = self.0.items.lock();
        if items.is_empty() {
            // This is the only byte under way, so there is room for it.
            _ = (&self.0.writer).write(&[0]);
        }
        if items.len() < MAX_UNREAD || !matches!(item, Item::Warning(_)) {
            items.push(item);
        }
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Bell> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Bell(Arc::new(Inner { items: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn ring(&self, item: Py<PyAny>) {
        self.push(Item::Object(item));
    }

    fn take(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let items = {
            let mut items = self.0.items.lock();
            _ = (&self.0.reader).read(&mut [0]);
            std::mem::take(&mut *items)
        };
        let convert = |item| match item {
            Item::Object(object) => Ok(object),
            Item::Warning(text) => text.into_py_any(py),
            Item::Addresses(all) => all.iter().map(SocketAddr::to_string).collect::<Vec<_>>().into_py_any(py),
        };
        items.into_iter().map(convert).collect()
    }
}
