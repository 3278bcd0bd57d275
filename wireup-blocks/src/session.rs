//! One connection, from the agent that posts transfers to the one that serves them.
//!
//! ```text
//! initiator                            target
//!    | -- request -------------------->  |   checks every block
//!    | <-- the segments of a read -----  |   or empty ones that say why not
//!    | -- the segments of a write ---->  |
//!    | <-- the verdict on a write -----  |   once all has landed
//! ```
//!
//! Both ends cut a list into the same segments, and post them in the order of the requests, so a segment needs no name.
//! Each is a message of the endpoint's, which stripes it, and asks for a piece again only after the link that had it has
//! ended and given it back. So the first copy of a repeated write cannot land late.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use wireup_core::internal::{Countdown, Malformed};
use wireup_core::{Completion, ConnectionId, Endpoint, Error, ErrorKind, Message, OpId, Phase, Tag, Time, Transport};

use crate::denial::Denial;
use crate::list::{MAX_BLOCKS, Plan};
use crate::moves::{Failure, Move, Segment};
use crate::place::{Direction, Key};
use crate::regions::{Memory, Regions};
use crate::request::{self, Notification, Request};

const REQUEST: Tag = Tag(1);
const SEGMENT: Tag = Tag(2);
const VERDICT: Tag = Tag(3);
/// The most transfers that have begun on one connection. Both ends keep to it, so no request waits ahead of a segment.
const MAX_BEGUN: usize = 64;
/// The most segments that are posted each way.
const WINDOW: usize = 16;
/// The most notifications that an agent holds, with those of transfers that are under way.
const MAX_NOTIFICATIONS: usize = 16_384;
/// How long a peer may make no progress while it holds up the deregistering of a region.
const EVICTION: Duration = Duration::from_secs(1);

/// Names a posted transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId(pub(crate) u64);

/// What an operation is for. The numbers count a session's transfers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Duty {
    Request,
    Segment(u64, Segment),
    Verdict(u64),
    /// A request or a verdict that this end has sent.
    Word,
}

