//! What an operator demands of every host, beyond that the job could run. It does no I/O.

use std::collections::BTreeSet;

use super::hosts::{Hosts, Witness, reports, working_devices};
use super::rates::Rates;
use super::report::NicState;
use crate::screen::{self, count};

#[derive(Clone, Copy, Default)]
pub struct Gate {
    /// An unusable rail, or a NIC that is down, is a failure.
    pub strict: bool,
    pub rails: Option<u32>,
    /// Bytes a second.
    pub rate: Option<f32>,
}

impl Gate {
    /// Where it is not met, each with the hosts at fault.
    pub fn findings(&self, witnesses: &[Witness], hosts: &Hosts) -> Vec<(String, Vec<usize>)> {
        let few = self.rails.into_iter().flat_map(|rails| few_rails(witnesses, hosts, rails as usize));
        few.chain(self.rate.into_iter().flat_map(|rate| low_rates(witnesses, hosts, rate))).collect()
    }
}

fn few_rails(witnesses: &[Witness], hosts: &Hosts, expected: usize) -> Vec<(String, Vec<usize>)> {
    let working = working_devices(witnesses, hosts);
    let mut up = vec![None::<BTreeSet<&str>>; hosts.all.len()];
    for (rank, report) in reports(witnesses) {
        let nics = report.nics.iter().filter(|nic| nic.state == NicState::Up);
        up[hosts.of(rank)].get_or_insert_default().extend(nics.map(|nic| nic.name.as_str()));
    }
    // A host that has the NICs cannot show that they work if no other has enough. One that is silent is named elsewhere.
    let is_equipped = |host: usize| up[host].as_ref().is_some_and(|nics| nics.len() >= expected);
    let is_alone = (0..up.len()).filter(|&host| is_equipped(host)).count() == 1 && up.len() > 1;
    let is_short =
        |&host: &usize| working[host].len() < expected && up[host].is_some() && !(is_alone && is_equipped(host));
    let finding = |host: usize| {
        let names = working[host].iter().copied().collect::<Vec<_>>().join(", ");
        let names = if names.is_empty() { names } else { format!(" ({names})") };
        let rails = count(working[host].len(), "working rail");
        (format!("{} has {rails}{names}, and --expect-rails asks for {expected}", hosts.name(host)), vec![host])
    };
    (0..up.len()).filter(is_short).map(finding).collect()
}

fn low_rates(witnesses: &[Witness], hosts: &Hosts, least: f32) -> Vec<(String, Vec<usize>)> {
    let (rates, asked) = (Rates::new(witnesses, hosts), screen::rate(least.into()));
    let (narrow, _) = rates.under(|_| least);
    let (mut findings, mut unjudged) = (Vec::new(), BTreeSet::new());
    for narrow in narrow {
        let host = narrow.interface.0;
        if witnesses[hosts.first(host).index()].is_unsure {
            unjudged.insert(host);
        } else {
            findings.push((format!("{}, and --min-bandwidth asks for {asked}", narrow.describe(hosts)), vec![host]));
        }
    }
    let timed: BTreeSet<usize> = rates.timed.iter().flat_map(|(from, to, _)| [from.0, to.0]).collect();
    let has_links =
        |host: usize| witnesses[hosts.first(host).index()].report.as_ref().is_some_and(|it| !it.links.is_empty());
    unjudged
        .extend((0..hosts.all.len()).filter(|&host| !timed.contains(&host) && (has_links(host) || hosts.ranks() == 1)));
    if !unjudged.is_empty() {
        let which = count(unjudged.len(), "host");
        let why = "it takes two ranks, idle processors, and enough of WIREUP_TIMEOUT";
        findings.push((format!("the bandwidth of {which} could not be judged: {why}"), Vec::new()));
    }
    findings
}
