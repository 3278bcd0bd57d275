//! UCX's callbacks. They only record what happened: UCX may not be progressed from inside one, and a panic may not
//! cross it.
//!
//! UCX calls them from within the calls that the worker makes, on the worker's thread, and the worker holds no
//! reference to [`Shared`] across such a call.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::slice;

use super::calls::{self, Status};
use super::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(pub(super) u64);

/// The longest header, and the longest message that is copied in. Both are over what a peer sends.
const MAX_HEADER_BYTES: usize = 64;
const MAX_EAGER_BYTES: usize = 128 << 10;

/// A payload that its sender still holds. It has to be given to the worker, to fetch or to decline.
pub struct Rendezvous {
    pub(super) descriptor: *mut c_void,
    pub len: usize,
}

/// Someone at a UCP listener. It has to be given to the worker, to accept or to reject.
pub struct ConnRequest {
    pub(super) handle: sys::ucp_conn_request_h,
    pub(super) listener: usize,
}

// SAFETY: they are only handles, which nothing but their worker looks behind.
unsafe impl Send for Rendezvous {}
// SAFETY: as above.
unsafe impl Send for ConnRequest {}

pub enum Event {
    /// A whole message, header first, in [`Inbox::bytes`]. `from` is known if the sender asked for that.
    Message {
        bytes: Range<usize>,
        from: Option<EndpointId>,
    },
    /// The header of a message whose payload has not moved yet.
    Announced {
        header: Range<usize>,
        payload: Rendezvous,
    },
    /// An operation has ended: `Worker::finish` gives back what it held.
    Completed {
        operation: usize,
        status: Status,
    },
    Failed {
        endpoint: EndpointId,
        status: Status,
    },
    Requested(ConnRequest),
}

/// What the callbacks have recorded. UCX hands over a bounded number of messages in one round of progress.
#[derive(Default)]
pub struct Inbox {
    pub events: Vec<Event>,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Shared {
    pub inbox: Inbox,
    /// Open endpoints by address. Looked up when the event happens, since UCX reuses addresses.
    pub endpoints: BTreeMap<usize, EndpointId>,
}

/// The argument of the callback of one operation or listener.
pub(super) struct Return {
    pub shared: *mut Shared,
    pub index: usize,
}

pub(super) type OnMessage = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const sys::ucp_am_recv_param_t,
) -> Status;
pub(super) type OnSent = unsafe extern "C" fn(*mut c_void, Status, *mut c_void);
pub(super) type OnReceived = unsafe extern "C" fn(*mut c_void, Status, usize, *mut c_void);
pub(super) type OnFailed = unsafe extern "C" fn(*mut c_void, sys::ucp_ep_h, Status);

pub(super) unsafe extern "C" fn on_message(
    shared: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> Status {
    // SAFETY: see the module's comment; `params` is valid during the call.
    let (Shared { inbox, endpoints }, params) = unsafe { (&mut *shared.cast::<Shared>(), &*params) };
    let has = |flag: sys::ucp_am_recv_attr_t| params.recv_attr & flag as u64 != 0;
    let rendezvous = has(sys::ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FLAG_RNDV);
    if header_len > MAX_HEADER_BYTES || (!rendezvous && len > MAX_EAGER_BYTES) {
        return Status::OK;
    }
    let start = inbox.bytes.len();
    if header_len > 0 {
        // SAFETY: UCX lends this many bytes during the call.
        inbox.bytes.extend_from_slice(unsafe { slice::from_raw_parts(header.cast(), header_len) });
    }
    if rendezvous {
        let payload = Rendezvous { descriptor: data, len };
        inbox.events.push(Event::Announced { header: start..inbox.bytes.len(), payload });
        return Status::IN_PROGRESS;
    }
    if len > 0 {
        // SAFETY: as above: without a rendezvous, `data` is the payload itself.
        inbox.bytes.extend_from_slice(unsafe { slice::from_raw_parts(data.cast(), len) });
    }
    let from = has(sys::ucp_am_recv_attr_t::UCP_AM_RECV_ATTR_FIELD_REPLY_EP)
        .then(|| endpoints.get(&params.reply_ep.addr()).copied())
        .flatten();
    inbox.events.push(Event::Message { bytes: start..inbox.bytes.len(), from });
    Status::OK
}

pub(super) unsafe extern "C" fn on_sent(request: *mut c_void, status: Status, to: *mut c_void) {
    // SAFETY: see the module's comment. A `Return` lives as long as the worker, and a callback may free its request.
    unsafe {
        let to = &*to.cast::<Return>();
        (*to.shared).inbox.events.push(Event::Completed { operation: to.index, status });
        calls::ucp_request_free(request);
    }
}

pub(super) unsafe extern "C" fn on_received(request: *mut c_void, status: Status, _len: usize, to: *mut c_void) {
    // SAFETY: the arguments mean the same.
    unsafe { on_sent(request, status, to) }
}

pub(super) unsafe extern "C" fn on_failed(shared: *mut c_void, endpoint: sys::ucp_ep_h, status: Status) {
    // SAFETY: see the module's comment.
    let shared = unsafe { &mut *shared.cast::<Shared>() };
    if let Some(&endpoint) = shared.endpoints.get(&endpoint.addr()) {
        shared.inbox.events.push(Event::Failed { endpoint, status });
    }
}

pub(super) unsafe extern "C" fn on_request(handle: sys::ucp_conn_request_h, to: *mut c_void) {
    // SAFETY: see the module's comment. A `Return` lives as long as the worker.
    unsafe {
        let to = &*to.cast::<Return>();
        (*to.shared).inbox.events.push(Event::Requested(ConnRequest { handle, listener: to.index }));
    }
}
