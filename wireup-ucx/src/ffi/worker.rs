//! A UCP worker, with its endpoints, its listeners and the memory of its operations.
//!
//! Whatever UCX has been given a pointer to, headers included, stays here until UCX has completed the operation or the
//! worker has been destroyed (I5). The flag that asks UCX to copy a header is never used: 1.16.0 to 1.18.0 get it wrong.

use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use socket2::{SockAddr, SockAddrStorage};
use wireup_core::{Buffer, Payload};

use super::calls::{self, Status};
use super::context::{Context, printed};
use super::inbox::{self, ConnRequest, Event, Inbox, Rendezvous, Return, Shared};
use super::sys;
use crate::table::Table;

const MESSAGE_ID: u32 = 0;
/// How long `Drop` gives UCX to cancel what is under way.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);
/// How long to look for a moment at which UCX has nothing scheduled.
const SETTLE_ROUNDS: usize = 64;
/// How many idle operations keep the memory of their last message.
const WARM_OPERATIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(u64);

/// How a message travels.
#[derive(Clone, Copy)]
pub enum Protocol {
    Eager,
    /// Eager, and the receiver learns the endpoint. UCX holds it back until both ends have wired the endpoint up.
    Introduced,
    /// It moves once the receiver has named a place.
    Rendezvous,
}

/// The caller's note of what an operation is for.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub link: u64,
    pub endpoint: EndpointId,
    /// The label of a bulk.
    pub label: u64,
    pub len: usize,
}

pub enum Done {
    Frame(Ticket),
    Bulk(Ticket),
    /// The buffer is missing if the receive had been disowned.
    Received(Ticket, Option<Buffer>),
    Flushed(Ticket),
    Closed,
}

enum Held {
    Nothing,
    Flush(Ticket),
    Frame(Ticket),
    Bulk { ticket: Ticket, _payload: Payload },
    Place { ticket: Ticket, buffer: Buffer, owed: bool, exposed: bool },
}

struct Operation {
    to: *mut Return,
    /// A whole frame, or the header of a bulk.
    bytes: Vec<u8>,
    held: Held,
}

pub struct Worker {
    handle: sys::ucp_worker_h,
    shared: *mut Shared,
    descriptor: RawFd,
    endpoints: Table<sys::ucp_ep_h>,
    listeners: Vec<(sys::ucp_listener_h, *mut Return)>,
    operations: Vec<Operation>,
    idle: Vec<usize>,
    pid: u32,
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
            pid: std::process::id(),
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
        self.pid != std::process::id()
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
            sys::ucp_worker_release_address(self.handle, attributes.address);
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
        unsafe { sys::ucp_worker_progress(self.handle) != 0 }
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

