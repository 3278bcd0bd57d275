//! A job of any size: the production rendezvous, control links and barrier, over modelled connections.
//!
//! Each process has one processor and one NIC, and does one thing at a time. A connection costs what a real one does:
//! the dial and the accept, hello, welcome and confirmation, and at its end the close and its acknowledgement. All ranks
//! start within 100 ms, in random order. The root's accept queue has no limit, and nothing is lost.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use wireup_barrier::{Barrier, Bytes};
use wireup_core::internal::{
    Advert, Channel, ChannelEnd, Claim, Entry, Identity, Incarnation, JoinAction, Overlay, OverlayAction, Rendezvous,
    RendezvousConfig, RootRole,
};
use wireup_core::transport::Nic;
use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time};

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

fn config(rank: u32, size: u32) -> RendezvousConfig {
    let ip = Ipv4Addr::from_bits(0x0A00_0000 + rank);
    let nics = vec![Nic::new("eth0", Some((ip.into(), 8)), [&[4][..], &ip.octets(), &[0, 0]].concat())];
    let advert = Advert { network: rank.into(), nics };
    let identity =
        Identity { incarnation: Incarnation(u64::from(rank) + 1), host: format!("node{rank:06}"), pid: rank, advert };
    let (size_origin, transport, transport_origin) = ("WIREUP_SIZE".into(), "tcp".into(), "the default".into());
    let defaults = wireup_core::internal::JobConfig::new(None, size);
    RendezvousConfig {
        claim: Claim {
            rank: Some(Rank(rank)),
            size,
            size_origin,
            transport,
            transport_origin,
            entry: Entry { identity, data: None },
        },
        root_role: RootRole::Bound,
        root_label: "node000000".into(),
        expected_hosts: Arc::default(),
        fanout: defaults.fanout,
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

    fn count(&mut self, rank: u32, bytes: usize) {
        self.now = self.now + WORK;
        let load = &mut self.processes[rank as usize].load;
        (load.messages, load.bytes) = (load.messages + 1, load.bytes + (bytes + OVERHEAD_BYTES) as u64);
    }

    /// Sends something of `bytes` from `end`, which its other end gets as `event`.
    fn transmit(&mut self, end: usize, bytes: usize, event: Event) {
        self.count(self.ends[end].rank, bytes);
        let sender = &mut self.processes[self.ends[end].rank as usize];
        sender.sending_until = sender.sending_until.max(self.now)
            + Duration::from_nanos((bytes + OVERHEAD_BYTES) as u64 * 8 / BITS_PER_NANOSECOND);
        let at = sender.sending_until + LATENCY;
        self.schedule(self.ends[end ^ 1].rank, at, event);
    }

    fn flush(&mut self, end: usize) {
        let bodies = std::mem::take(&mut self.ends[end].queued);
        self.transmit(end, size_of_bodies(&bodies), Event::Packet(end ^ 1, bodies));
    }

    fn open_socket(&mut self, end: usize) {
        self.now = self.now + WORK;
        self.ends[end].open = true;
        let process = &mut self.processes[self.ends[end].rank as usize];
        process.sockets += 1;
        process.load.sockets = process.load.sockets.max(process.sockets);
    }

    fn close_socket(&mut self, end: usize) {
        let End { rank, guest, .. } = self.ends[end];
        if std::mem::take(&mut self.ends[end].open) {
            let process = &mut self.processes[rank as usize];
            (process.sockets, process.guests) = (process.sockets - 1, process.guests - u32::from(guest));
            if let Some(waiting) = process.backlog.pop_front() {
                self.handle(rank, Event::Syn(waiting));
            }
        }
    }

    fn connection(&mut self, from: u32, to: u32) -> usize {
        self.ends.extend([from, to].map(|rank| End { rank, ..End::default() }));
        self.ends.len() - 2
    }

    fn dial(&mut self, end: usize) {
        self.open_socket(end);
        self.schedule(self.ends[end ^ 1].rank, self.now + LATENCY, Event::Syn(end ^ 1));
    }

    fn dial_channel(&mut self, rank: u32, to: u32, channel: Channel) {
        let end = self.connection(rank, to);
        (self.ends[end].channel, self.ends[end ^ 1].guest) = (Some(channel), true);
        self.processes[rank as usize].channels.insert(channel, end);
        self.dial(end);
    }

    /// This rank's end of the control link to `peer`. Of each pair one dials, as in a real job.
    fn pair_end(&mut self, rank: u32, peer: u32) -> usize {
        let key =
            if (rank < peer) == (rank ^ peer).count_ones().is_multiple_of(2) { (peer, rank) } else { (rank, peer) };
        let first = self.pairs.get(&key).copied().unwrap_or_else(|| {
            let end = self.connection(key.0, key.1);
            self.pairs.insert(key, end);
            end
        });
        first + usize::from(key.0 != rank)
    }

    fn handle(&mut self, rank: u32, event: Event) {
        let process = &mut self.processes[rank as usize];
        match event {
            Event::Start => process.rendezvous = Some(Rendezvous::new(config(rank, self.size), self.now)),
            Event::Timer => {
                process.timer = Time::NEVER;
                process.rendezvous.iter_mut().for_each(|rendezvous| rendezvous.handle_timeout(self.now));
                process.overlay.iter_mut().for_each(|overlay| overlay.handle_timeout(self.now));
            }
            Event::Syn(end) if self.ends[end].guest && process.guests >= MAX_GUESTS => process.backlog.push_back(end),
            Event::Syn(end) => {
                process.guests += u32::from(self.ends[end].guest);
                self.open_socket(end);
                self.schedule(self.ends[end ^ 1].rank, self.now + LATENCY, Event::SynAck(end ^ 1));
            }
            Event::SynAck(end) => self.transmit(end, HANDSHAKE_BYTES, Event::Hello(end ^ 1)),
            Event::Hello(end) if !self.ends[end].guest && process.overlay.is_none() => process.early.push(end),
            Event::Hello(end) => {
                self.count(rank, HANDSHAKE_BYTES);
                self.transmit(end, HANDSHAKE_BYTES, Event::Welcome(end ^ 1));
            }
            Event::Welcome(end) => {
                self.count(rank, HANDSHAKE_BYTES);
                self.handle_ready(end);
                self.flush(end);
            }
            Event::Packet(end, bodies) => {
                self.count(rank, size_of_bodies(&bodies));
                if !self.ends[end].ready {
                    self.handle_ready(end);
                    if !self.ends[end].queued.is_empty() {
                        self.flush(end);
                    }
                }
                bodies.into_iter().for_each(|body| self.handle_body(end, body));
            }
            Event::CloseAck(end) => {
                self.count(rank, 0);
                self.close_socket(end);
            }
            Event::Gone(peer) => {
                let error = Error::new(ErrorKind::PeerFailed, Phase::Transfer, format!("rank {peer} has died"))
                    .blaming(Rank(peer));
                process.overlay.iter_mut().for_each(|overlay| overlay.handle_failure(error.clone(), false, self.now));
            }
        }
    }

    fn handle_ready(&mut self, end: usize) {
        let (peer, near) = (Rank(self.ends[end ^ 1].rank), &mut self.ends[end]);
        let process = &mut self.processes[near.rank as usize];
        near.ready = true;
        match (&mut process.rendezvous, &mut process.overlay, near.channel) {
            (Some(rendezvous), _, None) if near.guest => {
                process.channels.insert(*near.channel.insert(rendezvous.handle_guest()), end);
            }
            (Some(rendezvous), _, Some(channel)) => rendezvous.handle_ready(channel, self.now),
            (_, Some(overlay), None) => overlay.handle_linked(peer),
            _ => {}
        }
    }

    fn handle_body(&mut self, end: usize, body: Body) {
        let (peer, End { rank, channel, closing, .. }) = (self.ends[end ^ 1].rank, &self.ends[end]);
        let (process, now, closing) = (&mut self.processes[*rank as usize], self.now, *closing);
        let result = match (body, *channel, &mut process.rendezvous, &mut process.overlay) {
            (Body::Signal(number), ..) => process.barrier.handle_signal(peer, number).map_err(|e| e.to_string()),
            (Body::Control(bytes), None, _, Some(overlay)) => {
                overlay.handle_message(Rank(peer), &bytes, now).map_err(|e| e.to_string())
            }
            (Body::Control(bytes), Some(channel), Some(rendezvous), _) => {
                return rendezvous.handle_message(channel, &bytes, now);
            }
            (Body::Close, Some(channel), Some(rendezvous), _) => {
                if process.channels.remove(&channel).is_some() {
                    rendezvous.handle_ended(channel, ChannelEnd::Goodbye, now);
                }
                if !closing {
                    self.transmit(end, 0, Event::CloseAck(end ^ 1));
                }
                return self.close_socket(end);
            }
            _ => Err("a message reached a process that was not ready for it".into()),
        };
        self.trouble = self.trouble.take().or(result.err());
    }

    /// Does all that the state machines of `rank` ask for. What is for one connection leaves in one packet.
    fn act(&mut self, rank: u32) {
        let mut touched: Vec<usize> = Vec::new();
        while let Some(sends) = self.next_action(rank) {
            if let Some((end, body)) = sends {
                if self.ends[end].ready && self.ends[end].queued.is_empty() {
                    touched.push(end);
                }
                self.ends[end].closing |= matches!(body, Body::Close);
                self.ends[end].queued.push(body);
            }
        }
        touched.into_iter().for_each(|end| self.flush(end));
        let process = &mut self.processes[rank as usize];
        if !process.passed && process.barrier.passed() == 1 {
            process.passed = true;
            process.overlay.iter_mut().for_each(|overlay| overlay.handle_finished(1, true, self.now));
            self.passed = (self.passed.0 + 1, self.passed.1.max(self.now));
        }
        let deadlines = process
            .rendezvous
            .iter()
            .map(Rendezvous::next_deadline)
            .chain(process.overlay.iter().map(Overlay::next_deadline));
        if let Some(deadline) = deadlines.min().filter(|&deadline| deadline < process.timer) {
            process.timer = deadline;
            self.schedule(rank, deadline, Event::Timer);
        }
    }

    /// Runs one action, and gives what it sends. `None` if there is no action.
    fn next_action(&mut self, rank: u32) -> Option<Option<(usize, Body)>> {
        let process = &mut self.processes[rank as usize];
        let rendezvous = process.rendezvous.as_mut()?;
        if process.overlay.as_ref().is_some_and(Overlay::is_linked) {
            rendezvous.release();
        }
        if let Some(action) = rendezvous.poll_action() {
            return Some(self.run_join_action(rank, action));
        }
        let Some(action) = process.overlay.as_mut()?.poll_action() else {
            let signal = process.barrier.poll_signal()?;
            return Some(Some((self.pair_end(rank, signal.to), Body::Signal(signal.number))));
        };
        match action {
            OverlayAction::Link { rank: peer, .. } => {
                let end = self.pair_end(rank, peer.0);
                if end.is_multiple_of(2) {
                    self.dial(end);
                }
            }
            OverlayAction::Send(peer, bytes) => return Some(Some((self.pair_end(rank, peer.0), Body::Control(bytes)))),
            OverlayAction::GroupFailed(error, _) => {
                error.blamed().iter().for_each(|rank| _ = self.blamed.insert(rank));
                self.alarmed = (self.alarmed.0 + 1, self.alarmed.1.max(self.now));
            }
            other => self.trouble = Some(format!("rank {rank} was told {other:?}")),
        }
        Some(None)
    }

    fn run_join_action(&mut self, rank: u32, action: JoinAction) -> Option<(usize, Body)> {
        let process = &mut self.processes[rank as usize];
        match action {
            JoinAction::DialRoot(channel) => self.dial_channel(rank, 0, channel),
            JoinAction::Dial(channel, parent) => self.dial_channel(rank, parent.pid, channel),
            JoinAction::Send(channel, bytes) => return Some((*process.channels.get(&channel)?, Body::Control(bytes))),
            JoinAction::Close(channel) => return Some((process.channels.remove(&channel)?, Body::Close)),
            JoinAction::Progress(_) => {}
            JoinAction::Joined(roster, given) => {
                let overlay = process.overlay.insert(Overlay::new(given, roster.size(), FailurePolicy::FailGroup));
                overlay.handle_entered(process.barrier.enter().ok()?, None, self.now);
                self.joined = (self.joined.0 + 1, self.joined.1.max(self.now));
                std::mem::take(&mut process.early)
                    .into_iter()
                    .for_each(|end| self.schedule(rank, self.now, Event::Hello(end)));
            }
            other => self.trouble = Some(format!("rank {rank} was told {other:?}")),
        }
        None
    }
}

fn size_of_bodies(bodies: &[Body]) -> usize {
    bodies.iter().map(|body| 16 + if let Body::Control(bytes) = body { bytes.len() } else { 0 }).sum()
}
