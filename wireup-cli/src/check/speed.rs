//! Latency and throughput by host and rail, and the links that stand out. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::hosts::{Cause, Hosts, Witness, explain};
use super::report::Link;
use super::verdict::{Interface, describe, example, shorten};
use crate::screen;

/// A round trip is slow if it is this many times its rail's median, and also longer by [`SLOW_MARGIN_US`], which a
/// busy processor alone seldom adds to the best of several pings.
const SLOW_FACTOR: f32 = 5.0;
pub const SLOW_MARGIN_US: f32 = 1000.0;
/// A link is slow if its rail's upper quartile is this many times its rate.
const NARROW_FACTOR: f32 = 3.0;

/// What was measured on the devices of one name.
#[derive(Default)]
pub struct RailSpeed {
    /// For each host with such a device, the shortest round trip to each host in microseconds, or infinity.
    pub rtts: BTreeMap<usize, Vec<f32>>,
    /// The pairs of hosts between which it does not work.
    pub broken: BTreeSet<(usize, usize)>,
    /// Of the round trips between hosts, or within the only one: the least, the median and the greatest.
    pub rtt_range: Option<[f32; 3]>,
    /// In rising order.
    pub rates: Vec<f32>,
}

pub struct Speeds<'a> {
    pub rails: BTreeMap<&'a str, RailSpeed>,
    /// How many links were verified, counting both directions of one as one.
    pub links: usize,
    pub slow: Vec<String>,
    /// Hosts with a rank that was short of processor time. That alone can make a link to one of them look slow.
    pub busy: BTreeSet<usize>,
}

impl RailSpeed {
    pub fn is_slow(&self, rtt: f32) -> bool {
        self.rtt_range.is_some_and(|[_, median, _]| rtt > median * SLOW_FACTOR && rtt > median + SLOW_MARGIN_US)
    }

    /// What a sound link achieves. It is above the median, which one bad host in three would drag down.
    pub fn usual_rate(&self) -> Option<f32> {
        self.rates.get(self.rates.len() * 3 / 4).copied()
    }
}

