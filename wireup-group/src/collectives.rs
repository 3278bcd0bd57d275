//! Carries the messages of `wireup-barrier`'s state machines. Collectives run one after another, in the order posted.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use wireup_barrier::{Allgather, Barrier, Broadcast, Bytes, Neighbours};
use wireup_core::internal::Lane;
use wireup_core::{Completion, Error, ErrorKind, Message, OpId, Payload, Phase, Rank, RankSet, Tag};

use crate::engine::Job;

/// The most collectives that may be posted and not yet taken.
const MAX_POSTED: usize = 4096;

/// Which collective was called. It travels as the header, so that ranks that disagree fail and do not mix up bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Broadcast(u32),
    Allgather,
}

impl Kind {
    fn with_header<R>(self, then: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Kind::Barrier => then(&[]),
            Kind::Allgather => then(&[0]),
            Kind::Broadcast(root) => then(&root.to_le_bytes()),
        }
    }

    fn from_header(header: &[u8]) -> Option<Kind> {
        match header {
            [] => Some(Kind::Barrier),
            [0] => Some(Kind::Allgather),
            _ => Some(Kind::Broadcast(u32::from_le_bytes(header.try_into().ok()?))),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Barrier => f.write_str("a barrier"),
            Kind::Broadcast(root) => write!(f, "a broadcast from rank {root}"),
            Kind::Allgather => f.write_str("an allgather"),
        }
    }
}

/// One rank's part in one collective.
pub(crate) enum Machine {
    /// The collective's number tells barriers apart, so each has a machine of its own.
    Barrier(Barrier),
    Broadcast(Broadcast, Rank),
    Allgather(Allgather),
}

impl Machine {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Machine::Barrier(_) => Kind::Barrier,
            Machine::Broadcast(_, root) => Kind::Broadcast(root.0),
            Machine::Allgather(_) => Kind::Allgather,
        }
    }

    fn awaited(&self) -> Neighbours {
        match self {
            Machine::Barrier(machine) => machine.awaited(),
            Machine::Broadcast(machine, _) => machine.awaited(),
            Machine::Allgather(machine) => machine.awaited(),
        }
    }

    fn handle(&mut self, from: Rank, message: Message) -> Result<(), wireup_barrier::Error> {
        let bytes = || Payload::from(message.into_payload()).into();
        match self {
            Machine::Barrier(machine) => machine.handle_signal(from.0, 1),
            Machine::Broadcast(machine, _) => machine.handle_message(from.0, bytes()),
            Machine::Allgather(machine) => machine.handle_message(from.0, bytes()),
        }
    }

    fn poll_message(&mut self) -> Option<(Rank, Payload)> {
        let message = match self {
            Machine::Barrier(machine) => return Some((Rank(machine.poll_signal()?.to), Payload::default())),
            Machine::Broadcast(machine, _) => machine.poll_message()?,
            Machine::Allgather(machine) => machine.poll_message()?,
        };
        Some((Rank(message.to), message.bytes.into()))
    }

    fn into_parts(self) -> Vec<Bytes> {
        match self {
            Machine::Barrier(_) => Vec::new(),
            Machine::Broadcast(machine, _) => machine.output().into_iter().cloned().collect(),
            Machine::Allgather(machine) => machine.output().unwrap_or_default(),
        }
    }
}

struct Posted {
    number: u64,
    machine: Machine,
    patience: Option<Duration>,
    /// Whether anyone will ask for the result.
    wanted: bool,
    /// Whether a wait for it has been given up.
    overdue: bool,
}

#[derive(Default)]
pub(crate) struct Collectives {
    posted: VecDeque<Posted>,
    last_number: u64,
    /// Whether the first of `posted` has been entered, and its sends and receives that have not completed.
    entered: bool,
    ops: Vec<(Rank, OpId)>,
    advanced_at: Option<u64>,
    finished: Vec<(u64, Result<Vec<Bytes>, Error>)>,
    /// A blocking call that timed out. Calling it again takes this up, and does not begin another.
    interrupted: Option<Interrupted>,
}

struct Interrupted {
    number: u64,
    kind: Kind,
    /// Of the bytes that this rank gave it.
    digest: u64,
}

fn digest(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes)
}

impl Collectives {
    /// Gives the collective's number. It begins at the next [`advance`](Collectives::advance).
    pub(crate) fn post(&mut self, machine: Machine, given: &[u8], patience: Option<Duration>) -> Result<u64, Error> {
        match self.interrupted.take() {
            Some(earlier) if earlier.kind != machine.kind() => self.abandon(earlier.number),
            Some(earlier) if earlier.digest == digest(given) => return Ok(earlier.number),
            Some(earlier) => {
                let problem =
                    format!("{} has timed out, and can only be called again with the same bytes", earlier.kind);
                self.interrupted = Some(earlier);
                return Err(Error::new(ErrorKind::Usage, Phase::Collective, problem));
            }
            None => {}
        }
        if self.posted.len() + self.finished.len() >= MAX_POSTED {
            let problem = format!("{MAX_POSTED} collectives are posted and not yet taken, which is the limit");
            return Err(Error::new(ErrorKind::Exhausted, Phase::Collective, problem));
        }
        self.last_number += 1;
        self.posted.push_back(Posted { number: self.last_number, machine, patience, wanted: true, overdue: false });
        self.advanced_at = None;
        Ok(self.last_number)
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.posted.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self, number: u64) -> Option<Result<Vec<Bytes>, Error>> {
        let at = self.finished.iter().position(|entry| entry.0 == number)?;
        Some(self.finished.swap_remove(at).1)
    }

    fn find(&mut self, number: u64) -> Option<&mut Posted> {
        self.posted.iter_mut().find(|posted| posted.number == number)
    }

