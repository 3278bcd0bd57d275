//! From one generation to the next, and those who wait to be in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::{Incarnation, Notice};
use wireup_core::{ConnectionId, Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time, Transport};

use super::Job;
use super::event::JobEvent;
use crate::admission::messages::{Application, Welcome, transport_terms};
use crate::admission::newcomer::Progress;
use crate::gate::{CONTROL, Hub};
use crate::generations::messages::RecoveryMessage;
use crate::generations::{Call, Generation, Lineage, Recovery, Settled};
use crate::members::Members;
use crate::members::renewal::sparse_roster;
use crate::overlay::gossip_pause;
use crate::roster::{Entry, MAX_RANKS, Roster};
use crate::views::Open;

/// How often a sponsor repeats who waits there, for members whose control links have changed, in a small group.
const REMINDER: Duration = Duration::from_millis(500);

fn entry_of(control: &Hub, data: Option<&Hub>) -> Entry {
    Entry { identity: control.me().clone(), data: data.map(|hub| hub.me().advert.clone()) }
}

impl<T: Transport> Job<T> {
    /// The rank that the process in `seat` was launched with.
    pub fn launch_rank(&self, seat: Rank) -> Rank {
        self.members.as_ref().map_or(seat, |members| members.name(seat))
    }

    /// How many processes are known to be waiting that the next generation could admit.
    pub fn waiting(&self) -> u32 {
        self.recovery.as_ref().map_or(0, |recovery| recovery.waiting_count)
    }

    /// Takes `seat` in the generation of `seats`.
    pub(super) fn take_seat(&mut self, roster: Roster, seat: Rank, seats: RankSet, lineage: Lineage) {
        let (now, is_first) = (self.hubs[CONTROL].now(), lineage.number == 0);
        let Some(generation) = Generation::new(lineage, seats, seat, self.rules) else { return };
        let absent = if is_first { RankSet::new() } else { generation.seats.complement(roster.size()) };
        let mut members = Members::new(roster, seat, absent, self.policy, self.connect_timeout, now, &mut self.hubs);
        members.handle_own_adverts(&self.hubs);
        self.members = Some(members);
        self.views.open.insert(generation.view.context(), Open::new(generation.view.clone()));
        self.recovery = (self.policy == FailurePolicy::Recover).then(|| Box::new(Recovery::new(generation, None)));
        if let Some(mut newcomer) = self.newcomer.take() {
            newcomer.hang_up(&mut self.hubs[CONTROL]);
            newcomer.held.into_iter().for_each(|guest| self.sponsor.invite(guest, &mut self.hubs[CONTROL]));
        }
        self.push_event(JobEvent::Joined);
    }

    /// The launch ranks of the members that are not known to be lost.
    fn held_names(&self, seats: &RankSet) -> RankSet {
        let Some(members) = &self.members else { return RankSet::new() };
        let mut vacant = members.lost();
        vacant.merge(&seats.complement(MAX_RANKS));
        members.names(&vacant.complement(MAX_RANKS))
    }

    /// The members have agreed on the next generation. What follows from that must be the same on all of them.
    pub(super) fn succeed(&mut self, gone: &RankSet, applications: &BTreeSet<Bytes>) {
        let cause = self.generation_loss();
        let (Some(recovery), Some(members)) = (&mut self.recovery, &mut self.members) else { return };
        let (old, roster, me) = (&recovery.current, members.roster().clone(), members.me());
        let lineage = Lineage { number: old.lineage.number + 1, survivors: gone.complement(old.view.size()) };
        let mut seats = old.view.outer_set(&lineage.survivors);
        let newcomers = select(applications, &old.seats, members.names(&seats), &roster);
        seats.merge(&newcomers.keys().copied().collect());
        let ending = cause.unwrap_or_else(|| {
            let problem = format!("this group has been succeeded by generation {}", lineage.number);
            Error::new(ErrorKind::Superseded, Phase::Transfer, problem)
        });
        let Some(new) = Generation::new(lineage.clone(), seats, me, self.rules) else {
            let problem = format!("generation {} has been formed without it", lineage.number);
            let error = Error::new(ErrorKind::PeerFailed, Phase::Collective, problem).blaming(me);
            return members.accuse(error, true, self.hubs[CONTROL].now());
        };
        let entry = |seat| match newcomers.get(&seat) {
            Some((_, entry)) => Some(entry.clone()),
            None => old.seats.contains(seat).then(|| roster.entry(seat))?,
        };
        let seat_count = roster.size() + newcomers.len() as u32;
        let grown = (!newcomers.is_empty()).then(|| sparse_roster(roster.epoch(), seat_count, entry)).flatten();
        let names = newcomers.iter().map(|(&seat, newcomer)| (seat, newcomer.0)).collect();
        members.renew(&old.seats, &new.seats, grown, names, &mut self.hubs);

        let view = new.view.clone();
        let Recovery { current: old, early, .. } = std::mem::replace(&mut **recovery, Recovery::new(new, None));
        (recovery.previous, recovery.call) = (Some(old), Call::Settled(Settled::Renewed(view.clone(), lineage)));
        for (member, note) in early.into_iter().filter_map(|(seat, note)| Some((view.inner(seat)?, note))) {
            recovery.current.agreement.handle_note(member, note);
        }
        self.end_views(&ending);
        self.views.open.insert(view.context(), Open::new(view.clone()));
        // Closing together needs the tree of the first generation.
        self.spare_for_others = None;
        self.changes += 1;
        // A newcomer that has died meanwhile has no link on which anybody would notice.
        for (nth, &seat) in newcomers.keys().enumerate() {
            let survivors = view.size() as usize - newcomers.len();
            if [nth, nth + 1].iter().any(|it| it % survivors == view.rank().index()) {
                self.require_link(seat);
            }
        }
        self.welcome_the_seated();
        self.review_views();
        self.review_generation();
        self.announce_waiting(true);
    }

