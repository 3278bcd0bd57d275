//! `wireup check` across test hosts: whether it names what is wrong.

mod common;

use common::{Finished, Hosts, Launch, finish_all};
use serde_json::json;

/// Runs `args` with rank `r` on `places[r]`, starting the ranks last to first.
fn job(hosts: &Hosts, places: &[u32], args: &str, timeout: &str) -> Vec<Finished> {
    let size = places.len() as u32;
    let start = |rank: u32| {
        hosts.wireup(places[rank as usize], args).rank(rank, size, Hosts::ROOT).env("WIREUP_TIMEOUT", timeout).start()
    };
    finish_all((0..size).rev().map(start)).into_iter().rev().collect()
}

fn findings<'a>(screen: &'a str, kind: &str) -> Vec<&'a str> {
    screen.lines().filter_map(|line| line.strip_prefix(kind)).collect()
}

fn drop_input(hosts: &Hosts, host: u32, rule: &str) {
    hosts.sh(host, &format!("nft 'add table ip t; add chain ip t i {{ type filter hook input priority 0; }}; add rule ip t i {rule} drop'"));
}

#[test]
#[ignore = "needs root"]
fn four_hosts_pass_on_every_rail_in_any_order() {
    let hosts = Hosts::new(4, 2);
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]] {
        let start = |rank| hosts.wireup(rank, "check --json").rank(rank, 4, Hosts::ROOT).start();
        for (rank, done) in order.into_iter().zip(finish_all(order.map(start))) {
            let line = done.expect(0).json();
            let links = line["links"].as_array().unwrap().iter();
            let mut links: Vec<_> =
                links.map(|l| (l["peer"].as_u64().unwrap() as u32, l["device"].as_str().unwrap())).collect();
            links.sort_unstable();
            let peers = (0..4).filter(|&peer| peer != rank);
            assert_eq!(links, peers.flat_map(|peer| [(peer, "rail0"), (peer, "rail1")]).collect::<Vec<_>>());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_dead_interface_is_one_warning_and_fails_only_when_strict() {
    let hosts = Hosts::new(4, 2);
    drop_input(&hosts, 2, "iifname rail1");
    let places = [0, 1, 2, 2, 3];
    let ranks: Vec<_> = job(&hosts, &places, "check", "2m").into_iter().map(|rank| rank.expect(0)).collect();
    let mut warnings = findings(&ranks[0].stdout, "warning: ");
    // A loaded machine may earn one for latency too.
    warnings.retain(|warning| warning.contains("unusable"));
    assert!(ranks[0].stdout.starts_with("OK: 5 ranks on 4 hosts") && warnings.len() == 1, "{}", ranks[0].stdout);
    assert!(warnings[0].starts_with("rail1 of host"), "{warnings:?}");
    assert!(warnings[0].contains("10.77.0.3 (ranks 2-3) is unusable to all 3 other hosts"), "{warnings:?}");

    for done in job(&hosts, &places, "check --strict --json", "2m") {
        assert_eq!(done.expect(1).json()["blamed"], json!([2, 3]));
    }
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_drops_only_large_packets_is_found() {
    let hosts = Hosts::new(3, 2);
    hosts.switch_sh("ip link set h1r1 mtu 1200");
    // A bridge lets offloaded segments through at any size, as no real switch would.
    for host in 0..3 {
        hosts.sh(host, "ip link set rail1 gso_max_segs 1");
    }
    let ranks = job(&hosts, &[0, 1, 2], "check --strict", "20s");
    let failures = findings(&ranks[0].stdout, "FAILED: ");
    assert_eq!(failures.len(), 1, "{}", ranks[0].stdout);
    assert!(
        ["rail1 of host", "10.77.0.2 (rank 1)", "MTU"].iter().all(|part| failures[0].contains(part)),
        "{failures:?}"
    );
    ranks.into_iter().for_each(|rank| drop(rank.expect(1)));
}

#[test]
#[ignore = "needs root"]
fn a_host_that_reaches_only_the_root_is_reported_as_that_host() {
    let hosts = Hosts::new(5, 1);
    drop_input(&hosts, 3, "iifname rail0 ip saddr != 10.77.0.1");
    for done in job(&hosts, &[0, 1, 2, 3, 3, 4], "check --json", "15s") {
        let line = done.expect(1).json();
        let error = line["error"].as_str().unwrap();
        assert_eq!((&line["blamed"], error.matches("no path between").count()), (&json!([3, 4]), 1), "{line}");
        assert!(error.contains("10.77.0.4 (ranks 3-4) and 3 of the 4 other hosts"), "{error}");
    }
}

#[test]
#[ignore = "needs root"]
fn bandwidth_names_the_interface_that_is_shaped_to_a_tenth() {
    let hosts = Hosts::shaped(3, 2, "200mbit");
    hosts.sh(2, "tc qdisc replace dev rail1 root tbf rate 20mbit burst 32kb latency 20ms");
    let done = job(&hosts, &[0, 1, 1, 2], "check --bandwidth", "2m").remove(0).expect(0);
    let warnings = findings(&done.stdout, "warning: ");
    let is_named =
        |warning: &&str| warning.starts_with("rail1 of host") && warning.contains("10.77.0.3 (rank 3) sends at");
    assert!(warnings.iter().any(is_named), "{}", done.stdout);
    assert_eq!(warnings.iter().filter(|warning| warning.contains(" sends at ")).count(), 1, "{}", done.stdout);
}

#[test]
#[ignore = "needs root"]
fn a_rank_with_no_path_to_the_root_reports_through_another() {
    let hosts = Hosts::new(4, 1);
    // Only the root's own port is open between the two, so rank 3 joins but gets no link to rank 0.
    drop_input(&hosts, 0, "ip saddr 10.77.0.4 tcp dport != 29500");
    for done in job(&hosts, &[0, 1, 2, 3], "check --json", "15s") {
        let line = done.expect(1).json();
        assert_eq!(line["blamed"], json!([0, 3]), "{line}");
        assert!(line["error"].as_str().unwrap().starts_with("no path between rank 0"), "{line}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_nic_that_is_out_fails_a_strict_check_unless_it_is_excluded_or_absent() {
    let hosts = Hosts::new(4, 2);
    hosts.switch_sh("ip link set h0r1 down");
    hosts.sh(1, "ip link set rail1 down; ip addr flush rail1");
    hosts.sh(2, "ip link del rail1");
    hosts.sh(3, "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up");
    let line = job(&hosts, &[0, 0, 3], "check --strict --json", "2m").remove(0).expect(1).json();
    assert_eq!(line["blamed"], json!([0, 1]), "{line}");
    assert!(line["error"].as_str().unwrap().contains("(ranks 0-1) has no carrier"), "{line}");

    let start = |rank: u32| {
        let mut command = hosts.wireup(rank, "check");
        command.envs((rank == 0).then_some(("WIREUP_INTERFACES", "^rail1")));
        command.rank(rank, 4, Hosts::ROOT).start()
    };
    hosts.switch_sh("ip link set h0r1 up");
    let screen = finish_all((0..4).map(start)).remove(0).expect(0).stdout;
    assert!(!screen.contains("where other hosts"), "one host in four sets no standard: {screen}");

    let screen = job(&hosts, &[0, 1, 2, 3], "check", "2m").remove(0).expect(0).stdout;
    let has = |kind, text| findings(&screen, kind).iter().any(|finding| finding.contains(text));
    assert!(has("warning: ", "(rank 1) is down") && has("note: ", "(rank 2) has 1 NIC"), "{screen}");
}

#[test]
#[ignore = "needs root"]
fn a_dead_routed_rail_fails_a_strict_check_and_unconnected_nics_do_not() {
    let hosts = Hosts::new(2, 2);
    for host in 0..2 {
        hosts.switch_sh(&format!("ip link set h{host}r1 nomaster"));
        hosts.sh(host, &format!("ip addr flush rail1; ip addr add 10.1.{host}.1/31 dev rail1"));
    }
    job(&hosts, &[0, 1], "check --strict", "2m").remove(0).expect(0);
    for host in 0..2 {
        hosts.sh(host, &format!("ip route add 10.1.0.0/16 via 10.1.{host}.0"));
    }
    let line = job(&hosts, &[0, 1], "check --strict --json", "2m").remove(0).expect(1).json();
    assert_eq!((&line["blamed"], &line["unusable"][0]["device"]), (&json!([0, 1]), &json!("rail1")), "{line}");
}

#[test]
#[ignore = "needs root"]
fn one_run_reports_the_missing_ranks_and_a_bad_rail_among_the_others() {
    let hosts = Hosts::new(3, 2);
    hosts.switch_sh("ip link set h1r1 nomaster");
    let start = |(rank, host)| {
        hosts.wireup(host, "check --strict --json").rank(rank, 6, Hosts::ROOT).env("WIREUP_TIMEOUT", "5s").start()
    };
    for done in finish_all([(0, 0), (3, 1), (5, 2)].map(start)) {
        let line = done.expect(1).json();
        assert_eq!((&line["code"], &line["blamed"]), (&json!("missing"), &json!([1, 2, 4])), "{line}");
        assert!(line["error"].as_str().unwrap().contains("(rank 3) is unusable to both other hosts"), "{line}");
    }
}
