//! Programs that use threads, signals and forks around the library.

use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering};

use wireup_group::{ErrorKind, Group, Rank, Tag};

use crate::common::{Hosts, finish_all};
use crate::support::*;

/// What set off Open MPI's race: connections over a second NIC arrive while the first is still being set up.
#[test]
#[ignore = "needs root"]
fn first_sends_from_several_threads_over_several_nics() {
    const THREADS: u32 = 4;
    if is_rank() {
        let group = Group::from_env().unwrap();
        let (me, size, together) = (group.rank().0, group.size(), Barrier::new(THREADS as usize));
        let len = |thread| if thread % 2 == 0 { 100 } else { 200_000 };
        let peers = || (1..size).map(|step| Rank((me + step) % size));
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let (group, together) = (&group, &together);
                scope.spawn(move || {
                    together.wait();
                    for peer in peers() {
                        group.send(peer, Tag(thread.into()), &pattern(me, thread.into(), len(thread))).unwrap();
                    }
                });
                scope.spawn(move || {
                    for peer in peers().rev() {
                        let message = group.recv(peer, Tag(thread.into())).unwrap();
                        assert!(**message.payload() == pattern(peer.0, thread.into(), len(thread)));
                    }
                });
            }
        });
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::new(4, 4);
    for _ in 0..5 {
        pass(start(Hosts::ROOT, (0..8).map(|rank| this_test(&hosts, rank % 4))));
    }
}

fn exchange(group: &Group, number: u64, len: usize) {
    let (me, peer) = (group.rank().0, Rank(1 - group.rank().0));
    for turn in 0..2 {
        if turn == me {
            group.send(peer, Tag(0), &pattern(me, number, len)).unwrap();
        } else {
            assert!(**group.recv(peer, Tag(0)).unwrap().payload() == pattern(peer.0, number, len));
        }
    }
}

fn two_ranks() {
    let hosts = Hosts::new(2, 2);
    pass(start(Hosts::ROOT, (0..2).map(|host| this_test(&hosts, host))));
}

#[test]
#[ignore = "needs root"]
fn timer_signals_interrupt_every_wait() {
    if !is_rank() {
        return two_ranks();
    }
    static TICKS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn tick(_: i32) {
        TICKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the structures are zeroed or filled in, and the handler only touches an atomic.
    unsafe {
        // With no SA_RESTART; and aimed at this thread, since the harness's main thread would take them all otherwise.
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = tick as *const () as usize;
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        let mut event: libc::sigevent = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
        event.sigev_notify_thread_id = libc::gettid();
        let mut timer = std::mem::zeroed();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        let period = libc::timespec { tv_sec: 0, tv_nsec: 200_000 };
        let times = libc::itimerspec { it_interval: period, it_value: period };
        assert_eq!(libc::timer_settime(timer, 0, &times, std::ptr::null_mut()), 0);
    }
    let group = Group::from_env().unwrap();
    (0..200).for_each(|number| exchange(&group, number, 1 << (number % 21)));
    group.barrier().unwrap();
    group.close().unwrap();
    assert!(TICKS.load(Ordering::Relaxed) > 10);
}

#[test]
#[ignore = "needs root"]
fn the_default_sigpipe_action_and_a_peer_that_dies() {
    if is_rank() {
        // SAFETY: the default action is always valid.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let group = Group::from_env().unwrap();
        exchange(&group, 0, 8);
        if group.rank() == Rank(1) {
            group.recv(Rank(0), Tag(0)).unwrap();
            // SAFETY: it ends the process, with no goodbye.
            unsafe { libc::_exit(0) };
        }
        let error = (0..1_000_000).find_map(|_| group.send(Rank(1), Tag(0), &[0; 1000]).err()).unwrap();
        return assert_eq!(error.kind(), ErrorKind::PeerFailed);
    }
    two_ranks();
}

#[test]
#[ignore = "needs root"]
fn an_exec_inherits_nothing_and_a_forked_child_may_drop_its_copy() {
    if !is_rank() {
        return two_ranks();
    }
    let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    let before = inherited();
    let group = Group::from_env().unwrap();
    exchange(&group, 0, 1 << 20);
    assert_eq!(inherited(), before);
    let mut status = -1;
    // SAFETY: the child drops its copy and ends without returning; `status` is a valid place.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(group);
            libc::_exit(0);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    exchange(&group, 1, 1 << 20);
    assert!(group.rails(Rank(1 - group.rank().0)).iter().all(|rail| rail.failures == 0));
    group.barrier().unwrap();
    group.close().unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_claim_to_a_rank_of_a_running_job_is_refused() {
    if is_rank() {
        let group = Group::from_env().unwrap();
        println!("joined");
        let released = std::env::var("RELEASED").unwrap();
        assert!(crate::common::within(crate::common::PATIENCE, || std::fs::exists(&released).unwrap()));
        exchange(&group, 0, 100_000);
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    use crate::common::Launch;
    let (hosts, folder) = (Hosts::new(2, 1), tempfile::tempdir().unwrap());
    let released = folder.path().join("released");
    let mut ranks =
        start(Hosts::ROOT, (0..2).map(|host| with(this_test(&hosts, host), "RELEASED", released.to_str().unwrap())));
    ranks.iter_mut().for_each(|rank| rank.wait_for("joined"));
    for (host, rank, size) in [(1, 1, 2), (1, 2, 3), (0, 0, 2), (1, 0, 2)] {
        let claim = hosts.wireup(host, "check").rank(rank, size, Hosts::ROOT).start();
        claim.finish_within(PROMPT).expect(1).says("already");
    }
    std::fs::write(released, "").unwrap();
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
}
