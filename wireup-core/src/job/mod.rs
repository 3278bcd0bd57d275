//! One rank of a group, whole but pure: the rendezvous, the control links and the connections, joined up.
//!
//! `wireup-group` adds threads and waiting to this, and the simulator runs it as it is.

mod closing;
mod joining;
mod ops;
mod peers;
mod report;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::closing::Stage;
use self::joining::Channels;
use self::peers::Peer;
use crate::advert::Advert;
use crate::frame::Lane;
use crate::handshake::Purpose;
use crate::hub::{Hub, sleep_time};
use crate::overlay::{FailurePolicy, Overlay};
use crate::rendezvous::{Claim, Rendezvous, RendezvousConfig, RootRole};
use crate::roster::{Entry, MAX_RANKS, Roster};
use crate::{Config, Error, ErrorKind, Phase, Rail, Rank, RankSet, Time, Transport};

/// How many events are kept for a driver that does not take them.
const MAX_EVENTS: usize = 4096;
/// The side that carries the rendezvous, the control links and the collectives.
const CONTROL: usize = 0;

/// The settings of a [`Job`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobConfig {
    /// The settings of its connections. Its timeout is the deadline for joining and for closing.
    pub endpoint: Config,
    /// This rank, or `None` to be given one by the root.
    pub rank: Option<Rank>,
    /// The size of the group.
    pub size: u32,
    /// Where the size came from, for people.
    pub size_origin: String,
    /// Where the choice of transport came from, for people.
    pub transport_origin: String,
    /// The root's address as the user wrote it.
    pub root_label: String,
    /// The deadline for one connection.
    pub connect_timeout: Duration,
    /// What one rank's failure means for the others.
    pub policy: FailurePolicy,
    /// Where each rank should be, or nothing.
    pub expected_hosts: Vec<String>,
    /// How many children a node of the start-up tree has.
    pub fanout: u32,
    /// For rank 0 alone.
    pub root_role: RootRole,
}

impl JobConfig {
    /// The defaults for `rank` of `size`.
    pub fn new(rank: Option<Rank>, size: u32) -> JobConfig {
        let endpoint = Config::default();
        JobConfig {
            connect_timeout: endpoint.timeout,
            endpoint,
            rank,
            size,
            size_origin: "the program".into(),
            transport_origin: "the default".into(),
            root_label: "the root".into(),
            policy: FailurePolicy::default(),
            expected_hosts: Vec::new(),
            fanout: 32,
            root_role: RootRole::default(),
        }
    }
}

/// Something that has happened to a [`Job`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum JobEvent {
    /// Start-up is waiting.
    Progress {
        /// For these ranks.
        missing: RankSet,
    },
    /// The roster has arrived.
    Joined,
    /// A rank has closed.
    PeerLeft(Rank),
    /// The ranks that the error blames have failed, and the group goes on.
    PeerFailed(Error),
    /// The group has failed.
    GroupFailed(Error),
    /// A rail to a rank has been proven.
    RailUp(Rank, Rail),
    /// A rail to a rank has failed, for this reason.
    RailDown(Rank, Rail, String),
    /// Something that an operator should know.
    Warning(String),
}

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Member {
    /// The rank.
    pub rank: Rank,
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
}

/// One transport, with the connections on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Side<T> {
    transport: T,
    hub: Hub,
    peers: BTreeMap<Rank, Peer>,
}

/// What there is once the roster has arrived.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Membership {
    roster: Roster,
    rank: Rank,
    overlay: Overlay,
    /// The control links have taken over from the start-up tree.
    linked: bool,
}

/// One rank of a group. Nothing blocks: posts only queue, and [`poll`](Job::poll) or [`flush`](Job::flush) moves them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Job<T> {
    /// The control side, and the data side if that has a transport of its own.
    sides: Vec<Side<T>>,
    size: u32,
    policy: FailurePolicy,
    connect_timeout: Duration,
    rendezvous: Rendezvous,
    channels: Channels,
    membership: Option<Membership>,
    unconnected: RankSet,
    /// Ranks that could not be dialled, and when to tell the group if no news of their leaving has come.
    doubts: VecDeque<(Time, Rank, Error)>,
    /// The group's failure, and the news of it.
    failure: Option<(Error, bytes::Bytes)>,
    /// The error for a receive from any rank, once no other is left.
    alone: Option<Error>,
    stage: Stage,
    close_error: Option<Error>,
    in_collective: bool,
    last_collective: u64,
    events: VecDeque<JobEvent>,
    changes: u64,
    now: Time,
}

