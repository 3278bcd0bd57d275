//! The production [`Endpoint`] and [`Job`] behind the few calls that the programs make.

use std::time::Duration;

use wireup_core::internal::{Job, JobConfig, JobEvent, Lane};
use wireup_core::{
    Address, Buffer, Completion, Config, ConnectionId, Endpoint, Error, Event, FailurePolicy, ListenerId, OpId,
    Payload, RailInfo, Rank, Secret, Tag, Time,
};

use super::wire::{Pace, Wire};

/// What all the processes of one model share.
#[derive(Clone, Copy)]
pub struct Setup {
    pub rails: u8,
    pub pace: Pace,
    pub heartbeats: bool,
    /// The rest is for groups.
    pub size: u32,
    pub fanout: u32,
    pub policy: FailurePolicy,
}

impl Setup {
    fn config(self) -> Config {
        let mut config = Config::default();
        (config.timeout, config.peer_timeout) = (Duration::from_secs(20), Duration::from_secs(10));
        (config.secret, config.heartbeats) = (Some(Secret::new("model")), self.heartbeats);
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
    Job(Box<Job<Wire>>),
}

impl Stack {
    /// An endpoint that knows the address of process 1, whether or not that is still alive.
    pub fn endpoint(setup: Setup, process: u8, host: u8, now: Time) -> Stack {
        let open = |process, host| {
            let wire = Wire::new(process, host, setup.rails, setup.pace, now);
            let mut endpoint = Endpoint::new(wire, setup.config()).expect("the settings are valid");
            (endpoint.listen().expect("it has not closed"), endpoint)
        };
        let (((listener, _), endpoint), ((_, address), _)) = (open(process, host), open(1, 1));
        Stack::Endpoint(Box::new(Single { endpoint, listener, address, connection: None, failure: None }))
    }

    pub fn job(setup: Setup, process: u8, rank: u8, now: Time) -> Stack {
        let mut config = JobConfig::new(Some(Rank(rank.into())), setup.size);
        (config.endpoint, config.fanout, config.policy) = (setup.config(), setup.fanout, setup.policy);
        config.connect_timeout = config.endpoint.timeout;
        let wire = Wire::new(process, rank, setup.rails, setup.pace, now);
        let mut job = Job::new(wire, None, config).expect("the settings are valid");
        job.set_root(vec![vec![0, 0]]);
        Stack::Job(Box::new(job))
    }

    pub fn wire(&mut self) -> &mut Wire {
        match self {
            Stack::Endpoint(single) => single.endpoint.transport_mut(),
            Stack::Job(job) => job.control_mut(),
        }
    }

    pub fn group(&mut self) -> &mut Job<Wire> {
        match self {
            Stack::Endpoint(_) => panic!("the model makes a group's call on an endpoint"),
            Stack::Job(job) => job,
        }
    }

    pub fn poll(&mut self) {
        match self {
            Stack::Endpoint(single) => single.endpoint.poll(),
            Stack::Job(job) => job.poll(),
        }
    }

    pub fn flush(&mut self) {
        match self {
            Stack::Endpoint(single) => single.endpoint.flush(),
            Stack::Job(job) => job.flush(),
        }
    }

    pub fn prepare_wait(&mut self) -> Option<Duration> {
        match self {
            Stack::Endpoint(single) => single.endpoint.prepare_wait(),
            Stack::Job(job) => job.prepare_wait(),
        }
    }

    /// Takes all events, and says whether a rail was lost.
    pub fn take_events(&mut self) -> bool {
        let mut lost = false;
        match self {
            Stack::Endpoint(single) => {
                while let Some(event) = single.endpoint.next_event() {
                    match event {
                        Event::RailDown { .. } => lost = true,
                        Event::Failed { error, .. } => single.failure = Some(error),
                        _ => {}
                    }
                }
            }
            Stack::Job(job) => {
                while let Some(event) = job.poll_event() {
                    lost |= matches!(event, JobEvent::RailDown(..));
                }
            }
        }
        lost
    }

    pub fn connect(&mut self, peer: u8) {
        match self {
            Stack::Endpoint(single) => single.connection = single.endpoint.connect(&single.address).ok(),
            Stack::Job(job) => job.connect(Rank(peer.into())),
        }
    }

    pub fn poll_connect(&self, peer: u8) -> Result<bool, Error> {
        match self {
            Stack::Endpoint(single) => single.endpoint.is_connected(single.connection()),
            Stack::Job(job) => job.poll_connect(Rank(peer.into())),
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
            Stack::Job(job) => (0..super::MAX_RANKS).flat_map(|rank| job.rails(Rank(rank))).collect(),
        }
    }

    pub fn post_send(&mut self, to: u8, tag: Tag, header: &[u8], payload: Payload) -> OpId {
        match self {
            Stack::Endpoint(single) => single.endpoint.post_send_with_header(single.connection(), tag, header, payload),
            Stack::Job(job) => job.post_send(Lane::User, Rank(to.into()), tag, header, payload),
        }
    }

    pub fn post_recv(&mut self, from: u8, tag: Tag, buffer: Buffer) -> OpId {
        match self {
            Stack::Endpoint(single) => single.endpoint.post_recv(single.connection(), tag, Some(buffer)),
            Stack::Job(job) => job.post_recv(Lane::User, Some(Rank(from.into())), tag, Some(buffer), None),
        }
    }

    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        match self {
            Stack::Endpoint(single) => single.endpoint.take(op),
            Stack::Job(job) => job.take(op),
        }
    }

    pub fn close(&mut self) {
        match self {
            Stack::Endpoint(single) => single.endpoint.close(),
            Stack::Job(job) => job.close(),
        }
    }

    pub fn poll_close(&self) -> Option<Result<(), Error>> {
        match self {
            Stack::Endpoint(single) => single.endpoint.is_closed().then(|| single.failure.clone().map_or(Ok(()), Err)),
            Stack::Job(job) => job.poll_close(),
        }
    }
}

impl Single {
    fn connection(&self) -> ConnectionId {
        self.connection.expect("the program has connected or accepted")
    }
}
