//! Living in someone else's process: its descriptor limit, its signals and its forks.

#![allow(unsafe_code)]

mod common;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use common::{GREETING, Raw};
use wireup_core::Transport;
use wireup_core::transport::LinkErrorKind;

/// These tests change the whole process, so they take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sets the soft limit on descriptors, and returns the old one.
fn limit_descriptors(soft: libc::rlim_t) -> libc::rlim_t {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: soft, ..limit }), 0);
    }
    limit.rlim_cur
}

/// Runs `child` in a forked process. The result waits for it, and asserts that it ended well.
fn fork(child: impl FnOnce()) -> impl FnOnce() {
    // SAFETY: the other tests are waiting for their turn and hold no lock, and the child never returns.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err();
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(failed.into()) };
    }
    move || {
        let mut status = -1;
        // SAFETY: `status` is a valid place.
        unsafe { libc::waitpid(pid, &mut status, 0) };
        assert_eq!(status, 0);
    }
}

#[test]
fn running_out_of_descriptors_is_explained_and_does_not_spin() {
    let _turn = turn();
    let mut raw = Raw::new();
    let _peer = TcpStream::connect(raw.address()).unwrap();
    let old = limit_descriptors(3);
    let dialled = raw.transport.dial(None, &wireup_tcp::locator(raw.address()));
    let (start, mut wakes) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(300) {
        raw.transport.wait(Some(Duration::from_secs(1)));
        raw.transport.poll(&mut raw.log);
        wakes += 1;
    }
    limit_descriptors(old);
    assert!(wakes < 20, "it woke {wakes} times");
    for error in [&dialled.unwrap_err(), &raw.log.accept_failures[0]] {
        assert_eq!(error.kind, LinkErrorKind::Exhausted);
        assert!(error.detail.contains("the limit is 3") && error.detail.contains("ulimit -n"), "{error}");
    }
    raw.until("the dial that had to wait", |log| log.links.len() == 1);
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    let _turn = turn();
    fork(|| {
        // SAFETY: the default action is always valid.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut raw = Raw::new();
        let (packets, bulks) = (raw.plain_peer().0, raw.plain_peer().0);
        common::until("a packet to fail", || {
            raw.transport.send(packets, &[b"x"]).is_ok() && !raw.transport.flush(packets)
        });
        let payload = vec![0].into();
        common::until("a bulk to fail", || {
            raw.transport.send_bulk(bulks, 0, &payload).is_ok() && !raw.transport.flush(bulks)
        });
    })();
}

#[test]
fn no_descriptor_survives_an_exec() {
    let _turn = turn();
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    let before = inherited();
    let mut raw = Raw::new();
    raw.transport.dial(None, &wireup_tcp::locator(raw.address())).unwrap();
    raw.until("both ends of the link", |log| log.links.len() == 2);
    assert_eq!(inherited(), before);
}

#[test]
fn a_forked_child_that_drops_its_copy_harms_nothing() {
    let _turn = turn();
    let mut raw = Raw::new();
    let (link, mut peer) = raw.plain_peer();
    raw.transport.send(link, &[b"once"]).unwrap();
    peer.write_all(&[GREETING, b"\x01\x04\0\0mine"].concat()).unwrap();
    let mut copy = Some(raw);
    fork(|| {
        let mut raw = copy.take().unwrap();
        raw.step();
        raw.transport.flush(link);
        raw.transport.abort(link);
    })();
    let mut raw = copy.unwrap();
    raw.until("the packet", |log| log.packets == [b"mine"]);
    raw.plain_peer();
    raw.transport.close(link);
    let mut received = Vec::new();
    peer.read_to_end(&mut received).unwrap();
    assert_eq!(received, [GREETING, b"\x01\x04\0\0once"].concat());
}

#[test]
fn a_forked_child_that_keeps_its_copy_holds_nothing_open() {
    let _turn = turn();
    let mut raw = Raw::new();
    let ((aborted, mut first), (_, mut second), address) = (raw.plain_peer(), raw.plain_peer(), raw.address());
    let (mut release, mut held) = std::os::unix::net::UnixStream::pair().unwrap();
    held.set_read_timeout(Some(2 * common::PATIENCE)).unwrap();
    let wait = fork(|| held.read_exact(&mut [0]).unwrap());
    raw.transport.abort(aborted);
    assert_eq!(first.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    drop(raw);
    assert_eq!(second.read(&mut [0]).unwrap(), 0);
    assert!(TcpStream::connect(address).is_err());
    release.write_all(&[0]).unwrap();
    wait();
}

#[test]
fn a_child_that_outlives_its_parent_holds_neither_its_links_nor_its_port() {
    let _turn = turn();
    let peer = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut release, mut held) = std::os::unix::net::UnixStream::pair().unwrap();
    held.set_read_timeout(Some(2 * common::PATIENCE)).unwrap();
    fork(|| {
        let mut raw = Raw::new();
        raw.transport.dial(None, &wireup_tcp::locator(peer.local_addr().unwrap())).unwrap();
        raw.until("the link", |log| log.links.len() == 1);
        let port = raw.address().port();
        drop(fork(|| held.write_all(&port.to_le_bytes()).and_then(|()| held.read_exact(&mut [0])).unwrap()));
        // As in a process that is killed, nothing is closed in order.
        std::mem::forget(raw);
    })();
    let (mut port, (mut link, _)) = ([0; 2], peer.accept().unwrap());
    release.read_exact(&mut port).unwrap();
    link.set_read_timeout(Some(common::PATIENCE)).unwrap();
    let (ended, dialled) =
        (link.read_to_end(&mut Vec::new()), TcpStream::connect(("127.0.0.1", u16::from_le_bytes(port))));
    release.write_all(&[0]).unwrap();
    assert!(ended.is_ok() && dialled.is_err(), "{ended:?}, {dialled:?}");
}
