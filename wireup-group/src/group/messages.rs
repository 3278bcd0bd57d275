//! Sending and receiving.

use wireup_core::internal::Lane;
use wireup_core::{Buffer, EAGER_BYTES, Error, ErrorKind, Payload, Phase, Rail, Rank, Tag};

use super::{Group, Timed};
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::request::{Extra, Ticket};
use crate::watch::Subject;
use crate::{Envelope, Message, Request};

/// In place of a rank: receive from whichever has a message with the tag.
pub const ANY_RANK: Option<Rank> = None;

/// # Messages
///
/// Messages from one rank with one tag arrive exactly once and in order, or that rank is reported failed. A rank may
/// send to itself. A message of up to [`EAGER_BYTES`] leaves at once, if the receiver has room for it. A larger one
/// moves when a receive matches it, so it holds up no other tag.
impl Group {
    /// Sends a copy of `payload`, and waits only while too much is already queued for that rank. Its failure may
    /// therefore show only later. [`post_send`](Group::post_send) avoids the copy.
    ///
    /// In [manual mode](crate::Builder::manual) it waits until the message has left, which for a large one is when it
    /// is received.
    #[inline]
    pub fn send(&self, to: Rank, tag: Tag, payload: &[u8]) -> Result<(), Error> {
        self.untimed().send(to, tag, payload)
    }

    /// Like [`send`](Group::send), with a header of up to [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES).
    pub fn send_with_header(&self, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        self.untimed().send_with_header(to, tag, header, payload)
    }

    /// Sends a copy of `payload` if there is room, and says whether there was. It never waits, and is batched like
    /// [`post_send`](Group::post_send).
    pub fn try_send(&self, to: Rank, tag: Tag, payload: &[u8]) -> Result<bool, Error> {
        self.shared.handover.with(|engine| {
            let mut sent = engine.job.try_send(Lane::User, to, tag, &[], payload)?;
            if !sent {
                engine.poll();
                sent = engine.job.try_send(Lane::User, to, tag, &[], payload)?;
            }
            engine.batch_or_flush();
            Ok(sent)
        })
    }

    /// Sends `payload`, copying nothing large, and gives it back when the request completes.
    ///
    /// A lone message leaves at once. The rest of a burst leaves together: see [`flush`](Group::flush).
    pub fn post_send(&self, to: Rank, tag: Tag, payload: impl Into<Payload>) -> Request<Payload> {
        self.post_send_with_header(to, tag, &[], payload)
    }

    /// Like [`post_send`](Group::post_send), with a header of up to [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES).
    pub fn post_send_with_header(
        &self,
        to: Rank,
        tag: Tag,
        header: &[u8],
        payload: impl Into<Payload>,
    ) -> Request<Payload> {
        self.post_payload(to, tag, header, payload.into())
    }

    fn post_payload(&self, to: Rank, tag: Tag, header: &[u8], payload: Payload) -> Request<Payload> {
        let op = self.shared.handover.with(|engine| {
            let op = engine.job.post_send(Lane::User, to, tag, header, payload);
            engine.batch_or_flush();
            op
        });
        Request::new(&self.shared, Subject::Send(to), Some(op), finish_send)
    }

    /// Receives the next message with `tag` from one rank, or from [`ANY_RANK`], into new memory.
    pub fn recv(&self, from: impl Into<Option<Rank>>, tag: Tag) -> Result<Message, Error> {
        self.untimed().recv(from, tag)
    }

    /// Like [`recv`](Group::recv), but into `buffer`, whose length becomes the message's. For a small message this
    /// allocates nothing. One that does not fit is [`ErrorKind::BufferTooSmall`], and stays for a larger buffer.
    pub fn recv_into(&self, from: impl Into<Option<Rank>>, tag: Tag, buffer: &mut Buffer) -> Result<Envelope, Error> {
        self.untimed().recv_into(from, tag, buffer)
    }

    /// Posts a receive, into a buffer or, given `None`, into new memory. Receives match in the order posted.
    pub fn post_recv(
        &self,
        from: impl Into<Option<Rank>>,
        tag: Tag,
        buffer: impl Into<Option<Buffer>>,
    ) -> Request<Message> {
        self.post_buffer(from.into(), tag, buffer.into(), None)
    }

    /// Like [`post_recv`](Group::post_recv), but a message over [`EAGER_BYTES`] crosses only `rail`, which is one of
    /// [`rails`](Group::rails). It is for `wireup check`, and is no part of the public API.
    #[doc(hidden)]
    pub fn post_recv_on(
        &self,
        from: Rank,
        tag: Tag,
        buffer: impl Into<Option<Buffer>>,
        rail: Rail,
    ) -> Request<Message> {
        self.post_buffer(Some(from), tag, buffer.into(), Some(rail))
    }

    fn post_buffer(
        &self,
        from: Option<Rank>,
        tag: Tag,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
    ) -> Request<Message> {
        let op = self.shared.handover.with(|engine| engine.post_recv(from, tag, buffer, rail));
        Request::new(&self.shared, Subject::Recv(from, tag), Some(op), finish_recv)
    }
}

