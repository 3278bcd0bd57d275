//! A UCP worker, with its endpoints and listeners.

use std::collections::BTreeSet;
use std::mem::{self, ManuallyDrop};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use socket2::{SockAddr, SockAddrStorage};
use wireup_os::fork::Origin;

pub use self::operations::{Done, Protocol, Ticket};
use self::operations::{Held, Operation};
use super::calls::{self, Status};
use super::context::{Context, printed};
use super::inbox::{self, ConnRequest, EndpointId, Event, Inbox, Return, Shared};
use super::sys;
use crate::table::Table;

const MESSAGE_ID: u32 = 0;
/// How long `Drop` gives UCX to cancel what is under way.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);
/// How long to look for a moment at which UCX has nothing scheduled.
const SETTLE_ROUNDS: usize = 64;
/// How many closed endpoints may wait to finish connecting. Further ones are closed at once.
const MAX_ABANDONED: usize = 65_536;

pub struct Worker {
    handle: sys::ucp_worker_h,
    shared: *mut Shared,
    descriptor: RawFd,
    endpoints: Table<sys::ucp_ep_h>,
    listeners: Vec<(sys::ucp_listener_h, *mut Return)>,
    operations: Vec<Operation>,
    idle: Vec<usize>,
    /// Whether an endpoint must have connected before it is closed. Over RDMA, UCX before 1.14 aborts on finding its own
    /// wire-up message still queued.
    pub closes_late: bool,
    /// Endpoints that will be closed when their last flush ends.
    abandoned: BTreeSet<EndpointId>,
    owner: Origin,
    context: ManuallyDrop<Context>,
}

// SAFETY: the worker is made in UCX's serialized mode, which allows any one thread at a time, and it is not `Sync`.
unsafe impl Send for Worker {}

/// One of UCP's parameter structures with nothing set.
macro_rules! blank {
    ($name:ident) => {
        // SAFETY: they hold integers, pointers, optional callbacks and enums that have a variant 0.
        unsafe { mem::zeroed::<sys::$name>() }
    };
}

/// A callback that takes a [`Status`], as the type that the bindings give it.
macro_rules! callback {
    ($name:ident: $ours:ident as $theirs:ident) => {
        // SAFETY: the types differ only in how they spell a one-byte status and a `size_t`, and only C makes the call.
        unsafe { mem::transmute::<inbox::$ours, sys::$theirs>(inbox::$name) }
    };
}

// Here, so that it sees the macros.
mod operations;

impl Worker {
    pub fn new(context: Context) -> Result<Worker, Status> {
        let mut params = blank!(ucp_worker_params_t);
        params.field_mask = sys::ucp_worker_params_field::UCP_WORKER_PARAM_FIELD_THREAD_MODE.0.into();
        params.thread_mode = sys::ucs_thread_mode_t::UCS_THREAD_MODE_SERIALIZED;
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and is kept for as long as the worker.
        unsafe { calls::ucp_worker_create(context.0, &params, &mut handle) }.result()?;
        let mut worker = Worker {
            handle,
            shared: Box::into_raw(Box::default()),
            descriptor: -1,
            endpoints: Table::new(0),
            listeners: Vec::new(),
            operations: Vec::new(),
            idle: Vec::new(),
            closes_late: false,
            abandoned: BTreeSet::new(),
            owner: Origin::here(),
            context: ManuallyDrop::new(context),
        };

        use sys::ucp_am_handler_param_field as Field;
        let mut handler = blank!(ucp_am_handler_param_t);
        handler.field_mask = (Field::UCP_AM_HANDLER_PARAM_FIELD_ID
            | Field::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | Field::UCP_AM_HANDLER_PARAM_FIELD_CB
            | Field::UCP_AM_HANDLER_PARAM_FIELD_ARG)
            .0
            .into();
        handler.id = MESSAGE_ID;
        handler.flags = sys::ucp_am_cb_flags::UCP_AM_FLAG_WHOLE_MSG.0;
        handler.cb = callback!(on_message: OnMessage as ucp_am_recv_callback_t);
        handler.arg = worker.shared.cast();
        // SAFETY: the worker is live, and `shared` outlives it.
        unsafe {
            calls::ucp_worker_set_am_recv_handler(handle, &handler).result()?;
            calls::ucp_worker_get_efd(handle, &mut worker.descriptor).result()?;
        }
        Ok(worker)
    }

    /// Whether this is the copy in a forked child, which must leave the parent's connections alone.
    pub fn is_forked(&self) -> bool {
        self.owner.is_another_process()
    }

