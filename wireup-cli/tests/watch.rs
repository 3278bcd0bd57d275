//! `wireup watch`, `run --restart` and `bench recover`: groups that outlive their ranks.

mod common;
mod recovery;

use std::process::Command;
use std::time::{Duration, Instant};

use common::*;
use recovery::{adder, kill_and_rejoin, play_adder, settle};
use serde_json::{Value, json};

fn watch(rank: u32, size: u32, root: &str) -> Command {
    let mut command = wireup("watch --json");
    command.rank(rank, size, root).env("WIREUP_PEER_TIMEOUT", "4s");
    command
}

#[track_caller]
fn assert_fails_with(rank: Running, code: &str) {
    let line: Value = serde_json::from_str(rank.finish().expect(1).stdout.lines().last().unwrap()).unwrap();
    assert_eq!([&line["ok"], &line["code"]], [&json!(false), &json!(code)], "{line}");
}

#[test]
fn it_outlives_kills_freezes_and_departures_and_takes_every_rank_back() {
    let port = Port::reserve();
    let start = |rank| watch(rank, 4, &port.address()).start();
    let mut ranks: Vec<_> = (0..4).map(start).collect();
    settle(&ranks, &[0, 1, 2, 3]);
    drop(ranks.remove(0));
    settle(&ranks, &[1, 2, 3]);
    ranks.push(start(0));
    settle(&ranks, &[1, 2, 3, 0]);
    let mut frozen = ranks.remove(1);
    frozen.signal(libc::SIGSTOP);
    settle(&ranks, &[1, 3, 0]);
    frozen.signal(libc::SIGCONT);
    assert_fails_with(frozen, "excluded");
    ranks.push(start(2));
    settle(&ranks, &[1, 3, 0, 2]);
    let mut leaver = ranks.remove(0);
    leaver.signal(libc::SIGTERM);
    leaver.finish().expect(0);
    settle(&ranks, &[3, 0, 2]);
    // Exits that were seen on this host are proof, so one rank is enough.
    ranks.drain(..2).for_each(drop);
    settle(&ranks, &[2]);
    assert_eq!(ranks[0].stdout().matches("\"generation\":0").count(), 0);
}

#[test]
fn without_proof_of_the_deaths_a_minority_has_no_quorum() {
    let port = Port::reserve();
    let mut ranks: Vec<_> =
        (0..3).map(|rank| watch(rank, 3, &port.address()).env("WIREUP_SHARED_MEMORY", "off").start()).collect();
    settle(&ranks, &[0, 1, 2]);
    ranks[1].signal(libc::SIGSTOP);
    drop(ranks.remove(0));
    assert_fails_with(ranks.remove(1), "no-quorum");
}

/// Resident KiB and descriptors.
fn usage(rank: &Running) -> (usize, usize) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", rank.pid())).unwrap();
    let anonymous =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok());
    (anonymous.unwrap(), std::fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap().count())
}

/// Four ranks of `program`, whose memory and descriptors must not grow after the first quarter of the rounds.
fn stays_flat(rounds: usize, shared_memory: &str, program: impl Fn() -> Command) {
    let (port, mut early) = (Port::reserve(), (0, 0));
    let start = |rank| program().rank(rank, 4, &port.address()).env("WIREUP_SHARED_MEMORY", shared_memory).start();
    let ranks = kill_and_rejoin(4, rounds, start, |round, rank| {
        early = if round == rounds / 4 { usage(rank) } else { early };
    });
    // A dial of the root's address may have been open at either time, and a vector in use.
    let is_flat = |late: (usize, usize)| late.0 <= early.0 + 512 && late.1 <= early.1 + 1;
    assert!(within(PATIENCE, || is_flat(usage(&ranks[0]))), "{early:?}, then {:?}", usage(&ranks[0]));
    println!("KiB and descriptors: {early:?}, then {:?}", usage(&ranks[0]));
}

#[test]
fn ranks_are_killed_and_rejoin_again_and_again() {
    ["on", "off"].into_iter().for_each(|shared_memory| stays_flat(8, shared_memory, || wireup("watch --json")));
}

#[test]
#[ignore = "needs half a minute"]
fn two_hundred_rounds_in_shared_memory_give_right_sums_and_stay_flat() {
    play_adder();
    stays_flat(200, "on", adder);
}

#[test]
#[ignore = "needs two minutes"]
fn two_hundred_rounds_over_tcp_give_right_sums_and_stay_flat() {
    play_adder();
    stays_flat(200, "off", adder);
}

