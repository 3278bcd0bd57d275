//! Carrying out what the table says of a connection's end, and what the group says of a member's.

use std::time::Duration;

use wireup_core::internal::{Cause, Countdown, Ending, Grounds, Source};
use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time};

use super::outcome::{Evidence, Outcome, judge};
use super::{Members, Standing};
use crate::gate::{CONTROL, Hub};
use crate::overlay::news_of;

/// How long news that a rank has left may take in a small group, before a dial that it refused counts as its failure.
const DOUBT: Duration = Duration::from_millis(500);

impl Members {
    /// A connection to `rank` has ended. Gives the error for its operations, unless the group has failed.
    pub fn handle_ended(&mut self, side: usize, rank: Rank, ending: &Ending, hubs: &mut [Hub]) -> Error {
        let (me, now) = (self.peers.me, hubs[CONTROL].now());
        let error = ending.error(&format!("rank {} ({})", self.name(rank), ending.peer));
        self.calling.forget(side, rank);
        let Some((_, peer)) = self.peers.entry(rank) else { return error };
        let contact = &mut peer.contacts[side];
        (contact.connection, peer.is_absent) = (None, matches!(ending.cause, Cause::Absent { .. }));
        let has_left = self.overlay.left().contains(rank);
        let evidence = Evidence { was_open: ending.was_open, has_left, need: contact.need, policy: self.policy };
        let outcome = if peer.error(side).is_some() { Outcome::Settled } else { judge(&ending.cause, evidence) };
        let error = match (outcome, peer.parting_cause.clone()) {
            (_, Some(cause)) => cause,
            (Outcome::Settled, _) => peer.error(side).cloned().unwrap_or(error),
            (Outcome::Left { .. }, _) => self.left_error(rank),
            (Outcome::Failed, _) if !ending.was_open => {
                let text = format!("{error}; it was lost just as the group formed");
                Error::new(ErrorKind::PeerFailed, Phase::Connect, text).blaming(rank)
            }
            (Outcome::Vanished | Outcome::Failed | Outcome::Unreached { .. }, _) => error.blaming(rank),
            (Outcome::Short | Outcome::OwnFailure, _) if error.kind() == ErrorKind::Exhausted => {
                Error::new(error.kind(), error.phase(), format!("{} {error}", self.describe(&me.into()))).blaming(me)
            }
            (Outcome::Short | Outcome::OwnFailure, _) => error.blaming(me),
        };
        // A collective answers for its own steps, which are acknowledged late. Only a close waits for that.
        let [messages, steps] = ending.unacknowledged;
        let is_owed = messages || (steps && self.standing == Standing::Closing);
        // A rank that closes in good order declines what it has not taken, and that is no loss.
        if is_owed && outcome != Outcome::Vanished && error.kind() != ErrorKind::PeerLeft {
            self.losses.push((rank, ending.was_open, error.clone()));
        }
        if self.standing == Standing::Running {
            if ending.cause == Cause::Exited && self.policy == FailurePolicy::Recover && !has_left {
                self.overlay.handle_exit(error.clone().blaming(rank), now);
            }
            self.carry_out(outcome, side, rank, &error, hubs);
            if side == CONTROL && !matches!(outcome, Outcome::Settled | Outcome::Left { first_hand: true }) {
                self.overlay.handle_vanished(rank, now);
            }
            self.check_alone(hubs);
        } else if self.standing == Standing::Closing && messages && outcome == Outcome::OwnFailure {
            // This goes ahead of the goodbyes, or the peer would take what it has for all that was sent (I11).
            self.tell_neighbours(&news_of(&error, false), &mut hubs[CONTROL]);
        }
        error
    }

