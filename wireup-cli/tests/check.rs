//! `wireup check` on loopback: what it prints, and how it fails.

mod common;

use std::time::Duration;

use common::{Finished, Launch, PATIENCE, Port, Running, WIREUP, assert_full_mesh, finish_all, wireup, within};
use serde_json::json;

fn start(rank: u32, size: u32, port: &Port) -> Running {
    wireup("check --json").rank(rank, size, &port.address()).start()
}

#[track_caller]
fn assert_pass(ranks: Vec<Finished>) {
    let lines: Vec<_> = ranks.into_iter().map(|rank| rank.expect(0).json()).collect();
    assert_full_mesh(&lines, lines.len() as u64);
}

#[test]
fn small_jobs_pass() {
    for size in [1, 2, 3, 8] {
        assert_full_mesh(&wireup(&format!("check --json -n {size}")).finish().expect(0).json_lines(), size);
    }
}

#[test]
fn the_verdict_comes_first_and_once_and_without_colour() {
    let done = wireup("check -n 4 --bandwidth").finish().expect(0);
    assert!(done.stdout.starts_with("OK: 4 ranks on 1 host, 6 links verified over tcp\n"), "{}", done.stdout);
    assert_eq!((done.stdout.matches("OK").count(), done.stdout.contains('\x1b')), (1, false));
    done.says("join").says("round trip").says("bit/s");
}

#[test]
fn it_runs_under_wireup_run_inside_another_job() {
    let mut job = wireup(&format!("run -n 3 -- {WIREUP} check --json"));
    job.rank(7, 9, "127.0.0.1:1").envs([("PMI_RANK", "7"), ("PMI_SIZE", "9"), ("PMI_FD", "99")]);
    assert_full_mesh(&job.finish().expect(0).json_lines(), 3);
}

#[test]
fn the_root_may_start_last() {
    let port = Port::reserve();
    let mut ranks: Vec<_> = (1..3).map(|rank| start(rank, 3, &port)).collect();
    ranks.iter().for_each(|rank| rank.wait_for("rank 0"));
    ranks.insert(0, start(0, 3, &port));
    assert_pass(finish_all(ranks));
}

#[test]
fn a_rank_that_never_starts_is_named_by_all_while_waiting_and_at_the_deadline() {
    let port = Port::reserve();
    let start = |rank| wireup("check --json").rank(rank, 4, &port.address()).env("WIREUP_TIMEOUT", "5s").start();
    for (rank, done) in finish_all((0..3).map(start)).into_iter().enumerate() {
        let done = done.expect(1);
        let line = done.json();
        assert_eq!([&line["rank"], &line["size"], &line["ok"]], [&json!(rank), &json!(4), &json!(false)]);
        assert_eq!(line["blamed"], json!([3]), "{line}");
        assert!(line["error"].as_str().unwrap().contains("rank 3"), "{line}");
        assert!(done.stderr.contains("rank 3"), "{}", done.stderr);
        assert!(done.took > Duration::from_secs(3), "it gave up after {:?}", done.took);
        assert!(rank != 0 || done.stderr.contains("joined 3 of 4, waiting for 3\n"), "{}", done.stderr);
    }
}

#[test]
fn the_ranks_that_came_are_tested_even_if_one_runs_out_of_time_before_the_root() {
    let port = Port::reserve();
    let start =
        |(rank, timeout)| wireup("check --json").rank(rank, 5, &port.address()).env("WIREUP_TIMEOUT", timeout).start();
    for done in finish_all([(0, "9s"), (2, "6s"), (4, "9s")].map(start)) {
        let line = done.expect(1).json();
        assert_eq!((&line["code"], &line["blamed"]), (&json!("missing"), &json!([1, 3])), "{line}");
        assert_eq!(line["links"].as_array().unwrap().len(), 2, "{line}");
    }
}

#[test]
fn two_claims_to_one_rank_fail_at_once_naming_both() {
    let port = Port::reserve();
    let ranks = [0, 1, 1].map(|rank| start(rank, 3, &port));
    let pids = [ranks[1].pid(), ranks[2].pid()];
    for done in finish_all(ranks) {
        let line = done.expect(1).json();
        assert_eq!((&line["code"], &line["blamed"]), (&json!("conflict"), &json!([1])), "{line}");
        assert!(pids.iter().all(|pid| line["error"].as_str().unwrap().contains(&pid.to_string())), "{line}");
    }
}

#[test]
fn a_rank_that_died_while_joining_can_be_replaced() {
    let port = Port::reserve();
    let (root, first) = (start(0, 3, &port), start(1, 3, &port));
    root.wait_for("joined 2 of 3");
    drop(first);
    let second = start(1, 3, &port);
    // Until the root has noticed the death, a full roster could still be sealed with the dead process in it.
    second.wait_for("rank 2");
    assert_pass(finish_all([root, second, start(2, 3, &port)]));
}

