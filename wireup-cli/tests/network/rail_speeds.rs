//! Rails are judged by what they deliver, whatever their names, order and subnets.

use crate::common::{Finished, Hosts, finish_all};
use crate::support::*;

/// Runs `bench ARGS` from host `from` to the other. Gives what each of the sender's `devices` has sent.
fn bench<const N: usize>(hosts: &Hosts, from: u32, args: &str, devices: [&str; N]) -> ([u64; N], Vec<Finished>) {
    let counters = || devices.map(|device| sent(hosts, from, device));
    let (before, root) = (counters(), format!("10.77.0.{}:29500", from + 1));
    let ranks = pass(start(&root, [from, 1 - from].map(|host| hosts.wireup(host, &format!("bench {args} --verify")))));
    let after = counters();
    (std::array::from_fn(|at| after[at] - before[at]), ranks)
}

/// Whether each device has sent at least a third of an even share.
fn is_shared(bytes: &[u64]) -> bool {
    bytes.iter().all(|&one| one * 3 * bytes.len() as u64 > bytes.iter().sum())
}

fn shaped(rates: [&str; 3]) -> Hosts {
    let hosts = Hosts::new(2, 3);
    for (host, (rail, rate)) in (0..2).flat_map(|host| rates.iter().enumerate().map(move |rail| (host, rail))) {
        hosts.sh(host, &format!("tc qdisc add dev rail{rail} root tbf rate {rate} burst 64kb latency 50ms"));
    }
    hosts
}

const RAILS: [&str; 3] = ["rail0", "rail1", "rail2"];
const SMALL_MESSAGES: &str = "stream --bytes 16384 --steps 12 --warmup 0";
const LARGE_MESSAGES: &str = "stream --bytes 131072 --steps 2 --warmup 0";

