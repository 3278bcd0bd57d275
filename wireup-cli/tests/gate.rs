//! `wireup check` as a gate: samples, demands, and the files that it leaves.

mod common;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Duration;

use common::{Finished, Hosts, Launch, Running, WIREUP, finish_all, wireup, within};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Test hosts named `node0` and so on, which have nothing but a host file to go by.
struct Cluster {
    hosts: Hosts,
    folder: TempDir,
}

impl Cluster {
    fn new(count: u32, rate: &str) -> Cluster {
        let (hosts, folder) = (Hosts::shaped(count, 2, rate), TempDir::new().unwrap());
        fs::write(folder.path().join("hostfile"), format!("node[0-{}]\n", count - 1)).unwrap();
        fs::write(folder.path().join("names"), "127.0.0.1 localhost\n10.77.0.1 node0\n").unwrap();
        // All namespaces share one table of 1,024 learnt neighbours, in which fixed ones do not count.
        let ends = || (0..count).flat_map(|host| [(host, 0), (host, 1)]);
        let mac = |host: u32, rail: u32| format!("02:00:00:00:{rail:02x}:{host:02x}");
        let entry =
            |(host, rail)| format!("neigh add 10.77.{rail}.{} lladdr {} dev rail{rail}\n", host + 1, mac(host, rail));
        fs::write(folder.path().join("neighbours"), ends().map(entry).collect::<String>()).unwrap();
        let path = folder.path().display();
        let set_up = |host: u32| {
            let [first, second] = [0, 1].map(|rail| format!("link set rail{rail} address {}", mac(host, rail)));
            format!("{{ echo {first}; echo {second}; cat {path}/neighbours; }} | ip -n h{host} -batch -\n")
        };
        hosts.switch_sh(&format!(
            "mount --bind {path}/names /etc/hosts\n{}",
            (0..count).map(set_up).collect::<String>()
        ));
        Cluster { hosts, folder }
    }

    fn wireup(&self, host: u32, args: &str) -> Command {
        let mut command = self.hosts.command(host, "unshare");
        let script = format!("cd {}; hostname node{host}; exec {WIREUP} {args}", self.folder.path().display());
        command.args(["--uts", "sh", "-ec", &script]).env("WIREUP_HOSTFILE", "hostfile");
        command
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn slow_down(&self, host: u32, rate: &str) {
        self.hosts.sh(host, &format!("tc qdisc replace dev rail1 root tbf rate {rate} burst 256kb latency 20ms"));
    }

    fn drop_input(&self, host: u32, rule: &str) {
        let chain = "add chain ip t i { type filter hook input priority 0; }";
        self.hosts.sh(host, &format!("nft 'add table ip t; {chain}; add rule ip t i {rule} drop'"));
    }
}

fn sockets(rank: &Running) -> usize {
    let files = fs::read_dir(format!("/proc/{}/fd", rank.pid())).into_iter().flatten().flatten();
    files.filter(|file| fs::read_link(file.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))).count()
}

/// One run with four faults. Gives the most sockets that any rank was seen to hold.
fn find_four_faults(count: u32, timeout: &str) -> usize {
    let cluster = Cluster::new(count, "40mbit");
    let [dead, unplugged, slow, missing] = [3, 4, count / 2, count - 2];
    cluster.drop_input(dead, "iifname rail1");
    cluster.hosts.switch_sh(&format!("ip link set h{unplugged}r1 down"));
    cluster.slow_down(slow, "20mbit");
    let args = "check --peers 8 --strict --expect-rails 2 --min-bandwidth 30Mbit/s --bad-hosts bad --summary sum --report page";
    let start = |host| cluster.wireup(host, args).env("WIREUP_TIMEOUT", timeout).start();
    let (mut ranks, mut most) = ((0..count).filter(|&host| host != missing).map(start).collect::<Vec<_>>(), 0);
    let has_ended = within(Duration::from_secs(300), || {
        most = ranks.iter().map(sockets).fold(most, usize::max);
        std::thread::sleep(Duration::from_millis(300));
        !ranks[0].is_running()
    });
    assert!(has_ended);
    let ranks: Vec<Finished> = finish_all(ranks).into_iter().map(|rank| rank.expect(1)).collect();
    let (screen, faulty) = (&ranks[0].stdout, [dead, unplugged, slow, missing]);
    println!("{screen}");
    let names: BTreeSet<String> = faulty.iter().map(|host| format!("node{host}")).collect();
    assert_eq!(cluster.file("bad").lines().map(String::from).collect::<BTreeSet<_>>(), names);
    let summary: Value = serde_json::from_str(&cluster.file("sum")).unwrap();
    assert_eq!([&summary["blamed"], &summary["peers"], &summary["warnings"]], [&json!(faulty), &json!(8), &json!([])]);
    for finding in [
        format!("rail1 of host node{dead} (rank {dead}) is unusable to"),
        format!("rail1 of host node{unplugged} (rank {unplugged}) has no carrier"),
        format!("rail1 of host node{slow} (rank {slow}) sends at"),
    ] {
        let all: String = ranks.iter().flat_map(|rank| [&*rank.stdout, &*rank.stderr]).collect();
        assert_eq!(all.matches(&finding).count(), 1, "{finding}");
        assert!(cluster.file("page").contains(&finding));
    }
    assert!(ranks[1..].iter().all(|rank| rank.stdout.is_empty() && !rank.stderr.contains("rail1")));
    if let Some(folder) = std::env::var_os("KEEP_REPORTS") {
        fs::write(std::path::Path::new(&folder).join(format!("{count}.html")), cluster.file("page")).unwrap();
    }
    most
}

