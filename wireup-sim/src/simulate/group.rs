//! One seeded run of a small group: the production `Job` on the virtual network, faults, healing, and a demand for an
//! end that is right.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use wireup_core::internal::Identity;
use wireup_core::{Rank, Secret, Time};
use wireup_job::JobConfig;
use wireup_job::Voice;

use super::faults::{self, Fault, Ordeal, PEER_TIMEOUT};
use super::judge::{Dossier, Judge, Summary};
use super::network::{Network, SimTransport, locator};
use super::plan::Plan;
use super::program::Program;
use super::witness::Witness;
use crate::member::Member;
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::I9;

/// To join, and to connect.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A close outlasts a peer that is slow to receive because it rests, or waits for a third rank.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(500);
/// By when every rank has finished or holds an error: deadlines to join, connect and close, and the rests.
const LIMIT: Duration = Duration::from_secs(1000);
/// More steps than any run needs. One that takes them is spinning.
const MAX_STEPS: u64 = 300_000;
/// How long a process that spins polls one link alone.
const SPIN: Duration = Duration::from_micros(100);

enum Life {
    NotStarted,
    Running(Box<Program>),
    Over,
}

struct Process {
    life: Life,
    config: JobConfig,
    spins: bool,
    /// While it spins, when its next full poll is due.
    full_poll_at: Option<Time>,
    stalled_until: Time,
    /// The pauses that are to follow its next polls.
    dozes: Vec<Duration>,
    timer: Time,
}

struct World {
    network: Rc<RefCell<Network>>,
    rng: Rng,
    plan: Plan,
    rails: Vec<usize>,
    two_transports: bool,
    processes: Vec<Process>,
    witness: Witness,
    judge: Judge,
    trace: bool,
}

/// Runs the group that `seed` stands for. With `trace` it prints what happens.
pub fn run_seed(seed: u64, trace: bool) -> Result<Summary, Breach> {
    let mut rng = Rng::with_seed(seed);
    let size = rng.usize(1..=9);
    let rails: Vec<usize> = (0..size).map(|_| rng.usize(1..=3)).collect();
    let delay = Duration::from_micros([50, 1000, 10_000][rng.usize(..3)]);
    let plan = Plan::new(&mut rng, size as u32, delay);
    let window = if plan.rest().is_zero() || rng.bool() { delay * 60 } else { Duration::from_secs(4) };
    let mut faults = faults::plan(&mut rng, &rails, window, !plan.is_mismatched());
    let mut world = World::new(rng, plan, rails, delay, &faults, trace);

    for _ in 0..MAX_STEPS {
        if world.processes.iter().all(|process| matches!(process.life, Life::Over)) {
            return world.judge.check_timing(&world.plan).map(|()| world.judge.summary);
        }
        let next = world.network.borrow().next_wake();
        if let Some((at, host, fault)) = faults.pop_if(|fault| fault.0 <= next) {
            world.inject(at, host, fault);
        } else if next > Time::ZERO + LIMIT {
            return Err(I9.broken(format!("after {LIMIT:?}, {}", world.describe_running())));
        } else {
            let process = world.network.borrow_mut().pop_wake().expect("there is a next one");
            world.step(process).map_err(|breach| breach.invariant.broken(format!("h{process}: {}", breach.what)))?;
        }
    }
    Err(I9.broken(format!("it spins: after {MAX_STEPS} steps, {}", world.describe_running())))
}

