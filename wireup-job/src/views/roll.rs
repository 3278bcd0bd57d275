//! The roll call: how the members of a view that wait in a collective find out who has not entered it.
//!
//! Only members take part, and one that is late may not even have made the view, so nothing relies on its passing news
//! on. A rank that waits tells what it knows to those that differ from it in one bit. When that brings nothing new, it
//! also asks the ranks that follow it in the ring, up to the next that has entered.

use std::time::Duration;

use wireup_core::{Rank, RankSet, Time};

/// The most ranks in a row that one member asks.
const MAX_ASKED: usize = 64;
/// The longest pause between two rounds.
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// One member's part. Its ranks are the view's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Roll {
    pub number: u64,
    pub entered: RankSet,
    /// Those that it has spoken with, and tells of each change.
    partners: RankSet,
    has_grown: bool,
    pause: Duration,
    pub due: Time,
}

impl Roll {
    pub fn new(number: u64, me: Rank, size: u32, due: Time) -> Roll {
        let partners = (0..u32::BITS).map(|shift| me.0 ^ 1 << shift).filter(|&rank| rank < size).map(Rank).collect();
        Roll { number, entered: me.into(), partners, has_grown: true, pause: Duration::ZERO, due }
    }

    /// Another member says who has entered. The next round is then due by `soon`.
    pub fn handle_heard(&mut self, from: Rank, entered: &RankSet, soon: Time) {
        self.partners.insert(from);
        if self.entered.merge(entered) {
            (self.has_grown, self.due) = (true, self.due.min(soon));
        }
    }

    /// Whom to tell, and ask, in the round that is due.
    pub fn next_round(&mut self, me: Rank, size: u32, now: Time, least_pause: Duration) -> RankSet {
        let mut asked = self.partners.clone();
        if std::mem::take(&mut self.has_grown) {
            self.pause = least_pause;
        } else {
            let following = (1..size).map(|step| Rank((me.0 + step) % size));
            asked.merge(&following.take_while(|&rank| !self.entered.contains(rank)).take(MAX_ASKED).collect());
            self.pause = MAX_PAUSE.min(self.pause * 2).max(least_pause);
        }
        self.due = now + self.pause;
        asked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_that_wait_find_each_other_whoever_is_late() {
        let size = 9;
        for late in 0..1u32 << size {
            let waiting: RankSet = (0..size).filter(|rank| late >> rank & 1 == 0).map(Rank).collect();
            let mut rolls: Vec<_> = (0..size).map(|rank| Roll::new(1, Rank(rank), size, Time::ZERO)).collect();
            for me in std::iter::repeat_n((), 8).flat_map(|()| waiting.iter()) {
                for other in rolls[me.index()].next_round(me, size, Time::ZERO, Duration::ZERO).iter() {
                    for (from, to) in [(me, other), (other, me)].into_iter().filter(|_| waiting.contains(other)) {
                        let entered = rolls[from.index()].entered.clone();
                        rolls[to.index()].handle_heard(from, &entered, Time::ZERO);
                    }
                }
            }
            assert!(waiting.iter().all(|me| rolls[me.index()].entered == waiting), "{waiting}");
        }
    }
}
