//! One process of a host takes the claims of the others, its *wards*, to the root, and is then their parent.
//!
//! That settles only the plain case: a sound claim to a seat that nobody has had. If anything else happens, to the ward,
//! the speaker or their links, the ward goes to the root itself. So conflicts and absences are judged as they are
//! without speakers, and on first-hand evidence (I12).

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::Identity;
use wireup_core::{Rank, Time};

use super::driver::{Channel, JoinAction, RendezvousConfig};
use super::joiner::Uplink;
use super::messages::{Claim, FIRST_TICKET, MAX_WARDS, Message, Presence};
use super::{Outcome, Rendezvous};

/// The claims of one visit stop here, which keeps them and the speaker's own within what a guest may send.
const VISIT_BYTES: usize = 16 << 10;

/// What a speaker knows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Speaker {
    /// The wards that have no seat yet.
    waiting: BTreeMap<Channel, Claim>,
    /// Those of them whose claims the root has yet to answer, in order. Some may have gone since.
    named: Vec<Channel>,
    /// A visit to the root for wards that came after the speaker's own.
    errand: Option<Channel>,
    /// Until when it waits for more wards before a visit.
    pub gathers_until: Time,
}

/// How long a speaker waits for more wards: a small part of what the root would need for every rank of the job.
fn gathering(config: &RendezvousConfig) -> Duration {
    let span = Duration::from_millis(5) + Duration::from_micros(10) * config.claim.size.min(9500);
    span.min(config.timeout / 16)
}

impl Speaker {
    pub fn new(config: &RendezvousConfig, now: Time) -> Speaker {
        Speaker { waiting: BTreeMap::new(), named: Vec::new(), errand: None, gathers_until: now + gathering(config) }
    }
}

impl Rendezvous {
    /// Gives the claim to a speaker. Most of the time is left for going to the root after all.
    pub(super) fn entrust(&mut self, speaker: Identity, now: Time) {
        let (channel, patience) = (self.new_channel(), self.config.peer_timeout.min(self.config.timeout / 4));
        self.joiner.uplink = Uplink::Entrusting(channel, now + patience);
        self.actions.push_back(JoinAction::Dial(channel, speaker));
        self.send(channel, &Message::Entrust(Box::new(self.config.claim.clone())));
    }

    /// Whether `channel` leads to the root only for the sake of others.
    pub fn is_errand(&self, channel: Channel) -> bool {
        self.speaker.as_ref().is_some_and(|speaker| speaker.errand == Some(channel))
    }

    pub(super) fn handle_entrusted(&mut self, channel: Channel, claim: Claim, now: Time) {
        self.guests.remove(&channel);
        let is_open = self.outcome == Outcome::Pending;
        let Some(speaker) = self.speaker.as_mut().filter(|speaker| is_open && speaker.waiting.len() < MAX_WARDS) else {
            return self.actions.push_back(JoinAction::Close(channel));
        };
        if speaker.waiting.is_empty() && matches!(self.joiner.uplink, Uplink::Below(..)) {
            speaker.gathers_until = now + gathering(&self.config);
        }
        speaker.waiting.insert(channel, claim);
    }

    /// When the next errand is due.
    pub(super) fn errand_time(&self) -> Time {
        let is_due = |speaker: &&Speaker| speaker.errand.is_none() && !speaker.waiting.is_empty();
        let is_seated = matches!(self.joiner.uplink, Uplink::Below(..));
        self.speaker
            .as_deref()
            .filter(is_due)
            .filter(|_| is_seated)
            .map_or(Time::NEVER, |speaker| speaker.gathers_until)
    }

    pub(super) fn start_errand(&mut self, now: Time) {
        if self.errand_time() <= now {
            let channel = self.new_channel();
            self.speaker.iter_mut().for_each(|speaker| speaker.errand = Some(channel));
            self.actions.push_back(JoinAction::DialRoot(channel));
        }
    }

