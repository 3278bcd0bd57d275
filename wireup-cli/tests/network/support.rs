//! Running jobs on test hosts, and watching their interfaces.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use wireup_group::Error;

use crate::common::{Finished, Hosts, Launch, PATIENCE, Running, finish_all, within};

/// A job that waited for a dead end would take its whole timeout, which is far longer than this.
pub const PROMPT: Duration = Duration::from_secs(10);

/// Starts one rank per command.
pub fn start(root: &str, commands: impl IntoIterator<Item = Command>) -> Vec<Running> {
    let commands: Vec<_> = commands.into_iter().collect();
    let size = commands.len() as u32;
    commands.into_iter().zip(0..).map(|(mut command, rank)| command.rank(rank, size, root).start()).collect()
}

/// Waits for ranks that must all succeed promptly.
#[track_caller]
pub fn pass(ranks: Vec<Running>) -> Vec<Finished> {
    let finished = finish_all(ranks);
    assert!(finished.iter().all(|rank| rank.code == 0 && rank.took < PROMPT), "{finished:#?}");
    finished
}

/// The reports of a `check` that must pass, with rank `i` on host `placement[i]`.
#[track_caller]
pub fn check(hosts: &Hosts, placement: &[u32]) -> Vec<Value> {
    check_at(hosts, Hosts::ROOT, placement)
}

#[track_caller]
pub fn check_at(hosts: &Hosts, root: &str, placement: &[u32]) -> Vec<Value> {
    check_with(root, placement.iter().map(|&host| hosts.wireup(host, "check --json")))
}

#[track_caller]
pub fn check_with(root: &str, commands: impl IntoIterator<Item = Command>) -> Vec<Value> {
    let limited = commands.into_iter().map(|command| with(command, "WIREUP_TIMEOUT", "30"));
    pass(start(root, limited)).iter().map(Finished::json).collect()
}

pub fn with(mut command: Command, variable: &str, value: &str) -> Command {
    command.env(variable, value);
    command
}

/// `wireup ARGS` on a host, after `script` has run in mount and host-name namespaces of its own.
pub fn wireup_after(hosts: &Hosts, host: u32, script: &str, args: &str) -> Command {
    let mut command = hosts.command(host, "unshare");
    command.args(["--mount", "--uts", "sh", "-ec", &format!("{script}\nexec \"$0\" {args}"), crate::common::WIREUP]);
    command
}

