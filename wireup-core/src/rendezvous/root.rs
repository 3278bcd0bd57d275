//! The root's side of the rendezvous: judging claims, and settling conflicts.

use std::collections::BTreeMap;
use std::time::Duration;

use super::messages::{Claim, Message};
use super::seats::Seats;
use super::{Channel, JoinAction, Outcome, Rendezvous, RendezvousConfig};
use crate::advert::Incarnation;
use crate::roster::Roster;
use crate::{Epoch, Error, ErrorKind, Phase, Rank, RankSet, Time};

/// How long a root that has found a conflict stays to tell those who come later. It outlasts a joiner's longest pause.
const LINGER: Duration = Duration::from_millis(1500);

/// A second claim to a rank, which waits while the root finds out whether the holder is alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Contest {
    contender: Channel,
    rank: Rank,
    claim: Claim,
    holder: Incarnation,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Root {
    pub seats: Seats,
    /// By the channel that dials the holder.
    contests: BTreeMap<Channel, Contest>,
    progress_at: Time,
    progress_every: Duration,
    /// While ranks keep arriving, the tree is told who is missing only from this time on.
    spread_at: Time,
    /// Whether a seat has changed since the missing ranks were last counted.
    has_changed: bool,
    pub lingers_until: Option<Time>,
    /// The ranks that have been told of a conflict.
    told: RankSet,
}

/// In a large job, waking every rank would slow down those that are still arriving.
fn spread_every(config: &RendezvousConfig, progress_every: Duration) -> Duration {
    if config.claim.size <= 128 { Duration::ZERO } else { (progress_every * 8).min(config.timeout / 8) }
}

impl Root {
    pub fn new(config: &RendezvousConfig, now: Time) -> Root {
        // Each report wakes every rank, so a larger job gets fewer.
        let progress_every = Duration::from_millis(100) + Duration::from_micros(250) * config.claim.size.min(4000);
        Root {
            seats: Seats::new(config.claim.entry.clone(), config.claim.size, config.fanout),
            contests: BTreeMap::new(),
            progress_at: now + progress_every,
            progress_every,
            spread_at: now + spread_every(config, progress_every),
            has_changed: false,
            lingers_until: None,
            told: RankSet::new(),
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.progress_at.min(self.lingers_until.unwrap_or(Time::NEVER))
    }

    pub fn handle_change(&mut self, now: Time) {
        self.progress_at = self.progress_at.min(now + self.progress_every);
        self.has_changed = self.spread_at > now;
    }

    pub fn contenders(&self) -> impl Iterator<Item = Channel> {
        self.contests.values().map(|contest| contest.contender)
    }

    pub fn end_contests(&mut self) -> impl Iterator<Item = Channel> + use<> {
        std::mem::take(&mut self.contests).into_iter().flat_map(|(dial, contest)| [dial, contest.contender])
    }

    pub fn seal(&mut self, epoch: Epoch) -> Option<Roster> {
        self.seats.seal(epoch).inspect(|_| self.progress_at = Time::NEVER)
    }
}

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
    } else {
        return None;
    };
    Some(format!("ranks disagree on the {what}: {theirs}, but {ours}"))
}

impl Rendezvous {
    pub(super) fn handle_join(&mut self, channel: Channel, claim: Claim, avoid: Option<Rank>, now: Time) {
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
            Outcome::Joined(roster, _) => {
                let rank = claim.rank.or(root.seats.assigned(incarnation));
                return match rank.filter(|&rank| roster.incarnation(rank) == Some(incarnation)) {
                    // It lost its parent just as the roster went out.
                    Some(rank) => {
                        self.send(channel, &Message::Placed { rank, ticket: 0, parent: None });
                        self.adopt(channel, rank, 0, now);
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
            _ => self.seat(channel, rank, claim, avoid, now),
        }
    }

    fn seat(&mut self, channel: Channel, rank: Rank, claim: Claim, avoid: Option<Rank>, now: Time) {
        let Some(root) = &mut self.root else { return };
        let (ticket, parent) = root.seats.place(rank, claim.entry, avoid);
        root.handle_change(now);
        match root.seats.entry(parent).filter(|_| parent != Rank::ROOT) {
            Some(entry) => {
                let parent = Some((parent, entry.identity.clone()));
                self.dismiss(channel, &Message::Placed { rank, ticket, parent });
                #[cfg(wireup_faults)]
                if crate::faults::Race::PartialRoster.is_back() {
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
            self.handle_join(contest.contender, contest.claim, None, now);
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
