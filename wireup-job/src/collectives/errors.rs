//! The errors that end a collective. They are given the view's ranks, and blame the job's.

use std::fmt::Display;

use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet, Transport};

use super::call::Call;
use super::scope::Scope;
use crate::Job;

/// The error of a collective that `error` has ended. One that blames nobody, such as a lack of memory, is this rank's own.
#[cold]
pub(super) fn ended(number: u64, call: Call, scope: &Scope, error: &Error) -> Error {
    let me = scope.view.outer(scope.view.rank());
    let blamed = if error.blamed().is_empty() { me.into() } else { error.blamed().clone() };
    let problem = format!("collective {number}, {call}, cannot finish: {error}");
    Error::new(error.kind(), Phase::Collective, problem).blaming(blamed)
}

/// The call of `peer` differs from this rank's (I13).
#[cold]
pub(super) fn conflict<T: Transport>(
    job: &Job<T>,
    scope: &Scope,
    number: u64,
    peer: Rank,
    theirs: &dyn Display,
    ours: &dyn Display,
) -> Error {
    let both = [peer, scope.view.rank()];
    let [peer, me] = both.map(|rank| scope.describe(job, rank));
    let problem = format!("collective {number} is {theirs} on {peer}, but {ours} on {me}");
    let both: RankSet = both.map(|rank| scope.view.outer(rank)).into_iter().collect();
    Error::new(ErrorKind::Conflict, Phase::Collective, problem).blaming(both)
}

/// `peer` has broken the protocol.
#[cold]
pub(super) fn misplaced<T: Transport>(job: &Job<T>, scope: &Scope, number: u64, call: Call, peer: Rank) -> Error {
    let problem =
        format!("{} sent a message that has no place in collective {number}, {call}", scope.describe(job, peer));
    Error::new(ErrorKind::Protocol, Phase::Collective, problem).blaming(scope.view.outer(peer))
}
