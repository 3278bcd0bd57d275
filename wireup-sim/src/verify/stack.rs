//! The production [`Endpoint`] and `Job` behind the few calls that the programs make.

use std::time::Duration;

use wireup_core::{
    Address, Buffer, Completion, Config, ConnectionId, Endpoint, Error, Event, FailurePolicy, ListenerId, OpId,
    Payload, RailInfo, Rank, Secret, Tag, Time,
};
use wireup_job::{JobConfig, JobEvent};

use super::joiner::voice;
use super::view::MAX_RANKS;
use super::wire::{DATA_RAIL, Memory, Pace, Wire};
use crate::member::Member;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Hash)]
pub enum Foreign {
    Secret,
    Job,
    Attempt,
}

/// The settings of one process.
#[derive(Clone, Copy, Hash)]
pub struct Setup {
    pub rails: u8,
    pub pace: Pace,
    pub memory: Memory,
    pub heartbeats: bool,
    /// Whether the budgets leave nothing but each connection's floor, and one copy for each peer.
    pub tight: bool,
    /// Which of its secret, job and attempt differs from everyone else's.
    pub foreign: Option<Foreign>,
    /// The rest is for groups.
    pub size: u32,
    pub fanout: u32,
    pub policy: FailurePolicy,
    /// Whether it takes the fast paths, as a caller that spins does.
    pub spins: bool,
    /// Whether messages have a transport of their own, with one rail.
    pub two_transports: bool,
    /// Whether it tries to close together with the others, as the ranks of a large group do.
    pub together: bool,
    /// Whether it gives a connection less time than the peer timeout.
    pub impatient: bool,
    /// The rank that takes the others' claims to the root.
    pub speaker: Option<u8>,
}

impl Setup {
    fn config(self) -> Config {
        let mut config = Config::default();
        (config.timeout, config.peer_timeout) = (Duration::from_secs(20), PEER_TIMEOUT);
        (config.secret, config.heartbeats) = (Some(Secret::new("model")), self.heartbeats);
        match self.foreign {
            Some(Foreign::Secret) => config.secret = Some(Secret::new("another")),
            Some(Foreign::Job) => config.job = "another".into(),
            Some(Foreign::Attempt) => config.attempt = "another".into(),
            None => {}
        }
        if self.tight {
            (config.budget_bytes, config.copy_budget_bytes) = (8 << 10, 0);
        }
        config
    }
}

/// An endpoint with one listener and at most one connection.
#[derive(Clone, Hash)]
pub struct Single {
    endpoint: Endpoint<Wire>,
    listener: ListenerId,
    address: Address,
    connection: Option<ConnectionId>,
    failure: Option<Error>,
}

#[derive(Clone, Hash)]
pub enum Stack {
    Endpoint(Box<Single>),
    Job(Box<Member<Wire>>),
}

impl Stack {
    /// An endpoint that knows the address of process 1, whether or not that is still alive.
    pub fn endpoint(setup: Setup, process: u8, host: u8, now: Time) -> Stack {
        let open = |process, host| {
            let wire = Wire::new(process, host, 0..setup.rails, setup.pace, now).with(setup.memory);
            let mut endpoint = Endpoint::new(wire, setup.config()).expect("the settings are valid");
            (endpoint.listen().expect("it has not closed"), endpoint)
        };
        let (((listener, _), endpoint), ((_, address), _)) = (open(process, host), open(1, 1));
        Stack::Endpoint(Box::new(Single { endpoint, listener, address, connection: None, failure: None }))
    }

    pub fn job(setup: Setup, process: u8, rank: u8, now: Time) -> Stack {
        let mut config = JobConfig::new(Some(Rank(rank.into())), setup.size);
        (config.endpoint, config.fanout, config.policy) = (setup.config(), setup.fanout, setup.policy);
        config.connect_timeout = if setup.impatient { PEER_TIMEOUT / 2 } else { config.endpoint.timeout };
        config.voice = voice(rank, setup.speaker);
        config.together_from = if setup.together { 0 } else { u32::MAX };
        let wire = Wire::new(process, rank, 0..setup.rails, setup.pace, now).with(setup.memory);
        let data = setup.two_transports.then(|| Wire::new(process, rank, DATA_RAIL..DATA_RAIL + 1, setup.pace, now));
        Stack::Job(Box::new(Member::new(wire, data, config, vec![0, 0])))
    }

    pub fn wire(&mut self) -> &mut Wire {
        match self {
            Stack::Endpoint(single) => single.endpoint.transport_mut(),
            Stack::Job(member) => member.job.control_mut(),
        }
    }

    pub fn each_wire(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        visit(self.wire());
        if let Stack::Job(member) = self {
            member.job.data_mut().map(visit);
        }
    }

