//! The measurements of one rank. Each rank tests what comes to it, so between them both directions are tested.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use wireup_group::{Buffer, Error, ErrorKind, Message, Rail, RailInfo, RailState, Rank, RankSet, Request, Tag};

use super::report::{BadPeer, BadRail, Link, Report, Trouble};
use super::session::{MAX_BULK_BYTES, Note, PROBE_BYTES, Session, bulk_buffer, probe_key};
use super::speed::SLOW_MARGIN_US;
use crate::screen;

/// Probes under way at once, not counting those that have stalled.
const WINDOW: usize = 4;
/// Probes under way at once in all, which bounds the memory: 2.3 MiB.
const MAX_PROBES: usize = 32;
/// After this long, a probe or a ping no longer holds up the next.
const STALL: Duration = Duration::from_millis(250);
/// How long to go on pinging peers that seem slow.
const SECOND_LOOK: Duration = Duration::from_millis(500);
/// The number of hosts that each host times, at most.
const TIMED_HOSTS: usize = 4;
/// How long to go on timing one rail.
const TIMING: Duration = Duration::from_millis(150);

/// What this rank has found so far.
#[derive(Default)]
pub struct Findings {
    pub links: Vec<Proven>,
    pub bad_rails: Vec<BadRail>,
    pub bad_peers: BTreeMap<Rank, BadPeer>,
    untested: RankSet,
    networks: BTreeMap<Rank, u64>,
}

/// A rail that has carried a verified message.
pub struct Proven {
    pub peer: Rank,
    pub info: RailInfo,
    pub rtt: Option<Duration>,
    /// Bytes a second.
    pub rate: Option<f64>,
}

struct Probe {
    peer: Rank,
    before: RailInfo,
    tag: Tag,
    request: Request<Message>,
    started: Instant,
}

impl Findings {
    /// Makes every link, and gives the rails that should work until `rail_wait` after that to come up.
    pub fn connect(&mut self, session: &mut Session<'_>, rail_wait: Duration) {
        let group = session.group;
        let is_trying = |rail: &RailInfo| rail.expected && rail.state == RailState::Trying;
        let has_path = |peer| group.rails(peer).iter().any(|rail| rail.state == RailState::Ready);
        let (mut all, mut shown) = (group.post_connect_all(), Instant::now());
        let connected = session.wait(session.after(0.55), |session| {
            if shown.elapsed() > STALL {
                shown = Instant::now();
                let awaited = session.peers().filter(|&peer| !has_path(peer) && group.peer_error(peer).is_none());
                session.progress.set(|| format!("connecting, waiting for {}", awaited.collect::<RankSet>()));
            }
            all.test().transpose()
        });
        // Any other error is of no use here: each peer has its own.
        if let Some(Err(error)) = connected
            && error.kind() == ErrorKind::Exhausted
        {
            return group.abort(error.message());
        }
        session.progress.set(|| "connected, waiting for more rails".into());
        let mut pending = session.peers().peekable();
        session.wait(session.after(0.25).min(Instant::now() + rail_wait), |_| {
            while pending.next_if(|&peer| !has_path(peer) || !group.rails(peer).iter().any(is_trying)).is_some() {}
            pending.peek().is_none().then_some(())
        });
    }

