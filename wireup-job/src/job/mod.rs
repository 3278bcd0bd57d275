//! One rank of a group, whole but pure: the rendezvous, the members and the hubs, joined up.
//!
//! `wireup-group` adds threads and waiting to this, and the model checker and the simulator run it as it is.

pub(crate) mod config;
pub(crate) mod event;
mod ops;
mod recovery;
mod report;
mod routes;
mod steps;
mod succession;
mod surveying;
pub(crate) mod taking;
mod views;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::{HubRole, Lane, Topic, sleep_time};
use wireup_core::{Buffer, ConnectionId, Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time, Transport};

use self::config::JobConfig;
use self::event::JobEvent;
use self::routes::Routes;
use crate::admission::messages::transport_terms;
use crate::admission::newcomer::Newcomer;
use crate::admission::sponsor::Sponsor;
use crate::gate::{CONTROL, Hub, RosterGate};
use crate::generations::Recovery;
use crate::generations::agreement::Rules;
use crate::joining::Joining;
use crate::leaving::{AFTER_FAILURE, Leaving, Witnesses};
use crate::members::Members;
use crate::rendezvous::{Claim, Rendezvous, RendezvousConfig, RootDoubt};
use crate::roster::{Entry, MAX_RANKS};
use crate::survey::Surveys;
use crate::together::Together;
use crate::views::Views;

/// Is set in the tag of a collective's message that takes the data transport.
pub(crate) const ON_DATA: u64 = 1 << 63;
/// How many events are kept for a driver that does not take them.
const MAX_EVENTS: usize = 4096;

/// One rank of a group. Nothing blocks: posts only queue, and [`poll`](Job::poll) or [`flush`](Job::flush) moves them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Job<T> {
    /// The control transport, and the data transport if that is another.
    transports: Vec<T>,
    /// One for each transport.
    hubs: Vec<Hub>,
    size: u32,
    policy: FailurePolicy,
    connect_timeout: Duration,
    joining: Joining,
    members: Option<Members>,
    routes: Routes,
    views: Views,
    /// Where the root is.
    root: Vec<Vec<u8>>,
    /// Until this process is a member.
    newcomer: Option<Box<Newcomer>>,
    /// It has found the group running, and takes no part in the rendezvous.
    is_late: bool,
    rules: Rules,
    /// Once it is a member, if the policy lets the group recover.
    recovery: Option<Box<Recovery>>,
    sponsor: Sponsor,
    surveys: Surveys,
    /// Those that wait for this rank's survey.
    operators: Vec<ConnectionId>,
    /// What this rank is to report of the failure that it is about to tell the others of.
    own_failure: Option<Error>,
    leaving: Option<Leaving>,
    together: Together,
    /// The bound on the whole close, if part of it may go on waiting for the others to close too.
    spare_for_others: Option<Duration>,
    /// The group's failure, and the news of it.
    failure: Option<(Error, Bytes)>,
    in_collective: bool,
    /// The ranks that it signals to in collectives, if it has to have links to them before it has joined.
    tree_links: Vec<Rank>,
    /// Spare memory, which the collectives of all views share.
    pub(crate) scratch: Vec<Buffer>,
    /// The sum of the revisions of this rank's adverts, when it last acted on them.
    revisions: u64,
    events: VecDeque<JobEvent>,
    changes: u64,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, Phase::Close, "this rank has closed the group")
}

