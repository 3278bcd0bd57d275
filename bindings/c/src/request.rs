//! What has been posted on a group.

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use wireup_group::{Error, Message, Operands, Payload, Request};

use crate::pointers::{boxed, handle, offer, span, take};
use crate::status::guard;

/// A posted send, receive or collective. It has the caller's memory until a wait has ended it, or it is freed.
pub struct wireup_request_t(Mutex<Posted>);

/// All of a message but its bytes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct wireup_envelope_t {
    /// The rank that sent it, or its connection.
    pub source: u64,
    pub tag: u64,
    /// Its length.
    pub bytes: usize,
}

pub(crate) enum Posted {
    Send(Request<Payload>),
    Receive(Request<Message>),
    Barrier(Request<()>),
    Vector(Request<Operands>),
}

impl From<Posted> for *mut wireup_request_t {
    fn from(posted: Posted) -> *mut wireup_request_t {
        boxed(wireup_request_t(Mutex::new(posted)))
    }
}

impl From<wireup_group::Envelope> for wireup_envelope_t {
    fn from(it: wireup_group::Envelope) -> wireup_envelope_t {
        wireup_envelope_t { source: it.source().0.into(), tag: it.tag().0, bytes: it.payload_bytes() }
    }
}

/// Waits for it. After WIREUP_TIMED_OUT it goes on, so a timeout of 0 tests it. Any other result is given once. A receive
/// fills in `envelope`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_request_wait(
    request: *const wireup_request_t,
    timeout: f64,
    envelope: *mut wireup_envelope_t,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let timeout = span(timeout)?;
        match &mut *handle(request)?.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Posted::Send(request) => request.wait_timeout(timeout).map(drop),
            Posted::Barrier(request) => request.wait_timeout(timeout),
            Posted::Vector(request) => request.wait_timeout(timeout).map(drop),
            Posted::Receive(request) => request.wait_timeout(timeout).map(|it| {
                offer(
                    envelope,
                    wireup_envelope_t { source: it.source().0.into(), tag: it.tag().0, bytes: it.payload().len() },
                )
            }),
        }
    })
}

/// Frees it, and ends it first if it has not ended, even if its peer is frozen. A send is then received whole or not at
/// all. A collective that is cut short fails the group's later ones. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_request_free(request: *mut wireup_request_t) {
    guard(|| {
        // SAFETY: the header's terms.
        match unsafe { take(request) }.map(|it| it.0.into_inner().unwrap_or_else(PoisonError::into_inner)) {
            Ok(Posted::Send(mut request)) => drop(request.recall()),
            Ok(Posted::Receive(mut request)) => drop(request.recall()),
            Ok(Posted::Vector(mut request)) => drop(request.recall()),
            Ok(Posted::Barrier(_)) | Err(_) => {}
        }
        Ok::<(), Error>(())
    });
}