impl World {
    fn new(
        mut rng: Rng,
        plan: Plan,
        rails: Vec<usize>,
        delay: Duration,
        faults: &[(Time, usize, Fault)],
        trace: bool,
    ) -> World {
        let mut config = JobConfig::new(None, plan.size);
        (config.endpoint.timeout, config.connect_timeout, config.endpoint.peer_timeout) =
            (CLOSE_TIMEOUT, TIMEOUT, PEER_TIMEOUT);
        config.endpoint.secret = rng.bool().then(|| Secret::new("simulated"));
        (config.endpoint.budget_bytes, config.endpoint.copy_budget_bytes) = (plan.budget_bytes, plan.copy_budget_bytes);
        config.join_timeout = Some(TIMEOUT);
        (config.fanout, config.policy) = (rng.u32(1..=3), plan.policy);
        let ordeal = faults
            .iter()
            .find_map(|fault| if let Fault::Ordeal(ordeal) = fault.2 { Some((fault.1, ordeal)) } else { None });
        let (assigns_ranks, two_transports) = (rng.u8(..4) == 0, rng.u8(..3) == 0);
        config.together_from = if rng.bool() { 0 } else { config.together_from };
        config.page_bits = [0, 1, config.page_bits][rng.usize(..3)];
        let speaker = rng.usize(..2 * plan.size as usize);
        let mut network = Network::new(rng.fork(), &rails, delay);
        let process = |index: usize| {
            let mut config =
                JobConfig { rank: (index == 0 || !assigns_ranks).then_some(Rank(index as u32)), ..config.clone() };
            config.endpoint.heartbeats = match ordeal.filter(|ordeal| ordeal.0 == index) {
                Some((_, Ordeal::RarePolls(_))) => false,
                Some((_, Ordeal::Coma(_))) => true,
                _ => rng.u8(..4) > 0,
            };
            if speaker < plan.size as usize && rng.u8(..4) > 0 {
                let through = Voice::Through(Identity::whoever(&[locator(speaker, 0)]));
                config.voice = if index == speaker { Voice::Speaker } else { through };
            }
            let (spins, stalled_until) = (rng.bool(), Time::ZERO + delay * rng.u32(..10));
            network.wake(index, stalled_until);
            let (life, timer) = (Life::NotStarted, Time::NEVER);
            Process { life, config, spins, full_poll_at: None, stalled_until, dozes: Vec::new(), timer }
        };
        let processes: Vec<_> = (0..rails.len()).map(process).collect();
        let dossier = |process: &Process| Dossier { rank: process.config.rank, ..Dossier::default() };
        let judge = Judge::new(processes.iter().map(dossier).collect());
        // A stall lasts for some seconds after the last fault has begun.
        let healed_at = faults.first().map_or(Time::ZERO, |last| last.0 + Duration::from_secs(3));
        let healed_at = if ordeal.is_some() || plan.is_mismatched() { Time::NEVER } else { healed_at };
        let witness = Witness::new(plan.size, healed_at, faults.is_empty());
        let world = World {
            network: Rc::new(network.into()),
            rng,
            plan,
            rails,
            two_transports,
            processes,
            witness,
            judge,
            trace,
        };
        world
            .say(0, format_args!("{:?}, {:?} rails, two transports: {two_transports}", world.plan.policy, world.rails));
        world
    }

    fn say(&self, process: usize, what: impl std::fmt::Debug) {
        if self.trace {
            say(&self.network, process, what);
        }
    }

    fn inject(&mut self, at: Time, host: usize, fault: Fault) {
        self.network.borrow_mut().now = at;
        self.say(host, fault);
        self.judge.summary.faults +=
            u64::from(!matches!(fault, Fault::Mend(_) | Fault::Relieve | Fault::Memory(true) | Fault::Ordeal(_)));
        let (process, dossiers) = (&mut self.processes[host], &mut self.judge.dossiers);
        dossiers[host].touched |= !matches!(process.life, Life::Over);
        dossiers[host].hindered |=
            !matches!((&process.life, fault), (Life::Over, _) | (_, Fault::Reset | Fault::Memory(_)));
        dossiers[host].conduct.short |= matches!(fault, Fault::Starve | Fault::Memory(false));
        let network = || self.network.borrow_mut();
        match fault {
            Fault::Reset => {
                network().reset_links(host).into_iter().for_each(|process| dossiers[process].touched = true)
            }
            Fault::Cut(rail) => network().cut(host, rail, false),
            Fault::Mend(rail) => network().cut(host, rail, true),
            Fault::Stall(span) => process.stalled_until = process.stalled_until.max(at + span),
            Fault::Starve => network().starve(host, false),
            Fault::Relieve => network().starve(host, true),
            Fault::Memory(has_some) => {
                if let Life::Running(program) = &mut process.life {
                    program.member.job.deny_allocations_over(if has_some { usize::MAX } else { 30_000 });
                    program.lacked_memory = true;
                }
            }
            Fault::Ordeal(_) if matches!(process.life, Life::Over) => {}
            Fault::Ordeal(ordeal) => self.begin_ordeal(at, host, ordeal),
        }
    }

