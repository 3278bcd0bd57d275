//! One rank's way through the phases of a check.

use std::time::{Duration, Instant};

use wireup_group::{Builder, Error, ErrorKind, FailurePolicy, Group, Rank, RankSet, TransportKind};

use super::gate::Gate;
use super::gather::{self, Uplink};
use super::hosts::{Hosts, Witness};
use super::probe::Findings;
use super::report::Report;
use super::retest::{Pair, Retests};
use super::sample::Sample;
use super::session::{Order, Session, absence};
use super::summary::Setting;
use super::verdict::{self, Failure, Verdict};
use super::{nics, timing};
use crate::args::Check;
use crate::devices;
use crate::rank::Voice;

/// How long a rail that should work is waited for once its pair has a path. It covers one lost SYN.
const RAIL_WAIT: Duration = Duration::from_millis(1500);
/// The same under `--strict`, where impatience would fail the check.
const STRICT_RAIL_WAIT: Duration = Duration::from_secs(5);
/// How long a check that has failed waits for its last messages to leave.
const FAILED_CLOSE: Duration = Duration::from_secs(2);
/// How long past the deadline the ranks that came are tested, if some did not: half the timeout, within these bounds.
const OVERTIME: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// No retest begins once retests have taken this long, or this share of the time that was left.
const RETESTS: (Duration, f64) = (Duration::from_secs(120), 0.7);
/// In a large job it is at least this much for each rank beyond 32, and at most the second figure.
const MORE_OVERTIME: [Duration; 2] = [Duration::from_millis(600), Duration::from_secs(120)];
/// The least that the last steps are given, even if that overruns the deadline.
const LAST_STEP: Duration = Duration::from_millis(250);

/// A rank has no more children in the start-up tree than it tests peers in a sample.
const FANOUT: u32 = 8;

/// What one rank learns in a check, whether or not it passes.
#[derive(Default)]
pub struct Run {
    pub rank: Option<Rank>,
    pub size: Option<u32>,
    pub host: Option<String>,
    pub local_rank: Option<u32>,
    pub setting: Setting,
    pub phases: Vec<(&'static str, Duration)>,
    pub findings: Findings,
    /// On rank 0.
    pub judged: Option<(Vec<Witness>, Hosts, Verdict)>,
    /// Whether rank 0 knows what this rank does.
    pub has_verdict: bool,
    /// The hosts of the ranks that the group's failure blames.
    pub blamed_hosts: Vec<String>,
    /// Where each rank should be, if the join has failed.
    pub expected_hosts: Vec<String>,
}

/// What stays the same through all of a rank's tests.
#[derive(Clone, Copy)]
struct Terms {
    gate: Gate,
    bandwidth: bool,
    /// For one link.
    patience: Duration,
    kind: TransportKind,
}

impl Run {
    pub fn check(&mut self, args: &Check, builder: Builder, voice: &mut Voice) -> Result<(), Error> {
        let (start, plan) = (Instant::now(), builder.plan());
        (self.rank, self.size) = (plan.rank, plan.size);
        (self.setting.transport, self.setting.launcher) = (plan.transport.to_string(), plan.launcher);
        let mut deadline = start + plan.timeout.min(Duration::from_secs(365 * 86_400));
        // For one link. A deadline beyond the default is taken to mean that links may be slow to come.
        let patience = (plan.timeout / 3).min(Duration::from_secs(30).max(plan.timeout / 20));
        // Errors quote it.
        let patience = patience - Duration::from_nanos((patience.subsec_nanos() % 1_000_000).into());
        // The devices that were asked for are what is to be tested, also between ranks of one host.
        let builder = builder.shared_memory(plan.shared_memory && plan.transport == TransportKind::Tcp);
        let builder = builder.policy(FailurePolicy::Isolate).connect_timeout(patience);
        let joined = voice.join(builder.accept_partial_roster().start_up_fanout(FANOUT));
        self.phases.push(("join", start.elapsed()));
        let group = joined.inspect_err(|_| self.expected_hosts = expected_hosts().unwrap_or_default())?;
        // The verdict says once what every rank would say of every link.
        voice.hush();
        (self.rank, self.local_rank) = (Some(group.rank()), Some(group.local_rank()));
        self.host = group.member(group.rank()).map(|member| member.host);
        let missing = (0..group.size()).find_map(|rank| absence(&group, Rank(rank)));
        if let Some(missing) = &missing {
            let for_size = (MORE_OVERTIME[0] * group.size().saturating_sub(32)).min(MORE_OVERTIME[1]);
            deadline = Instant::now() + (plan.timeout / 2).clamp(OVERTIME[0], OVERTIME[1]).max(for_size);
            self.setting.missing = Some(missing.message().to_owned());
        }

        let host = |rank| absence(&group, rank).is_none().then(|| group.placement(rank));
        let sample = Sample::new((0..group.size()).map(Rank).map(host), args.peers);
        self.setting.sample_width = sample.as_ref().map(Sample::width);
        let gate = Gate { strict: args.strict, rails: args.expect_rails, rate: args.min_bandwidth };
        let terms = Terms { gate, bandwidth: args.bandwidth || gate.rate.is_some(), patience, kind: plan.transport };
        let result = Session::new(&group, &voice.progress, sample.as_ref(), deadline)
            .and_then(|mut session| self.test(&mut session, terms));
        let result = missing.map_or(result.clone(), |missing| Err(along_with(missing, result.err(), gate)));
        voice.progress.set(|| "closing".into());
        let left = || deadline.saturating_duration_since(Instant::now()).max(LAST_STEP);
        if let Err(error) = result.and_then(|()| self.phase("barrier", |_| group.within(left()).barrier())) {
            self.blamed_hosts = error.blamed().iter().filter_map(|rank| group.placement(rank).0).collect();
            let _ = group.close_within(left().min(FAILED_CLOSE));
            return Err(error);
        }
        self.phase("close", |_| group.close_within(left()))
    }