    /// The worker's address, with or without its shared-memory transports.
    pub fn address(&self, network_only: bool) -> Result<Vec<u8>, Status> {
        use sys::ucp_worker_attr_field as Field;
        let mut attributes = blank!(ucp_worker_attr_t);
        attributes.field_mask =
            (Field::UCP_WORKER_ATTR_FIELD_ADDRESS | Field::UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS).0.into();
        if network_only {
            attributes.address_flags = sys::ucp_worker_address_flags_t::UCP_WORKER_ADDRESS_FLAG_NET_ONLY.0;
        }
        // SAFETY: the worker is live. On success the address has the length given, and is ours to release.
        unsafe {
            calls::ucp_worker_query(self.handle, &mut attributes).result()?;
            let address = slice::from_raw_parts(attributes.address.cast(), attributes.address_length as _).to_vec();
            calls::ucp_worker_release_address(self.handle, attributes.address);
            Ok(address)
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps it open until the worker is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    /// One round of progress. True if UCX did anything.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and this is not inside a callback.
        unsafe { calls::ucp_worker_progress(self.handle) != 0 }
    }

    /// True if the descriptor will now report the next event.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { calls::ucp_worker_arm(self.handle) == Status::OK }
    }

    #[inline]
    fn shared(&mut self) -> &mut Shared {
        // SAFETY: it lives as long as `self`, which cannot call into UCX, and so run a callback, while this is borrowed.
        unsafe { &mut *self.shared }
    }

    #[inline]
    pub fn has_events(&mut self) -> bool {
        !self.shared().inbox.events.is_empty()
    }

    /// Exchanges what has been recorded for an empty inbox.
    #[inline]
    pub fn swap_inbox(&mut self, empty: &mut Inbox) {
        mem::swap(&mut self.shared().inbox, empty);
    }