    /// The other ranks count on this one, so the collective goes on; only its result is dropped.
    pub(crate) fn abandon(&mut self, number: u64) {
        self.take(number);
        self.find(number).into_iter().for_each(|posted| posted.wanted = false);
    }

    pub(crate) fn note_impatience(&mut self, number: u64) {
        self.find(number).into_iter().for_each(|posted| posted.overdue = true);
    }

    pub(crate) fn interrupt(&mut self, number: u64, kind: Kind, given: &[u8]) {
        self.note_impatience(number);
        if let Some(earlier) = self.interrupted.replace(Interrupted { number, kind, digest: digest(given) }) {
            self.abandon(earlier.number);
        }
    }

    /// Moves on as far as is possible, and says how many collectives that finished.
    pub(crate) fn advance(&mut self, job: &mut Job) -> u64 {
        let mut count = 0;
        while self.is_busy() && self.advanced_at.replace(job.changes()) != Some(job.changes()) {
            let result = match job.failure().cloned().map_or_else(|| self.step(job), Err) {
                Ok(()) if self.ops.is_empty() => Ok(()),
                Ok(()) => continue,
                Err(error) => {
                    // Whoever waits for this rank would wait for ever, so a failure here is the whole group's.
                    if job.failure().is_none() && error.kind() != ErrorKind::Closed {
                        job.fail(error.clone());
                        job.flush();
                    }
                    self.ops.drain(..).for_each(|(_, op)| job.abandon(op));
                    Err(job.failure().cloned().unwrap_or(error))
                }
            };
            let Some(Posted { number, machine, wanted, .. }) = self.posted.pop_front() else { break };
            if result.is_ok() {
                job.finish_collective(number, machine.kind() == Kind::Barrier);
            }
            if wanted {
                self.finished.push((number, result.map(|()| machine.into_parts())));
            }
            (self.entered, self.advanced_at, count) = (false, None, count + 1);
        }
        count
    }

    /// Leaves no ops exactly when the first collective is over.
    fn step(&mut self, job: &mut Job) -> Result<(), Error> {
        let Some(Posted { number, machine, patience, .. }) = self.posted.front_mut() else { return Ok(()) };
        let (tag, kind) = (Tag(*number), machine.kind());
        if !std::mem::replace(&mut self.entered, true) {
            job.enter_collective(*number, *patience);
            let receive = |from| (Rank(from), job.post_recv(Lane::Collective, Some(Rank(from)), tag, None, None));
            self.ops.extend(machine.awaited().map(receive));
        }
        loop {
            let before = self.ops.len();
            while let Some((to, payload)) = machine.poll_message() {
                self.ops
                    .push((to, kind.with_header(|header| job.post_send(Lane::Collective, to, tag, header, payload))));
            }
            if self.ops.len() > before {
                job.flush();
            }
            let Some(at) = self.ops.iter().position(|&(_, op)| job.is_done(op)) else { return Ok(()) };
            let (peer, op) = self.ops.swap_remove(at);
            let failure = |error, problem: String| Error::new(error, Phase::Collective, problem).blaming(peer);
            match job.take(op) {
                Some(Completion::Received(message)) => {
                    let theirs = Kind::from_header(message.header());
                    if theirs != Some(kind) {
                        let (peer, theirs) =
                            (job.describe(&peer.into()), theirs.map_or("unknown".into(), |k| k.to_string()));
                        let me = job.describe(&job.rank().into_iter().collect());
                        let problem = format!("collective {number} is {theirs} on {peer}, but {kind} on {me}");
                        let both = job.rank().into_iter().chain(message.source()).collect::<RankSet>();
                        return Err(failure(ErrorKind::Conflict, problem).blaming(both));
                    }
                    machine.handle(peer, message).map_err(|error| failure(ErrorKind::Protocol, error.to_string()))?;
                }
                Some(Completion::SendFailed(error, _) | Completion::RecvFailed(error, _)) => {
                    let problem = format!("collective {number}, {kind}, cannot finish: {error}");
                    return Err(failure(error.kind(), problem).blaming(error.blamed().clone()));
                }
                _ => {}
            }
        }
    }

    /// What a wait for `number` is waiting for, and the ranks that are known not to have entered.
    pub(crate) fn explain(&self, job: &Job, number: u64) -> (String, RankSet) {
        let Some(Posted { number, machine, .. }) = self.posted.front().filter(|first| first.number <= number) else {
            return ("a collective".into(), RankSet::new());
        };
        let kind = machine.kind();
        if let Some(late) = job.not_entered(*number).filter(|late| !late.is_empty()) {
            return (format!("{} to enter collective {number}, {kind}", job.describe(&late)), late);
        }
        // The neighbours that this rank has not heard from are usually only waiting too, so they are not named.
        let stuck = self.ops.iter().find_map(|&(peer, _)| job.explain_wait(Lane::Collective, Some(peer)));
        let why = stuck.unwrap_or("no rank is known to be late".into());
        (format!("collective {number}, {kind}: {why}"), RankSet::new())
    }

    /// Before closing. If this rank just left, the others would blame it and not the rank that it was waiting for.
    pub(crate) fn give_up(&mut self, job: &mut Job, even_if_patient: bool) {
        if let Some(posted) = self.posted.iter().find(|posted| posted.overdue || even_if_patient) {
            let (what, late) = self.explain(job, posted.number);
            let me: RankSet = job.rank().into_iter().collect();
            let problem = format!("{} gave up waiting for {what}", job.describe(&me));
            let blamed = if late.is_empty() { me } else { late };
            job.fail(Error::new(ErrorKind::Missing, Phase::Collective, problem).blaming(blamed));
            self.advanced_at = None;
        }
    }
}
