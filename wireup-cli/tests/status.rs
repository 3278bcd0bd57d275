//! `wireup status` and `wireup devices`.

mod common;

use std::process::Command;

use common::{Hosts, Launch, PATIENCE, Port, Running, wireup, within};
use serde_json::{Value, json};
use tempfile::TempDir;
use wireup_group::{Builder, Rank, Secret};

/// A job of eight with a secret, whose files are kept from those of other tests.
struct Job {
    port: Port,
    folder: TempDir,
}

impl Job {
    fn new() -> Job {
        Job { port: Port::reserve(), folder: TempDir::new().unwrap() }
    }

    fn wireup(&self, args: &str) -> Command {
        let mut command = wireup(args);
        command.env("WIREUP_RUNTIME_DIR", self.folder.path().join("jobs"));
        command
    }

    fn start_all_but(&self, absent: u32) -> Vec<Running> {
        let start = |rank| {
            let mut command = self.wireup("bench barrier --steps 1");
            command.rank(rank, 8, &self.port.address()).envs([("WIREUP_SECRET", "s3"), ("WIREUP_JOB", "eight")]).start()
        };
        (0..8).filter(|&rank| rank != absent).map(start).collect()
    }

    /// Asks the root until `field` is `[rank]`. The secret has the quotes that an env file leaves.
    fn until(&self, field: &str, rank: u32) -> Value {
        let mut last = Value::Null;
        let is_so = within(PATIENCE, || {
            let done =
                self.wireup(&format!("status --json {}", self.port.address())).env("WIREUP_SECRET", "'s3'").finish();
            last = serde_json::from_str(&done.stdout).unwrap_or(json!(done.stderr));
            last[field] == json!([rank])
        });
        assert!(is_so, "{last}");
        last
    }

    /// The ranks that the screen names.
    fn named(&self) -> Vec<String> {
        let screen = self.wireup("status").finish().expect(0).stdout;
        let words: Vec<_> = screen.split([' ', '\n']).collect();
        words
            .windows(2)
            .filter(|pair| pair[0].starts_with("rank") && !pair[1].is_empty())
            .map(|pair| pair[1].into())
            .collect()
    }
}

#[test]
fn a_missing_rank_is_named_and_no_other() {
    let job = Job::new();
    let _ranks = job.start_all_but(5);
    let status = job.until("missing", 5);
    assert_eq!([&status["job"], &status["phase"], &status["size"]], [&json!("eight"), &json!("join"), &json!(8)]);
    assert_eq!((&status["present"], &status["failed"]), (&json!([0, 1, 2, 3, 4, 6, 7]), &json!([])));
    assert_eq!(job.named(), ["5"]);
}

#[test]
fn a_rank_stuck_outside_a_barrier_is_named_and_no_other() {
    for stuck in [5, 0] {
        let job = Job::new();
        let _ranks = job.start_all_but(stuck);
        let builder = Builder::new().rank(Rank(stuck)).size(8).root(job.port.address());
        let _stuck = builder.job("eight").secret(Secret::new("s3")).timeout(PATIENCE).join().unwrap();
        let status = job.until("not_entered", stuck);
        assert_eq!((&status["missing"], &status["failed"]), (&json!([]), &json!([])));
        assert!(status["hosts"][stuck.to_string()].is_string(), "{status}");
        assert!(within(PATIENCE, || job.named() == [stuck.to_string()]), "{:?}", job.named());
    }
}

#[test]
fn an_address_needs_the_secret() {
    let job = Job::new();
    let mut ranks = job.start_all_but(5);
    job.until("missing", 5);
    for secret in ["", "wrong"] {
        let done = job.wireup(&format!("status {}", job.port.address())).env("WIREUP_SECRET", secret).finish();
        assert_eq!(done.expect(1).says("WIREUP_SECRET").stdout, "");
    }
    assert!(ranks.iter_mut().all(Running::is_running));
}

#[test]
fn another_local_rank_answers_for_one_that_is_stopped() {
    let job = Job::new();
    let mut ranks = job.start_all_but(5);
    job.until("missing", 5);
    ranks[0].signal(libc::SIGSTOP);
    let status = job.wireup("status --json").finish().expect(0).json();
    assert!(status["job"] == "eight" && status["rank"] != 0, "{status}");
}

#[test]
fn with_nobody_to_ask_it_says_so() {
    let job = Job::new();
    assert_eq!(job.wireup("status").finish().expect(0).says("no job").stdout, "");
    job.wireup(&format!("status {}", job.port.address())).finish().expect(1).says(&job.port.address());
    job.wireup("status 127.0.0.1").finish().expect(2);
}

#[test]
#[ignore = "needs root"]
fn devices_say_which_interfaces_would_be_used_and_why_not() {
    let hosts = Hosts::new(1, 2);
    let used = |setting: (&str, &str)| {
        let devices = hosts.wireup(0, "devices --json").env(setting.0, setting.1).finish().expect(0).json();
        assert!(devices["rdma"].is_array() && devices["ucx"].is_array());
        let all = devices["interfaces"].as_array().unwrap();
        assert!(all.iter().all(|found| found["reason"].as_str().is_some_and(|reason| !reason.is_empty())));
        let is_used = |found: &&Value| found["used"] == true && found["address"].as_str().unwrap().contains('.');
        all.iter().filter(is_used).map(|found| found["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(used(("WIREUP_INTERFACES", "rail")), ["rail0", "rail1"]);
    assert_eq!(used(("WIREUP_INTERFACES", "10.77.1.0/24")), ["rail1"]);
    assert_eq!(used(("WIREUP_ROOT", "localhost:1")), ["lo"]);
    hosts.wireup(0, "devices").finish().expect(0).says("used rail0 10.77.0.1/24").says("RDMA ports").says("UCX");
    hosts.wireup(0, "devices").env("WIREUP_INTERFACES", "a,^b").finish().expect(2).says("WIREUP_INTERFACES");
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_is_down_and_a_rank_that_is_stopped_are_named() {
    let hosts = Hosts::new(3, 2);
    let mut ranks: Vec<_> = (0..3)
        .map(|rank| {
            hosts.wireup(rank, "watch --json").rank(rank, 3, Hosts::ROOT).env("WIREUP_PEER_TIMEOUT", "2m").start()
        })
        .collect();
    ranks.iter().for_each(|rank| rank.wait_for("generation"));
    let status = || hosts.wireup(0, &format!("status {}", Hosts::ROOT)).finish();
    let comes_to_say = |text: &str| assert!(within(PATIENCE, || status().stdout.contains(text)), "{}", status().stdout);
    comes_to_say("rate         rail1 sends");
    hosts.sh(2, "ip link set rail1 down");
    comes_to_say("rail down    rail1 of rank 2 (host ");
    ranks[1].signal(libc::SIGSTOP);
    comes_to_say("no answer    rank 1 (host ");
}
