//! One seeded run of a small group: the production `Job` on the virtual network, faults, healing, and a demand for an
//! end that is right.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use wireup_core::internal::{Job, JobConfig};
use wireup_core::{Error, ErrorKind, Rank, RankSet, Secret, Time};

use super::faults::{self, Fault};
use super::network::{Network, SimTransport, locator};
use super::program::{Plan, Program, Witness};

const TIMEOUT: Duration = Duration::from_secs(90);
/// By when every rank has finished or holds an error: one deadline to join and one to close, with room to spare.
const LIMIT: Duration = Duration::from_secs(240);
/// More steps than any run needs. One that takes them is spinning.
const MAX_STEPS: u64 = 2_000_000;

/// What runs have been through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    /// Faults that struck while some rank was still running.
    pub faults: u64,
    /// Runs in which a rank was killed.
    pub crashes: u64,
    /// Runs in which a fault kept the last words of a rank from a peer until it had exited, so that it was taken for
    /// dead. No protocol whose close is bounded can rule that out.
    pub lost_goodbyes: u64,
}

enum Process {
    NotStarted(Time),
    Running(Box<Program>),
    Ended(Result<(), Error>),
    Killed,
}

struct World {
    network: Rc<RefCell<Network>>,
    plan: Plan,
    config: JobConfig,
    assigns_ranks: bool,
    processes: Vec<Process>,
    ranks: Vec<Option<Rank>>,
    stalled_until: Vec<Time>,
    timers: Vec<Time>,
    ended_at: Vec<Time>,
    /// The processes that a fault has touched.
    touched: Vec<bool>,
    witness: Witness,
    trace: bool,
}

/// Runs the group that `seed` stands for, and adds to `summary`. With `trace` it prints what happens.
pub fn run_seed(seed: u64, trace: bool, summary: &mut Summary) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let size = rng.usize(1..=9);
    let rails: Vec<usize> = (0..size).map(|_| rng.usize(1..=3)).collect();
    let delay = Duration::from_micros([50, 1000, 10_000][rng.usize(..3)]);
    let mut faults = faults::plan(&mut rng, &rails, delay * 60);

    let mut config = JobConfig::new(None, size as u32);
    (config.endpoint.timeout, config.connect_timeout, config.endpoint.heartbeats) = (TIMEOUT, TIMEOUT, true);
    config.endpoint.secret = rng.bool().then(|| Secret::new("simulated"));
    config.endpoint.budget_bytes = [256 << 10, 64 << 20][rng.usize(..2)];
    config.fanout = rng.u32(1..=3);
    let mut world = World {
        network: Rc::new(RefCell::new(Network::new(rng.fork(), &rails, delay))),
        plan: Plan::new(&mut rng, size as u32),
        config,
        assigns_ranks: rng.u8(..4) == 0,
        processes: (0..size).map(|_| Process::NotStarted(Time::ZERO + delay * rng.u32(..10))).collect(),
        ranks: vec![None; size],
        stalled_until: vec![Time::ZERO; size],
        timers: vec![Time::NEVER; size],
        ended_at: vec![Time::NEVER; size],
        touched: vec![false; size],
        witness: Witness::default(),
        trace,
    };
    (0..size).for_each(|process| world.network.borrow_mut().wake(process, Time::ZERO));

    for _ in 0..MAX_STEPS {
        if world.processes.iter().all(|process| matches!(process, Process::Ended(_) | Process::Killed)) {
            return world.judge(summary);
        }
        let next = world.network.borrow().next_wake();
        if let Some((at, host, fault)) = faults.pop_if(|fault| fault.0 <= next) {
            summary.faults += u64::from(!matches!(fault, Fault::Mend(_)));
            world.inject(at, host, fault);
        } else if next > Time::ZERO + LIMIT {
            return Err(format!("I9: after {LIMIT:?}, {}", world.describe_running()));
        } else {
            let process = world.network.borrow_mut().pop_wake();
            process.map_or(Ok(()), |process| world.step(process))?;
        }
    }
    Err(format!("it spins: after {MAX_STEPS} steps, {}", world.describe_running()))
}

impl World {
    fn say(&self, process: usize, what: impl std::fmt::Debug) {
        if self.trace {
            eprintln!("{:>12.6}s h{process} {what:?}", (self.network.borrow().now - Time::ZERO).as_secs_f64());
        }
    }

