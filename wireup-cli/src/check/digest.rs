//! The whole job in one value: what `--summary` writes, and what `--report` and `--bad-hosts` are made from.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use wireup_group::internal::printable;
use wireup_group::{Error, ErrorKind, Rank};

use super::json::tenths;
use super::rates::best;
use super::run::Run;
use super::speed::Measure;
use super::summary::Summary;
use super::verdict::Failure;

#[derive(Default, Serialize)]
pub struct Digest<'a> {
    /// Of this format.
    version: u32,
    pub ok: bool,
    error: Option<&'a str>,
    code: Option<&'a str>,
    blamed: Vec<u32>,
    size: Option<u32>,
    transport: &'a str,
    /// How many others each host was tested against, if not all.
    peers: Option<usize>,
    links: usize,
    /// In a sentence.
    #[serde(skip)]
    pub job: Option<String>,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    pub bad_hosts: Vec<String>,
    missing: Vec<u32>,
    pub hosts: Vec<Host<'a>>,
}

#[derive(Serialize)]
pub struct Host<'a> {
    pub name: &'a str,
    ranks: Vec<u32>,
    pub ok: bool,
    pub rails: BTreeMap<&'a str, Rail>,
}

/// One device of one host.
#[derive(Default, Serialize)]
pub struct Rail {
    /// The other hosts to which it works, and to which it does not.
    pub working: usize,
    pub broken: usize,
    /// The median.
    pub rtt_us: Option<f64>,
    /// On its best path.
    pub send_mbit_s: Option<f64>,
    pub receive_mbit_s: Option<f64>,
}

impl<'a> Digest<'a> {
    pub fn new(run: &'a Run, summary: Option<&'a Summary<'a>>, error: Option<&'a Error>) -> Digest<'a> {
        let mut digest = Digest {
            version: 1,
            ok: error.is_none(),
            error: error.map(Error::message),
            code: error.map(|error| error.kind().code()),
            blamed: error.iter().flat_map(|error| error.blamed().iter()).map(|rank| rank.0).collect(),
            size: run.size,
            transport: &run.setting.transport,
            peers: run.setting.sample_width,
            failures: error.map(|error| error.message().to_owned()).into_iter().collect(),
            ..Digest::default()
        };
        let mut bad = BTreeSet::new();
        if let Some(summary) = summary {
            digest.add(run, summary, error, &mut bad);
        } else if error.is_some_and(|error| error.kind() == ErrorKind::Missing) && run.blamed_hosts.is_empty() {
            // Nobody has come. If that is several hosts, this one is likelier to be the cause.
            digest.missing.clone_from(&digest.blamed);
            bad.extend(digest.missing.iter().filter_map(|&rank| run.expected_hosts.get(rank as usize).cloned()));
            if bad.len() > 1 {
                bad.clear();
            }
        } else {
            bad.extend(run.blamed_hosts.iter().cloned());
        }
        digest.bad_hosts = bad.iter().filter(|name| !name.is_empty()).map(|name| printable(name)).collect();
        // So that node9 comes before node10.
        digest.bad_hosts.sort_by_key(String::len);
        digest
    }

    fn add(&mut self, run: &Run, summary: &'a Summary<'a>, error: Option<&Error>, bad: &mut BTreeSet<String>) {
        let Summary { witnesses, hosts, speeds, .. } = summary;
        self.failures = summary.failures(&run.setting, error);
        (self.warnings, self.notes) = (summary.warnings(), summary.notes(&run.setting).collect());
        (self.links, self.job) = (speeds.links, Some(summary.job(&run.setting)));
        self.missing = (0..).zip(*witnesses).filter(|(_, it)| it.is_absent).map(|(rank, _)| rank).collect();
        bad.extend(self.missing.iter().map(|&rank| witnesses[rank as usize].host.clone()));

        let mut at_fault = summary.suspects();
        // Beside missing ranks the error may blame no others, and those that were only late are not at fault.
        let found = summary.verdict.failure.iter().map(Failure::error).filter(|it| it.kind() != ErrorKind::TimedOut);
        let mut blamed = self.blamed.clone();
        found.for_each(|error| blamed.extend(error.blamed().iter().map(|rank| rank.0)));
        let present = blamed.iter().filter(|&&rank| witnesses.get(rank as usize).is_some_and(|it| !it.is_absent));
        at_fault.extend(present.map(|&rank| hosts.of(rank)));
        at_fault.retain(|&host| host == 0 || !summary.is_cut_off());
        bad.extend(at_fault.iter().map(|&host| hosts.all[host].short.clone()));

        let [sends, receives] = [true, false].map(|sends| best(&speeds.rates.timed, sends));
        let mbit_s = |best: Option<&(f32, usize)>| best.map(|&(rate, _)| tenths(f64::from(rate) * 8e-6));
        let (everyone, unheard) = (0..hosts.all.len(), summary.unheard());
        for (index, host) in hosts.all.iter().enumerate() {
            let mut rails = BTreeMap::new();
            for (&device, speed) in &speeds.rails {
                let others =
                    speed.row(Measure::Rtt, index, &everyone).filter(|it| it.0 != index || everyone.len() == 1);
                let mut rtts: Vec<f32> = others.map(|(_, rtt)| rtt).collect();
                rtts.sort_unstable_by(f32::total_cmp);
                let rail = Rail {
                    working: rtts.len(),
                    broken: speed.broken.range((index, 0)..(index + 1, 0)).count(),
                    rtt_us: rtts.get(rtts.len() / 2).map(|&rtt| tenths(rtt.into())),
                    send_mbit_s: mbit_s(sends.get(&(index, device))),
                    receive_mbit_s: mbit_s(receives.get(&(index, device))),
                };
                rails.extend((rail.working + rail.broken > 0).then_some((device, rail)));
            }
            let ranks = host.ranks.iter().map(|Rank(rank)| rank).collect();
            let ok = !bad.contains(&host.short) && unheard.binary_search(&index).is_err();
            self.hosts.push(Host { name: &host.short, ranks, ok, rails });
        }
    }
}
