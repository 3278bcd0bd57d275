//! Leaving (I10), and failing as a group.
//!
//! A close has two steps. First every connection that carries something is seen to be known at its other end. Only
//! then are the goodbyes said, so that news of the departure cannot overtake a message that is still on its way.

use std::time::Duration;

use bytes::Bytes;

use super::{CONTROL, Job, JobEvent};
use crate::mailbox::Source;
use crate::{ConnectionId, Error, ErrorKind, Phase, RankSet, Time, Transport};

/// How long a rank that has failed goes on trying to tell the others why.
pub(super) const AFTER_FAILURE: Duration = Duration::from_millis(500);

/// How long a rank that closes just after joining waits for a link to say goodbye on.
const WITNESS: Duration = Duration::from_secs(5);

/// How many connections are closed between two polls, in a small group.
const GOODBYES_PER_POLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    Running,
    /// Until `witness_by`, it also waits for one control link, on which the others can hear that it has left.
    Draining {
        deadline: Time,
        witness_by: Time,
    },
    Leaving {
        deadline: Time,
        /// Whether some goodbyes are left for the next poll.
        has_more: bool,
    },
}

impl Stage {
    #[inline]
    pub fn deadline(self) -> Time {
        match self {
            Stage::Draining { deadline, witness_by } => deadline.min(witness_by),
            Stage::Leaving { has_more: true, .. } => Time::ZERO,
            _ => Time::NEVER,
        }
    }
}

pub(super) fn not_joined() -> Error {
    Error::new(ErrorKind::Usage, Phase::Join, "the group has not formed yet")
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, Phase::Close, "this rank has closed the group")
}

