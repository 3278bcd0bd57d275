//! Owning wrappers around libibverbs. All of the crate's `unsafe` is here.
//!
//! Two rules make them safe. Every object holds what it was made from, so nothing is destroyed before its dependants.
//! And memory that a device may touch is owned by the work request or the key that lets it, until a completion or a
//! successful destroy shows that the device has let go; where a key or a queue pair cannot be destroyed, the memory is leaked.
//!
//! A forked child shares the parent's kernel objects, so in a child the wrappers destroy nothing.

#![allow(unsafe_code)]

mod calls;
mod completion;
mod device;
mod memory;
mod queue_pair;

use std::io;
use std::ptr::NonNull;

pub(crate) use calls::load;
pub(crate) use completion::{Arrival, Channel, Completion, CompletionQueue};
pub(crate) use device::{AsyncEvent, Device};
pub(crate) use memory::{Allocation, SLOT_BYTES, Slot, Source, Target, Window};
pub(crate) use queue_pair::{QueuePair, RECEIVE_DEPTH, SEND_DEPTH};

/// For verbs that return zero or an error number. Some providers negate it, or return -1 and set `errno`.
fn check(status: libc::c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// For verbs that return null and set `errno`.
fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// For an entry of a provider's table of operations.
fn provided<F>(operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

fn set_nonblocking(descriptor: libc::c_int) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: FIONBIO reads one int, which outlives the call.
    check(unsafe { libc::ioctl(descriptor, libc::FIONBIO, &on) })
}