impl<T: Transport> Job<T> {
    /// Starts to join. With no `data` transport, `control` carries the messages too.
    pub fn new(control: T, data: Option<T>, config: JobConfig) -> Result<Job<T>, Error> {
        let JobConfig { rank, size, .. } = config;
        if !(1..=MAX_RANKS).contains(&size) || rank.is_some_and(|rank| rank.0 >= size) {
            let rank = rank.map_or(String::new(), |rank| format!("rank {rank} of "));
            let problem =
                format!("{rank}size {size} is impossible: the size is 1 to {MAX_RANKS}, and the rank is below it");
            return Err(Error::new(ErrorKind::Settings, Phase::Setup, problem));
        }
        let (now, mut sides) = (control.now(), Vec::<Side<T>>::new());
        for mut transport in [control].into_iter().chain(data) {
            let incarnation = sides.first().map(|side| side.hub.shared.me.incarnation);
            let mut hub = Hub::new(&mut transport, config.endpoint.clone(), incarnation, false)?;
            (hub.door.expects_pairs, hub.shared.now) = (true, now);
            sides.push(Side { transport, hub, peers: BTreeMap::new() });
        }
        sides[CONTROL].hub.door.service = Ok(());
        let data: Option<Advert> = sides.get(1).map(|side| side.hub.shared.me.advert.clone());
        let rendezvous = RendezvousConfig {
            claim: Claim {
                rank,
                size,
                size_origin: config.size_origin,
                transport: sides[sides.len() - 1].transport.info().name.into(),
                transport_origin: config.transport_origin,
                entry: Entry { identity: sides[CONTROL].hub.shared.me.clone(), data },
            },
            root_role: config.root_role,
            root_label: config.root_label,
            expected_hosts: config.expected_hosts.into(),
            fanout: config.fanout,
            timeout: config.endpoint.timeout,
            peer_timeout: config.endpoint.peer_timeout,
            seed: sides[CONTROL].hub.shared.nonces.number(),
        };
        let mut job = Job {
            sides,
            size,
            policy: config.policy,
            connect_timeout: config.connect_timeout,
            rendezvous: Rendezvous::new(rendezvous, now),
            channels: Channels::default(),
            membership: None,
            unconnected: RankSet::new(),
            doubts: VecDeque::new(),
            failure: None,
            alone: None,
            stage: Stage::Running,
            close_error: None,
            in_collective: false,
            last_collective: 0,
            events: VecDeque::new(),
            changes: 0,
            now,
        };
        job.settle();
        Ok(job)
    }

    /// The control transport.
    pub fn control(&self) -> &T {
        &self.sides[CONTROL].transport
    }

    /// The control transport, for a simulator to drive.
    pub fn control_mut(&mut self) -> &mut T {
        &mut self.sides[CONTROL].transport
    }

    /// The data transport, if it is another.
    pub fn data(&self) -> Option<&T> {
        self.sides.get(1).map(|side| &side.transport)
    }

    /// The time, by the control transport's clock.
    #[inline]
    pub fn now(&self) -> Time {
        self.control().now()
    }

    #[inline]
    fn side_of(&self, lane: Lane) -> usize {
        if lane == Lane::User { self.sides.len() - 1 } else { CONTROL }
    }

    #[inline]
    fn read_clock(&mut self) -> Time {
        self.now = self.now();
        self.sides.iter_mut().for_each(|side| side.hub.shared.now = self.now);
        self.now
    }

    /// Takes in what has arrived, acts on deadlines, and flushes.
    pub fn poll(&mut self) {
        let now = self.read_clock();
        for side in &mut self.sides {
            side.hub.poll(now, false, &mut side.transport);
        }
        if self.own_deadline() <= now {
            // What has arrived is heard first, so that a late poll does not fail what has in fact succeeded.
            self.settle();
            self.handle_join_timeout();
            self.membership.iter_mut().for_each(|membership| membership.overlay.handle_timeout(now));
            self.voice_doubts(now);
            self.say_goodbyes();
        }
        self.settle();
    }

