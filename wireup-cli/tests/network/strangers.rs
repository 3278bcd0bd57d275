//! Connections that do not belong to the job.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::common::{Hosts, Launch, Running, finish_all};
use crate::support::*;

const SIZE: u32 = 16;

/// Moves the calling thread into the network of the host that `pid` runs on.
fn enter_host_of(pid: u32) {
    let namespace = File::open(format!("/proc/{pid}/ns/net")).unwrap();
    assert_ne!(std::fs::read_link(format!("/proc/{pid}/ns/net")).ok(), std::fs::read_link("/proc/self/ns/net").ok());
    // SAFETY: `setns` touches no memory.
    assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
}

fn allow_many_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(8192));
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
}

/// Stray number `number`, and its socket if it stays open.
fn stray(number: usize, target: SocketAddr, all_silent: bool) -> std::io::Result<Option<TcpStream>> {
    let mut stream = TcpStream::connect_timeout(&target, Duration::from_secs(10))?;
    let bytes: &[u8] = match if all_silent { 0 } else { number % 7 } {
        0 | 1 => b"",
        2 => return Ok(None),
        3 => b"GET /healthz HTTP/1.1\r\nHost: node0\r\n\r\n",
        4 => &[0xff; 16],
        5 => b"\x89wu\x01\x01\xff\xff\xff",
        _ => b"\x89wu\x01\x01\x00\x00\x01 a packet that never ends",
    };
    let _ = stream.write_all(bytes);
    Ok(Some(stream))
}

/// How long a job takes from the start of its last rank. Three quarters of `strays` come before that, the rest during.
fn job_time(hosts: &Hosts, strays: usize, all_silent: bool) -> Duration {
    let rank = |rank| wireup_after(hosts, 0, "ulimit -n 1024", "check").rank(rank, SIZE, Hosts::ROOT).start();
    let mut ranks: Vec<Running> = (0..SIZE - 1).map(rank).collect();
    // Each rank listens on the rail and on loopback, and the root at its own port too.
    let mut targets = listeners(hosts, 0, 2 * ranks.len() + 1);
    targets.retain(|target| target.port() != 29500);
    let root: SocketAddr = Hosts::ROOT.parse().unwrap();
    let target =
        |number: usize| if all_silent || number.is_multiple_of(2) { root } else { targets[number / 2 % targets.len()] };
    let pid = ranks[0].pid();
    let _held: Vec<_> = std::thread::scope(|scope| {
        let early = scope.spawn(|| {
            enter_host_of(pid);
            (0..strays * 3 / 4).map(|number| stray(number, target(number), all_silent).unwrap()).collect()
        });
        early.join().unwrap()
    });
    let (resident_kib, descriptors) = footprint(pid);
    assert!(
        resident_kib < 48 << 10 && descriptors < 700,
        "the root holds {resident_kib} KiB and {descriptors} descriptors"
    );
    std::thread::scope(|scope| {
        let (entered, inside) = std::sync::mpsc::channel();
        let late = scope.spawn(move || {
            enter_host_of(pid);
            entered.send(()).unwrap();
            (0..strays / 4).map(|number| stray(number, target(number), all_silent)).collect::<Vec<_>>()
        });
        inside.recv().unwrap();
        let start = Instant::now();
        ranks.push(rank(SIZE - 1));
        finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
        let took = start.elapsed();
        late.join().unwrap();
        took
    })
}

fn strays_do_not_slow_the_job(all_silent: bool) {
    allow_many_descriptors();
    let hosts = Hosts::new(1, 1);
    // Every run must pass. Other work on the machine can slow any one of them, so the time has three tries.
    let in_time = (0..3).any(|_| {
        let (usual, crowded) = (job_time(&hosts, 0, false), job_time(&hosts, 2000, all_silent));
        println!("usual: {usual:?}, with strays: {crowded:?}");
        crowded <= 2 * usual + Duration::from_secs(1)
    });
    assert!(in_time);
}

#[test]
#[ignore = "needs root"]
fn two_thousand_strays_of_all_kinds_at_all_listeners() {
    strays_do_not_slow_the_job(false);
}

#[test]
#[ignore = "needs root"]
fn two_thousand_silent_strays_at_the_root() {
    strays_do_not_slow_the_job(true);
}

#[test]
#[ignore = "needs root"]
fn another_job_attempt_or_secret_is_refused_and_harms_nothing() {
    let hosts = Hosts::new(2, 1);
    let rank = |rank, (variable, value)| {
        let mut command = hosts.wireup(rank, "check");
        command.envs([("WIREUP_JOB", "ours"), ("WIREUP_ATTEMPT", "2"), ("WIREUP_SECRET", "sesame")]);
        command.env(variable, value).rank(rank, 2, Hosts::ROOT).start()
    };
    let root = rank(0, ("WIREUP_JOB", "ours"));
    for (change, reason) in [
        (("WIREUP_JOB", "theirs"), "job \"theirs\""),
        (("WIREUP_SECRET", "barley"), "secret"),
        (("WIREUP_SECRET", ""), "secret"),
        (("WIREUP_ATTEMPT", "1"), "attempt \"1\""),
    ] {
        let refused = rank(1, change).finish_within(PROMPT).expect(1);
        assert!(!refused.says(reason).stderr.contains("sesame"));
    }
    for rank in finish_all([root, rank(1, ("WIREUP_JOB", "ours"))]) {
        assert!(!rank.expect(0).stderr.contains("sesame"));
    }
}
