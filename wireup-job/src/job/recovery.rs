//! Runs the agreement over the control links, and keeps its time.

use std::time::Duration;

use wireup_core::internal::{Context, Countdown};
use wireup_core::{ConnectionId, Error, ErrorKind, Phase, Rank, RankSet, Time, Transport};

use super::Job;
use crate::gate::CONTROL;
use crate::generations::agreement::{AgreementAction, Note, Verdict, Wish, Word};
use crate::generations::messages::RecoveryMessage;
use crate::generations::{Call, Generation, Lineage, Settled, Step};
use crate::members::Need;
use crate::overlay::gossip_pause;
use crate::views::view::View;

/// How long members may take to come to a step by themselves, after a failure and after a departure. Then whatever they
/// are waiting in is ended.
const AFTER_FAILURE: Duration = Duration::from_millis(50);
const AFTER_DEPARTURE: Duration = Duration::from_secs(1);
/// How long proof of a death may follow the news of it, in a small group.
const PROOF_DELAY: Duration = Duration::from_millis(500);
/// When a member has not answered a dial for this long, so many others are dialled. A side that is cut off would
/// otherwise wait for one after the other.
const WIDEN_AFTER: Duration = Duration::from_millis(500);
const WIDEN_BY: usize = 128;

fn usage(problem: &str) -> Error {
    Error::new(ErrorKind::Usage, Phase::Collective, problem)
}

impl<T: Transport> Job<T> {
    /// The present generation, which is the first unless the policy lets the group recover.
    pub fn lineage(&self) -> Lineage {
        self.recovery.as_ref().map(|recovery| recovery.current.lineage.clone()).unwrap_or_default()
    }

    /// Enters a step of the generation whose view is `view`. If one of that kind is under way or has not been taken, this
    /// takes it up again.
    pub fn begin_step(&mut self, view: &View, step: Step) -> Result<(), Error> {
        let now = self.read_clock();
        let policy_is_wrong = || usage("only a group whose failure policy is `Recover` can agree, shrink or grow");
        self.membership()?;
        let recovery = self.recovery.as_ref().ok_or_else(policy_is_wrong)?;
        let is_of = |generation: &Generation| generation.view.context() == view.context();
        let wish = match (&step, &recovery.call) {
            (Step::Shrink(_) | Step::Grow, Call::Settled(Settled::Renewed(..)))
                if recovery.previous.as_ref().is_some_and(is_of) =>
            {
                return Ok(());
            }
            _ if !is_of(&recovery.current) => {
                let ended = self.view_ending(view.context()).filter(|_| view.is_generation());
                return Err(ended
                    .unwrap_or_else(|| usage("a sub-group cannot agree, shrink or grow: the job's whole group does")));
            }
            (Step::Agree(_), Call::Agreeing(None) | Call::Settled(Settled::Agreed(_))) => return Ok(()),
            (Step::Agree(_), Call::Agreeing(Some(_)) | Call::Renewing) => {
                return Err(usage("a shrink or a grow has timed out, and must be called again before `agree`"));
            }
            (Step::Agree(ok), _) => Wish::Answer(*ok),
            (Step::Shrink(_), _) => Wish::Successor(None),
            (Step::Grow, _) => Wish::Successor(Some(self.sponsor.applications().map(|it| it.1.encode()).collect())),
        };
        if let Step::Shrink(named) = &step {
            named.iter().try_for_each(|rank| view.check(rank, Phase::Collective).map(drop))?;
            self.exclude(view, named, now);
            self.settle();
            self.membership()?;
        }
        // Entering again changes nothing, and the exclusion may have been all that the step was waiting for.
        if let Some(recovery) = self.recovery.as_mut().filter(|it| it.current.view.context() == view.context()) {
            recovery.call = match (&recovery.call, &wish) {
                (Call::Agreeing(_), _) => Call::Agreeing(Some(wish.clone())),
                (_, Wish::Answer(_)) => Call::Agreeing(None),
                (_, Wish::Successor(_)) => Call::Renewing,
            };
            recovery.current.agreement.enter(wish);
        }
        self.advance_recovery();
        self.settle();
        Ok(())
    }

