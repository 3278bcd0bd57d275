//! A job of any size: the production rendezvous, control links and barrier, over modelled connections.
//!
//! Each process has one processor and one NIC, and does one thing at a time. A connection costs what a real one does:
//! the dial and the accept, hello, welcome and confirmation, and at its end the close and its acknowledgement. All ranks
//! start within 100 ms, in random order, and the first of the eight on a host is its speaker. A link within a host costs
//! as much as any other. The root's accept queue has no limit, and nothing is lost.

mod actions;
mod connections;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use wireup_barrier::{Barrier, Bytes};
use wireup_core::internal::{Advert, Identity, Incarnation};
use wireup_core::transport::Nic;
use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time};
use wireup_job::{
    Channel, ChannelEnd, Claim, Entry, JoinAction, Overlay, OverlayAction, Rendezvous, RendezvousConfig, RootRole,
    Voice,
};

const RANKS_PER_HOST: u32 = 8;
const LATENCY: Duration = Duration::from_micros(50);
/// For each connection, and each message sent or received.
const WORK: Duration = Duration::from_micros(10);
const BITS_PER_NANOSECOND: u64 = 10;
/// The framing and the TCP, IP and Ethernet headers of one message.
const OVERHEAD_BYTES: usize = 100;
const HANDSHAKE_BYTES: usize = 200;
/// How many guests a process serves at once, as it does under a limit of 1,024 descriptors.
const MAX_GUESTS: u32 = 256;
/// From a reset link to the verdict: a dial that is refused, and the grace for the peer to dial instead.
const DETECTION: Duration = Duration::from_micros(300_100);

/// What one process has handled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Messages sent and received.
    pub messages: u64,
    /// Bytes sent and received.
    pub bytes: u64,
    /// The most sockets open at once.
    pub sockets: u32,
}

/// What [`run_scale`] found. Times are simulated.
#[derive(Clone, Copy, Debug)]
pub struct ScaleReport {
    /// Until the last rank had the roster.
    pub joined: Duration,
    /// Until the last rank had left the barrier.
    pub passed: Duration,
    /// The highest of each figure over all processes, up to then.
    pub busiest: Load,
    /// From the deaths until the last survivor knew.
    pub alarmed: Duration,
}

#[derive(Clone)]
enum Body {
    Control(Bytes),
    Signal(u64),
    Close,
}

enum Event {
    Start,
    Timer,
    Syn(usize),
    SynAck(usize),
    Hello(usize),
    Welcome(usize),
    /// A packet, of which the first on a connection carries the confirmation.
    Packet(usize, Vec<Body>),
    CloseAck(usize),
    Gone(u32),
}

/// One end of a connection. Ends `2n` and `2n + 1` belong together, and the even one dials.
#[derive(Default)]
struct End {
    rank: u32,
    /// `None` on a control link.
    channel: Option<Channel>,
    ready: bool,
    closing: bool,
    open: bool,
    guest: bool,
    queued: Vec<Body>,
}

struct Process {
    rendezvous: Option<Rendezvous>,
    overlay: Option<Overlay>,
    barrier: Barrier,
    channels: HashMap<Channel, usize>,
    /// Hellos that came before the roster, and dials that wait to be accepted.
    early: Vec<usize>,
    backlog: VecDeque<usize>,
    guests: u32,
    sockets: u32,
    busy_until: Time,
    sending_until: Time,
    timer: Time,
    load: Load,
    dead: bool,
    passed: bool,
}

struct World {
    size: u32,
    now: Time,
    processes: Vec<Process>,
    ends: Vec<End>,
    pairs: HashMap<(u32, u32), usize>,
    /// By host.
    speakers: HashMap<u32, u32>,
    queue: BinaryHeap<Reverse<(Time, u64, u32)>>,
    events: HashMap<u64, Event>,
    serial: u64,
    /// How many ranks have reached each stage, and when the last did.
    joined: (u32, Time),
    passed: (u32, Time),
    alarmed: (u32, Time),
    blamed: RankSet,
    trouble: Option<String>,
}

