//! Rank 0's choice of what to test again, so that the right end is blamed. It does no I/O.
//!
//! A host whose sampled links fail may only have had bad partners, so it is given good ones. A host that seems slow is
//! timed again while the rest of the job is quiet.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wireup_group::Rank;

use super::hosts::{Hosts, Witness, reports, working_devices};
use super::rates::Rates;
use super::sample::pairs;

/// How many good hosts a suspect is tried against.
const WITNESSES: usize = 2;
/// The most new peers that a good host is given, which bounds its sockets.
const MAX_LENT: usize = 2;
/// How often a host that stays slow is timed again.
const TIMINGS: u32 = 3;
/// How many of those it takes to blame it, where processors were busy.
const CONFIRMATIONS: u32 = 2;
/// The most pairs that are timed at once. It is halved while that keeps processors too busy.
const WAVE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub ranks: [u32; 2],
    pub is_timed: bool,
}

pub struct Retests {
    /// `--min-bandwidth`, in bytes a second.
    least: f32,
    has_tried_links: bool,
    lent: BTreeMap<usize, usize>,
    timings: BTreeMap<usize, u32>,
    wave: usize,
    /// The pairs of hosts in the last wave, the doubtful one first.
    last: Vec<(usize, usize)>,
}

impl Retests {
    pub fn new(least: Option<f32>) -> Retests {
        let (lent, timings, last) = Default::default();
        Retests { least: least.unwrap_or(0.0), has_tried_links: false, lent, timings, wave: WAVE, last }
    }

    /// The next pairs to test, given all reports so far. None means that it is over.
    pub fn next(&mut self, witnesses: &[Witness], hosts: &Hosts) -> Vec<Pair> {
        let is_first = !std::mem::replace(&mut self.has_tried_links, true);
        let links = if is_first && hosts.is_sampled { self.try_links(witnesses, hosts) } else { Vec::new() };
        if links.is_empty() { self.time_again(witnesses, hosts) } else { links }
    }

    fn try_links(&mut self, witnesses: &[Witness], hosts: &Hosts) -> Vec<Pair> {
        let troubles = troubles(witnesses, hosts);
        let reporting = |host: usize| -> Vec<Rank> {
            hosts.all[host].ranks.iter().filter(|rank| witnesses[rank.index()].report.is_some()).collect()
        };
        let is_whole = |host: usize| reporting(host).len() == hosts.all[host].ranks.len();
        let (count, short, mut chosen) = (hosts.all.len(), short_of_rails(witnesses, hosts), BTreeSet::new());
        let is_suspect = |&host: &usize| short.contains(&host) || troubles[host].len() * 2 >= hosts.tested(host).max(1);
        for host in (0..count).filter(is_suspect).filter(|&host| !reporting(host).is_empty()) {
            let has_room = |other: &usize| self.lent.get(other).is_none_or(|&lent| lent < MAX_LENT);
            let is_new = |&other: &usize| !hosts.met(host, other) && !chosen.contains(&(other, host));
            let others = (1..count).map(|step| (host + step) % count).filter(has_room).filter(is_new);
            // In a small job every host may have had some trouble.
            let mut others: Vec<_> = others.collect();
            others.sort_by_key(|&other| (short.contains(&other), troubles[other].len()));
            for other in others.into_iter().filter(|&other| is_whole(other)).take(WITNESSES) {
                *self.lent.entry(other).or_default() += 1;
                chosen.insert((host, other));
            }
        }
        let mut all = Vec::new();
        for (near, far) in chosen.into_iter().map(|(host, other)| (reporting(host), reporting(other))) {
            all.extend(pairs(&near, &far).map(|(a, b)| Pair { ranks: [a.0, b.0], is_timed: false }));
        }
        all
    }

