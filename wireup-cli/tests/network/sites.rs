//! Ways in which a site's network or kernel differs from a laptop's.

use crate::common::{Hosts, Launch, WIREUP};
use crate::support::*;

const STREAM: &str = "bench stream --bytes 131072 --warmup 0 --steps 3 --verify";

fn on_each(hosts: &Hosts, count: u32, script: &str) {
    (0..count).for_each(|host| _ = hosts.sh(host, &format!("h={host} n={}\n{script}", host + 1)));
}

/// Streams from `from` to `to`, and asserts that rail 0 and rail 1 of the sender each carried a fair share.
#[track_caller]
fn assert_striped(hosts: &Hosts, root: &str, from: u32, to: u32) {
    let counters = || ["rail0", "rail1"].map(|rail| sent(hosts, from, rail));
    let before = counters();
    pass(start(root, [from, to].map(|host| hosts.wireup(host, STREAM))));
    let after = counters();
    let (first, second) = (after[0] - before[0], after[1] - before[1]);
    assert!(first.min(second) > (first + second) / 5, "the rails sent {first} and {second} bytes");
}

#[test]
#[ignore = "needs root"]
fn ipv6_only() {
    let hosts = Hosts::new(3, 2);
    on_each(&hosts, 3, "for r in 0 1; do ip -4 addr flush rail$r; ip addr add fd00:$r::$n/64 dev rail$r nodad; done");
    assert_eq!(devices(&check_at(&hosts, "[fd00::1]:29500", &[0, 1, 2])[1], 2), ["rail0", "rail1"]);
}

