//! What the control links do only for a group that can recover.

use wireup_core::{Error, FailurePolicy, RankSet, Time};

use super::{News, Overlay, OverlayAction};
use crate::roster::MAX_RANKS;

impl Overlay {
    /// No rank in a message is as high as this. Others may know of seats that this rank has yet to hear of.
    pub(crate) fn bound(&self) -> u32 {
        if self.policy == FailurePolicy::Recover { MAX_RANKS } else { self.size }
    }

    /// The ranks that have failed, and are known never to take part anywhere again.
    pub(crate) fn proven(&self) -> &RankSet {
        &self.known.proven
    }

    /// The ranks that `error` blames were seen to exit, or have given up their places themselves.
    pub fn handle_exit(&mut self, error: Error, now: Time) {
        if !self.stopped {
            self.note_proven(error.blamed());
            self.handle_failure(error, false, now);
        }
    }

    /// Proof travels with the news of a failure, and by itself only if that has gone ahead.
    pub(super) fn note_proven(&mut self, ranks: &RankSet) {
        let late: RankSet =
            ranks.iter().filter(|&it| !self.known.proven.contains(it) && self.known.failed.contains(it)).collect();
        self.known.proven.merge(ranks);
        if !late.is_empty() {
            self.tell(&News { proven: late, ..News::default() }.encode());
            self.actions.push_back(OverlayAction::Proven);
        }
    }

    /// A generation begins, with `size` seats so far. Every member knows that the `dropped` are not in it.
    pub(crate) fn renew(&mut self, size: u32, dropped: &RankSet, now: Time) {
        self.size = size;
        self.known.failed.merge(dropped);
        self.known.failures.clear();
        self.known.stalls.clear();
        (self.known.passed, self.stalled_at, self.untimed) = (u64::MAX, Time::NEVER, None);
        self.vanished = RankSet::new();
        self.prune(now);
        self.repair();
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::{ErrorKind, Phase, Rank};

    use super::*;

    #[test]
    fn proof_of_a_death_that_comes_after_its_news_is_passed_on_once() {
        let [mut witness, mut other] = [0, 1].map(|rank| Overlay::new(Rank(rank), 3, FailurePolicy::Recover));
        let death = Error::new(ErrorKind::PeerFailed, Phase::Transfer, "").blaming(Rank(2));
        let mut pass_on = |witness: &mut Overlay| {
            let mut messages = 0;
            while let Some(action) = witness.poll_action() {
                if let OverlayAction::Send(Rank(1), bytes) = action {
                    other.handle_message(Rank(0), &bytes, Time::ZERO).unwrap();
                    messages += 1;
                }
            }
            (messages, other.failed().len(), other.proven().len())
        };
        witness.handle_failure(death.clone(), false, Time::ZERO);
        assert_eq!(pass_on(&mut witness), (1, 1, 0));
        for messages in [1, 0] {
            witness.handle_exit(death.clone(), Time::ZERO);
            assert_eq!(pass_on(&mut witness), (messages, 1, 1));
        }
    }
}
