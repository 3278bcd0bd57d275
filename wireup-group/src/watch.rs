//! Waits that drag on: what they are waiting for, and when to say so (I9).

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;
use wireup_core::internal::{Context, Lane, Topic};
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet, Tag, Wait};
use wireup_job::Drivers;

use crate::deferred::Tasks;
use crate::handover::earlier;
use crate::job::Job;
use crate::wakers::{Trigger, Waiter, Wakers};

/// A wait that is over sooner costs no bookkeeping.
pub(crate) const SLOW: Duration = Duration::from_secs(1);
/// The first warning comes after this long, or half way to the deadline. Later ones come each time the wait doubles.
const FIRST_WARNING: Duration = Duration::from_secs(10);
/// Thousands of futures may be waiting for one late rank.
const MAX_WARNINGS_PER_REVIEW: usize = 4;
/// The least time between two reviews.
const REVIEW_GAP: Duration = Duration::from_millis(200);

/// A call that times out and is made again within this time is still one wait.
const RESUMED: Duration = Duration::from_millis(250);
const MAX_LAPSED: usize = 8;
/// The most waits of one rank that an operator is told of.
const MAX_TOLD: usize = 16;

/// How long a wait lasts before its first warning.
pub(crate) fn first_warning(patience: Option<Duration>) -> Duration {
    patience.map_or(FIRST_WARNING, |patience| patience / 2).clamp(SLOW * 3 / 2, FIRST_WARNING)
}

/// What a wait is for. Its ranks are the job's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Subject {
    Join,
    Send(Rank, Tag),
    /// Room for the copy of a large borrowed send.
    Copy(Rank, Tag),
    Recv(Option<Rank>, Topic),
    Probe(Option<Rank>, Context, Option<Tag>),
    Connect(Rank),
    ConnectAll,
    Ping(Rank),
    /// With `u64::MAX`, whichever is first in line.
    Collective(Context, u64),
    /// The other members, in `agree`, `shrink` or `grow`.
    Step,
    Close,
}

impl Subject {
    /// What is being waited for, in words, and the ranks that are known to be holding it up.
    fn explain(self, job: &Job, collectives: &Drivers) -> (String, RankSet, Phase) {
        let name = |rank: Rank| job.describe(&rank.into());
        let because = |from| job.explain_wait(Lane::User, from).map_or(String::new(), |why| format!(": {why}"));
        match self {
            Subject::Join => {
                let missing = job.status().missing;
                let who = if missing.is_empty() { "the other ranks".to_owned() } else { job.describe(&missing) };
                let why = job.explain_join().map_or(String::new(), |why| format!(": {}", wireup_core::printable(&why)));
                (format!("{who} to join{why}"), missing, Phase::Join)
            }
            Subject::Send(to, _) => {
                (format!("{} to take a message{}", name(to), because(Some(to))), to.into(), Phase::Transfer)
            }
            Subject::Copy(to, _) => {
                let held = format!("earlier sends hold {} bytes of `copy_budget_bytes`", job.copied_bytes());
                (
                    format!("{} to take a message, while {held}{}", name(to), because(Some(to))),
                    to.into(),
                    Phase::Transfer,
                )
            }
            Subject::Recv(from, Topic { tag, .. }) => {
                let who = from.map_or("any rank".to_owned(), name);
                let what = format!("a message with tag {tag} from {who}{}", because(from));
                (what, from.into_iter().collect(), Phase::Transfer)
            }
            Subject::Probe(from, _, tag) => {
                let tag = tag.map_or(String::new(), |tag| format!(" with tag {tag}"));
                let what = format!("a message{tag} from {}{}", from.map_or("any rank".to_owned(), name), because(from));
                (what, from.into_iter().collect(), Phase::Transfer)
            }
            Subject::Connect(to) => (format!("a link to {}{}", name(to), because(Some(to))), to.into(), Phase::Connect),
            Subject::ConnectAll => {
                let ranks = job.unconnected().clone();
                let why = ranks.iter().next().map_or(String::new(), |first| because(Some(first)));
                (format!("links to {}{why}", job.describe(&ranks)), ranks, Phase::Connect)
            }
            Subject::Ping(to) => (format!("{} to answer a ping", name(to)), to.into(), Phase::Transfer),
            Subject::Collective(context, number) => {
                let (what, late) = collectives.explain(job, context, number);
                (what, late, Phase::Collective)
            }
            Subject::Step => {
                let next = job.describe(&job.awaited_in_step());
                (
                    format!("every member to call `agree`, `shrink` or `grow`; it has not heard from {next}"),
                    RankSet::new(),
                    Phase::Collective,
                )
            }
            Subject::Close => {
                let ranks = job.undelivered();
                let who = if ranks.is_empty() { "its peers".to_owned() } else { job.describe(&ranks) };
                (format!("{who} to take what it has sent, in order to close"), RankSet::new(), Phase::Close)
            }
        }
    }

