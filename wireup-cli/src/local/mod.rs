//! Starts the ranks of a job on this machine: `wireup run`, and `-n` of the other commands.

mod supervisor;

use std::fmt::Write;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use wireup_group::Builder;
use wireup_group::internal::printable;

use self::supervisor::{Graces, Supervisor};
use crate::args::Run;
use crate::exit::Exit;
use crate::output;
use crate::sys::{self, OneThread};

/// Variables by which an outer job would tell the new ranks who they are. A trailing `_` makes a prefix.
///
/// Those of a Slurm allocation, as against a step, stay: programs use them to find their scratch space.
const OUTER_JOB: &[&str] = &[
    "WIREUP_RANK",
    "WIREUP_ROOT_FD",
    "WIREUP_ATTEMPT",
    "WIREUP_LOCAL_RANK",
    "WIREUP_HOSTFILE",
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_STEPID",
    "SLURM_STEP_",
    "TORCHELASTIC_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
];

/// Runs `rank` in `size` copies of this process, each of which finds its place in the environment.
///
/// They are forked and load no program, which is most of what starting a process costs.
pub fn fork_ranks(size: u32, rank: impl Fn() -> Exit) -> Exit {
    fork_ranks_with(size, None, rank)
}

/// The same, where the `victim` is to kill itself.
pub fn fork_ranks_with(size: u32, victim: Option<u32>, rank: impl Fn() -> Exit) -> Exit {
    let launch = || -> io::Result<Exit> {
        let thread = OneThread::check()?;
        let mut root = Some(prepare(&thread, size)?);
        // A malformed setting is reported once, and not by every rank.
        if let Err(error) = Builder::from_env() {
            return Ok(Exit::after(error));
        }
        // Ranks of our own learn of a failure and end by themselves, and rank 0 may have a report to write.
        let mut supervisor =
            Supervisor::new(Graces { to_report: Duration::from_secs(5), to_end: Duration::from_secs(1) });
        supervisor.victim = victim;
        for number in 0..size {
            let root = root.take();
            match thread.fork() {
                Ok(Some(pid)) => supervisor.add(number, pid),
                Ok(None) => {
                    supervisor.signals().enter_child();
                    thread.set_var("WIREUP_RANK", number.to_string());
                    thread.set_var("WIREUP_LOCAL_RANK", number.to_string());
                    if let Some(root) = root {
                        // The library only takes a descriptor that looks inherited, and says so if this failed.
                        let _ = root.set_cloexec(false);
                        thread.set_var("WIREUP_ROOT_FD", root.into_raw_fd().to_string());
                    }
                    sys::exit_child(catch_unwind(AssertUnwindSafe(&rank)).unwrap_or(Exit::FAILED).0);
                }
                Err(error) => {
                    output::error(format_args!("cannot start rank {number} of {size}: {error}; see `ulimit -u`"));
                    supervisor.give_up(Exit::FAILED);
                    break;
                }
            }
        }
        let exit = supervisor.wait(|exit| exit != Exit::FAILED && exit != Exit::USAGE, |_| None);
        Ok(if exit.0 > Exit::USAGE.0 && !supervisor.was_interrupted() { Exit::FAILED } else { exit })
    };
    launch().unwrap_or_else(cannot_launch)
}

/// `wireup run`.
pub fn run(args: &Run) -> Exit {
    let launch = || -> io::Result<Exit> {
        let mut root = Some(prepare(&OneThread::check()?, args.ranks)?);
        let mut supervisor = Supervisor::new(Graces { to_report: Duration::from_secs(1), to_end: args.grace });
        supervisor.adopt_orphans();
        (supervisor.keeps_going, supervisor.restarts) =
            (args.keep_going || args.restart.is_some(), args.restart.unwrap_or(0));
        let (signals, keeps_root) = (supervisor.signals(), supervisor.restarts > 0);
        let mut start = |number: u32| {
            let mut command = Command::new(&args.program[0]);
            command
                .args(&args.program[1..])
                .envs(["WIREUP_RANK", "WIREUP_LOCAL_RANK"].map(|name| (name, number.to_string())));
            let listener = root.as_ref().filter(|_| number == 0);
            match listener {
                Some(root) => command.env("WIREUP_ROOT_FD", root.as_raw_fd().to_string()),
                None => command.stdin(Stdio::null()),
            };
            let started = signals.spawn(command, listener.map(Socket::as_fd));
            // A rank 0 that is started again gets the same listener, so that no other job can take the port meanwhile.
            root.take_if(|_| !keeps_root);
            started.map_err(|error| {
                let program = printable(&args.program[0].to_string_lossy());
                output::error(format_args!("cannot start \"{program}\" as rank {number}: {error}"));
                let misnamed = matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied);
                if misnamed { Exit::USAGE } else { Exit::FAILED }
            })
        };
        if let Err(exit) = (0..args.ranks).try_for_each(|number| start(number).map(|pid| supervisor.add(number, pid))) {
            supervisor.give_up(exit);
        }
        Ok(supervisor.wait(|_| true, |number| start(number).ok()))
    };
    launch().unwrap_or_else(cannot_launch)
}

fn cannot_launch(error: io::Error) -> Exit {
    output::error(format_args!("cannot start local ranks: {error}"));
    Exit::FAILED
}

/// Puts into this process's environment what all ranks share, and returns the root's listener.
///
/// It is bound here, once, and rank 0 inherits it. So no other job can take the port, and a rank that is quicker
/// than rank 0 waits in the listener's queue and need not retry.
fn prepare(thread: &OneThread, size: u32) -> io::Result<Socket> {
    let root = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    root.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    root.listen(i32::MAX)?;
    // If rank 0 is a script, its next program binds this port while the first one's connections still linger.
    root.set_reuse_address(true)?;
    let address = root.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;

    for (name, _) in std::env::vars_os() {
        let is = |known: &&str| match name.to_str() {
            Some(name) if known.ends_with('_') => name.starts_with(known),
            name => name == Some(known),
        };
        if OUTER_JOB.iter().any(is) {
            thread.remove_var(name);
        }
    }
    thread.set_var("WIREUP_SIZE", size.to_string());
    thread.set_var("WIREUP_ROOT", address.to_string());
    thread.set_var("WIREUP_JOB", format!("local-{}", random_hex::<6>()?));
    thread.set_var("WIREUP_SECRET", random_hex::<32>()?);
    Ok(root)
}

fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let bytes = wireup_os::random::bytes::<BYTES>().map_err(io::Error::other)?;
    Ok(bytes.iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    }))
}
