//! Runs the processes of one trial, and gathers their records.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::plan::{Fault, LIMIT, PEER_TIMEOUT, Plan};
use crate::record::{End, Record};
use crate::sys;

const TICK: Duration = Duration::from_millis(10);

/// Gives the records in order of rank.
pub fn run(plan: &Plan) -> Result<Vec<Record>> {
    // Bound without listening, the port goes to no other trial, and rank 0 can still bind it.
    let port = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    port.set_reuse_address(true)?;
    port.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let root = port.local_addr()?.as_socket().context("the root's port has no address")?;

    let mut order = Vec::from_iter(0..plan.size);
    plan.rng(&[0, 0, 3]).shuffle(&mut order);
    let mut ranks = order.into_iter().map(|rank| Process::start(plan, rank, root)).collect::<Result<Vec<_>>>()?;
    ranks.sort_by_key(|process| process.rank);

    let deadline = Instant::now() + LIMIT;
    while Instant::now() < deadline {
        let is_stopped = ranks[plan.victim as usize].is_stopped();
        match plan.fault {
            Fault::ShortStop if is_stopped => {
                sleep(plan.length);
                ranks[plan.victim as usize].signal(libc::SIGCONT);
            }
            Fault::Pause if is_stopped => pause(plan, &mut ranks),
            _ if ranks.iter_mut().all(|it| it.end() != End::Remained || (is_stopped && it.rank == plan.victim)) => {
                break;
            }
            _ => sleep(TICK),
        }
    }
    ranks.iter_mut().map(Process::record).collect()
}

/// Stops the other ranks some time after the victim, which may leave them with a ping unanswered, and lets all go on.
fn pause(plan: &Plan, ranks: &mut [Process]) {
    let rng = &mut plan.rng(&[0, 0, 4]);
    sleep(PEER_TIMEOUT.mul_f64(rng.f64() / 3.0));
    ranks.iter_mut().for_each(|rank| rank.signal(libc::SIGSTOP));
    sleep(plan.length);
    let (first, lag) = (rng.usize(..ranks.len()), Duration::from_millis(rng.u64(..100)) / plan.size);
    for turn in first..first + ranks.len() {
        ranks[turn % ranks.len()].signal(libc::SIGCONT);
        sleep(lag);
    }
}

/// A rank's process, which is killed when this is dropped.
struct Process {
    rank: u32,
    child: Child,
    output: File,
}

impl Process {
    fn start(plan: &Plan, rank: u32, root: SocketAddr) -> Result<Process> {
        let output = tempfile::tempfile()?;
        let mut command = Command::new("/proc/self/exe");
        command.args(["--seed", &plan.seed.to_string(), "--rank", &rank.to_string()]);
        command.env_clear().env("WIREUP_ROOT", root.to_string()).env("WIREUP_RUNTIME_DIR", "off");
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        Ok(Process { rank, child: command.spawn().context("cannot start a rank")?, output })
    }

    fn end(&mut self) -> End {
        match self.child.try_wait() {
            Ok(None) => End::Remained,
            Ok(Some(status)) if status.success() => End::Exited,
            Ok(Some(status)) if status.signal() == Some(libc::SIGKILL) => End::Killed,
            Ok(Some(status)) => End::Crashed(status.to_string()),
            Err(error) => End::Crashed(error.to_string()),
        }
    }

    fn is_stopped(&mut self) -> bool {
        self.end() == End::Remained && sys::is_stopped(self.child.id())
    }

    fn signal(&mut self, signal: i32) {
        if self.end() == End::Remained {
            sys::signal(self.child.id(), signal);
        }
    }

    fn record(&mut self) -> Result<Record> {
        let (end, mut bytes) = (self.end(), vec![0; self.output.metadata()?.len() as usize]);
        self.output.read_exact_at(&mut bytes, 0)?;
        Ok(Record::read(&String::from_utf8_lossy(&bytes), end))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
