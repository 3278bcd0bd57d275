//! What needs a process of its own: being killed, forking, limits, and counting what a process uses.
//!
//! A test starts this binary again to run that same test, which then takes the part that `in_child` gives it.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use wireup_group::{ANY_RANK, Builder, ErrorKind, Event, FailurePolicy, Group, Notice, Rank};

use crate::support::*;

struct Process(Child);

impl Process {
    fn start(root: &str) -> Process {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--nocapture", "--include-ignored"]).env("TEST_CHILD_ROOT", root);
        Process(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn succeeds(mut self) {
        let lines: Vec<_> = BufReader::new(self.0.stdout.take().unwrap()).lines().map(Result::unwrap).collect();
        assert!(self.0.wait().unwrap().success() && lines.iter().any(|line| line.contains("1 passed")), "{lines:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The root's address, if this is the child.
fn in_child() -> Option<String> {
    std::env::var("TEST_CHILD_ROOT").ok()
}

/// Runs `work` in a process that does nothing else.
fn alone(work: impl FnOnce()) {
    if in_child().is_some() { work() } else { Process::start("").succeeds() }
}

/// The groups of all ranks but the last, which is a process that joins and then idles. `None` in that process.
fn with_victim(size: u32, policy: FailurePolicy) -> Option<(Vec<Group>, Process)> {
    with_adjusted_victim(size, |builder| builder.policy(policy))
}

fn with_adjusted_victim(size: u32, adjust: impl Fn(Builder) -> Builder + Sync) -> Option<(Vec<Group>, Process)> {
    let adjust = |builder| adjust(builder).peer_timeout(Duration::from_secs(3));
    if let Some(root) = in_child() {
        let group = adjust(builder(size - 1, size, &root)).join().unwrap();
        group.barrier().unwrap();
        std::thread::sleep(PATIENCE);
        return None;
    }
    let (mut builders, address) = builders(size);
    builders.pop();
    let victim = Process::start(&address);
    let groups = each(builders, |builder| adjust(builder).join().unwrap());
    each(&groups, |group| group.barrier().unwrap());
    Some((groups, victim))
}

#[test]
fn a_killed_rank_is_named_everywhere_and_closing_ends() {
    let Some((groups, victim)) = with_victim(6, FailurePolicy::FailGroup) else { return };
    drop(groups[0].post_send(Rank(5), TAG, vec![0; 1 << 20]));
    drop(victim);
    each(groups, |group| {
        assert_blames(&group.within(PATIENCE).barrier().unwrap_err(), ErrorKind::PeerFailed, "5");
        assert_ne!(group.close().map_err(|error| error.kind()), Err(ErrorKind::Undelivered));
    });
}

#[test]
fn closing_ends_when_a_peer_is_stopped() {
    let Some((mut groups, victim)) = with_victim(2, FailurePolicy::FailGroup) else { return };
    victim.signal(Signal::STOP);
    drop(groups[0].post_send(Rank(1), TAG, vec![0; 1 << 20]));
    assert_blames(&groups.remove(0).close().unwrap_err(), ErrorKind::PeerFailed, "1");
}

#[test]
fn under_isolation_the_others_carry_on() {
    let Some((groups, victim)) = with_victim(4, FailurePolicy::Isolate) else { return };
    drop(victim);
    each(&groups, |group| {
        eventually(|| matches!(group.wait_event(MOMENT), Some(Event::PeerFailed { .. })));
        assert_blames(&group.send(Rank(3), TAG, &[]).unwrap_err(), ErrorKind::PeerFailed, "3");
        assert_blames(&group.connect_all().unwrap_err(), ErrorKind::PeerFailed, "3");
        group.send(Rank((group.rank().0 + 1) % 3), TAG, b"alive").unwrap();
        group.within(PATIENCE).recv(Rank((group.rank().0 + 2) % 3), TAG).unwrap();
        assert_eq!(group.failure(), None);
    });
    each(groups, |group| assert_blames(&group.within(PATIENCE).barrier().unwrap_err(), ErrorKind::PeerFailed, "3"));
}

#[test]
fn under_isolation_a_death_concerns_only_the_sub_groups_that_hold_that_rank() {
    let Some((groups, victim)) = with_victim(4, FailurePolicy::Isolate) else { return };
    let make = |ranks: &[u32]| {
        each(&groups, |group| group.subgroup(&ranks.iter().copied().map(Rank).collect::<Vec<_>>()).unwrap())
    };
    let (with, without) = (make(&[0, 3, 1, 2]), make(&[2, 1, 0]));
    let barriers: Vec<_> = with.iter().map(Group::post_barrier).collect();
    drop(victim);
    each(barriers, |mut barrier| {
        assert_blames(&barrier.wait_timeout(PATIENCE).unwrap_err(), ErrorKind::PeerFailed, "1")
    });
    each(with.into_iter().zip(without), |(with, without)| {
        assert_blames(&with.allgather(&[]).unwrap_err(), ErrorKind::PeerFailed, "1");
        assert_blames(&with.peer_error(Rank(1)).unwrap(), ErrorKind::PeerFailed, "1");
        without.within(PATIENCE).barrier().unwrap();
        assert_eq!(without.failure(), None);
        let has_heard = |group: &Group| {
            std::iter::from_fn(|| group.poll_event()).any(|event| matches!(event, Event::PeerFailed { .. }))
        };
        assert!(has_heard(&with) && !has_heard(&without));
        without.close().unwrap();
    });
}

#[test]
fn survivors_that_wait_for_each_other_are_woken_with_the_cause_and_keep_their_links() {
    let Some((groups, victim)) = with_victim(5, FailurePolicy::Recover) else { return };
    each(&groups, |group| group.connect_all().unwrap());
    drop(victim);
    let next = each(&groups, |group| {
        let error = match group.rank().0 {
            0 => group.within(PATIENCE).barrier().unwrap_err(),
            1 => group.within(PATIENCE).recv(Rank(0), TAG).unwrap_err(),
            2 => group.post_send(Rank(0), TAG, vec![0; 1 << 20]).wait_timeout(PATIENCE).unwrap_err(),
            _ => group.subgroup(&[Rank(3), Rank(0)]).and_then(|part| part.within(PATIENCE).barrier()).unwrap_err(),
        };
        assert!(error.kind() == ErrorKind::PeerFailed && error.message().contains("rank 4"), "{error:?}");
        assert_eq!((group.failure(), group.agree(true)), (None, Ok(false)));
        group.within(PATIENCE).shrink().unwrap()
    });
    drop(groups);
    run(next, |group| {
        assert!(!group.rails(Rank((group.rank().0 + 2) % 4)).is_empty());
        assert_eq!(crate::generations::launched(group), [0, 1, 2, 3]);
    });
}

#[test]
fn under_isolation_only_the_rank_that_died_in_a_barrier_has_a_peer_error() {
    let Some((groups, victim)) = with_victim(4, FailurePolicy::Isolate) else { return };
    let barriers: Vec<_> = groups.iter().map(Group::post_barrier).collect();
    drop(victim);
    each(groups.iter().zip(barriers), |(group, mut barrier)| {
        assert_blames(&barrier.wait_timeout(PATIENCE).unwrap_err(), ErrorKind::PeerFailed, "3");
        assert_blames(&group.peer_error(Rank(3)).unwrap(), ErrorKind::PeerFailed, "3");
        assert_eq!([0, 1, 2].map(|rank| group.peer_error(Rank(rank))), [None, None, None]);
    });
}

#[test]
fn a_wait_for_any_rank_names_those_that_have_died_or_left() {
    let notices = Notices::default();
    let adjust = |builder| notices.record(builder).policy(FailurePolicy::Isolate);
    let Some((mut groups, victim)) = with_adjusted_victim(4, adjust) else { return };
    groups.remove(2).close().unwrap();
    drop(victim);
    eventually(|| [2, 3].into_iter().all(|rank| groups[0].peer_error(Rank(rank)).is_some()));
    let error = groups[0].within(Duration::from_secs(4)).recv(ANY_RANK, TAG).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    for rank in ["rank 2 ", "rank 3 "] {
        assert!(error.message().contains(rank), "{error}");
        let names_it = |text: &str| text.contains("from any rank") && text.contains(rank);
        assert!(notices.any(|notice| matches!(notice, Notice::Warning(text) if names_it(text))));
    }
}

#[test]
fn under_isolation_a_death_after_a_broadcast_has_returned_fails_nobody_else() {
    let Some((groups, victim)) = with_victim(4, FailurePolicy::Isolate) else { return };
    groups.iter().for_each(|group| assert_eq!(group.within(PATIENCE).broadcast(Rank(0), b"id").unwrap(), b"id"));
    drop(victim);
    each(&groups, |group| {
        eventually(|| group.peer_error(Rank(3)).is_some());
        let (next, previous) = (Rank((group.rank().0 + 1) % 3), Rank((group.rank().0 + 2) % 3));
        group.send(next, TAG, b"on").unwrap();
        group.within(PATIENCE).recv(previous, TAG).unwrap();
    });
    assert_blames(&groups[0].within(PATIENCE).broadcast(Rank(0), b"id").unwrap_err(), ErrorKind::PeerFailed, "3");
}

#[test]
fn a_rank_that_restarts_after_the_join_is_not_taken_for_the_old_one() {
    let Some((groups, victim)) = with_victim(3, FailurePolicy::Isolate) else { return };
    drop(victim);
    let error =
        builder(2, 3, &groups[0].addresses()[0].to_string()).timeout(Duration::from_secs(1)).join().unwrap_err();
    assert!(error.message().contains("refused") || error.kind() == ErrorKind::Refused, "{error}");
    assert_blames(&groups[1].within(PATIENCE).recv(Rank(2), TAG).unwrap_err(), ErrorKind::PeerFailed, "2");
    groups[0].send(Rank(1), TAG, b"unharmed").unwrap();
    groups[1].within(PATIENCE).recv(Rank(0), TAG).unwrap();
}

#[test]
fn a_rank_that_dies_during_start_up_can_be_replaced() {
    if let Some(root) = in_child() {
        return drop(builder(1, 3, &root).join());
    }
    let (mut builders, address) = builders(3);
    let root = builders.remove(0);
    let root = std::thread::spawn(|| root.join().unwrap());
    let first = Process::start(&address);
    eventually(|| wireup_group::status(&address, None, PATIENCE).unwrap().present.contains(Rank(1)));
    drop(first);
    eventually(|| !wireup_group::status(&address, None, PATIENCE).unwrap().present.contains(Rank(1)));
    let mut groups = each(builders, |builder| builder.join().unwrap());
    groups.push(root.join().unwrap());
    run(groups, |group| {
        assert_eq!(group.member(Rank(1)).unwrap().pid, std::process::id());
        group.barrier().unwrap();
    });
}

fn descriptors() -> impl Iterator<Item = i32> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect::<Vec<_>>().into_iter()
}

#[test]
fn with_loopback_nothing_listens_anywhere_else() {
    alone(|| {
        let (_reserved, port) = reserved_port();
        let by_name = |rank| builder(rank, 2, &format!("some-host:{port}")).interfaces("127.0.0.0/8".parse().unwrap());
        let _groups = (groups::<2>(), each(0..2, |rank| by_name(rank).join().unwrap()));
        // SAFETY: the groups keep their sockets open, and the calls on a number that has been closed just fail.
        let borrowed = descriptors().map(|fd| unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) });
        let listeners = borrowed.filter(|fd| rustix::net::sockopt::socket_acceptconn(fd) == Ok(true));
        let addresses: Vec<_> =
            listeners.filter_map(|fd| socket2::SockRef::from(&fd).local_addr().unwrap().as_socket()).collect();
        assert!(addresses.len() >= 6 && addresses.iter().all(|address| address.ip().is_loopback()), "{addresses:?}");
    });
}

#[test]
fn closing_gives_back_every_descriptor_and_manual_mode_starts_no_thread() {
    alone(|| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = (descriptors().count(), threads());
        ranks(4, |group| group.connect_all().and_then(|()| group.barrier()).unwrap());
        eventually(|| (descriptors().count(), threads()) == before);
        let manual = groups_with(2, |builder| builder.manual(true));
        eventually(|| threads() == before.1);
        run(manual, |_| {});
    });
}

#[test]
fn a_mesh_that_needs_too_many_descriptors_gives_the_limit_and_the_need() {
    alone(|| {
        let groups = groups_with(24, |builder| builder);
        each(&groups, |group| group.barrier().unwrap());
        let before = rustix::process::getrlimit(Resource::Nofile);
        let limit = descriptors().count() as u64 + 2;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..before }).unwrap();
        let error = groups[7].connect_all().unwrap_err();
        assert_blames(&error, ErrorKind::Exhausted, "7");
        assert!(error.message().contains(&format!("limit is {limit}")) && error.message().contains("needs"), "{error}");
        rustix::process::setrlimit(Resource::Nofile, before).unwrap();
        groups[7].connect_all().unwrap();
    });
}

