//! Posting and cancelling operations on a hub's connections.

use super::Hub;
use crate::frame::{Lane, MAX_HEADER_BYTES};
use crate::mailbox::{Body, Mail, Source, Topic};
use crate::{Buffer, Completion, ConnectionId, Error, ErrorKind, OpId, Payload, Phase, Rail, Tag, Transport};

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, Phase::Transfer, "the operation was cancelled")
}

impl Hub {
    /// Refuses a message that is over a limit.
    #[inline]
    pub fn check_sizes(&self, header: &[u8], len: usize) -> Result<(), Error> {
        let (what, len, limit) = match self.shared.config.max_message_bytes {
            limit if len > limit => ("message", len, limit),
            _ if header.len() > MAX_HEADER_BYTES => ("header", header.len(), MAX_HEADER_BYTES),
            _ => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::TooLarge,
            Phase::Transfer,
            format!("the {what} has {len} bytes, and the limit is {limit}"),
        ))
    }

    #[inline]
    fn check_open(&self, id: ConnectionId) -> Result<(), Error> {
        match self.connections.get(id.0) {
            #[cfg(wireup_faults)]
            Some(connection) if !connection.is_ready() && crate::faults::Race::NotConnected.is_back() => {
                Err(Error::new(ErrorKind::Unreachable, Phase::Transfer, "not connected"))
            }
            Some(connection) => connection.refuses_sends().map_or(Ok(()), Err),
            None => Err(Error::new(ErrorKind::Closed, Phase::Transfer, "the connection has ended")),
        }
    }

    /// Posts a send to the connection that the owner has looked up, or fails it with the owner's error.
    #[inline]
    pub fn post_send(
        &mut self,
        to: Result<ConnectionId, Error>,
        lane: Lane,
        tag: Tag,
        header: &[u8],
        payload: Payload,
    ) -> OpId {
        let checked = self.check_sizes(header, payload.len()).and(self.shared.mailbox.check_room()).and(to);
        match checked.and_then(|id| self.check_open(id).map(|()| id)) {
            #[cfg(wireup_faults)]
            Ok(id) if crate::faults::Race::BorrowedHeader.is_back() && self.get(id).is_some_and(|c| !c.is_open()) => {
                let op = self.shared.mailbox.start_send(id);
                self.with(id, |connection, _| {
                    connection.outbox.post_with_shared_header(lane, tag, header, payload, op)
                });
                op
            }
            Ok(id) => {
                let op = self.shared.mailbox.start_send(id);
                self.with(id, |connection, _| connection.outbox.post(lane, tag, header, payload, op));
                op
            }
            Err(error) => self.shared.mailbox.refuse(Completion::SendFailed(error, payload)),
        }
    }

    #[inline]
    pub fn try_send(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        tag: Tag,
        header: &[u8],
        payload: &[u8],
    ) -> Result<bool, Error> {
        self.check_sizes(header, payload.len())?;
        self.check_open(id)?;
        Ok(self.with(id, |connection, shared| connection.outbox.try_copy(lane, tag, header, payload, shared))
            == Some(true))
    }

    /// Sends a small message on a connection that is at rest, with no flush needed. False means that nothing was done.
    #[inline]
    pub fn send_at_once(
        &mut self,
        id: ConnectionId,
        (lane, tag): (Lane, Tag),
        header: &[u8],
        payload: &[u8],
        transport: &mut dyn Transport,
    ) -> bool {
        let fits = self.check_sizes(header, payload.len()).is_ok();
        let Some(connection) = self.connections.get_mut(id.0).filter(|it| fits && it.resting) else {
            return false;
        };
        if !connection.outbox.try_eager(lane, tag, header, payload) {
            return false;
        }
        connection.transmit(0, &mut self.shared, transport);
        if !connection.is_at_rest() {
            self.with(id, |_, _| ());
        }
        true
    }

    #[inline]
    pub fn post_recv(&mut self, topic: Topic, buffer: Option<Buffer>, rail: Option<Rail>) -> OpId {
        if let Err(error) = self.shared.mailbox.check_room() {
            return self.shared.mailbox.refuse(Completion::RecvFailed(error, buffer));
        }
        let (op, found) = self.shared.mailbox.post(topic, buffer, rail);
        if let Some((claim, mail)) = found {
            self.release(&mail);
            match (mail.body, mail.charge) {
                (Body::Offer(offer), Some((id, _))) => {
                    self.with(id, |connection, shared| connection.fetch(offer, claim, mail.envelope, shared));
                }
                (body, _) => self.shared.mailbox.deliver_body(claim, mail.envelope, body),
            }
        }
        op
    }

    #[inline]
    fn release(&mut self, mail: &Mail) {
        match mail.charge {
            Some((id, _)) if self.get(id).is_some() => {
                self.with(id, |connection, shared| connection.release(mail, shared));
            }
            Some((_, cost)) => self.shared.pools[mail.envelope.topic.lane as usize].release_orphan(cost),
            None => {}
        }
    }

    /// Cancels an operation that has not reached the wire, or been matched.
    pub fn cancel(&mut self, op: OpId) -> bool {
        match self.shared.mailbox.sending_on(op) {
            Some(id) => {
                self.with(id, |connection, shared| connection.outbox.cancel(op, &cancelled(), shared)) == Some(true)
            }
            None => self.shared.mailbox.fail_posted(op, &cancelled()),
        }
    }

    /// Takes nothing more from one source, or from any: throws its messages away, and fails its receives.
    pub fn stop_receiving(&mut self, source: Source, error: &Error) {
        let picked = |other: Source| source == Source::Any || other == source;
        match source {
            Source::Connection(id) => drop(self.with(id, |connection, _| connection.discard())),
            _ => self.with_each(|connection, _| {
                if picked(connection.source()) {
                    connection.discard();
                }
            }),
        }
        self.shared.mailbox.fail_topics(|topic| picked(topic.source), error);
        for mail in self.shared.mailbox.purge(|mail| picked(mail.envelope.topic.source)) {
            self.release(&mail);
            if let (Body::Offer(offer), Some((id, _))) = (mail.body, mail.charge) {
                self.with(id, |connection, _| connection.settle(offer, false));
            }
        }
    }

    pub fn unmatched_bytes(&self) -> usize {
        self.shared.pools.iter().map(|pool| pool.held() as usize).sum()
    }
}
