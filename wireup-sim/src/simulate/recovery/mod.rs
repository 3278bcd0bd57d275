//! Whole ranks under [`FailurePolicy::Recover`]: faults, then calm, then a demand for progress (I14).

pub mod scale;
mod worker;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use wireup_core::{Epoch, ErrorKind, FailurePolicy, Phase, Rank, Time};
use wireup_job::{Job, JobConfig};

use self::worker::{Fact, Worker};
use super::network::{Network, SimTransport, locator};
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I9, I12, I14};

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a process may wait to be admitted, and how long a run may take to come to rest.
const JOIN_TIMEOUT: Duration = Duration::from_secs(25);
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
enum Fault {
    /// With whether its peers see it exit. It may be started again.
    Kill(usize, bool),
    Leave(usize),
    Start(usize),
    Freeze(usize),
    Thaw(usize),
    /// The hosts of one side, and whether the wall rejects or drops.
    Partition(Vec<bool>, bool),
    Heal,
    /// The next process to be given a generation dies at once, and so does one that waits to be admitted.
    Ambush,
}

/// What some runs have come to.
#[derive(Debug, Default)]
pub struct Tally {
    pub generations: u64,
    pub admitted: u64,
    pub excluded: u64,
    pub without_quorum: u64,
}

impl Tally {
    pub fn add(&mut self, other: Tally) {
        self.generations += other.generations;
        self.admitted += other.admitted;
        self.excluded += other.excluded;
        self.without_quorum += other.without_quorum;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally { generations, admitted, excluded, without_quorum } = self;
        write!(
            f,
            "{generations} later generations, {admitted} admitted, {excluded} left out, {without_quorum} without a quorum"
        )
    }
}

struct Run {
    network: Rc<RefCell<Network>>,
    rng: Rng,
    trace: bool,
    size: u32,
    fanout: u32,
    has_two_transports: bool,
    /// By host, its process and that one's id.
    workers: Vec<Option<(u32, Worker)>>,
    frozen: Vec<bool>,
    started: u32,
    faults: Vec<(Time, Fault)>,
    is_ambush: bool,
    /// Whether nothing has happened but the loss of fewer than half of the ranks, so that no other may fail.
    is_mild: bool,
    /// What has been learnt, and by which process.
    known: BTreeMap<(u64, u64, u64), Vec<(u32, Fact)>>,
    tally: Tally,
}

impl Run {
    fn now(&self) -> Time {
        self.network.borrow().now
    }

    fn say(&self, text: fmt::Arguments<'_>) {
        if self.trace {
            println!("{:>10.4?} {text}", self.now() - Time::ZERO);
        }
    }

    fn start(&mut self, host: usize) {
        let mut config = JobConfig::new(Some(Rank(host as u32)), self.size);
        (config.policy, config.fanout) = (FailurePolicy::Recover, self.fanout);
        (config.endpoint.peer_timeout, config.endpoint.timeout) = (PEER_TIMEOUT, JOIN_TIMEOUT);
        config.endpoint.heartbeats = true;
        if self.started >= self.size && (host > 0 || self.rng.bool()) {
            config.join_at =
                (0..self.workers.len()).filter(|&other| other != host).map(|other| locator(other, 0)).collect();
        }
        self.started += 1;
        let transport = |plane| SimTransport::new(&self.network, host, plane).with_pid(self.started);
        let mut job =
            Job::new(transport(0), self.has_two_transports.then(|| transport(1)), config).expect("it is valid");
        if host > 0 {
            job.set_root(vec![locator(0, 0)]);
        }
        self.workers[host] = Some((self.started, Worker::new(job, Duration::from_millis(self.rng.u64(50..300)))));
        self.network.borrow_mut().wake(host, Time::ZERO);
    }