#[test]
fn ranks_that_disagree_on_the_size_fail_at_once_with_both_values() {
    let port = Port::reserve();
    for done in finish_all([start(0, 17, &port), start(1, 23, &port)]) {
        let line = done.expect(1).json();
        let error = line["error"].as_str().unwrap();
        assert!(["17", "23", "WIREUP_SIZE"].iter().all(|part| error.contains(part)), "{line}");
        assert_eq!(line["code"], "conflict");
    }
}

#[test]
fn many_jobs_start_at_once() {
    for job in finish_all((0..12).map(|_| wireup("check --json -n 3").start())) {
        assert_full_mesh(&job.expect(0).json_lines(), 3);
    }
}

#[test]
fn a_job_restarts_at_once_on_a_fixed_port() {
    let port = Port::reserve();
    for _ in 0..5 {
        assert_pass(finish_all((0..3).map(|rank| start(rank, 3, &port))));
    }
}

#[test]
fn settings_may_be_written_loosely() {
    let port = Port::reserve();
    let roots = [
        format!("tcp://{}", port.address()),
        format!(" {} \r", port.address()),
        format!("localhost:{}", port.number()),
    ];
    let start = |(rank, root): (u32, &String)| {
        let loose =
            [("WIREUP_SIZE", " 3\r"), ("WIREUP_TRANSPORT", "TCP"), ("WIREUP_JOB", ""), ("WIREUP_TIMEOUT", "2m ")];
        wireup("check --json").rank(rank, 3, root).envs(loose).start()
    };
    assert_pass(finish_all((0..).zip(&roots).map(start)));
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn the_root_may_be_ipv6_in_either_form() {
    let port = Port::reserve_at("[::1]:0");
    let torch =
        [("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "::1"), ("MASTER_PORT", &port.number().to_string())];
    assert_pass(finish_all([start(0, 2, &port), wireup("check --json").envs(torch).start()]));
}

#[test]
fn a_malformed_setting_is_quoted_once_with_status_2() {
    let bad = [
        ("WIREUP_TIMEOUT", "soon"),
        ("WIREUP_TRANSPORT", "pigeon"),
        ("WIREUP_LISTEN_PORTS", "9-1"),
        ("WIREUP_LOG", "loud"),
    ];
    for (name, value) in bad {
        let done = wireup("check -n 4").env(name, value).finish().expect(2);
        assert_eq!((done.says(name).says(value).stderr.lines().count(), &*done.stdout), (1, ""));
    }
    for (rank, root) in [(0, "::1:29500"), (0, "127.0.0.1"), (2, "127.0.0.1:1")] {
        let line = wireup("check --json").rank(rank, 2, root).finish().expect(2).json();
        assert_eq!((&line["ok"], &line["rank"], &line["code"]), (&json!(false), &json!(rank), &json!("settings")));
    }
}

#[test]
fn with_no_launcher_it_says_what_to_do() {
    wireup("check").finish().expect(2).says("-n N").says("WIREUP_ROOT");
}

#[test]
fn logging_goes_to_standard_error() {
    let done = wireup("check --json -n 2").env("WIREUP_LOG", "debug").finish().expect(0);
    assert_full_mesh(&done.json_lines(), 2);
    assert!(done.stderr.contains("INFO") && done.stderr.contains("exchange"), "{}", done.stderr);
}

/// Rank 2 joins and is then stopped, so the roster is sealed with a rank that will answer nothing.
fn job_with_a_stopped_rank(port: &Port, timeout: &str) -> (Vec<Running>, Running) {
    let start = |rank| wireup("check --json").rank(rank, 4, &port.address()).env("WIREUP_TIMEOUT", timeout).start();
    let (mut others, mut victim) = (vec![start(0), start(1)], start(2));
    others[0].wait_for("joined 3 of 4");
    victim.signal(libc::SIGSTOP);
    others.push(start(3));
    (others, victim)
}

#[track_caller]
fn assert_all_blame_rank_2(ranks: Vec<Running>) {
    for done in finish_all(ranks) {
        let line = done.expect(1).json();
        assert_eq!(line["blamed"], json!([2]), "{line}");
        assert!(line["error"].as_str().unwrap().contains("rank 2"), "{line}");
    }
}

#[test]
fn a_stopped_rank_alone_is_blamed() {
    let port = Port::reserve();
    let (others, _victim) = job_with_a_stopped_rank(&port, "12s");
    assert_all_blame_rank_2(others);
}

#[test]
fn a_rank_that_is_killed_in_mid_check_alone_is_blamed() {
    let port = Port::reserve();
    let (others, victim) = job_with_a_stopped_rank(&port, "10m");
    assert!(within(PATIENCE, || others[0].stderr().contains(", waiting for 2\n")), "{}", others[0].stderr());
    drop(victim);
    assert_all_blame_rank_2(others);
}
