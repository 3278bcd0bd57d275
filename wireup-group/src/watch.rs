//! Waits that drag on, and futures: what they are waiting for, when to say so, and when to wake them (I9).

use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;
use wireup_core::internal::Lane;
use wireup_core::{Error, ErrorKind, OpId, Phase, Rank, RankSet, Tag};

use crate::Notice;
use crate::collectives::Collectives;
use crate::engine::Job;
use crate::handover::earlier;

/// A wait that is over sooner costs no bookkeeping.
pub(crate) const SLOW: Duration = Duration::from_secs(1);
/// The first warning comes after this long, or half way to the deadline. Later ones come each time the wait doubles.
const FIRST_WARNING: Duration = Duration::from_secs(10);
/// Thousands of futures may be waiting for one late rank.
const MAX_WARNINGS_PER_REVIEW: usize = 4;
/// The least time between two passes over all the watches.
const REVIEW_GAP: Duration = Duration::from_millis(200);

/// How long a wait lasts before its first warning.
pub(crate) fn first_warning(patience: Option<Duration>) -> Duration {
    patience.map_or(FIRST_WARNING, |patience| patience / 2).clamp(SLOW * 3 / 2, FIRST_WARNING)
}

/// What a wait is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Subject {
    Join,
    Send(Rank),
    Recv(Option<Rank>, Tag),
    Connect(Rank),
    ConnectAll,
    Ping(Rank),
    /// With `u64::MAX`, whichever is first in line.
    Collective(u64),
    Close,
}

impl Subject {
    /// What is being waited for, in words, and the ranks that are known to be holding it up.
    fn explain(self, job: &Job, collectives: &Collectives) -> (String, RankSet, Phase) {
        let name = |rank: Rank| job.describe(&rank.into());
        let because = |from| job.explain_wait(Lane::User, from).map_or(String::new(), |why| format!(": {why}"));
        match self {
            Subject::Join => {
                let missing = job.status().missing;
                let who = if missing.is_empty() { "the other ranks".to_owned() } else { job.describe(&missing) };
                (format!("{who} to join"), missing, Phase::Join)
            }
            Subject::Send(to) => {
                (format!("{} to take a message{}", name(to), because(Some(to))), to.into(), Phase::Transfer)
            }
            Subject::Recv(from, tag) => {
                let who = from.map_or("any rank".to_owned(), name);
                let what = format!("a message with tag {tag} from {who}{}", because(from));
                (what, from.into_iter().collect(), Phase::Transfer)
            }
            Subject::Connect(to) => (format!("a link to {}{}", name(to), because(Some(to))), to.into(), Phase::Connect),
            Subject::ConnectAll => {
                let ranks = job.unconnected().clone();
                let why = ranks.iter().next().map_or(String::new(), |first| because(Some(first)));
                (format!("links to {}{why}", job.describe(&ranks)), ranks, Phase::Connect)
            }
            Subject::Ping(to) => (format!("{} to answer a ping", name(to)), to.into(), Phase::Transfer),
            Subject::Collective(number) => {
                let (what, late) = collectives.explain(job, number);
                (what, late, Phase::Collective)
            }
            Subject::Close => {
                ("its peers to take what it has sent, in order to close".into(), RankSet::new(), Phase::Close)
            }
        }
    }

    /// A rank that is waited for is dialled, so that it is noticed if it has gone.
    fn note_slow(self, job: &mut Job) {
        if let Subject::Recv(from, _) = self {
            job.note_slow_wait(from);
        }
    }

    /// The error for a call whose own deadline has passed.
    pub(crate) fn expire(self, job: &mut Job, collectives: &mut Collectives, waited: Duration) -> Error {
        self.note_slow(job);
        if let Subject::Collective(number) = self {
            collectives.note_impatience(number);
        }
        let (what, blamed, phase) = self.explain(job, collectives);
        Error::new(ErrorKind::TimedOut, phase, format!("timed out after {waited:.1?} waiting for {what}"))
            .blaming(blamed)
    }
}

struct Watch {
    subject: Subject,
    since: Instant,
    noted: bool,
    warn_at: Instant,
    waker: Option<Waker>,
    /// Spares a future the wake-ups that are not for it.
    op: Option<OpId>,
}

#[derive(Default)]
pub(crate) struct Watches {
    all: Slab<Watch>,
    next_review: Option<Instant>,
    wakers: usize,
    woken_at: u64,
}

impl Watches {
    pub(crate) fn insert(&mut self, subject: Subject, since: Instant, deadline: Option<Instant>) -> usize {
        let warn_at = since + first_warning(deadline.map(|deadline| deadline.saturating_duration_since(since)));
        self.next_review = earlier(self.next_review, Some(since + SLOW));
        self.all.insert(Watch { subject, since, noted: false, warn_at, waker: None, op: None })
    }

    /// Gives back the waker, because dropping one runs other people's code.
    pub(crate) fn remove(&mut self, key: usize) -> Option<Waker> {
        let waker = self.all.try_remove(key)?.waker;
        self.wakers -= usize::from(waker.is_some());
        if self.all.is_empty() {
            self.next_review = None;
        }
        waker
    }

    /// Gives back the waker that it replaces.
    #[cfg(feature = "async")]
    pub(crate) fn set_waker(&mut self, key: usize, waker: Waker, op: Option<OpId>) -> Option<Waker> {
        let watch = self.all.get_mut(key)?;
        watch.op = op;
        self.wakers += usize::from(watch.waker.is_none());
        watch.waker.replace(waker)
    }

    #[inline]
    pub(crate) fn has_wakers(&self) -> bool {
        self.wakers > 0
    }

    pub(crate) fn take_due_wakers(&mut self, job: &Job, changes: u64) -> Vec<Waker> {
        if self.wakers == 0 || std::mem::replace(&mut self.woken_at, changes) == changes {
            return Vec::new();
        }
        let due = self.all.iter_mut().filter(|(_, watch)| watch.op.is_none_or(|op| job.is_done(op)));
        let wakers: Vec<_> = due.filter_map(|(_, watch)| watch.waker.take()).collect();
        self.wakers -= wakers.len();
        wakers
    }

    pub(crate) fn until_review(&self) -> Option<Duration> {
        self.next_review.map(|at| at.saturating_duration_since(Instant::now()))
    }

    #[inline]
    pub(crate) fn review(&mut self, job: &mut Job, collectives: &Collectives, notices: &mut Vec<Notice>) {
        if self.until_review() != Some(Duration::ZERO) {
            return;
        }
        let (now, mut next, mut warnings) = (Instant::now(), None, 0);
        for (_, watch) in &mut self.all {
            let waited = now.saturating_duration_since(watch.since);
            if waited >= SLOW && !std::mem::replace(&mut watch.noted, true) {
                watch.subject.note_slow(job);
            }
            if now >= watch.warn_at {
                watch.warn_at = now + waited;
                warnings += 1;
                let is_over = match watch.subject {
                    Subject::Collective(_) => !collectives.is_busy(),
                    _ => watch.op.is_some_and(|op| job.is_done(op)),
                };
                if warnings <= MAX_WARNINGS_PER_REVIEW && !is_over {
                    let who = job.rank().map_or("this process".to_owned(), |rank| format!("rank {rank}"));
                    let (what, ..) = watch.subject.explain(job, collectives);
                    notices.push(Notice::Warning(format!("{who} has waited {waited:.0?} for {what}")));
                }
            }
            next = earlier(next, Some(if watch.noted { watch.warn_at } else { watch.since + SLOW }));
        }
        self.next_review = next.map(|next| next.max(now + REVIEW_GAP));
    }
}
