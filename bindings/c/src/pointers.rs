//! From C's arguments to Rust's values. Each function's pointer is null, or is valid for as long as its result is used.

use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, RawMemory};

pub(crate) fn usage(problem: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Usage, Phase::Setup, problem)
}

/// A timeout that never passes.
pub const WIREUP_FOREVER: f64 = -1.0;

fn null() -> Error {
    usage("a pointer is null")
}

pub(crate) unsafe fn handle<'a, T>(pointer: *const T) -> Result<&'a T, Error> {
    // SAFETY: the module's terms, here and below.
    unsafe { pointer.as_ref() }.ok_or_else(null)
}

/// Takes a handle back from C, for good.
pub(crate) unsafe fn take<T>(pointer: *mut T) -> Result<T, Error> {
    // SAFETY: it came from `boxed`.
    (!pointer.is_null()).then(|| *unsafe { Box::from_raw(pointer) }).ok_or_else(null)
}

pub(crate) fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Writes what `make` gives to `place`, and makes nothing if that is null.
pub(crate) unsafe fn give<T>(place: *mut T, make: impl FnOnce() -> Result<T, Error>) -> Result<(), Error> {
    // SAFETY: the module's terms.
    if place.is_null() { Err(null()) } else { make().map(|value| unsafe { place.write(value) }) }
}

/// Writes `value` to `place`, unless that is null.
pub(crate) unsafe fn offer<T>(place: *mut T, value: T) {
    // SAFETY: the module's terms.
    _ = unsafe { give(place, || Ok(value)) };
}

fn check<T>(pointer: *const T, len: usize) -> Result<*const T, Error> {
    match len.checked_mul(size_of::<T>()) {
        Some(0) => Ok(std::ptr::dangling()),
        _ if pointer.is_null() => Err(null()),
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(pointer),
        _ => Err(usage(format!("no memory has the length {len}"))),
    }
}

pub(crate) unsafe fn list<'a, T>(pointer: *const T, len: usize) -> Result<&'a [T], Error> {
    // SAFETY: the module's terms.
    check(pointer, len).map(|pointer| unsafe { std::slice::from_raw_parts(pointer, len) })
}

pub(crate) unsafe fn list_mut<'a, T>(pointer: *mut T, len: usize) -> Result<&'a mut [T], Error> {
    // SAFETY: the module's terms.
    check(pointer, len).map(|pointer| unsafe { std::slice::from_raw_parts_mut(pointer.cast_mut(), len) })
}

pub(crate) unsafe fn lend(pointer: *const c_void, len: usize) -> Result<RawMemory, Error> {
    // SAFETY: the module's terms.
    check(pointer.cast::<u8>(), len).map(|pointer| unsafe { RawMemory::new(pointer.cast_mut(), len) })
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Result<std::borrow::Cow<'a, str>, Error> {
    // SAFETY: the module's terms.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy()).ok_or_else(null)
}

pub(crate) fn span(seconds: f64) -> Result<Duration, Error> {
    match seconds {
        _ if seconds.is_nan() => Err(usage("a timeout is not a number")),
        _ => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
    }
}
