//! `wireup check`.
//!
//! Each rank tests the links that lead to it ([`probe`]) while it answers the others ([`session`]). Rank 0 collects
//! their reports ([`gather`]), judges them ([`verdict`], [`speed`]) and shows the result ([`summary`]). A failure is
//! isolated to its peer and no phase may use up the deadline, so one run finds everything that is wrong.

mod gather;
mod hosts;
mod json;
mod map;
mod probe;
mod report;
mod session;
mod speed;
mod summary;
#[cfg(test)]
mod tests;
mod verdict;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use wireup_group::{Builder, Error, FailurePolicy, Group, Rank, TransportKind};

use self::hosts::{Hosts, Witness};
use self::probe::Findings;
use self::session::Session;
use self::speed::Speeds;
use self::summary::{Setting, Summary};
use self::verdict::Verdict;
use crate::args::Check;
use crate::rank::{self, Voice};
use crate::screen::{BAD, Screen};
use crate::{Exit, devices, local, output};

/// How long a rail that should work is waited for once its pair has a path. It covers one lost SYN.
const RAIL_WAIT: Duration = Duration::from_millis(1500);
/// The same under `--strict`, where impatience would fail the check.
const STRICT_RAIL_WAIT: Duration = Duration::from_secs(5);
/// How long a check that has failed waits for its last messages to leave.
const FAILED_CLOSE: Duration = Duration::from_secs(2);
/// The least that the last steps are given, even if that overruns the deadline.
const LAST_STEP: Duration = Duration::from_millis(250);

pub fn main(args: &Check) -> Exit {
    match args.ranks {
        Some(size) => local::fork_ranks(size, || one_rank(args)),
        None => one_rank(args),
    }
}

/// What one rank learns in a check, whether or not it passes.
#[derive(Default)]
struct Run {
    rank: Option<Rank>,
    size: Option<u32>,
    host: Option<String>,
    local_rank: Option<u32>,
    setting: Setting,
    phases: Vec<(&'static str, Duration)>,
    findings: Findings,
    /// On rank 0.
    judged: Option<(Vec<Witness>, Hosts, Verdict)>,
    /// Whether rank 0 knows what this rank does.
    has_verdict: bool,
}

fn one_rank(args: &Check) -> Exit {
    let mut run = Run::default();
    let builder = rank::settings();
    let mut voice = Voice::new(builder.as_ref().ok().and_then(|builder| builder.plan().rank), args.ranks.is_some());
    let error = builder.and_then(|builder| run.check(args, builder, &mut voice)).err();
    voice.progress.end();

    let summary = run.judged.as_ref().map(|(witnesses, hosts, verdict)| Summary {
        witnesses,
        hosts,
        verdict,
        speeds: Speeds::new(witnesses, hosts),
    });
    let mut screen = Screen::for_stdout();
    match (&summary, &error) {
        _ if args.json => screen.line(json::line(&run, summary.as_ref(), error.as_ref())),
        (Some(summary), _) => summary.draw(&mut screen, &run.setting, &run.phases, error.as_ref()),
        (None, Some(error)) if run.rank == Some(Rank::ROOT) && Exit::of(error) == Exit::FAILED => {
            screen.item(BAD, "FAILED: ", error.message());
        }
        (None, _) => {}
    }
    let text = screen.finish();
    let is_written = text.is_empty() || output::out(&text);
    // The screen has said it, to the same terminal.
    let is_shown = !args.json && !text.is_empty() && std::io::stdout().is_terminal() && std::io::stderr().is_terminal();
    match error {
        Some(error) if is_shown => Exit::of(&error),
        Some(error) if run.has_verdict && args.ranks.is_some() => Exit::of(&error),
        Some(error) => voice.fail(&error),
        None if is_written => Exit::OK,
        None => Exit::FAILED,
    }
}

impl Run {
    fn check(&mut self, args: &Check, builder: Builder, voice: &mut Voice) -> Result<(), Error> {
        let (start, plan) = (Instant::now(), builder.plan());
        (self.rank, self.size) = (plan.rank, plan.size);
        (self.setting.transport, self.setting.launcher) = (plan.transport.to_string(), plan.launcher);
        let deadline = start + plan.timeout.min(Duration::from_secs(365 * 86_400));
        // For one link. A deadline beyond the default is taken to mean that links may be slow to come.
        let patience = (plan.timeout / 3).min(Duration::from_secs(30).max(plan.timeout / 20));
        let joined = voice.join(builder.policy(FailurePolicy::Isolate).connect_timeout(patience));
        self.phases.push(("join", start.elapsed()));
        let group = joined?;
        // The verdict says once what every rank would say of every link.
        voice.hush();
        (self.rank, self.local_rank) = (Some(group.rank()), Some(group.local_rank()));
        self.host = group.member(group.rank()).map(|member| member.host);

        let result = Session::new(&group, &voice.progress, network_identity(), deadline)
            .and_then(|mut session| self.test(args, &mut session, patience, plan.transport));
        voice.progress.set(|| "closing".into());
        let left = || deadline.saturating_duration_since(Instant::now()).max(LAST_STEP);
        if let Err(error) = result.and_then(|()| self.phase("barrier", |_| group.within(left()).barrier())) {
            let _ = group.close_within(left().min(FAILED_CLOSE));
            return Err(error);
        }
        self.phase("close", |_| group.close_within(left()))
    }

