//! Pending futures and members of completion sets, sorted by what each waits for, so that waking one costs nothing for
//! the others.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::task::Waker;

use wireup_core::internal::Context;
use wireup_core::{OpId, RailInfo, RailState, Rank, RankSet};
use wireup_job::Drivers;

use crate::deferred::{Task, Tasks};
use crate::job::Job;

/// What makes a request worth looking at again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trigger {
    Op(OpId),
    Collective(Context, u64),
    /// The connection to this rank is proven, or has failed.
    Link(Rank),
    /// That holds of all that were asked for.
    Mesh,
    /// A rail to this rank has answered a ping, or gone down.
    Pong(Rank),
    /// Anything has changed, so a probe may find a message.
    Change,
}

pub(crate) enum Waiter {
    #[cfg_attr(not(feature = "async"), expect(dead_code))]
    Future(Waker),
    Member {
        set: u64,
        token: u64,
    },
}

/// How many pongs and failures each rail has seen, if it is ready.
pub(crate) type Pongs = Vec<Option<(u64, u32)>>;

pub(crate) fn count_pongs(rails: &[RailInfo]) -> Pongs {
    rails.iter().map(|rail| (rail.state == RailState::Ready).then_some((rail.pongs, rail.failures))).collect()
}

#[derive(Default)]
pub(crate) struct Wakers {
    /// The number tells the waiters with one trigger apart.
    pending: BTreeMap<(Trigger, usize), Waiter>,
    futures: usize,
    /// The numbers and tokens of the members that are due, by set and turn, and the same the other way round.
    ready: BTreeMap<(u64, u64), (usize, u64)>,
    turns: BTreeMap<usize, (u64, u64)>,
    /// How many sets and turns there have been.
    count: u64,
    /// The ranks that the triggers name. The job lists no changes of links, so these are looked at, once for all
    /// their futures.
    linking: RankSet,
    pinged: BTreeMap<Rank, Pongs>,
    looked_at: u64,
}

impl Wakers {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    #[inline]
    pub(crate) fn has_futures(&self) -> bool {
        self.futures > 0
    }

    pub(crate) fn new_set(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    pub(crate) fn make_ready(&mut self, key: usize, set: u64, token: u64) {
        self.count += 1;
        self.ready.insert((set, self.count), (key, token));
        self.turns.insert(key, (set, self.count));
    }

    pub(crate) fn next_ready(&mut self, set: u64) -> Option<u64> {
        let (_, (key, token)) = self.ready.extract_if((set, 0)..=(set, u64::MAX), |_, _| true).next()?;
        self.turns.remove(&key);
        Some(token)
    }

    pub(crate) fn contains(&self, trigger: Trigger, key: usize) -> bool {
        self.pending.contains_key(&(trigger, key))
    }

    pub(crate) fn insert(&mut self, job: &mut Job, trigger: Trigger, key: usize, waiter: Waiter) {
        match trigger {
            Trigger::Op(op) => job.watch(op),
            Trigger::Link(rank) => _ = self.linking.insert(rank),
            Trigger::Pong(rank) => _ = self.pinged.entry(rank).or_insert_with(|| count_pongs(&job.rails(rank))),
            Trigger::Collective(..) | Trigger::Mesh | Trigger::Change => {}
        }
        self.futures += usize::from(matches!(waiter, Waiter::Future(_)));
        self.pending.insert((trigger, key), waiter);
    }

    /// Gives back the waker, because dropping one runs the caller's code.
    pub(crate) fn remove(&mut self, trigger: Trigger, key: usize) -> Option<Waker> {
        if let Some(turn) = self.turns.remove(&key) {
            self.ready.remove(&turn);
        }
        let Waiter::Future(waker) = self.pending.remove(&(trigger, key))? else { return None };
        self.futures -= 1;
        Some(waker)
    }

    fn fire(&mut self, triggers: RangeInclusive<Trigger>, tasks: &mut Tasks) {
        let all = (*triggers.start(), 0)..=(*triggers.end(), usize::MAX);
        loop {
            let Some(((_, key), waiter)) = self.pending.extract_if(all.clone(), |_, _| true).next() else { return };
            match waiter {
                Waiter::Future(waker) => {
                    self.futures -= 1;
                    tasks.push(Task::Wake(waker));
                }
                Waiter::Member { set, token } => self.make_ready(key, set, token),
            }
        }
    }

    pub(crate) fn handle_done(&mut self, op: OpId, tasks: &mut Tasks) {
        self.fire(Trigger::Op(op)..=Trigger::Op(op), tasks);
    }

    /// Wakes the futures of collectives that have yielded, and of links, if the count of `changes` has grown.
    pub(crate) fn handle_changes(&mut self, job: &Job, changes: u64, collectives: &Drivers, tasks: &mut Tasks) {
        if self.is_empty() || std::mem::replace(&mut self.looked_at, changes) == changes {
            return;
        }
        let mut next = Some(Context(0));
        while let Some(from) = next
            && let Some((&(Trigger::Collective(context, _), _), _)) =
                self.pending.range((Trigger::Collective(from, 0), 0)..).next()
        {
            self.fire(
                Trigger::Collective(context, 0)..=Trigger::Collective(context, collectives.yielded(context)),
                tasks,
            );
            next = context.0.checked_add(1).map(Context);
        }
        self.fire(Trigger::Change..=Trigger::Change, tasks);
        if job.unconnected().is_empty() {
            self.fire(Trigger::Mesh..=Trigger::Mesh, tasks);
        }
        if !self.linking.is_empty() {
            let mut unsettled = self.linking.complement(job.size());
            unsettled.merge(job.unconnected());
            for rank in unsettled.complement(job.size()).iter() {
                self.linking.remove(rank);
                self.fire(Trigger::Link(rank)..=Trigger::Link(rank), tasks);
            }
        }
        let has_news =
            |&rank: &Rank, seen: &mut Pongs| job.poll_connect(rank).is_err() || count_pongs(&job.rails(rank)) != *seen;
        for (rank, _) in self.pinged.extract_if(.., has_news).collect::<Vec<_>>() {
            self.fire(Trigger::Pong(rank)..=Trigger::Pong(rank), tasks);
        }
    }
}