    /// A cheaper [`poll`](Job::poll) for a caller that spins. It looks at the likeliest links, and at no deadline.
    #[inline]
    pub fn poll_hot(&mut self) {
        let now = self.read_clock();
        let awaited = self.side_of(if self.in_collective { Lane::Collective } else { Lane::User });
        let side = &mut self.sides[awaited];
        side.hub.poll(now, true, &mut side.transport);
        if self.sides.iter().any(|side| side.hub.has_work()) {
            self.flush();
        }
    }

    /// Gives the transports all that has been posted and can go.
    #[inline]
    pub fn flush(&mut self) {
        self.read_clock();
        self.settle();
    }

    /// Passes notices and actions among the parts, and flushes, until none has more to say.
    fn settle(&mut self) {
        loop {
            for side in 0..self.sides.len() {
                while let Some((connection, purpose, notice)) = self.sides[side].hub.poll_notice() {
                    match purpose {
                        Purpose::Pair { peer, .. } => self.handle_pair_notice(side, connection, peer, notice),
                        _ => self.handle_brief_notice(connection, purpose, notice),
                    }
                    self.run_actions();
                }
                if let Some(warning) = self.sides[side].hub.poll_warning() {
                    self.push_event(JobEvent::Warning(warning));
                }
            }
            self.run_actions();
            self.go_on_closing();
            for side in &mut self.sides {
                side.hub.flush(&mut side.transport);
            }
            if self.sides.iter().all(|side| side.hub.shared.notices.is_empty()) && !self.can_say_goodbye() {
                return;
            }
        }
    }

    #[inline]
    fn run_actions(&mut self) {
        loop {
            if let Some(action) = self.membership.as_mut().and_then(|membership| membership.overlay.poll_action()) {
                self.run_overlay_action(action);
            } else if let Some(action) = self.rendezvous.poll_action() {
                self.run_join_action(action);
            } else if let Some(membership) = self.membership.as_mut().filter(|m| !m.linked && m.overlay.is_linked()) {
                membership.linked = true;
                self.rendezvous.release();
                self.changes += 1;
            } else {
                return;
            }
        }
    }

    #[inline]
    fn own_deadline(&self) -> Time {
        let overlay = self.membership.as_ref().map_or(Time::NEVER, |membership| membership.overlay.next_deadline());
        let doubt = self.doubts.front().map_or(Time::NEVER, |doubt| doubt.0);
        self.rendezvous.next_deadline().min(overlay).min(doubt).min(self.stage.deadline())
    }

    /// When [`poll`](Job::poll) is next due if nothing arrives.
    pub fn next_deadline(&self) -> Time {
        self.sides.iter().map(|side| side.hub.next_deadline()).fold(self.own_deadline(), Time::min)
    }

    /// Arms the transports' descriptors, and says how long the driver may sleep on them.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        let allowed = self.sides.iter_mut().filter_map(|side| side.transport.prepare_wait()).min();
        sleep_time(self.now(), self.next_deadline(), allowed)
    }

    /// Whether some peer is waiting for this rank, or soon will be: for a send, a handshake or a transfer.
    #[inline]
    pub fn wants_progress(&self) -> bool {
        self.sides.iter().any(|side| side.hub.is_busy())
    }

    /// Whether all that was sent, and has credit, will arrive without further polling.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.sides.iter().all(|side| side.hub.is_flushed())
    }

    /// Grows whenever something has happened that could end a wait.
    #[inline]
    pub fn changes(&self) -> u64 {
        self.sides.iter().map(|side| side.hub.changes()).sum::<u64>() + self.changes
    }

    fn push_event(&mut self, event: JobEvent) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.changes += 1;
    }

    /// The next event. The latest 4,096 are kept.
    #[inline]
    pub fn poll_event(&mut self) -> Option<JobEvent> {
        self.events.pop_front()
    }
}
