//! Throughput by interface, and the interfaces that fall short. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::hosts::{Hosts, Interface, Witness, links};
use super::report::Timing;
use crate::screen;

/// An interface is narrow if the usual one on its rail is this many times as fast, as it is beside one at half speed.
const NARROW_FACTOR: f32 = 1.6;
/// The same for one path, which other traffic may share, and for a rail that is held against another.
pub const PATH_FACTOR: f32 = 3.0;

/// One timed path: who sent, who received, and bytes a second.
pub type Timed<'a> = (Interface<'a>, Interface<'a>, f32);

/// An interface that was below some limit on every path that it sent on, or received on.
pub struct Narrow<'a> {
    pub interface: Interface<'a>,
    sends: bool,
    pub rate: f32,
}

impl Narrow<'_> {
    /// `rail1 of host b (rank 1) sends at 90 Mbit/s`.
    pub fn describe(&self, hosts: &Hosts) -> String {
        let ((host, device), verb) = (self.interface, if self.sends { "sends" } else { "receives" });
        format!("{device} of {} {verb} at {}", hosts.name(host), screen::rate(self.rate.into()))
    }
}

pub struct Rates<'a> {
    pub timed: Vec<Timed<'a>>,
    /// For each rail, what its interfaces send at best, in rising order.
    bests: BTreeMap<&'a str, Vec<f32>>,
    /// Hosts that were short of processor time whenever they were timed.
    pub starved: BTreeSet<usize>,
    /// With two hosts, a link that is slow both ways has only the other rails to be held against.
    is_pair: bool,
}

impl<'a> Rates<'a> {
    pub fn new(witnesses: &'a [Witness], hosts: &Hosts) -> Rates<'a> {
        let timed = links(witnesses, hosts).filter_map(|(to, from, link)| Some((from, to, link.rate?)));
        let (timed, mut bests) = (timed.collect::<Vec<_>>(), BTreeMap::<_, Vec<_>>::new());
        for ((_, device), (rate, _)) in best(&timed, true) {
            bests.entry(device).or_default().push(rate);
        }
        bests.values_mut().for_each(|rates| rates.sort_unstable_by(f32::total_cmp));
        let was_starved = |it: &Witness| it.report.as_ref().is_some_and(|report| report.timing == Timing::Starved);
        let starved = (0..).zip(witnesses).filter(|(_, it)| was_starved(it)).map(|(rank, _)| hosts.of(rank)).collect();
        Rates { timed, bests, starved, is_pair: hosts.all.len() <= 2 }
    }

    /// What a sound interface achieves. It is above the median, which one bad host in three would drag down.
    pub fn usual(&self, device: &str) -> f32 {
        self.bests.get(device).map_or(0.0, |rates| rates[rates.len() * 3 / 4])
    }

    /// Under what rate an interface of that name is narrow, and what it is held against.
    pub fn limit(&self, device: &str) -> (f32, f32) {
        let fastest = self.bests.keys().filter(|_| self.is_pair).map(|device| self.usual(device)).fold(0.0, f32::max);
        let usual = self.usual(device);
        let (of_own, of_other) = ((usual / NARROW_FACTOR, usual), (fastest / PATH_FACTOR, fastest));
        if of_other.0 > of_own.0 { of_other } else { of_own }
    }

    /// The interfaces that are under `limit`, and the paths that those do not account for.
    ///
    /// A slow receiver makes its senders look slow, and the other way round, so the best path of each is what counts.
    pub fn under(&self, limit: impl Fn(&str) -> f32) -> (Vec<Narrow<'a>>, Vec<Timed<'a>>) {
        let (mut timed, mut found) = (self.timed.clone(), Vec::new());
        for sends in [true, false] {
            let mut all = best(&timed, sends);
            all.retain(|(_, device), (rate, paths)| *rate < limit(device) && (sends || *paths > 1));
            found.extend(all.iter().map(|(&interface, &(rate, _))| Narrow { interface, sends, rate }));
            timed.retain(|(from, to, _)| !all.contains_key(if sends { from } else { to }));
        }
        (found, timed)
    }

    /// The hosts that are worth timing again, the slowest first. Busy processors may have held back most of a rail,
    /// so a host that had them is held against the very best.
    pub fn doubtful(&self, least: f32) -> Vec<usize> {
        let mut shares = BTreeMap::<usize, f32>::new();
        for ((host, device), (rate, _)) in [true, false].into_iter().flat_map(|sends| best(&self.timed, sends)) {
            let top = self.bests.get(device).and_then(|rates| rates.last()).filter(|_| self.starved.contains(&host));
            let share = rate / self.limit(device).0.max(least).max(top.map_or(0.0, |top| top / NARROW_FACTOR));
            if share < 1.0 {
                shares.entry(host).and_modify(|worst| *worst = worst.min(share)).or_insert(share);
            }
        }
        let mut hosts: Vec<_> = shares.keys().copied().collect();
        hosts.sort_by(|a, b| shares[a].total_cmp(&shares[b]));
        hosts
    }
}

/// The best rate at which each interface sends, or receives, and on how many paths it was timed.
pub fn best<'a>(timed: &[Timed<'a>], sends: bool) -> BTreeMap<Interface<'a>, (f32, usize)> {
    let mut best = BTreeMap::<Interface<'_>, (f32, usize)>::new();
    for &(from, to, rate) in timed {
        let (most, paths) = best.entry(if sends { from } else { to }).or_default();
        (*most, *paths) = (most.max(rate), *paths + 1);
    }
    best
}
