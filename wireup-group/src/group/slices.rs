//! Blocking calls on the caller's own slices (I15).

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use wireup_core::internal::scope;
use wireup_core::{Buffer, EAGER_BYTES, Error, Payload, Rank, Tag};

use super::{Group, Timed};
use crate::Envelope;

/// # Slices
///
/// These calls work on plain numbers where they lie, and copy nothing large. When one returns, in any way, nothing refers
/// to its slices any more. For the posted forms, give [`post_send`](Group::post_send) a [`Payload::from_numbers`], and
/// [`post_recv`](Group::post_recv) a [`Buffer::from_owner`].
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use wireup_group::{Rank, Tag};
///
/// let (peer, mine) = (Rank(1 - group.rank().0), vec![group.rank().0 as f32; 100_000]);
/// let mut theirs = vec![0f32; mine.len()];
/// group.send_recv((peer, Tag(0), &mine), (peer, Tag(0), &mut theirs))?;
/// assert_eq!(theirs[99_999], peer.0 as f32);
/// # Ok(()) });
/// ```
impl Group {
    /// Sends `numbers`. If they are over [`EAGER_BYTES`], it waits until they have been received, so ranks that each
    /// send before they receive need [`send_recv`](Group::send_recv).
    #[inline]
    pub fn send_slice<N: Pod>(&self, to: Rank, tag: Tag, numbers: &[N]) -> Result<(), Error> {
        self.untimed().send_slice(to, tag, numbers)
    }

    /// Sends `parts` as one message.
    pub fn send_vectored<N: Pod>(&self, to: Rank, tag: Tag, parts: &[&[N]]) -> Result<(), Error> {
        self.untimed().send_vectored(to, tag, parts)
    }

    /// Receives the next message with `tag` into the start of `numbers`. [`Envelope::payload_bytes`] says how much of
    /// them it fills. One that does not fit is [`BufferTooSmall`](crate::ErrorKind::BufferTooSmall), and stays
    /// for a larger slice.
    #[inline]
    pub fn recv_slice<N: Pod>(
        &self,
        from: impl Into<Option<Rank>>,
        tag: Tag,
        numbers: &mut [N],
    ) -> Result<Envelope, Error> {
        self.untimed().recv_slice(from, tag, numbers)
    }

    /// Receives one message into `parts`, each of which is filled before the next.
    pub fn recv_vectored<N: Pod>(
        &self,
        from: impl Into<Option<Rank>>,
        tag: Tag,
        parts: &mut [&mut [N]],
    ) -> Result<Envelope, Error> {
        self.untimed().recv_vectored(from, tag, parts)
    }

    /// Sends and receives at once, so that ranks which all do so cannot wait for each other. After an error the outgoing
    /// message has been sent whole or recalled, and the incoming one is left for the next receive, unless its sender has
    /// recalled it likewise.
    pub fn send_recv<S: Pod, R: Pod>(
        &self,
        send: (Rank, Tag, &[S]),
        receive: (impl Into<Option<Rank>>, Tag, &mut [R]),
    ) -> Result<Envelope, Error> {
        self.untimed().send_recv(send, receive)
    }
}

impl Timed<'_> {
    /// [`Group::send_slice`]. If it times out, the message will not be received. One that may have arrived by then counts
    /// as sent, and a copy goes on.
    #[inline]
    pub fn send_slice<N: Pod>(self, to: Rank, tag: Tag, numbers: &[N]) -> Result<(), Error> {
        match cast_slice(numbers) {
            bytes if bytes.len() <= EAGER_BYTES => self.send(to, tag, bytes),
            bytes => scope(|scope| self.send_lent(to, tag, Payload::lent(scope.lend(bytes)))),
        }
    }

    /// [`Group::send_vectored`], which times out as [`send_slice`](Timed::send_slice) does.
    pub fn send_vectored<N: Pod>(self, to: Rank, tag: Tag, parts: &[&[N]]) -> Result<(), Error> {
        if parts.iter().fold(0, |all, part| size_of_val(*part).saturating_add(all)) <= EAGER_BYTES {
            return self.send_slice(to, tag, &parts.concat());
        }
        scope(|scope| {
            let parts = parts.iter().map(|part| Payload::lent(scope.lend(cast_slice(part))));
            self.send_lent(to, tag, Payload::vectored(parts))
        })
    }

    fn send_lent(self, to: Rank, tag: Tag, payload: Payload) -> Result<(), Error> {
        self.group.post_send(to, tag, payload).finish_within(self.limit).map(drop)
    }

    /// [`Group::recv_slice`]. If it times out, the message is left for the next receive, and what `numbers` hold is
    /// unspecified.
    #[inline]
    pub fn recv_slice<N: Pod>(
        self,
        from: impl Into<Option<Rank>>,
        tag: Tag,
        numbers: &mut [N],
    ) -> Result<Envelope, Error> {
        let (from, bytes) = (from.into(), cast_slice_mut(numbers));
        match self.take_soon(from, tag, bytes) {
            Some(envelope) => Ok(envelope),
            None => scope(|scope| self.receive_lent(from, tag, Buffer::lent(scope.lend_mut(bytes)))),
        }
    }

    /// [`Group::recv_vectored`], which times out as [`recv_slice`](Timed::recv_slice) does.
    pub fn recv_vectored<N: Pod>(
        self,
        from: impl Into<Option<Rank>>,
        tag: Tag,
        parts: &mut [&mut [N]],
    ) -> Result<Envelope, Error> {
        let from = from.into();
        scope(|scope| {
            let parts = parts.iter_mut().map(|part| Buffer::lent(scope.lend_mut(cast_slice_mut(part))));
            self.receive_lent(from, tag, Buffer::vectored(parts))
        })
    }

    #[inline]
    fn receive_lent(self, from: Option<Rank>, tag: Tag, buffer: Buffer) -> Result<Envelope, Error> {
        self.receive(from, tag, Some(buffer)).map(|message| message.envelope()).map_err(|(error, _)| error)
    }

    /// [`Group::send_recv`].
    pub fn send_recv<S: Pod, R: Pod>(
        self,
        (to, send_tag, outgoing): (Rank, Tag, &[S]),
        (from, tag, incoming): (impl Into<Option<Rank>>, Tag, &mut [R]),
    ) -> Result<Envelope, Error> {
        let (group, from, limit) = (self.group, from.into(), self.limit.starting_now());
        group.shared.outer(to).and(group.shared.source(from))?;
        scope(|scope| {
            let mut receive = group.post_recv(from, tag, Buffer::lent(scope.lend_mut(cast_slice_mut(incoming))));
            let mut send = group.post_send(to, send_tag, Payload::lent(scope.lend(cast_slice(outgoing))));
            // Once the receive has failed, the send is not waited for: the peer may be doing the same.
            let exchanged = receive.wait_beside(&send, limit).and_then(|_| match receive.has_failed() {
                true => send.recall().map(drop).or(Ok(())),
                false => send.finish_within(limit).map(drop),
            });
            if exchanged.is_err() {
                _ = send.recall();
                receive.undo();
            }
            exchanged.and_then(|()| receive.wait()).map(|message| message.envelope())
        })
    }
}