    /// The seat of a process that is a member, and is not known to be lost.
    fn seat_of(&self, incarnation: Incarnation) -> Option<Rank> {
        let (recovery, members) = (self.recovery.as_ref()?, self.members.as_ref()?);
        let seat = recovery.current.seats.iter().find(|&seat| members.roster().incarnation(seat) == Some(incarnation));
        seat.filter(|&seat| !members.lost().contains(seat))
    }

    /// Welcomes those who wait here and have a seat, whichever member spoke for them.
    fn welcome_the_seated(&mut self) {
        let is_seated = |application: &Application| self.seat_of(application.entry.identity.incarnation).is_some();
        let seated: Vec<ConnectionId> =
            self.sponsor.applications().filter(|it| is_seated(it.1)).map(|it| it.0).collect();
        let (Some(recovery), Some(members), false) = (&self.recovery, &self.members, seated.is_empty()) else { return };
        let (roster, current) = (members.roster(), &recovery.current);
        let listed =
            current.seats.iter().filter_map(|seat| Some((seat, (members.name(seat), members.latest_entry(seat)?))));
        let (epoch, lineage, seat_count) = (roster.epoch(), current.lineage.clone(), roster.size());
        let pieces = Welcome { epoch, lineage, seat_count, members: listed.collect() }.pieces();
        seated
            .into_iter()
            .for_each(|connection| _ = self.sponsor.dismiss(connection, &pieces, &mut self.hubs[CONTROL]));
    }

    fn handle_welcome(&mut self, Welcome { epoch, lineage, seat_count, members: mut listed }: Welcome) {
        let mine = self.hubs[CONTROL].me().incarnation;
        let seat = listed.iter().find(|(_, member)| member.1.identity.incarnation == mine).map(|(&seat, _)| seat);
        let (seats, names): (RankSet, BTreeMap<_, _>) = (
            listed.keys().copied().collect(),
            listed.iter().map(|(&seat, member)| (seat, member.0)).filter(|it| it.0 != it.1).collect(),
        );
        let roster = sparse_roster(epoch, seat_count, |seat| listed.remove(&seat).map(|member| member.1));
        let Some((roster, seat)) = roster.zip(seat) else {
            return self.report(Error::new(
                ErrorKind::Protocol,
                Phase::Join,
                "a member's welcome does not list this process",
            ));
        };
        self.spare_for_others = None;
        self.take_seat(roster, seat, seats.clone(), lineage);
        self.members.iter_mut().for_each(|members| members.renew(&seats, &seats, None, names.clone(), &mut self.hubs));
        self.review_generation();
    }

    /// Says whether the notice, of a connection for joining, is none of the rendezvous's business.
    pub(super) fn handle_admission(&mut self, connection: ConnectionId, notice: &Notice) -> bool {
        let [control, data @ ..] = &mut self.hubs[..] else { return false };
        if let Some(newcomer) = self.newcomer.as_mut().filter(|_| self.failure.is_none()) {
            let progress =
                newcomer.handle_notice(connection, notice, control, |control| entry_of(control, data.first()));
            self.is_late = newcomer.is_late;
            return self.handle_progress(progress);
        }
        if self.sponsor.has(connection) || self.sponsor.is_greeting(connection) {
            let transport = transport_terms(self.transports[self.transports.len() - 1].info());
            let mine = Application { claim: None, transport, entry: entry_of(control, data.first()) };
            if self.sponsor.handle_notice(connection, notice, &mine, control) {
                self.welcome_the_seated();
                self.announce_waiting(true);
            }
            self.review_admission();
            return true;
        }
        let (Some(recovery), Notice::Ready { connector: false }) = (&self.recovery, notice) else {
            return self.is_late;
        };
        // A rank of the first generation may still be looking for its roster.
        let guest = self.hubs[CONTROL].get(connection).map(|live| live.peer().incarnation);
        if recovery.current.lineage.number == 0 && guest.is_some_and(|guest| self.seat_of(guest).is_some()) {
            return false;
        }
        match self.membership() {
            Ok(_) => self.sponsor.invite(connection, &mut self.hubs[CONTROL]),
            Err(_) => _ = self.sponsor.dismiss(connection, &[], &mut self.hubs[CONTROL]),
        }
        true
    }