/// The local devices by which a report says that `peer` was reached.
pub fn devices(report: &Value, peer: u32) -> Vec<&str> {
    let links = report["links"].as_array().unwrap().iter().filter(|link| link["peer"] == peer);
    links.map(|link| link["device"].as_str().unwrap()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Adds an interface that leads nowhere.
pub fn dead_end(name: &str, address: &str) -> String {
    let nodad = if address.contains(':') { "nodad" } else { "" };
    format!(
        "ip link add {name} type veth peer name {name}-end; ip link set {name}-end addrgenmode none up
         ip link set {name} addrgenmode none up; ip addr add {address} dev {name} {nodad}\n"
    )
}

/// Adds `rule` to a host's filter at `hook`. `nft flush ruleset` undoes it.
pub fn firewall(hook: &str, rule: &str) -> String {
    format!(
        "nft 'add table inet test; add chain inet test {hook} {{ type filter hook {hook} priority 0; }}
         add rule inet test {hook} {rule}'\n"
    )
}

/// Makes a bridge drop everything, with every link still up. Run it beside the bridges.
pub fn black_hole(rail: u32) -> String {
    format!(
        "nft 'add table bridge test; add chain bridge test forward {{ type filter hook forward priority 0; }}
         add rule bridge test forward iifname \"h*\" oifname {{ h0r{rail}, h1r{rail}, h2r{rail}, h3r{rail} }} drop'\n"
    )
}

/// The bytes received and sent by an interface of the host that `pid` runs on. `None` once the process has ended.
pub fn traffic(pid: u32, device: &str) -> Option<(u64, u64)> {
    let table = std::fs::read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
    let row = table.lines().find_map(|line| line.trim_start().strip_prefix(device)?.strip_prefix(':'))?;
    let fields: Vec<u64> = row.split_whitespace().map(|field| field.parse().unwrap()).collect();
    Some((fields[0], fields[8]))
}

/// The bytes that an interface has sent since it was made.
pub fn sent(hosts: &Hosts, host: u32, device: &str) -> u64 {
    hosts.sh(host, &format!("cat /sys/class/net/{device}/statistics/tx_bytes")).trim().parse().unwrap()
}

/// The addresses at which a host has listeners, once there are `count`.
#[track_caller]
pub fn listeners(hosts: &Hosts, host: u32, count: usize) -> Vec<std::net::SocketAddr> {
    let mut found = Vec::new();
    let enough = within(PATIENCE, || {
        let list = hosts.sh(host, "ss -Hltn");
        found = list.lines().filter_map(|line| line.split_whitespace().nth(3)?.parse().ok()).collect();
        found.len() >= count
    });
    assert!(enough, "only {found:?} listen");
    found
}

/// The most KiB that a process has had resident, which no moment of looking can miss, and its open descriptors.
pub fn footprint(pid: u32) -> (u64, usize) {
    (status_kib(pid, "VmHWM:"), std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count())
}

/// One figure of a process's memory.
pub fn status_kib(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    kib.expect("the process has ended")
}

/// Whether this process is a rank that [`this_test`] started. If so, the test should play that rank and return.
pub fn is_rank() -> bool {
    std::env::var_os("NETWORK_TEST_RANK").is_some()
}

/// The calling test, run again on `host` to play a rank.
pub fn this_test(hosts: &Hosts, host: u32) -> Command {
    let mut command = hosts.command(host, std::env::current_exe().unwrap());
    let name = std::thread::current().name().unwrap().to_owned();
    command.args(["--exact", &name, "--include-ignored", "--nocapture", "--quiet"]).env("NETWORK_TEST_RANK", "1");
    command
}

/// Runs `test` on all of `cases` at once, in threads that [`this_test`] takes for the calling one.
pub fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let name = std::thread::current().name().unwrap().to_owned();
    std::thread::scope(|scope| {
        for case in cases {
            std::thread::Builder::new().name(name.clone()).spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

/// Tells ranks when to go on. A cue is a file, which a rank can see even when it has no descriptor to spare.
pub struct Cues(TempDir);

impl Cues {
    pub fn new() -> Cues {
        Cues(TempDir::new().unwrap())
    }

    pub fn for_rank(&self, command: Command) -> Command {
        with(command, "CUES", self.0.path().to_str().unwrap())
    }

    pub fn give(&self, name: &str) {
        std::fs::write(self.0.path().join(name), "").unwrap();
    }
}

/// In a rank: the file of a cue.
pub fn cue(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("CUES").unwrap()).join(name)
}

#[track_caller]
pub fn await_cue(name: &str) {
    assert!(within(PATIENCE, || cue(name).exists()), "the cue {name:?} never came");
}

/// Resets every connection of a host, which must have one.
#[track_caller]
pub fn reset_connections(hosts: &Hosts, host: u32) {
    assert_ne!(hosts.sh(host, "ss -HKt state established"), "", "nothing was reset");
}

/// Sets the soft limit on the descriptors of a process, and gives the one before.
pub fn limit_descriptors(pid: u32, limit: u64) -> u64 {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is null or to a live `rlimit`.
    unsafe {
        assert_eq!(libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, std::ptr::null(), &mut old), 0);
        let new = libc::rlimit { rlim_cur: limit, ..old };
        assert_eq!(libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, &new, std::ptr::null_mut()), 0);
    }
    old.rlim_cur
}

pub fn blamed(error: &Error) -> Vec<u32> {
    error.blamed().iter().map(|rank| rank.0).collect()
}

/// The contents of message number `number` from `rank`.
pub fn pattern(rank: u32, number: u64, len: usize) -> Vec<u8> {
    // A prime period lines up with no chunk size, so a misplaced chunk shows.
    let seed = number.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(rank.into()) | 1 << 40;
    let period: Vec<u8> =
        (1..=len.min(251) as u64).map(|i| (seed.wrapping_mul(i * i).swap_bytes() ^ seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}
