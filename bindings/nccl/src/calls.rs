//! The calls that every version has. Each checks NCCL's arguments, lets no panic out, and logs why it fails.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use wireup_core::{Address, Error, ErrorKind, MAX_ADDRESS_BYTES, RawMemory};

use crate::log::{self, Logger};
use crate::net::{MAX_MESSAGE_BYTES, MAX_RECEIVES, Net, misuse};
use crate::progress;

pub type Status = c_int;
/// A comm, a request or a registration. NCCL takes it for a pointer, and 0 for "not yet".
pub type Handle = usize;

pub const SUCCESS: Status = 0;
const SYSTEM_ERROR: Status = 2;
const INTERNAL_ERROR: Status = 3;
const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;
pub const HOST_MEMORY: c_int = 1;

fn guard(work: impl FnOnce() -> Result<(), Error>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return SUCCESS,
        Ok(Err(error)) => error,
        Err(_) => misuse("the plugin has panicked"),
    };
    log::warn(error.message());
    match error.kind() {
        ErrorKind::Usage => INTERNAL_ERROR,
        ErrorKind::Settings | ErrorKind::BufferTooSmall | ErrorKind::TooLarge => INVALID_USAGE,
        ErrorKind::PeerFailed | ErrorKind::PeerLeft | ErrorKind::Unreachable | ErrorKind::Refused => REMOTE_ERROR,
        _ => SYSTEM_ERROR,
    }
}

/// Writes what `work` gives to `out`.
///
/// # Safety
/// `out` is null or can be written to.
pub unsafe fn answer<T>(out: *mut T, work: impl FnOnce(&mut Net) -> Result<T, Error>) -> Status {
    guard(|| {
        check(!out.is_null())?;
        // SAFETY: the caller's promise.
        progress::with(work).map(|value| unsafe { out.write(value) })
    })
}

fn check(is_sound: bool) -> Result<(), Error> {
    is_sound.then_some(()).ok_or_else(|| misuse("an argument is null or out of range"))
}

/// # Safety
/// The bytes stay valid until their request is done, their registration has ended or their comm is closed.
unsafe fn lend(data: *mut u8, len: usize, limit: usize) -> Result<RawMemory, Error> {
    // SAFETY: the caller's promise.
    check((!data.is_null() || len == 0) && len <= limit).map(|()| unsafe { RawMemory::new(data, len) })
}

pub fn init(logger: Option<Logger>) -> Status {
    log::set(logger);
    guard(progress::start)
}

pub extern "C" fn finalize(_context: Handle) -> Status {
    guard(progress::stop)
}

pub unsafe extern "C" fn devices(out: *mut c_int) -> Status {
    // SAFETY: the arguments are NCCL's, here and below.
    unsafe { answer(out, |net| Ok(net.devices.len() as c_int)) }
}

pub unsafe extern "C" fn listen(device: c_int, address: *mut u8, out: *mut Handle) -> Status {
    let listen = |net: &mut Net| {
        check(!address.is_null())?;
        let (listener, ours) = net.listen(device)?;
        // SAFETY: NCCL's handle has as many bytes as the longest address.
        unsafe { address.copy_from_nonoverlapping(ours.as_bytes().as_ptr(), ours.as_bytes().len()) };
        Ok(listener)
    };
    // SAFETY: NCCL's.
    unsafe { answer(out, listen) }
}

pub unsafe fn connect(address: *const u8, out: *mut Handle) -> Status {
    let connect = |net: &mut Net| {
        check(!address.is_null())?;
        // SAFETY: as in `listen`.
        net.connect(&Address::from_bytes(unsafe { slice::from_raw_parts(address, MAX_ADDRESS_BYTES) })?)
    };
    // SAFETY: NCCL's.
    unsafe { answer(out, connect) }
}

pub unsafe extern "C" fn accept(listener: Handle, out: *mut Handle, _offload: *mut c_void) -> Status {
    // SAFETY: NCCL's.
    unsafe { answer(out, |net| net.accept(listener)) }
}

pub unsafe extern "C" fn register(_comm: Handle, data: *mut u8, len: usize, kind: c_int, out: *mut Handle) -> Status {
    // SAFETY: NCCL's.
    unsafe { answer(out, |net| check(kind == HOST_MEMORY).and(lend(data, len, usize::MAX)).map(|it| net.register(it))) }
}

pub extern "C" fn deregister(_comm: Handle, registration: Handle) -> Status {
    guard(|| progress::with(|net| net.deregister(registration)))
}

pub unsafe extern "C" fn send(
    comm: Handle,
    data: *mut u8,
    len: usize,
    tag: c_int,
    _registration: Handle,
    _profile: *const c_void,
    out: *mut Handle,
) -> Status {
    // SAFETY: NCCL's.
    unsafe { answer(out, |net| net.send(comm, tag, lend(data, len, MAX_MESSAGE_BYTES)?)) }
}

pub unsafe extern "C" fn receive(
    comm: Handle,
    count: c_int,
    data: *const *mut u8,
    lens: *const usize,
    tags: *const c_int,
    _registrations: *const Handle,
    _profiles: *const c_void,
    out: *mut Handle,
) -> Status {
    let receive = |net: &mut Net| {
        check((1..=MAX_RECEIVES as c_int).contains(&count) && !(data.is_null() || lens.is_null() || tags.is_null()))?;
        // SAFETY: NCCL's lists are that long.
        let part = |at| unsafe { Ok((*tags.add(at), lend(*data.add(at), *lens.add(at), usize::MAX)?)) };
        net.receive(comm, (0..count as usize).map(part).collect::<Result<_, Error>>()?)
    };
    // SAFETY: NCCL's.
    unsafe { answer(out, receive) }
}

/// Host memory needs none.
pub unsafe extern "C" fn flush(
    _: Handle,
    _: c_int,
    _: *const c_void,
    _: *const c_int,
    _: *const Handle,
    out: *mut Handle,
) -> Status {
    // SAFETY: NCCL's.
    unsafe { answer(out, |_| Ok(0)) }
}

pub unsafe extern "C" fn test(request: Handle, done: *mut c_int, sizes: *mut c_int) -> Status {
    let test = |net: &mut Net| {
        let Some(lens) = net.test(request)? else { return Ok(0) };
        for (at, len) in lens.into_iter().enumerate().filter(|_| !sizes.is_null()) {
            // SAFETY: NCCL has room for a size for each part of the request.
            unsafe { sizes.add(at).write(len as c_int) };
        }
        Ok(1)
    };
    // SAFETY: NCCL's.
    unsafe { answer(done, test) }
}

pub extern "C" fn close(comm: Handle) -> Status {
    guard(|| progress::with(|net| net.close(comm)))
}

pub extern "C" fn close_listener(listener: Handle) -> Status {
    guard(|| progress::with(|net| net.close_listener(listener)))
}