impl<T: Transport> Job<T> {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.failure.is_none() && self.stage == Stage::Running
    }

    /// The error for any new operation, if the group takes none.
    #[inline]
    pub(super) fn refusal(&self) -> Option<Error> {
        match (self.failure(), self.stage) {
            (Some(error), _) => Some(error.clone()),
            (None, Stage::Running) => self.membership.is_none().then(not_joined),
            (None, _) => Some(closed()),
        }
    }

    /// Why the group has failed. It never changes once it is set.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|failure| &failure.0)
    }

    /// Fails the group on every rank, whatever the policy.
    pub fn fail(&mut self, error: Error) {
        self.read_clock();
        self.report(error, true);
        self.settle();
    }

    /// Fails the group on every rank, in this rank's name.
    pub fn abort(&mut self, reason: &str) {
        let me: RankSet = self.rank().into_iter().collect();
        let who = if me.is_empty() { "a joiner".into() } else { self.describe(&me) };
        let phase = self.phase();
        self.fail(Error::new(ErrorKind::Aborted, phase, format!("{who} aborted the group: {reason}")).blaming(me));
    }

    pub(super) fn handle_group_failed(&mut self, error: Error, news: Bytes) {
        if self.failure.is_some() {
            return;
        }
        if error.kind() == ErrorKind::PeerFailed && self.rank().is_some_and(|me| !error.blamed().contains(me)) {
            self.condemn(&error);
        }
        self.sides.iter_mut().for_each(|side| side.hub.door.last_words = news.clone());
        self.failure = Some((error.clone(), news));
        self.rendezvous.fail(error.clone());
        self.unconnected = RankSet::new();
        self.doubts.clear();
        for side in 0..self.sides.len() {
            let pairs = self.sides[side].hub.connections().filter(|connection| connection.purpose.rank().is_some());
            for connection in pairs.map(|connection| connection.id).collect::<Vec<_>>() {
                self.part_in_failure(side, connection);
            }
            self.sides[side].hub.stop_receiving(Source::Any, &error);
        }
        self.push_event(JobEvent::GroupFailed(error));
    }

    /// Puts the cause ahead of the goodbye, so that no peer blames a rank that only gave up.
    fn part_in_failure(&mut self, side: usize, connection: ConnectionId) {
        let (Some((error, news)), Some(membership)) = (&self.failure, &self.membership) else { return };
        self.sides[side].hub.with(connection, |connection, shared| {
            let rank = connection.purpose.rank();
            let control_link = side == CONTROL && rank.is_some_and(|rank| membership.overlay.is_neighbour(rank));
            connection.outbox.fail_all(error, shared);
            connection.excused = true;
            if !news.is_empty() {
                connection.send_control(news, control_link && !connection.is_open());
            }
            connection.hurry(shared.now);
            connection.close(shared.now + AFTER_FAILURE);
        });
    }

    /// A connection has become ready, perhaps after this rank had failed or begun to close.
    pub(super) fn handle_late_connection(&mut self, side: usize, connection: ConnectionId) {
        self.part_in_failure(side, connection);
        if let Stage::Draining { deadline, .. } | Stage::Leaving { deadline, .. } = self.stage {
            let waits = side == CONTROL && matches!(self.stage, Stage::Draining { .. });
            self.sides[side].hub.with(connection, |connection, _| {
                connection.discard();
                connection.seek_confirmation();
                if !waits {
                    connection.close(deadline);
                }
            });
        }
    }

    /// Starts to leave: what was sent is delivered, and what was not received is thrown away.
    pub fn close(&mut self) {
        if self.stage != Stage::Running {
            return;
        }
        let now = self.read_clock();
        let mut doubts = std::mem::take(&mut self.doubts);
        doubts.retain(|doubt| !self.may_have_finished(doubt.1));
        self.doubts = doubts;
        self.voice_doubts(Time::NEVER);
        self.settle();
        let patience =
            if self.failure.is_some() { AFTER_FAILURE } else { self.sides[CONTROL].hub.shared.config.timeout };
        let deadline = (now + patience).max(self.rendezvous.lingers_until().unwrap_or(now));
        let witness_by = if self.failure.is_none() && self.lacks_witness() { now + WITNESS } else { Time::NEVER };
        self.stage = Stage::Draining { deadline, witness_by };
        self.membership.iter_mut().for_each(|membership| membership.overlay.close());
        self.rendezvous.close();
        self.unconnected = RankSet::new();
        for (index, side) in self.sides.iter_mut().enumerate() {
            side.hub.door.leaving = true;
            side.hub.review_lobby();
            side.hub.stop_receiving(Source::Any, &closed());
            side.hub.with_each(|connection, _| {
                if !connection.outbox.is_delivered() || witness_by < Time::NEVER {
                    connection.hurry(now);
                }
                if index != CONTROL {
                    connection.close(deadline);
                } else {
                    connection.seek_confirmation();
                }
            });
        }
        self.settle();
    }

    /// Whether control links are being made, and none is up yet.
    fn lacks_witness(&self) -> bool {
        let me = self.rank();
        let connections = self.sides[CONTROL].hub.connections();
        let mut pairs = connections.filter(|c| c.purpose.rank().is_some_and(|rank| Some(rank) != me)).peekable();
        pairs.peek().is_some() && pairs.all(|connection| !connection.is_open())
    }

    #[inline]
    pub(super) fn can_say_goodbye(&self) -> bool {
        let Stage::Draining { deadline, witness_by } = self.stage else { return false };
        if witness_by < Time::NEVER && self.now < deadline && self.lacks_witness() {
            return false;
        }
        let drained = self.sides[CONTROL].hub.connections().all(|connection| connection.is_settled())
            && self.sides[1..].iter().all(|side| side.hub.is_empty());
        (drained && self.rendezvous.lingers_until().is_none()) || deadline <= self.now
    }

    #[inline]
    pub(super) fn go_on_closing(&mut self) {
        if let Stage::Draining { witness_by, .. } = &mut self.stage
            && *witness_by <= self.now
        {
            *witness_by = Time::NEVER;
        }
        if let (Stage::Draining { deadline, .. }, true) = (self.stage, self.can_say_goodbye()) {
            // Goodbyes get a moment even if the deadline has gone on draining.
            let deadline = deadline.max(self.now + AFTER_FAILURE);
            self.stage = Stage::Leaving { deadline, has_more: true };
            let hub = &mut self.sides[CONTROL].hub;
            hub.door.service = Err("it is closing");
            hub.review_lobby();
            self.say_goodbyes();
            self.changes += 1;
        }
    }

    /// Says the next few goodbyes. Between them the peers' own are heard, which then need only an answer.
    pub(super) fn say_goodbyes(&mut self) {
        let Stage::Leaving { deadline, has_more: true } = self.stage else { return };
        let hub = &mut self.sides[CONTROL].hub;
        let open = hub.connections().filter(|connection| !connection.is_closing()).map(|connection| connection.id);
        let next: Vec<_> = open.take(GOODBYES_PER_POLL.max(self.size as usize / 16)).collect();
        let has_more = next.len() >= GOODBYES_PER_POLL;
        for connection in next {
            hub.with(connection, |connection, _| connection.close(deadline));
        }
        self.stage = Stage::Leaving { deadline, has_more };
    }

    /// How the close ended, once it has. It is an error if the group had failed, or a message could not be delivered.
    pub fn poll_close(&self) -> Option<Result<(), Error>> {
        let done = matches!(self.stage, Stage::Leaving { .. }) && self.sides.iter().all(|side| side.hub.is_empty());
        done.then(|| self.failure().or(self.close_error.as_ref()).cloned().map_or(Ok(()), Err))
    }
}
