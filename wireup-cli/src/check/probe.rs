//! The measurements of one rank. Each rank tests what comes to it, so between them both directions are tested.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use wireup_group::{Buffer, Error, ErrorKind, Message, Rail, RailInfo, RailState, Rank, RankSet, Request, Tag};

use super::load::Load;
use super::nics::Routing;
use super::report::{BadPeer, BadRail, Link, Report, Timing, Trouble};
use super::session::{Note, PROBE_BYTES, Session, probe_key};
use super::speed::SLOW_MARGIN_US;
use crate::screen;

/// Probes under way at once, not counting those that have stalled.
const WINDOW: usize = 4;
/// Probes under way at once in all, which bounds the memory: 2.3 MiB.
const MAX_PROBES: usize = 32;
/// After this long, a probe or a ping no longer holds up the next.
const STALL: Duration = Duration::from_millis(250);
/// The longest wait for the library to try every pairing of two hosts' NICs.
const SEARCH: Duration = Duration::from_secs(15);
/// How long to go on pinging peers that seem slow.
const SECOND_LOOK: Duration = Duration::from_millis(500);

/// What this rank has found so far.
#[derive(Default)]
pub struct Findings {
    pub links: Vec<Proven>,
    pub bad_rails: Vec<BadRail>,
    pub bad_peers: BTreeMap<Rank, BadPeer>,
    untested: RankSet,
    pub routing: Routing,
    pub timing: Timing,
    pub was_just_starved: bool,
}

/// How long the end that follows may take to dial a rail that the leading end cannot.
const PEERS_DIAL: Duration = Duration::from_secs(2);

/// A rail that has carried a verified message.
pub struct Proven {
    pub peer: Rank,
    pub info: RailInfo,
    pub rtt: Option<Duration>,
    /// Bytes a second.
    pub rate: Option<f64>,
}

impl Proven {
    /// Whether it is shared memory, whose socket names and ring sizes say nothing of the network that is being checked.
    pub fn is_within_host(&self) -> bool {
        self.info.device == "shm"
    }

    pub fn detail(&self) -> Option<&str> {
        self.info.detail.as_deref().filter(|_| !self.is_within_host())
    }
}

struct Probe {
    peer: Rank,
    before: RailInfo,
    tag: Tag,
    request: Request<Message>,
    started: Instant,
}

impl Findings {
    /// Makes every link and lets the search for rails end. A rail that should work then has `rail_wait` to answer.
    pub fn connect(&mut self, session: &mut Session<'_>, rail_wait: Duration) {
        let group = session.group;
        let has_path = |peer| group.rails(peer).iter().any(|rail| rail.state == RailState::Ready);
        let mut requests = match session.distances {
            Some(_) => session.peers().map(|peer| group.post_connect(peer)).collect(),
            None => vec![group.post_connect_all()],
        };
        let mut shown = Instant::now();
        let connected = session.wait(session.after(0.55), |session| {
            if shown.elapsed() > STALL {
                shown = Instant::now();
                let awaited = session.peers().filter(|&peer| !has_path(peer) && group.peer_error(peer).is_none());
                session.progress.set(|| format!("connecting, waiting for {}", awaited.collect::<RankSet>()));
            }
            while let Some(request) = requests.last_mut() {
                match request.test().transpose()? {
                    Err(error) if error.kind() == ErrorKind::Exhausted => return Some(Err(error)),
                    // Any other error is of no use here: each peer has its own.
                    _ => drop(requests.pop()),
                }
            }
            Some(Ok(()))
        });
        if let Some(Err(error)) = connected {
            return group.abort(error.message());
        }
        session.progress.set(|| "connected, waiting for more rails".into());
        let (mut pending, mut searched) = (session.peers().collect::<Vec<_>>(), Instant::now());
        let has_ended = session.wait(session.after(0.4).min(Instant::now() + SEARCH), |_| {
            pending.retain(|&peer| {
                let rails = group.rails(peer);
                let trying = || rails.iter().filter(|rail| rail.state == RailState::Trying);
                if trying().any(is_undialled) {
                    searched = Instant::now();
                }
                let patience = |rail| if self.routing.should_work(rail, &rails) { rail_wait } else { rail_wait / 5 };
                // A rail that refuses our dial may yet come up by the peer's.
                let is_one_way = |rail: &RailInfo| rail.state == RailState::Down && rail.failures == 0 && rail.expected;
                let awaits_peer = searched.elapsed() < PEERS_DIAL && rails.iter().any(is_one_way);
                has_path(peer) && (awaits_peer || trying().any(|rail| searched.elapsed() < patience(rail)))
            });
            pending.is_empty().then_some(())
        });
        if has_ended.is_none() {
            self.untested
                .merge(&pending.into_iter().filter(|&peer| group.rails(peer).iter().any(is_undialled)).collect());
        }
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
        self.untested.merge(&unfinished.chain(peers).collect());
        self.links.sort_by_key(|link| (link.peer, link.info.rail));
        self.find_peers_without_a_path(session);
        ended.unwrap_or(Ok(()))
    }

