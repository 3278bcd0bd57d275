//! `wireup bench`, and what ranks cost in memory and processor time.

mod common;

use std::time::{Duration, Instant};

use common::{Finished, Launch, PATIENCE, Port, Running, clean, finish_all, wireup, within};
use wireup_group::{Builder, Rank};

#[track_caller]
fn assert_line(done: &Finished, name: &str, unit: &str) {
    let words: Vec<_> = done.stdout.strip_suffix('\n').unwrap_or("").split(' ').collect();
    let is_positive = |value: &str| value.parse::<f64>().is_ok_and(|value| value > 0.0);
    assert!(matches!(words[..], [n, value, u] if n == name && is_positive(value) && u == unit), "{done:?}");
}

const WORKLOADS: [(&str, &str); 7] = [
    ("start", "ms"),
    ("mesh", "ms"),
    ("latency", "us"),
    ("stream", "msg/s"),
    ("barrier", "us"),
    ("allreduce", "us"),
    ("alltoall", "us"),
];

#[test]
fn each_workload_prints_its_one_line() {
    for (name, unit) in WORKLOADS {
        for size in [2, 5] {
            assert_line(&wireup(&format!("bench -n {size} {name} --steps 20")).finish().expect(0), name, unit);
        }
    }
}

#[test]
fn in_a_launched_job_only_rank_0_prints() {
    for (name, unit) in WORKLOADS {
        let port = Port::reserve();
        let start = |rank| wireup(&format!("bench {name} --steps 20")).rank(rank, 3, &port.address()).start();
        let ranks: Vec<_> = finish_all((0..3).map(start)).into_iter().map(|rank| rank.expect(0)).collect();
        assert_line(&ranks[0], name, unit);
        assert_eq!([&*ranks[1].stdout, &*ranks[2].stdout], ["", ""]);
    }
}

#[test]
fn messages_of_every_kind_verify() {
    for bytes in [0, 1, 32 << 10, (32 << 10) + 1, (3 << 20) + 5] {
        for (name, unit) in &WORKLOADS[2..4] {
            let args = format!("bench -n 2 {name} --bytes {bytes} --steps 2 --warmup 1 --window 9 --verify");
            assert_line(&wireup(&args).finish().expect(0), name, unit);
        }
    }
}

#[test]
fn collectives_of_every_size_verify() {
    for (size, bytes) in [(1, 100_000), (2, 0), (3, 7), (3, 32 << 10), (5, (1 << 20) + 5)] {
        for (name, unit) in &WORKLOADS[5..] {
            let args = format!("bench -n {size} {name} --bytes {bytes} --steps 2 --warmup 1 --verify");
            assert_line(&wireup(&args).finish().expect(0), name, unit);
        }
    }
}

#[test]
fn a_message_that_does_not_verify_fails_both_ranks() {
    let port = Port::reserve();
    let start = |(rank, bytes)| {
        wireup(&format!("bench stream --verify --bytes {bytes}")).rank(rank, 2, &port.address()).start()
    };
    for done in finish_all([(0, 99), (1, 100)].map(start)) {
        assert_eq!(done.expect(1).says("it has 99 bytes, not 100").stdout, "");
    }
}

#[test]
fn a_workload_for_two_refuses_one_rank() {
    wireup("bench -n 1 latency").finish().expect(2).says("two ranks");
}

fn children(job: &Running) -> Vec<String> {
    let is_child = |pid: &String| stat(pid).get(1) == Some(&job.pid().to_string());
    let pids = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    pids.filter(|pid| pid.parse::<u32>().is_ok()).filter(is_child).collect()
}

/// The fields of `/proc/PID/stat` from the state on.
fn stat(pid: &str) -> Vec<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").map(|(_, fields)| fields.split(' ').map(str::to_owned).collect()).unwrap_or_default()
}

#[test]
fn a_killed_rank_fails_the_job_and_leaves_nothing_behind() {
    let job = wireup("bench -n 4 barrier --steps 1000000000").start();
    assert!(within(PATIENCE, || children(&job).len() == 4));
    let ranks = children(&job);
    clean("sh").args(["-c", &format!("kill -9 {}", ranks[2])]).finish().expect(0);
    assert_eq!(job.finish().expect(1).says("SIGKILL").stdout, "");
    assert!(ranks.iter().all(|pid| stat(pid).is_empty()));
}

/// The share of one core that each of `ranks` uses over three seconds.
fn processor_shares(ranks: &[Running]) -> Vec<f64> {
    let nanoseconds = |rank: &Running| -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", rank.pid())).unwrap();
        let stats = threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let (start, before) = (Instant::now(), ranks.iter().map(nanoseconds).collect::<Vec<_>>());
    std::thread::sleep(Duration::from_secs(3));
    let share = |(rank, before)| nanoseconds(rank).saturating_sub(before) as f64 / start.elapsed().as_nanos() as f64;
    ranks.iter().zip(before).map(share).collect()
}

#[test]
fn a_waiting_rank_uses_under_one_percent_of_a_core() {
    let port = Port::reserve();
    let start = |rank| wireup("bench barrier").rank(rank, 3, &port.address()).start();
    let waiting = [0, 1].map(start);
    waiting[0].wait_for("joined 2 of 3");
    let joining = processor_shares(&waiting);
    let _outside_the_barrier =
        Builder::new().rank(Rank(2)).size(3).root(port.address()).timeout(PATIENCE).join().unwrap();
    waiting[0].wait_for("barrier");
    let in_barrier = processor_shares(&waiting);
    assert!(joining.iter().chain(&in_barrier).all(|&share| share < 0.01), "{joining:?} and {in_barrier:?}");
}