    fn test(
        &mut self,
        args: &Check,
        session: &mut Session<'_>,
        patience: Duration,
        kind: TransportKind,
    ) -> Result<(), Error> {
        let group = session.group;
        self.phase("connect", |found| found.connect(session, if args.strict { STRICT_RAIL_WAIT } else { RAIL_WAIT }));
        self.phase("exchange", |found| found.exchange(session, patience)).inspect_err(|e| group.abort(e.message()))?;
        self.phase("latency", |found| found.measure_latency(session));
        if args.bandwidth {
            self.phase("bandwidth", |found| found.measure_bandwidth(session))
                .inspect_err(|e| group.abort(e.message()))?;
        }
        self.note_details(group);
        if group.rank() == Rank::ROOT {
            self.phase("gather", |found| gather::collect(session, found));
        }
        // What has stopped the whole group is the cause of whatever the links then showed.
        group.failure().map_or(Ok(()), Err)?;
        let mut report = self.findings.report(session);
        if kind == TransportKind::Tcp && group.local_rank() == 0 {
            report.idle_rdma = devices::active_rdma_ports();
        }
        let failure = if group.rank() == Rank::ROOT {
            let witnesses = gather::witnesses(session, report);
            let hosts = Hosts::new(&witnesses);
            let verdict = verdict::judge(&witnesses, &hosts, args.strict);
            gather::announce(session, verdict.failure.as_ref());
            self.judged.insert((witnesses, hosts, verdict)).2.failure.clone()
        } else {
            let verdict = self.phase("gather", |found| gather::submit(session, found, report));
            let failure = verdict.map_err(|own| group.failure().unwrap_or(own))?;
            self.has_verdict = failure.is_some();
            failure
        };
        failure.map_or(Ok(()), |failure| Err(failure.error()))
    }

    fn note_details(&mut self, group: &Group) {
        self.setting.details = self.findings.links.iter().filter_map(|link| link.info.detail.clone()).collect();
        if self.setting.details.is_empty() && !group.transport_detail().is_empty() {
            self.setting.details.insert(group.transport_detail().to_owned());
        }
    }

    fn phase<T>(&mut self, name: &'static str, work: impl FnOnce(&mut Findings) -> T) -> T {
        let start = Instant::now();
        let result = work(&mut self.findings);
        self.phases.push((name, start.elapsed()));
        tracing::info!(phase = name, took = ?start.elapsed(), "check");
        result
    }
}

/// The same for two processes exactly when they share a network stack (A6).
fn network_identity() -> u64 {
    let mut hasher = DefaultHasher::new();
    std::fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
    crate::sys::network_namespace().ok_or_else(|| std::fs::read_link("/proc/self/ns/net").ok()).hash(&mut hasher);
    hasher.finish()
}
