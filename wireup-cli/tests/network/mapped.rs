//! Ranks that are reached at an address which is on none of their interfaces, and root addresses that lead astray.

use std::process::Command;

use crate::common::{Finished, Hosts, Launch, finish_all};
use crate::support::*;

/// Hosts `0..count` are machines, and host `count + m` is a container on machine `m`, at `172.17.0.{last(m)}`. What
/// reaches a machine is passed on by `rule`, in which `BOX` stands for the container's address.
fn containers(count: u32, last: impl Fn(u32) -> u32, rule: &str) -> Hosts {
    let hosts = Hosts::new(2 * count, 1);
    for machine in 0..count {
        let (container, address) = (count + machine, format!("172.17.0.{}", last(machine)));
        hosts.switch_sh(&format!(
            "ip -n h{container} link del rail0
             ip -n h{machine} link add docker0 up type veth peer name eth0 netns h{container}"
        ));
        hosts.sh(
            container,
            &format!(
                "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=1; ip addr add {address}/16 dev eth0; ip link set eth0 up
             ip route add default via 172.17.0.1"
            ),
        );
        hosts.sh(
            machine,
            &format!(
                "ip addr add 172.17.0.1/16 dev docker0; sysctl -qw net.ipv4.ip_forward=1; nft 'add table ip n
             add chain ip n o {{ type nat hook postrouting priority 100; }}; add rule ip n o oifname rail0 masquerade
             add chain ip n i {{ type nat hook prerouting priority -100; }}; add rule ip n i iifname rail0 {}'",
                rule.replace("BOX", &address)
            ),
        );
    }
    hosts
}

const PUBLISHED: &str = "tcp dport 29500-29510 dnat to BOX";

fn checker(hosts: &Hosts, host: u32) -> Command {
    with(hosts.wireup(host, "check --strict --json"), "WIREUP_LISTEN_PORTS", "29500-29510")
}

#[test]
#[ignore = "needs root"]
fn containers_meet_at_the_ports_that_their_machines_publish() {
    for last in [|_| 2, |machine| 2 + machine] as [fn(u32) -> u32; 2] {
        let hosts = containers(3, last, PUBLISHED);
        let reports = check_with(Hosts::ROOT, [3, 4, 4, 5, 5].map(|host| checker(&hosts, host)));
        let links = reports[1]["links"].to_string();
        assert!(links.contains("10.77.0.1:") && links.contains("10.77.0.3:") && !links.contains("172.17"), "{links}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_container_meets_a_machine_that_has_the_same_private_subnet() {
    let hosts = containers(2, |_| 2, PUBLISHED);
    check_with(Hosts::ROOT, [checker(&hosts, 2), hosts.wireup(1, "check --strict --json")]);
}

#[test]
#[ignore = "needs root"]
fn ports_that_differ_outside_are_advertised() {
    let map = "tcp dport 29500-50001 dnat to BOX : tcp dport map { 29500 : 29500, 50000 : 40000, 50001 : 40001 }";
    let hosts = containers(3, |_| 2, map);
    let rank = |host: u32| {
        let rank = with(checker(&hosts, host), "WIREUP_LISTEN_PORTS", "40000-40001");
        with(rank, "WIREUP_ADVERTISE", &format!(" \"10.77.0.{}:50000-50001\"", host - 2))
    };
    let links = check_with(Hosts::ROOT, [3, 4, 4, 5].map(rank))[3]["links"].to_string();
    assert!(links.contains("10.77.0.2:50000") && links.contains("10.77.0.2:50001"), "{links}");
}

#[test]
#[ignore = "needs root"]
fn a_rank_beside_the_root_is_reached_where_the_root_is() {
    let hosts = containers(2, |_| 2, PUBLISHED);
    let places = [(2, Hosts::ROOT), (2, "172.17.0.2:29500"), (3, Hosts::ROOT), (3, Hosts::ROOT)];
    pass((0..).zip(places).map(|(rank, (host, root))| checker(&hosts, host).rank(rank, 4, root).start()).collect());
}

#[test]
#[ignore = "needs root"]
fn each_container_publishes_the_roots_port_and_no_other() {
    let hosts = containers(3, |_| 2, "tcp dport 29500 dnat to BOX");
    let rank =
        |m: u32| with(hosts.wireup(3 + m, "check --json"), "WIREUP_ADVERTISE", &format!("10.77.0.{}:29500", m + 1));
    check_with(Hosts::ROOT, (0..3).map(rank));
}

/// Two ranks that cannot meet.
fn stalled(ranks: [(Command, &str); 2]) -> Vec<Finished> {
    let start = |((command, root), rank)| with(command, "WIREUP_TIMEOUT", "3").rank(rank, 2, root).start();
    finish_all(ranks.into_iter().zip(0..).map(start).collect::<Vec<_>>())
}

#[track_caller]
fn warns_and_fails_with(rank: &Finished, cause: &str) {
    let warning = rank.stderr.lines().find(|line| line.contains("has waited"));
    assert!(warning.is_some_and(|warning| warning.contains(cause)), "{rank:#?}");
    assert!(rank.code != 0 && rank.json()["error"].to_string().contains(cause), "{rank:#?}");
}

#[test]
#[ignore = "needs root"]
fn each_rank_says_what_it_can_tell_is_wrong_with_the_root() {
    let hosts = Hosts::new(2, 1);
    let on = |host| hosts.wireup(host, "check --json");
    let knowing = |host, names: &str| {
        let script = format!("f=$(mktemp); echo {names} >$f; mount --bind $f /etc/hosts; rm $f");
        wireup_after(&hosts, host, &script, "check --json")
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let ranks = stalled([(on(0), "localhost:29500"), (on(1), "127.0.0.1:29500")]);
            warns_and_fails_with(&ranks[0], "rank 0 listens on loopback alone");
            warns_and_fails_with(&ranks[1], "127.0.0.1 is loopback");
        });
        scope.spawn(|| {
            let ranks = stalled([(on(1), "10.77.0.1:29501"), (on(0), "10.77.0.1:29501")]);
            warns_and_fails_with(&ranks[0], "10.77.0.1 is not an address of rank 0's host");
        });
        let [root, joiner] = [knowing(1, "10.77.0.1 node0"), knowing(0, "127.0.1.1 node0")];
        let ranks = stalled([(root, "node0:29502"), (joiner, "node0:29502")]);
        warns_and_fails_with(&ranks[0], "node0 (10.77.0.1) is not an address of rank 0's host");
        warns_and_fails_with(&ranks[1], "node0 stands for 127.0.1.1, which is loopback");
    });
}

#[test]
#[ignore = "needs root"]
fn a_root_whose_own_interface_is_down_or_unplugged_says_so() {
    std::thread::scope(|scope| {
        for (cut, state) in [("ip -n h0 link set rail0 down", "was down"), ("ip link set h0r0 down", "had no carrier")]
        {
            scope.spawn(move || {
                let hosts = Hosts::new(2, 2);
                hosts.switch_sh(cut);
                let ranks = stalled([0, 1].map(|host| (hosts.wireup(host, "check --json"), Hosts::ROOT)));
                warns_and_fails_with(&ranks[0], &format!("its interface rail0, which has 10.77.0.1, {state}"));
            });
        }
    });
}
