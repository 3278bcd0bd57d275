//! Whether ranks of one host use shared memory, and what people are told when they do not.

mod common;

use std::process::Command;

use common::*;

/// `wireup ARGS` in a process that may make no file as large as a ring.
fn cramped(args: &str) -> Command {
    let mut command = clean("sh");
    command.args(["-c", &format!("ulimit -f 8; exec {WIREUP} {args}")]).env("WIREUP_RUNTIME_DIR", "off");
    command
}

fn switched(args: &str, value: &str) -> Command {
    let mut command = wireup(args);
    command.env("WIREUP_SHARED_MEMORY", value);
    command
}

#[test]
fn devices_say_whether_it_is_used_and_why_not() {
    let entry = |mut command: Command| command.finish().expect(0).json()["shared_memory"].clone();
    assert_eq!(entry(wireup("devices --json"))["used"], true);
    for (command, why) in
        [(switched("devices --json", " OFF "), "WIREUP_SHARED_MEMORY"), (cramped("devices --json"), "ulimit -f")]
    {
        let entry = entry(command);
        assert!(entry["used"] == false && entry["reason"].as_str().unwrap().contains(why), "{entry}");
    }
    switched("devices", "maybe").finish().expect(2).says("WIREUP_SHARED_MEMORY").says("neither on nor off");
}

#[test]
fn the_network_serves_just_the_ranks_that_have_none() {
    let (port, check) = (Port::reserve(), "check --json");
    let commands = [wireup(check), switched(check, "on"), switched(check, "off"), cramped(check)];
    let ranks = (0..).zip(commands).map(|(rank, mut command)| command.rank(rank, 4, &port.address()).start());
    let lines: Vec<_> = finish_all(ranks).into_iter().map(|rank| rank.expect(0).json()).collect();
    let devices = |rank: usize| lines[rank]["links"].as_array().unwrap().iter().map(|link| link["device"].clone());
    assert_eq!(Vec::from_iter(devices(0).chain(devices(1))), ["shm", "lo", "lo", "shm", "lo", "lo"]);
    assert_eq!(Vec::from_iter(devices(2).chain(devices(3))), ["lo"; 6]);
}