    fn inject(&mut self, at: Time, host: usize, fault: Fault) {
        self.network.borrow_mut().now = at;
        self.say(host, fault);
        self.touched[host] |= !matches!(self.processes[host], Process::Ended(_));
        let network = &mut *self.network.borrow_mut();
        match fault {
            Fault::Reset => network.reset_links(host).into_iter().for_each(|process| self.touched[process] = true),
            Fault::Cut(rail) => network.cut(host, rail, false),
            Fault::Mend(rail) => network.cut(host, rail, true),
            Fault::Stall(span) => self.stalled_until[host] = self.stalled_until[host].max(at + span),
            Fault::Crash | Fault::PowerOff => {
                if matches!(fault, Fault::PowerOff) {
                    network.cut(host, None, false);
                }
                network.exit(host);
                self.processes[host] = Process::Killed;
            }
        }
    }

    fn step(&mut self, process: usize) -> Result<(), String> {
        let now = self.network.borrow().now;
        let not_before = match self.processes[process] {
            Process::NotStarted(at) => at.max(self.stalled_until[process]),
            _ => self.stalled_until[process],
        };
        if now < not_before {
            self.network.borrow_mut().wake(process, not_before);
            return Ok(());
        }
        if let Process::NotStarted(_) = self.processes[process] {
            let rank = (process == 0 || !self.assigns_ranks).then_some(Rank(process as u32));
            let transport = SimTransport::new(&self.network, process);
            let mut job =
                Job::new(transport, None, JobConfig { rank, ..self.config.clone() }).map_err(|e| e.to_string())?;
            job.set_root(vec![locator(0, 0)]);
            self.processes[process] = Process::Running(Box::new(Program::new(job)));
        }
        let Process::Running(program) = &mut self.processes[process] else { return Ok(()) };
        let result = program.run(&self.plan, &mut self.witness)?;
        let (deadline, events) =
            (program.job.next_deadline(), std::iter::from_fn(|| program.job.poll_event()).collect::<Vec<_>>());
        self.ranks[process] = program.job.rank();
        events.into_iter().for_each(|event| self.say(process, event));
        if let Some(result) = result {
            self.say(process, (self.ranks[process], &result));
            self.network.borrow_mut().exit(process);
            (self.processes[process], self.ended_at[process]) = (Process::Ended(result), now);
        } else if deadline < self.timers[process] || self.timers[process] <= now {
            self.timers[process] = deadline;
            self.network.borrow_mut().wake(process, deadline);
        }
        Ok(())
    }

    fn describe_running(&self) -> String {
        let running = self.processes.iter().enumerate().filter_map(|(index, process)| match process {
            Process::Running(program) => Some(format!("h{index} is still in phase {}", program.job.status().phase)),
            _ => None,
        });
        running.collect::<Vec<_>>().join(", ")
    }

    /// With no crash every rank must succeed. With one, an error may blame only the victim.
    fn judge(&self, summary: &mut Summary) -> Result<(), String> {
        let killed = self.processes.iter().position(|process| matches!(process, Process::Killed));
        let errors = self.processes.iter().enumerate().filter_map(|(index, process)| match process {
            Process::Ended(Err(error)) => Some((index, error)),
            _ => None,
        });
        // A victim may not have learnt its rank, so the guilty are the ranks that no survivor holds.
        let survivors: RankSet = (0..self.processes.len())
            .filter(|&index| Some(index) != killed)
            .filter_map(|index| self.ranks[index])
            .collect();
        let left_unheard = |blamer: usize, error: &Error, rank: Rank| {
            let seems_dead = matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable);
            let Some(process) = self.ranks.iter().position(|held| *held == Some(rank)) else { return false };
            let struck = self.touched[process] || self.touched[blamer];
            seems_dead && struck && self.ended_at[process] < self.ended_at[blamer]
        };
        let all_who_give = |error: &Error| {
            let givers = errors.clone().filter(|other| other.1 == error);
            givers.map(|other| other.0).collect::<Vec<_>>()
        };
        let mut lost_goodbye = false;
        for (index, error) in errors.clone() {
            let innocent: RankSet =
                error.blamed().iter().filter(|&rank| killed.is_none() || survivors.contains(rank)).collect();
            // A rank that has not heard from the root by the time that has given up can only name the root.
            let never_met =
                killed.is_some() && error.phase() == wireup_core::Phase::Join && innocent == Rank::ROOT.into();
            if !innocent.is_empty()
                && innocent
                    .iter()
                    .all(|rank| all_who_give(error).iter().any(|&blamer| left_unheard(blamer, error, rank)))
            {
                lost_goodbye = true;
            } else if !never_met && (killed.is_none() || !innocent.is_empty()) {
                return Err(format!("h{index} failed with killed = {killed:?}: {error}"));
            }
        }
        summary.crashes += u64::from(killed.is_some());
        summary.lost_goodbyes += u64::from(lost_goodbye);
        Ok(())
    }
}
