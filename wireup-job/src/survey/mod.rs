//! Asking every rank what it waits for, on behalf of an operator (I9).
//!
//! The question floods the control links from the rank that was asked. Each rank watches its counters for a moment,
//! and answers the neighbour that it first heard the question from, who passes answers on in batches. Nobody waits for
//! anybody on the way, so a frozen rank costs only its own answer. Nothing here can fail a job.

pub(crate) mod answers;
pub(crate) mod chains;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Rank, RankSet, Time, Traffic};

use self::answers::Answers;

const QUESTION: u8 = 28;
const ANSWERS: u8 = 29;

/// How long each rank counts bytes.
const WINDOW: Duration = Duration::from_millis(250);
/// How long answers are held, so that many travel together.
const BATCH: Duration = Duration::from_millis(10);
/// How long the rank that asks waits for the last answer.
const PATIENCE: Duration = Duration::from_millis(1500);
/// How long a rank goes on passing answers along, and knows the question if it comes again.
const MEMORY: Duration = Duration::from_secs(5);
/// The most ranks that may be asking at once.
const MAX_ROUNDS: usize = 64;

pub(crate) type Counters = BTreeMap<String, Traffic>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SurveyAction {
    /// Send this to every neighbour.
    Spread(Bytes),
    Send(Rank, Bytes),
    /// Call [`Surveys::answer`].
    Inquire,
    /// This rank's own survey is over.
    Done(Box<Answers>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Round {
    serial: u64,
    /// Whom answers go to, or else who has to answer.
    parent: Result<Rank, RankSet>,
    began: Time,
    /// As they stood then, until this rank has answered.
    counters: Option<Counters>,
    has_inquired: bool,
    held: Answers,
    send_at: Time,
}

impl Round {
    fn ends_at(&self) -> Time {
        self.began + if self.parent.is_ok() { MEMORY } else { PATIENCE }
    }

    fn inquires_at(&self) -> Time {
        if self.has_inquired { Time::NEVER } else { self.began + WINDOW }
    }

    fn take_in(&mut self, answers: Answers, now: Time) {
        self.held.merge(answers);
        match &self.parent {
            Ok(_) => self.send_at = self.send_at.min(now + BATCH),
            Err(expected) if !self.held.answered.clone().merge(expected) => self.send_at = now,
            Err(_) => {}
        }
    }
}

/// The surveys that one rank takes part in, by the rank that asks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Surveys {
    serial: u64,
    rounds: BTreeMap<Rank, Round>,
    actions: VecDeque<SurveyAction>,
}

impl Surveys {
    pub fn is_message(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(QUESTION | ANSWERS)))
    }

    pub fn poll_action(&mut self) -> Option<SurveyAction> {
        self.actions.pop_front()
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        let due = |round: &Round| round.send_at.min(round.inquires_at()).min(round.ends_at());
        self.rounds.values().map(due).fold(Time::NEVER, Time::min)
    }

    /// Starts to ask the `expected` ranks, unless this one is doing so already.
    pub fn ask(&mut self, me: Rank, expected: RankSet, counters: Counters, now: Time) {
        if !self.rounds.contains_key(&me) {
            self.serial += 1;
            self.begin(me, self.serial, Err(expected), counters, now);
        }
    }

    fn begin(&mut self, asker: Rank, serial: u64, parent: Result<Rank, RankSet>, counters: Counters, now: Time) {
        let (counters, held) = (Some(counters), Answers::default());
        let round = Round { serial, parent, began: now, counters, has_inquired: false, held, send_at: Time::NEVER };
        self.rounds.insert(asker, round);
        self.actions.push_back(SurveyAction::Spread(head(QUESTION, asker, serial).into()));
    }

    /// A message has come to `me`. No rank in it may be as high as `bound`.
    pub fn handle_message(
        &mut self,
        (me, from): (Rank, Rank),
        bytes: &[u8],
        bound: u32,
        counters: impl FnOnce() -> Counters,
        now: Time,
    ) -> Decoded<()> {
        let reader = &mut Reader(bytes);
        let (kind, asker, serial) = (reader.u8()?, Rank(reader.u32()?), reader.u64()?);
        if asker.0 >= bound {
            return Err(Malformed("a survey is for no rank"));
        }
        if kind == QUESTION {
            let has_room = self.rounds.len() < MAX_ROUNDS;
            if asker != me && self.rounds.get(&asker).map_or(has_room, |round| round.serial < serial) {
                self.begin(asker, serial, Ok(from), counters(), now);
            }
        } else {
            let answers = Answers::decode(reader, bound)?;
            if let Some(round) = self.rounds.get_mut(&asker).filter(|round| round.serial == serial) {
                round.take_in(answers, now);
            }
        }
        Ok(())
    }

    /// This rank's own answer, less its rates, which come from the `counters`.
    pub fn answer(&mut self, own: &Answers, counters: &Counters, now: Time) {
        for round in self.rounds.values_mut().filter(|round| round.has_inquired) {
            let Some(before) = round.counters.take() else { continue };
            let (mut own, micros) = (own.clone(), (now - round.began).as_micros().max(1));
            let rate = |now: u64, then| (u128::from(now.saturating_sub(then)) * 1_000_000 / micros) as u64;
            for (device, after) in counters {
                let before = before.get(device).copied().unwrap_or_default();
                let (sent, received) = (rate(after.sent, before.sent), rate(after.received, before.received));
                own.rates.entry(device.clone()).or_default().add(sent, received);
            }
            round.take_in(own, now);
        }
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.rounds.retain(|&asker, round| {
            if round.inquires_at() <= now {
                round.has_inquired = true;
                self.actions.push_back(SurveyAction::Inquire);
            }
            let is_over = round.ends_at() <= now;
            match round.parent {
                Ok(parent) if round.send_at <= now => {
                    let mut message = head(ANSWERS, asker, round.serial);
                    std::mem::take(&mut round.held).encode(&mut message);
                    round.send_at = Time::NEVER;
                    self.actions.push_back(SurveyAction::Send(parent, message.into()));
                }
                Err(_) if is_over || round.send_at <= now => {
                    self.actions.push_back(SurveyAction::Done(Box::new(std::mem::take(&mut round.held))));
                    return false;
                }
                _ => {}
            }
            !is_over
        });
    }
}

fn head(kind: u8, asker: Rank, serial: u64) -> Vec<u8> {
    let mut out = vec![kind];
    out.u32(asker.0).u64(serial);
    out
}