    /// The same for an operator, who is told of all ranks at once.
    fn as_wait(self, job: &Job, collectives: &Drivers, time: Duration) -> Option<Wait> {
        let (call, awaited, tag) = match self {
            Subject::Join => return None,
            Subject::Send(to, tag) | Subject::Copy(to, tag) => ("send".into(), to.into(), Some(tag)),
            Subject::Recv(from, Topic { tag, .. }) => ("recv".into(), from.into_iter().collect(), Some(tag)),
            Subject::Probe(from, _, tag) => ("probe".into(), from.into_iter().collect(), tag),
            Subject::Connect(to) => ("connect".into(), to.into(), None),
            Subject::ConnectAll => ("connect_all".into(), job.unconnected().clone(), None),
            Subject::Ping(to) => ("ping".into(), to.into(), None),
            Subject::Collective(context, _) => collectives.awaited(job, context).map(|it| (it.0, it.1, None))?,
            Subject::Step => ("agree, shrink or grow".into(), job.awaited_in_step(), None),
            Subject::Close => ("close".into(), job.undelivered(), None),
        };
        Some(Wait::new(job.rank()?.into(), awaited, call, tag, time))
    }

    /// A rank that is waited for is dialled, so that it is noticed if it has gone.
    fn note_slow(self, job: &mut Job) {
        if let Subject::Recv(from, Topic { context, .. }) | Subject::Probe(from, context, _) = self {
            job.note_slow_wait(context, from);
        }
    }

