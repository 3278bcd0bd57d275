//! What the tests share. Each test binary uses a part of it.

#![allow(dead_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, InterfaceFilter, Transport};
use wireup_ucx::{Addressing, UcxBuilder, UcxTransport};

/// How long to wait for what should happen at once.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Each path, with each kind of endpoint.
pub const PATHS: [&str; 4] = ["tcp", "sm", "listener tcp", "listener sm,tcp"];

/// A builder for loopback alone. From then on, this test has UCX to itself: UCX 1.13 can abort when threads open and
/// close endpoints of different workers at once.
pub fn loopback() -> UcxBuilder {
    static TURN: Mutex<()> = Mutex::new(());
    thread_local!(static HELD: MutexGuard<'static, ()> = TURN.lock().unwrap_or_else(PoisonError::into_inner));
    HELD.with(|_| ());
    UcxTransport::builder().interfaces(InterfaceFilter::loopback())
}

/// Whatever `UCX_TLS` names, which is RDMA under `cargo xtask hw-test`.
pub const ENVIRONMENT: &str = "environment";

/// A transport for one of [`PATHS`], or for [`ENVIRONMENT`].
pub fn open(path: &str) -> UcxTransport {
    match path.strip_prefix("listener ") {
        _ if path == ENVIRONMENT => loopback(),
        Some(transports) => loopback().option("TLS", transports).addressing(Addressing::HostAndPort),
        None => loopback().option("TLS", path),
    }
    .build()
    .unwrap()
}

#[derive(Default)]
pub struct Log {
    pub accepted: Vec<LinkId>,
    pub connected: BTreeSet<LinkId>,
    pub packets: Vec<(LinkId, Vec<u8>)>,
    pub placed: usize,
    pub filled: usize,
    pub unfilled: usize,
    pub last_unfilled: Buffer,
    pub closed: BTreeMap<LinkId, LinkError>,
}

impl Sink for Log {
    fn accepted(&mut self, link: LinkId, _: &dyn std::fmt::Display) {
        self.accepted.push(link);
    }
    fn connected(&mut self, link: LinkId) {
        self.connected.insert(link);
    }
    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        self.packets.push((link, bytes.to_vec()));
    }
    fn place(&mut self, _: LinkId, _: u64, len: usize) -> Option<Buffer> {
        self.placed += 1;
        Some(Buffer::zeroed(len))
    }
    fn filled(&mut self, _: LinkId, _: u64, _: Buffer) {
        self.filled += 1;
    }
    fn unfilled(&mut self, _: LinkId, _: u64, buffer: Buffer) {
        self.unfilled += 1;
        self.last_unfilled = buffer;
    }
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, link: LinkId, error: LinkError) {
        self.closed.insert(link, error);
    }
    fn accept_failed(&mut self, error: LinkError) {
        panic!("accepting failed: {error}");
    }
}

pub struct End {
    pub transport: UcxTransport,
    pub log: Log,
}

impl End {
    pub fn new(transport: UcxTransport) -> End {
        End { transport, log: Log::default() }
    }

    pub fn locator(&self) -> Vec<u8> {
        self.transport.info().nics[0].locator.clone()
    }

    pub fn dial(&mut self, locator: &[u8]) -> LinkId {
        self.transport.dial(None, locator).unwrap()
    }

    pub fn poll(&mut self) {
        self.transport.poll(&mut self.log);
    }

    /// Runs alone for `span`, sleeping as the transport says. Returns how often it woke.
    pub fn run_for(&mut self, span: Duration) -> usize {
        let start = Instant::now();
        let mut wakes = 0;
        while let Some(left) = span.checked_sub(start.elapsed()) {
            self.transport.wait(Some(left));
            self.poll();
            wakes += 1;
        }
        wakes
    }

    /// Runs alone. It sleeps for as long as the transport allows, so a lost wake-up fails the test.
    #[track_caller]
    pub fn until(&mut self, what: &str, done: impl Fn(&Log) -> bool) {
        let start = Instant::now();
        while !done(&self.log) {
            self.transport.wait(Some(PATIENCE));
            assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}; closed: {:?}", self.log.closed);
            self.poll();
        }
    }
}

#[track_caller]
pub fn both_until(a: &mut End, b: &mut End, what: &str, mut done: impl FnMut(&mut End, &mut End) -> bool) {
    let start = Instant::now();
    while !done(a, b) {
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}: {:?} {:?}", a.log.closed, b.log.closed);
        a.poll();
        b.transport.wait(Some(Duration::from_millis(1)));
        b.poll();
    }
}

/// A link that `a` dials, as each end names it.
#[track_caller]
pub fn link(a: &mut End, b: &mut End) -> (LinkId, LinkId) {
    let before = b.log.accepted.len();
    let ab = a.dial(&b.locator());
    both_until(a, b, "a link", |a, _| a.log.connected.contains(&ab));
    (ab, b.log.accepted[before])
}

/// This test binary again, running one test as a peer. It is killed when dropped.
pub struct Peer {
    child: Child,
    output: BufReader<ChildStdout>,
}

const ROLE: &str = "WIREUP_TEST_ROLE";
const MARK: &str = "peer says: ";

/// What this process was started to do, if it is a [`Peer`].
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Says a line to the test that started this process.
pub fn tell(line: &str) {
    println!("\n{MARK}{line}");
}

impl Peer {
    /// Runs the calling test in another process, in which [`role`] is `role`.
    pub fn start(role: &str) -> Peer {
        let test = std::thread::current().name().expect("tests run on named threads").to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .env(ROLE, role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Peer { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// The next line that it [`tell`]s.
    pub fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find_map(|line| line.strip_prefix(MARK).map(str::to_owned)).expect("the peer has ended")
    }

    pub fn order(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Returns once it has stopped.
    pub fn stop(&mut self) {
        self.signal(Signal::STOP, WaitIdOptions::STOPPED);
    }

    pub fn resume(&mut self) {
        self.signal(Signal::CONT, WaitIdOptions::CONTINUED);
    }

    /// Returns once it is a zombie, which UCX takes for a live process.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    }

    fn signal(&mut self, signal: Signal, effect: WaitIdOptions) {
        let pid = Pid::from_child(&self.child);
        rustix::process::kill_process(pid, signal).unwrap();
        rustix::process::waitid(WaitId::Pid(pid), effect).unwrap();
    }

    /// Closes its input, and waits for it to succeed.
    pub fn finish(mut self) {
        drop(self.child.stdin.take());
        let rest = std::io::read_to_string(&mut self.output).unwrap();
        assert!(self.child.wait().unwrap().success(), "{rest}");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn from_hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}
