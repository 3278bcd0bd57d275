//! Sends and receives, and connections ahead of their use.

use wireup_core::internal::{Context, Incarnation, Lane, Source, Topic};
use wireup_core::{
    Buffer, Completion, ConnectionId, Envelope, Error, ErrorKind, OpId, Payload, Rail, Rank, Tag, Transport,
};

use super::Job;
use crate::gate::{CONTROL, Hub};
use crate::members::Need;
use crate::views::view::View;

impl<T: Transport> Job<T> {
    #[inline]
    fn hub_of(&mut self, op: OpId) -> &mut Hub {
        let side = if self.hubs[CONTROL].has_issued(op) { CONTROL } else { self.side_of(Lane::User) };
        &mut self.hubs[side]
    }

    /// The connection to `to`, if it is ready and takes messages.
    #[inline(always)]
    pub(super) fn ready_connection(&mut self, side: usize, to: Rank) -> Option<ConnectionId> {
        // A latch that closes ends its connection, and a peer gets another only once the last has ended.
        let stands = |&id: &ConnectionId| self.hubs[side].get(id).is_some_and(|live| !live.is_ending());
        let known = self.routes.get(side, to).filter(|_| self.failure.is_none() && self.leaving.is_none());
        let Some(connection) = known.filter(stands) else { return self.find_ready_connection(side, to) };
        debug_assert_eq!(Some(connection), self.find_ready_connection(side, to));
        Some(connection)
    }

    #[inline(never)]
    fn find_ready_connection(&mut self, side: usize, to: Rank) -> Option<ConnectionId> {
        let members = self.members.as_ref().filter(|_| self.failure.is_none() && self.leaving.is_none())?;
        members.ready_connection(side, to).inspect(|&connection| self.routes.set(side, to, connection))
    }

    /// The connection for a message, which is started if need be.
    #[inline(always)]
    fn route(&mut self, side: usize, to: Rank) -> Result<ConnectionId, Error> {
        self.ready_connection(side, to).map_or_else(|| self.link(side, to, Need::Traffic), Ok)
    }

    #[inline(always)]
    fn route_in(&mut self, context: Context, side: usize, to: Rank) -> Result<ConnectionId, Error> {
        match self.view_ending(context).filter(|_| self.failure.is_none()) {
            Some(ending) => Err(ending),
            None => self.route(side, to),
        }
    }

    #[inline(never)]
    pub(super) fn link(&mut self, side: usize, rank: Rank, need: Need) -> Result<ConnectionId, Error> {
        self.read_clock();
        let (members, hubs) = self.running()?;
        members.link(side, rank, need, false, hubs)
    }

    /// Posts an owned send, and connects if it has to. One that is refused has completed when this returns.
    #[inline]
    pub fn post_send(&mut self, topic: Topic, to: Rank, header: &[u8], payload: Payload) -> OpId {
        let side = self.side_for(topic);
        let connection = self.route_in(topic.context, side, to);
        self.hubs[side].post_send(connection, topic, header, payload)
    }

    /// Takes a copy of a message, and connects if it has to. False means that there is no room yet.
    #[inline(always)]
    pub fn try_send(&mut self, topic: Topic, to: Rank, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        let side = self.side_for(topic);
        let connection = self.route_in(topic.context, side, to)?;
        self.hubs[side].try_send(connection, topic, header, payload)
    }

    /// Like [`try_send`](Job::try_send) for a caller that flushes next. The message may leave at once, which is quicker.
    #[inline(always)]
    pub fn send_now(&mut self, topic: Topic, to: Rank, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        let side = self.side_for(topic);
        let connection = self.route_in(topic.context, side, to)?;
        let hub = &mut self.hubs[side];
        if hub.send_at_once(connection, topic, header, payload, &mut self.transports[side]) {
            return Ok(true);
        }
        self.send_later(topic, to, header, payload)
    }

    #[inline(never)]
    fn send_later(&mut self, topic: Topic, to: Rank, header: &[u8], payload: &[u8]) -> Result<bool, Error> {
        self.try_send(topic, to, header, payload)
    }

    /// Sends a small message with no operation, if it can leave at once. False means that nothing was done.
    ///
    /// The transport may yet hold it back, so a rank that might stop polling always gets false (I2).
    #[inline(always)]
    pub fn send_at_once(&mut self, topic: Topic, to: Rank, header: &[u8], payload: &[u8]) -> bool {
        let side = self.side_for(topic);
        let Some(connection) = self.ready_connection(side, to) else { return false };
        let hub = &mut self.hubs[side];
        hub.config().heartbeats && hub.send_at_once(connection, topic, header, payload, &mut self.transports[side])
    }

    /// Makes room for a copy of a message of the application's, which the caller can then make without its lock. False
    /// means that there is none yet. True must be followed by `send_copy` or `release_copy`.
    pub fn reserve_copy(&mut self, to: Rank, len: usize) -> Result<bool, Error> {
        let side = self.side_of(Lane::User);
        let connection = self.route(side, to)?;
        self.hubs[side].reserve_copy(connection, Lane::User, len)
    }

    /// Gives back the room for a copy.
    pub fn release_copy(&mut self, to: Rank, len: usize) {
        let side = self.side_of(Lane::User);
        self.hubs[side].release_copy(self.members.as_ref().and_then(|members| members.connection(side, to)), len);
    }