    fn test(&mut self, session: &mut Session<'_>, terms: Terms) -> Result<(), Error> {
        let group = session.group;
        self.findings.routing = nics::Routing::new(terms.kind);
        self.test_links(session, terms)?;
        if terms.bandwidth {
            let peers = timing::peers_to_time(&self.findings, session);
            self.phase("bandwidth", |found| timing::measure(found, session, &peers))
                .inspect_err(|e| group.abort(e.message()))?;
        }
        self.note_details(group);
        let failure = if group.rank() == Rank::ROOT { self.judge(session, terms) } else { self.obey(session, terms) };
        failure.map_err(|own| group.failure().unwrap_or(own))?.map_or(Ok(()), |failure| Err(failure.error()))
    }

    fn test_links(&mut self, session: &mut Session<'_>, terms: Terms) -> Result<(), Error> {
        let (group, rail_wait) = (session.group, if terms.gate.strict { STRICT_RAIL_WAIT } else { RAIL_WAIT });
        self.phase("connect", |found| found.connect(session, rail_wait));
        self.phase("exchange", |found| found.exchange(session, terms.patience))
            .inspect_err(|e| group.abort(e.message()))?;
        self.phase("latency", |found| found.measure_latency(session));
        Ok(())
    }

    /// Does this rank's part of `pairs`.
    fn retest(&mut self, session: &mut Session<'_>, terms: Terms, pairs: &[Pair], time: Duration) -> Result<(), Error> {
        let (group, deadline) = (session.group, session.deadline);
        let partners = |is_timed: bool| -> Vec<Rank> {
            let own = pairs.iter().filter(|pair| pair.is_timed == is_timed && pair.ranks.contains(&group.rank().0));
            own.flat_map(|pair| pair.ranks).map(Rank).filter(|&it| it != group.rank() && it.0 < group.size()).collect()
        };
        let mut earlier = std::mem::replace(&mut session.peers, partners(false));
        session.peers.retain(|peer| !earlier.contains(peer));
        session.deadline = Instant::now().checked_add(time).map_or(deadline, |end| end.min(deadline));
        let linked = if session.peers.is_empty() { Ok(()) } else { self.test_links(session, terms) };
        earlier.append(&mut session.peers);
        session.peers = earlier;
        let result = linked.and_then(|()| timing::measure(&mut self.findings, session, &partners(true)));
        session.deadline = if group.rank() == Rank::ROOT { session.earliest_deadline } else { deadline };
        result.inspect_err(|error| group.abort(error.message()))
    }

