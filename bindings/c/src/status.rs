//! The codes of errors, the last error of each thread, and the wall that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use wireup_core::Error;

use crate::pointers::{list_mut, usage};

/// The call has succeeded.
pub const WIREUP_OK: c_int = 0;
/// A bug in wireup.
pub const WIREUP_INTERNAL: c_int = 1;
/// A setting is malformed, missing or contradictory.
pub const WIREUP_SETTINGS: c_int = 10;
/// A call was wrong, such as a rank out of range. Nothing was done.
pub const WIREUP_USAGE: c_int = 11;
/// A message or header is over its limit. Nothing was sent.
pub const WIREUP_TOO_LARGE: c_int = 12;
/// The next message does not fit the buffer. It is still there for a larger one.
pub const WIREUP_BUFFER_TOO_SMALL: c_int = 13;
/// The call's own deadline passed. Nothing is lost, and the call can be made again.
pub const WIREUP_TIMED_OUT: c_int = 14;
/// The operation was cancelled.
pub const WIREUP_CANCELLED: c_int = 15;
/// This end has been closed.
pub const WIREUP_CLOSED: c_int = 16;
/// The group has been succeeded by its next generation.
pub const WIREUP_SUPERSEDED: c_int = 17;
/// Descriptors, memory, locked memory or a queue ran out on this machine.
pub const WIREUP_EXHAUSTED: c_int = 30;
/// The transport cannot be used on this machine, or the system refused something.
pub const WIREUP_UNAVAILABLE: c_int = 31;
/// The launcher failed, or did not answer.
pub const WIREUP_LAUNCHER: c_int = 50;
/// Ranks did not join by the deadline.
pub const WIREUP_MISSING: c_int = 51;
/// Two processes claim one rank, or ranks disagree on the size or the transport.
pub const WIREUP_CONFLICT: c_int = 52;
/// The other end turned this process away: another job, attempt, secret or version.
pub const WIREUP_REFUSED: c_int = 53;
/// The other members have given this process up, and go on without it.
pub const WIREUP_EXCLUDED: c_int = 54;
/// Too few members can be reached to agree on anything. The others may be going on.
pub const WIREUP_NO_QUORUM: c_int = 55;
/// No link to the peer could be proven.
pub const WIREUP_UNREACHABLE: c_int = 70;
/// The peer's process has gone without closing, or has been silent for the peer timeout.
pub const WIREUP_PEER_FAILED: c_int = 71;
/// The peer has closed, and this operation needed it.
pub const WIREUP_PEER_LEFT: c_int = 72;
/// A rank aborted the group, or this end a connection.
pub const WIREUP_ABORTED: c_int = 73;
/// A close ran out of time, and the peer may not have got all that was sent to it.
pub const WIREUP_UNDELIVERED: c_int = 74;
/// The peer sent something that the protocol does not allow.
pub const WIREUP_PROTOCOL: c_int = 75;
/// An agent has turned a transfer down: a block is out of bounds, or its key is revoked or lacks the right.
pub const WIREUP_DENIED: c_int = 76;

const NAMES: [(c_int, &CStr); 25] = [
    (WIREUP_OK, c"ok"),
    (WIREUP_INTERNAL, c"internal"),
    (WIREUP_SETTINGS, c"settings"),
    (WIREUP_USAGE, c"usage"),
    (WIREUP_TOO_LARGE, c"too-large"),
    (WIREUP_BUFFER_TOO_SMALL, c"buffer-too-small"),
    (WIREUP_TIMED_OUT, c"timed-out"),
    (WIREUP_CANCELLED, c"cancelled"),
    (WIREUP_CLOSED, c"closed"),
    (WIREUP_SUPERSEDED, c"superseded"),
    (WIREUP_EXHAUSTED, c"exhausted"),
    (WIREUP_UNAVAILABLE, c"unavailable"),
    (WIREUP_LAUNCHER, c"launcher"),
    (WIREUP_MISSING, c"missing"),
    (WIREUP_CONFLICT, c"conflict"),
    (WIREUP_REFUSED, c"refused"),
    (WIREUP_EXCLUDED, c"excluded"),
    (WIREUP_NO_QUORUM, c"no-quorum"),
    (WIREUP_UNREACHABLE, c"unreachable"),
    (WIREUP_PEER_FAILED, c"peer-failed"),
    (WIREUP_PEER_LEFT, c"peer-left"),
    (WIREUP_ABORTED, c"aborted"),
    (WIREUP_UNDELIVERED, c"undelivered"),
    (WIREUP_PROTOCOL, c"protocol"),
    (WIREUP_DENIED, c"denied"),
];

thread_local! {
    static LAST: RefCell<(CString, Option<Error>)> = RefCell::default();
}

/// Runs one call, and keeps its error.
pub(crate) fn guard(call: impl FnOnce() -> Result<(), Error>) -> c_int {
    let (code, error) = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return WIREUP_OK,
        Ok(Err(error)) => (error.kind() as c_int, error),
        Err(_) => (WIREUP_INTERNAL, usage("wireup has panicked, and has said where on standard error")),
    };
    // A thread that is ending has no place for it.
    _ = LAST.try_with(|last| *last.borrow_mut() = (CString::new(error.message()).unwrap_or_default(), Some(error)));
    code
}

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn wireup_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The name of a code, such as "peer-failed". No release changes a code or its name, but a later one may add some.
#[unsafe(no_mangle)]
pub extern "C" fn wireup_error_name(code: c_int) -> *const c_char {
    NAMES.iter().find(|entry| entry.0 == code).map_or(c"unknown", |entry| entry.1).as_ptr()
}

/// One line on the last error of this thread, for people. It lasts until the thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn wireup_error_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

fn last() -> Option<Error> {
    LAST.try_with(|last| last.borrow().1.clone()).ok().flatten()
}

/// How many ranks that error blames. As many of them as fit are written to `ranks`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_error_blamed(ranks: *mut u32, capacity: usize) -> usize {
    let blamed = last().map(|error| error.blamed().clone()).unwrap_or_default();
    // SAFETY: the header's terms.
    let places = unsafe { list_mut(ranks, capacity) }.unwrap_or_default();
    places.iter_mut().zip(blamed.iter()).for_each(|(place, rank)| *place = rank.0);
    blamed.len()
}

/// After a receive has given WIREUP_BUFFER_TOO_SMALL, the length of its message. Otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn wireup_error_needed_bytes() -> usize {
    last().and_then(|error| error.needed_bytes()).unwrap_or(0)
}

#[test]
fn the_codes_are_those_of_rust_and_a_panic_is_one_more() {
    for (code, name) in &NAMES[2..] {
        assert_eq!(wireup_core::ErrorKind::from_code(name.to_str().unwrap()).map(|kind| kind as c_int), Some(*code));
    }
    assert_eq!(guard(|| panic!("on purpose")), WIREUP_INTERNAL);
}
