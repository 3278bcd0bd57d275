//! What rank 0 shows: the verdict, what is wrong, and only then the measurements. It does no I/O.

use std::collections::BTreeSet;
use std::time::Duration;

use wireup_group::Error;

use super::hosts::{Hosts, Witness};
use super::map;
use super::speed::{Measure, Speeds};
use super::verdict::{SHOWN, Verdict, shorten};
use crate::screen::{self, BAD, GOOD, PLAIN, Screen, TITLE, WARN, count};

/// The facts of a job that are not in its reports.
#[derive(Default)]
pub struct Setting {
    pub transport: String,
    pub launcher: Option<&'static str>,
    /// Who did not join, if the others were tested all the same.
    pub missing: Option<String>,
    /// How many others each host was tested against, if not all.
    pub sample_width: Option<usize>,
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
    /// What fails the check. `error` is how it ended, which may be a failure that came after the verdict.
    pub fn failures(&self, setting: &Setting, error: Option<&Error>) -> Vec<String> {
        let all: Vec<_> = setting.missing.iter().chain(&self.verdict.failures).cloned().collect();
        if all.is_empty() { error.map(|error| error.message().to_owned()).into_iter().collect() } else { all }
    }

    /// What deserves a look although it does not fail the check.
    pub fn warnings(&self) -> Vec<String> {
        let has_failed = |slow: &str| {
            let what = slow.split(", against").next().unwrap_or(slow);
            self.verdict.failures.iter().any(|failure| failure.starts_with(what))
        };
        let slow = self.speeds.slow.iter().map(|(slow, _)| slow).filter(|slow| !has_failed(slow));
        self.verdict.warnings.iter().chain(slow).cloned().collect()
    }

    /// The hosts that a warning singles out.
    pub fn suspects(&self) -> BTreeSet<usize> {
        // Two hosts that are slow both ways may have a slow rail by design.
        let narrow: BTreeSet<usize> = self.speeds.slow.iter().filter_map(|(_, it)| Some(it.as_ref()?.0)).collect();
        let is_telling = narrow.len() < self.hosts.all.len();
        self.verdict.suspects.iter().copied().chain(narrow.into_iter().filter(|_| is_telling)).collect()
    }

    /// The hosts from which no report has come.
    pub fn unheard(&self) -> Vec<usize> {
        let is_silent =
            |&host: &usize| self.hosts.all[host].ranks.iter().all(|it| self.witnesses[it.index()].report.is_none());
        (0..self.hosts.all.len()).filter(is_silent).collect()
    }

    /// Whether rank 0 has lost all of several other hosts, which its own is likelier to be the cause of.
    pub fn is_cut_off(&self) -> bool {
        self.hosts.all.len() > 2 && self.unheard().len() == self.hosts.all.len() - 1
    }

    pub fn job(&self, setting: &Setting) -> String {
        let (ranks, hosts) = (count(self.hosts.ranks(), "rank"), count(self.hosts.all.len(), "host"));
        format!("{ranks} on {hosts}, {} verified over {}", count(self.speeds.links, "link"), setting.transport)
    }

    pub fn draw(&self, screen: &mut Screen, setting: &Setting, phases: &[(&str, Duration)], error: Option<&Error>) {
        let (job, failures) = (self.job(setting), self.failures(setting, error));
        if failures.is_empty() {
            screen.item(GOOD, "OK: ", &job);
        }
        let lists = [
            (BAD, "FAILED: ", failures),
            (WARN, "warning: ", self.warnings()),
            (TITLE, "note: ", self.notes(setting).collect()),
        ];
        for (style, label, mut lines) in lists {
            shorten(&mut lines);
            lines.iter().for_each(|line| screen.item(style, label, line));
        }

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
        let mut legends = BTreeSet::new();
        for (device, rail) in self.speeds.rails.iter().take(SHOWN * 2) {
            screen.gap();
            for measure in Measure::BOTH {
                let range = rail.range(measure).map(|range| range.map(|value| measure.show(value)));
                let text = match &range {
                    Some([least, median, most]) => format!("{} {median} (median; {least} to {most})", measure.name()),
                    None if measure == Measure::Rate => continue,
                    None if rail.broken.is_empty() || rail.hosts.len() == self.hosts.all.len() => {
                        "within hosts only".into()
                    }
                    None => "nothing measured".into(),
                };
                screen.item(TITLE, &format!("{:10} ", if measure == Measure::Rtt { device } else { "" }), &text);
                if self.hosts.all.len() > 1 && range.is_some() && map::draw(screen, self.hosts, rail, measure) {
                    legends.insert(measure);
                }
            }
        }
        if let Some(more @ 1..) = self.speeds.rails.len().checked_sub(SHOWN * 2) {
            screen.line(format_args!("and {more} more devices; --json has every link"));
        }
        legends.into_iter().for_each(|measure| map::legend(screen, measure));
    }

    /// What the check could not tell.
    pub fn notes(&self, setting: &Setting) -> impl Iterator<Item = String> {
        let busy = &self.speeds.busy;
        let which = match busy.first().filter(|_| self.hosts.all.len() > 1) {
            Some(&host) if busy.len() == 1 => Some(self.hosts.name(host)),
            Some(_) => Some(count(busy.len(), "host")),
            None => None,
        };
        let busy = which.map(|which| format!("processors were busy on {which}, so round trips there were not judged"));
        let noun = if self.hosts.all.len() == 1 { "rank" } else { "host" };
        let sampled = setting.sample_width.map(|width| {
            format!("this was a sample: each {noun} was tested against {width} others; --peers all tests every pair")
        });
        let is_unsure = |&host: &usize| self.witnesses[self.hosts.first(host).index()].is_unsure;
        let unsure = self.speeds.rates.doubtful(0.0).into_iter().filter(is_unsure).count();
        let unsure =
            (unsure > 0).then(|| format!("there was no time to judge the bandwidth of {}", count(unsure, "host")));
        let unheard = match self.unheard().len() {
            0 => None,
            _ if self.is_cut_off() => {
                Some(format!("no other host has reported, so {} itself may be cut off", self.hosts.name(0)))
            }
            some => Some(format!("no report came from {}", count(some, "host"))),
        };
        let own = unheard.into_iter().chain(sampled).chain(self.idle_rdma()).chain(busy).chain(unsure);
        own.chain(self.verdict.notes.iter().cloned())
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
