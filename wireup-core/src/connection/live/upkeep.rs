//! What the rails' events and the passing of time mean for a connection, and its end.

use super::{Live, Stage, Standing};
use crate::connection::closing::Closing;
use crate::connection::ending::{Cause, Ending};
use crate::connection::liveness::{Finding, Liveness};
use crate::connection::shared::{Notice, Shared};
use crate::delivery::inbox::Inbox;
use crate::delivery::outbox::Outbox;
use crate::link::rails::probing::Host;
use crate::link::rails::{Demand, RailEvent};
use crate::types::ids::Lane;
use crate::wire::handshake::{Grounds, Purpose, Refusal};
use crate::{Time, Transport};

/// How often a first dial may fail for want of descriptors, which strangers may be holding, before that is the cause.
const EXHAUSTED_TRIES: u32 = 7;

impl Live {
    #[inline]
    pub(super) fn demand(&self) -> Demand {
        let liveness = self.liveness();
        let has_said_goodbye = self.closing.as_ref().and_then(Closing::goodbye_end).is_some();
        Demand {
            open: liveness.is_some(),
            heartbeats: liveness.is_some_and(|liveness| liveness.heartbeats),
            wants_spares: !has_said_goodbye || liveness.is_some_and(Liveness::is_in_doubt),
            is_hushed: self.is_hushed,
            is_covered: self.is_covered && self.closing.is_none(),
            redial_at: liveness.map_or(Time::NEVER, Liveness::redial_at),
        }
    }

    /// Follows every change to the rails.
    #[inline]
    pub(super) fn digest(&mut self, shared: &mut Shared) {
        while let Some(event) = self.rails.poll_event() {
            self.handle_rail_event(event, shared);
        }
    }

    #[cold]
    fn handle_rail_event(&mut self, event: RailEvent, shared: &mut Shared) {
        let (now, config, has_link) = (shared.local.now, &shared.local.config, self.rails.has_link());
        match (event, &mut self.stage) {
            (RailEvent::Removed(link), _) => self.inbox.transfers.handle_link_lost(link, &mut shared.store.mailbox),
            (RailEvent::Up(rail), _) => {
                self.race.reset();
                self.notify(Notice::RailUp(rail), shared);
            }
            (RailEvent::Down(..), _) if self.closing.is_some() || self.is_hushed => {}
            (RailEvent::Down(rail, problem), _) => self.notify(Notice::RailDown(rail, problem.to_string()), shared),
            (RailEvent::Advertised(advert), _) => self.rails.handle_peer_moved(*advert, &mut shared.local),
            (RailEvent::DialFailed, _) => shared.store.changes += 1,
            (RailEvent::TurnedAway(refusal), _) => self.handle_refusal(refusal, shared),
            // A member has other ways to hear that it is wanted, and may be the only end that can dial.
            (RailEvent::Absent, Stage::Connecting { vacancy, .. })
                if matches!(self.purpose, Purpose::Member { .. }) =>
            {
                if vacancy.handle_refused(has_link, now) {
                    self.notify(Notice::Refused, shared);
                }
            }
            (RailEvent::Absent, _) => self.end(Cause::Absent { strangers: self.rails.has_met_strangers() }),
            (RailEvent::CutOff(problem), _) if self.purpose.is_brief() => self.end(Cause::CutOff(problem.to_string())),
            (RailEvent::Exited, _) => self.end(Cause::Exited),
            (RailEvent::CutOff(_), Stage::Open { liveness, .. }) => liveness.handle_cut_off(now, config),
            (RailEvent::Probed, Stage::Open { liveness, .. }) => liveness.handle_probed(now, config),
            (RailEvent::Vacated, Stage::Open { liveness, .. }) => {
                if liveness.handle_vacated(has_link, now, config) {
                    self.notify(Notice::Refused, shared);
                }
                self.rails.probe(now);
            }
            (RailEvent::Starved(..), Stage::Open { liveness, .. }) => liveness.handle_shortage(now, config),
            (RailEvent::Starved(error, EXHAUSTED_TRIES..), _) => self.end(Cause::Exhausted(error)),
            (_, Stage::Connecting { .. }) => {}
        }
    }

    /// The peer itself has turned a link away.
    pub(super) fn handle_refusal(&mut self, refusal: Refusal, shared: &mut Shared) {
        if !refusal.last_words.is_empty() && matches!(self.purpose, Purpose::Member { .. }) {
            self.notify(Notice::Control(refusal.last_words), shared);
        }
        match refusal.grounds {
            // A working link may yet bring the goodbye, after all that came before it.
            Grounds::Leaving if self.rails.has_link() => self.advance_to(Standing::PeerLeaving, shared),
            Grounds::Leaving => self.end(Cause::Leaving),
            Grounds::Condemned => self.end(Cause::Condemned(refusal.reason)),
            Grounds::Foreign | Grounds::Replaced | Grounds::Unwanted => self.end(Cause::Unwanted(refusal.reason)),
        }
    }