    /// A channel of a speaker's has been proven. Claims go only now, so the longer the root's queue, the more at once.
    pub(super) fn speak(&mut self, channel: Channel) {
        let is_errand = self.is_errand(channel);
        if self.speaker.is_none() || !(is_errand || self.joiner.uplink == Uplink::Asking(channel)) {
            return;
        }
        // Behind a translated address, each process has to learn from the root where it is seen.
        if self.config.claim.entry.identity.advert.nics.iter().any(|nic| nic.is_outside) {
            self.dismiss_wards(|_| true);
        }
        let (mut wards, mut bytes) = (Vec::new(), Vec::new());
        // Its own visit and an errand can overlap, and only one of them may name wards.
        for speaker in self.speaker.iter_mut().filter(|speaker| is_errand || speaker.errand.is_none()) {
            for (&ward, claim) in &speaker.waiting {
                if bytes.len() < VISIT_BYTES {
                    claim.encode(&mut bytes);
                    speaker.named.push(ward);
                    wards.push(claim.clone());
                }
            }
        }
        let (claim, incarnation) = (&self.config.claim, self.config.claim.entry.identity.incarnation);
        let message = match self.rank.filter(|_| is_errand) {
            Some(speaker) => Message::Wards { speaker, incarnation, wards },
            None => Message::Join { claim: Box::new(claim.clone()), avoid: self.joiner.avoid, wards },
        };
        self.send(channel, &message);
    }

    /// The root has answered for the wards that were named on `channel`.
    pub(super) fn handle_seated(&mut self, channel: Channel, me: Rank, ranks: Vec<Option<Rank>>, now: Time) {
        let Some(speaker) = &mut self.speaker else { return };
        let answers =
            std::mem::take(&mut speaker.named).into_iter().zip(ranks.into_iter().chain(std::iter::repeat(None)));
        let answers: Vec<_> = answers.map(|(ward, rank)| (speaker.waiting.remove(&ward).map(|_| ward), rank)).collect();
        if speaker.errand.take_if(|errand| *errand == channel).is_some() {
            self.actions.push_back(JoinAction::Close(channel));
        }
        for answer in answers {
            match answer {
                (Some(ward), Some(rank)) => {
                    self.send(ward, &Message::Kept { rank, speaker: me });
                    self.adopt(ward, rank, FIRST_TICKET, now);
                }
                (Some(ward), None) => self.actions.push_back(JoinAction::Close(ward)),
                (None, Some(rank)) => self.note(rank, FIRST_TICKET, Presence::Lost, now),
                (None, None) => {}
            }
        }
    }

    /// The speaker's own visit is over. If the root has not answered for the wards that it named, they ask themselves.
    pub(super) fn end_own_visit(&mut self) {
        if let Some(speaker) = self.speaker.as_mut().filter(|speaker| speaker.errand.is_none()) {
            let named = std::mem::take(&mut speaker.named);
            self.dismiss_wards(|ward| named.contains(&ward));
        }
    }

    /// A channel has ended that may be a ward's or an errand.
    pub(super) fn handle_speaking_ended(&mut self, channel: Channel) {
        let Some(speaker) = &mut self.speaker else { return };
        speaker.waiting.remove(&channel);
        if speaker.errand.take_if(|errand| *errand == channel).is_some() {
            self.stop_speaking();
        }
    }

    /// Sends all that wait to the root.
    pub(super) fn stop_speaking(&mut self) {
        if let Some(speaker) = &mut self.speaker {
            speaker.named.clear();
            self.actions.extend(speaker.errand.take().map(JoinAction::Close));
            self.dismiss_wards(|_| true);
        }
    }

    fn dismiss_wards(&mut self, which: impl Fn(Channel) -> bool) {
        if let Some(speaker) = &mut self.speaker {
            self.actions
                .extend(speaker.waiting.extract_if(.., |&ward, _| which(ward)).map(|ward| JoinAction::Close(ward.0)));
        }
    }
}
