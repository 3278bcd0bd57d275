//! Sending and receiving.

use wireup_core::internal::TRAY_BYTES;
use wireup_core::{Buffer, EAGER_BYTES, Error, ErrorKind, Payload, Phase, Rail, Rank, Tag};
use wireup_job::View;

use super::{Group, Timed};
use crate::engine::Engine;
use crate::handover::{Engine as _, Turn};
use crate::request::{Extra, Ticket};
use crate::shared::Limit;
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
    /// therefore show only later, and at the latest in [`close`](Group::close). Copies are bounded by
    /// [`copy_budget_bytes`](crate::Builder::copy_budget_bytes), and a lack of memory for one is
    /// [`ErrorKind::Exhausted`]. [`post_send`](Group::post_send) avoids the copy.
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
        let (to, topic) = (self.shared.outer(to)?, self.shared.topic(tag));
        if payload.len() > EAGER_BYTES {
            return self.try_send_large(to, tag, payload).map_err(|error| self.shared.view.localize(error));
        }
        let sent = self.shared.handover.with(|engine| {
            let sent = engine.job.try_send(topic, to, &[], payload)? || engine.try_send_again(topic, to, payload)?;
            engine.batch_or_flush();
            Ok(sent)
        });
        sent.map_err(|error| self.shared.view.localize(error))
    }

    /// Sends `payload`, copying nothing large, and gives it back when the request completes.
    ///
    /// A lone message leaves at once. The rest of a burst leaves together: see [`flush`](Group::flush).
    ///
    /// If the request is dropped before the send is over, the payload's [owner](Payload::from_owner) is dropped by
    /// whichever thread is driving then, which may be the standby thread. The destructor may use the group, and a panic
    /// in it is contained. It should be brief, since the standby thread sends no heartbeats meanwhile.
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
        self.shared.handover.with(|engine| {
            let request = self.start_send(engine, to, tag, header, payload);
            engine.batch_or_flush();
            request
        })
    }

    #[inline]
    pub(super) fn start_send(
        &self,
        engine: &mut Engine,
        to: Rank,
        tag: Tag,
        header: &[u8],
        payload: Payload,
    ) -> Request<Payload> {
        let to = match self.shared.outer(to) {
            Ok(to) => to,
            Err(error) => {
                return Request::refused(&self.shared, Subject::Send(to, tag), error)
                    .with_extra(Extra::Unsent(payload));
            }
        };
        let (op, kept) = engine.post_send(to, self.shared.topic(tag), header, payload);
        let request = Request::new(&self.shared, Subject::Send(to, tag), Some(op), finish_send);
        if let Some(payload) = kept { request.with_extra(Extra::Lent(payload)) } else { request }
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
        self.shared.handover.with(|engine| {
            let request = self.start_recv(engine, from, tag, buffer, rail);
            engine.flush_matched();
            request
        })
    }

    #[inline]
    pub(super) fn start_recv(
        &self,
        engine: &mut Engine,
        from: Option<Rank>,
        tag: Tag,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
    ) -> Request<Message> {
        let topic = self.shared.topic(tag);
        let from = match self.shared.source(from) {
            Ok(from) => from,
            Err(error) => {
                let refused = Request::refused(&self.shared, Subject::Recv(from, topic), error);
                return refused.with_extra(buffer.map_or(Extra::None, Extra::Unfilled));
            }
        };
        let extra = if buffer.as_ref().is_some_and(Buffer::is_lent) { Extra::IntoLent } else { Extra::None };
        let op = engine.job.post_recv(topic, from, buffer, rail);
        Request::new(&self.shared, Subject::Recv(from, topic), Some(op), finish_recv).with_extra(extra)
    }
}

fn finish_send(engine: &mut Engine, _: &View, ticket: &mut Ticket) -> Option<Result<Payload, Error>> {
    let (result, mut payload) = engine.take_sent(ticket.op?)?;
    if let Extra::Lent(original) = &mut ticket.extra {
        payload = std::mem::take(original);
    }
    Some(match result {
        Ok(()) => Ok(payload),
        Err(error) => {
            ticket.extra = Extra::Unsent(payload);
            Err(error)
        }
    })
}

