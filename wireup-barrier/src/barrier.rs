//! Numbered barriers: arrivals are gathered up two trees, whose tops tell each other and release their own.

use crate::Error;
use crate::topology::{Neighbours, Tree, edge, take_highest};

/// One rank's part in barriers 1, 2, 3 and so on. No rank passes one before every rank has entered it.
///
/// After [`enter`](Barrier::enter) or [`handle_signal`](Barrier::handle_signal), deliver all that
/// [`poll_signal`](Barrier::poll_signal) yields. The rank is through when [`passed`](Barrier::passed) has reached the
/// number that `enter` gave, and may do other work in between. Signals may be handled before their barrier is entered.
///
/// ```
/// let mut alone = wireup_barrier::Barrier::new(0, 1)?;
/// assert_eq!(alone.enter()?, alone.passed());
/// # Ok::<(), wireup_barrier::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Barrier {
    tree: Tree,
    passed: u64,
    inside: bool,
    /// The edges heard on in the first barrier not yet passed, and in the one after. A neighbour cannot be further on.
    heard: [u32; 2],
    /// The edges spoken on in the first barrier not yet passed.
    told: u32,
}

/// A barrier's message, for the caller to deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Signal {
    /// The rank whose [`Barrier::handle_signal`] is to be called.
    pub to: u32,
    /// The barrier that it belongs to.
    pub number: u64,
}

impl Barrier {
    /// The part of `rank` in a group of `size`.
    pub fn new(rank: u32, size: u32) -> Result<Barrier, Error> {
        Ok(Barrier { tree: Tree::new(rank, size)?, passed: 0, inside: false, heard: [0; 2], told: 0 })
    }

    /// Enters the next barrier, and gives its number.
    pub fn enter(&mut self) -> Result<u64, Error> {
        if self.inside {
            return Err(Error::StillInside);
        }
        let number = self.passed + 1;
        self.inside = true;
        self.pass_if_through();
        Ok(number)
    }

    /// Takes in a signal from another rank.
    pub fn handle_signal(&mut self, from: u32, number: u64) -> Result<(), Error> {
        let Tree { rank, parent, children, is_top, .. } = self.tree;
        let (ahead, possible) = match number.wrapping_sub(self.passed) {
            1 => (0, self.tree.may_speak(self.told & parent != 0)),
            // Only a rank that this one has let through can have entered the next barrier.
            2 => (1, self.told & (children | if is_top { parent } else { 0 })),
            _ => return Err(Error::Unexpected { from }),
        };
        self.heard[ahead] |= edge(rank, from, possible & !self.heard[ahead])?;
        self.pass_if_through();
        Ok(())
    }

    /// The next signal to deliver.
    pub fn poll_signal(&mut self) -> Option<Signal> {
        let Tree { rank, parent, children, .. } = self.tree;
        if !self.inside || self.heard[0] & children != children {
            return None;
        }
        let mut due = match (self.told & parent, self.heard[0] & parent) {
            (0, _) => parent,
            (_, 0) => 0,
            _ => children & !self.told,
        };
        let bit = take_highest(&mut due)?;
        let signal = Signal { to: rank ^ bit, number: self.passed + 1 };
        self.told |= bit;
        self.pass_if_through();
        Some(signal)
    }

    /// How many barriers this rank has passed. It has yielded every signal of those.
    pub fn passed(&self) -> u64 {
        self.passed
    }

    /// The ranks from which the barrier that has been entered still needs a signal. They are often only waiting too.
    pub fn awaited(&self) -> Neighbours {
        let all = if self.inside { self.tree.children | self.tree.parent } else { 0 };
        Neighbours::new(self.tree.rank, all & !self.heard[0])
    }

    fn pass_if_through(&mut self) {
        let all = self.tree.children | self.tree.parent;
        if self.inside && self.heard[0] == all && self.told == all {
            *self = Barrier { passed: self.passed + 1, inside: false, heard: [self.heard[1], 0], told: 0, ..*self };
        }
    }
}