    /// An endpoint to the worker at `address`. UCX takes no length and checks nothing, so the address must be known to
    /// have come whole from a worker. `side` takes one only from those who hold the locator, and they are trusted.
    pub fn connect_worker(&mut self, address: &[u8]) -> Result<EndpointId, Status> {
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

    /// Closes an endpoint without waiting for its peer. Its operations complete as cancelled.
    pub fn close(&mut self, endpoint: EndpointId) {
        let Some(handle) = self.endpoints.remove(endpoint.0) else { return };
        self.shared().endpoints.remove(&handle.addr());
        // UCX may have scheduled the next step of a flush, and would take it on the endpoint after freeing that.
        if self.operations.iter().any(|it| matches!(it.held, Held::Flush(ticket) if ticket.endpoint == endpoint)) {
            (0..SETTLE_ROUNDS).find(|_| !self.progress() && !self.progress());
        }
        let index = self.begin();
        let params = self.send_params(index, sys::ucp_ep_close_flags_t::UCP_EP_CLOSE_FLAG_FORCE.0);
        // SAFETY: the endpoint was open, and has just been forgotten.
        let started = calls::request(unsafe { sys::ucp_ep_close_nbx(handle, &params) });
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
        Some(printed(|stream| unsafe { sys::ucp_ep_print_info(handle, stream.cast()) }))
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
                sys::ucp_listener_destroy(handle);
                drop(Box::from_raw(to));
            }
        }
    }

    #[inline]
    fn begin(&mut self) -> usize {
        self.idle.pop().unwrap_or_else(|| {
            let index = self.operations.len();
            let to = Box::into_raw(Box::new(Return { shared: self.shared, index }));
            self.operations.push(Operation { to, bytes: Vec::new(), held: Held::Nothing });
            index
        })
    }

    #[inline]
    fn params(&self, index: usize) -> sys::ucp_request_param_t {
        use sys::ucp_op_attr_t as Field;
        let mut params = blank!(ucp_request_param_t);
        params.op_attr_mask = Field::UCP_OP_ATTR_FIELD_CALLBACK as u32
            | Field::UCP_OP_ATTR_FIELD_USER_DATA as u32
            | Field::UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32;
        params.memory_type = sys::ucs_memory_type::UCS_MEMORY_TYPE_HOST;
        params.user_data = self.operations[index].to.cast();
        params
    }

    #[inline]
    fn send_params(&self, index: usize, flags: u32) -> sys::ucp_request_param_t {
        let mut params = self.params(index);
        params.op_attr_mask |= sys::ucp_op_attr_t::UCP_OP_ATTR_FIELD_FLAGS as u32;
        params.flags = flags;
        params.cb.send = callback!(on_sent: OnSent as ucp_send_nbx_callback_t);
        params
    }

    /// Sends a copy of `head` and `parts`, followed by `payload` itself. True if that is still under way, and will end in
    /// [`Event::Completed`].
    #[inline]
    pub fn send(
        &mut self,
        ticket: Ticket,
        protocol: Protocol,
        head: &[u8],
        parts: &[&[u8]],
        payload: Option<&Payload>,
    ) -> Result<bool, Status> {
        use sys::ucp_send_am_flags as Flag;
        let handle = *self.endpoints.get(ticket.endpoint.0).ok_or(Status::CANCELED)?;
        let flags = match protocol {
            Protocol::Eager => Flag::UCP_AM_SEND_FLAG_EAGER,
            Protocol::Introduced => Flag::UCP_AM_SEND_FLAG_EAGER | Flag::UCP_AM_SEND_FLAG_REPLY,
            Protocol::Rendezvous => Flag::UCP_AM_SEND_FLAG_RNDV,
        };
        let index = self.begin();
        let params = self.send_params(index, flags.0);
        let operation = &mut self.operations[index];
        operation.bytes.clear();
        operation.bytes.extend_from_slice(head);
        for part in parts {
            operation.bytes.extend_from_slice(part);
        }
        let (header, data): (&[u8], &[u8]) = match payload {
            Some(payload) => (&operation.bytes, payload),
            None => (&[], &operation.bytes),
        };
        // SAFETY: the endpoint is open. Both slices are on the heap, and the operation keeps them until `finish`.
        let started = calls::request(unsafe {
            let (header, header_len): (*const c_void, _) = (header.as_ptr().cast(), header.len() as _);
            sys::ucp_am_send_nbx(handle, MESSAGE_ID, header, header_len, data.as_ptr().cast(), data.len() as _, &params)
        });
        if let Ok(Some(_)) = started {
            operation.held = match payload {
                Some(payload) => Held::Bulk { ticket, _payload: payload.clone() },
                None => Held::Frame(ticket),
            };
            return Ok(true);
        }
        self.idle.push(index);
        started.map(|_| false)
    }

    /// Fetches `payload` into `buffer`. It always ends in [`Event::Completed`].
    ///
    /// The buffer is `exposed` if the sender could write it through `cma`, which nothing can revoke. If the fetch is then
    /// cancelled, the memory is kept for good.
    pub fn fetch(&mut self, ticket: Ticket, payload: Rendezvous, mut buffer: Buffer, exposed: bool) {
        let index = self.begin();
        let mut params = self.params(index);
        params.cb.recv_am = callback!(on_received: OnReceived as ucp_am_recv_data_nbx_callback_t);
        let started = if buffer.len() == payload.len {
            // SAFETY: the descriptor is used up here. The buffer is on the heap, and is kept untouched until `finish`.
            calls::request(unsafe {
                let place = buffer.as_mut_ptr().cast();
                sys::ucp_am_recv_data_nbx(self.handle, payload.descriptor, place, payload.len as _, &params)
            })
        } else {
            self.decline(payload);
            Err(Status::INVALID_PARAM)
        };
        self.await_completion(index, Held::Place { ticket, buffer, owed: true, exposed }, started);
    }

    /// Flushes an endpoint. It always ends in [`Event::Completed`].
    pub fn flush(&mut self, ticket: Ticket) {
        let index = self.begin();
        let params = self.send_params(index, 0);
        let started = match self.endpoints.get(ticket.endpoint.0) {
            // SAFETY: the endpoint is open.
            Some(&handle) => calls::request(unsafe { sys::ucp_ep_flush_nbx(handle, &params) }),
            None => Err(Status::CANCELED),
        };
        self.await_completion(index, Held::Flush(ticket), started);
    }

    fn await_completion(&mut self, index: usize, held: Held, started: Result<Option<*mut c_void>, Status>) {
        self.operations[index].held = held;
        if !matches!(started, Ok(Some(_))) {
            let status = started.err().unwrap_or(Status::OK);
            self.shared().inbox.events.push(Event::Completed { operation: index, status });
        }
    }

    pub fn decline(&mut self, payload: Rendezvous) {
        // SAFETY: the descriptor is this worker's, and is used up here.
        unsafe { sys::ucp_am_data_release(self.handle, payload.descriptor) }
    }

    /// Stops owing the buffers of `link`'s unfinished receives to anyone. They are freed when UCX lets go of them.
    pub fn disown_receives(&mut self, link: u64) -> Vec<Ticket> {
        let disown = |operation: &mut Operation| match &mut operation.held {
            Held::Place { ticket, owed, .. } if ticket.link == link => mem::take(owed).then_some(*ticket),
            _ => None,
        };
        self.operations.iter_mut().filter_map(disown).collect()
    }

    /// Ends the operation that an [`Event::Completed`] named.
    pub fn finish(&mut self, index: usize, status: Status) -> Done {
        let operation = &mut self.operations[index];
        if self.idle.len() >= WARM_OPERATIONS && operation.bytes.capacity() > 1024 {
            operation.bytes = Vec::new();
        }
        self.idle.push(index);
        match mem::replace(&mut operation.held, Held::Nothing) {
            Held::Nothing => Done::Closed,
            Held::Flush(ticket) => Done::Flushed(ticket),
            Held::Frame(ticket) => Done::Frame(ticket),
            Held::Bulk { ticket, .. } => Done::Bulk(ticket),
            Held::Place { ticket, buffer, owed, exposed: true } if status == Status::CANCELED => {
                mem::forget(buffer);
                Done::Received(ticket, owed.then(|| Buffer::zeroed(ticket.len)))
            }
            Held::Place { ticket, buffer, owed, .. } => Done::Received(ticket, owed.then_some(buffer)),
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
        for operation in &mut self.operations {
            if let Held::Place { buffer, exposed: true, .. } = &mut operation.held {
                mem::forget(mem::take(buffer));
            }
        }
        // SAFETY: with the worker gone nothing points to the boxes, or to what the operations hold, and the context is
        // not used again.
        unsafe {
            sys::ucp_worker_destroy(self.handle);
            ManuallyDrop::drop(&mut self.context);
            drop(Box::from_raw(self.shared));
            self.operations.iter().for_each(|operation| drop(Box::from_raw(operation.to)));
        }
    }
}
