//! Views: groups of their own on the links of one job, and what this rank knows of each that it has open.
//!
//! Making a view takes no message. Its context follows from its parent's, from its list unless it comes of a split, and
//! from how many such views that parent has had. So the members arrive at the same one, in whatever order they make others.

pub(crate) mod messages;
pub(crate) mod roll;
pub(crate) mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use wireup_core::internal::Context;
use wireup_core::{Error, Rank, RankSet, Time};

use self::roll::Roll;
use self::view::View;

/// This rank's wait in a collective.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Wait {
    None,
    /// With its caller's patience. Most are over before anything has read the clock.
    Untimed(Option<Duration>),
    Timed(Roll),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Open {
    pub view: View,
    /// How many views have been made of it, by the first context of their series.
    made: BTreeMap<u64, u64>,
    /// The last collective that this rank has entered.
    pub entered: u64,
    pub wait: Wait,
    /// Whether anybody has been asked since the wait began.
    pub has_asked: bool,
    /// Those that have asked after this rank, each on one transport. They are told when it closes the view.
    pub askers: BTreeSet<(usize, Rank)>,
    /// For each transport, the outer ranks that have closed the view and will send nothing more there.
    pub left: [RankSet; 2],
    /// The first collective that cannot finish, and why.
    pub broken: Option<(u64, Error)>,
    /// The error for a receive from any member, once no other is left.
    pub alone: Option<Error>,
    /// Why its generation is over.
    pub ending: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Views {
    pub open: BTreeMap<Context, Open>,
    /// Who is to be told that this rank has closed a view, once all that it sent there has gone ahead.
    pub owed: BTreeSet<(usize, Rank, Context)>,
    /// Whether any open view may have lost a member. Until then, operations need not look at theirs.
    pub are_troubled: bool,
    /// Whether any wait may be [untimed](Wait::Untimed).
    pub has_untimed: bool,
    /// No roll call is due before this.
    pub due: Time,
}

impl Default for Views {
    fn default() -> Views {
        Views {
            open: BTreeMap::new(),
            owed: BTreeSet::new(),
            are_troubled: false,
            has_untimed: false,
            due: Time::NEVER,
        }
    }
}

/// A step of SplitMix64. It is part of the protocol.
fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl Open {
    pub fn new(view: View) -> Open {
        let (made, entered, has_asked, askers, left, broken, alone, ending) = Default::default();
        Open { view, made, entered, wait: Wait::None, has_asked, askers, left, broken, alone, ending }
    }

    pub fn is_troubled(&self) -> bool {
        self.broken.is_some() || self.alone.is_some() || self.left.iter().any(|left| !left.is_empty())
    }

    /// The context of the next view that is made from `list`, or by a split if that is empty. The parts of one split
    /// share theirs, since no rank is in two. Those of a series are consecutive, so closed ones are cheap to remember.
    pub fn next_context(&mut self, list: &[Rank]) -> Context {
        let first = list.iter().fold(mix(0, self.view.context().0), |state, rank| mix(state, rank.0.into()));
        let made = self.made.entry(first).or_default();
        *made += 1;
        // The lower half is for generations.
        Context(first.wrapping_add(*made) | 1 << 63)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contexts_are_pinned_and_depend_only_on_their_own_series() {
        let (a, b) = ([Rank(0), Rank(1)], [Rank(1), Rank(0)]);
        let (mut one, mut other) = (Open::new(View::whole(Rank(0), 3)), Open::new(View::whole(Rank(1), 3)));
        let made = [&a[..], &b, &[], &a].map(|list| one.next_context(list));
        assert_eq!([&[][..], &b, &a, &a].map(|list| other.next_context(list)), [made[2], made[1], made[0], made[3]]);
        assert_eq!(BTreeSet::from(made).len(), 4);
        assert_eq!(made[2], Context(0xe220_a839_7b1d_cdb0));
    }
}