    fn begin_ordeal(&mut self, at: Time, host: usize, ordeal: Ordeal) {
        (self.judge.ordeal, self.judge.summary.ordeals) = (Some((at, ordeal)), 1);
        let (process, conduct) = (&mut self.processes[host], &mut self.judge.dossiers[host].conduct);
        let network = || self.network.borrow_mut();
        match ordeal {
            Ordeal::Crash | Ordeal::PowerOff => {
                conduct.dead = true;
                if ordeal == Ordeal::PowerOff {
                    network().cut(host, None, false);
                }
                self.end(host);
            }
            Ordeal::Coma(span) => (conduct.silent, process.stalled_until) = (true, at + span),
            Ordeal::Famine => {
                (conduct.short, conduct.silent) = (true, true);
                network().starve(host, false);
                network().reset_links(host).into_iter().for_each(|process| self.judge.dossiers[process].touched = true);
            }
            Ordeal::Abort => {
                if let Life::Running(program) = &mut process.life
                    && program.rank().is_some_and(|rank| !self.witness.records[rank as usize].closing)
                {
                    conduct.aborted = true;
                    program.member.job.abort("the seed says so");
                    network().wake(host, at);
                }
            }
            Ordeal::Suspension(span) => self.processes.iter_mut().for_each(|process| process.stalled_until = at + span),
            Ordeal::RarePolls(span) => (process.stalled_until, process.dozes) = (at + span, vec![span; 2]),
            Ordeal::DeadRail => network().cut(host, Some(self.rails[host] - 1), false),
        }
    }

    fn end(&mut self, process: usize) {
        self.network.borrow_mut().exit(process);
        self.processes[process].life = Life::Over;
        if let Some(rank) = self.judge.dossiers[process].rank {
            self.witness.records[rank.index()].gone = true;
        }
    }

    fn step(&mut self, index: usize) -> Result<(), Breach> {
        let (now, process) = (self.network.borrow().now, &mut self.processes[index]);
        if now < process.stalled_until {
            self.network.borrow_mut().wake(index, process.stalled_until);
            return Ok(());
        }
        if let Life::NotStarted = process.life {
            let open = |plane| SimTransport::new(&self.network, index, plane);
            let mut member =
                Member::new(open(0), self.two_transports.then(|| open(1)), process.config.clone(), locator(0, 0));
            member.has_collectives = self.plan.rounds.iter().any(|round| round.collectives.is_some());
            process.life = Life::Running(Box::new(Program::new(member, self.rng.fork())));
        }
        let Life::Running(program) = &mut process.life else { return Ok(()) };
        let hot = process.spins && process.dozes.is_empty() && now < *process.full_poll_at.get_or_insert(now + SPIN);
        process.full_poll_at = process.full_poll_at.filter(|_| hot);
        let mut tell = |event: &_| {
            if self.trace {
                say(&self.network, index, event);
            }
        };
        let closed = program.run(hot, &self.plan, &mut self.witness, &mut tell)?;
        let deadline = process.full_poll_at.unwrap_or_else(|| program.deadline());
        if deadline < process.timer || process.timer <= now {
            process.timer = deadline;
            self.network.borrow_mut().wake(index, deadline);
        }
        process.stalled_until = now + process.dozes.pop().unwrap_or_default();
        if let Some(rank) = program.rank() {
            let dossier = &mut self.judge.dossiers[index];
            self.witness.records[rank as usize].short = dossier.conduct.short;
            (dossier.rank, dossier.joined_at) = (Some(Rank(rank)), dossier.joined_at.or(Some(now)));
        }
        for error in std::mem::take(&mut self.witness.errors) {
            self.say(index, format_args!("gets {}: {error}", error.kind()));
            self.judge.check_error(index, error, now, &self.witness)?;
        }
        if let Some(closed) = closed {
            self.say(index, format_args!("exits as rank {:?}: {closed:?}", self.judge.dossiers[index].rank));
            self.judge.dossiers[index].exited_at = Some(now);
            self.end(index);
        }
        Ok(())
    }

    fn describe_running(&self) -> String {
        let running = self.processes.iter().enumerate().filter_map(|(index, process)| match &process.life {
            Life::Running(program) => Some(format!("h{index} is still {}", program.describe())),
            _ => None,
        });
        running.collect::<Vec<_>>().join(", ")
    }
}

fn say(network: &RefCell<Network>, process: usize, what: impl std::fmt::Debug) {
    eprintln!("{:>12.6}s h{process} {what:?}", (network.borrow().now - Time::ZERO).as_secs_f64());
}
