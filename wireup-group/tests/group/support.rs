#![allow(dead_code)]

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use wireup_group::{Builder, Error, ErrorKind, Group, Notice, Rank, Tag};

pub const TAG: Tag = Tag(7);
/// For what should happen at once, on a machine that may be very busy.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// For what should not happen at all.
pub const MOMENT: Duration = Duration::from_millis(50);

/// CI runs these tests a second time with `WIREUP_TEST_TRANSPORT=tcp`, and `cargo xtask hw-test` over RDMA.
pub fn has_shared_memory() -> bool {
    std::env::var_os("WIREUP_TEST_TRANSPORT").is_none()
}

fn base() -> Builder {
    let mut builder = Builder::new().timeout(PATIENCE).shared_memory(has_shared_memory());
    if let Ok(transport) = std::env::var("WIREUP_TEST_TRANSPORT") {
        builder = builder.transport(transport.parse().unwrap());
    }
    if let Ok(devices) = std::env::var("WIREUP_RDMA_DEVICES") {
        builder = builder.rdma_devices(devices);
    }
    builder
}

pub fn builder(rank: u32, size: u32, root: &str) -> Builder {
    base().rank(Rank(rank)).size(size).root(root)
}

/// One builder for each rank, and the root's address.
pub fn builders(size: u32) -> (Vec<Builder>, String) {
    let mut root = base().size(size);
    let address = root.bind_root("127.0.0.1:0").unwrap().to_string();
    ([root].into_iter().chain((1..size).map(|rank| builder(rank, size, &address))).collect(), address)
}

/// Runs `work` for every item at once.
pub fn each<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn groups_with(size: u32, adjust: impl Fn(Builder) -> Builder + Sync) -> Vec<Group> {
    each(builders(size).0, |builder| adjust(builder).join().unwrap())
}

pub fn groups<const N: usize>() -> [Group; N] {
    groups_with(N as u32, |builder| builder).try_into().unwrap()
}

/// Runs `work` on every rank, and then closes.
pub fn ranks(size: u32, work: impl Fn(&Group) + Sync) {
    run(groups_with(size, |builder| builder), work);
}

pub fn run(groups: Vec<Group>, work: impl Fn(&Group) + Sync) {
    each(groups, |group| {
        work(&group);
        group.close().unwrap();
    });
}

pub fn other(group: &Group) -> Rank {
    Rank(group.rank().0 ^ 1)
}

/// A port that refuses connections, that a root can bind, and that the kernel gives to nobody else.
pub fn reserved_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// Bytes in which a piece that is misplaced by any power of two shows.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..len.min(PERIOD)).map(|i| ((i + seed).wrapping_mul(2_654_435_761) >> 13) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

const PERIOD: usize = 65_521;

pub fn is_pattern(seed: usize, bytes: &[u8]) -> bool {
    let period = pattern(seed, bytes.len().min(PERIOD));
    bytes.chunks(PERIOD).all(|chunk| *chunk == period[..chunk.len()])
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `work`, and fails if it has not ended in time, as after a deadlock.
#[track_caller]
pub fn ends(work: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(work);
    eventually(|| thread.is_finished());
    thread.join().unwrap();
}

#[track_caller]
pub fn assert_blames(error: &Error, kind: ErrorKind, blamed: &str) {
    assert_eq!((error.kind(), error.blamed().to_string().as_str()), (kind, blamed), "{error}");
}

#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<Vec<Notice>>>);

impl Notices {
    pub fn record(&self, builder: Builder) -> Builder {
        let notices = self.clone();
        builder.on_notice(move |notice| notices.0.lock().unwrap().push(notice.clone()))
    }

    pub fn any(&self, matches: impl Fn(&Notice) -> bool) -> bool {
        self.0.lock().unwrap().iter().any(matches)
    }

    pub fn warned(&self, words: &str) -> bool {
        self.any(|notice| matches!(notice, Notice::Warning(text) if text.contains(words)))
    }
}