/// Takes `size` ranks through the rendezvous and a barrier, and then kills `deaths` of them at once.
pub fn run_scale(size: u32, deaths: u32) -> Result<ScaleReport, String> {
    let (mut rng, mut world) = (Rng::with_seed(size.into()), World::new(size)?);
    (0..size).for_each(|rank| {
        world.schedule(
            rank,
            Time::ZERO + Duration::from_micros(rng.u64(..100_000) * u64::from(rank.min(1))),
            Event::Start,
        )
    });
    world.run("passed the barrier", |world| size - world.passed.0)?;
    let most =
        |figure: fn(&Load) -> u64| world.processes.iter().map(|process| figure(&process.load)).max().unwrap_or(0);
    let busiest = Load {
        messages: most(|load| load.messages),
        bytes: most(|load| load.bytes),
        sockets: most(|load| load.sockets.into()) as u32,
    };

    let (mut dead, died_at) = (RankSet::new(), world.passed.1);
    while dead.len() < deaths.min(size - 1) as usize {
        dead.insert(Rank(rng.u32(..size)));
    }
    dead.iter().for_each(|rank| world.processes[rank.index()].dead = true);
    for end in 0..world.ends.len() {
        let (near, far) = (world.ends[end].rank, world.ends[end ^ 1].rank);
        if world.ends[end].ready && world.ends[end].channel.is_none() && dead.contains(Rank(far)) {
            world.schedule(near, died_at + DETECTION, Event::Gone(far));
        }
    }
    let survivors = if dead.is_empty() { 0 } else { size - dead.len() as u32 };
    world.run("learnt of the deaths", |world| survivors - world.alarmed.0)?;
    if let Some(rank) = world.blamed.iter().find(|&rank| !dead.contains(rank)) {
        return Err(format!("rank {rank} was blamed, and is alive"));
    }
    Ok(ScaleReport {
        joined: world.joined.1 - Time::ZERO,
        passed: died_at - Time::ZERO,
        busiest,
        alarmed: world.alarmed.1 - died_at,
    })
}

fn identity(rank: u32) -> Identity {
    let host = rank / RANKS_PER_HOST;
    let ip = Ipv4Addr::from_bits(0x0A00_0000 + host);
    let nics = vec![Nic::new("eth0", Some((ip.into(), 8)), [&[4][..], &ip.octets(), &[0, 0]].concat())];
    let advert = Advert { network: host.into(), revision: 0, nics };
    Identity { incarnation: Incarnation(u64::from(rank) + 1), host: format!("node{host:06}"), pid: rank, advert }
}

fn config(rank: u32, size: u32, voice: Voice) -> RendezvousConfig {
    let (size_origin, transport, transport_origin) = ("WIREUP_SIZE".into(), "tcp".into(), "the default".into());
    let defaults = wireup_job::JobConfig::new(None, size);
    RendezvousConfig {
        claim: Claim {
            is_encrypted: false,
            rank: Some(Rank(rank)),
            size,
            size_origin,
            transport,
            transport_origin,
            entry: Entry { identity: identity(rank), data: None },
        },
        root_role: RootRole::Bound,
        root_label: "node000000".into(),
        expected_hosts: Arc::default(),
        fanout: defaults.fanout,
        voice,
        page_bits: defaults.page_bits,
        timeout: defaults.endpoint.timeout,
        peer_timeout: defaults.endpoint.peer_timeout,
        seed: u64::from(rank) + 1,
    }
}

impl World {
    fn new(size: u32) -> Result<World, String> {
        let process = |rank| {
            let (barrier, (channels, early, backlog, load)) =
                (Barrier::new(rank, size).map_err(|e| e.to_string())?, Default::default());
            let (busy_until, sending_until, timer) = (Time::ZERO, Time::ZERO, Time::NEVER);
            Ok(Process {
                rendezvous: None,
                overlay: None,
                barrier,
                channels,
                early,
                backlog,
                guests: 0,
                sockets: 0,
                busy_until,
                sending_until,
                timer,
                load,
                dead: false,
                passed: false,
            })
        };
        let processes = (0..size).map(process).collect::<Result<_, String>>()?;
        let (ends, pairs, queue, events, joined, passed, alarmed, blamed) = Default::default();
        Ok(World {
            size,
            now: Time::ZERO,
            processes,
            ends,
            pairs,
            speakers: HashMap::new(),
            queue,
            events,
            serial: 0,
            joined,
            passed,
            alarmed,
            blamed,
            trouble: None,
        })
    }

    fn schedule(&mut self, rank: u32, at: Time, event: Event) {
        self.serial += 1;
        self.events.insert(self.serial, event);
        self.queue.push(Reverse((at, self.serial, rank)));
    }

    /// Runs until no rank is `behind`.
    fn run(&mut self, goal: &str, behind: impl Fn(&World) -> u32) -> Result<(), String> {
        while behind(self) > 0 {
            let Reverse((at, serial, rank)) =
                self.queue.pop().ok_or_else(|| format!("{} ranks never {goal}", behind(self)))?;
            let process = &self.processes[rank as usize];
            if let Some(event) = self.events.remove(&serial).filter(|_| !process.dead) {
                self.now = at.max(process.busy_until);
                self.handle(rank, event);
                self.act(rank);
                self.processes[rank as usize].busy_until = self.now;
            }
            self.trouble.take().map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