#[test]
#[ignore = "needs root"]
fn link_local_only_with_other_interface_indexes_on_each_host() {
    let hosts = Hosts::new(2, 0);
    hosts.switch_sh("ip -n h0 link add rail0 index 20 type veth peer name rail0 index 30 netns h1");
    on_each(&hosts, 2, "ip link set rail0 addrgenmode none up; ip addr add fe80::$n/64 dev rail0 nodad");
    assert_eq!(devices(&check_at(&hosts, "[fe80::1%rail0]:29500", &[0, 1, 1])[1], 0), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn ipv6_disabled_on_one_host_and_filtered_on_another() {
    let hosts = Hosts::new(3, 1);
    on_each(&hosts, 3, "ip addr add fd00::$n/64 dev rail0 nodad");
    hosts.sh(0, "sysctl -w net.ipv6.conf.all.disable_ipv6=1");
    hosts.sh(1, &firewall("input", "meta nfproto ipv6 drop"));
    assert_eq!(devices(&check(&hosts, &[0, 0, 1, 2])[2], 3), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn dual_stack_where_only_ipv6_passes() {
    let hosts = Hosts::new(3, 1);
    on_each(&hosts, 3, &(firewall("input", "meta nfproto ipv4 drop") + "ip addr add fd00::$n/64 dev rail0 nodad"));
    assert_eq!(devices(&check_at(&hosts, "[fd00::1]:29500", &[0, 1, 2])[1], 2), ["rail0"]);
}

/// Two hosts whose every NIC is alone in its subnet, with a router between them and a default route by each NIC.
fn routed() -> Hosts {
    let hosts = Hosts::shaped(2, 2, "200mbit");
    hosts.switch_sh(
        "sysctl -w net.ipv4.ip_forward=1
         for h in 0 1; do for r in 0 1; do
             ip link set h${h}r$r nomaster; ip addr add 10.8$h.$r.254/24 dev h${h}r$r
         done; done",
    );
    on_each(
        &hosts,
        2,
        "for r in 0 1; do
             ip -4 addr flush rail$r; ip addr add 10.8$h.$r.1/24 dev rail$r
             ip route add default via 10.8$h.$r.254 metric $((r + 1))
         done",
    );
    hosts
}

#[test]
#[ignore = "needs root"]
fn routed_rails_with_no_subnet_in_common() {
    let hosts = routed();
    assert_striped(&hosts, "10.80.0.1:29500", 0, 1);
    assert_striped(&hosts, "10.81.0.1:29500", 1, 0);
}

#[test]
#[ignore = "needs root"]
fn the_address_is_on_loopback_and_the_nics_have_none() {
    let hosts = Hosts::new(2, 1);
    on_each(&hosts, 2, "ip -4 addr flush rail0; ip addr add 10.99.0.$n/32 dev lo; ip route add 10.99.0.0/24 dev rail0");
    assert!(check_at(&hosts, "10.99.0.1:29500", &[0, 1, 1])[1].to_string().contains("10.99.0.1:"));
}

/// Two hosts with two NICs each, all on one bridge and in one subnet.
fn one_subnet(settings: &str) -> Hosts {
    let hosts = Hosts::shaped(2, 2, "200mbit");
    hosts.switch_sh("ip link set h0r1 master br0; ip link set h1r1 master br0");
    on_each(&hosts, 2, &format!("ip -4 addr flush rail1; ip addr add 10.77.0.10$n/24 dev rail1; sysctl -w {settings}"));
    hosts
}

#[test]
#[ignore = "needs root"]
fn two_nics_in_one_subnet_both_send() {
    let hosts = one_subnet("net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.rp_filter=2");
    assert_striped(&hosts, Hosts::ROOT, 0, 1);
    assert_striped(&hosts, "10.77.0.2:29500", 1, 0);
}

#[test]
#[ignore = "needs root"]
fn two_nics_in_one_ipv6_subnet_both_send() {
    let hosts = one_subnet("net.ipv4.conf.all.arp_ignore=0");
    on_each(&hosts, 2, "for r in 0 1; do ip -4 addr flush rail$r; ip addr add fd00::$r:$n/64 dev rail$r nodad; done");
    // The kernel brings IPv6 up on a new link after a delay, and loses neighbour solicitations until then.
    let ready = "[ $(ip -6 -o addr show scope link -tentative | grep -c ' rail') = 2 ]";
    on_each(&hosts, 2, &format!("for _ in $(seq 300); do {ready} && exit; sleep 0.1; done; exit 1"));
    assert_striped(&hosts, "[fd00::1]:29500", 0, 1);
    assert_striped(&hosts, "[fd00::2]:29500", 1, 0);
}

#[test]
#[ignore = "needs root"]
fn two_nics_in_one_subnet_where_either_answers_arp() {
    let hosts = one_subnet("net.ipv4.conf.all.arp_ignore=0 net.ipv4.conf.all.rp_filter=0");
    // Which NIC a packet arrives by is then a matter of chance, so all that can be asked is that the job works.
    check(&hosts, &[0, 1, 0, 1]);
    pass(start(Hosts::ROOT, (0..2).map(|host| hosts.wireup(host, STREAM))));
}

#[test]
#[ignore = "needs root"]
fn two_nics_in_one_subnet_with_strict_reverse_path_filtering() {
    let hosts = one_subnet("net.ipv4.conf.all.rp_filter=1");
    assert!(devices(&check(&hosts, &[0, 1])[0], 1).contains(&"rail0"));
}

#[test]
#[ignore = "needs root"]
fn jumbo_frames_that_the_switch_drops_on_one_rail() {
    let hosts = Hosts::new(2, 2);
    // The handshake's small packets pass, so the rail is proven, and then swallows every full frame.
    on_each(&hosts, 2, "ip link set rail0 mtu 9000 gso_max_segs 1");
    let reports = check_at(&hosts, "10.77.1.1:29500", &[0, 1]);
    assert_eq!(devices(&reports[0], 1), ["rail1"]);
    assert!(reports[0]["unusable"].to_string().contains("rail0"), "{}", reports[0]);
    let ranks = pass(start("10.77.1.1:29500", (0..2).map(|host| hosts.wireup(host, STREAM))));
    assert!(ranks.iter().all(|rank| rank.stderr.matches("is down").count() <= 1), "the rail flaps: {ranks:#?}");
}

#[test]
#[ignore = "needs root"]
fn source_addresses_are_translated() {
    let hosts = Hosts::new(3, 1);
    on_each(
        &hosts,
        3,
        "ip addr add 10.77.0.20$n/24 dev rail0
         nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }'
         nft add rule ip nat out oifname rail0 snat to 10.77.0.20$n random",
    );
    assert_eq!(devices(&check(&hosts, &[0, 1, 2])[1], 2), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn a_host_that_may_only_dial_out() {
    let hosts = Hosts::new(3, 1);
    hosts.sh(1, &firewall("input", "tcp flags syn / syn,ack drop"));
    assert_eq!(devices(&check(&hosts, &[0, 1, 2])[2], 1), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_rejects_on_one_rail_is_not_a_dead_peer() {
    let hosts = Hosts::new(2, 2);
    on_each(&hosts, 2, &firewall("input", "iifname rail0 meta l4proto tcp reject with tcp reset"));
    assert_eq!(devices(&check_at(&hosts, "10.77.1.1:29500", &[0, 1])[0], 1), ["rail1"]);
}

#[test]
#[ignore = "needs root"]
fn the_only_rail_loses_one_packet_in_a_hundred() {
    let hosts = Hosts::new(2, 1);
    on_each(&hosts, 2, &firewall("input", "numgen random mod 100 0 drop"));
    let ranks = start(
        Hosts::ROOT,
        (0..2).map(|host| hosts.wireup(host, "bench stream --bytes 40000 --warmup 0 --steps 4 --verify")),
    );
    ranks.into_iter().for_each(|rank| _ = rank.finish().expect(0));
}

#[test]
#[ignore = "needs root"]
fn small_socket_buffers_and_a_short_accept_queue() {
    let hosts = Hosts::new(2, 1);
    on_each(&hosts, 2, "cd /proc/sys/net; echo 8 >core/somaxconn; echo 4096 16384 16384 | tee ipv4/tcp_[rw]mem");
    let ranks = start(Hosts::ROOT, (0..12).map(|rank| hosts.wireup(rank % 2, "check")));
    ranks.into_iter().for_each(|rank| _ = rank.finish().expect(0));
}

#[test]
#[ignore = "needs root"]
fn a_late_root_whose_port_is_one_of_few_ephemeral_ports() {
    let hosts = Hosts::new(1, 0);
    // A dial to the absent root is then soon given the root's own port, and connects to itself.
    hosts.sh(0, "sysctl -w net.ipv4.ip_local_port_range='29500 29507'");
    let rank = |rank| with(hosts.wireup(0, "check"), "WIREUP_TIMEOUT", "30").rank(rank, 2, "127.0.0.1:29500").start();
    let early = rank(1);
    let dials = || hosts.sh(0, "awk '/^Tcp: [0-9]/ { print $6 }' /proc/net/snmp").trim().parse::<u32>().unwrap();
    assert!(crate::common::within(crate::common::PATIENCE, || dials() >= 6));
    for rank in [rank(0), early] {
        rank.finish().expect(0);
    }
}

#[test]
#[ignore = "needs root"]
fn more_interfaces_than_can_be_offered() {
    let hosts = Hosts::new(2, 1);
    on_each(&hosts, 2, &format!("for i in $(seq 40); do {} done", dead_end("cali$i", "10.$((100 + n)).$i.1/24")));
    assert_eq!(devices(&check(&hosts, &[0, 1, 1])[1], 0), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn loopback_is_down() {
    let hosts = Hosts::new(2, 1);
    on_each(&hosts, 2, "ip link set lo down");
    assert_eq!(devices(&check(&hosts, &[0, 1])[1], 0), ["rail0"]);
}

#[test]
#[ignore = "needs root"]
fn no_privileges_and_no_proc_or_sys() {
    let hosts = Hosts::new(2, 2);
    // A build with UCX loads that library, which then complains of the missing boot id, by default on standard output.
    let script = format!(
        "mount -t tmpfs none /proc; mount -t tmpfs none /sys; export UCX_LOG_FILE=stderr
         exec setpriv --bounding-set=-all --inh-caps=-all '{WIREUP}' check --json"
    );
    let reports = check_with(Hosts::ROOT, [0, 0, 1].map(|host| wireup_after(&hosts, host, &script, "")));
    assert_eq!((devices(&reports[0], 1), devices(&reports[0], 2)), (vec!["shm"], vec!["rail0", "rail1"]));
}
