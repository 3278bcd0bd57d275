//! What a forked child has of its parent's sockets.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use wireup_os::unshared::Unshared;

/// These tests look at every descriptor of the process, so they take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn holds_in_child(claim: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the claims take no lock that another thread could hold, and `status` is a valid place.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!claim()).into()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    status == 0
}

/// The `S_IF*` of an open descriptor.
fn kind(number: RawFd) -> Option<u32> {
    // SAFETY: zero is valid for every field, and the pointer is to a live `stat`.
    unsafe {
        let mut stat = std::mem::zeroed();
        (libc::fstat(number, &mut stat) == 0).then_some(stat.st_mode & libc::S_IFMT)
    }
}

fn is_dummy(number: RawFd) -> bool {
    // SAFETY: the call takes no pointers.
    let is_lost_in_exec = unsafe { libc::fcntl(number, libc::F_GETFD) } == libc::FD_CLOEXEC;
    is_lost_in_exec && !matches!(kind(number), Some(libc::S_IFSOCK | libc::S_IFDIR))
}

fn listener() -> Unshared<TcpListener> {
    Unshared::open(|| TcpListener::bind("127.0.0.1:0")).unwrap()
}

#[test]
fn the_child_keeps_the_numbers_and_the_parent_the_sockets() {
    let _turn = turn();
    let listener = listener();
    let mut theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut ours, _) = Unshared::accept(|| listener.accept()).unwrap();
    let is_kept = || kind(theirs.as_raw_fd()) == Some(libc::S_IFSOCK);
    assert!(holds_in_child(|| is_dummy(listener.as_raw_fd()) && is_dummy(ours.as_raw_fd()) && is_kept()));
    ours.write_all(b"x").unwrap();
    assert_eq!(theirs.read(&mut [0]).unwrap(), 1);
}

#[test]
fn a_number_that_is_used_again_is_left_alone() {
    let _turn = turn();
    let number = listener().as_raw_fd();
    let file = File::open("/").unwrap();
    assert_eq!(file.as_raw_fd(), number);
    assert!(holds_in_child(|| kind(number) == Some(libc::S_IFDIR)));

    let listener = listener();
    let number = listener.as_raw_fd();
    // SAFETY: the child never uses the listener again.
    let reuse = || unsafe { libc::dup2(file.as_raw_fd(), number) } == number;
    assert!(holds_in_child(|| reuse() && holds_in_child(|| kind(number) == Some(libc::S_IFDIR))));
}

#[test]
fn a_child_with_no_descriptor_to_spare_lets_go_too() {
    let _turn = turn();
    assert!(holds_in_child(|| {
        let listeners = [listener(), listener()];
        // SAFETY: the pointer is to a live `rlimit`, and the copies end with the child.
        unsafe {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 128, rlim_max: 128 });
            while libc::dup(2) >= 0 {}
        }
        holds_in_child(|| listeners.iter().all(|listener| is_dummy(listener.as_raw_fd())))
    }));
}

#[test]
fn no_socket_slips_through_while_other_threads_open_and_close_them() {
    let _turn = turn();
    let sockets = || (0..64).filter(|&number| kind(number) == Some(libc::S_IFSOCK)).count();
    let (before, is_over) = (sockets(), AtomicBool::new(false));
    drop(listener());
    let leaks = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..).take_while(|_| !is_over.load(Ordering::Relaxed)).for_each(|_: u64| drop(listener())));
        }
        let leaks = (0..100).filter(|_| !holds_in_child(|| sockets() == before)).count();
        is_over.store(true, Ordering::Relaxed);
        leaks
    });
    assert_eq!(leaks, 0);
}
