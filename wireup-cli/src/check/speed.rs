//! Latency and throughput by host and rail, and the links that stand out. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::hosts::{Cause, Hosts, Interface, Witness, explain, links, reports};
use super::rates::{PATH_FACTOR, Rates};
use super::verdict::{describe, example};
use crate::screen;

/// A round trip is slow if it is this many times its rail's median, and also longer by [`SLOW_MARGIN_US`], which a
/// busy processor alone seldom adds to the best of several pings.
const SLOW_FACTOR: f32 = 5.0;
pub const SLOW_MARGIN_US: f32 = 1000.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// In microseconds.
    Rtt,
    /// In bytes a second.
    Rate,
}

/// How a value stands beside its rail's others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Usual,
    Worse,
    Worst,
}

impl Grade {
    pub fn sign(self) -> &'static str {
        [".", "o", "#"][self as usize]
    }
}

impl Measure {
    pub const BOTH: [Measure; 2] = [Measure::Rtt, Measure::Rate];

    pub fn name(self) -> &'static str {
        ["round trip", "bandwidth"][self as usize]
    }

    pub fn show(self, value: f32) -> String {
        [screen::time, screen::rate][self as usize](value.into())
    }

    /// For a cell of a map.
    pub fn short(self, value: f32) -> String {
        self.show(value).trim_end_matches("bit/s").to_owned()
    }

    /// What each [`Grade`] means.
    pub fn grades(self) -> [&'static str; 3] {
        match self {
            Measure::Rtt => ["under twice the median", "under 5 times", "more"],
            Measure::Rate => ["over 3/4 of the usual bandwidth", "over a third", "less"],
        }
    }
}

/// What was measured on the devices of one name.
#[derive(Default)]
pub struct RailSpeed {
    /// By [`Measure`], the best from one host to another.
    values: [BTreeMap<(usize, usize), f32>; 2],
    /// The pairs of hosts between which it does not work.
    pub broken: BTreeSet<(usize, usize)>,
    /// The hosts that have such a device at work.
    pub hosts: BTreeSet<usize>,
    /// By [`Measure`], between hosts or within the only one: the least, the median and the greatest.
    ranges: [Option<[f32; 3]>; 2],
    usual_rate: f32,
}

pub struct Speeds<'a> {
    pub rails: BTreeMap<&'a str, RailSpeed>,
    pub rates: Rates<'a>,
    /// How many links were verified, counting both directions of one as one.
    pub links: usize,
    /// Each with the interface at fault, if it is narrow.
    pub slow: Vec<(String, Option<Interface<'a>>)>,
    /// Hosts with a rank that was short of processor time. That alone can make a link to one of them look slow.
    pub busy: BTreeSet<usize>,
}

impl RailSpeed {
    pub fn range(&self, measure: Measure) -> Option<[f32; 3]> {
        self.ranges[measure as usize]
    }

    pub fn is_slow(&self, rtt: f32) -> bool {
        self.range(Measure::Rtt)
            .is_some_and(|[_, median, _]| rtt > median * SLOW_FACTOR && rtt > median + SLOW_MARGIN_US)
    }

    pub fn grade(&self, measure: Measure, value: f32) -> Grade {
        let (times, [worse, worst]) = match measure {
            Measure::Rtt => (self.range(measure).map_or(1.0, |[_, median, _]| value / median), [2.0, SLOW_FACTOR]),
            Measure::Rate => (self.usual_rate / value, [4.0 / 3.0, PATH_FACTOR]),
        };
        [Grade::Usual, Grade::Worse, Grade::Worst][usize::from(times >= worse) + usize::from(times >= worst)]
    }

    pub fn is_broken(&self, from: &Range<usize>, to: &Range<usize>) -> bool {
        from.clone().any(|host| self.broken.range((host, to.start)..(host, to.end)).next().is_some())
    }