    /// Receives a verified message over each ready rail of each peer, waiting at most `patience` for any one.
    pub fn exchange(&mut self, session: &mut Session<'_>, patience: Duration) -> Result<(), Error> {
        let group = session.group;
        let deadline = session.after(0.6);
        let patience = patience.min(deadline.saturating_duration_since(Instant::now()) * 3 / 4);
        let mut peers = session.peers();
        let (mut rails, mut probes, mut free) = (Vec::new(), Vec::<Probe>::new(), Vec::<Buffer>::new());
        let ended = session.wait(deadline, |session| {
            let mut index = 0;
            while let Some(probe) = probes.get_mut(index) {
                let outcome = probe.request.test().transpose();
                if outcome.is_none() && probe.started.elapsed() < patience {
                    index += 1;
                    continue;
                }
                let probe = probes.swap_remove(index);
                match outcome {
                    Some(Ok(message)) => {
                        self.arrived(session, probe, &message);
                        free.push(message.into_payload());
                    }
                    Some(Err(error)) => self.probe_failed(session, &probe, error.message()),
                    None => {
                        let waited = screen::time(patience.as_secs_f64() * 1e6);
                        self.probe_failed(session, &probe, &large_message(&format!("arrive within {waited}")));
                    }
                }
            }
            while probes.len() < MAX_PROBES && probes.iter().filter(|p| p.started.elapsed() < STALL).count() < WINDOW {
                let Some((peer, before)) = rails.pop() else {
                    let Some(peer) = peers.next() else { break };
                    rails = self.ready_rails(session, peer);
                    continue;
                };
                let buffer = match free.pop().map_or_else(|| group.allocate(PROBE_BYTES), Ok) {
                    Ok(buffer) => buffer,
                    Err(error) => return Some(Err(error)),
                };
                let tag = session.fresh_tag();
                let request = group.post_recv_on(peer, tag, buffer, before.rail);
                session.tell(peer, &Note::Probe { tag: tag.0 });
                probes.push(Probe { peer, before, tag, request, started: Instant::now() });
            }
            session.progress.set(|| {
                let awaited: RankSet = probes.iter().map(|probe| probe.peer).collect();
                format!("verified {}, waiting for {awaited}", screen::count(self.links.len(), "link"))
            });
            probes.is_empty().then_some(Ok(()))
        });
        let unfinished = probes.iter().map(|probe| probe.peer).chain(rails.iter().map(|(peer, _)| *peer));
        self.untested = unfinished.chain(peers).collect();
        self.links.sort_by_key(|link| (link.peer, link.info.rail));
        self.find_peers_without_a_path(session);
        ended.unwrap_or(Ok(()))
    }

    /// Notes the rails to `peer` that should be ready and are not, and returns those that are.
    fn ready_rails(&mut self, session: &Session<'_>, peer: Rank) -> Vec<(Rank, RailInfo)> {
        if self.has_failed(session, peer) {
            return Vec::new();
        }
        let (ready, rest): (Vec<_>, Vec<_>) =
            session.group.rails(peer).into_iter().partition(|rail| rail.state == RailState::Ready);
        for rail in rest.iter().filter(|rail| rail.expected || ready.is_empty()) {
            self.bad_rail(peer, rail, rail.problem.as_deref().unwrap_or("no answer"));
        }
        ready.into_iter().map(|rail| (peer, rail)).collect()
    }

    fn arrived(&mut self, session: &Session<'_>, probe: Probe, message: &Message) {
        let Probe { peer, before, tag, .. } = probe;
        let key = probe_key(peer, session.group.rank(), tag);
        if let Err(how) = session.pattern.verify(key, PROBE_BYTES, message.payload()) {
            let reason = format!("a message came damaged over {}: {how}", before.device);
            return self.bad_peer(peer, Trouble::Damaged, reason);
        }
        if let Ok(network) = message.header().try_into() {
            self.networks.insert(peer, u64::from_le_bytes(network));
        }
        // If the rail failed meanwhile, the message has come by another.
        match rail_now(session, peer, before.rail) {
            Some(info) if carried(&before, &info, PROBE_BYTES) => {
                self.links.push(Proven { peer, info, rtt: None, rate: None });
            }
            _ if self.has_failed(session, peer) => {}
            // A fallback rail is dropped, through no fault, once the devices' first choices are ready.
            None if !before.expected => {}
            now => {
                let cause = now.and_then(|info| info.problem).map(|problem| format!(" ({problem})"));
                self.bad_rail(peer, &before, &large_message(&format!("cross it{}", cause.unwrap_or_default())));
            }
        }
    }

    fn probe_failed(&mut self, session: &Session<'_>, probe: &Probe, problem: &str) {
        if !self.has_failed(session, probe.peer) {
            self.bad_rail(probe.peer, &probe.before, problem);
        }
    }

    fn find_peers_without_a_path(&mut self, session: &Session<'_>) {
        for peer in session.peers() {
            if self.links_to(peer).is_empty() && !self.untested.contains(peer) && !self.has_failed(session, peer) {
                let rails = self.bad_rails.iter().filter(|bad| bad.peer == peer.0);
                let reasons: Vec<_> =
                    rails.map(|bad| format!("{} to {}: {}", bad.device, bad.peer_address, bad.problem)).collect();
                let reason = if reasons.is_empty() { "no answer".into() } else { reasons.join("; ") };
                self.bad_peer(peer, Trouble::NoPath, reason);
            }
        }
    }