    /// How the step has ended, once.
    pub fn poll_step(&mut self) -> Option<Result<Settled, Error>> {
        let call = &mut self.recovery.as_mut()?.call;
        match std::mem::replace(call, Call::None) {
            Call::Settled(settled) => Some(Ok(settled)),
            Call::None => Some(Err(usage("another thread has taken the result of this step"))),
            under_way => {
                *call = under_way;
                self.membership().err().map(Err)
            }
        }
    }

    /// The seats that this rank's step is waiting for. They may only be waiting too.
    pub fn awaited_in_step(&self) -> RankSet {
        let of = |it: &Generation| it.view.outer_set(&it.agreement.awaited());
        self.recovery.as_ref().map(|recovery| of(&recovery.current)).unwrap_or_default()
    }

    /// A member that the quorum can do without is declared failed, which works also if it is frozen. Otherwise it is
    /// asked to give up its place, which proves that it forms no group of its own.
    fn exclude(&mut self, view: &View, named: &RankSet, now: Time) {
        let (Some(recovery), Some(members)) = (&self.recovery, &mut self.members) else { return };
        let (is_dispensable, me) = (recovery.current.agreement.has_quorum_without(named), members.me());
        let lost = members.lost();
        for seat in view.outer_set(named).iter().filter(|&seat| !lost.contains(seat)) {
            let problem = format!("{} was excluded by {}", self.describe(&seat.into()), self.describe(&me.into()));
            let error = Error::new(ErrorKind::PeerFailed, Phase::Collective, problem).blaming(seat);
            if named.contains(view.rank()) || is_dispensable {
                let accused = self.members.iter_mut().filter(|_| seat == me || !named.contains(view.rank()));
                accused.for_each(|members| members.accuse(error.clone(), seat == me, now));
            } else {
                self.send_recovery(seat, view.context().0, &RecoveryMessage::Dismiss(error));
            }
        }
    }

    /// Why the present generation lacks a member, if it does.
    pub(super) fn generation_loss(&self) -> Option<Error> {
        let current = &self.recovery.as_ref()?.current;
        let gone = current.view.outer_set(current.agreement.gone());
        let seat = gone.iter().find(|&seat| self.failed().contains(seat)).or(gone.iter().next())?;
        Some(self.peer_error(seat).unwrap_or_else(|| {
            let problem = format!("{} has failed or left", self.describe(&seat.into()));
            Error::new(ErrorKind::PeerFailed, Phase::Transfer, problem).blaming(seat)
        }))
    }

    /// Ranks have failed or left.
    pub(super) fn review_generation(&mut self) {
        let (Some(recovery), Some(members)) = (&mut self.recovery, &self.members) else { return };
        let (current, mut proven) = (&mut recovery.current, members.overlay().proven().clone());
        proven.merge(members.overlay().left());
        current.agreement.handle_gone(&current.view.inner_set(&members.lost()), &current.view.inner_set(&proven));
        self.advance_recovery();
        self.review_admission();
    }

    pub(super) fn handle_recovery_message(&mut self, from: Rank, bytes: &[u8]) {
        let now = self.hubs[CONTROL].now();
        let is_heard = self.membership().is_ok() && !self.failed().contains(from);
        let (Some(recovery), Some(members), true) = (&mut self.recovery, &mut self.members, is_heard) else { return };
        let (number, message) = match RecoveryMessage::decode(bytes) {
            Ok(decoded) => decoded,
            Err(malformed) => return members.handle_malformed(from, malformed, now),
        };
        match (number.wrapping_sub(recovery.current.lineage.number), message) {
            (1, RecoveryMessage::Note(note)) => _ = recovery.early.insert(from, note),
            (ahead @ (0 | u64::MAX), RecoveryMessage::Note(note)) => {
                let generation = if ahead == 0 { Some(&mut recovery.current) } else { recovery.previous.as_mut() };
                if let Some((member, generation)) = generation.and_then(|it| Some((it.view.inner(from)?, it))) {
                    generation.agreement.handle_note(member, note);
                }
            }
            (0, RecoveryMessage::Interrupt(cause)) => self.interrupt(&cause, from),
            (0 | 1, RecoveryMessage::Dismiss(error)) => members.accuse(error.blaming(members.me()), true, now),
            (0, RecoveryMessage::Waiting { sponsor, serial, claims }) => {
                self.handle_waiting(from, sponsor, serial, claims)
            }
            _ => {}
        }
        self.advance_recovery();
    }