    fn plan(&mut self, from: Time) {
        let (rng, size) = (&mut self.rng, self.size as usize);
        let (mut at, mut lost) = (from, 0);
        for _ in 0..rng.u32(1..=4) {
            // Faults come in the middle of the recovery from the one before, or long after it.
            let scale = [1_000, 30_000, 1_000_000][rng.usize(..3)];
            at = at + Duration::from_micros(rng.u64(..scale));
            let (host, later) =
                (if rng.u8(..3) == 0 { 0 } else { rng.usize(..size) }, at + Duration::from_millis(rng.u64(1..6000)));
            let kind = rng.u8(..10);
            self.faults.extend(match kind {
                0..=3 => vec![(at, Fault::Kill(host, rng.bool())), (later, Fault::Start(host))],
                4 => vec![(at, Fault::Kill(host, rng.bool()))],
                5 => vec![(at, Fault::Leave(host)), (later, Fault::Start(host))],
                6 => vec![(at, Fault::Freeze(host)), (later, Fault::Thaw(host))],
                7 => vec![(at, Fault::Kill(host, false)), (at, Fault::Start(host)), (at, Fault::Ambush)],
                _ => vec![
                    (at, Fault::Partition((0..size).map(|_| rng.bool()).collect(), rng.bool())),
                    (later, Fault::Heal),
                ],
            });
            lost += if kind <= 5 { 1 } else { size };
        }
        self.is_mild = lost * 2 < size;
        self.faults.sort_by_key(|fault| fault.0);
        self.faults.reverse();
    }

    fn kill(&mut self, host: usize, is_seen: bool) {
        self.frozen[host] = false;
        if self.workers[host].take().is_some() {
            let network = &mut *self.network.borrow_mut();
            if is_seen { network.exit_in_sight(host) } else { network.exit(host) }
        }
    }

    fn apply(&mut self, fault: Fault) {
        self.say(format_args!("{fault:?}"));
        match fault {
            Fault::Kill(host, is_seen) => self.kill(host, is_seen),
            Fault::Leave(host) => {
                self.workers[host].iter_mut().filter(|it| !it.1.is_closing()).for_each(|it| it.1.close())
            }
            Fault::Start(host) if self.workers[host].is_none() => self.start(host),
            Fault::Start(_) => {}
            Fault::Freeze(host) => self.frozen[host] = true,
            Fault::Thaw(host) => self.frozen[host] = false,
            Fault::Partition(side, rejects) => self.network.borrow_mut().partition(side, rejects),
            Fault::Heal => self.network.borrow_mut().partition(Vec::new(), false),
            Fault::Ambush => self.is_ambush = true,
        }
        (0..self.workers.len()).for_each(|host| self.network.borrow_mut().wake(host, Time::ZERO));
    }

    fn lives(&self, pid: u32) -> bool {
        self.workers.iter().flatten().any(|(other, worker)| *other == pid && !worker.is_closing())
    }

    fn learn(&mut self, pid: u32, epoch: Epoch, (generation, step, fact): (u64, u64, Fact)) -> Result<(), Breach> {
        let key = (epoch.get(), generation, step);
        let rival =
            self.known.get(&key).into_iter().flatten().find(|(other, theirs)| *theirs != fact && self.lives(*other));
        I14.require(rival.is_none(), || {
            format!("in generation {generation}, process {pid} has {fact:?}, and another {rival:?}")
        })?;
        self.tally.generations += u64::from(generation > 0 && step == 0 && !self.known.contains_key(&key));
        if step == 0 {
            self.say(format_args!("process {pid} is in generation {generation}: {fact:?}"));
        }
        self.known.entry(key).or_default().push((pid, fact));
        Ok(())
    }

    fn step(&mut self, host: usize) -> Result<(), Breach> {
        let Some((pid, worker)) = self.workers[host].as_mut().filter(|_| !self.frozen[host]) else { return Ok(()) };
        let (pid, was_member) = (*pid, worker.job.epoch().is_some());
        worker.run()?;
        let (facts, epoch, error) = (std::mem::take(&mut worker.facts), worker.job.epoch(), worker.error.take());
        let (is_over, deadline) = (worker.job.poll_close().is_some(), worker.next_deadline());
        let has_grown =
            facts.iter().any(|fact| matches!(&fact.2, Fact::Members(all) if all.iter().any(|&it| it > self.size)));
        self.network.borrow_mut().wake(host, deadline);
        self.tally.admitted += u64::from(!was_member && facts.first().is_some_and(|fact| fact.0 > 0));
        facts.into_iter().try_for_each(|fact| self.learn(pid, epoch.expect("it has joined"), fact))?;
        if let Some(error) = error {
            self.say(format_args!("process {pid} fails: {error:?}"));
            self.judge(host, &error, epoch.is_some())?;
        }
        if is_over {
            self.kill(host, false);
        }
        if has_grown && std::mem::take(&mut self.is_ambush) {
            let waiter = (0..self.workers.len())
                .find(|&it| self.workers[it].as_ref().is_some_and(|it| it.1.job.epoch().is_none()));
            let victim = waiter.filter(|_| self.rng.bool()).unwrap_or(host);
            self.apply(Fault::Kill(victim, false));
        }
        Ok(())
    }

