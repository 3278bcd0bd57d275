//! Generations: what a rank keeps under [`FailurePolicy::Recover`](wireup_core::FailurePolicy).
//!
//! A generation is a view whose context is its number. A process keeps its rank in the job, its *seat*, for life, and a
//! newcomer gets one that nobody has had. So links, latches and news need not change with the generation, and the
//! members of one are always in the order of their seats.

pub(crate) mod agreement;
pub(crate) mod messages;

use std::collections::BTreeMap;

use wireup_core::internal::{Context, Countdown};
use wireup_core::{Rank, RankSet, Time};

use self::agreement::{Agreement, Note, Rules, Wish};
use crate::views::view::View;

/// A generation, as its members are told of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lineage {
    /// The first is 0.
    pub number: u64,
    /// The ranks that its first members had in the generation before, in order. Those after them are newcomers.
    pub survivors: RankSet,
}

/// What a rank can ask the members of its generation for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Whether all say true.
    Agree(bool),
    /// The next generation, without these ranks of the present one.
    Shrink(RankSet),
    /// The next generation, with those who are waiting.
    Grow,
}

/// How a [`Step`] has ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Settled {
    /// With this answer.
    Agreed(bool),
    /// With this generation, whose view the job has opened.
    Renewed(View, Lineage),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Generation {
    pub lineage: Lineage,
    pub seats: RankSet,
    pub view: View,
    pub agreement: Agreement,
}

impl Generation {
    /// The generation of `seats`, unless `me` is not among them.
    pub fn new(lineage: Lineage, seats: RankSet, me: Rank, rules: Rules) -> Option<Generation> {
        let view = View::of(Context(lineage.number), seats.iter().collect(), me)?;
        Some(Generation { agreement: Agreement::new(view.rank(), view.size(), rules), lineage, seats, view })
    }
}

/// This rank's own call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Call {
    None,
    /// With the wish that follows, if its caller has lost interest in the answer.
    Agreeing(Option<Wish>),
    Renewing,
    /// Until the caller takes it.
    Settled(Settled),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recovery {
    pub current: Generation,
    /// It still tells stragglers how it ended.
    pub previous: Option<Generation>,
    /// The latest note of each seat that is already in the next generation.
    pub early: BTreeMap<Rank, Note>,
    pub call: Call,
    /// Whether the operations of this generation have been ended.
    pub is_interrupted: bool,
    /// When to end them everywhere, for the sake of members that have not come to this rank's step.
    pub interrupt_at: Time,
    /// How long proof of deaths may still take to restore the quorum.
    pub without_quorum: Option<Countdown>,
    /// The members that must be linked to, and how long they have for it.
    pub dials: BTreeMap<Rank, Countdown>,
    /// When to dial more members, to see how many can be reached at all.
    pub widen_at: Time,
    /// By sponsor, the serial number of its latest news, and the ranks that those claim who wait there.
    pub waiting: BTreeMap<Rank, (u64, Vec<Option<Rank>>)>,
    /// How many of those could be admitted.
    pub waiting_count: u32,
    pub announce_at: Time,
    /// No timer here is due before this.
    pub due: Time,
}

impl Recovery {
    pub fn new(current: Generation, previous: Option<Generation>) -> Recovery {
        let (early, is_interrupted, without_quorum, dials, waiting, waiting_count) = Default::default();
        let [interrupt_at, widen_at, announce_at, due] = [Time::NEVER; 4];
        Recovery {
            current,
            previous,
            early,
            call: Call::None,
            is_interrupted,
            interrupt_at,
            without_quorum,
            dials,
            widen_at,
            waiting,
            waiting_count,
            announce_at,
            due,
        }
    }

    pub fn update_due(&mut self) {
        let countdowns = self.dials.values().chain(&self.without_quorum).map(Countdown::due);
        self.due = countdowns.chain([self.interrupt_at, self.widen_at, self.announce_at]).fold(Time::NEVER, Time::min);
    }
}