    /// Ends every operation of this generation, here and on every other member.
    fn interrupt(&mut self, cause: &Error, from: Rank) {
        let (Some(recovery), Some(members)) = (&mut self.recovery, &self.members) else { return };
        if !std::mem::replace(&mut recovery.is_interrupted, true) {
            let news = RecoveryMessage::Interrupt(cause.clone()).encode(recovery.current.lineage.number);
            members.flood(&news, from, &mut self.hubs[CONTROL]);
            self.end_views(cause);
        }
    }

    fn send_recovery(&mut self, seat: Rank, number: u64, message: &RecoveryMessage) {
        if let Some(connection) = self.require_link(seat) {
            let is_owed = matches!(message, RecoveryMessage::Note(Note { word: Word::Decide(_), .. }));
            self.hubs[CONTROL].send_control(connection, &message.encode(number), is_owed);
        }
    }

    /// The control link to a member, which has failed unless that is up within the peer timeout.
    pub(super) fn require_link(&mut self, seat: Rank) -> Option<ConnectionId> {
        if let Some(connection) = self.members.as_ref()?.ready_connection(CONTROL, seat) {
            return Some(connection);
        }
        let (linked, hub) = (self.link(CONTROL, seat, Need::Traffic), &mut self.hubs[CONTROL]);
        let (now, recovery, members) = (hub.now(), self.recovery.as_mut()?, self.members.as_mut()?);
        match &linked {
            Ok(connection) => {
                hub.hurry(*connection);
                // A rank that promises no heartbeats answers a dial only when it next polls.
                let patience = if hub.config().heartbeats { hub.config().peer_timeout } else { hub.config().timeout };
                recovery.dials.entry(seat).or_insert_with(|| Countdown::timeout(now, patience));
                recovery.widen_at = recovery.widen_at.min(now + WIDEN_AFTER);
                recovery.update_due();
            }
            Err(error) if error.kind() == ErrorKind::PeerLeft => members.handle_departure(seat, now),
            Err(error) if !members.lost().contains(seat) => members.accuse(error.clone().blaming(seat), false, now),
            Err(_) => {}
        }
        linked.ok()
    }

    /// Does what the agreement asks, and sets the timers that follow from its state.
    pub(super) fn advance_recovery(&mut self) {
        while self.membership().is_ok()
            && let Some(recovery) = &mut self.recovery
        {
            let poll = |it: &mut Generation| Some((it.agreement.poll_action()?, it.view.clone()));
            match recovery.previous.as_mut().and_then(poll).or_else(|| poll(&mut recovery.current)) {
                Some((AgreementAction::Send(member, note), view)) => {
                    let (seat, Context(number)) = (view.outer(member), view.context());
                    self.send_recovery(seat, number, &RecoveryMessage::Note(note));
                }
                Some((AgreementAction::Decided(Verdict::Answer(yes)), _)) => {
                    recovery.call = match std::mem::replace(&mut recovery.call, Call::Renewing) {
                        Call::Agreeing(Some(wish)) => {
                            recovery.current.agreement.enter(wish);
                            Call::Renewing
                        }
                        _ => Call::Settled(Settled::Agreed(yes)),
                    };
                    self.changes += 1;
                }
                Some((AgreementAction::Decided(Verdict::Successor { gone, newcomers }), _)) => {
                    self.succeed(&gone, &newcomers)
                }
                None => return self.time_step(),
            }
        }
    }