fn finish_recv(engine: &mut Engine, view: &View, ticket: &mut Ticket) -> Option<Result<Message, Error>> {
    Some(engine.take_received(view, ticket.op?)?.map_err(|(error, buffer)| {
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
        let shared = &self.group.shared;
        if payload.len() <= EAGER_BYTES && self.group.standby.is_some() {
            let (to, topic) = (shared.outer(to)?, shared.topic(tag));
            let sent = shared.handover.with(|engine| {
                let sent = engine.job.send_now(topic, to, header, payload);
                engine.flush();
                sent
            });
            if sent.map_err(|error| shared.view.localize(error))? {
                return Ok(());
            }
        }
        self.send_slowly(to, tag, header, payload)
    }

    #[inline(never)]
    fn send_slowly(self, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        let group = self.group;
        if payload.len() > EAGER_BYTES {
            return self.send_large(group.shared.outer(to)?, tag, header, payload);
        }
        if group.standby.is_some() {
            let (to, topic) = (group.shared.outer(to)?, group.shared.topic(tag));
            let copied = |engine: &mut Engine| match engine.job.try_send(topic, to, header, payload) {
                Ok(false) => None,
                result => Some(result.map(drop)),
            };
            return group
                .shared
                .block(self.limit, Subject::Send(to, tag), copied)?
                .map_err(|error| group.shared.view.localize(error));
        }
        let copy = group.shared.handover.with(|engine| engine.copy_small(payload));
        see_off(group.post_payload(to, tag, header, copy), self.limit)
    }

    /// From here on, `to` is the job's rank.
    fn send_large(self, to: Rank, tag: Tag, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        let (group, limit) = (self.group, self.limit.starting_now());
        let localize = |error| group.shared.view.localize(error);
        group.check_length(payload.len())?;
        let room = |engine: &mut Engine| {
            engine.job.reserve_copy(to, payload.len()).map(|has_room| has_room.then_some(())).transpose()
        };
        group.shared.block(limit, Subject::Copy(to, tag), room)?.map_err(localize)?;
        if group.standby.is_some() {
            return group.send_reserved(to, tag, header, payload, Engine::flush).map_err(localize);
        }
        let copy = group.copy_reserved(to, payload)?;
        let op = group.shared.handover.with(|engine| {
            let copy = engine.loans.lend(copy, Some(to));
            engine.job.post_send(group.shared.topic(tag), to, header, copy)
        });
        let finish = |engine: &mut Engine, _: &View, ticket: &mut Ticket| Some(engine.take_sent(ticket.op?)?.0);
        see_off(Request::new(&group.shared, Subject::Send(to, tag), Some(op), finish), limit)
    }

    /// [`Group::recv`].
    pub fn recv(self, from: impl Into<Option<Rank>>, tag: Tag) -> Result<Message, Error> {
        self.receive(from.into(), tag, None).map_err(|(error, _)| error)
    }

    /// [`Group::recv_into`]. If it times out with a large message half way into the buffer, that memory is kept for
    /// the next receive, and `buffer` is replaced by one of the same capacity, unless it is [the caller's](Buffer::from_owner).
    pub fn recv_into(self, from: impl Into<Option<Rank>>, tag: Tag, buffer: &mut Buffer) -> Result<Envelope, Error> {
        let (from, capacity) = (from.into(), buffer.capacity());
        if let Some(envelope) = self.take_soon(from, tag, buffer.whole_mut()) {
            buffer.set_len(envelope.payload_bytes());
            return Ok(envelope);
        }
        match self.receive(from, tag, Some(std::mem::take(buffer))) {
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

    /// Copies a small message into `room` if it is there or comes at once, which takes no operation.
    #[inline]
    pub(super) fn take_soon(self, from: Option<Rank>, tag: Tag, room: &mut [u8]) -> Option<Envelope> {
        let (shared, from) = (&self.group.shared, from.filter(|_| (1..=TRAY_BYTES).contains(&room.len()))?);
        let (topic, outer, mut expected, mut envelope) = (shared.topic(tag), shared.outer(from).ok()?, None, None);
        let turn = |engine: &mut Engine, (): &mut ()| {
            match &expected {
                Some(expected) => engine.job.poll_expected(expected),
                None => expected = engine.job.expect(topic, outer),
            }
            let Some(expected) = &expected else { return Turn::GiveUp };
            let taking = engine.job.take_now(expected, |header, payload| {
                let Some(room) = room.get_mut(..payload.len()) else { return false };
                room.copy_from_slice(payload);
                envelope = Some(Envelope::of(from, tag, header, payload.len()));
                true
            });
            engine.turn(taking)
        };
        _ = shared.handover.dash((&mut (), self.limit.allows_a_dash()), turn, |_, ()| ());
        envelope
    }

    /// Posts and waits under one lock.
    #[inline]
    pub(super) fn receive(
        self,
        from: Option<Rank>,
        tag: Tag,
        mut buffer: Option<Buffer>,
    ) -> Result<Message, (Error, Option<Buffer>)> {
        let (shared, mut posted) = (&self.group.shared, None);
        let (from, topic) = match shared.source(from) {
            Ok(from) => (from, shared.topic(tag)),
            Err(error) => return Err((error, buffer)),
        };
        let is_lent = buffer.as_ref().is_some_and(Buffer::is_lent);
        let localize = |(error, buffer)| (shared.view.localize(error), buffer);
        let result = shared.block(self.limit, Subject::Recv(from, topic), |engine| {
            let op = *posted.get_or_insert_with(|| engine.job.post_recv(topic, from, buffer.take(), None));
            engine.take_received(&shared.view, op)
        });
        result.map(|result| result.map_err(localize)).unwrap_or_else(|timed_out| {
            let Some(op) = posted else { return Err((timed_out, buffer)) };
            if is_lent {
                let mut request = Request::new(shared, Subject::Recv(from, topic), Some(op), finish_recv);
                return request.recall().map_err(|error| {
                    (if error.kind() == ErrorKind::Cancelled { timed_out } else { error }, request.reclaim())
                });
            }
            shared.handover.with(|engine| {
                let cancelled = engine.job.cancel(op);
                match engine.take_received(&shared.view, op) {
                    Some(Err((_, buffer))) if cancelled => Err((timed_out, buffer)),
                    Some(result) => result.map_err(localize),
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

    fn try_send_large(&self, to: Rank, tag: Tag, payload: &[u8]) -> Result<bool, Error> {
        self.check_length(payload.len())?;
        let has_room = self.shared.handover.with(|engine| {
            if engine.job.reserve_copy(to, payload.len())? {
                return Ok(true);
            }
            engine.poll();
            engine.job.reserve_copy(to, payload.len())
        })?;
        if has_room {
            self.send_reserved(to, tag, &[], payload, Engine::batch_or_flush)?;
        }
        Ok(has_room)
    }

    /// Makes a copy for which there is room, without the lock. If it cannot, it gives the room back.
    fn copy_reserved(&self, to: Rank, payload: &[u8]) -> Result<Payload, Error> {
        let release = |_: &Error| self.shared.handover.with(|engine| engine.job.release_copy(to, payload.len()));
        Payload::try_copy_from_slice(payload).inspect_err(release)
    }

    fn send_reserved(
        &self,
        to: Rank,
        tag: Tag,
        header: &[u8],
        payload: &[u8],
        start: fn(&mut Engine),
    ) -> Result<(), Error> {
        let copy = self.copy_reserved(to, payload)?;
        self.shared.handover.with(|engine| {
            // Freeing a large copy takes long too, so it is lent like any other payload.
            let copy = engine.loans.lend(copy, None);
            engine.job.send_copy(self.shared.topic(tag), to, header, copy).inspect(|()| start(engine))
        })
    }
}

/// With no thread to finish it, a send has to be seen on its way (I2).
fn see_off<T>(mut request: Request<T>, limit: Limit) -> Result<(), Error> {
    match request.wait_within(limit) {
        Err(error) if error.kind() == ErrorKind::TimedOut && !request.cancel() => request.test().map(drop),
        result => result.map(drop),
    }
}
