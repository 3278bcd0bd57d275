//! What a model is made of, and its bounds.

use std::time::Duration;

use wireup_core::{ErrorKind, Time};

use super::process::Process;
use super::view::View;
use crate::oracle::blame::Conduct;
use crate::oracle::invariant::Invariant;

/// Makes process number `u8` when it starts.
pub type Factory = Box<dyn Fn(u8, Time) -> Box<dyn Process> + Send + Sync>;

/// When a process starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// Before anything arrives.
    First,
    /// At any step once the clock has come so far.
    After(Duration),
    /// At any step after this other process has been killed.
    Replacing(u8),
}

/// One process of a model.
pub struct Role {
    pub name: String,
    pub host: u8,
    pub rank: Option<u32>,
    pub start: Start,
    /// What it is guilty of from the start: it never comes, claims another's rank, or leaves while others need it.
    pub conduct: Conduct,
    /// A pause of this length entitles its peers to give it up. There is none if it promises no heartbeats.
    pub allowed_pause: Option<Duration>,
    pub make: Factory,
}

/// What may go wrong, at any step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Any link loses what it holds, and both ends are told, in their own time.
    Reset,
    /// Either rail drops everything from now on, and nobody is told.
    Cut,
    /// The address on rail 0 of this process, which is on the host of its own number, is replaced. It happens once.
    Move(u8),
    /// This process dies.
    Kill(u8),
    /// This process is never polled again.
    Freeze(u8),
    /// This process dies, and its host answers nothing any more.
    PowerOff(u8),
    /// This process, or every one, does not run for so many milliseconds. It happens once at most.
    Stall(Option<u8>, u64),
}

/// What stands between one host and the others, from the start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// Every dial to it is refused.
    Rejects,
    /// Every dial to it goes unanswered.
    Drops,
    /// Every dial to it is accepted, and closed if no process is there.
    Proxy,
    /// A link to or from it carries nothing more once it has been given a full-sized frame.
    Narrow,
}

/// What some run must come to, or the model is not doing what it is for.
#[derive(Clone, Copy)]
pub enum Goal {
    Error(ErrorKind),
    Sight(fn(&View) -> bool),
}

pub struct Scenario {
    pub name: &'static str,
    /// The invariant that an error without a cause breaks.
    pub about: Invariant,
    pub cast: Vec<Role>,
    /// Whether exploration begins only once every program has reached its first pause.
    pub warm: bool,
    pub obstacle: Option<(u8, Obstacle)>,
    pub faults: Vec<Fault>,
    pub max_faults: u8,
    /// How often the clock may jump to the next deadline while something is still on its way. When nothing is, it
    /// always may.
    pub max_delays: u8,
    /// The longest such jump.
    pub longest_delay: Duration,
    /// How often a run may take another step than the first that is possible. With `None`, every order is explored.
    pub max_detours: Option<u8>,
    /// Whether a poll may also take in all that waits for the process, and not just one thing.
    pub batches: bool,
    /// Whether no rail may be lost unless something has failed.
    pub keeps_rails: bool,
    pub goal: Option<Goal>,
    /// By when, on the model's clock, every program must be over.
    pub within: Duration,
}

impl Scenario {
    /// A model in which nothing fails, and all is over with no deadline having passed.
    pub fn new(name: &'static str, about: Invariant, cast: Vec<Role>) -> Scenario {
        Scenario {
            name,
            about,
            cast,
            warm: false,
            obstacle: None,
            faults: Vec::new(),
            max_faults: 0,
            max_delays: 0,
            longest_delay: Duration::ZERO,
            max_detours: None,
            batches: false,
            keeps_rails: false,
            goal: None,
            within: Duration::ZERO,
        }
    }

    pub fn warm(self) -> Scenario {
        Scenario { warm: true, ..self }
    }

    pub fn behind(self, host: u8, obstacle: Obstacle) -> Scenario {
        Scenario { obstacle: Some((host, obstacle)), ..self }
    }

    pub fn is_narrow(&self) -> bool {
        matches!(self.obstacle, Some((_, Obstacle::Narrow)))
    }

    pub fn faults(self, max_faults: u8, faults: &[Fault]) -> Scenario {
        Scenario { max_faults, faults: faults.to_vec(), ..self }
    }

    pub fn delays(self, max_delays: u8, longest_ms: u64) -> Scenario {
        Scenario { max_delays, longest_delay: Duration::from_millis(longest_ms), ..self }
    }

    pub fn detours(self, most: u8) -> Scenario {
        Scenario { max_detours: Some(most), ..self }
    }

    pub fn batches(self) -> Scenario {
        Scenario { batches: true, ..self }
    }

    pub fn keeps_rails(self) -> Scenario {
        Scenario { keeps_rails: true, ..self }
    }

    pub fn reaches(self, kind: ErrorKind) -> Scenario {
        Scenario { goal: Some(Goal::Error(kind)), ..self }
    }

    pub fn shows(self, sight: fn(&View) -> bool) -> Scenario {
        Scenario { goal: Some(Goal::Sight(sight)), ..self }
    }

    pub fn within_ms(self, ms: u64) -> Scenario {
        Scenario { within: Duration::from_millis(ms), ..self }
    }

    /// The bounds, for people.
    pub fn bounds(&self) -> String {
        let counts =
            [(self.max_faults, "fault"), (self.max_delays, "delay"), (self.max_detours.unwrap_or(0), "detour")];
        let counted = counts.into_iter().filter(|count| count.0 > 0);
        let mut parts: Vec<_> =
            counted.map(|(n, what)| format!("{n} {what}{}", if n > 1 { "s" } else { "" })).collect();
        parts.extend(self.max_detours.is_none().then(|| "every order".into()));
        parts.join(", ")
    }
}
