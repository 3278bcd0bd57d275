//! A worker's operations, and the memory that they hold.
//!
//! Whatever UCX has been given a pointer to, headers included, stays here until UCX has completed the operation or the
//! worker has been destroyed (I5). The flag that asks UCX to copy a header is never used: 1.16.0 to 1.18.0 get it wrong.

use std::ffi::c_void;
use std::mem;

use wireup_core::{Buffer, Payload};

use super::{EndpointId, MESSAGE_ID, Worker};
use crate::ffi::calls::{self, Status};
use crate::ffi::inbox::{self, Event, Rendezvous, Return};
use crate::ffi::sys;

/// How many idle operations keep the memory of their last message.
const WARM_OPERATIONS: usize = 32;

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

pub(super) enum Held {
    Nothing,
    Flush(Ticket),
    Frame(Ticket),
    Bulk { ticket: Ticket, _payload: Payload },
    Place { ticket: Ticket, buffer: Buffer, owed: bool, exposed: bool },
}

pub(super) struct Operation {
    pub to: *mut Return,
    /// A whole frame, or the header of a bulk.
    bytes: Vec<u8>,
    pub held: Held,
}

impl Worker {
    #[inline]
    pub(super) fn begin(&mut self) -> usize {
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
    pub(super) fn send_params(&self, index: usize, flags: u32) -> sys::ucp_request_param_t {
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
            calls::ucp_am_send_nbx(
                handle,
                MESSAGE_ID,
                header,
                header_len,
                data.as_ptr().cast(),
                data.len() as _,
                &params,
            )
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
                calls::ucp_am_recv_data_nbx(self.handle, payload.descriptor, place, payload.len as _, &params)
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
            Some(&handle) => calls::request(unsafe { calls::ucp_ep_flush_nbx(handle, &params) }),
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
        unsafe { calls::ucp_am_data_release(self.handle, payload.descriptor) }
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
            Held::Flush(ticket) => {
                if self.abandoned.contains(&ticket.endpoint) {
                    self.close(ticket.endpoint);
                }
                Done::Flushed(ticket)
            }
            Held::Frame(ticket) => Done::Frame(ticket),
            Held::Bulk { ticket, .. } => Done::Bulk(ticket),
            Held::Place { ticket, buffer, owed, exposed: true } if status == Status::CANCELED => {
                mem::forget(buffer);
                Done::Received(ticket, owed.then(|| Buffer::zeroed(ticket.len)))
            }
            Held::Place { ticket, buffer, owed, .. } => Done::Received(ticket, owed.then_some(buffer)),
        }
    }
}
