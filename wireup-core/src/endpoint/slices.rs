//! Blocking calls on the caller's own slices (I15).

use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use wireup_memory::scope;

use super::Endpoint;
use crate::{Buffer, Completion, ConnectionId, Envelope, Error, ErrorKind, OpId, Payload, Phase, Tag, Time, Transport};

/// # Slices
///
/// These calls [`wait`](Endpoint::wait) until they are over, or for `timeout`. A large message is not copied. When a call
/// returns, in any way, nothing refers to its slices any more. After [`ErrorKind::TimedOut`], the message has not been
/// sent, or is left for the next receive, and what the slice holds is unspecified.
///
/// ```
/// use wireup_core::{ConnectionId, Endpoint, Error, Tag, Transport};
///
/// fn swap<T: Transport>(endpoint: &mut Endpoint<T>, peer: ConnectionId, mine: &[f32]) -> Result<Vec<f32>, Error> {
///     let mut theirs = vec![0f32; mine.len()];
///     let envelope = endpoint.send_recv((peer, Tag(0), mine), (peer, Tag(0), &mut theirs), None)?;
///     theirs.truncate(envelope.payload_bytes() / size_of::<f32>());
///     Ok(theirs)
/// }
/// ```
impl<T: Transport> Endpoint<T> {
    /// Sends `numbers`. If they are over [`EAGER_BYTES`](crate::EAGER_BYTES), it waits until they have been received.
    pub fn send_slice<N: Pod>(
        &mut self,
        connection: ConnectionId,
        tag: Tag,
        numbers: &[N],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        self.send_vectored(connection, tag, &[numbers], timeout)
    }

    /// Sends `parts` as one message.
    pub fn send_vectored<N: Pod>(
        &mut self,
        connection: ConnectionId,
        tag: Tag,
        parts: &[&[N]],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        scope(|scope| {
            let payload = Payload::vectored(parts.iter().map(|part| Payload::lent(scope.lend(cast_slice(part)))));
            let send = self.post_send(connection, tag, payload);
            self.finish([send], timeout).map(drop)
        })
    }

    /// Receives the next message with `tag` into the start of `numbers`, from one connection or, given `None`, from any.
    pub fn recv_slice<N: Pod>(
        &mut self,
        from: impl Into<Option<ConnectionId>>,
        tag: Tag,
        numbers: &mut [N],
        timeout: Option<Duration>,
    ) -> Result<Envelope, Error> {
        self.recv_vectored(from, tag, &mut [numbers], timeout)
    }

    /// Receives one message into `parts`, each of which is filled before the next.
    pub fn recv_vectored<N: Pod>(
        &mut self,
        from: impl Into<Option<ConnectionId>>,
        tag: Tag,
        parts: &mut [&mut [N]],
        timeout: Option<Duration>,
    ) -> Result<Envelope, Error> {
        let from = from.into();
        scope(|scope| {
            let parts = parts.iter_mut().map(|part| Buffer::lent(scope.lend_mut(cast_slice_mut(part))));
            let receive = self.post_recv_from(from, tag, Some(Buffer::vectored(parts)));
            self.finish([receive], timeout)?.ok_or_else(super::closed)
        })
    }

    /// Sends and receives at once, so that peers which all do so cannot wait for each other. If one half fails, the other
    /// is ended too, and may have taken place.
    pub fn send_recv<S: Pod, R: Pod>(
        &mut self,
        (to, send_tag, outgoing): (ConnectionId, Tag, &[S]),
        (from, tag, incoming): (impl Into<Option<ConnectionId>>, Tag, &mut [R]),
        timeout: Option<Duration>,
    ) -> Result<Envelope, Error> {
        let from = from.into();
        scope(|scope| {
            let receive = self.post_recv_from(from, tag, Some(Buffer::lent(scope.lend_mut(cast_slice_mut(incoming)))));
            let send = self.post_send(to, send_tag, Payload::lent(scope.lend(cast_slice(outgoing))));
            self.finish([send, receive], timeout)?.ok_or_else(super::closed)
        })
    }

    /// Waits for `ops`, of which a receive is the last, and drops their memory. Gives the envelope of that receive.
    fn finish<const N: usize>(&mut self, ops: [OpId; N], timeout: Option<Duration>) -> Result<Option<Envelope>, Error> {
        let deadline = timeout.map_or(Time::NEVER, |timeout| self.transport.now() + timeout);
        let is_over = |this: &Self| ops.iter().all(|&op| this.hub.is_done(op));
        let has_failed = |this: &Self| ops.iter().any(|&op| this.hub.has_failed(op));
        self.poll();
        while !is_over(self) && !has_failed(self) && self.transport.now() < deadline {
            self.wait(timeout.map(|_| deadline - self.transport.now()));
        }
        if !is_over(self) {
            ops.into_iter().for_each(|op| self.recall(op));
        }
        while !is_over(self) {
            self.wait(None);
        }
        // A call that fails leaves its message for the next one.
        if has_failed(self) {
            ops.into_iter().for_each(|op| self.hub.recall(op));
        }
        let (mut envelope, mut failure) = (None, None::<Error>);
        for completion in ops.map(|op| self.hub.take(op)).into_iter().flatten() {
            match completion {
                Completion::Received(message) => envelope = message.envelope(),
                Completion::SendFailed(error, _) | Completion::RecvFailed(error, _) => {
                    failure = failure.filter(|first| first.kind() != ErrorKind::Cancelled).or(Some(error));
                }
                Completion::Sent(_) => {}
            }
        }
        match (failure, timeout) {
            (Some(error), Some(timeout)) if error.kind() == ErrorKind::Cancelled => {
                let what = ["its message to be sent or received", "its messages"][N - 1];
                let problem = format!("the call timed out after {timeout:?} waiting for {what}");
                Err(Error::new(ErrorKind::TimedOut, Phase::Transfer, problem))
            }
            (failure, _) => failure.map_or(Ok(envelope), Err),
        }
    }
}
