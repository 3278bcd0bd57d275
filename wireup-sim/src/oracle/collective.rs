//! What ranks give to collectives, and what they must get (I13).

use wireup_core::{Error, ErrorKind, Phase, Rank};

use super::invariant::Breach;
use super::invariant::Invariant::I13;
use super::vector::Vectors;

/// A call of a collective, with the length of the root's bytes or of rank 0's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    Barrier,
    Broadcast(u32, usize),
    Allgather(usize),
    Vector(Vectors),
}

impl Collective {
    /// The bytes of `rank` for collective `number`. No two are alike, and shares differ in length.
    pub fn given(self, rank: u32, number: u64) -> Vec<u8> {
        let len = match self {
            Collective::Broadcast(root, len) if root == rank => len,
            Collective::Barrier | Collective::Broadcast(..) | Collective::Vector(_) => 0,
            Collective::Allgather(len) => len + rank as usize,
        };
        (0..len).map(|at| (at % 241) as u8 ^ (rank << 4) as u8 ^ number as u8).collect()
    }

    pub fn check_result(self, size: u32, number: u64, parts: &[impl AsRef<[u8]>]) -> Result<(), Breach> {
        let givers = match self {
            Collective::Barrier | Collective::Vector(_) => 0..0,
            Collective::Broadcast(root, _) => root..root + 1,
            Collective::Allgather(_) => 0..size,
        };
        let right = givers.len() == parts.len()
            && givers.zip(parts).all(|(rank, part)| part.as_ref() == self.given(rank, number));
        I13.require(right, || format!("collective {number}, {}, gives wrong bytes", self.name()))
    }

    /// Whether no rank can finish it before every rank has entered it.
    pub fn waits_for_all(self) -> bool {
        !matches!(self, Collective::Broadcast(..))
    }

    fn name(self) -> String {
        match self {
            Collective::Barrier => "a barrier".into(),
            Collective::Broadcast(root, _) => format!("a broadcast from rank {root}"),
            Collective::Allgather(_) => "an allgather".into(),
            Collective::Vector(vectors) => vectors.name(),
        }
    }
}

/// How many calls two ranks have in common before they differ, if they do.
fn agreed(ours: &[Collective], theirs: &[Collective]) -> Option<usize> {
    ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs)
}

pub fn is_at_odds(ours: &[Collective], theirs: &[Collective]) -> bool {
    agreed(ours, theirs).is_some()
}

/// Demands that a rank which differs from another learns of it by its next barrier, allgather or close. `passed` is the
/// number of the last barrier or allgather that it has finished.
pub fn check_agreement(
    ours: &[Collective],
    passed: usize,
    closed_well: bool,
    theirs: &[Collective],
) -> Result<(), Breach> {
    let Some(at) = agreed(ours, theirs) else { return Ok(()) };
    I13.require(passed <= at && !closed_well, || {
        format!(
            "collective {} is {} here and {} elsewhere, and no error says so",
            at + 1,
            ours[at].name(),
            theirs[at].name()
        )
    })
}

/// Demands that a conflict between collectives blames two ranks that differ, and names both their calls.
pub fn check_conflict<'a>(error: &Error, calls_of: impl Fn(Rank) -> &'a [Collective]) -> Result<(), Breach> {
    if (error.kind(), error.phase()) != (ErrorKind::Conflict, Phase::Collective) {
        return Ok(());
    }
    let named = |call: &Collective| error.message().contains(&call.name());
    let right = match error.blamed().iter().map(calls_of).collect::<Vec<_>>()[..] {
        [ours, theirs] => ours.iter().zip(theirs).any(|(ours, theirs)| ours != theirs && named(ours) && named(theirs)),
        _ => false,
    };
    I13.require(right, || {
        format!("a conflict blames [{}], and does not name two calls that differ: {error}", error.blamed())
    })
}
