//! The memory of Python objects, lent to wireup without a copy.

#![allow(unsafe_code)]

mod buffer;
mod dlpack;

use std::convert::Infallible;
use std::fmt;
use std::ops::Range;
use std::sync::mpsc;

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use wireup_group::{Buffer, ElementType, Payload, RawMemory};

pub use self::buffer::export;

/// What an array's items are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Items {
    Real(ElementType),
    /// Pairs of this type.
    Complex(ElementType),
    /// So many bytes that wireup cannot calculate with.
    Opaque(usize),
}

impl Items {
    /// The type that wireup sees, and how many of that make one item.
    pub fn elements(self) -> (ElementType, usize) {
        match self {
            Items::Real(element) => (element, 1),
            Items::Complex(element) => (element, 2),
            Items::Opaque(bytes) => (ElementType::U8, bytes),
        }
    }

    fn number(kind: Number, bytes: usize) -> Items {
        use ElementType::*;
        Items::Real(match (kind, bytes) {
            (Number::Signed, 1) => I8,
            (Number::Signed, 2) => I16,
            (Number::Signed, 4) => I32,
            (Number::Signed, 8) => I64,
            (Number::Unsigned, 1) => U8,
            (Number::Unsigned, 2) => U16,
            (Number::Unsigned, 4) => U32,
            (Number::Unsigned, 8) => U64,
            (Number::Float, 2) => F16,
            (Number::Float, 4) => F32,
            (Number::Float, 8) => F64,
            (Number::BrainFloat, 2) => Bf16,
            (Number::Bool, 1) => Bool,
            (Number::Complex, 4) => return Items::Complex(F16),
            (Number::Complex, 8) => return Items::Complex(F32),
            (Number::Complex, 16) => return Items::Complex(F64),
            _ => return Items::Opaque(bytes),
        })
    }
}

impl fmt::Display for Items {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Items::Real(element) => element.fmt(f),
            Items::Complex(element) => write!(f, "complex {element}"),
            Items::Opaque(bytes) => write!(f, "{bytes}-byte items of a type or byte order that wireup does not know"),
        }
    }
}

#[derive(Clone, Copy)]
enum Number {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
    Complex,
    Bool,
    Other,
}

/// The contiguous host memory of an object.
pub struct Array {
    start: *mut u8,
    len: usize,
    is_writable: bool,
    pub items: Items,
    /// The memory stays where it is for as long as this lives.
    keeper: Py<PyAny>,
}

impl Array {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Array> {
        if let Some(array) = buffer::import(object)? {
            return Ok(array);
        }
        dlpack::import(object)?.ok_or_else(|| {
            let name = type_name(object);
            PyTypeError::new_err(format!("expected an array with the buffer protocol or DLPack, not {name}"))
        })
    }

    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Array> {
        Some(Array::of(object)?).filter(|array| array.is_writable).ok_or_else(|| {
            PyTypeError::new_err(format!("this {} is read-only, and would be written to", type_name(object)))
        })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    pub fn overlaps(&self, other: &Range<usize>) -> bool {
        let at = self.addresses();
        !at.is_empty() && at.start < other.end && other.start < at.end
    }

    pub fn into_payload(self) -> Payload {
        Payload::from_numbers(self.lend())
    }

    /// An array that is not writable is copied.
    pub fn into_buffer_or_copy(self) -> PyResult<Buffer> {
        if self.is_writable { Ok(Buffer::from_owner(self.lend())) } else { self.copy() }
    }

    /// The buffer of a writable array, and a way to know that wireup has dropped it.
    pub fn into_watched_buffer(self) -> (Buffer, Returned) {
        assert!(self.is_writable);
        let (held, returned) = mpsc::channel();
        (Buffer::from_owner(Loan { _held: Some(held), ..self.lend() }), Returned(returned))
    }

    pub fn copy(self) -> PyResult<Buffer> {
        let mut copy = Buffer::try_zeroed(self.len).map_err(|error| PyMemoryError::new_err(error.to_string()))?;
        self.with_bytes(|bytes| copy.copy_from_slice(bytes));
        Ok(copy)
    }

    pub fn with_bytes<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        read(self.lend().as_ref())
    }

    fn lend(self) -> Loan {
        // SAFETY: the keeper lives as long as the loan. Only a writable array becomes a buffer. Leaving an array alone
        // while an operation has it is the duty of the Python program, as it is with every library that releases the GIL.
        Loan { memory: unsafe { RawMemory::new(self.start, self.len) }, _keeper: self.keeper, _held: None }
    }
}

/// Any thread may drop it: without the GIL, PyO3 puts the keeper's release off until some thread has that.
struct Loan {
    memory: RawMemory,
    _keeper: Py<PyAny>,
    /// Last, so that it is dropped after the keeper.
    _held: Option<mpsc::Sender<Infallible>>,
}

/// The end of a loan.
pub struct Returned(mpsc::Receiver<Infallible>);

impl Returned {
    pub fn wait(self) {
        _ = self.0.recv();
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref()
    }
}

impl AsMut<[u8]> for Loan {
    fn as_mut(&mut self) -> &mut [u8] {
        self.memory.as_mut()
    }
}

/// `data`, or a copy if it overlaps `out`, and how many bytes `out` has room for.
#[pyfunction]
pub fn apart<'py>(data: Bound<'py, PyAny>, out: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, usize)> {
    let (input, output) = (Array::of(&data)?, Array::writable(out)?.addresses());
    if !input.overlaps(&output) {
        return Ok((data, output.len()));
    }
    let copy = input.with_bytes(|bytes| {
        PyBytes::new_with(data.py(), bytes.len(), |copy| {
            copy.copy_from_slice(bytes);
            Ok(())
        })
    })?;
    Ok((copy.into_any(), output.len()))
}

fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "object".to_owned(), |name| name.to_string())
}

fn strided(object: &Bound<'_, PyAny>) -> PyErr {
    PyValueError::new_err(format!(
        "this {} is not contiguous in row-major order; make a copy that is",
        type_name(object)
    ))
}
