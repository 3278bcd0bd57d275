//! The root's side of the rendezvous: judging claims, and settling conflicts.

use std::time::Duration;

use wireup_core::internal::Incarnation;
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet, Time};

use super::driver::{Channel, JoinAction};
use super::messages::{Claim, Message};
use super::root::{Contest, spread_every};
use super::{Outcome, Rendezvous};

/// How long a root that has found a conflict stays to tell those who come later. It outlasts a joiner's longest pause.
const LINGER: Duration = Duration::from_millis(1500);

/// How a claim differs from the root's on what all must agree.
fn disagreement(claim: &Claim, own: &Claim) -> Option<String> {
    let side = |claim: &Claim, value: &dyn std::fmt::Display, origin: &str| {
        let who = claim.rank.map_or("a joiner".into(), |rank| format!("rank {rank}"));
        format!("{who} ({}) has {value}, from {origin}", claim.entry.identity)
    };
    let (what, [theirs, ours]) = if claim.size != own.size {
        ("size", [claim, own].map(|claim| side(claim, &claim.size, &claim.size_origin)))
    } else if claim.transport != own.transport || claim.entry.data.is_some() != own.entry.data.is_some() {
        ("transport", [claim, own].map(|claim| side(claim, &claim.transport, &claim.transport_origin)))
    } else if claim.is_encrypted != own.is_encrypted {
        let setting = |claim: &Claim| if claim.is_encrypted { "on" } else { "off" };
        ("encryption", [claim, own].map(|claim| side(claim, &setting(claim), "WIREUP_ENCRYPTION or its default")))
    } else {
        return None;
    };
    Some(format!("ranks disagree on the {what}: {theirs}, but {ours}"))
}

impl Rendezvous {
    pub(super) fn handle_join(
        &mut self,
        channel: Channel,
        claim: Claim,
        avoid: Option<Rank>,
        wards: Vec<Claim>,
        now: Time,
    ) {
        let Some(root) = &mut self.root else { return };
        let (own, incarnation) = (&self.config.claim, claim.entry.identity.incarnation);
        let refusal = |text: String| Message::Fail(Error::new(ErrorKind::Refused, Phase::Join, text));
        if incarnation == own.entry.identity.incarnation {
            // The root's address leads to the root after all.
            self.guests.remove(&channel);
            self.actions.push_back(JoinAction::Close(channel));
            return self.release();
        }
        match &self.outcome {
            Outcome::Pending => {}
            Outcome::Failed(error) => {
                root.told.merge(&claim.rank.into_iter().collect());
                if root.told.len() >= own.size.max(claim.size) as usize {
                    root.lingers_until = None;
                }
                return self.dismiss(channel, &Message::Fail(error.clone()));
            }
            Outcome::Joined(roster) => {
                let rank = claim.rank.or(root.seats.assigned(incarnation));
                return match rank.filter(|&rank| roster.incarnation(rank) == Some(incarnation)) {
                    // It lost its parent just as the roster went out.
                    Some(rank) => {
                        self.send(channel, &Message::Placed { rank, ticket: 0, parent: None });
                        self.adopt(channel, rank, 0, now);
                    }
                    None if roster.shortfall().is_some() => {
                        let late = roster.shortfall().cloned().map(Message::Fail);
                        late.iter().for_each(|late| self.dismiss(channel, late));
                    }
                    None => {
                        let holder = rank.and_then(|rank| Some((rank, roster.entry(rank)?.identity)));
                        let aside =
                            holder.map_or(String::new(), |(rank, holder)| format!(", and rank {rank} is {holder}"));
                        let at = &self.config.root_label;
                        self.dismiss(
                            channel,
                            &refusal(format!("the job at {at} has already started: its roster is sealed{aside}")),
                        );
                    }
                };
            }
        }
        if let Some(text) = disagreement(&claim, own) {
            let blamed = claim.rank.into_iter().chain([Rank::ROOT]).collect();
            return self.fail_in_conflict(channel, text, blamed, now);
        }
        let Some(rank) = claim.rank.or_else(|| root.seats.assign(incarnation)) else {
            let text = format!("all {} ranks of the job are taken", own.size);
            return self.dismiss(channel, &refusal(text));
        };
        match root.seats.holder(rank).map(|holder| holder.identity.clone()) {
            Some(_) if rank == Rank::ROOT => self.fail_as_duplicate(channel, rank, &claim, now),
            Some(holder) if holder.incarnation != incarnation => {
                self.guests.remove(&channel);
                let dial = self.new_channel();
                if let Some(root) = &mut self.root {
                    root.contests.insert(dial, Contest { contender: channel, rank, claim, holder: holder.incarnation });
                }
                self.actions.push_back(JoinAction::Dial(dial, holder));
            }
            _ => self.seat(channel, rank, claim, avoid, wards, now),
        }
    }