/// One rank to a host, so that no exit is seen. It prints how long each recovery takes.
#[test]
#[ignore = "needs root"]
fn across_hosts_the_sums_go_on_after_a_kill_and_after_a_freeze() {
    play_adder();
    let hosts = Hosts::new(4, 2);
    let start = |rank: u32| {
        let (adder, mut command) = (adder(), hosts.command(rank, "env"));
        command.arg(adder.get_program()).args(adder.get_args());
        command.envs(adder.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.rank(rank, 4, Hosts::ROOT).env("WIREUP_PEER_TIMEOUT", "4s").start()
    };
    let (mut members, mut ranks): (Vec<_>, Vec<_>) = (0..4).map(|rank| (rank, start(rank))).unzip();
    settle(&ranks, &members);
    // The third has only just been admitted.
    for (at, signal) in [(0, libc::SIGKILL), (1, libc::SIGKILL), (3, libc::SIGKILL), (0, libc::SIGSTOP)] {
        let (victim, mut process, struck) = (members.remove(at), ranks.remove(at), Instant::now());
        process.signal(signal);
        settle(&ranks, &members);
        println!("signal {signal} to rank {victim}: the next sums after {:.2?}", struck.elapsed());
        drop(process);
        ranks.push(start(victim));
        members.push(victim);
        settle(&ranks, &members);
    }
}

#[test]
#[ignore = "needs root"]
fn in_a_partition_only_the_majority_goes_on_and_the_others_can_come_back() {
    let hosts = Hosts::new(3, 1);
    let start = |rank: u32| {
        hosts.wireup(rank / 2, "watch --json").rank(rank, 6, Hosts::ROOT).env("WIREUP_PEER_TIMEOUT", "4s").start()
    };
    let mut ranks: Vec<_> = (0..6).map(start).collect();
    settle(&ranks, &[0, 1, 2, 3, 4, 5]);
    let cut = Instant::now();
    hosts.switch_sh("ip link set h0r0 nomaster");
    let minority: Vec<_> = ranks.drain(..2).collect();
    settle(&ranks, &[2, 3, 4, 5]);
    println!("the majority went on after {:.2?}", cut.elapsed());
    minority.into_iter().for_each(|rank| assert_fails_with(rank, "no-quorum"));
    hosts.switch_sh("ip link set h0r0 master br0");
    for (rank, members) in [(0, &[2, 3, 4, 5, 0][..]), (1, &[2, 3, 4, 5, 0, 1])] {
        ranks.push(start(rank));
        settle(&ranks, members);
    }
    let killed = Instant::now();
    drop(ranks.remove(2));
    settle(&ranks, &[2, 3, 5, 0, 1]);
    println!("the others went on {:.2?} after a kill", killed.elapsed());
}

#[test]
fn bench_recover_prints_one_time() {
    for (ranks, shared_memory) in [(2, "on"), (5, "on"), (5, "off")] {
        let run = wireup(&format!("bench -n {ranks} recover --verify"))
            .env("WIREUP_SHARED_MEMORY", shared_memory)
            .finish()
            .expect(0);
        let time = run.stdout.strip_prefix("recover ").and_then(|rest| rest.strip_suffix(" ms\n")?.parse::<f64>().ok());
        assert!(time > Some(0.0) && run.stderr.is_empty(), "{run:?}");
    }
    wireup("bench -n 1 recover").finish().expect(2).says("two ranks");
}

#[test]
fn run_can_leave_the_others_alone_and_start_a_rank_again() {
    let folder = tempfile::TempDir::new().unwrap();
    let run = |flags: &str, script: &str| {
        wireup(&format!("run -n 2 {flags} -- sh -c")).arg(script).current_dir(&folder).finish()
    };
    run("--keep-going", "[ $WIREUP_RANK = 1 ] && exit 7; sleep 2; echo done").expect(7).says("done");
    let twice = "[ $WIREUP_RANK = 1 ] && exit; echo try >> tries; [ $(wc -l < tries) -ge 3 ] || exit 5";
    run("--restart 1", twice).expect(5).says("starting it again");
    std::fs::remove_file(folder.path().join("tries")).unwrap();
    run("--restart 2", twice).expect(0);
}

#[test]
fn a_rank_0_that_run_starts_again_rejoins() {
    let folder = tempfile::TempDir::new().unwrap();
    let script = format!("echo $$ > pid$WIREUP_RANK; exec {WIREUP} watch --json");
    let mut job = wireup("run -n 3 --restart 1 -- sh -c").arg(script).current_dir(&folder).start();
    assert!(within(PATIENCE, || job.stdout().lines().count() == 3));
    clean("sh").args(["-c", "kill -9 $(cat pid0)"]).current_dir(&folder).finish().expect(0);
    job.wait_for("\"rank\":2,\"members\":[1,2,0]");
    job.signal(libc::SIGTERM);
    job.finish_within(Duration::from_secs(30)).expect(0);
}

/// The body of the answer to a scrape.
fn scrape(address: &str) -> Option<String> {
    use std::io::{Read, Write};
    let (mut stream, mut answer) = (std::net::TcpStream::connect(address).ok()?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").ok()?;
    stream.read_to_string(&mut answer).ok()?;
    Some(answer.strip_prefix("HTTP/1.1 200 OK")?.split_once("\r\n\r\n")?.1.to_owned())
}

#[test]
#[ignore = "needs promtool"]
fn metrics_pass_promtool_and_outlive_the_rank_that_served_them() {
    let (port, metrics) = (Port::reserve(), Port::reserve());
    let start = |rank| watch(rank, 3, &port.address()).args(["--metrics", &metrics.address()]).start();
    let mut ranks: Vec<_> = (0..3).map(start).collect();
    let page_with = |text: &str| {
        let mut page = String::new();
        let has_text = within(PATIENCE, || {
            page = scrape(&metrics.address()).unwrap_or_default();
            page.contains(text)
        });
        assert!(has_text, "{page}");
        page
    };
    let page = page_with("wireup_rails_up{device=\"shm\",rank=\"0\"} 2");
    clean("sh").args(["-c", "printf %s \"$0\" | promtool check metrics", &page]).finish().expect(0);
    assert!(scrape(&format!("127.0.0.2:{}", metrics.number())).is_none());
    let _silent = std::net::TcpStream::connect(metrics.address()).unwrap();
    page_with("wireup_members{rank=\"0\"} 3");
    drop(ranks.remove(0));
    page_with("\"} 2\n# HELP wireup_rails_down");
    wireup("watch --metrics 9100").rank(0, 1, &port.address()).finish().expect(2).says("write host:port");
}