    /// What was measured from one host to each of some others.
    pub fn row(
        &self,
        measure: Measure,
        from: usize,
        to: &Range<usize>,
    ) -> impl Iterator<Item = (usize, f32)> + use<'_> {
        self.values[measure as usize].range((from, to.start)..(from, to.end)).map(|(&(_, to), &value)| (to, value))
    }

    pub fn worst(&self, measure: Measure, from: &Range<usize>, to: &Range<usize>) -> Option<f32> {
        let values = from.clone().flat_map(|host| self.row(measure, host, to)).map(|(_, value)| value);
        values.reduce([f32::max, f32::min][measure as usize])
    }

    fn note(&mut self, measure: Measure, hosts: (usize, usize), value: Option<f32>) {
        if let Some(value) = value {
            let known = self.values[measure as usize].entry(hosts).or_insert(value);
            *known = [f32::min, f32::max][measure as usize](*known, value);
        }
    }
}

impl<'a> Speeds<'a> {
    pub fn new(witnesses: &'a [Witness], hosts: &Hosts) -> Speeds<'a> {
        let (mut rails, rates) = (BTreeMap::<&str, RailSpeed>::new(), Rates::new(witnesses, hosts));
        let mut local = BTreeMap::<(&str, Measure), Vec<f32>>::new();
        for (near, far, link) in links(witnesses, hosts) {
            for ((from, device), (to, _)) in [(near, far), (far, near)] {
                let rail = rails.entry(device).or_default();
                rail.hosts.insert(from);
                rail.note(Measure::Rtt, (from, to), link.rtt_us);
            }
            rails.entry(far.1).or_default().note(Measure::Rate, (far.0, near.0), link.rate);
            if hosts.all.len() == 1 {
                local.entry((near.1, Measure::Rtt)).or_default().extend(link.rtt_us);
                local.entry((far.1, Measure::Rate)).or_default().extend(link.rate);
            }
        }
        for (rank, report) in reports(witnesses) {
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
            rail.usual_rate = rates.usual(device);
            rail.ranges = Measure::BOTH.map(|measure| {
                let between = rail.values[measure as usize].iter().filter(|((from, to), _)| from != to);
                let mut all = local.remove(&(*device, measure)).unwrap_or_else(|| between.map(|it| *it.1).collect());
                all.sort_unstable_by(f32::total_cmp);
                all.len().checked_sub(1).map(|last| [0, last / 2, last].map(|index| all[index]))
            });
        }
        let is_starved = |witness: &Witness| witness.report.as_ref().is_some_and(|report| report.is_starved);
        let busy = (0..).zip(witnesses).filter(|(_, w)| is_starved(w)).map(|(rank, _)| hosts.of(rank)).collect();
        let mut speeds = Speeds { rails, rates, busy, links: links(witnesses, hosts).count() / 2, slow: Vec::new() };
        if hosts.all.len() > 1 {
            speeds.find_narrow_links(witnesses, hosts);
            speeds.find_long_links(witnesses, hosts);
        }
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
            let rtt = rail.values[Measure::Rtt as usize].get(&(near.0, far.0)).filter(|&&rtt| rail.is_slow(rtt));
            if let Some((&rtt, [_, median, _])) = rtt.zip(rail.range(Measure::Rtt)) {
                long.extend([((near, far), [rtt, median]), ((far, near), [rtt, median])]);
            }
        }
        for cause in explain(long.keys().copied(), |&(host, _)| hosts.tested(host)) {
            let Some(times) = long.get(&example(&cause, |a, b| long.contains_key(&(a, b)))) else { continue };
            let [rtt, median] = times.map(|time| screen::time(time.into()));
            let finding = format!("{}: a round trip takes {rtt}, against {median}", describe(hosts, &cause, "slow"));
            self.slow.push((finding, None));
        }
    }

    fn find_narrow_links(&mut self, witnesses: &[Witness], hosts: &Hosts) {
        let show = |rate| Measure::Rate.show(rate);
        let (narrow, rest) = self.rates.under(|device| self.rates.limit(device).0);
        for it in narrow.iter().filter(|it| !witnesses[hosts.first(it.interface.0).index()].is_unsure) {
            let usual = show(self.rates.limit(it.interface.1).1);
            self.slow.push((format!("{}, against {usual}", it.describe(hosts)), Some(it.interface)));
        }
        for (from, to, rate) in rest {
            let usual = self.rates.limit(from.1).1;
            if rate * PATH_FACTOR < usual && !self.is_busy(&from, &to) {
                let link = describe(hosts, &Cause::Link(from, to), "slow");
                self.slow.push((format!("{link}: {}, against {}", show(rate), show(usual)), None));
            }
        }
    }
}