    /// Whether any operation is unfinished.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.idle.len() < self.operations.len()
    }

    /// An endpoint to the worker at `address`.
    ///
    /// # Safety
    /// `address` is the whole of what [`address`](Worker::address) gave some worker. UCX takes no length, checks
    /// nothing, and has no call that would.
    pub unsafe fn connect_worker(&mut self, address: &[u8]) -> Result<EndpointId, Status> {
        let mut params = blank!(ucp_ep_params_t);
        params.field_mask = sys::ucp_ep_params_field::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.0.into();
        params.address = address.as_ptr().cast();
        self.create_endpoint(params)
    }

    /// An endpoint to a UCP listener.
    pub fn connect_listener(&mut self, address: SocketAddr) -> Result<EndpointId, Status> {
        use sys::ucp_ep_params_field as Field;
        let address = SockAddr::from(address);
        let mut params = blank!(ucp_ep_params_t);
        params.field_mask = (Field::UCP_EP_PARAM_FIELD_SOCK_ADDR | Field::UCP_EP_PARAM_FIELD_FLAGS).0.into();
        params.flags = sys::ucp_ep_params_flags_field::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER.0;
        params.sockaddr = sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() };
        self.create_endpoint(params)
    }

    pub fn accept(&mut self, request: ConnRequest) -> Result<EndpointId, Status> {
        let mut params = blank!(ucp_ep_params_t);
        params.field_mask = sys::ucp_ep_params_field::UCP_EP_PARAM_FIELD_CONN_REQUEST.0.into();
        params.conn_request = request.handle;
        self.create_endpoint(params)
    }

    pub fn reject(&mut self, request: ConnRequest) {
        // SAFETY: the request came from this listener, and is used up here.
        unsafe { calls::ucp_listener_reject(self.listeners[request.listener].0, request.handle) };
    }

    /// Where a request comes from.
    pub fn origin(&self, request: &ConnRequest) -> Option<SocketAddr> {
        let mut attributes = blank!(ucp_conn_request_attr_t);
        attributes.field_mask = sys::ucp_conn_request_attr_field::UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR.0.into();
        // SAFETY: the request is still open. Both address types are C's `sockaddr_storage`.
        unsafe {
            calls::ucp_conn_request_query(request.handle, &mut attributes).result().ok()?;
            let storage: SockAddrStorage = mem::transmute_copy(&attributes.client_address);
            SockAddr::new(storage, size_of::<SockAddrStorage>() as _).as_socket()
        }
    }

    fn create_endpoint(&mut self, mut params: sys::ucp_ep_params_t) -> Result<EndpointId, Status> {
        use sys::ucp_ep_params_field as Field;
        params.field_mask |=
            u64::from((Field::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | Field::UCP_EP_PARAM_FIELD_ERR_HANDLER).0);
        // In any other mode a dead peer can abort this process, and an endpoint cannot be closed without its peer.
        params.err_mode = sys::ucp_err_handling_mode_t::UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler.cb = callback!(on_failed: OnFailed as ucp_err_handler_cb_t);
        params.err_handler.arg = self.shared.cast();
        let mut handle = ptr::null_mut();
        // SAFETY: the callers' addresses outlive the call, and `shared` outlives the endpoint.
        unsafe { calls::ucp_ep_create(self.handle, &params, &mut handle) }.result()?;
        let endpoint = EndpointId(self.endpoints.insert(handle));
        self.shared().endpoints.insert(handle.addr(), endpoint);
        Ok(endpoint)
    }

    fn is_flushing(&self, endpoint: EndpointId) -> bool {
        self.operations.iter().any(|it| matches!(it.held, Held::Flush(ticket) if ticket.endpoint == endpoint))
    }

    /// Closes an endpoint that nothing has used.
    pub fn skip(&mut self, endpoint: EndpointId) {
        if self.closes_late {
            self.flush(Ticket { link: 0, endpoint, label: 0, len: 0 });
        }
        self.close(endpoint);
    }

    /// Closes an endpoint without waiting for its peer. Its operations complete as cancelled.
    pub fn close(&mut self, endpoint: EndpointId) {
        let flushing = self.is_flushing(endpoint);
        if flushing && self.closes_late && self.abandoned.len() < MAX_ABANDONED {
            self.abandoned.insert(endpoint);
            return;
        }
        self.abandoned.remove(&endpoint);
        let Some(handle) = self.endpoints.remove(endpoint.0) else { return };
        self.shared().endpoints.remove(&handle.addr());
        // UCX may have scheduled the next step of a flush, and would take it on the endpoint after freeing that.
        if flushing {
            (0..SETTLE_ROUNDS).find(|_| !self.progress() && !self.progress());
        }
        let index = self.begin();
        let params = self.send_params(index, sys::ucp_ep_close_flags_t::UCP_EP_CLOSE_FLAG_FORCE.0);
        // SAFETY: the endpoint was open, and has just been forgotten.
        let started = calls::request(unsafe { calls::ucp_ep_close_nbx(handle, &params) });
        if !matches!(started, Ok(Some(_))) {
            self.finish(index, Status::OK);
        }
        // UCX may have put off an event for a descriptor that it has just closed. Some versions abort if another worker
        // of this process has been given the same number by the time they look.
        self.progress();
    }

    /// UCX's own description of an endpoint, the only place where 1.12 lists the transports that it has chosen.
    pub fn describe(&self, endpoint: EndpointId) -> Option<String> {
        let handle = *self.endpoints.get(endpoint.0)?;
        // SAFETY: the endpoint and the stream are open.
        Some(printed(|stream| unsafe { calls::ucp_ep_print_info(handle, stream.cast()) }))
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<(), Status> {
        use sys::ucp_listener_params_field as Field;
        let address = SockAddr::from(address);
        let to = Box::into_raw(Box::new(Return { shared: self.shared, index: self.listeners.len() }));
        let mut params = blank!(ucp_listener_params_t);
        params.field_mask =
            (Field::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | Field::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER).0.into();
        params.sockaddr = sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() };
        params.conn_handler.cb = Some(inbox::on_request);
        params.conn_handler.arg = to.cast();
        let mut handle = ptr::null_mut();
        // SAFETY: the address outlives the call, and `to` the listener.
        let result = unsafe { calls::ucp_listener_create(self.handle, &params, &mut handle) }.result();
        match result {
            Ok(()) => self.listeners.push((handle, to)),
            // SAFETY: it was boxed above, and UCX has not kept it.
            Err(_) => drop(unsafe { Box::from_raw(to) }),
        }
        result
    }

    /// Destroys the listeners. Every request that they produced must have been answered.
    pub fn stop_listening(&mut self) {
        for (handle, to) in self.listeners.drain(..) {
            // SAFETY: each is destroyed once, and after that nothing points to its `Return`.
            unsafe {
                calls::ucp_listener_destroy(handle);
                drop(Box::from_raw(to));
            }
        }
    }

    fn discard_events(&mut self) {
        while self.has_events() {
            for event in mem::take(&mut self.shared().inbox).events {
                match event {
                    Event::Announced { payload, .. } => self.decline(payload),
                    Event::Completed { operation, status } => drop(self.finish(operation, status)),
                    Event::Requested(request) => self.reject(request),
                    Event::Message { .. } | Event::Failed { .. } => {}
                }
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        self.discard_events();
        self.stop_listening();
        let open: Vec<u64> = self.endpoints.iter().map(|(key, _)| key).collect();
        for key in open {
            self.close(EndpointId(key));
        }
        let deadline = Instant::now() + DRAIN_LIMIT;
        loop {
            let progressed = self.progress();
            self.discard_events();
            if (!progressed && !self.is_busy()) || Instant::now() >= deadline {
                break;
            }
            if !progressed {
                // Cancellation need not signal the descriptor.
                thread::sleep(Duration::from_micros(200));
            }
        }
        if !self.abandoned.is_empty() {
            // Destroying the worker would close them too early. It stays, with all that it points to.
            tracing::debug!(endpoints = self.abandoned.len(), "kept a UCX worker that is still connecting");
            mem::forget(mem::take(&mut self.operations));
            return;
        }
        for operation in &mut self.operations {
            if let Held::Place { buffer, exposed: true, .. } = &mut operation.held {
                mem::forget(mem::take(buffer));
            }
        }
        // SAFETY: with the worker gone nothing points to the boxes, or to what the operations hold, and the context is
        // not used again.
        unsafe {
            calls::ucp_worker_destroy(self.handle);
            ManuallyDrop::drop(&mut self.context);
            drop(Box::from_raw(self.shared));
            self.operations.iter().for_each(|operation| drop(Box::from_raw(operation.to)));
        }
    }
}
