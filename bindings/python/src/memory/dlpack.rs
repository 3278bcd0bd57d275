//! DLPack, version 1 and before. A capsule is kept unconsumed, so that its own destructor ends the export.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use super::{Array, Items, Number, strided, type_name};

const MAJOR_VERSION: u32 = 1;
/// Ordinary memory, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const COMPLEX: u8 = 5;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The table of C functions that a type may offer. It spares a call of `__dlpack__`, which in PyTorch takes 10 µs.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    previous: *const c_void,
    unused: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
}

/// `None` if the object lacks the protocol.
pub fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    if let Some(array) = exchange(object)? {
        return Ok(Some(array));
    }
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
    let options = PyDict::new(py);
    options.set_item("max_version", (MAJOR_VERSION, 0))?;
    let capsule = match export.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call0()?,
        result => result?,
    };
    // SAFETY: a capsule's name says what it points to, and that lives as long as the capsule. Every version begins with
    // its number, and the unversioned structure with the tensor.
    unsafe {
        if let Some(managed) = contents::<Versioned>(&capsule, c"dltensor_versioned")
            && (*managed).version[0] == MAJOR_VERSION
        {
            let is_writable = (*managed).flags & (READ_ONLY | IS_COPIED) == 0;
            return read(&(*managed).tensor, object, is_writable, &capsule).map(Some);
        }
        match contents::<Tensor>(&capsule, c"dltensor") {
            Some(tensor) => read(&*tensor, object, true, &capsule).map(Some),
            None => Err(PyTypeError::new_err(format!("{}.__dlpack__ gave no capsule of DLPack 1", type_name(object)))),
        }
    }
}

/// `None` leaves it to `__dlpack__`, which also has the better errors.
fn exchange(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    let py = object.py();
    let Some(capsule) = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))? else {
        return Ok(None);
    };
    let Some(table) = contents::<Exchange>(&capsule, c"dlpack_exchange_api") else { return Ok(None) };
    let mut tensor = MaybeUninit::<Tensor>::uninit();
    // SAFETY: the table lives as long as the process. Its function takes an object of the type that offers it, and fills
    // the tensor, which is valid until Python next runs.
    unsafe {
        let describe = if (*table).version[0] == MAJOR_VERSION { (*table).describe } else { None };
        if describe.is_none_or(|describe| describe(object.as_ptr(), tensor.as_mut_ptr()) != 0) {
            drop(PyErr::take(py));
            return Ok(None);
        }
        let tensor = tensor.assume_init_ref();
        // Only `__dlpack__` refuses a complex tensor whose conjugation is still to be done.
        if tensor.code == COMPLEX { Ok(None) } else { read(tensor, object, true, object).map(Some) }
    }
}

fn contents<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<*const T> {
    // SAFETY: the first call takes any object, and after it the second cannot fail.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast_const().cast())
    }
}

/// # Safety
/// The tensor's pointers are valid, and its data for as long as `keeper` lives.
unsafe fn read(
    tensor: &Tensor,
    object: &Bound<'_, PyAny>,
    is_writable: bool,
    keeper: &Bound<'_, PyAny>,
) -> PyResult<Array> {
    let refuse = |problem: &str| PyValueError::new_err(format!("this {} {problem}", type_name(object)));
    if !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(refuse("is in a device's memory; wireup takes host memory only"));
    }
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || bits % 8 != 0 {
        return Err(refuse("has items that are not whole bytes"));
    }
    let list = |start: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: each list that is given has one number for each dimension.
        Ok(dimensions) if !start.is_null() => unsafe { slice::from_raw_parts(start, dimensions) },
        _ => &[],
    };
    let (shape, strides) = (list(tensor.shape), list(tensor.strides));
    let len = shape.iter().try_fold(bits / 8, |len, &extent| len.checked_mul(extent.try_into().ok()?));
    let len = len.ok_or_else(|| refuse("has an impossible shape"))?;
    let mut step = 1;
    for (&extent, &stride) in shape.iter().zip(strides).rev().filter(|_| len > 0) {
        if extent != 1 && stride != step {
            return Err(strided(object));
        }
        step = step.saturating_mul(extent);
    }
    if len > 0 && tensor.data.is_null() {
        return Err(refuse("has no memory of its own"));
    }
    let kind = match tensor.code {
        _ if tensor.lanes != 1 => Number::Other,
        0 => Number::Signed,
        1 => Number::Unsigned,
        2 => Number::Float,
        4 => Number::BrainFloat,
        COMPLEX => Number::Complex,
        6 => Number::Bool,
        _ => Number::Other,
    };
    let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
    Ok(Array { start, len, is_writable, items: Items::number(kind, bits / 8), keeper: keeper.clone().unbind() })
}
