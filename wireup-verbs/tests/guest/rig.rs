//! Cables, limits and a pair of transports to test with.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, Payload, Transport};
use wireup_verbs::{VerbsBuilder, VerbsTransport};

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The guest, for one test at a time. What the test has changed is undone when this is dropped.
pub struct Guest {
    undo: Vec<String>,
    limit: Rlimit,
    _turn: MutexGuard<'static, ()>,
}

impl Guest {
    pub fn enter() -> Guest {
        static TURN: Mutex<()> = Mutex::new(());
        assert!(std::path::Path::new("/run/rxe-vm/job").exists(), "this changes the network: run it under rxe-vm");
        let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        Guest { undo: Vec::new(), limit: getrlimit(Resource::Memlock), _turn: turn }
    }

    pub fn change(&mut self, script: &str, undo: &str) {
        self.undo.push(undo.into());
        sh(script);
    }

    /// Joins new devices `left` and `right`, on the interfaces veth2 and veth3, after `configure` has set those up.
    pub fn cable(&mut self, configure: &str) {
        self.change(
            "ip link add veth2 type veth peer name veth3; ip link set veth2 up; ip link set veth3 up",
            "ip link del veth2",
        );
        sh(configure);
        let add = "rdma link add left type rxe netdev veth2; rdma link add right type rxe netdev veth3";
        self.change(add, "rdma link del left; rdma link del right");
    }

    /// Holds this thread to a locked-memory limit, as an ordinary user is.
    pub fn limit_locked_memory(&self, bytes: u64) {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..self.limit }).unwrap();
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        setrlimit(Resource::Memlock, self.limit).unwrap();
        let mut sets = capabilities(None).unwrap();
        sets.effective = sets.permitted;
        set_capabilities(None, sets).unwrap();
        for script in self.undo.iter().rev() {
            Command::new("sh").args(["-c", script]).status().unwrap();
        }
    }
}

/// The kernel's count of one kind of object, such as `qp` or `mr`, over all devices.
pub fn resources(kind: &str) -> usize {
    let summary = sh("rdma resource show");
    let words: Vec<_> = summary.split_whitespace().collect();
    let counts: Vec<usize> =
        words.windows(2).filter(|pair| pair[0] == kind).map(|pair| pair[1].parse().unwrap()).collect();
    assert!(!counts.is_empty(), "{summary}");
    counts.iter().sum()
}

/// With memory windows, which are the default on hardware and would otherwise go untested.
pub fn open(devices: &str) -> VerbsTransport {
    VerbsTransport::builder().memory_windows(true).devices(devices).build().unwrap()
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|i| (i * 7 + seed) as u8).collect::<Vec<_>>().repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[derive(Default)]
pub struct Log {
    pub opened: Vec<LinkId>,
    pub packets: Vec<Vec<u8>>,
    pub places: BTreeMap<u64, Buffer>,
    pub filled: BTreeMap<u64, Buffer>,
    pub unfilled: usize,
    pub closed: Vec<LinkError>,
    pub accept_failures: Vec<LinkError>,
}

impl Sink for Log {
    fn accepted(&mut self, link: LinkId, _: &dyn std::fmt::Display) {
        self.opened.push(link);
    }
    fn connected(&mut self, link: LinkId) {
        self.opened.push(link);
    }
    fn packet(&mut self, _: LinkId, bytes: &[u8]) {
        self.packets.push(bytes.to_vec());
    }
    fn place(&mut self, _: LinkId, label: u64, _: usize) -> Option<Buffer> {
        self.places.remove(&label)
    }
    fn filled(&mut self, _: LinkId, label: u64, buffer: Buffer) {
        self.filled.insert(label, buffer);
    }
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {
        self.unfilled += 1;
    }
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, error: LinkError) {
        self.closed.push(error);
    }
    fn accept_failed(&mut self, error: LinkError) {
        self.accept_failures.push(error);
    }
}

/// `a` dials `b`, and sends to it.
pub struct Pair {
    pub a: VerbsTransport,
    pub b: VerbsTransport,
    pub at_a: Log,
    pub at_b: Log,
}

impl Pair {
    pub fn new(a: &str, b: &str) -> Pair {
        Pair { a: open(a), b: open(b), at_a: Log::default(), at_b: Log::default() }
    }

    /// As Soft-RoCE is used by default.
    pub fn without_windows(a: &str, b: &str) -> Pair {
        Pair::with(VerbsTransport::builder(), a, b)
    }

    pub fn with(settings: VerbsBuilder, a: &str, b: &str) -> Pair {
        let open = |devices| settings.clone().devices(devices).build().unwrap();
        Pair { a: open(a), b: open(b), at_a: Log::default(), at_b: Log::default() }
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Pair) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < Duration::from_secs(90), "{:?} {:?}", self.at_a.closed, self.at_b.closed);
            self.a.poll(&mut self.at_a);
            self.b.wait(Some(Duration::from_millis(1)));
            self.b.poll(&mut self.at_b);
        }
    }

    pub fn dial(&mut self) -> LinkId {
        self.a.dial(Some(0), &self.b.info().nics[0].locator).unwrap()
    }

    #[track_caller]
    pub fn link(&mut self) -> LinkId {
        let link = self.dial();
        self.until(|pair| pair.at_a.opened.contains(&link));
        link
    }

    /// Sends a packet of several MTUs, and checks it.
    #[track_caller]
    pub fn prove(&mut self, link: LinkId) {
        self.a.send(link, &[&pattern(1, 8000)]).unwrap();
        self.until(|pair| !pair.at_b.packets.is_empty());
        assert!(self.at_b.packets.pop() == Some(pattern(1, 8000)));
    }

    /// Sends bulks of these lengths at once and checks them. `allocated` is for the sender and the receiver.
    #[track_caller]
    pub fn transfer(&mut self, link: LinkId, lens: &[usize], allocated: [bool; 2]) {
        self.try_transfer(link, lens, allocated).unwrap();
    }

    /// The same, unless the link ends. Whatever has arrived by then must still be right.
    #[track_caller]
    pub fn try_transfer(&mut self, link: LinkId, lens: &[usize], allocated: [bool; 2]) -> Result<(), LinkError> {
        let memory = |transport: &mut VerbsTransport, allocated, len| match allocated {
            true => transport.allocate(len).unwrap(),
            false => Buffer::zeroed(len),
        };
        for (label, &len) in lens.iter().enumerate() {
            let mut source = memory(&mut self.a, allocated[0], len);
            source.copy_from_slice(&pattern(label, len));
            self.at_b.places.insert(label as u64, memory(&mut self.b, allocated[1], len));
            self.a.send_bulk(link, label as u64, &Payload::from(source)).unwrap();
        }
        self.until(|pair| pair.at_b.filled.len() == lens.len() || !pair.at_a.closed.is_empty());
        for (label, buffer) in std::mem::take(&mut self.at_b.filled) {
            assert!(*buffer == pattern(label as usize, lens[label as usize]), "bulk {label} differs");
        }
        self.at_a.closed.pop().map_or(Ok(()), Err)
    }
}