/// What all the sessions of an agent share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shared<T, M> {
    pub endpoint: Endpoint<T>,
    pub name: String,
    pub regions: Regions<M>,
    pub duties: BTreeMap<OpId, (ConnectionId, Duty)>,
    /// Of each transfer that its caller still asks after.
    pub outcomes: BTreeMap<TransferId, Option<Result<(), Error>>>,
    pub notifications: VecDeque<Notification>,
    pub promised_notifications: usize,
    /// How many are posted.
    pub segments: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Party {
    Initiator(TransferId),
    Target(Option<Notification>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Role {
    /// With the target's name, and the transfers that have not begun.
    Initiator(String, VecDeque<(TransferId, Plan, Option<Vec<u8>>)>),
    /// With whether a receive is posted for the next request, unless no more will come.
    Target(Option<bool>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Session {
    connection: ConnectionId,
    role: Role,
    /// They end in this order. The first has the number `ended`.
    moves: VecDeque<(Move, Party)>,
    ended: u64,
    begun_blocks: usize,
    /// The segments that are posted: receives, and sends.
    posted: [usize; 2],
    duties: usize,
    broken: Option<Error>,
    eviction: Option<Countdown>,
    /// It closes once it is idle.
    pub is_retired: bool,
}

impl Session {
    /// With the name of the target, or else as the target.
    pub fn new(connection: ConnectionId, target: Option<String>) -> Session {
        let role = target.map_or(Role::Target(Some(false)), |name| Role::Initiator(name, VecDeque::new()));
        let (moves, ended, begun_blocks, posted, duties, broken, eviction, is_retired) = Default::default();
        Session { connection, role, moves, ended, begun_blocks, posted, duties, broken, eviction, is_retired }
    }

    pub fn is_usable(&self) -> bool {
        self.broken.is_none() && !self.is_retired
    }

    /// Whether this end has a transfer that has not ended.
    pub fn is_busy(&self) -> bool {
        !self.moves.is_empty() || self.waiting() > 0
    }

    /// How many transfers have not begun.
    pub fn waiting(&self) -> usize {
        if let Role::Initiator(_, waiting) = &self.role { waiting.len() } else { 0 }
    }

    pub fn is_initiator(&self) -> bool {
        matches!(self.role, Role::Initiator(..))
    }

    /// Whether nothing is left of it.
    pub fn is_over(&self) -> bool {
        !self.is_usable() && !self.is_busy() && self.duties == 0
    }

    pub fn post(&mut self, id: TransferId, plan: Plan, notification: Option<Vec<u8>>) {
        if let Role::Initiator(_, waiting) = &mut self.role {
            waiting.push_back((id, plan, notification));
        }
    }

    pub fn lends(&self, key: Key) -> bool {
        self.moves.iter().any(|(it, _)| it.lends(key))
    }

    pub fn handle_revoked(&mut self, key: Key, now: Time) {
        for (it, _) in self.moves.iter_mut().filter(|(it, _)| it.uses(key) && !it.is_over()) {
            it.fail(Failure::Ours(Denial::Revoked));
        }
        if self.lends(key) {
            self.eviction.get_or_insert(Countdown::timeout(now, EVICTION));
        }
    }

    pub fn deadline(&self) -> Time {
        self.eviction.map_or(Time::NEVER, |eviction| eviction.due())
    }

    pub fn handle_timeout<T: Transport, M: Memory>(&mut self, now: Time, shared: &mut Shared<T, M>) {
        let is_due = self.eviction.take_if(|eviction| eviction.advance(now)).is_some();
        if is_due && shared.regions.0.iter().any(|(&key, region)| region.is_revoked && self.lends(key)) {
            let problem = format!("a region was deregistered, and a transfer on it stood still for {EVICTION:?}");
            self.abort(Error::new(ErrorKind::Aborted, Phase::Transfer, problem), shared);
        }
    }

    /// Ends the connection, which gives every operation's memory back without waiting for the peer.
    pub fn abort<T: Transport, M>(&mut self, error: Error, shared: &mut Shared<T, M>) {
        if self.broken.is_none() {
            shared.endpoint.abort(self.connection, error.message());
            for (it, _) in self.moves.iter_mut().filter(|(it, _)| it.unposted_bytes > 0) {
                it.unposted_bytes = 0;
                it.fail(Failure::Broken(error.clone()));
            }
            (self.broken, self.eviction) = (Some(error), None);
        }
    }

    fn track<T, M>(&mut self, op: OpId, duty: Duty, shared: &mut Shared<T, M>) {
        shared.duties.insert(op, (self.connection, duty));
        self.duties += 1;
    }

    pub fn handle_completion<T: Transport, M: Memory>(
        &mut self,
        duty: Duty,
        completion: Completion,
        shared: &mut Shared<T, M>,
    ) {
        self.duties -= 1;
        let outcome = match completion {
            Completion::Received(message) => Ok(Some(message)),
            Completion::SendFailed(error, _) | Completion::RecvFailed(error, _) => Err(error),
            _ => Ok(None),
        };
        let handled = match (duty, outcome) {
            (Duty::Request, Ok(Some(message))) => self.handle_request(&message, shared).map_err(broke),
            // The transfers under way may yet succeed, if the initiator has only closed.
            (Duty::Request, Err(error)) if error.kind() == ErrorKind::PeerLeft => {
                (self.role, self.is_retired) = (Role::Target(None), true);
                Ok(())
            }
            (Duty::Request | Duty::Word, outcome) => outcome.map(drop),
            (Duty::Verdict(number), outcome) => self.handle_answer(number, None, outcome, shared),
            (Duty::Segment(number, segment), outcome) => self.handle_answer(number, Some(segment), outcome, shared),
        };
        if let Err(error) = handled {
            self.abort(error, shared);
        }
    }

    fn handle_request<T, M: Memory>(&mut self, message: &Message, shared: &mut Shared<T, M>) -> Result<(), Malformed> {
        self.role = Role::Target(Some(false));
        let Request { direction, side, notification } = Request::decode(message.header(), message.payload())?;
        if self.broken.is_some() {
            return Ok(());
        }
        let is_full = shared.notifications.len() + shared.promised_notifications >= MAX_NOTIFICATIONS;
        let crowded = (is_full && notification.is_some()).then_some(Denial::Crowded);
        let denial = shared.regions.check(&side, Some(direction)).err().or(crowded);
        let notification = notification.filter(|_| denial.is_none());
        shared.promised_notifications += usize::from(notification.is_some());
        self.begin(Move::new(Arc::new(side), direction == Direction::Read, denial), Party::Target(notification));
        Ok(())
    }

    /// A segment has gone or come, or a verdict has come.
    fn handle_answer<T: Transport, M: Memory>(
        &mut self,
        number: u64,
        segment: Option<Segment>,
        outcome: Result<Option<Message>, Error>,
        shared: &mut Shared<T, M>,
    ) -> Result<(), Error> {
        let (it, _) = &mut self.moves[(number - self.ended) as usize];
        let len = segment.as_ref().map_or(0, |segment| segment.len);
        let arrived = outcome.and_then(|message| {
            let Some(message) = message else { return Ok(None) };
            match Denial::decode(message.header()).map_err(broke)? {
                Some(denial) => it.fail(Failure::Theirs(denial)),
                None if message.payload().total_len() == len => return Ok(Some(message.into_payload())),
                None => return Err(broke(Malformed("a segment is short"))),
            }
            Ok(None)
        });
        let handled = arrived.as_ref().map(drop).map_err(|error| self.broken.as_ref().unwrap_or(error).clone());
        if let Err(error) = &handled {
            it.fail(Failure::Broken(error.clone()));
        }
        it.open -= 1;
        if let Some(segment) = segment {
            self.posted[usize::from(it.sends)] -= 1;
            shared.segments -= 1;
            it.end_segment(segment, arrived.ok().flatten(), &mut shared.regions);
            let now = shared.endpoint.transport().now();
            self.eviction = self.eviction.map(|_| Countdown::timeout(now, EVICTION));
        }
        handled
    }

    fn begin(&mut self, it: Move, party: Party) {
        self.begun_blocks += it.blocks();
        self.moves.push_back((it, party));
    }

    fn has_room(&self) -> bool {
        self.moves.len() < MAX_BEGUN && self.begun_blocks < MAX_BLOCKS
    }

    /// Ends the transfers that are over, begins those that have room, and posts what the windows allow.
    pub fn advance<T: Transport, M: Memory>(&mut self, shared: &mut Shared<T, M>) {
        while let Some((it, party)) = self.moves.pop_front_if(|(it, _)| it.is_over()) {
            (self.ended, self.begun_blocks) = (self.ended + 1, self.begun_blocks - it.blocks());
            self.end(it, party, shared);
        }
        while (self.has_room() || self.broken.is_some())
            && let Role::Initiator(_, waiting) = &mut self.role
            && let Some((id, plan, notification)) = waiting.pop_front()
        {
            self.request(id, &plan, notification.as_deref(), shared);
        }
        if self.role == Role::Target(Some(false)) && self.has_room() && self.broken.is_none() {
            let op = shared.endpoint.post_recv(self.connection, REQUEST, None);
            self.track(op, Duty::Request, shared);
            self.role = Role::Target(Some(true));
        }
        [false, true].into_iter().for_each(|sends| self.post_segments(sends, shared));
    }

    fn request<T: Transport, M: Memory>(
        &mut self,
        id: TransferId,
        plan: &Plan,
        notification: Option<&[u8]>,
        shared: &mut Shared<T, M>,
    ) {
        let hindrance = shared.regions.check(&plan.local, None).err().map(Failure::Ours);
        if let Some(failure) = hindrance.or(self.broken.clone().map(Failure::Broken)) {
            return self.report(id, Some(failure), shared);
        }
        let (header, payload) = request::encode(plan, &shared.name, notification);
        let op = shared.endpoint.post_send_with_header(self.connection, REQUEST, &header, payload);
        self.track(op, Duty::Word, shared);
        let mut it = Move::new(plan.local.clone(), plan.direction == Direction::Write, None);
        if it.sends {
            let op = shared.endpoint.post_recv(self.connection, VERDICT, None);
            self.track(op, Duty::Verdict(self.ended + self.moves.len() as u64), shared);
            it.open += 1;
        }
        self.begin(it, Party::Initiator(id));
    }

    fn post_segments<T: Transport, M: Memory>(&mut self, sends: bool, shared: &mut Shared<T, M>) {
        for at in 0..self.moves.len() {
            while let (it, _) = &mut self.moves[at]
                && it.sends == sends
                && it.unposted_bytes > 0
            {
                // What is only thrown away gets little memory.
                if self.posted[usize::from(sends)] >= if sends || it.failure.is_none() { WINDOW } else { 1 } {
                    return;
                }
                let (segment, Shared { endpoint, regions, .. }) = (it.next_segment(), &mut *shared);
                let op = match sends {
                    true => {
                        endpoint.post_send_with_header(self.connection, SEGMENT, &it.denial(), segment.payload(regions))
                    }
                    false => endpoint.post_recv(self.connection, SEGMENT, Some(segment.buffer(regions))),
                };
                self.posted[usize::from(sends)] += 1;
                shared.segments += 1;
                self.track(op, Duty::Segment(self.ended + at as u64, segment), shared);
            }
        }
    }

    fn end<T: Transport, M>(&mut self, it: Move, party: Party, shared: &mut Shared<T, M>) {
        let notification = match party {
            Party::Initiator(id) => return self.report(id, it.failure, shared),
            Party::Target(notification) => notification,
        };
        shared.promised_notifications -= usize::from(notification.is_some());
        shared.notifications.extend(notification.filter(|_| it.failure.is_none()));
        if !it.sends && self.broken.is_none() {
            let op = shared.endpoint.post_send_with_header(self.connection, VERDICT, &it.denial(), Vec::new());
            self.track(op, Duty::Word, shared);
        }
    }

    fn report<T, M>(&self, id: TransferId, failure: Option<Failure>, shared: &mut Shared<T, M>) {
        let (Role::Initiator(name, _), Some(outcome)) = (&self.role, shared.outcomes.get_mut(&id)) else { return };
        let denied = |text| Error::new(ErrorKind::Denied, Phase::Transfer, text);
        *outcome = Some(match failure {
            None => Ok(()),
            Some(Failure::Ours(denial)) => Err(denied(format!("this agent {denial}"))),
            Some(Failure::Theirs(denial)) => Err(denied(format!("agent \"{name}\" {denial}"))),
            Some(Failure::Broken(error)) => Err(about(name, &error)),
        });
    }
}

fn broke(malformed: Malformed) -> Error {
    Error::new(ErrorKind::Protocol, Phase::Transfer, format!("the peer broke the protocol: {malformed}"))
}

/// An error of the connection to the agent of that name.
pub(crate) fn about(name: &str, error: &Error) -> Error {
    let is_absent = matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Refused);
    let hint = if is_absent { "; if it has restarted, its blob is out of date" } else { "" };
    Error::new(error.kind(), error.phase(), format!("agent \"{name}\": {error}{hint}"))
}
