//! When a refusal ends a connection to a member, and what the end of one means. Only these tables decide it.

use std::time::Duration;

use wireup_core::FailurePolicy;
use wireup_core::internal::Cause;

/// Why a connection is wanted, which decides what it means if none can be made. Weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Need {
    /// As a control link, for which another rank will do.
    #[default]
    Control,
    /// For a receive, which would otherwise wait for a rank that has gone.
    Watch,
    /// For messages.
    Traffic,
    /// To see whether a rank is alive whose link in the start-up tree broke.
    Suspicion,
}

/// What this rank knows, besides the cause.
#[derive(Clone, Copy, Debug)]
pub(super) struct Evidence {
    /// A link to the peer had been proven.
    pub was_open: bool,
    /// Other ranks have heard the peer's goodbye.
    pub has_left: bool,
    pub need: Need,
    pub policy: FailurePolicy,
}

/// All but the first two close the peer's latch or end the group here, so that no later message can start a new stream (I11).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// This rank ended it, and has already decided what that means.
    Settled,
    /// It never carried anything, and another rank can take the peer's place. It may be tried again.
    Vanished,
    /// The peer has closed. Only a rank that has heard the goodbye itself tells the others.
    Left { first_hand: bool },
    /// The peer has failed, and the group is told.
    Failed,
    /// The peer could not be reached, which is no proof of anything: it may have left (I12). If `doubted`, the group is
    /// told unless news of that comes soon.
    Unreached { doubted: bool },
    /// This rank could not dial the peer, and goes on without it.
    Short,
    /// This rank has failed, and the group is told.
    OwnFailure,
}

pub(super) fn judge(cause: &Cause, Evidence { was_open, has_left, need, policy }: Evidence) -> Outcome {
    let isolates = policy == FailurePolicy::Isolate;
    match cause {
        Cause::Closed { .. } | Cause::Killed(_) => Outcome::Settled,
        Cause::Goodbye => Outcome::Left { first_hand: true },
        Cause::Leaving => Outcome::Left { first_hand: false },
        Cause::Condemned(_) => Outcome::OwnFailure,
        // Its goodbye was lost, or was never meant for this rank.
        _ if has_left => Outcome::Left { first_hand: false },
        #[cfg(wireup_faults)]
        Cause::Exhausted(_) if wireup_core::internal::Race::SilentLoss.is_back() => Outcome::Vanished,
        Cause::Exhausted(_) => match need {
            Need::Watch | Need::Traffic if isolates && !was_open => Outcome::Short,
            _ => Outcome::OwnFailure,
        },
        Cause::Unwanted(_)
        | Cause::Absent { .. }
        | Cause::NeverProven(_)
        | Cause::Gone
        | Cause::Exited
        | Cause::Silent(_)
        | Cause::Swallowed(_)
        | Cause::CutOff(_)
        | Cause::Undelivered
        | Cause::Broke(_) => match need {
            _ if was_open => Outcome::Failed,
            Need::Suspicion => Outcome::Failed,
            Need::Traffic => Outcome::Unreached { doubted: !isolates },
            // A rank that one member cannot reach must not be in the next generation.
            Need::Watch => Outcome::Unreached { doubted: policy == FailurePolicy::Recover },
            Need::Control => Outcome::Vanished,
        },
    }
}

/// What this rank knows of a peer that refuses its dials, and to which it has never had a link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    /// The peer has left, or the group has failed.
    pub is_moot: bool,
    /// The peer's own dials are refused here.
    pub is_mutual: bool,
    pub need: Need,
    /// For how much longer the control links, which carry calls, may still be forming.
    pub forming: Duration,
}

/// How long such a peer has to dial this rank, or another rank to vouch for it, given the `interval` between calls.
///
/// It delays no news: a rank that has died or left is reported by those that had links to it.
pub(super) fn patience(Refusal { is_moot, is_mutual, need, forming }: Refusal, interval: Duration) -> Duration {
    match need {
        _ if is_moot => Duration::ZERO,
        // Long enough for it to hear the same.
        _ if is_mutual => interval / 2,
        // A rank that lives has seen the same link break, and dials at once.
        Need::Suspicion => interval,
        Need::Control | Need::Watch | Need::Traffic => forming + interval * 3 / 2,
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::internal::Malformed;
    use wireup_core::transport::{LinkError, LinkErrorKind};

    use super::*;

    fn failures() -> [Cause; 10] {
        [
            Cause::Unwanted(String::new()),
            Cause::Absent { strangers: false },
            Cause::NeverProven(Duration::ZERO),
            Cause::Gone,
            Cause::Exited,
            Cause::Silent(Duration::ZERO),
            Cause::Swallowed(Duration::ZERO),
            Cause::CutOff(String::new()),
            Cause::Undelivered,
            Cause::Broke(Malformed("")),
        ]
    }

    fn every_evidence() -> impl Iterator<Item = Evidence> {
        let needs = [Need::Control, Need::Watch, Need::Traffic, Need::Suspicion];
        let policies = [FailurePolicy::FailGroup, FailurePolicy::Isolate];
        (0..32).map(move |bits: usize| Evidence {
            was_open: bits & 1 != 0,
            has_left: bits & 2 != 0,
            need: needs[bits >> 2 & 3],
            policy: policies[bits >> 4],
        })
    }

    #[test]
    fn only_a_proven_link_or_a_broken_tree_shows_a_failure() {
        for (cause, evidence) in every_evidence().flat_map(|evidence| failures().map(|cause| (cause, evidence))) {
            let Evidence { was_open, has_left, need, policy } = evidence;
            let outcome = judge(&cause, evidence);
            assert_eq!(outcome == Outcome::Failed, !has_left && (was_open || need == Need::Suspicion), "{evidence:?}");
            assert_eq!(outcome == Outcome::Left { first_hand: false }, has_left);
            assert_eq!(outcome == Outcome::Vanished, !has_left && !was_open && need == Need::Control);
            let is_doubted = !has_left && !was_open && need == Need::Traffic && policy == FailurePolicy::FailGroup;
            assert_eq!(outcome == Outcome::Unreached { doubted: true }, is_doubted);
        }
    }

    #[test]
    fn a_shortage_here_is_never_the_peers_failure_and_never_forgotten() {
        let cause = Cause::Exhausted(LinkError::new(LinkErrorKind::Exhausted, "no descriptor"));
        for evidence in every_evidence().filter(|evidence| !evidence.has_left) {
            let can_go_on = evidence.policy == FailurePolicy::Isolate
                && !evidence.was_open
                && [Need::Watch, Need::Traffic].contains(&evidence.need);
            assert_eq!(judge(&cause, evidence), if can_go_on { Outcome::Short } else { Outcome::OwnFailure });
        }
    }

    #[test]
    fn what_the_peer_says_itself_needs_no_other_evidence() {
        for evidence in every_evidence() {
            assert_eq!(judge(&Cause::Goodbye, evidence), Outcome::Left { first_hand: true });
            assert_eq!(judge(&Cause::Leaving, evidence), Outcome::Left { first_hand: false });
            assert_eq!(judge(&Cause::Condemned(String::new()), evidence), Outcome::OwnFailure);
        }
    }
}