    /// When the connection next needs service if nothing arrives.
    #[inline]
    pub(crate) fn next_deadline(&self, shared: &Shared) -> Time {
        let of_stage = match &self.stage {
            Stage::Connecting { deadline, vacancy, .. } => deadline.due().min(vacancy.next_deadline()),
            Stage::Open { liveness, .. } => {
                liveness.next_deadline().min(liveness.sound_at()).min(self.sounding_deadline())
            }
        };
        let of_close = self.closing.as_ref().map_or(Time::NEVER, |closing| closing.next_deadline(&self.outbox));
        self.rails.next_deadline(self.demand(), &shared.local).min(of_stage).min(of_close).min(self.mute_until)
    }

    /// Acts on the deadlines that have passed.
    pub(super) fn handle_timeouts(&mut self, shared: &mut Shared, transport: &dyn Transport) {
        self.rails.handle_timeout(self.demand(), &mut shared.local);
        self.digest(shared);
        self.handle_sounding_timeout(shared, transport);
        let (now, heard_at) = (shared.local.now, self.liveness().map_or(Time::ZERO, |liveness| liveness.heard_at));
        let is_being_heard = self.is_refused() && (self.rails.is_being_heard() || self.rails.is_served(transport));
        let is_swallowed = self.is_swallowed();
        let finding = match &mut self.stage {
            _ if self.mute_until <= now => Finding::Dead(Cause::Silent(now - heard_at)),
            Stage::Connecting { timeout, deadline, vacancy, .. } => match deadline.advance(now) {
                _ if vacancy.handle_timeout(now, is_being_heard) => {
                    Finding::Dead(Cause::Absent { strangers: self.rails.has_met_strangers() })
                }
                true => Finding::Dead(self.rails.shortage().map_or(Cause::NeverProven(*timeout), Cause::Exhausted)),
                false => Finding::Nothing,
            },
            Stage::Open { liveness, .. } => liveness.handle_timeout(now, &shared.local.config, is_being_heard, || {
                if is_swallowed { Host::Silent } else { self.rails.host(transport) }
            }),
        };
        match finding {
            Finding::Nothing => {}
            Finding::Busy { ping, warn } => {
                if ping {
                    self.rails.ping();
                }
                if warn {
                    self.notify(Notice::Unresponsive, shared);
                }
            }
            Finding::Dead(cause) => self.end(cause),
        }
        if let Some(cause) = self.closing.as_mut().and_then(|it| it.handle_timeout(&self.outbox, heard_at, now)) {
            self.end(cause);
        }
    }

    /// What a cause amounts to, given what else this end knows.
    fn weigh(&self, cause: Cause) -> Cause {
        match cause {
            Cause::Closed { .. } | Cause::Goodbye | Cause::Leaving | Cause::Killed(_) => cause,
            Cause::Gone | Cause::Exited if self.standing() == Some(Standing::PeerLeaving) => Cause::Leaving,
            _ if self.closing.is_some() && self.outbox.is_delivered() => Cause::Closed { acknowledged: false },
            Cause::Silent(span) if self.is_swallowed() => Cause::Swallowed(span),
            Cause::Undelivered => self.rails.shortage().map_or(Cause::Undelivered, Cause::Exhausted),
            cause => cause,
        }
    }

    /// Ends the links, and tells the owner why. Gives what still holds operations.
    pub(in crate::connection) fn conclude(
        mut self,
        shared: &mut Shared,
        transport: &mut dyn Transport,
    ) -> (Outbox, Inbox) {
        let found = self.cause.take().unwrap_or(Cause::Closed { acknowledged: false });
        // A confirmation that may have left has acknowledged them.
        if !self.first.is_empty() && !matches!(found, Cause::Killed(_)) {
            self.take_first(shared);
        }
        if found == Cause::Goodbye {
            self.acknowledge_goodbye(shared, transport);
        }
        // A peer that was only stopped reads this when it goes on, and so does not blame this end.
        if let Cause::Silent(_) | Cause::Killed(_) = found {
            let reason = match found {
                Cause::Silent(span) if self.is_swallowed() => {
                    Cause::Swallowed(span).error("it", &self.explain(shared, transport))
                }
                _ => found.error("it", ""),
            };
            let refusal = Refusal::new(Grounds::Condemned, reason.message()).encode();
            for link in self.rails.links.iter().filter(|link| link.carries() && link.confirm.is_none()) {
                let _ = transport.send(link.id, &[&refusal]);
                transport.flush(link.id);
            }
        }
        // A peer that has acknowledged our close needs nothing more, and a reset leaves no port waiting.
        let is_graceful = matches!(found, Cause::Closed { acknowledged: false } | Cause::Goodbye);
        let cause = self.weigh(found);
        let rails = if cause.is_orderly() { String::new() } else { self.explain(shared, transport) };
        self.end_sounding(shared);
        while let Some(last) = self.rails.links.len().checked_sub(1) {
            match self.rails.remove_link(last, &mut shared.local) {
                link if is_graceful && link.carries() => transport.close(link.id),
                link => transport.abort(link.id),
            }
        }
        self.digest(shared);
        self.inbox.close(&mut shared.store);
        let (peer, was_open, unacknowledged) =
            (self.peer().clone(), self.is_open(), Lane::ALL.map(|lane| self.outbox.is_owed(lane)));
        self.notify(Notice::Ended(Box::new(Ending { cause, peer, was_open, unacknowledged, rails })), shared);
        (self.outbox, self.inbox)
    }
}
