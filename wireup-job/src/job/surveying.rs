//! Answering an operator, with what all ranks say of themselves.

use std::collections::BTreeMap;

use wireup_core::internal::{Lane, Purpose};
use wireup_core::{ConnectionId, DownRail, RailInfo, RailState, Rank, RankSet, Status, Traffic, Transport, Wait};

use super::Job;
use super::event::JobEvent;
use crate::gate::CONTROL;
use crate::joining::PARTING;
use crate::members::Members;
use crate::status::MAX_HOSTS;
use crate::survey::answers::Answers;
use crate::survey::{Counters, SurveyAction, chains};

impl<T: Transport> Job<T> {
    /// An operator has connected. A job that is running is surveyed first.
    pub(super) fn handle_question(&mut self, connection: ConnectionId) {
        let Some(members) = self.surveyable() else { return self.reply(connection, &self.status()) };
        let (me, expected) = (members.me(), self.present_seats());
        self.operators.push(connection);
        self.surveys.ask(me, expected, self.traffic(), self.hubs[CONTROL].now());
        self.act_on_surveys();
    }

    /// A close can hang too.
    fn surveyable(&self) -> Option<&Members> {
        self.members.as_ref().filter(|_| self.failure.is_none())
    }

    /// The ranks that have yet to take, or to acknowledge, something that this one has sent.
    pub fn undelivered(&self) -> RankSet {
        let owed = self.hubs.iter().flat_map(|hub| hub.connections()).filter(|live| !live.is_delivered());
        owed.filter_map(|live| if let Purpose::Member { peer, .. } = live.purpose() { Some(Rank(peer)) } else { None })
            .collect()
    }

    fn present_seats(&self) -> RankSet {
        let mut gone = self.members.as_ref().map(|members| members.lost()).unwrap_or_default();
        self.recovery.iter().for_each(|recovery| _ = gone.merge(&recovery.current.seats.complement(self.size())));
        gone.complement(self.size())
    }

    fn reply(&mut self, connection: ConnectionId, status: &Status) {
        self.hubs[CONTROL].send_control(connection, &crate::status::encode(status), false);
        self.hubs[CONTROL].close(connection, PARTING);
    }

    /// Tells the operators who still wait what this rank knows by itself, since it is about to go.
    pub(super) fn dismiss_operators(&mut self) {
        for connection in std::mem::take(&mut self.operators) {
            self.reply(connection, &self.status());
        }
    }

    /// A message that is malformed is dropped: a survey is not worth a job.
    pub(super) fn handle_survey_message(&mut self, from: Rank, bytes: &[u8]) {
        let Some(members) = self.surveyable() else { return };
        let (me, bound, mut surveys) = (members.me(), members.overlay().bound(), std::mem::take(&mut self.surveys));
        _ = surveys.handle_message((me, from), bytes, bound, || self.traffic(), self.hubs[CONTROL].now());
        self.surveys = surveys;
        self.act_on_surveys();
    }

    /// Answers a [`JobEvent::Surveyed`] with this rank's waits.
    pub fn answer_survey(&mut self, waits: impl IntoIterator<Item = Wait>) {
        let Some(me) = self.rank() else { return };
        let mut own = Answers { answered: me.into(), rails: self.rails_down(), ..Answers::default() };
        waits.into_iter().for_each(|wait| own.add_wait(wait));
        let now = self.read_clock();
        self.surveys.answer(&own, &self.traffic(), now);
    }

    pub(super) fn act_on_surveys(&mut self) {
        while let Some(action) = self.surveys.poll_action() {
            let Some(members) = &self.members else { continue };
            let (ranks, bytes): (Vec<Rank>, _) = match action {
                SurveyAction::Spread(bytes) => (members.overlay().neighbours().collect(), bytes),
                SurveyAction::Send(rank, bytes) => (vec![rank], bytes),
                SurveyAction::Inquire => {
                    self.push_event(JobEvent::Surveyed);
                    continue;
                }
                SurveyAction::Done(answers) => {
                    let status = self.status_with(*answers);
                    std::mem::take(&mut self.operators).into_iter().for_each(|operator| self.reply(operator, &status));
                    continue;
                }
            };
            for connection in ranks.into_iter().filter_map(|rank| members.ready_connection(CONTROL, rank)) {
                self.hubs[CONTROL].send_control(connection, &bytes, false);
            }
        }
    }

    /// The status, with ranks as they were launched.
    fn status_with(&self, mut answers: Answers) -> Status {
        let mut status = self.status();
        let Some(members) = &self.members else { return status };
        let silent: RankSet = self.present_seats().iter().filter(|&rank| !answers.answered.contains(rank)).collect();
        answers.waits.sort_by_key(|wait| (wait.ranks.iter().next(), std::cmp::Reverse(wait.time)));
        answers.rails.sort_by(|a, b| (a.rank, &a.device).cmp(&(b.rank, &b.device)));
        let (ends, cycle) = (chains::ends(&answers), chains::cycle(&answers.waits));
        let of_rails = answers.rails.iter().map(|rail| rail.rank);
        for seat in ends.iter().chain(cycle.iter().copied()).chain(silent.iter()).chain(of_rails) {
            if status.hosts.len() == MAX_HOSTS {
                break;
            }
            status.hosts.extend(self.host_of(seat).map(|host| (members.name(seat), host)));
        }
        for wait in &mut answers.waits {
            (wait.ranks, wait.awaited) = (members.names(&wait.ranks), members.names(&wait.awaited));
        }
        for rail in &mut answers.rails {
            (rail.rank, rail.peers) = (members.name(rail.rank), members.names(&rail.peers));
        }
        (status.silent, status.culprits) = (members.names(&silent), members.names(&ends));
        status.cycle = cycle.into_iter().map(|seat| members.name(seat)).collect();
        (status.waits, status.rails_down, status.rates) = (answers.waits, answers.rails, answers.rates);
        status
    }

    fn rails_on(&self, side: usize) -> impl Iterator<Item = (Rank, RailInfo)> {
        let (hub, transport) = (&self.hubs[side], &self.transports[side]);
        hub.connections().flat_map(move |live| {
            let peer = if let Purpose::Member { peer, .. } = live.purpose() { Some(Rank(peer)) } else { None };
            peer.into_iter().flat_map(move |peer| hub.rails(live.id(), transport).into_iter().map(move |it| (peer, it)))
        })
    }

    /// The rails that carry messages, each with its peer.
    pub fn all_rails(&self) -> impl Iterator<Item = (Rank, RailInfo)> {
        self.rails_on(self.side_of(Lane::User))
    }

    /// Those of them that are down, by device.
    pub fn rails_down(&self) -> Vec<DownRail> {
        let (me, mut down) = (self.rank().unwrap_or_default(), BTreeMap::new());
        let is_down = |rail: &RailInfo| rail.state == RailState::Down && (rail.expected || rail.failures > 0);
        for (peer, RailInfo { device, problem, .. }) in self.all_rails().filter(|(_, rail)| is_down(rail)) {
            let new = || DownRail::new(me, device.clone(), RankSet::new(), problem.unwrap_or_default());
            down.entry(device.clone()).or_insert_with(new).peers.insert(peer);
        }
        down.into_values().collect()
    }

    /// All bytes so far, by device.
    pub fn traffic(&self) -> BTreeMap<String, Traffic> {
        let mut all = Counters::new();
        for (device, traffic) in self.hubs.iter().flat_map(|hub| hub.traffic()) {
            all.entry(device.to_owned()).or_default().add(traffic.sent, traffic.received);
        }
        all
    }
}
