//! Waits for local ranks, passes signals on, and ends the rest when one fails. It holds no descriptor for any of them.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::exit::Exit;
use crate::output;
use crate::sys::{self, Pid, Signal, Signals};

/// How long to wait for a process that has been killed. One that is stuck in a driver may never end.
const AFTER_KILL: Duration = Duration::from_secs(10);

pub struct Graces {
    /// From the first failure to `SIGTERM`: the time that the others have to say what they saw.
    pub to_report: Duration,
    /// From `SIGTERM`, or a like signal that was passed on, to `SIGKILL`.
    pub to_end: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    Reporting { until: Instant },
    Ending { until: Instant },
    Killed { until: Instant },
}

pub struct Supervisor {
    signals: Signals,
    graces: Graces,
    stage: Stage,
    ranks: HashMap<Pid, u32>,
    /// With orphans adopted: the children that are not ours to end, such as a shell's `>(tee log)`.
    inherited: Option<HashSet<Pid>>,
    first_failure: Option<Exit>,
    interrupted: bool,
    /// Whether the other ranks are left alone when one fails.
    pub keeps_going: bool,
    /// How many more times a rank that fails is started again.
    pub restarts: u32,
    /// A rank whose death by `SIGKILL` is no failure.
    pub victim: Option<u32>,
}

impl Supervisor {
    /// Make it before the first child, so that no signal is missed.
    pub fn new(graces: Graces) -> Supervisor {
        Supervisor {
            signals: Signals::block(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2]),
            graces,
            stage: Stage::Running,
            ranks: HashMap::new(),
            inherited: None,
            first_failure: None,
            interrupted: false,
            keeps_going: false,
            restarts: 0,
            victim: None,
        }
    }

    /// Takes charge of whatever the ranks leave running, too.
    pub fn adopt_orphans(&mut self) {
        self.inherited = Some(children().into_iter().collect());
        sys::adopt_orphans();
    }

    pub fn signals(&self) -> Signals {
        self.signals
    }

    pub fn add(&mut self, rank: u32, pid: Pid) {
        self.ranks.insert(pid, rank);
    }

    /// Ends the ranks so far, because the rest cannot be started.
    pub fn give_up(&mut self, exit: Exit) {
        self.first_failure = Some(exit);
        self.terminate();
    }

    /// Whether a signal has told the job to end.
    pub fn was_interrupted(&self) -> bool {
        self.interrupted
    }

    /// Waits for the end of all, and returns the first failure's status. That failure is announced if it is
    /// `unexplained`. One after which `restart` has started the rank again does not count.
    pub fn wait(&mut self, unexplained: impl Fn(Exit) -> bool, mut restart: impl FnMut(u32) -> Option<Pid>) -> Exit {
        let mut orphans_told = false;
        loop {
            if self.ranks.is_empty() {
                let orphans = self.orphans();
                if orphans.is_empty() {
                    break;
                }
                // Each that ends may leave children of its own.
                if matches!(self.stage, Stage::Killed { .. }) {
                    self.send(SIGKILL);
                } else if !std::mem::replace(&mut orphans_told, true) {
                    self.terminate();
                }
            }
            let until = match self.stage {
                Stage::Running => None,
                Stage::Reporting { until } | Stage::Ending { until } | Stage::Killed { until } => Some(until),
            };
            match self.signals.take(until.map(|until| until.saturating_duration_since(Instant::now()))) {
                Some(Signal { number: SIGCHLD, sender, .. }) => {
                    // `waitpid` goes by age, but the signal says who ended first.
                    let first = sys::reap(Some(sender).filter(|&pid| pid > 0)).ok().flatten();
                    for (pid, status) in first.into_iter().chain(std::iter::from_fn(|| sys::reap(None).ok()?)) {
                        self.ended(pid, status, &unexplained, &mut restart);
                    }
                }
                Some(signal) => self.pass_on(&signal),
                None => {}
            }
            let now = Instant::now();
            match self.stage {
                Stage::Reporting { until } if now >= until => self.terminate(),
                Stage::Ending { until } if now >= until => {
                    self.send(SIGKILL);
                    self.stage = Stage::Killed { until: now + AFTER_KILL };
                }
                Stage::Killed { until } if now >= until => {
                    output::error("some processes are still there after SIGKILL; leaving them");
                    return self.first_failure.unwrap_or(Exit::FAILED);
                }
                _ => {}
            }
        }
        self.first_failure.unwrap_or(Exit::OK)
    }

    fn ended(
        &mut self,
        pid: Pid,
        status: ExitStatus,
        unexplained: impl Fn(Exit) -> bool,
        restart: impl FnOnce(u32) -> Option<Pid>,
    ) {
        let Some(rank) = self.ranks.remove(&pid) else { return };
        if status.success() || (self.victim == Some(rank) && status.signal() == Some(SIGKILL)) {
            return;
        }
        if self.stage == Stage::Running && self.restarts > 0 {
            self.restarts -= 1;
            output::error(format_args!("rank {rank} (pid {pid}) ended with {status}; starting it again"));
            if let Some(pid) = restart(rank) {
                return self.add(rank, pid);
            }
        }
        let exit = Exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
        // A killed rank's sockets close before it has ended, so a peer that noticed can be the first to exit.
        let is_news = self.first_failure.is_none() || status.signal().is_some() || self.keeps_going;
        let is_unprompted = matches!(self.stage, Stage::Running | Stage::Reporting { .. });
        self.first_failure.get_or_insert(exit);
        if is_news && is_unprompted && unexplained(exit) {
            output::error(format_args!("rank {rank} (pid {pid}) ended with {status}"));
        }
        if self.stage == Stage::Running && !self.keeps_going {
            self.stage = Stage::Reporting { until: Instant::now() + self.graces.to_report };
        }
    }

    fn pass_on(&mut self, signal: &Signal) {
        // The ranks share our process group, so they have had their own copy of what was typed at the terminal.
        if !(signal.from_kernel && matches!(signal.number, SIGINT | SIGQUIT)) {
            self.send(signal.number);
        }
        if !matches!(signal.number, SIGUSR1 | SIGUSR2) {
            self.interrupted = true;
            self.start_ending();
        }
    }

    fn terminate(&mut self) {
        self.send(SIGTERM);
        self.start_ending();
    }

    fn start_ending(&mut self) {
        if matches!(self.stage, Stage::Running | Stage::Reporting { .. }) {
            // A stopped process acts on no signal but SIGKILL.
            self.send(SIGCONT);
            self.stage = Stage::Ending { until: Instant::now() + self.graces.to_end };
        }
    }

    fn send(&self, signal: i32) {
        for pid in self.ranks.keys().copied().chain(self.orphans()) {
            sys::kill(pid, signal);
        }
    }

    fn orphans(&self) -> Vec<Pid> {
        let Some(inherited) = &self.inherited else { return Vec::new() };
        children().into_iter().filter(|pid| !inherited.contains(pid) && !self.ranks.contains_key(pid)).collect()
    }
}

/// This process's children, ended or not.
fn children() -> Vec<Pid> {
    let me = std::process::id().to_string();
    // A /proc of another pid namespace would give numbers that mean other processes here.
    if std::fs::read_link("/proc/self").ok().is_none_or(|link| link.as_os_str() != me.as_str()) {
        return Vec::new();
    }
    if let Ok(list) = std::fs::read_to_string("/proc/thread-self/children") {
        return list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
    }
    // Not every kernel is built with that file.
    let is_mine = |pid: &Pid| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(1)) == Some(&me)
    };
    let all = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_mine).collect()
}
