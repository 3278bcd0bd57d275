//! As much of a real fabric's settings as Soft-RoCE shows.

use std::time::{Duration, Instant};

use wireup_core::Transport;
use wireup_os::rdma::{Hints, Tuning};
use wireup_verbs::VerbsTransport;

use crate::rig::{Guest, Pair, sh};

/// Drops the RDMA packets that also match `condition`.
fn drop_rdma(guest: &mut Guest, condition: &str) {
    let chain = format!("type filter hook input priority 0; udp dport 4791 {condition} drop;");
    guest.change(&format!("nft 'table inet t {{ chain c {{ {chain} }}; }}'"), "nft delete table inet t");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn packets_bear_the_traffic_class() {
    let mut guest = Guest::enter();
    drop_rdma(&mut guest, "ip dscp != 26");
    let mut pair = Pair::with(VerbsTransport::builder().traffic_class(106).service_level(3), "rxe0", "rxe1");
    let link = pair.link();
    pair.transfer(link, &[100_000], [false, false]);
    assert!(pair.a.link_detail(link).unwrap().ends_with("traffic class 106, service level 3"));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_link_outlasts_an_outage_within_its_retry_time() {
    let mut guest = Guest::enter();
    let mut pair = Pair::with(VerbsTransport::builder().retry_time(Duration::from_secs(8)), "rxe0", "rxe1");
    let link = pair.link();
    drop_rdma(&mut guest, "");
    pair.a.send(link, &[b"late"]).unwrap();
    let start = Instant::now();
    pair.until(|_| start.elapsed() > Duration::from_millis(2500));
    sh("nft flush chain inet t c");
    pair.until(|pair| !pair.at_b.packets.is_empty() || !pair.at_a.closed.is_empty());
    assert_eq!(pair.at_b.packets, [b"late"], "{:?}", pair.at_a.closed);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_hinted_retry_time_does_not_hide_a_path_that_never_worked() {
    let mut guest = Guest::enter();
    let hints = Hints { retry_time: Some(Duration::from_secs(1000)), ..Hints::default() };
    let mut pair = Pair::with(VerbsTransport::builder().tuning(Tuning { hints, ..Tuning::default() }), "rxe0", "rxe1");
    let (proven, blocked) = (pair.link(), pair.link());
    pair.prove(proven);
    drop_rdma(&mut guest, "");
    [proven, blocked].into_iter().for_each(|link| pair.a.send(link, &[b"hello"]).unwrap());
    pair.until(|pair| !pair.at_a.closed.is_empty());
    assert!(pair.at_a.closed[0].detail.contains("4791"), "{:?}", pair.at_a.closed);
    assert!(pair.a.link_detail(proven).is_some() && pair.a.link_detail(blocked).is_none());
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn the_side_channel_leaves_from_its_own_port() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    pair.link();
    let ends = sh("ss -Htn state established | awk '{ print $3 }' | cut -d: -f1 | sort");
    assert_eq!(ends, "10.78.0.1\n10.78.0.2\n");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn another_namespaces_gid_is_passed_over_unless_it_is_asked_for() {
    let mut guest = Guest::enter();
    guest.cable("ip address add 10.79.0.2/24 dev veth3");
    let listed = |gid| {
        let found = format!("cat /sys/class/infiniband/left/ports/1/gids/? | grep -q {gid}");
        sh(&format!("timeout 60 sh -c 'until {found}; do sleep 0.05; done'"))
    };
    guest.change(
        "ip netns add pod; ip link add link veth2 name net1 type macvlan; ip link set net1 netns pod
         ip -n pod address add 10.81.0.1/24 dev net1",
        "ip netns del pod",
    );
    listed("0a51:0001");
    sh("ip address add 10.79.0.1/24 dev veth2");
    listed("0a4f:0001");
    let port = |settings: wireup_verbs::VerbsBuilder| settings.devices("left").survey().unwrap().remove(0);
    let ours = port(VerbsTransport::builder());
    let theirs = port(VerbsTransport::builder().gid_subnet([10, 81, 0, 0].into(), 16));
    assert_eq!([ours.gid, theirs.gid], [Some([10, 79, 0, 1].into()), Some([10, 81, 0, 1].into())]);
    assert!(theirs.gid_index < ours.gid_index && theirs.reason.contains("namespace"), "{theirs:?}");
    let error = VerbsTransport::builder().devices("left").gid_index(200).build().unwrap_err();
    assert!(error.message().contains("WIREUP_RDMA_GID matches none of its GIDs"), "{error}");
}
