//! What changes among the members when one generation follows another.

use std::collections::BTreeMap;

use wireup_core::internal::Identity;
use wireup_core::{Epoch, Error, ErrorKind, Phase, Rank, RankSet, Time};

use super::{Members, Standing};
use crate::gate::{CONTROL, Hub};
use crate::roster::{Entry, Roster};

/// The roster of `seat_count` seats, in which those that `entry_of` does not know are blank.
pub(crate) fn sparse_roster(
    epoch: Epoch,
    seat_count: u32,
    entry_of: impl FnMut(Rank) -> Option<Entry>,
) -> Option<Roster> {
    let (entries, blank): (Vec<_>, _) =
        ((0..seat_count).map(Rank).map(entry_of).collect(), Entry { identity: Identity::whoever(&[]), data: None });
    Roster::seal(epoch, entries.iter().map(|entry| Some(entry.as_ref().unwrap_or(&blank))))
}

impl Members {
    /// This rank's seat.
    #[inline]
    pub fn me(&self) -> Rank {
        self.peers.me
    }

    /// The rank that the process in `seat` was launched with, which is what people know it by.
    pub fn name(&self, seat: Rank) -> Rank {
        self.names.get(&seat).copied().unwrap_or(seat)
    }

    /// The same, of several.
    pub fn names(&self, seats: &RankSet) -> RankSet {
        let mut names: Vec<Rank> = seats.iter().map(|seat| self.name(seat)).collect();
        names.sort_unstable();
        names.into_iter().collect()
    }

    /// The seats that have failed or left.
    pub fn lost(&self) -> RankSet {
        let mut lost = self.overlay.failed().clone();
        lost.merge(self.overlay.left());
        lost
    }

    /// Tells the group that the ranks which `error` blames have failed. They are `proven` never to take part again.
    pub fn accuse(&mut self, error: Error, proven: bool, now: Time) {
        if proven { self.overlay.handle_exit(error, now) } else { self.overlay.handle_failure(error, false, now) }
    }

    /// Sends a control message to the neighbours other than `from`.
    pub fn flood(&self, bytes: &[u8], from: Rank, hub: &mut Hub) {
        let others = self.overlay.neighbours().filter(|&rank| rank != from);
        others.filter_map(|rank| self.connection(CONTROL, rank)).for_each(|link| hub.send_control(link, bytes, false));
    }

    /// No rank that has failed is let in, whether or not there have been dealings with it. It might not know, and would
    /// bring news of all that it has lost touch with (I14).
    pub(super) fn shut_out_the_failed(&self, hubs: &mut [Hub]) {
        hubs.iter_mut().for_each(|hub| hub.gate_mut().left_out = Some(self.overlay.failed().clone()));
    }

    /// The generation of the seats `present` begins. With a `roster` it has newcomers, which were launched as `names`.
    /// All is forgotten of those that were not in the generation `before` either.
    pub fn renew(
        &mut self,
        before: &RankSet,
        present: &RankSet,
        roster: Option<Roster>,
        names: BTreeMap<Rank, Rank>,
        hubs: &mut [Hub],
    ) {
        let (now, mut known) = (hubs[CONTROL].now(), self.lost());
        known.merge(present);
        let dropped = known.complement(self.size());
        let problem = format!("{} did not make it into the next generation", self.describe(&dropped));
        self.condemn(&Error::new(ErrorKind::PeerFailed, Phase::Transfer, problem).blaming(dropped.clone()), hubs);
        let is_remembered = |seat: Rank| before.contains(seat) || present.contains(seat);
        self.peers.forget(is_remembered, hubs);
        self.names.retain(|&seat, _| is_remembered(seat));
        self.names.extend(names);
        self.calling.forget_callers(present);
        // What was sent to those that are gone belonged to a generation that has ended.
        self.losses.retain(|loss| present.contains(loss.0));
        self.doubts.retain(|doubt| present.contains(doubt.1));
        self.unconnected = self.unconnected.iter().filter(|&seat| present.contains(seat)).collect();
        self.alone = None;
        if let Some(roster) = roster {
            self.peers.roster = roster;
        }
        if self.standing == Standing::Running {
            self.overlay.renew(self.size(), &dropped, now);
        }
        self.shut_out_the_failed(hubs);
        for hub in hubs {
            hub.change_gate(|gate| gate.membership = Some((self.roster().clone(), self.peers.me)));
        }
    }
}