fn finish_send(engine: &mut Engine, ticket: &mut Ticket) -> Option<Result<Payload, Error>> {
    Some(match engine.take_sent(ticket.op?)? {
        (Ok(()), payload) => Ok(payload),
        (Err(error), payload) => {
            ticket.extra = Extra::Unsent(payload);
            Err(error)
        }
    })
}

fn finish_recv(engine: &mut Engine, ticket: &mut Ticket) -> Option<Result<Message, Error>> {
    Some(engine.take_received(ticket.op?)?.map_err(|(error, buffer)| {
        ticket.extra = buffer.map_or(Extra::None, Extra::Unfilled);
        error
    }))
}

impl Timed<'_> {
    /// [`Group::send`]. If it times out, nothing has been sent. In manual mode, a message that cannot be withdrawn by
    /// then counts as sent, and goes on during later calls.
    #[inline]
    pub fn send(self, to: Rank, tag: Tag, payload: &[u8]) -> Result<(), Error> {
        self.send_with_header(to, tag, &[], payload)
    }

    /// [`Group::send_with_header`], which times out as [`send`](Timed::send) does.
    pub fn send_with_header(self, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        let group = self.group;
        if group.standby.is_some() {
            let copied = |engine: &mut Engine| match engine.job.send_now(Lane::User, to, tag, header, payload) {
                Ok(false) => None,
                result => Some(result.map(drop)),
            };
            return group.shared.block(self.limit, Subject::Send(to), copied)?;
        }
        // With no thread to finish it, the send has to be seen on its way (I2).
        let copy = match payload.len() {
            ..=EAGER_BYTES => group.shared.handover.with(|engine| engine.copy_small(payload)),
            _ => group.copy_to_send(payload)?,
        };
        let mut request = group.post_payload(to, tag, header, copy);
        match request.wait_within(self.limit) {
            Err(error) if error.kind() == ErrorKind::TimedOut && !request.cancel() => request.test().map(drop),
            result => result.map(drop),
        }
    }

    /// [`Group::recv`].
    pub fn recv(self, from: impl Into<Option<Rank>>, tag: Tag) -> Result<Message, Error> {
        self.receive(from.into(), tag, None).map_err(|(error, _)| error)
    }

    /// [`Group::recv_into`]. If it times out with a large message half way into the buffer, that memory is kept for
    /// the next receive, and `buffer` is replaced by one of the same capacity.
    pub fn recv_into(self, from: impl Into<Option<Rank>>, tag: Tag, buffer: &mut Buffer) -> Result<Envelope, Error> {
        let capacity = buffer.capacity();
        match self.receive(from.into(), tag, Some(std::mem::take(buffer))) {
            Ok(message) => {
                let envelope = message.envelope();
                *buffer = message.into_payload();
                Ok(envelope)
            }
            Err((error, returned)) => {
                *buffer = returned.map_or_else(|| self.group.allocate(capacity), Ok)?;
                Err(error)
            }
        }
    }

    /// Posts and waits under one lock.
    fn receive(
        self,
        from: Option<Rank>,
        tag: Tag,
        mut buffer: Option<Buffer>,
    ) -> Result<Message, (Error, Option<Buffer>)> {
        let (shared, mut posted) = (&self.group.shared, None);
        let result = shared.block(self.limit, Subject::Recv(from, tag), |engine| {
            let op = *posted.get_or_insert_with(|| engine.job.post_recv(Lane::User, from, tag, buffer.take(), None));
            engine.take_received(op)
        });
        result.unwrap_or_else(|timed_out| {
            let Some(op) = posted else { return Err((timed_out, buffer)) };
            shared.handover.with(|engine| {
                let cancelled = engine.job.cancel(op);
                match engine.take_received(op) {
                    Some(Err((_, buffer))) if cancelled => Err((timed_out, buffer)),
                    Some(result) => result,
                    None => {
                        engine.job.abandon(op);
                        Err((timed_out, None))
                    }
                }
            })
        })
    }
}

impl Group {
    pub(super) fn check_length(&self, len: usize) -> Result<(), Error> {
        let limit = self.facts.max_message_bytes;
        if len <= limit {
            return Ok(());
        }
        let problem = format!("the message has {len} bytes, and the limit is {limit}");
        Err(Error::new(ErrorKind::TooLarge, Phase::Transfer, problem))
    }

    /// Copies without the lock, and not at all if the copy would only be refused.
    pub(super) fn copy_to_send(&self, bytes: &[u8]) -> Result<Payload, Error> {
        let (len, mut copy) = (bytes.len(), Vec::new());
        self.check_length(len)?;
        let no_memory = |_| Error::new(ErrorKind::Exhausted, Phase::Transfer, format!("cannot allocate {len} bytes"));
        copy.try_reserve_exact(len).map_err(no_memory)?;
        copy.extend_from_slice(bytes);
        Ok(copy.into())
    }
}
