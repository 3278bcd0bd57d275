//! What rank 0 shows: the verdict, what is wrong, and only then the measurements. It does no I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use wireup_group::Error;

use super::hosts::{Hosts, Witness};
use super::map;
use super::speed::Speeds;
use super::verdict::{SHOWN, Verdict};
use crate::screen::{self, BAD, GOOD, PLAIN, Screen, TITLE, WARN, count};

/// The facts of a job that are not in its reports.
#[derive(Default)]
pub struct Setting {
    pub transport: String,
    pub launcher: Option<&'static str>,
    /// What the transport says of itself and of its links.
    pub details: BTreeSet<String>,
}

pub struct Summary<'a> {
    pub witnesses: &'a [Witness],
    pub hosts: &'a Hosts,
    pub verdict: &'a Verdict,
    pub speeds: Speeds<'a>,
}

impl Summary<'_> {
    /// What deserves a look although it does not fail the check.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.verdict.warnings.iter().chain(&self.speeds.slow)
    }

    /// `error` is how the check ended, which may be a failure that came after the verdict.
    pub fn draw(&self, screen: &mut Screen, setting: &Setting, phases: &[(&str, Duration)], error: Option<&Error>) {
        let job = format!(
            "{} on {}, {} verified over {}",
            count(self.witnesses.len(), "rank"),
            count(self.hosts.all.len(), "host"),
            count(self.speeds.links, "link"),
            setting.transport,
        );
        match (&self.verdict.failure, error) {
            (Some(failure), _) => failure.findings.iter().for_each(|finding| screen.item(BAD, "FAILED: ", finding)),
            (None, Some(error)) => screen.item(BAD, "FAILED: ", error.message()),
            (None, None) => screen.item(GOOD, "OK: ", &job),
        }
        self.warnings().for_each(|warning| screen.item(WARN, "warning: ", warning));
        self.notes().for_each(|note| screen.item(TITLE, "note: ", &note));

        screen.gap();
        let row = |screen: &mut Screen, label: &str, text: &str| screen.item(PLAIN, &format!("{label:11}"), text);
        if error.is_some() {
            row(screen, "job", &job);
        }
        if let Some(launcher) = setting.launcher.filter(|name| !name.starts_with("WIREUP_")) {
            row(screen, "launcher", launcher);
        }
        setting.details.iter().take(SHOWN).for_each(|detail| row(screen, "transport", detail));
        let phase = |(name, took): &(&str, Duration)| format!("{name} {}", screen::time(took.as_secs_f64() * 1e6));
        for (line, phases) in phases.chunks(4).enumerate() {
            row(screen, if line == 0 { "time" } else { "" }, &phases.iter().map(phase).collect::<Vec<_>>().join(", "));
        }
        self.draw_rails(screen);
    }

    fn draw_rails(&self, screen: &mut Screen) {
        let mut needs_legend = false;
        for (device, rail) in self.speeds.rails.iter().take(SHOWN * 2) {
            let is_between_hosts = self.hosts.all.len() > 1;
            let rtts = rail.rtt_range.map(|range| range.map(|rtt| screen::time(rtt.into())));
            let text = match &rtts {
                Some([least, median, most]) => format!("round trip {median} (median; {least} to {most})"),
                None if rail.broken.is_empty() || rail.rtts.len() == self.hosts.all.len() => "within hosts only".into(),
                None => "nothing measured".into(),
            };
            screen.gap();
            screen.item(TITLE, &format!("{device:10} "), &text);
            if let [least, .., most] | [least @ most] = rail.rates[..] {
                let median = rail.rates[rail.rates.len() / 2];
                let [least, median, most] = [least, median, most].map(|rate| screen::rate(rate.into()));
                screen.item(PLAIN, &format!("{:11}", ""), &format!("bandwidth {median} (median; {least} to {most})"));
            }
            if is_between_hosts && rtts.is_some() {
                needs_legend |= map::draw(screen, self.hosts, rail);
            }
        }
        if let Some(more @ 1..) = self.speeds.rails.len().checked_sub(SHOWN * 2) {
            screen.line(format_args!("and {more} more devices; --json has every link"));
        }
        if needs_legend {
            map::legend(screen);
        }
    }

    /// What the check could not tell.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let busy = &self.speeds.busy;
        let which = match busy.first().filter(|_| self.hosts.all.len() > 1) {
            Some(&host) if busy.len() == 1 => Some(self.hosts.name(host)),
            Some(_) => Some(count(busy.len(), "host")),
            None => None,
        };
        let busy = which.map(|which| format!("processors were busy on {which}, so round trips there were not judged"));
        self.idle_rdma().into_iter().chain(busy)
    }

    fn idle_rdma(&self) -> Option<String> {
        let (mut ports, mut hosts) = (BTreeSet::new(), BTreeSet::new());
        for (rank, witness) in (0..).zip(self.witnesses) {
            for port in witness.report.iter().flat_map(|report| &report.idle_rdma) {
                ports.insert(port.as_str());
                hosts.insert(self.hosts.of(rank));
            }
        }
        let names = ports.iter().take(SHOWN).copied().collect::<Vec<_>>().join(", ");
        let remedy = if cfg!(feature = "verbs") { "" } else { ", in a build with --features verbs," };
        let hosts = count(hosts.len(), "host");
        (!ports.is_empty()).then(|| {
            format!("RDMA ports were left untested on {hosts} ({names}); WIREUP_TRANSPORT=verbs{remedy} tests them")
        })
    }
}
