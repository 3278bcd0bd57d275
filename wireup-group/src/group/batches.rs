//! Posting many operations for the price of one.

use wireup_core::{Buffer, Payload, Rank, Tag};

use super::Group;
use crate::handover::Engine as _;
use crate::{Message, Request};

/// # Batches
///
/// A batch takes the group's lock once, and its sends leave together. [`Request::wait_all`] ends them in the same way.
///
/// ```
/// # wireup_group::doctest_ranks(2, |group| {
/// use wireup_group::{Rank, Request, Tag};
///
/// let peer = Rank(1 - group.rank().0);
/// let mut receives = group.post_recvs((0..100).map(|_| (peer, Tag(0), None)));
/// let mut sends = group.post_sends((0..100).map(|number| (peer, Tag(0), vec![number])));
/// for (number, message) in (0..).zip(Request::wait_all(&mut receives)) {
///     assert_eq!(**message?.payload(), [number]);
/// }
/// Request::wait_all(&mut sends).into_iter().try_for_each(|sent| sent.map(drop))
/// # });
/// ```
impl Group {
    /// [`post_send`](Group::post_send) for each of `sends`, in order.
    pub fn post_sends<P: Into<Payload>>(
        &self,
        sends: impl IntoIterator<Item = (Rank, Tag, P)>,
    ) -> Vec<Request<Payload>> {
        // The iterator is the caller's code, so it runs before the lock is taken.
        let sends: Vec<_> = sends.into_iter().map(|(to, tag, payload)| (to, tag, payload.into())).collect();
        self.shared.handover.with(|engine| {
            let posted =
                sends.into_iter().map(|(to, tag, payload)| self.start_send(engine, to, tag, &[], payload)).collect();
            engine.flush();
            posted
        })
    }

    /// [`post_recv`](Group::post_recv) for each of `receives`, in order.
    pub fn post_recvs<F: Into<Option<Rank>>, B: Into<Option<Buffer>>>(
        &self,
        receives: impl IntoIterator<Item = (F, Tag, B)>,
    ) -> Vec<Request<Message>> {
        let receives: Vec<_> =
            receives.into_iter().map(|(from, tag, buffer)| (from.into(), tag, buffer.into())).collect();
        self.shared.handover.with(|engine| {
            let posted = receives
                .into_iter()
                .map(|(from, tag, buffer)| self.start_recv(engine, from, tag, buffer, None))
                .collect();
            engine.flush();
            posted
        })
    }
}