    fn judge(&mut self, host: usize, error: &wireup_core::Error, was_member: bool) -> Result<(), Breach> {
        let has_group = self.workers.iter().flatten().any(|it| it.1.job.epoch().is_some() && !it.1.is_closing());
        match error.kind() {
            // The root of a new group has died with the roster half sent, which fails the start-up under any policy.
            ErrorKind::PeerFailed if error.phase() == Phase::Join && self.workers[0].is_none() => return Ok(()),
            _ if !was_member => {
                return I9.require(!has_group, || format!("a process is not let into a group that runs: {error}"));
            }
            ErrorKind::NoQuorum => self.tally.without_quorum += 1,
            ErrorKind::Excluded => {
                self.tally.excluded += 1;
                // It comes back as a newcomer, once it has closed.
                if self.started < self.size + 8 {
                    let at = self.now() + Duration::from_secs(1);
                    self.faults.insert(self.faults.partition_point(|fault| fault.0 > at), (at, Fault::Start(host)));
                }
            }
            _ => return Err(I12.broken(format!("the group fails: {error:?}"))),
        }
        I12.require(!self.is_mild, || format!("a rank that lives and has a majority fails: {error}"))
    }

    /// Runs until `is_over`, and says whether that came by `deadline`.
    fn run_until(&mut self, deadline: Time, is_over: impl Fn(&Run) -> bool) -> Result<bool, Breach> {
        for _ in 0..5_000_000 {
            let (wake, fault) = (self.network.borrow().next_wake(), self.faults.last().map_or(Time::NEVER, |it| it.0));
            if is_over(self) || wake.min(fault) > deadline {
                return Ok(is_over(self));
            }
            if let Some((at, fault)) = self.faults.pop_if(|_| fault <= wake) {
                self.network.borrow_mut().now = self.now().max(at);
                self.apply(fault);
            } else if let Some(host) = { self.network.borrow_mut().pop_wake() } {
                self.step(host)?;
            }
        }
        Err(I9.broken("the job spins".into()))
    }

    fn has_progressed(&self, since: Time) -> bool {
        self.workers.iter().flatten().all(|(_, worker)| worker.progressed_from >= Some(since) && !worker.is_closing())
    }
}

/// One run. Where it ends, every process that is left has finished a step with all the others since the last fault.
pub fn run_seed(seed: u64, trace: bool) -> Result<Tally, Breach> {
    let mut rng = Rng::with_seed(seed);
    let (size, rails, delay) = (rng.usize(2..=9), rng.usize(1..=2), Duration::from_micros(rng.u64(20..2000)));
    let mut run = Run {
        network: Rc::new(RefCell::new(Network::new(rng.fork(), &vec![rails; size], delay))),
        trace,
        size: size as u32,
        fanout: [2, 3, 32][rng.usize(..3)],
        has_two_transports: rng.u8(..4) == 0,
        workers: (0..size).map(|_| None).collect(),
        frozen: vec![false; size],
        started: 0,
        faults: Vec::new(),
        is_ambush: false,
        is_mild: true,
        known: BTreeMap::new(),
        tally: Tally::default(),
        rng,
    };
    (0..size).for_each(|host| run.start(host));
    let has_formed = run.run_until(Time::ZERO + PATIENCE, |run| run.has_progressed(Time::ZERO))?;
    I9.require(has_formed, || "the group does not form".into())?;
    run.plan(run.now());
    loop {
        run.run_until(Time::NEVER, |run| run.faults.is_empty())?;
        let calm = run.now();
        let is_over = run.run_until(calm + PATIENCE, |run| !run.faults.is_empty() || run.has_progressed(calm))?;
        I9.require(is_over, || "the faults are over, and a process has neither progress nor an error".into())?;
        if run.faults.is_empty() {
            return Ok(run.tally);
        }
    }
}

#[test]
fn the_first_seeds_keep_one_history_and_recover() {
    let mut tally = Tally::default();
    (0..100).for_each(|seed| tally.add(run_seed(seed, false).unwrap_or_else(|breach| panic!("seed {seed}: {breach}"))));
    assert!(
        tally.generations > 100 && tally.admitted > 30 && tally.excluded > 0 && tally.without_quorum > 0,
        "too easy: {tally}"
    );
}

/// Newcomers that dial each other, and one whose sponsor dies before any other member has heard of it.
#[test]
fn rare_seeds_recover() {
    [2151, 9819, 1224].into_iter().for_each(|seed| _ = run_seed(seed, false).unwrap());
}
