//! Starts the `wireup` binary as ranks of a job, on loopback or on test hosts. Each test binary uses a part of this.

#![allow(dead_code, unsafe_code)]

mod hosts;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

#[allow(unused_imports)]
pub use hosts::Hosts;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

/// The binary under test.
pub const WIREUP: &str = env!("CARGO_BIN_EXE_wireup");

/// How long a test waits for what should happen at once. It is generous, for the sake of loaded machines.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// `program`, with no setting of wireup or of a launcher inherited.
pub fn clean(program: impl AsRef<OsStr>) -> Command {
    const INHERITED: [&str; 9] =
        ["WIREUP_", "PMI", "OMPI_", "SLURM_", "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE"];
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if INHERITED.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// `wireup ARGS`, where `args` is split at spaces.
pub fn wireup(args: &str) -> Command {
    let mut command = clean(WIREUP);
    command.args(args.split_whitespace());
    command
}

/// Adds to [`Command`] what the tests do with one.
pub trait Launch {
    /// Makes this one rank of a job.
    fn rank(&mut self, rank: u32, size: u32, root: &str) -> &mut Self;

    /// Starts it with its output captured.
    fn start(&mut self) -> Running;

    /// Runs it to its end.
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Launch for Command {
    fn rank(&mut self, rank: u32, size: u32, root: &str) -> &mut Command {
        self.env("WIREUP_RANK", rank.to_string()).env("WIREUP_SIZE", size.to_string()).env("WIREUP_ROOT", root)
    }

    fn start(&mut self) -> Running {
        // Files, because a pipe that nobody reads yet would stall the rank.
        let folder = TempDir::new().unwrap();
        let file = |name| File::options().create(true).append(true).open(folder.path().join(name)).unwrap();
        let started = Instant::now();
        let child = self.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr")).spawn();
        Running { child: child.unwrap_or_else(|error| panic!("cannot start {self:?}: {error}")), folder, started }
    }
}

/// A process that is killed when this is dropped.
pub struct Running {
    child: Child,
    folder: TempDir,
    started: Instant,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal, such as `libc::SIGSTOP`.
    pub fn signal(&mut self, signal: i32) {
        assert!(self.is_running(), "it has already ended: {}", self.stderr());
        // SAFETY: `kill` touches no memory, and the pid is of a child that has not been reaped.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What it has written so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// Waits until it has written `text` to either stream.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let seen = within(PATIENCE, || self.stdout().contains(text) || self.stderr().contains(text));
        assert!(seen, "never wrote {text:?}:\n{}{}", self.stdout(), self.stderr());
    }

    /// Waits for its end, for at most [`PATIENCE`].
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(PATIENCE)
    }

    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        let ended = within(limit, || !self.is_running());
        assert!(ended, "still running after {limit:?}:\n{}{}", self.stdout(), self.stderr());
        let status = self.child.wait().unwrap();
        let code = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Finished { code, stdout: self.stdout(), stderr: self.stderr(), took: self.started.elapsed() }
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join(name)).unwrap()).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a process left behind.
#[derive(Debug)]
pub struct Finished {
    /// The exit status, or minus the signal that killed it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// From its start until the test saw its end.
    pub took: Duration,
}

impl Finished {
    /// Asserts the exit status, and shows the output if it is another.
    #[track_caller]
    pub fn expect(self, code: i32) -> Finished {
        assert_eq!(self.code, code, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that `text` is on one of the streams. Line breaks and indentation count as one space.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Finished {
        let all = format!("{} {}", self.stdout, self.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(all.contains(text), "no {text:?} in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Every line of standard output as JSON, in order of rank.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line:?}"));
        let mut lines: Vec<Value> = self.stdout.lines().map(parse).collect();
        lines.sort_by_key(|line| line["rank"].as_u64());
        lines
    }

    /// The only line of standard output, as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        let mut lines = self.json_lines();
        assert_eq!(lines.len(), 1, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        lines.remove(0)
    }
}

/// Asserts that `lines` are those of a whole job in which every rank has verified one link to every other.
#[track_caller]
pub fn assert_full_mesh(lines: &[Value], size: u64) {
    assert_eq!(lines.len() as u64, size);
    for (rank, line) in (0..).zip(lines) {
        assert_eq!([&line["rank"], &line["size"], &line["ok"]], [&json!(rank), &json!(size), &json!(true)], "{line}");
        let links = line["links"].as_array().unwrap();
        let peers: Vec<_> = links.iter().map(|link| link["peer"].as_u64().unwrap()).collect();
        assert_eq!(peers, (0..size).filter(|&peer| peer != rank).collect::<Vec<_>>());
        assert!(links.iter().all(|link| link["device"] == "shm" && link["rtt_us"].as_f64() > Some(0.0)), "{line}");
    }
}

/// Waits for all of `ranks`.
#[track_caller]
pub fn finish_all(ranks: impl IntoIterator<Item = Running>) -> Vec<Finished> {
    // All are started before any is waited for, even if the iterator is lazy.
    let ranks: Vec<Running> = ranks.into_iter().collect();
    ranks.into_iter().map(Running::finish).collect()
}

/// Whether `condition` came to hold within `limit`.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// A loopback port for a root. It is bound but does not listen, so the kernel gives it to no other test, dials to it
/// are refused, and a rank 0 can still bind it.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Port {
        Port::reserve_at("127.0.0.1:0")
    }

    /// `[::1]:0`, for instance.
    pub fn reserve_at(address: &str) -> Port {
        let address: std::net::SocketAddr = address.parse().unwrap();
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).unwrap();
        Port(socket)
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().as_socket().unwrap().port()
    }

    /// As `WIREUP_ROOT` takes it.
    pub fn address(&self) -> String {
        self.0.local_addr().unwrap().as_socket().unwrap().to_string()
    }
}