    /// Sends a copy for which room has been made, or gives the room back.
    pub fn send_copy(&mut self, topic: Topic, to: Rank, header: &[u8], copy: Payload) -> Result<(), Error> {
        let (side, len) = (self.side_of(Lane::User), copy.len());
        let sent = self
            .route_in(topic.context, side, to)
            .and_then(|connection| self.hubs[side].send_copy(connection, topic, header, copy));
        sent.inspect_err(|_| self.release_copy(to, len))
    }

    /// Posts a receive from one rank or any. A large message is fetched over `rail` alone, as long as that works.
    /// What a rank sent before it went can still be received.
    #[inline]
    pub fn post_recv(&mut self, topic: Topic, from: Option<Rank>, buffer: Option<Buffer>, rail: Option<Rail>) -> OpId {
        let side = self.side_for(topic);
        let (source, obstacle) = self.source(side, topic.context, from);
        self.hubs[side].post_recv(source, topic, buffer, rail, obstacle)
    }

    /// The application's next message from one rank or any that no receive has taken, and the rank that sent it. With no tag
    /// it is the oldest of any. It is an error if there is none and none can come.
    pub fn probe(
        &mut self,
        context: Context,
        from: Option<Rank>,
        tag: Option<Tag>,
    ) -> Result<Option<(Rank, Envelope)>, Error> {
        let side = self.side_of(Lane::User);
        let (source, obstacle) = self.source(side, context, from);
        let obstacle = obstacle.or_else(|| (!self.views.open.contains_key(&context)).then(super::closed));
        let Some(found) = self.hubs[side].probe(source, context, tag) else { return obstacle.map_or(Ok(None), Err) };
        Ok(self.members.as_ref().and_then(|members| members.rank_of(found.origin())).map(|rank| (rank, found)))
    }

    /// The source for a receive from one rank or any, and why nothing more will come from there, if that is so.
    #[inline]
    fn source(&mut self, side: usize, context: Context, from: Option<Rank>) -> (Source, Option<Error>) {
        let (source, obstacle) = match self.running() {
            Ok((members, _)) => members.source(side, from),
            // No message has this source. A link made since the failure may have left some that have another.
            Err(error) => (Source::Member(Incarnation::ANY), Some(error)),
        };
        let is_troubled = self.views.are_troubled && obstacle.is_none();
        (source, if is_troubled { self.view_obstacle(side, context, from) } else { obstacle })
    }

    /// Whether `op` has completed.
    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        self.hubs.iter().any(|hub| hub.is_done(op))
    }

    /// Whether `op` has completed with an error.
    pub fn has_failed(&self, op: OpId) -> bool {
        self.hubs.iter().any(|hub| hub.has_failed(op))
    }

    /// The completion of `op`, once.
    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        let mut completion = self.hub_of(op).take(op)?;
        if let (Completion::Received(message), Some(members)) = (&mut completion, &self.members) {
            message.set_source(message.origin().and_then(|source| members.rank_of(source)));
        }
        Some(completion)
    }

    /// Has [`poll_done`](Job::poll_done) give `op` once it has completed, which may be at once.
    pub fn watch(&mut self, op: OpId) {
        self.hub_of(op).watch(op);
    }

    /// A watched operation that has completed, and has not been taken.
    #[inline]
    pub fn poll_done(&mut self) -> Option<OpId> {
        self.hubs.iter_mut().find_map(Hub::poll_done)
    }

    /// Cancels a receive that no message has matched, or a send that still waits for credit.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.hub_of(op).cancel(op)
    }

    /// Has `op` complete within a moment and give its memory back, whatever the peer does. See `Hub::recall`.
    pub fn recall(&mut self, op: OpId) {
        self.read_clock();
        self.hub_of(op).recall(op);
    }

    /// Forgets `op`. A send goes on, and a receive's message goes to the next receive.
    pub fn abandon(&mut self, op: OpId) {
        self.hub_of(op).abandon(op);
    }

    /// Zeroed memory that the data transport moves fastest.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        let side = self.side_of(Lane::User);
        self.transports[side].allocate(len)
    }

    /// Starts the connection to `rank`.
    pub fn connect(&mut self, rank: Rank) {
        self.read_clock();
        self.running().into_iter().for_each(|(members, hubs)| members.connect(rank, false, hubs));
    }

    /// Starts the connection to every other member of `view` at once. It is quickest if every one does the same.
    pub fn connect_all(&mut self, view: &View) {
        let (me, size) = (view.rank().0, view.size());
        self.read_clock();
        if let Ok((members, hubs)) = self.running() {
            (1..size).for_each(|step| members.connect(view.outer(Rank((me + step) % size)), true, hubs));
        }
    }

    /// Whether the connection to `rank` has been proven, or why it will not be. A rank may have left since.
    pub fn poll_connect(&self, rank: Rank) -> Result<bool, Error> {
        let (side, members) = (self.side_of(Lane::User), self.membership()?);
        let was_ready = Some(rank) == self.rank() || members.was_ready(side, rank);
        let error = members.error_for(side, rank).filter(|error| !was_ready || error.kind() != ErrorKind::PeerLeft);
        error.map_or(Ok(was_ready), Err)
    }

    /// Measures the round trip of each ready rail to `rank`.
    pub fn ping(&mut self, rank: Rank) {
        let side = self.side_of(Lane::User);
        if let Some(connection) = self.members.as_ref().and_then(|members| members.connection(side, rank)) {
            self.hubs[side].ping(connection);
        }
    }
}
