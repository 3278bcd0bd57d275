//! Addresses and names that mislead.

use crate::common::{Hosts, Launch, finish_all};
use crate::support::*;

/// A script that puts `contents` in the place of a file, within the caller's mount namespace.
fn replace(path: &str, contents: &str) -> String {
    format!("f=$(mktemp); printf '{contents}\\n' >$f; mount --bind $f {path}; rm $f\n")
}

#[test]
#[ignore = "needs root"]
fn a_host_name_that_resolves_to_loopback_on_its_own_host() {
    let hosts = Hosts::new(3, 1);
    let rank = |host: u32| {
        let root = if host == 0 { "" } else { "10.77.0.1 node0" };
        let names = replace("/etc/hosts", &format!("127.0.0.1 localhost\\n127.0.1.1 node{host}\\n{root}"));
        wireup_after(&hosts, host, &format!("hostname node{host}; {names}"), "check --json")
    };
    let reports = check_with("node0:29500", [0, 0, 1, 2].map(rank));
    assert_eq!([1, 2, 3].map(|peer| devices(&reports[0], peer)), [["shm"], ["rail0"], ["rail0"]]);
    assert!(!reports[2].to_string().contains("\"127."), "{}", reports[2]);
}

#[test]
#[ignore = "needs root"]
fn the_same_bridge_address_on_every_host_listed_first() {
    let hosts = Hosts::new(3, 0);
    hosts.switch_sh("ip link add br0 up type bridge");
    for host in 0..3 {
        // One with Docker's name, and one that only its address gives away.
        hosts.sh(host, &(dead_end("docker0", "172.17.0.1/16") + &dead_end("aaa0", "192.168.122.1/24")));
        hosts.switch_sh(&format!(
            "ip link add h{host}r0 up master br0 type veth peer name rail0 index 99 netns h{host}"
        ));
        hosts.sh(host, &format!("ip addr add 10.77.0.{}/24 dev rail0; ip link set rail0 up", host + 1));
    }
    let reports = check(&hosts, &[0, 1, 2]);
    assert_eq!([devices(&reports[1], 0), devices(&reports[1], 2)], [["rail0"]; 2]);
    assert!(
        !reports[1].to_string().contains("172.17") && !reports[1].to_string().contains("192.168"),
        "{}",
        reports[1]
    );
}

#[test]
#[ignore = "needs root"]
fn a_dead_end_with_only_a_link_local_address() {
    let hosts = Hosts::new(2, 1);
    (0..2).for_each(|host| _ = hosts.sh(host, &dead_end("aaa0", &format!("fe80::{}/64", host + 1))));
    let reports = check(&hosts, &[0, 1]);
    assert_eq!(devices(&reports[0], 1), ["rail0"]);
    assert!(!reports[0].to_string().contains("aaa0"), "{}", reports[0]);
}