impl<'a> Speeds<'a> {
    pub fn new(witnesses: &'a [Witness], hosts: &Hosts) -> Speeds<'a> {
        let mut rails = BTreeMap::<&str, RailSpeed>::new();
        let mut local = BTreeMap::<&str, Vec<f32>>::new();
        for (near, far, link) in links(witnesses, hosts) {
            for ((from, device), (to, _)) in [(near, far), (far, near)] {
                let rail = rails.entry(device).or_default();
                let row = rail.rtts.entry(from).or_insert_with(|| vec![f32::INFINITY; hosts.all.len()]);
                row[to] = row[to].min(link.rtt_us.unwrap_or(f32::INFINITY));
            }
            rails.entry(far.1).or_default().rates.extend(link.rate);
            if hosts.all.len() == 1 {
                local.entry(near.1).or_default().extend(link.rtt_us);
            }
        }
        for (rank, report) in (0..).zip(witnesses).filter_map(|(rank, w)| Some((rank, w.report.as_ref()?))) {
            let near = hosts.of(rank);
            for bad in &report.bad_rails {
                let far = hosts.of(bad.peer);
                rails.entry(&bad.device).or_default().broken.insert((near, far));
                rails.entry(&bad.peer_device).or_default().broken.insert((far, near));
            }
            for far in report.bad_peers.iter().map(|bad| hosts.of(bad.peer)) {
                rails.values_mut().for_each(|rail| rail.broken.extend([(near, far), (far, near)]));
            }
        }
        for (device, rail) in &mut rails {
            let between = rail.rtts.iter().flat_map(|(&from, row)| row[..from].iter().chain(&row[from + 1..]));
            let mut rtts = local.remove(device).unwrap_or_else(|| between.copied().collect());
            rtts.retain(|rtt| rtt.is_finite());
            rtts.sort_unstable_by(f32::total_cmp);
            rail.rtt_range = rtts.len().checked_sub(1).map(|last| [0, last / 2, last].map(|index| rtts[index]));
            rail.rates.sort_unstable_by(f32::total_cmp);
        }
        let is_starved = |witness: &Witness| witness.report.as_ref().is_some_and(|report| report.is_starved);
        let busy = (0..).zip(witnesses).filter(|(_, w)| is_starved(w)).map(|(rank, _)| hosts.of(rank)).collect();
        let mut speeds = Speeds { rails, busy, links: links(witnesses, hosts).count() / 2, slow: Vec::new() };
        if hosts.all.len() > 1 {
            speeds.find_narrow_links(witnesses, hosts);
            speeds.find_long_links(witnesses, hosts);
        }
        shorten(&mut speeds.slow);
        speeds
    }

    fn is_busy(&self, a: &Interface<'_>, b: &Interface<'_>) -> bool {
        self.busy.contains(&a.0) || self.busy.contains(&b.0)
    }

    fn find_long_links(&mut self, witnesses: &'a [Witness], hosts: &Hosts) {
        let mut long = BTreeMap::new();
        for (near, far, _) in
            links(witnesses, hosts).filter(|(near, far, _)| near.0 != far.0 && !self.is_busy(near, far))
        {
            let rail = &self.rails[near.1];
            let rtt = rail.rtts[&near.0][far.0];
            if let Some([_, median, _]) = rail.rtt_range.filter(|_| rtt.is_finite() && rail.is_slow(rtt)) {
                long.extend([((near, far), [rtt, median]), ((far, near), [rtt, median])]);
            }
        }
        for cause in explain(long.keys().copied(), hosts.all.len() - 1) {
            let Some(times) = long.get(&example(&cause, |a, b| long.contains_key(&(a, b)))) else { continue };
            let [rtt, median] = times.map(|time| screen::time(time.into()));
            self.slow.push(format!("{}: a round trip takes {rtt}, against {median}", describe(hosts, &cause, "slow")));
        }
    }

    /// Only a few paths of each interface are timed, so one is named if all that it sent, or received, was slow.
    fn find_narrow_links(&mut self, witnesses: &'a [Witness], hosts: &Hosts) {
        let timed = links(witnesses, hosts).filter_map(|(to, from, link)| Some((from, to, link.rate?)));
        let mut timed: Vec<_> = timed.collect();
        // With two hosts, a link that is slow both ways has only the other rails to be held against.
        let fastest = self.rails.values().filter_map(RailSpeed::usual_rate).fold(0.0, f32::max);
        let usual = |device| self.rails[device].usual_rate().filter(|_| hosts.all.len() > 2).unwrap_or(fastest);
        let is_narrow = |device, rate: f32| rate * NARROW_FACTOR < usual(device);
        let against = |device, rate: f32| {
            format!("{}, against {}", screen::rate(rate.into()), screen::rate(usual(device).into()))
        };
        let mut slow = Vec::new();
        for (sends, verb) in [(true, "sends"), (false, "receives")] {
            let mut best = BTreeMap::<Interface<'_>, (f32, usize)>::new();
            for &(from, to, rate) in &timed {
                let (most, paths) = best.entry(if sends { from } else { to }).or_default();
                (*most, *paths) = (most.max(rate), *paths + 1);
            }
            best.retain(|(_, device), (rate, paths)| is_narrow(*device, *rate) && (sends || *paths > 1));
            for (&(host, device), &(rate, _)) in &best {
                slow.push(format!("{device} of {} {verb} at {}", hosts.name(host), against(device, rate)));
            }
            timed.retain(|(from, to, _)| !best.contains_key(if sends { from } else { to }));
        }
        timed.retain(|(from, to, _)| !self.is_busy(from, to));
        for (from, to, rate) in timed.into_iter().filter(|&(from, _, rate)| is_narrow(from.1, rate)) {
            slow.push(format!("{}: {}", describe(hosts, &Cause::Link(from, to), "slow"), against(from.1, rate)));
        }
        self.slow.extend(slow);
    }
}

/// Every verified link, with the interface that received and the one that sent.
fn links<'a>(
    witnesses: &'a [Witness],
    hosts: &Hosts,
) -> impl Iterator<Item = (Interface<'a>, Interface<'a>, &'a Link)> {
    let reports = (0..).zip(witnesses).filter_map(|(rank, witness)| Some((rank, witness.report.as_ref()?)));
    reports.flat_map(move |(rank, report)| {
        report.links.iter().map(move |link| {
            ((hosts.of(rank), report.device(link.device)), (hosts.of(link.peer), report.device(link.peer_device)), link)
        })
    })
}
