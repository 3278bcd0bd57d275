#![allow(unsafe_code)]

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, Transport};
use wireup_shm::ShmTransport;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[track_caller]
pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// The addresses of the segments that this process has mapped.
pub fn segments() -> Vec<Range<u64>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines().filter(|line| line.contains("/memfd:wireup")).map(range).collect()
}

pub const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

/// Runs `work` in a thread for which seccomp answers `calls` with `verdict`.
pub fn without<R: Send>(calls: &[libc::c_long], verdict: u32, work: impl FnOnce() -> R + Send) -> R {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.extend([step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32), step(libc::BPF_RET, 0, verdict)]);
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let confined = move || {
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // SAFETY: the program outlives the call, and both calls change only this thread.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &raw const program), 0);
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

#[derive(Default)]
pub struct Log {
    pub links: Vec<LinkId>,
    pub packets: usize,
    pub filled: Vec<Buffer>,
    pub unfilled: usize,
    pub closed: Option<LinkError>,
}

impl Sink for Log {
    fn accepted(&mut self, link: LinkId, _: &dyn Display) {
        self.links.push(link);
    }

    fn connected(&mut self, link: LinkId) {
        self.links.push(link);
    }

    fn packet(&mut self, _: LinkId, _: &[u8]) {
        self.packets += 1;
    }

    fn place(&mut self, _: LinkId, _: u64, len: usize) -> Option<Buffer> {
        (len <= 1 << 20).then(|| Buffer::zeroed(len))
    }

    fn filled(&mut self, _: LinkId, _: u64, buffer: Buffer) {
        self.filled.push(buffer);
    }

    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {
        self.unfilled += 1;
    }

    fn writable(&mut self, _: LinkId) {}

    fn closed(&mut self, _: LinkId, error: LinkError) {
        self.closed = Some(error);
    }

    fn accept_failed(&mut self, error: LinkError) {
        panic!("{error}");
    }
}

/// A transport with one link.
pub struct End {
    pub transport: ShmTransport,
    pub log: Log,
}

impl End {
    pub fn new() -> End {
        End { transport: ShmTransport::open().unwrap(), log: Log::default() }
    }

    pub fn locator(&self) -> Vec<u8> {
        self.transport.info().nics[0].locator.clone()
    }

    pub fn link(&self) -> LinkId {
        self.log.links[0]
    }

    pub fn poll(&mut self) -> &Log {
        self.transport.wait(Some(Duration::ZERO));
        self.transport.poll(&mut self.log);
        &self.log
    }

    pub fn say(&mut self, bytes: &[u8]) {
        let _ = self.transport.send(self.link(), &[bytes]);
        self.transport.flush(self.link());
    }

    pub fn detail(&self) -> String {
        self.transport.link_detail(self.link()).unwrap()
    }
}

/// Two ends of a link that neither has proven.
pub fn strangers() -> [End; 2] {
    let (mut a, mut b) = (End::new(), End::new());
    a.transport.dial(None, &b.locator()).unwrap();
    until(|| a.poll().links.len() + b.poll().links.len() == 2);
    [a, b]
}

pub fn friends() -> [End; 2] {
    let mut ends = strangers();
    ends.iter_mut().for_each(|end| end.transport.proven(end.link()));
    ends
}

/// Makes the link busy both ways, and checks that every packet arrives.
pub fn chat(ends: &mut [End; 2], len: usize) {
    for _ in 0..40 {
        let due = ends.each_ref().map(|end| end.log.packets + 1);
        ends.iter_mut().for_each(|end| end.say(&vec![1; len]));
        until(|| ends.each_mut().map(|end| end.poll().packets) == due);
    }
}