    fn handle_progress(&mut self, progress: Progress) -> bool {
        match progress {
            Progress::NotMine => return false,
            Progress::None => {}
            Progress::Welcomed(welcome) => self.handle_welcome(*welcome),
            Progress::Failed(error) => self.report(error),
        }
        true
    }

    #[inline]
    pub(super) fn admission_deadline(&self) -> Time {
        let of_newcomer = self.newcomer.as_ref().map_or(Time::NEVER, |newcomer| newcomer.next_deadline());
        let of_recovery = self.recovery.as_ref().map_or(Time::NEVER, |recovery| recovery.due);
        if self.failure.is_some() || self.leaving.is_some() {
            Time::NEVER
        } else {
            of_newcomer.min(of_recovery).min(self.sponsor.greet_at)
        }
    }

    pub(super) fn handle_admission_timeout(&mut self, now: Time) {
        if self.admission_deadline() > now {
            return;
        }
        self.sponsor.handle_timeout(&self.root, &mut self.hubs[CONTROL]);
        if let Some(progress) = self.newcomer.as_mut().map(|it| it.handle_timeout(&self.root, &mut self.hubs[CONTROL]))
        {
            self.handle_progress(progress);
        }
        self.handle_recovery_timeout(now);
    }

    /// Tells the group who waits here, if that `has_changed` or a reminder is due.
    pub(super) fn announce_waiting(&mut self, has_changed: bool) {
        let (now, me) = (self.hubs[CONTROL].now(), self.rank().unwrap_or_default());
        let Some(recovery) = self.recovery.as_mut().filter(|it| has_changed || it.announce_at <= now) else { return };
        let claims: Vec<_> = self.sponsor.applications().map(|(_, application)| application.claim).collect();
        let reminder = now + REMINDER + gossip_pause(recovery.current.view.size()) * 8;
        recovery.announce_at = if claims.is_empty() { Time::NEVER } else { reminder };
        recovery.update_due();
        if !claims.is_empty() || recovery.waiting.contains_key(&me) {
            self.sponsor.serial += 1;
            self.handle_waiting(me, me, self.sponsor.serial, claims);
        }
    }

    pub(super) fn handle_waiting(&mut self, from: Rank, sponsor: Rank, serial: u64, claims: Vec<Option<Rank>>) {
        let (Some(recovery), Some(members)) = (&mut self.recovery, &self.members) else { return };
        if recovery.current.seats.contains(sponsor)
            && recovery.waiting.get(&sponsor).is_none_or(|known| known.0 < serial)
        {
            let news = RecoveryMessage::Waiting { sponsor, serial, claims: claims.clone() };
            members.flood(&news.encode(recovery.current.lineage.number), from, &mut self.hubs[CONTROL]);
            recovery.waiting.insert(sponsor, (serial, claims));
            self.review_admission();
        }
    }

    /// Counts those who could be admitted, and sees whether this rank is the one to look for a new rank 0.
    pub(super) fn review_admission(&mut self) {
        let (Some(recovery), Some(members)) = (&self.recovery, &self.members) else { return };
        let (current, lost) = (&recovery.current, members.lost());
        let is_first = current.seats.iter().find(|&seat| !lost.contains(seat)) == Some(members.me());
        let may_greet = is_first && current.agreement.has_quorum() && self.membership().is_ok();
        let claims = recovery.waiting.iter().filter(|(sponsor, _)| !lost.contains(**sponsor)).flat_map(|(_, it)| &it.1);
        let needs_names = may_greet || !recovery.waiting.is_empty();
        let mut held = if needs_names { self.held_names(&current.seats) } else { RankSet::new() };
        self.sponsor.set_greeting(may_greet && !held.contains(Rank::ROOT), self.hubs[CONTROL].now());
        let count = claims.filter(|claim| claim.is_none_or(|rank| held.insert(rank))).count() as u32;
        if self.recovery.as_mut().is_some_and(|recovery| std::mem::replace(&mut recovery.waiting_count, count) < count)
        {
            self.push_event(JobEvent::Waiting(count));
        }
    }
}

/// By its new seat, the launch rank and the entry of each applicant that is admitted. One whose rank a survivor holds
/// goes on waiting, and one that claims none gets the lowest that is free.
fn select(
    applications: &BTreeSet<Bytes>,
    old: &RankSet,
    mut held: RankSet,
    roster: &Roster,
) -> BTreeMap<Rank, (Rank, Entry)> {
    let mut applicants: Vec<_> = applications.iter().filter_map(|bytes| Application::decode(bytes).ok()).collect();
    applicants.sort_by_key(|applicant| applicant.claim.map_or(u32::MAX, |rank| rank.0));
    let mut known: BTreeSet<Incarnation> = BTreeSet::new();
    if !applicants.is_empty() {
        known.extend(old.iter().filter_map(|seat| roster.incarnation(seat)));
    }
    let admitted = applicants.into_iter().filter_map(|Application { claim, entry, .. }| {
        let name = claim.or_else(|| held.complement(MAX_RANKS).iter().next())?;
        (known.insert(entry.identity.incarnation) && held.insert(name)).then_some((name, entry))
    });
    (roster.size()..MAX_RANKS).map(Rank).zip(admitted).collect()
}