#[test]
fn a_broadcast_that_is_still_being_passed_on_and_cannot_be_copied_gives_an_error() {
    alone(|| {
        let shared = bytes::Bytes::from(vec![0; 1 << 30]);
        let before = rustix::process::getrlimit(Resource::As);
        rustix::process::setrlimit(Resource::As, Rlimit { current: Some(2 << 30), ..before }).unwrap();
        let error = wireup_job::Outcome::Bytes(shared.clone()).into_bytes().map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
    });
}

#[test]
fn a_forked_child_that_drops_its_copy_harms_nothing() {
    alone(|| {
        let [a, b] = groups();
        let mut receive = a.post_recv(Rank(1), TAG, None);
        // SAFETY: the child only drops values whose drop does nothing but free memory, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop((a, b, receive));
            // SAFETY: it ends the process and runs nothing.
            unsafe { libc::_exit(0) };
        }
        let (_, status) =
            rustix::process::waitpid(Pid::from_raw(child), rustix::process::WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        b.send(Rank(0), TAG, b"still here").unwrap();
        receive.wait_timeout(PATIENCE).unwrap();
        assert_eq!(a.rails(Rank(1))[0].failures, 0);
        run(vec![a, b], |group| group.barrier().unwrap());
    });
}

#[test]
fn a_waiting_rank_uses_under_one_percent_of_a_core() {
    alone(|| {
        let cpu = || {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the pointer is to a live `timespec`.
            unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
            Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
        };
        let [a, b] = groups();
        each([&a, &b], |group| group.barrier().unwrap());
        let (cpu_before, start) = (cpu(), Instant::now());
        assert_eq!(a.within(Duration::from_secs(3)).recv(Rank(1), TAG).unwrap_err().kind(), ErrorKind::TimedOut);
        // The process holds two ranks: one waits, and one is left to its standby thread.
        assert!(cpu() - cpu_before < start.elapsed() * 2 / 100, "{:?}", cpu() - cpu_before);
    });
}
