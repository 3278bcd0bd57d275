//! What a process shows of itself, for the invariants to be checked on.

use wireup_core::{Error, Time};

use crate::oracle::blame::Conduct;
use crate::oracle::collective::Collective;
use crate::oracle::invariant::{Breach, Invariant};

/// The most ranks of a model in which each is a whole `Job`.
pub const MAX_RANKS: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Activity {
    #[default]
    Waiting,
    /// Its next call comes at any moment. It is polled meanwhile.
    Paused,
    /// It is not polled until then.
    Dozing(Time),
    /// Its program is over, and it is still polled.
    Finished,
    /// It is never polled again, and its links stay open.
    Stopped,
    Exited,
}

/// The messages between a process and one peer. They are numbered from 1, and a cancelled one gives its number back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Account {
    pub posted: u8,
    /// The last of which the program has been told that it was sent, or has asked no more.
    pub sent: u8,
    /// The last whose header has reached this host.
    pub arrived: u8,
    pub received: u8,
    /// A receive has failed because the peer has left.
    pub told_left: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct View {
    pub activity: Activity,
    /// Every error that a call or an event has given, each with whether the program had begun to close.
    pub errors: Vec<(Error, bool)>,
    /// What its own program has done.
    pub conduct: Conduct,
    /// Its close has ended without an error.
    pub closed_well: bool,
    pub breach: Option<Breach>,
    /// Its rank, and a digest of its roster.
    pub joined: Option<(u32, u64)>,
    pub accounts: [Account; MAX_RANKS],
    /// The collectives that it has called.
    pub entered: Vec<Collective>,
    /// The number of the last barrier that it has left.
    pub passed: usize,
    pub lost_a_rail: bool,
    /// Whether a send has left without a flush, and whether a poll of one link has brought something.
    pub was_fast: [bool; 2],
    /// Whether a cancellation has succeeded, a borrowed send has found no room, or a receive no memory.
    pub was_turned_back: bool,
    /// Whether it has had a message or a collective with no operation.
    pub has_dashed: bool,
    /// Whether a welcome has brought a message, and whether it has been told to hang up on the others.
    pub was_spared: [bool; 2],
    /// Whether a speaker has got it its seat.
    pub was_spoken_for: bool,
}

impl View {
    pub fn require(&mut self, holds: bool, invariant: Invariant, what: impl FnOnce() -> String) {
        self.note(invariant.require(holds, what));
    }

    pub fn note(&mut self, checked: Result<(), Breach>) {
        self.breach = self.breach.take().or(checked.err());
    }
}
