//! Which errors are justified (I12), and whether they give the first cause (I11).

use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank};

use super::invariant::{Breach, Invariant};

/// What is true of a process, as far as it can justify an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Conduct {
    /// It was killed, or never started.
    pub dead: bool,
    /// It could not be heard for longer than its peers have to bear.
    pub silent: bool,
    /// It has exited, and a fault may have kept its last words from the one who judges it.
    pub unheard: bool,
    /// It has lacked descriptors or memory.
    pub short: bool,
    /// It has begun to close, and its group had not failed.
    pub left: bool,
    pub aborted: bool,
    /// It is of another job, claims another's rank, or has called another collective than some other rank.
    pub at_odds: bool,
}

impl Conduct {
    fn explains(self, kind: ErrorKind) -> bool {
        use ErrorKind::*;
        match kind {
            PeerFailed | Unreachable | Missing | Undelivered => self.dead || self.silent || self.unheard,
            PeerLeft => self.left,
            Exhausted => self.short,
            Aborted => self.aborted,
            Conflict | Refused => self.at_odds,
            _ => false,
        }
    }
}

/// A process that an error may be about. One without a rank stands for any.
pub type Suspect = (Option<Rank>, Conduct);

/// Demands that the conduct of each rank that `error` blames explains its kind. An error of `own`, the process that
/// has it, may be nameless only if that process is the cause, or has no ranks to name.
pub fn check_blame(error: &Error, own: Suspect, others: impl Iterator<Item = Suspect> + Clone) -> Result<(), Breach> {
    let kind = error.kind();
    let guilty = |rank: Rank| {
        let mut holders = others.clone().chain([own]).filter(|suspect| suspect.0.is_none_or(|held| held == rank));
        holders.any(|suspect| suspect.1.explains(kind))
    };
    let justified = match kind {
        // A rank is turned away if its place is taken, or by a peer that has found no way to it and so given it up.
        ErrorKind::Refused if own.0.is_some() => others.clone().any(|(rank, other)| {
            rank == own.0 || (rank.is_some_and(|rank| error.blamed().contains(rank)) && (other.short || own.1.silent))
        }),
        ErrorKind::Exhausted if error.blamed().is_empty() => own.1.explains(kind),
        // A receive from any rank fails when no other is left.
        ErrorKind::PeerLeft if error.blamed().is_empty() && own.0.is_some() => {
            others.clone().all(|(_, other)| other.left || other.explains(ErrorKind::PeerFailed))
        }
        _ if error.blamed().is_empty() => {
            // A joiner whose parent is only waiting too cannot know who is missing.
            (own.0.is_none() || kind == ErrorKind::Missing) && others.clone().any(|other| other.1.explains(kind))
        }
        _ => error.blamed().iter().all(guilty),
    };
    Invariant::I12.require(justified, || format!("nothing justifies {kind}, blaming [{}]: {error}", error.blamed()))
}

/// Whether two errors give the same cause. Their words may differ, by what was being done.
pub fn same_cause(a: &Error, b: &Error) -> bool {
    a.kind() == b.kind() && a.blamed() == b.blamed()
}

/// Demands that an operation with `peer` has failed by the group's `failure`, by that peer's own end, or by a shortage
/// of this process. So under `Isolate` one rank's death harms nothing between two others.
pub fn check_cause(error: &Error, peer: Option<Rank>, failure: Option<&Error>) -> Result<(), Breach> {
    let right = failure.is_some_and(|failure| same_cause(error, failure))
        || error.kind() == ErrorKind::Exhausted
        || peer.map_or(error.blamed().is_empty(), |peer| error.blamed().contains(peer));
    Invariant::I11.require(right, || {
        let cause = failure.map_or("the group has not failed".into(), |failure| format!("the cause is: {failure}"));
        format!("an operation with {peer:?} fails as {}: {error}; but {cause}", error.kind())
    })
}

/// Demands that a group which isolates failures fails only at start-up, for an abort, in a collective, or on the rank
/// to blame.
pub fn check_isolation(policy: FailurePolicy, me: Rank, failure: &Error, has_collectives: bool) -> Result<(), Breach> {
    let excused = policy != FailurePolicy::Isolate
        || has_collectives
        || failure.phase() == Phase::Join
        || failure.blamed().contains(me)
        || failure.kind() == ErrorKind::Aborted;
    Invariant::I12.require(excused, || format!("its group isolates failures, and fails as a whole: {failure}"))
}