impl<T: Transport> Job<T> {
    /// Starts to join. With no `data` transport, `control` carries the messages too.
    pub fn new(mut control: T, mut data: Option<T>, config: JobConfig) -> Result<Job<T>, Error> {
        let JobConfig { rank, size, endpoint, .. } = config;
        if !(1..=MAX_RANKS).contains(&size) || rank.is_some_and(|rank| rank.0 >= size) {
            let rank = rank.map_or(String::new(), |rank| format!("rank {rank} of "));
            let problem =
                format!("{rank}size {size} is impossible: the size is 1 to {MAX_RANKS}, and the rank is below it");
            return Err(Error::new(ErrorKind::Settings, Phase::Setup, problem));
        }
        let mut hubs = vec![Hub::new(&mut control, endpoint.clone(), RosterGate::new(Ok(())), HubRole::First)?];
        let identity = hubs[CONTROL].me().clone();
        if let Some(data) = &mut data {
            let gate = RosterGate::new(Err("this transport carries only messages"));
            hubs.push(Hub::new(data, endpoint.clone(), gate, HubRole::Second(identity.incarnation))?);
        }
        let rendezvous = RendezvousConfig {
            claim: Claim {
                rank,
                size,
                size_origin: config.size_origin,
                transport: data.as_ref().unwrap_or(&control).info().name.into(),
                transport_origin: config.transport_origin,
                is_encrypted: control.info().capabilities.is_encrypted,
                entry: Entry { identity, data: hubs.get(1).map(|hub| hub.me().advert.clone()) },
            },
            root_role: config.root_role,
            root_label: config.root_label,
            expected_hosts: config.expected_hosts.into(),
            fanout: config.fanout,
            voice: config.voice,
            page_bits: config.page_bits,
            timeout: config.join_timeout.unwrap_or(endpoint.timeout),
            peer_timeout: endpoint.peer_timeout,
            seed: hubs[CONTROL].draw_number(),
        };
        let (transport, can_recover) =
            (transport_terms(data.as_ref().unwrap_or(&control).info()), config.policy == FailurePolicy::Recover);
        let mut job = Job {
            newcomer: Some(Box::new(Newcomer::new(rank, transport, can_recover, config.join_at, &hubs[CONTROL]))),
            joining: Joining::new(Rendezvous::new(rendezvous, control.now())),
            transports: [control].into_iter().chain(data).collect(),
            hubs,
            size,
            policy: config.policy,
            connect_timeout: config.connect_timeout,
            members: None,
            routes: Routes::default(),
            views: Views::default(),
            root: Vec::new(),
            is_late: false,
            rules: Rules { fanout: config.fanout.max(1), quorum: config.quorum },
            recovery: None,
            sponsor: Sponsor::default(),
            surveys: Surveys::default(),
            operators: Vec::new(),
            own_failure: None,
            leaving: None,
            together: Together::default(),
            spare_for_others: (size >= config.together_from).then_some(Duration::MAX),
            failure: None,
            in_collective: false,
            tree_links: Vec::new(),
            scratch: Vec::new(),
            revisions: 0,
            events: VecDeque::new(),
            changes: 0,
        };
        job.flush();
        Ok(job)
    }

    /// The control transport.
    pub fn control(&self) -> &T {
        &self.transports[CONTROL]
    }

    /// The data transport, if it is another.
    pub fn data(&self) -> Option<&T> {
        self.transports.get(1)
    }

    /// The control transport, for a simulator to drive.
    pub fn control_mut(&mut self) -> &mut T {
        &mut self.transports[CONTROL]
    }

    /// The data transport, for a simulator to drive.
    pub fn data_mut(&mut self) -> Option<&mut T> {
        self.transports.get_mut(1)
    }

    /// Makes a receive's allocation fail if it is over `bytes`, for a simulated process that is short of memory.
    pub fn deny_allocations_over(&mut self, bytes: usize) {
        self.hubs.iter_mut().for_each(|hub| hub.deny_allocations_over(bytes));
    }