#[test]
#[ignore = "needs root"]
fn a_sample_finds_four_faults_among_20_hosts() {
    find_four_faults(20, "40s");
}

#[test]
#[ignore = "needs root, and both of two processors for minutes"]
fn slow_a_sample_finds_four_faults_among_200_hosts_with_few_more_sockets() {
    let [few, many] = [(20, "40s"), (200, "40s")].map(|(count, timeout)| find_four_faults(count, timeout));
    println!("the most sockets of a rank: {few} on 20 hosts, {many} on 200");
    assert!(many <= few * 2);
}

#[test]
#[ignore = "needs root"]
fn a_good_host_between_two_bad_ones_is_cleared_by_its_retest() {
    let cluster = Cluster::new(10, "");
    [4, 6].into_iter().for_each(|host| cluster.drop_input(host, "iifname rail1"));
    let ranks = finish_all((0..10).map(|host| cluster.wireup(host, "check --peers 2 --json --bad-hosts bad").start()));
    let lines: Vec<Value> = ranks.into_iter().map(|rank| rank.expect(0).json()).collect();
    assert_eq!(cluster.file("bad"), "node4\nnode6\n", "{}", lines[0]);
    assert!(lines[0]["phases_ms"]["retest"].is_number() && lines[5]["links"].as_array().unwrap().len() > 2);
    assert_eq!([&lines[7]["rank"], &lines[7]["launcher"]], [&json!(7), &json!("WIREUP_HOSTFILE")]);
}

#[test]
#[ignore = "needs root"]
fn nor_is_it_blamed_for_partners_that_are_down_or_for_lack_of_good_hosts() {
    for (count, faulty, how) in [(10, [3, 5], "-n hH link set rail1 down"), (5, [1, 4], "link set hHr1 nomaster")] {
        let cluster = Cluster::new(count, "");
        faulty
            .iter()
            .for_each(|host| _ = cluster.hosts.switch_sh(&format!("ip {}", how.replace('H', &host.to_string()))));
        let start = |host| cluster.wireup(host, "check --peers 2 --expect-rails 2 --bad-hosts bad").start();
        let screen = finish_all((0..count).map(start)).remove(0).expect(1).stdout;
        assert_eq!(cluster.file("bad"), faulty.map(|host| format!("node{host}\n")).concat(), "{screen}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_0_that_is_alone_lists_one_missing_host_but_not_all_of_several() {
    for (count, listed) in [(2, "node1\n"), (3, "")] {
        let cluster = Cluster::new(count, "");
        cluster.wireup(0, "check --bad-hosts bad --summary sum").env("WIREUP_TIMEOUT", "1s").finish().expect(1);
        let summary: Value = serde_json::from_str(&cluster.file("sum")).unwrap();
        assert_eq!((&*cluster.file("bad"), &summary["missing"]), (listed, &json!(Vec::from_iter(1..count))));
        cluster.wireup(0, "check --summary sum").env("WIREUP_TIMEOUT", "soon").finish().expect(2);
        assert_eq!(cluster.file("sum"), "");
    }
}

#[test]
#[ignore = "needs root"]
fn half_speed_is_a_warning_and_a_missing_rail_fails_only_its_host() {
    let cluster = Cluster::new(4, "80mbit");
    let run = |args: &str| finish_all((0..4).map(|host| cluster.wireup(host, args).start())).remove(0);
    run("check --expect-rails 2 --min-bandwidth 50Mbit/s --bad-hosts bad").expect(0);
    assert_eq!(cluster.file("bad"), "");
    cluster.slow_down(2, "40mbit");
    run("check --bandwidth --report page").expect(0).says("warning: rail1 of host node2 (rank 2) sends at");
    if let Some(folder) = std::env::var_os("KEEP_REPORTS") {
        fs::write(std::path::Path::new(&folder).join("4.html"), cluster.file("page")).unwrap();
    }
    cluster.hosts.sh(1, "ip link del rail1");
    let line = run("check --expect-rails 2 --json --bad-hosts bad").expect(1).json();
    assert_eq!((&line["blamed"], &*cluster.file("bad")), (&json!([1]), "node1\n"), "{line}");
}

#[test]
fn on_one_host_ranks_are_sampled_and_each_keeps_its_line() {
    let lines = wireup("check -n 12 --peers 4 --json").finish().expect(0).json_lines();
    assert_eq!(lines.iter().map(|line| line["links"].as_array().unwrap().len()).collect::<Vec<_>>(), [4; 12]);
    wireup("check -n 12 --peers 4").finish().expect(0).says("each rank was tested against 4 others");
}

#[test]
fn a_file_that_cannot_be_written_fails_the_check_and_costs_no_other() {
    let folder = TempDir::new().unwrap();
    let mut check = wireup("check -n 2 --summary no/such/folder --report page");
    check.current_dir(&folder).finish().expect(1).says("--summary: cannot write no/such/folder");
    assert!(fs::read_to_string(folder.path().join("page")).unwrap().contains("wireup check: OK"));
}

#[test]
fn a_demand_that_could_not_be_tested_is_not_met() {
    wireup("check -n 1 --min-bandwidth 1Mbit/s").finish().expect(1).says("could not be judged");
    wireup("check -n 2 --min-bandwidth 900Tbit/s").finish().expect(1).says("--min-bandwidth asks for");
}

#[test]
fn a_file_in_shared_memory_is_replaced_like_any_other() {
    let folder = TempDir::new_in("/dev/shm").unwrap();
    let path = folder.path().join("bad");
    fs::write(&path, "stale\n").unwrap();
    wireup("check -n 2 --bad-hosts").arg(&path).finish().expect(0);
    assert_eq!(fs::read_to_string(path).unwrap(), "");
}