#[test]
#[ignore = "needs root"]
fn rails_in_another_order_on_each_host() {
    let hosts = Hosts::new(2, 3);
    hosts.sh(
        1,
        "for r in 0 1 2; do ip link set rail$r down name old$r; done
         for r in 0 1 2; do ip link set old$r name rail$(((r + 1) % 3)) up; done",
    );
    let reports = check(&hosts, &[0, 1]);
    let links = reports[0]["links"].as_array().unwrap();
    let mut pairs: Vec<_> = links.iter().map(|link| format!("{}{}", link["device"], link["peer_device"])).collect();
    pairs.sort();
    assert_eq!(pairs, [r#""rail0""rail1""#, r#""rail1""rail2""#, r#""rail2""rail0""#]);
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_drops_everything_is_named_and_not_waited_for() {
    let hosts = Hosts::new(3, 3);
    hosts.switch_sh(&black_hole(0));
    for (report, rank) in check_at(&hosts, "10.77.1.1:29500", &[0, 1, 2]).iter().zip(0..) {
        assert_eq!(devices(report, (rank + 1) % 3), ["rail1", "rail2"]);
        assert!(report["unusable"].to_string().contains("rail0"), "{report}");
    }
    pass(start("10.77.1.1:29500", (0..3).map(|host| hosts.wireup(host, "bench mesh"))));
}

#[test]
#[ignore = "needs root"]
fn a_pair_with_no_path_fails_the_check() {
    let hosts = Hosts::new(3, 2);
    hosts.sh(1, &firewall("input", "ip saddr { 10.77.0.3, 10.77.1.3 } drop"));
    let ranks = start(Hosts::ROOT, (0..3).map(|host| with(hosts.wireup(host, "check --json"), "WIREUP_TIMEOUT", "3")));
    let reports: Vec<_> = finish_all(ranks).into_iter().map(|rank| rank.expect(1).json()).collect();
    assert!(reports.iter().all(|report| !report["blamed"].as_array().unwrap().contains(&0.into())), "{reports:#?}");
    assert!(reports[1..].iter().all(|report| report["error"].as_str().unwrap().contains("10.77.")), "{reports:#?}");
}

#[test]
#[ignore = "needs root"]
fn hosts_with_different_numbers_of_nics_and_ranks() {
    let hosts = Hosts::new(3, 3);
    hosts.sh(1, "ip link del rail2");
    hosts.sh(2, "ip link del rail1; ip link del rail2");
    let reports = check(&hosts, &[0, 1, 2, 2, 2, 0]);
    assert_eq!(devices(&reports[0], 1), ["rail0", "rail1"]);
    assert_eq!(
        [devices(&reports[0], 3), devices(&reports[0], 5), devices(&reports[2], 4)],
        [["rail0"], ["shm"], ["shm"]]
    );
}

#[test]
#[ignore = "needs root"]
fn containers_that_share_a_name_and_boot_id_are_not_one_host() {
    let hosts = Hosts::new(2, 1);
    let identity = |host| hosts.sh(host, "hostname; cat /proc/sys/kernel/random/boot_id");
    assert_eq!(identity(0), identity(1));
    assert_eq!(devices(&check(&hosts, &[0, 1])[0], 1), ["rail0"]);
}

/// Hosts that let connections in at ports 40000 to 40007 alone, and treat the rest with `verdict`.
fn firewalled(verdict: &str) -> Hosts {
    let hosts = Hosts::new(2, 1);
    let rule = format!("iifname rail0 tcp flags syn / syn,ack tcp dport != 40000-40007 {verdict}");
    for host in 0..2 {
        hosts.sh(host, &(firewall("input", &rule) + "sysctl -w net.ipv4.ip_local_port_range='50000 59999'"));
    }
    hosts
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_passes_a_port_range_which_holds_the_root() {
    let hosts = firewalled("drop");
    let rank = |host| with(hosts.wireup(host, "check --json"), "WIREUP_LISTEN_PORTS", "40000-40007");
    // The other ranks of the root's host start first, and must leave it its port although they take all but one more.
    let early: Vec<_> = (1..7).map(|number| rank(0).rank(number, 8, "10.77.0.1:40003").start()).collect();
    assert!(listeners(&hosts, 0, 12).iter().all(|address| address.port() != 40003));
    let late = [(0, 0), (7, 1)].map(|(number, host)| rank(host).rank(number, 8, "10.77.0.1:40003").start());
    pass(early.into_iter().chain(late).collect());
}

#[test]
#[ignore = "needs root"]
fn without_the_range_the_error_gives_the_address_and_tells_silence_from_refusal() {
    let cases = [("drop", "no answer", "refused"), ("reject with tcp reset", "refused", "no answer")].map(|case| {
        let hosts = firewalled(case.0);
        let rank = |host| with(hosts.wireup(host, "check --json"), "WIREUP_TIMEOUT", "3");
        (start("10.77.0.1:40000", [0, 1, 1].map(rank)), hosts, case)
    });
    for (ranks, _hosts, (_, said, not_said)) in cases {
        for rank in finish_all(ranks) {
            let error = rank.expect(1).json()["error"].to_string();
            let has_address = error.contains("10.77.0.1:5") || error.contains("10.77.0.2:5");
            assert!(has_address && error.contains(said) && !error.contains(not_said), "{error}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_name_server_that_hangs_is_never_asked() {
    let hosts = Hosts::new(2, 1);
    let names = replace("/etc/resolv.conf", "nameserver 10.77.0.1") + &replace("/etc/hosts", "");
    (0..2).for_each(|host| _ = hosts.sh(host, &firewall("output", "th dport 53 counter drop")));
    check_with(Hosts::ROOT, (0..2).map(|host| wireup_after(&hosts, host, &names, "check --json")));
    let asked = |host| !hosts.sh(host, "nft list ruleset").contains("packets 0 ");
    assert!(!asked(0) && !asked(1));
    // The counter does see a real look-up.
    wireup_after(
        &hosts,
        1,
        &format!("{names} RES_OPTIONS='timeout:1 attempts:1' getent hosts 10.77.0.2 || exit 0"),
        "",
    )
    .finish();
    assert!(asked(1));
}