    /// The time, by the control transport's clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.control().now()
    }

    #[inline]
    fn side_of(&self, lane: Lane) -> usize {
        if lane == Lane::User { self.hubs.len() - 1 } else { CONTROL }
    }

    #[inline]
    fn side_for(&self, topic: Topic) -> usize {
        self.side_of(if topic.tag.0 & ON_DATA != 0 { Lane::User } else { topic.lane })
    }

    /// The collective that this rank has entered waits on the data transport.
    pub(crate) fn await_data_transport(&mut self) {
        self.in_collective = false;
    }

    #[inline]
    fn read_clock(&mut self) -> Time {
        let now = self.now();
        self.hubs.iter_mut().for_each(|hub| hub.set_now(now));
        now
    }

    /// The members, or else the error for any new operation.
    #[inline]
    fn membership(&self) -> Result<&Members, Error> {
        self.members.as_ref().filter(|_| self.failure.is_none() && self.leaving.is_none()).ok_or_else(|| self.refusal())
    }

    #[inline]
    fn running(&mut self) -> Result<(&mut Members, &mut [Hub]), Error> {
        self.membership()?;
        self.members.as_mut().map(|members| (members, &mut self.hubs[..])).ok_or_else(closed)
    }

    #[cold]
    fn refusal(&self) -> Error {
        match (self.failure(), &self.leaving) {
            (Some(error), _) => error.clone(),
            (None, Some(_)) => closed(),
            (None, None) => Error::new(ErrorKind::Usage, Phase::Join, "the group has not formed yet"),
        }
    }

    /// Says where the root is, as locators of the control transport, all of which are tried at once.
    pub fn set_root(&mut self, locators: Vec<Vec<u8>>) {
        self.read_clock();
        self.root.clone_from(&locators);
        self.joining.set_root(locators, &self.hubs[CONTROL]);
        self.settle();
    }

    /// Says why the root's address is not known, to be quoted at the deadline.
    pub fn set_root_problem(&mut self, problem: String) {
        self.joining.rendezvous.set_root_problem(problem);
    }

    /// Lets the group form without the ranks that are missing at the deadline. All that has to do with one of those
    /// then fails with the error that the join would have had.
    pub fn accept_partial_roster(&mut self) {
        self.joining.rendezvous.accept_partial_roster();
    }

    /// Says what this process can tell is odd about the root's address, to be quoted while the group does not form.
    pub fn set_root_doubt(&mut self, doubt: Option<RootDoubt>) {
        self.joining.rendezvous.set_root_doubt(doubt);
    }

    /// Whether the group has formed, or why it will not.
    ///
    /// A rank that promises no heartbeats has joined only once its control links and those of its collectives are up, so that it strands no
    /// neighbour if it then stops polling (I2).
    pub fn poll_join(&self) -> Result<bool, Error> {
        let is_settled =
            |members: &Members, rank| members.was_ready(CONTROL, rank) || members.connection(CONTROL, rank).is_none();
        let polls_itself = self.hubs[CONTROL].config().heartbeats;
        let has_joined = self.members.as_ref().is_some_and(|members| {
            polls_itself || (members.is_linked() && self.tree_links.iter().all(|&rank| is_settled(members, rank)))
        });
        self.failure().cloned().map_or(Ok(has_joined), Err)
    }

    /// Takes in what has arrived, acts on deadlines, and flushes.
    pub fn poll(&mut self) {
        let now = self.read_clock();
        self.hubs.iter_mut().zip(&mut self.transports).for_each(|(hub, transport)| hub.poll(false, transport));
        self.time_waits(now);
        if self.own_deadline() <= now {
            // What has arrived is heard first, so that a late poll does not fail what has in fact succeeded.
            self.settle();
            if !self.is_late {
                self.joining.handle_timeout(&self.hubs[CONTROL], &self.transports[CONTROL]);
            }
            self.handle_admission_timeout(now);
            self.members.iter_mut().for_each(|members| members.handle_timeout(now, &mut self.hubs));
            self.call_rolls(now);
            self.surveys.handle_timeout(now);
            self.act_on_surveys();
            self.leaving.iter_mut().for_each(|leaving| leaving.say_goodbyes(&mut self.hubs[CONTROL]));
            self.changes += 1;
        }
        self.settle();
    }

    /// A cheaper [`poll`](Job::poll) for a caller that spins. It looks at the likeliest links, and at no deadline.
    #[inline]
    pub fn poll_hot(&mut self) {
        self.read_clock();
        let awaited = self.side_of(if self.in_collective { Lane::Collective } else { Lane::User });
        self.hubs[awaited].poll(true, &mut self.transports[awaited]);
        if self.hubs.iter().any(Hub::has_work) {
            self.flush();
        }
    }

    /// Gives the transports all that has been posted and can go.
    #[inline]
    pub fn flush(&mut self) {
        self.read_clock();
        self.settle();
    }

    #[inline]
    fn own_deadline(&self) -> Time {
        let of_members = self.members.as_ref().map_or(Time::NEVER, Members::next_deadline);
        let of_close = self.leaving.as_ref().map_or(Time::NEVER, Leaving::next_deadline);
        let of_rendezvous = if self.is_late { Time::NEVER } else { self.joining.rendezvous.next_deadline() };
        let of_questions = self.views.due.min(self.surveys.next_deadline());
        of_rendezvous.min(self.admission_deadline()).min(of_members).min(of_questions).min(of_close)
    }

    /// When [`poll`](Job::poll) is next due if nothing arrives.
    pub fn next_deadline(&self) -> Time {
        if self.views.has_untimed {
            return Time::ZERO;
        }
        self.hubs.iter().map(Hub::next_deadline).fold(self.own_deadline(), Time::min)
    }

    /// Arms the transports' descriptors, and says how long the driver may sleep on them.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        let allowed = self.transports.iter_mut().filter_map(Transport::prepare_wait).min();
        let now = self.now();
        self.time_waits(now);
        sleep_time(now, self.next_deadline(), allowed)
    }

    /// Whether some peer is waiting for this rank, or soon will be: for a send, a handshake or a transfer.
    #[inline(always)]
    pub fn wants_progress(&self) -> bool {
        self.hubs[CONTROL].is_busy() || self.hubs.get(1).is_some_and(Hub::is_busy)
    }

    /// Grows whenever something has happened that could end a wait.
    #[inline]
    pub fn changes(&self) -> u64 {
        self.hubs.iter().map(Hub::changes).sum::<u64>() + self.changes
    }

    fn push_event(&mut self, event: JobEvent) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.changes += 1;
    }

    /// Whether there is an event to take.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// The next event. The latest 4,096 are kept.
    #[inline]
    pub fn poll_event(&mut self) -> Option<JobEvent> {
        self.events.pop_front()
    }

    /// Why the group has failed. It never changes once it is set.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|failure| &failure.0)
    }

    /// Fails the group on every rank, whatever the policy.
    pub fn fail(&mut self, error: Error) {
        self.read_clock();
        self.report(error);
        self.settle();
    }

    /// Fails the group on every rank, in this rank's name.
    pub fn abort(&mut self, reason: &str) {
        let me: RankSet = self.rank().into_iter().collect();
        let who = if me.is_empty() { "a joiner".into() } else { self.describe(&me) };
        let phase = self.phase();
        self.fail(Error::new(ErrorKind::Aborted, phase, format!("{who} aborted the group: {reason}")).blaming(me));
    }

    /// Says that the caller will wait only `timeout` for the close, so that little of that goes on waiting for others.
    pub fn limit_close(&mut self, timeout: Duration) {
        self.spare_for_others = self.spare_for_others.and(Some(timeout));
    }

    /// Starts to leave: what was sent is delivered, and what was not received is thrown away.
    pub fn close(&mut self) {
        if self.leaving.is_some() {
            return;
        }
        let now = self.read_clock();
        self.members.iter_mut().for_each(|members| members.settle_doubts(now));
        self.settle();
        self.dismiss_operators();
        let has_failed = self.failure.is_some();
        let patience = if has_failed { AFTER_FAILURE } else { self.hubs[CONTROL].config().timeout };
        let patience = patience.max(self.joining.rendezvous.lingers_until().unwrap_or(now) - now);
        self.members.iter_mut().for_each(Members::handle_closing);
        self.joining.rendezvous.close();
        self.sponsor.stop(&mut self.hubs[CONTROL]);
        self.hubs.iter_mut().for_each(|hub| hub.stop_receiving(None, &closed()));
        let company = self.members.as_ref().and(self.rank()).zip(self.spare_for_others);
        let orphans = self.members.as_ref().filter(|_| self.joining.rendezvous.is_root()).map(Members::to_suspects);
        let witnesses = Witnesses { needs_all: self.recovery.is_some(), orphans: orphans.unwrap_or_default() };
        self.leaving = Some(Leaving::start(&mut self.hubs, patience, self.size, has_failed, witnesses, company));
        self.settle();
    }

    /// How the close ended, once it has. It is an error if the group had failed, or if a failure has left a message of
    /// this rank's unacknowledged (I11).
    pub fn poll_close(&self) -> Option<Result<(), Error>> {
        self.leaving.as_ref().filter(|leaving| leaving.is_over(&self.hubs))?;
        Some(self.failure().or_else(|| self.members.as_ref()?.loss()).cloned().map_or(Ok(()), Err))
    }
}