    fn time_again(&mut self, witnesses: &[Witness], hosts: &Hosts) -> Vec<Pair> {
        let report = |host: usize| witnesses[hosts.first(host).index()].report.as_ref();
        let was_starved = |host: usize| report(host).is_some_and(|report| report.was_just_starved);
        let last = std::mem::take(&mut self.last);
        let is_spoilt = |&&(a, b): &&(usize, usize)| was_starved(a) || was_starved(b);
        let is_too_wide = last.len() > 1 && last.iter().filter(is_spoilt).count() * 4 > last.len();
        if is_too_wide {
            self.wave = last.len() / 2;
        } else {
            let counted = last.iter().filter(|pair| last.len() == 1 || !is_spoilt(pair));
            counted.for_each(|&(host, _)| *self.timings.entry(host).or_default() += 1);
        }

        let mut doubtful = Rates::new(witnesses, hosts).doubtful(self.least);
        // Those that have stayed slow are settled first, in case time runs out.
        doubtful.sort_by_key(|host| !self.timings.contains_key(host));
        let (is_doubtful, mut taken) = (doubtful.iter().copied().collect::<BTreeSet<_>>(), BTreeSet::new());
        for &host in &doubtful {
            let tries = self.timings.get(&host).copied().unwrap_or(0);
            if self.last.len() == self.wave || tries >= TIMINGS || taken.contains(&host) {
                continue;
            }
            // Links that are there already cost no socket. The partner needs as many rails as any.
            let mut rails = BTreeMap::<usize, usize>::new();
            for link in report(host).into_iter().flat_map(|report| &report.links) {
                let other = hosts.of(link.peer);
                if other != host && hosts.first(other).0 == link.peer && report(other).is_some() {
                    *rails.entry(other).or_default() += 1;
                }
            }
            let most = rails.values().copied().max();
            rails.retain(|other, rails| Some(*rails) == most && !taken.contains(other));
            let good: Vec<usize> = rails.keys().copied().filter(|other| !is_doubtful.contains(other)).collect();
            let choice = if good.is_empty() { rails.into_keys().collect() } else { good };
            if let Some(&other) = choice.get(tries as usize % choice.len().max(1)) {
                taken.extend([host, other]);
                self.last.push((host, other));
            }
        }
        let pair = |&(a, b): &(usize, usize)| Pair { ranks: [a, b].map(|host| hosts.first(host).0), is_timed: true };
        self.last.iter().map(pair).collect()
    }

    /// Marks the hosts that only busy processors may have made slow, and that there was no time to look at again.
    pub fn mark_unsure(&self, witnesses: &mut [Witness], hosts: &Hosts) {
        let was_busy = witnesses.iter().flat_map(|it| &it.report).any(|report| report.is_starved);
        for host in (0..hosts.all.len()).filter(|_| was_busy && hosts.all.len() > 1) {
            witnesses[hosts.first(host).index()].is_unsure =
                self.timings.get(&host).is_none_or(|&done| done < CONFIRMATIONS);
        }
    }
}

/// For each host, the others to which a rail or a whole path has failed.
fn troubles(witnesses: &[Witness], hosts: &Hosts) -> Vec<BTreeSet<usize>> {
    let mut troubles = vec![BTreeSet::new(); hosts.all.len()];
    for (rank, report) in reports(witnesses) {
        let peers = report.bad_rails.iter().map(|bad| bad.peer).chain(report.bad_peers.iter().map(|bad| bad.peer));
        for (near, far) in peers.map(|peer| (hosts.of(rank), hosts.of(peer))).filter(|(near, far)| near != far) {
            troubles[near].insert(far);
            troubles[far].insert(near);
        }
    }
    troubles
}

/// The hosts that have reached others over fewer devices than most. Nobody complains of a rail whose far end is down.
fn short_of_rails(witnesses: &[Witness], hosts: &Hosts) -> BTreeSet<usize> {
    let devices = working_devices(witnesses, hosts);
    let mut counts: Vec<_> = devices.iter().map(BTreeSet::len).collect();
    counts.sort_unstable();
    (0..devices.len()).filter(|&host| devices[host].len() < counts[counts.len() * 3 / 4]).collect()
}