    /// Pings one peer at a time, so that this rank's own traffic is not in the way.
    pub fn measure_latency(&mut self, session: &mut Session<'_>) {
        session.progress.set(|| "measuring latency".into());
        let deadline = session.after(0.3);
        let rounds = (128 / session.group.size()).clamp(1, 5);
        let mut late = BTreeMap::new();
        for peer in (0..rounds).flat_map(|_| session.peers()).collect::<Vec<_>>() {
            if self.links_to(peer).is_empty() || late.contains_key(&peer) || self.bad_peers.contains_key(&peer) {
                continue;
            }
            let mut ping = session.group.post_ping(peer);
            match session.finish(&mut ping, deadline.min(Instant::now() + STALL)) {
                Some(rails) => self.answered(peer, rails.unwrap_or_default()),
                None => drop(late.insert(peer, ping)),
            }
        }
        // A long round trip to another host will be reported, so make sure that it is not just a busy processor.
        let until = deadline.min(Instant::now() + SECOND_LOOK);
        let is_long = |link: &Proven| link.rtt > Some(Duration::from_secs_f32(SLOW_MARGIN_US / 1e6));
        let mut suspects: Vec<Rank> = session.peers().filter(|peer| !late.contains_key(peer)).collect();
        suspects.retain(|peer| self.networks.get(peer) != Some(&session.network));
        for _ in 0..50 {
            suspects.retain(|&peer| Instant::now() < until && self.links[self.links_to(peer)].iter().any(is_long));
            for &peer in suspects.iter().take_while(|_| Instant::now() < until) {
                let rails = session.finish(&mut session.group.post_ping(peer), until);
                self.answered(peer, rails.and_then(Result::ok).unwrap_or_default());
            }
        }
        let deadline = deadline.min(Instant::now() + Duration::from_secs(30));
        for (peer, mut ping) in late {
            let rails = session.finish(&mut ping, deadline).and_then(Result::ok);
            self.answered(peer, rails.unwrap_or_else(|| session.group.rails(peer)));
        }
    }

    fn answered(&mut self, peer: Rank, rails: Vec<RailInfo>) {
        let range = self.links_to(peer);
        for link in &mut self.links[range] {
            let rtt = rails.iter().find(|rail| rail.rail == link.info.rail).and_then(|rail| rail.rtt);
            link.rtt = link.rtt.into_iter().chain(rtt).min();
        }
    }

    /// Times each rail from a few other hosts. One rank acts for each host, and it sends to one rank and receives
    /// from one at a time, so no two measurements share an interface in the same direction.
    pub fn measure_bandwidth(&mut self, session: &mut Session<'_>) -> Result<(), Error> {
        session.progress.set(|| "measuring bandwidth".into());
        let deadline = session.after(0.7);
        for peer in self.peers_to_time(session) {
            let tag = session.fresh_tag();
            let mut turn = session.group.post_recv(peer, tag, None);
            session.tell(peer, &Note::Reserve { tag: tag.0 });
            if let Some(Ok(_)) = session.finish(&mut turn, deadline) {
                for index in self.links_to(peer) {
                    self.links[index].rate = time_rail(session, peer, self.links[index].info.rail, deadline)?;
                }
            }
            session.tell(peer, &Note::Release);
        }
        Ok(())
    }

    fn peers_to_time(&self, session: &Session<'_>) -> Vec<Rank> {
        let me = session.group.rank();
        let mut networks = self.networks.clone();
        networks.insert(me, session.network);
        let mut seen = HashSet::new();
        let mut actors: Vec<Rank> = networks.keys().copied().filter(|rank| seen.insert(networks[rank])).collect();
        if actors.len() == 1 {
            actors = networks.into_keys().take(2).collect();
        }
        let Some(place) = actors.iter().position(|&actor| actor == me) else { return Vec::new() };
        let others = actors.len() - 1;
        let timed = others.min(TIMED_HOSTS);
        // Spread over the job, so that some paths leave the rack.
        (0..timed).map(|i| actors[(place + 1 + i * others / timed) % actors.len()]).collect()
    }

