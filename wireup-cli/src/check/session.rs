//! The loop that every phase of `check` waits in. It answers the other ranks, who are each in a phase of their own.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wireup_group::{ANY_RANK, Buffer, Error, Group, Message, Payload, Rank, Request, Tag};

use super::report::Report;
use super::verdict::Failure;
use crate::pattern::Pattern;
use crate::progress::Progress;

/// More than the largest MTU, which is loopback's 65,536.
pub const PROBE_BYTES: usize = 72 << 10;
/// The largest message that is timed for throughput.
pub const MAX_BULK_BYTES: usize = 16 << 20;

/// The longest sleep, which is how late a stall can be noticed.
const TICK: Duration = Duration::from_millis(50);

/// All [`Note`]s use this tag. The answer to one has the tag that it asks for, so a late answer confuses nothing.
const NOTES: Tag = Tag(0);

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// Asks for a message to verify. Its header is the sender's [`Report::network`].
    Probe { tag: u64 },
    /// Asks for an empty message once no other rank is timing this one's links.
    Reserve { tag: u64 },
    /// Asks for a message to time.
    Bulk { tag: u64, bytes: usize },
    /// Ends or withdraws a `Reserve`.
    Release,
    /// For rank 0. Any other rank passes it on, for the sake of one that has no path there.
    Report { from: u32, patience: Duration, report: Report },
    /// From rank 0, back along the way that the report came.
    Verdict { to: u32, failure: Option<Failure> },
}

pub struct Session<'a> {
    pub group: &'a Group,
    pub progress: &'a Progress,
    pub pattern: Pattern,
    pub network: u64,
    /// When `check` must have ended.
    pub deadline: Instant,
    /// On rank 0: the reports so far, each with the rank that delivered it.
    pub reports: BTreeMap<u32, (Rank, Report)>,
    pub verdict: Option<Option<Failure>>,
    /// `None` once no peer is left to hear from.
    inbox: Option<Request<Message>>,
    /// Who wants to time this rank's links, and the tag to tell each by. The first has the turn.
    reservations: VecDeque<(Rank, Tag)>,
    bulk: Option<Payload>,
    last_tag: u64,
}

impl<'a> Session<'a> {
    pub fn new(group: &'a Group, progress: &'a Progress, network: u64, deadline: Instant) -> Result<Self, Error> {
        Ok(Session {
            group,
            progress,
            pattern: Pattern::new(group.allocate(Pattern::room_for(PROBE_BYTES))?),
            network,
            deadline,
            reports: BTreeMap::new(),
            verdict: None,
            inbox: (group.size() > 1).then(|| group.post_recv(ANY_RANK, NOTES, None)),
            reservations: VecDeque::new(),
            bulk: None,
            last_tag: NOTES.0,
        })
    }

    /// Every other rank, starting from the next, so that the ranks do not all turn to the same one at once.
    pub fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        let (me, size) = (self.group.rank().0, self.group.size());
        (me + 1..size).chain(0..me).map(Rank)
    }

    /// The time by which `share` of what is left will have been spent. No phase takes all, so the later ones can run.
    pub fn after(&self, share: f64) -> Instant {
        let now = Instant::now();
        now + self.deadline.saturating_duration_since(now).mul_f64(share)
    }

    pub fn fresh_tag(&mut self) -> Tag {
        self.last_tag += 1;
        Tag(self.last_tag)
    }

    /// Sends `note` without waiting. If it cannot be sent, the wait for its answer will say so.
    pub fn tell(&self, peer: Rank, note: &Note) {
        drop(self.group.post_send(peer, NOTES, postcard::to_stdvec(note).unwrap_or_default()));
    }

    /// Answers the others until `ready` gives something, or until `deadline`.
    pub fn wait<T>(&mut self, deadline: Instant, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        loop {
            self.serve();
            let result = ready(self);
            self.group.flush();
            let left = deadline.saturating_duration_since(Instant::now());
            if result.is_some() || left.is_zero() {
                return result;
            }
            self.group.progress(left.min(TICK));
        }
    }

    /// Answers the others until `request` ends. `None` means that `deadline` came first.
    pub fn finish<T>(&mut self, request: &mut Request<T>, deadline: Instant) -> Option<Result<T, Error>> {
        self.wait(deadline, |_| request.test().transpose())
    }

    /// Handles the notes that have come.
    pub fn serve(&mut self) {
        while let Some(&(holder, _)) = self.reservations.front()
            && self.group.peer_error(holder).is_some()
        {
            self.release(holder);
        }
        // Bounded, so that a peer that never stops asking cannot hold this rank past its deadline.
        for _ in 0..1024 {
            match self.inbox.as_mut().map(Request::test) {
                Some(Ok(Some(message))) => {
                    self.inbox = Some(self.group.post_recv(ANY_RANK, NOTES, None));
                    if let (sender, Ok(note)) = (message.source(), postcard::from_bytes(message.payload())) {
                        self.handle(sender, note);
                    }
                }
                Some(Err(_)) => self.inbox = None,
                Some(Ok(None)) | None => return,
            }
        }
    }

    fn handle(&mut self, sender: Rank, note: Note) {
        let (group, me) = (self.group, self.group.rank());
        match note {
            Note::Probe { tag } => {
                let payload = self.pattern.message(probe_key(me, sender, Tag(tag)), PROBE_BYTES);
                drop(group.post_send_with_header(sender, Tag(tag), &self.network.to_le_bytes(), payload));
            }
            Note::Reserve { tag } => {
                self.release(sender);
                self.reservations.push_back((sender, Tag(tag)));
                if self.reservations.len() == 1 {
                    self.grant();
                }
            }
            Note::Bulk { tag, bytes } => {
                self.bulk = self.bulk.take().or_else(|| bulk_buffer(group).ok().map(Payload::from));
                if let Some(bulk) = &self.bulk {
                    drop(group.post_send(sender, Tag(tag), bulk.slice(..bytes.min(MAX_BULK_BYTES))));
                }
            }
            Note::Release => self.release(sender),
            Note::Report { from, patience, report } if me == Rank::ROOT => {
                if from != 0 && from < group.size() && report.is_sound(group.size()) {
                    // A rank that started earlier than this one also gives up earlier.
                    self.deadline = Instant::now().checked_add(patience).unwrap_or(self.deadline).min(self.deadline);
                    self.reports.insert(from, (sender, report));
                }
            }
            Note::Report { .. } => self.tell(Rank::ROOT, &note),
            Note::Verdict { to, failure } if to == me.0 => self.verdict = Some(failure),
            Note::Verdict { to, .. } => self.tell(Rank(to), &note),
        }
    }

    fn release(&mut self, peer: Rank) {
        let had_turn = self.reservations.front().is_some_and(|&(holder, _)| holder == peer);
        self.reservations.retain(|&(holder, _)| holder != peer);
        if had_turn {
            self.grant();
        }
    }

    fn grant(&self) {
        if let Some(&(peer, tag)) = self.reservations.front() {
            drop(self.group.post_send(peer, tag, Payload::default()));
        }
    }
}

/// Makes a probe's bytes depend on who sends it, to whom, and in answer to what.
pub fn probe_key(from: Rank, to: Rank, tag: Tag) -> u64 {
    (u64::from(from.0) * 1009 + u64::from(to.0) * 101).wrapping_add(tag.0)
}

/// Room for the largest timed message: memory that the transport moves fastest, or else any.
pub fn bulk_buffer(group: &Group) -> Result<Buffer, Error> {
    group.allocate(MAX_BULK_BYTES).or_else(|_| Buffer::try_zeroed(MAX_BULK_BYTES))
}
