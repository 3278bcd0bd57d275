//! The buffer protocol.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::{Array, Items, Number, strided};

/// `None` if the object lacks the protocol.
pub fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    // SAFETY: the object is alive, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    // A view of our own holds the export, and nobody else can release it.
    let keeper = PyMemoryView::from(object)?;
    let mut view = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: a successful call fills `view`, which is read before it is released. A memoryview always gives a format.
    let (start, len, is_writable, items, is_contiguous) = unsafe {
        if ffi::PyObject_GetBuffer(keeper.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let view = view.assume_init_mut();
        let items = items(CStr::from_ptr(view.format).to_bytes(), view.itemsize as usize);
        let is_contiguous = ffi::PyBuffer_IsContiguous(view, b'C' as _) != 0;
        let found = (view.buf.cast(), view.len as usize, view.readonly == 0, items, is_contiguous);
        ffi::PyBuffer_Release(view);
        found
    };
    let items = items.ok_or_else(|| PyTypeError::new_err("an array of Python objects cannot leave its process"))?;
    if !is_contiguous {
        return Err(strided(object));
    }
    Ok(Some(Array { start, len, is_writable, items, keeper: keeper.into_any().unbind() }))
}

/// Reads a format of the module `struct`. `None` if it holds references to objects.
fn items(format: &[u8], bytes: usize) -> Option<Items> {
    let native_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [order, code @ ..] if [b'@', b'=', native_order].contains(order) => code,
        code => code,
    };
    let kind = match code {
        b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => Number::Signed,
        b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => Number::Unsigned,
        b"e" | b"f" | b"d" => Number::Float,
        b"Zf" | b"Zd" | b"F" | b"D" => Number::Complex,
        b"?" => Number::Bool,
        // The names of a structure's fields stand between colons.
        _ if code.split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) => return None,
        _ => Number::Other,
    };
    Some(Items::number(kind, bytes))
}

/// Fills `view` with the writable bytes at `memory`.
///
/// # Safety
/// `view` is the argument of `owner`'s `__getbuffer__`, and `memory` is valid for as long as `owner` lives.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    memory: *mut [u8],
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: as the caller has promised. The view takes a reference to the owner.
    let status = unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), memory.cast(), memory.len() as _, 0, flags) };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(owner.py())) }
}