    /// What has stopped the whole group is the cause of whatever the links then showed.
    fn report(&mut self, session: &Session<'_>, kind: TransportKind) -> Result<Report, Error> {
        let group = session.group;
        group.failure().map_or(Ok(()), Err)?;
        let mut report = self.findings.report(session);
        report.address = gather::address_of(group, group.rank());
        if kind == TransportKind::Tcp && group.local_rank() == 0 {
            report.idle_rdma = devices::active_rdma_ports();
        }
        if self.findings.has_seen_another_host(session) {
            report.nics = nics::survey(kind);
        }
        Ok(report)
    }

    /// Rank 0's part.
    fn judge(&mut self, session: &mut Session<'_>, terms: Terms) -> Result<Option<Failure>, Error> {
        let everyone = session.absent.complement(session.group.size());
        self.phase("gather", |found| gather::collect(session, found, everyone, 0.85));
        let (mut retests, start) = (Retests::new(terms.gate.rate), Instant::now());
        let last_start = session.after(RETESTS.1).min(start + RETESTS.0);
        let (mut witnesses, hosts) = loop {
            let own = self.report(session, terms.kind)?;
            let witnesses = gather::witnesses(session, own);
            let hosts = Hosts::new(&witnesses);
            let pairs = retests.next(&witnesses, &hosts);
            if pairs.is_empty() || Instant::now() >= last_start {
                break (witnesses, hosts);
            }
            let time = session.after(0.5).saturating_duration_since(Instant::now());
            session.order(session.round + 1, Order::Retest(pairs.clone(), time));
            self.retest(session, terms, &pairs, time)?;
            let ranks: RankSet = pairs.iter().flat_map(|pair| pair.ranks).map(Rank).collect();
            gather::collect(session, &self.findings, ranks, 0.6);
        };
        if session.round > 0 {
            self.phases.push(("retest", start.elapsed()));
        }
        retests.mark_unsure(&mut witnesses, &hosts);
        let verdict = verdict::judge(&witnesses, &hosts, terms.gate);
        session.order(session.round + 1, Order::Verdict(verdict.failure.clone()));
        Ok(self.judged.insert((witnesses, hosts, verdict)).2.failure.clone())
    }

    /// Any other rank's.
    fn obey(&mut self, session: &mut Session<'_>, terms: Terms) -> Result<Option<Failure>, Error> {
        let mut uplink = Uplink::default();
        loop {
            let report = self.report(session, terms.kind)?;
            match self.phase("gather", |found| uplink.submit(session, found, report)) {
                Some(Order::Retest(pairs, time)) => self.retest(session, terms, &pairs, time)?,
                Some(Order::Verdict(failure)) => {
                    self.has_verdict = failure.is_some() || self.setting.missing.is_some();
                    return Ok(failure);
                }
                None => return Err(gather::own_verdict(session, self.findings.report(session))),
            }
        }
    }

    fn note_details(&mut self, group: &Group) {
        self.setting.details = self.findings.links.iter().filter_map(|link| link.detail().map(str::to_owned)).collect();
        if self.setting.details.is_empty() && !group.transport_detail().is_empty() {
            self.setting.details.insert(group.transport_detail().to_owned());
        }
    }

    fn phase<T>(&mut self, name: &'static str, work: impl FnOnce(&mut Findings) -> T) -> T {
        let start = Instant::now();
        let result = work(&mut self.findings);
        match self.phases.iter_mut().find(|phase| phase.0 == name) {
            Some((_, took)) => *took += start.elapsed(),
            None => self.phases.push((name, start.elapsed())),
        }
        tracing::info!(phase = name, took = ?start.elapsed(), "check");
        result
    }
}

fn expected_hosts() -> Result<Vec<String>, Error> {
    let mut settings = wireup_group::internal::Settings::from_env()?;
    settings.place_by_host().map(|()| settings.expected_hosts)
}

/// The missing ranks stay the cause, and take all the blame unless demands were made of each host.
fn along_with(missing: Error, found: Option<Error>, gate: Gate) -> Error {
    let Some(found) = found else { return missing };
    let text = format!("{}; among those that came: {}", missing.message(), found.message());
    let mut blamed = missing.blamed().clone();
    if found.kind() != ErrorKind::TimedOut && (gate.rails.is_some() || gate.rate.is_some()) {
        blamed.merge(found.blamed());
    }
    Error::new(missing.kind(), missing.phase(), text).blaming(blamed)
}