    fn time_step(&mut self) {
        let (now, failed) = (self.hubs[CONTROL].now(), self.members.as_ref().map(|it| it.overlay().failed()));
        let Some(recovery) = &mut self.recovery else { return };
        let (view, agreement) = (&recovery.current.view, &recovery.current.agreement);
        if !agreement.is_inside() || agreement.gone().is_empty() {
            (recovery.interrupt_at, recovery.without_quorum) = (Time::NEVER, None);
        } else {
            let has_failed =
                failed.is_some_and(|failed| agreement.gone().iter().any(|it| failed.contains(view.outer(it))));
            let due = now + if has_failed { AFTER_FAILURE } else { AFTER_DEPARTURE };
            recovery.interrupt_at = if recovery.is_interrupted { Time::NEVER } else { recovery.interrupt_at.min(due) };
            let patience = || Countdown::new(now, PROOF_DELAY + gossip_pause(view.size()) * 8);
            recovery.without_quorum =
                (!agreement.has_quorum()).then(|| recovery.without_quorum.unwrap_or_else(patience));
        }
        recovery.update_due();
    }

    pub(super) fn handle_recovery_timeout(&mut self, now: Time) {
        let is_running = self.membership().is_ok();
        let (Some(recovery), Some(members)) = (&mut self.recovery, &mut self.members) else { return };
        if recovery.due > now || !is_running {
            return;
        }
        let (me, lost) = (members.me(), members.lost());
        recovery.dials.retain(|&seat, _| !members.was_ready(CONTROL, seat) && !lost.contains(seat));
        for (seat, _) in recovery.dials.extract_if(.., |_, patience| patience.advance(now)) {
            let problem =
                format!("{} cannot be reached by {}", members.describe(&seat.into()), members.describe(&me.into()));
            members.accuse(Error::new(ErrorKind::Unreachable, Phase::Connect, problem).blaming(seat), false, now);
        }
        let is_cut_off = recovery.without_quorum.as_mut().is_some_and(|patience| patience.advance(now));
        let must_interrupt = recovery.interrupt_at <= now;
        if recovery.widen_at <= now {
            let widens = !recovery.dials.is_empty() && recovery.current.agreement.is_inside();
            let is_unknown =
                |&seat: &Rank| seat != me && !lost.contains(seat) && members.connection(CONTROL, seat).is_none();
            let room = if widens { WIDEN_BY.saturating_sub(recovery.dials.len()) } else { 0 };
            // Only while it has lost more than one of its own links does this rank look cut off.
            let looks_cut_off = recovery.current.agreement.gone().len() > 1;
            let more: Vec<Rank> =
                recovery.current.seats.iter().filter(is_unknown).take(if looks_cut_off { room } else { 0 }).collect();
            recovery.widen_at = if widens { now + WIDEN_AFTER } else { Time::NEVER };
            more.into_iter().for_each(|seat| _ = self.require_link(seat));
        }
        if must_interrupt && let Some(cause) = self.generation_loss() {
            self.interrupt(&cause, me);
        }
        if is_cut_off {
            self.resign_without_quorum(now);
        }
        self.announce_waiting(false);
        self.advance_recovery();
    }

    fn resign_without_quorum(&mut self, now: Time) {
        let Some(current) = self.recovery.as_ref().map(|recovery| &recovery.current) else { return };
        let (gone, size) = (current.view.outer_set(current.agreement.gone()), current.view.size());
        let (number, left, who) = (current.lineage.number, size as usize - gone.len(), self.describe(&gone));
        let problem = format!(
            "no quorum: at most {left} of the {size} members of generation {number} can be reached, and the others may be \
             going on without them; lost: {who}"
        );
        let error = Error::new(ErrorKind::NoQuorum, Phase::Collective, problem);
        self.own_failure = Some(error.clone().blaming(gone));
        self.members.iter_mut().for_each(|members| members.accuse(error.clone().blaming(members.me()), true, now));
    }

    /// What this rank reports when the news that it has failed has ended the job for it.
    pub(super) fn own_view_of(&mut self, error: Error) -> Error {
        let is_mine = self.members.as_ref().is_some_and(|members| members.overlay().has_failed_alone());
        match self.own_failure.take() {
            Some(own) => own,
            None if self.recovery.is_some()
                && is_mine
                && matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable) =>
            {
                let problem = format!("this process was left out of the group, and can only join it anew: {error}");
                Error::new(ErrorKind::Excluded, error.phase(), problem).blaming(error.blamed().clone())
            }
            None => error,
        }
    }
}