    /// Seats those of a speaker's wards about which there is nothing to decide, and gives the answer.
    pub(super) fn seat_wards(
        &mut self,
        speaker: Rank,
        incarnation: Incarnation,
        wards: Vec<Claim>,
        now: Time,
    ) -> Message {
        let mut ranks = Vec::new();
        if let Some(root) = self.root.as_mut().filter(|_| self.outcome == Outcome::Pending)
            && root.seats.holder(speaker).is_some_and(|holder| holder.identity.incarnation == incarnation)
        {
            let seat = |ward: Claim| match disagreement(&ward, &self.config.claim) {
                None => root.seats.place_ward(ward.rank, ward.entry, speaker),
                Some(_) => None,
            };
            ranks = wards.into_iter().map(seat).collect();
            root.handle_change(now);
        }
        Message::Seated { speaker, ranks }
    }

    fn seat(&mut self, channel: Channel, rank: Rank, claim: Claim, avoid: Option<Rank>, wards: Vec<Claim>, now: Time) {
        let Some(root) = &mut self.root else { return };
        let incarnation = claim.entry.identity.incarnation;
        let (ticket, parent) = root.seats.place(rank, claim.entry, avoid);
        root.handle_change(now);
        let identity = root.seats.entry(parent).filter(|_| parent != Rank::ROOT).map(|entry| entry.identity.clone());
        if !wards.is_empty() {
            let seated = self.seat_wards(rank, incarnation, wards, now);
            self.send(channel, &seated);
        }
        match identity {
            Some(identity) => {
                let parent = Some((parent, identity));
                self.dismiss(channel, &Message::Placed { rank, ticket, parent });
                #[cfg(wireup_faults)]
                if wireup_core::internal::Race::PartialRoster.is_back() {
                    self.try_seal();
                }
            }
            None => {
                self.send(channel, &Message::Placed { rank, ticket, parent: None });
                self.adopt(channel, rank, ticket, now);
            }
        }
    }

    fn fail_as_duplicate(&mut self, contender: Channel, rank: Rank, claim: &Claim, now: Time) {
        let Some(holder) = self.root.as_ref().and_then(|root| root.seats.entry(rank)) else { return };
        let text = format!("two processes claim rank {rank}: {} and {}", holder.identity, claim.entry.identity);
        self.fail_in_conflict(contender, text, rank.into(), now);
    }

    fn fail_in_conflict(&mut self, contender: Channel, text: String, blamed: RankSet, now: Time) {
        let error = Error::new(ErrorKind::Conflict, Phase::Join, text).blaming(blamed);
        self.dismiss(contender, &Message::Fail(error.clone()));
        if let Some(root) = &mut self.root {
            // The tree tells those that hang in it. One that is still on its way to a parent will come back to ask.
            root.told = root.seats.attached();
            root.told.merge(&error.blamed().iter().filter(|&rank| root.seats.holder(rank).is_none()).collect());
            root.lingers_until = Some(now + LINGER);
        }
        self.fail(error);
    }

    /// The holder of a contested rank is alive.
    pub(super) fn handle_holder_answered(&mut self, dial: Channel, now: Time) {
        if let Some(contest) = self.root.as_mut().and_then(|root| root.contests.remove(&dial)) {
            self.actions.push_back(JoinAction::Close(dial));
            self.fail_as_duplicate(contest.contender, contest.rank, &contest.claim, now);
        }
    }

    /// The holder of a contested rank has gone, or the contender has.
    pub(super) fn handle_contest_ended(&mut self, channel: Channel, now: Time) {
        let Some(root) = &mut self.root else { return };
        if let Some(contest) = root.contests.remove(&channel) {
            // Another contender may have been seated since, and then this one has to contest that.
            if root.seats.holder(contest.rank).is_some_and(|holder| holder.identity.incarnation == contest.holder) {
                root.seats.vacate(contest.rank);
            }
            self.guests.insert(contest.contender);
            self.handle_join(contest.contender, contest.claim, None, Vec::new(), now);
        } else {
            let dials = root.contests.extract_if(.., |_, contest| contest.contender == channel);
            self.actions.extend(dials.map(|(dial, _)| JoinAction::Close(dial)));
        }
        self.try_seal();
    }

    pub(super) fn handle_root_timeout(&mut self, now: Time) {
        let Some(root) = &mut self.root else { return };
        root.lingers_until.take_if(|until| *until <= now);
        if root.progress_at <= now {
            root.progress_at = Time::NEVER;
            let missing = root.seats.missing(self.missing.as_ref());
            if self.outcome != Outcome::Pending || Some(&missing) == self.missing.as_ref() {
                return;
            }
            if std::mem::take(&mut root.has_changed) && now < root.spread_at {
                root.progress_at = root.spread_at.min(now + root.progress_every);
                self.actions.push_back(JoinAction::Progress(missing));
            } else {
                root.spread_at = now + spread_every(&self.config, root.progress_every);
                let message = Message::Progress(missing.clone()).encode();
                self.handle_progress(missing, &message);
            }
        }
    }
}