    pub fn report(&mut self, session: &Session<'_>) -> Report {
        for peer in session.peers() {
            self.has_failed(session, peer);
        }
        let mut report = Report {
            network: session.network,
            bad_rails: self.bad_rails.clone(),
            bad_peers: self.bad_peers.values().cloned().collect(),
            untested: self.untested.len() as u32,
            is_starved: is_starved().unwrap_or(false),
            ..Report::default()
        };
        for Proven { peer, info, rtt, rate } in &self.links {
            let (device, peer_device) = (report.intern(&info.device), report.intern(&info.peer_device));
            let (rtt_us, rate) = (rtt.map(|rtt| rtt.as_secs_f32() * 1e6), rate.map(|rate| rate as f32));
            report.links.push(Link { peer: peer.0, device, peer_device, rtt_us, rate });
        }
        report
    }

    /// Where in the sorted `links` those to `peer` are.
    pub fn links_to(&self, peer: Rank) -> std::ops::Range<usize> {
        self.links.partition_point(|link| link.peer < peer)..self.links.partition_point(|link| link.peer <= peer)
    }

    /// Whether the library has given up on `peer`. If so, this notes why.
    fn has_failed(&mut self, session: &Session<'_>, peer: Rank) -> bool {
        let Some(error) = session.group.peer_error(peer) else { return false };
        let trouble = match error.kind() {
            ErrorKind::PeerFailed => Trouble::Dead,
            ErrorKind::PeerLeft => Trouble::Left,
            _ => Trouble::NoPath,
        };
        self.bad_peer(peer, trouble, error.to_string());
        true
    }

    fn bad_peer(&mut self, peer: Rank, trouble: Trouble, reason: String) {
        if self.bad_peers.get(&peer).is_none_or(|known| trouble < known.trouble) {
            self.bad_peers.insert(peer, BadPeer { peer: peer.0, trouble, reason });
        }
    }

    fn bad_rail(&mut self, peer: Rank, rail: &RailInfo, problem: &str) {
        self.bad_rails.push(BadRail {
            peer: peer.0,
            device: rail.device.clone(),
            peer_device: rail.peer_device.clone(),
            peer_address: rail.peer_address.clone(),
            problem: problem.to_owned(),
        });
    }
}

fn large_message(outcome: &str) -> String {
    format!("it connects, but a message of {} KiB did not {outcome}; compare the MTUs on the path", PROBE_BYTES >> 10)
}

fn rail_now(session: &Session<'_>, peer: Rank, rail: Rail) -> Option<RailInfo> {
    session.group.rails(peer).into_iter().find(|info| info.rail == rail)
}

fn carried(before: &RailInfo, after: &RailInfo, bytes: usize) -> bool {
    after.bytes_received.saturating_sub(before.bytes_received) >= bytes as u64
}

/// Bytes a second. Messages grow until one takes long enough, so a slow link costs little more time than a fast one.
fn time_rail(session: &mut Session<'_>, peer: Rank, rail: Rail, deadline: Instant) -> Result<Option<f64>, Error> {
    let mut buffer = bulk_buffer(session.group)?;
    let (begun, mut bytes, mut rate) = (Instant::now(), MAX_BULK_BYTES / 16, None::<f64>);
    for round in 0..16 {
        // The time to fault the pages in is not the link's.
        buffer.set_len(bytes);
        buffer.fill(1);
        let (before, tag, start) = (rail_now(session, peer, rail), session.fresh_tag(), Instant::now());
        let mut request = session.group.post_recv_on(peer, tag, buffer, rail);
        session.tell(peer, &Note::Bulk { tag: tag.0, bytes });
        let Some(Ok(message)) = session.finish(&mut request, deadline) else { break };
        let took = start.elapsed();
        if !before.zip(rail_now(session, peer, rail)).is_some_and(|(before, after)| carried(&before, &after, bytes)) {
            break;
        }
        let this = bytes as f64 / took.as_secs_f64();
        // A busy processor can only make a link look slower than it is.
        rate = Some(rate.map_or(this, |best| best.max(this)));
        buffer = message.into_payload();
        if round > 0 && begun.elapsed() > TIMING {
            break;
        }
        if took < TIMING / 4 {
            bytes = MAX_BULK_BYTES.min(bytes * 4);
        }
    }
    Ok(rate)
}

/// Whether this thread has spent a good part of its life runnable but not running.
fn is_starved() -> Option<bool> {
    let stat = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    let mut times = stat.split(' ').map(|nanos| nanos.parse().ok().map(Duration::from_nanos));
    let (ran, queued) = (times.next()??, times.next()??);
    Some(queued > Duration::from_millis(10) && queued > ran / 2)
}