#[test]
#[ignore = "needs root"]
fn messages_of_every_size_leave_a_slow_nic_wherever_it_is_listed() {
    let one_at_a_time = ["latency --bytes 16384 --steps 500", "latency --bytes 65536 --steps 150"];
    for (rates, fast) in [(["4mbit", "80mbit", "4mbit"], 1), (["4mbit", "4mbit", "80mbit"], 2)] {
        let hosts = shaped(rates);
        for args in [SMALL_MESSAGES, one_at_a_time[fast - 1]] {
            let (bytes, ranks) = bench(&hosts, 0, args, RAILS);
            assert!(bytes[fast] > 2 * (bytes[0] + bytes[3 - fast]), "{args}: {bytes:?}");
            assert!(ranks.iter().all(|rank| !rank.stderr.contains("is down")), "{ranks:#?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn small_messages_stay_on_the_first_nic_unless_another_is_faster() {
    for others in ["100mbit", "10mbit"] {
        let (bytes, _) = bench(&shaped(["100mbit", others, others]), 0, SMALL_MESSAGES, RAILS);
        assert!(bytes[0] > 2 * (bytes[1] + bytes[2]), "{others}: {bytes:?}");
    }
}

/// Two hosts with rail 0 in common, and `N` routed rails that cannot reach each other. NIC `n` of host 0 is cabled to NIC
/// `partners[n - 1]` of host 1. Addresses hold the number of the rail if they are `marked`, and else that of the NIC.
fn routed<const N: usize>(partners: [usize; N], marked: bool) -> Hosts {
    let hosts = Hosts::shaped(2, N as u32 + 1, "20mbit");
    let mut script = "sysctl -w net.ipv4.ip_forward=1
         nft 'add table ip f; add chain ip f f { type filter hook forward priority 0; policy drop; }'
         nft add rule ip f f iifname br0 oifname br0 accept\n"
        .to_owned();
    for (rail, partner) in (1..).zip(partners) {
        let nics = [rail, partner];
        let subnet = |h: usize| format!("10.{}.{h}", if marked { rail } else { nics[h] });
        for (h, far) in [(0, 1), (1, 0)] {
            let (n, own, theirs) = (nics[h], subnet(h), subnet(far));
            script += &format!(
                "ip link set h{h}r{n} nomaster; ip addr add {own}.0/31 dev h{h}r{n}
                 nft add rule ip f f iifname h{h}r{n} oifname h{far}r{} accept
                 ip -n h{h} -4 addr flush rail{n}; ip -n h{h} addr add {own}.1/31 dev rail{n}
                 ip -n h{h} route add {theirs}.1 via {own}.0\n",
                nics[far]
            );
        }
    }
    hosts.switch_sh(&script);
    hosts
}

#[test]
#[ignore = "needs root"]
fn eight_routed_rails_under_other_names_all_carry_traffic() {
    let hosts = routed([8, 7, 6, 5, 4, 3, 2, 1], true);
    hosts.sh(1, "for n in $(seq 8); do ip link set rail$n name enp${n}s0; done");
    let routed = ["rail1", "rail2", "rail3", "rail4", "rail5", "rail6", "rail7", "rail8"];
    assert_eq!(devices(&check(&hosts, &[0, 1])[0], 1)[1..], routed);
    let (bytes, _) = bench(&hosts, 0, LARGE_MESSAGES, routed);
    assert!(is_shared(&bytes), "{bytes:?}");
}

#[test]
#[ignore = "needs root"]
fn routed_rails_are_found_although_names_and_addresses_mislead() {
    let hosts = routed([3, 5, 1, 2, 4], false);
    let (bytes, ranks) =
        bench(&hosts, 1, "stream --bytes 131072 --steps 4 --warmup 0", ["rail1", "rail2", "rail3", "rail4", "rail5"]);
    assert!(is_shared(&bytes) && ranks.iter().all(|rank| rank.stderr.is_empty()), "{bytes:?} {ranks:#?}");
}

#[test]
#[ignore = "needs root"]
fn routed_rails_with_a_default_route_each_are_answered_on_their_own() {
    let hosts = routed([1, 2], true);
    for h in 0..2 {
        let reroute =
            |n| format!("ip route del 10.{n}.{}.1; ip route add default via 10.{n}.{h}.0 metric {n}\n", 1 - h);
        hosts.sh(h, &(reroute(1) + &reroute(2)));
    }
    for from in 0..2 {
        let (bytes, _) = bench(&hosts, from, "stream --bytes 131072 --steps 1 --warmup 0", ["rail1", "rail2"]);
        assert!(is_shared(&bytes), "{bytes:?}");
    }
}

/// Two hosts whose two NICs, on separate switches, are in one subnet. `script` runs on both.
fn wide_netmask(script: &str) -> Hosts {
    let hosts = Hosts::shaped(2, 2, "200mbit");
    let widen = "for r in 0 1; do ip -4 addr flush rail$r; ip addr add 10.77.$r.$n/20 dev rail$r; done
        sysctl -w net.ipv4.conf.all.arp_ignore=0 net.ipv4.conf.all.rp_filter=2";
    (0..2).for_each(|host| _ = hosts.sh(host, &format!("n={}; {widen}\n{script}", host + 1)));
    hosts
}

#[test]
#[ignore = "needs root"]
fn two_nics_in_one_subnet_on_separate_switches_both_send_and_answer() {
    let hosts = wide_netmask("");
    for from in 0..2 {
        let (bytes, _) = bench(&hosts, from, LARGE_MESSAGES, ["rail0", "rail1"]);
        assert!(is_shared(&bytes), "{bytes:?}");
    }
    let before = ["rail0", "rail1"].map(|rail| sent(&hosts, 1, rail));
    bench(&hosts, 0, "latency --bytes 1048576 --steps 8 --warmup 0", []);
    let answers = [sent(&hosts, 1, "rail0") - before[0], sent(&hosts, 1, "rail1") - before[1]];
    assert!(is_shared(&answers), "{answers:?}");
}

#[test]
#[ignore = "needs root"]
fn the_second_nic_of_an_ipv6_subnet_is_used_alone_when_it_is_asked_for() {
    let hosts = wide_netmask("for r in 0 1; do ip addr add fd00::$r:$n/64 dev rail$r nodad; done");
    let rank =
        |host| with(hosts.wireup(host, &format!("bench {LARGE_MESSAGES}")), "WIREUP_INTERFACES", "fd00::1:0/112");
    pass(start(Hosts::ROOT, (0..2).map(|host| with(rank(host), "WIREUP_TIMEOUT", "8"))));
    assert!(sent(&hosts, 0, "rail1") > 10 * sent(&hosts, 0, "rail0"));
}

#[test]
#[ignore = "needs root"]
fn two_nics_on_one_switch_that_answer_for_each_other_are_told_the_sysctl() {
    let hosts = wide_netmask("");
    hosts.switch_sh("ip link set h0r1 master br0; ip link set h1r1 master br0");
    // Which NIC answers ARP first is a matter of chance. Here it is the first, at both hosts.
    for (host, far) in [(0, 1), (1, 0)] {
        let mac = hosts.sh(far, "cat /sys/class/net/rail0/address");
        hosts.sh(host, &format!("ip neigh replace 10.77.1.{} dev rail1 nud reachable lladdr {mac}", far + 1));
    }
    let (_, ranks) = bench(&hosts, 0, LARGE_MESSAGES, []);
    assert!(ranks.iter().any(|rank| rank.stderr.contains("net.ipv4.conf.all.arp_ignore=1")), "{ranks:#?}");
}

#[test]
#[ignore = "needs root"]
fn a_nic_that_strict_reverse_path_filtering_silences_is_told_the_sysctl() {
    let hosts = wide_netmask("sysctl -w net.ipv4.conf.all.rp_filter=1 net.ipv4.conf.rail1.rp_filter=0");
    let rank = |host| with(with(hosts.wireup(host, "bench mesh"), "WIREUP_INTERFACES", "rail1"), "WIREUP_TIMEOUT", "2");
    for rank in finish_all(start(Hosts::ROOT, (0..2).map(rank))) {
        rank.expect(1).says("net.ipv4.conf.all.rp_filter=2");
    }
}