    fn carry_out(&mut self, outcome: Outcome, side: usize, rank: Rank, error: &Error, hubs: &mut [Hub]) {
        let now = hubs[CONTROL].now();
        // The control link stands for the peer as a whole, and a receive is watched over it, whichever side carries that.
        let sides = if side == CONTROL { 0..hubs.len() } else { side..side + 1 };
        let (sides, grounds) = match outcome {
            Outcome::Settled | Outcome::Vanished => return,
            Outcome::Left { first_hand } => {
                if first_hand && side == CONTROL {
                    self.overlay.handle_left(rank, now);
                }
                (side..side + 1, Grounds::Leaving)
            }
            Outcome::Failed => {
                self.overlay.handle_failure(error.clone(), false, now);
                (0..hubs.len(), Grounds::Condemned)
            }
            Outcome::OwnFailure => return self.overlay.handle_failure(error.clone(), false, now),
            Outcome::Unreached { doubted: true } => {
                let span = DOUBT + Duration::from_millis(2) * self.size().min(5000);
                self.doubts.push_back((Countdown::new(now, span), rank, error.clone()));
                (sides, Grounds::Unwanted)
            }
            Outcome::Unreached { doubted: false } | Outcome::Short => (sides, Grounds::Unwanted),
        };
        sides.for_each(|side| self.latch(side, rank, error, grounds, hubs));
    }

    fn latch(&mut self, side: usize, rank: Rank, error: &Error, grounds: Grounds, hubs: &mut [Hub]) {
        if self.peers.latch(side, rank, error, grounds, &mut hubs[side]) && side == hubs.len() - 1 {
            self.unconnected.remove(rank);
        }
    }

    pub fn left_error(&self, rank: Rank) -> Error {
        Cause::Leaving.error(&self.describe(&rank.into()), "").blaming(rank)
    }

    /// The group says that `ranks` have closed.
    pub(super) fn handle_left(&mut self, ranks: &RankSet, hubs: &mut [Hub]) {
        for rank in self.peers.among(ranks) {
            let error = self.left_error(rank);
            (0..hubs.len()).for_each(|side| self.latch(side, rank, &error, Grounds::Leaving, hubs));
        }
        self.check_alone(hubs);
    }

    /// The group says that the ranks which `error` blames have failed.
    pub(super) fn condemn(&mut self, error: &Error, hubs: &mut [Hub]) {
        for rank in self.peers.among(error.blamed()) {
            (0..hubs.len()).for_each(|side| self.latch(side, rank, error, Grounds::Condemned, hubs));
        }
    }

    pub(super) fn check_alone(&mut self, hubs: &mut [Hub]) {
        if self.alone.is_some() || self.overlay.is_stopped() || self.peers.has_company() || !self.overlay.is_alone() {
            return;
        }
        let text = format!(
            "every other rank has left or failed{}",
            self.gone().map_or(String::new(), |gone| format!(": {gone}"))
        );
        let error = Error::new(ErrorKind::PeerLeft, Phase::Transfer, text).blaming(self.overlay.failed().clone());
        hubs.iter_mut().for_each(|hub| hub.fail_receives(Source::Any, &error));
        self.alone = Some(error);
    }

    /// Whether a rank that could not be dialled has left, or may have passed a later collective and closed.
    ///
    /// A closing rank may no longer hear that news. If the other has died instead, its own neighbours report it.
    pub(super) fn may_have_finished(&self, rank: Rank) -> bool {
        let has_passed =
            self.peers.get(rank).is_some_and(|peer| peer.is_absent && peer.wanted_in < self.last_collective);
        self.overlay.left().contains(rank) || (has_passed && !self.overlay.failed().contains(rank))
    }

    /// Tells the group of the ranks that could not be dialled, and of whose leaving no news has come in time.
    pub(super) fn voice_doubts(&mut self, now: Time) {
        while let Some((_, rank, error)) = self.doubts.pop_front_if(|doubt| doubt.0.advance(now)) {
            if !self.overlay.left().contains(rank) {
                self.overlay.handle_failure(error, false, now);
            }
        }
    }

    /// The first failure through which a message of this rank's is unacknowledged (I11).
    pub fn loss(&self) -> Option<&Error> {
        self.loss_among(|_| true)
    }

    /// The same, of the messages to the ranks that `which` picks.
    pub fn loss_among(&self, which: impl Fn(Rank) -> bool) -> Option<&Error> {
        let is_excused = |&&(rank, was_open, _): &&(Rank, bool, Error)| !was_open && self.may_have_finished(rank);
        self.losses.iter().find(|loss| which(loss.0) && !is_excused(loss)).map(|loss| &loss.2)
    }
}