    /// The error for a call whose own deadline has passed.
    pub(crate) fn expire(self, job: &mut Job, collectives: &mut Drivers, waited: Duration) -> Error {
        self.note_slow(job);
        if let Subject::Collective(context, number) = self {
            collectives.with(context, |driver| driver.note_impatience(number));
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
    /// That of a future, or of a member of a completion set.
    trigger: Option<Trigger>,
}

impl Watch {
    fn due(&self) -> Instant {
        if self.noted { self.warn_at } else { self.since + SLOW }
    }
}

#[derive(Default)]
pub(crate) struct Watches {
    all: Slab<Watch>,
    /// A review looks only at those that are due.
    by_due: BTreeSet<(Instant, usize)>,
    next_review: Option<Instant>,
    pub wakers: Wakers,
    /// The latest calls that have timed out, each with when it was first made and when its last slice began and ended.
    lapsed: VecDeque<(Subject, Instant, Range<Instant>)>,
}

impl Watches {
    pub(crate) fn insert(&mut self, subject: Subject, since: Instant, deadline: Option<Instant>) -> usize {
        let warn_at = since + first_warning(deadline.map(|deadline| deadline.saturating_duration_since(since)));
        let key = self.all.insert(Watch { subject, since, noted: false, warn_at, trigger: None });
        let due = self.all[key].due();
        self.by_due.insert((due, key));
        self.next_review = earlier(self.next_review, Some(due));
        key
    }

    /// Gives back the waker, because dropping one runs the caller's code.
    pub(crate) fn remove(&mut self, key: usize) -> Option<Waker> {
        let watch = self.all.try_remove(key)?;
        self.by_due.remove(&(watch.due(), key));
        if self.all.is_empty() {
            self.next_review = None;
        }
        self.wakers.remove(watch.trigger?, key)
    }

    /// Gives back the waker that it replaces.
    pub(crate) fn set_waiter(&mut self, job: &mut Job, key: usize, trigger: Trigger, waiter: Waiter) -> Option<Waker> {
        let stale = self.all[key].trigger.replace(trigger).and_then(|earlier| self.wakers.remove(earlier, key));
        self.wakers.insert(job, trigger, key, waiter);
        stale
    }

    /// A call that began at `since` has timed out. Callers that must stay responsive wait in such slices.
    pub(crate) fn note_lapse(&mut self, subject: Subject, since: Instant) {
        let first = self.began(subject, since);
        self.lapsed.retain(|earlier| earlier.0 != subject);
        self.lapsed.truncate(MAX_LAPSED - 1);
        self.lapsed.push_front((subject, first, since..Instant::now()));
    }

    fn began(&self, subject: Subject, since: Instant) -> Instant {
        let earlier = self.lapsed.iter().find(|(other, _, last)| *other == subject && since < last.end + RESUMED);
        earlier.map_or(since, |earlier| earlier.1)
    }

    /// The waits that have lasted a while and still go on, the longest first.
    pub(crate) fn waits(&self, job: &Job, collectives: &Drivers) -> Vec<Wait> {
        let watched = self.all.iter().filter(|(key, it)| it.trigger.is_none_or(|on| self.wakers.contains(on, *key)));
        let watched = watched.map(|(_, watch)| (watch.subject, self.began(watch.subject, watch.since)));
        let goes_on = |last: &Range<Instant>| last.end.elapsed() < SLOW.min(last.end - last.start) + RESUMED;
        let sliced = self.lapsed.iter().filter(|it| goes_on(&it.2)).map(|it| (it.0, it.1));
        let mut all: Vec<_> = watched.chain(sliced).filter(|(_, since)| since.elapsed() >= SLOW).collect();
        all.sort_by_key(|&(_, since)| since);
        all.truncate(MAX_TOLD);
        all.into_iter().filter_map(|(subject, since)| subject.as_wait(job, collectives, since.elapsed())).collect()
    }

    pub(crate) fn until_review(&self) -> Option<Duration> {
        self.next_review.map(|at| at.saturating_duration_since(Instant::now()))
    }

    #[inline]
    pub(crate) fn review(&mut self, job: &mut Job, collectives: &Drivers, tasks: &mut Tasks) {
        if self.until_review() != Some(Duration::ZERO) {
            return;
        }
        let (now, mut warnings) = (Instant::now(), 0);
        while let Some((due, key)) = self.by_due.first().copied().filter(|first| first.0 <= now) {
            self.by_due.remove(&(due, key));
            let watch = &mut self.all[key];
            // A rank that had not made the group when it was first asked may have made and closed it since.
            if !std::mem::replace(&mut watch.noted, true) || now >= watch.warn_at {
                watch.subject.note_slow(job);
            }
            if now >= watch.warn_at {
                let waited = now.saturating_duration_since(watch.since);
                watch.warn_at = now + waited;
                let is_over = match (watch.trigger, watch.subject) {
                    (Some(trigger), _) => !self.wakers.contains(trigger, key),
                    (None, subject) => matches!(subject, Subject::Collective(..)) && !collectives.is_busy(),
                };
                if warnings < MAX_WARNINGS_PER_REVIEW && !is_over {
                    warnings += 1;
                    let who =
                        job.rank().map_or("this process".to_owned(), |rank| format!("rank {}", job.launch_rank(rank)));
                    let (what, ..) = watch.subject.explain(job, collectives);
                    tasks.warn(format!("{who} has waited {waited:.0?} for {what}"));
                }
            }
            self.by_due.insert((watch.due(), key));
        }
        self.next_review = self.by_due.first().map(|first| first.0.max(now + REVIEW_GAP));
    }
}