    /// Why the group has failed, or the endpoint's connection.
    pub fn failure(&self) -> Option<&Error> {
        match self {
            Stack::Endpoint(single) => single.failure.as_ref(),
            Stack::Job(member) => member.job.failure(),
        }
    }

    pub fn cancel(&mut self, op: OpId) -> bool {
        match self {
            Stack::Endpoint(single) => single.endpoint.cancel(op),
            Stack::Job(member) => member.job.cancel(op),
        }
    }

    pub fn group(&mut self) -> &mut Member<Wire> {
        match self {
            Stack::Endpoint(_) => panic!("the model makes a group's call on an endpoint"),
            Stack::Job(member) => member,
        }
    }

    pub fn poll(&mut self, hot: bool) {
        match self {
            Stack::Endpoint(single) => single.endpoint.poll(),
            Stack::Job(member) => member.poll(hot),
        }
    }

    pub fn flush(&mut self) {
        match self {
            Stack::Endpoint(single) => single.endpoint.flush(),
            Stack::Job(member) => member.flush(),
        }
    }

    pub fn prepare_wait(&mut self) -> Option<Duration> {
        match self {
            Stack::Endpoint(single) => single.endpoint.prepare_wait(),
            Stack::Job(member) => member.job.prepare_wait(),
        }
    }

    /// Takes all events. Says whether a rail was lost, and gives the errors.
    pub fn take_events(&mut self) -> (bool, Vec<Error>) {
        let (mut lost, mut errors) = (false, Vec::new());
        match self {
            Stack::Endpoint(single) => {
                while let Some(event) = single.endpoint.next_event() {
                    match event {
                        Event::RailDown { .. } => lost = true,
                        Event::Failed { error, .. } => errors.push(single.failure.insert(error).clone()),
                        _ => {}
                    }
                }
            }
            Stack::Job(member) => {
                while let Some(event) = member.job.poll_event() {
                    match event {
                        JobEvent::RailDown(..) => lost = true,
                        JobEvent::PeerFailed(error) | JobEvent::GroupFailed(error) => errors.push(error),
                        _ => {}
                    }
                }
            }
        }
        (lost, errors)
    }

    pub fn connect(&mut self, peer: u8) {
        match self {
            Stack::Endpoint(single) => single.connection = single.endpoint.connect(&single.address).ok(),
            Stack::Job(member) => member.job.connect(Rank(peer.into())),
        }
    }

    pub fn poll_connect(&self, peer: u8) -> Result<bool, Error> {
        match self {
            Stack::Endpoint(single) => single.endpoint.is_connected(single.connection()),
            Stack::Job(member) => member.job.poll_connect(Rank(peer.into())),
        }
    }

    /// Whether the listener yields a connection.
    pub fn accept(&mut self) -> bool {
        let Stack::Endpoint(single) = self else { return false };
        let accepted = single.endpoint.accept(single.listener).ok().flatten();
        single.connection = single.connection.or(accepted);
        accepted.is_some()
    }

    pub fn rails(&self) -> Vec<RailInfo> {
        match self {
            Stack::Endpoint(single) => single.connection.map(|id| single.endpoint.rails(id)).unwrap_or_default(),
            Stack::Job(member) => (0..MAX_RANKS as u32).flat_map(|rank| member.job.rails(Rank(rank))).collect(),
        }
    }

    pub fn post_send(&mut self, to: u8, tag: Tag, header: &[u8], payload: Payload) -> OpId {
        match self {
            Stack::Endpoint(single) => single.endpoint.post_send_with_header(single.connection(), tag, header, payload),
            Stack::Job(member) => member.post_send(Rank(to.into()), tag, header, payload),
        }
    }

    pub fn post_recv(&mut self, from: u8, tag: Tag, buffer: Option<Buffer>) -> OpId {
        match self {
            Stack::Endpoint(single) => single.endpoint.post_recv(single.connection(), tag, buffer),
            Stack::Job(member) => member.post_recv(Some(Rank(from.into())), tag, buffer),
        }
    }

    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        match self {
            Stack::Endpoint(single) => single.endpoint.take(op),
            Stack::Job(member) => member.job.take(op),
        }
    }

    pub fn close(&mut self) {
        match self {
            Stack::Endpoint(single) => single.endpoint.close(),
            Stack::Job(member) => member.close(),
        }
    }

    pub fn poll_close(&self) -> Option<Result<(), Error>> {
        match self {
            Stack::Endpoint(single) => single.endpoint.is_closed().then(|| single.failure.clone().map_or(Ok(()), Err)),
            Stack::Job(member) => member.job.poll_close(),
        }
    }
}

impl Single {
    fn connection(&self) -> ConnectionId {
        self.connection.expect("the program has connected or accepted")
    }
}
