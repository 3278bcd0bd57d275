//! The invariants of `docs/protocol.md`.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Invariant {
    I1,
    I2,
    I3,
    I4,
    I5,
    I6,
    I7,
    I8,
    I9,
    I10,
    I11,
    I12,
    I13,
    I14,
    I15,
}

impl Invariant {
    pub fn name(self) -> &'static str {
        match self {
            Invariant::I1 => "I1, ready means proven",
            Invariant::I2 => "I2, nobody is stranded",
            Invariant::I3 => "I3, peers are whole",
            Invariant::I4 => "I4, rosters are complete",
            Invariant::I5 => "I5, sent means owned",
            Invariant::I6 => "I6, early sends wait",
            Invariant::I7 => "I7, one link for each connection and rail",
            Invariant::I8 => "I8, barriers hold",
            Invariant::I9 => "I9, no silent wait",
            Invariant::I10 => "I10, clean exit",
            Invariant::I11 => "I11, a prefix, then the cause",
            Invariant::I12 => "I12, blame needs evidence",
            Invariant::I13 => "I13, collectives agree or say so",
            Invariant::I14 => "I14, one history of members",
            Invariant::I15 => "I15, lent memory comes back",
        }
    }

    pub fn require(self, holds: bool, what: impl FnOnce() -> String) -> Result<(), Breach> {
        if holds { Ok(()) } else { Err(self.broken(what())) }
    }

    pub fn broken(self, what: String) -> Breach {
        Breach { invariant: self, what }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Breach {
    pub invariant: Invariant,
    pub what: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.invariant.name(), self.what)
    }
}