    /// Notes the rails to `peer` that should be ready and are not, and returns those that are.
    fn ready_rails(&mut self, session: &Session<'_>, peer: Rank) -> Vec<(Rank, RailInfo)> {
        if self.has_failed(session, peer) {
            return Vec::new();
        }
        let rails = session.group.rails(peer);
        let (ready, rest): (Vec<_>, Vec<_>) = rails.iter().partition(|rail| rail.state == RailState::Ready);
        let mut told = HashSet::new();
        for rail in rest {
            // Of a device's many guesses, one says it all.
            if ready.is_empty()
                || self.routing.should_work(rail, &rails) && (told.insert(&rail.device) || rail.expected)
            {
                let broke = if rail.failures > 0 { "its link broke during the check: " } else { "" };
                self.bad_rail(peer, rail, &format!("{broke}{}", rail.problem.as_deref().unwrap_or("no answer")));
            }
        }
        ready.into_iter().map(|rail| (peer, rail.clone())).collect()
    }

    fn arrived(&mut self, session: &Session<'_>, probe: Probe, message: &Message) {
        let Probe { peer, before, tag, .. } = probe;
        let key = probe_key(peer, session.group.rank(), tag);
        if let Err(how) = session.pattern.verify(key, PROBE_BYTES, message.payload()) {
            let reason = format!("a message came damaged over {}: {how}", before.device);
            return self.bad_peer(peer, Trouble::Damaged, reason);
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
        let rounds = (128 / (session.peers.len() + 1)).clamp(1, 5);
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
        suspects.retain(|&peer| !session.shares_network(peer));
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

    /// Whether a message has come from `peer`, and nothing speaks against it.
    pub fn is_sound(&self, peer: Rank) -> bool {
        !self.links_to(peer).is_empty() && !self.bad_peers.contains_key(&peer)
    }

    pub fn has_seen_another_host(&self, session: &Session<'_>) -> bool {
        self.links.iter().any(|link| !session.shares_network(link.peer))
    }

    pub fn report(&mut self, session: &Session<'_>) -> Report {
        for peer in session.peers() {
            self.has_failed(session, peer);
        }
        let mut report = Report {
            timing: self.timing,
            was_just_starved: self.was_just_starved,
            sample: session.distances.is_some().then(|| session.peers().map(|peer| peer.0).collect()),
            bad_rails: self.bad_rails.clone(),
            bad_peers: self.bad_peers.values().cloned().collect(),
            untested: self.untested.len() as u32,
            is_starved: Load::default().is_starved_since(),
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

/// Whether it is a guess that still waits for its turn.
fn is_undialled(rail: &RailInfo) -> bool {
    rail.state == RailState::Trying && !rail.expected && rail.problem.is_none()
}

fn large_message(outcome: &str) -> String {
    format!("it connects, but a message of {} KiB did not {outcome}; compare the MTUs on the path", PROBE_BYTES >> 10)
}

pub fn rail_now(session: &Session<'_>, peer: Rank, rail: Rail) -> Option<RailInfo> {
    session.group.rails(peer).into_iter().find(|info| info.rail == rail)
}

pub fn carried(before: &RailInfo, after: &RailInfo, bytes: usize) -> bool {
    after.bytes_received.saturating_sub(before.bytes_received) >= bytes as u64
}
