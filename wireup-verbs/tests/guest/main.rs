//! The transport across the cable of the Soft-RoCE guest, with faults. `cargo xtask hw-test` runs these.

mod fabric;
mod rig;

use std::io::{Read, Write};
use std::net::TcpStream;

use rig::{Guest, Pair, open, resources, sh};
use wireup_core::transport::LinkErrorKind;
use wireup_core::{Buffer, ErrorKind, Payload, Transport};
use wireup_verbs::VerbsTransport;

const MIB: usize = 1 << 20;
const EITHER_MEMORY: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// How many sends and written-to receives rxe1 has had.
fn messages_received() -> usize {
    sh("cat /sys/class/infiniband/rxe1/ports/1/hw_counters/rdma_recvs").trim().parse().unwrap()
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn large_bulks_are_written_in_place_whoever_owns_the_memory() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    let link = pair.link();
    for allocated in EITHER_MEMORY {
        pair.transfer(link, &[1, 40_000, 70_001, 8192, 100_000], allocated);
        let before = messages_received();
        pair.transfer(link, &[MIB], allocated);
        let messages = messages_received() - before;
        assert!((1..8).contains(&messages), "{messages} messages, where a copy takes 128");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn allocated_memory_is_registered_once_and_other_memory_only_while_in_use() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    let link = pair.link();
    let before = resources("mr");
    let places = [pair.b.allocate(MIB).unwrap(), Buffer::zeroed(MIB)];
    assert_eq!(resources("mr"), before + 1);
    for (place, while_open) in places.into_iter().zip([1, 2]) {
        let label = while_open as u64;
        pair.at_b.places.insert(label, place);
        pair.a.send_bulk(link, label, &Payload::from(vec![7; MIB])).unwrap();
        pair.until(|pair| pair.at_b.places.is_empty());
        assert_eq!(resources("mr"), before + while_open);
        pair.until(|pair| pair.at_b.filled.contains_key(&label));
        pair.until(|_| resources("mr") == before + 1);
    }
    pair.at_b.filled.clear();
    pair.until(|_| resources("mr") == before);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn bulks_are_paced_or_copied_within_any_limit() {
    let guest = Guest::enter();
    for (limit, bulks) in [(8 * MIB, 10), (MIB, 1)] {
        guest.limit_locked_memory(limit as u64);
        let mut pair = Pair::new("rxe0", "rxe1");
        let link = pair.link();
        pair.transfer(link, &vec![MIB; bulks], [true, false]);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn bulks_survive_packet_loss() {
    let mut guest = Guest::enter();
    guest.change(
        "tc qdisc add dev veth0 root netem loss 5%; tc qdisc add dev veth1 root netem loss 5%",
        "tc qdisc del dev veth0 root; tc qdisc del dev veth1 root",
    );
    for allocated in EITHER_MEMORY {
        // Now and then seven losses fall in one write, and the queue pair gives up. The protocol would dial again too.
        let arrived = (0..5).any(|_| {
            // Soft-RoCE's send queue stops without an error if it has to go back over the binding of a window.
            let mut pair = Pair::without_windows("rxe0", "rxe1");
            let link = pair.link();
            let outcome = pair.try_transfer(link, &[33_000, 66_000], allocated);
            let mut errors = outcome.as_ref().err().into_iter().chain(&pair.at_b.closed);
            assert!(outcome.is_ok() || errors.any(|it| it.detail.contains("retry counter exceeded")), "{outcome:?}");
            outcome.is_ok()
        });
        assert!(arrived);
    }
    assert!(!sh("tc -s qdisc show dev veth0").contains("dropped 0,"));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_table_with_a_hole_and_other_indexes_needs_no_setting() {
    let mut guest = Guest::enter();
    guest.cable("ip address add 10.79.0.2/24 dev veth3");
    sh("ip address add 10.80.0.1/24 dev veth2; ip address add 10.79.0.1/24 dev veth2");
    let table = "/sys/class/infiniband/left/ports/1/gids";
    sh(&format!("until grep -q 0a4f:0001 {table}/2; do sleep 0.05; done; ip address del 10.80.0.1/24 dev veth2"));
    sh(&format!("while grep -q ffff:0a50 {table}/1; do sleep 0.05; done"));
    let ports = VerbsTransport::builder().devices("left,right").survey().unwrap();
    assert_eq!([ports[0].gid_index, ports[1].gid_index], [Some(2), Some(1)]);
    let mut pair = Pair::new("left", "right");
    let link = pair.link();
    pair.prove(link);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn ipv6_alone_needs_no_setting() {
    let mut guest = Guest::enter();
    guest.cable("ip address add fd78::1/64 dev veth2; ip address add fd78::2/64 dev veth3");
    // Both addresses are this kernel's own. Packets take the cable only if each is local just to what has come over it.
    for (own, other, interface) in [("fd78::1", "fd78::2", "veth2"), ("fd78::2", "fd78::1", "veth3")] {
        let script = format!(
            "until ip -6 route del local {own} table local; do sleep 0.05; done
             ip -6 route add local {own} dev {interface} table 100; ip -6 route add {other} dev {interface}
             ip -6 rule add iif {interface} table 100"
        );
        guest.change(&script, &format!("ip -6 rule del iif {interface} table 100"));
    }
    let mut pair = Pair::new("left", "right");
    assert_eq!(pair.a.info().nics[0].subnet, Some(("fd78::1".parse().unwrap(), 64)));
    let link = pair.link();
    pair.prove(link);
    let error = open("rxe0").dial(Some(0), &pair.b.info().nics[0].locator).unwrap_err();
    assert!(error.detail.contains("IPv4") && error.detail.contains("fd78::2"), "{error}");
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn ports_with_different_mtus_use_the_smaller() {
    let mut guest = Guest::enter();
    guest.cable(
        "ip link set veth2 mtu 9000; ip address add 10.79.0.1/24 dev veth2; ip address add 10.79.0.2/24 dev veth3",
    );
    let ports = VerbsTransport::builder().devices("left,right").survey().unwrap();
    assert_eq!([ports[0].mtu_bytes, ports[1].mtu_bytes], [4096, 1024]);
    for (a, b) in [("left", "right"), ("right", "left")] {
        let mut pair = Pair::new(a, b);
        let link = pair.link();
        pair.prove(link);
        assert!(pair.a.link_detail(link).unwrap().contains("MTU 1024"));
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_low_limit_is_named_with_the_need_and_the_remedy() {
    let guest = Guest::enter();
    let explained = |text: &str, limit| {
        assert!([limit, "needs at least", "ulimit -l unlimited"].iter().all(|word| text.contains(word)), "{text}");
    };
    guest.limit_locked_memory(64 << 10);
    let error = VerbsTransport::builder().build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    explained(error.message(), "is 64 KiB");

    // With room for two links at each end, the third fails and the others go on.
    guest.limit_locked_memory(400 << 10);
    let mut pair = Pair::new("rxe0", "rxe1");
    let links = [pair.link(), pair.link()];
    pair.dial();
    pair.until(|pair| !pair.at_a.closed.is_empty());
    assert_eq!(pair.at_a.closed[0].kind, LinkErrorKind::Exhausted);
    explained(&pair.at_a.closed[0].detail, "is 400 KiB");
    links.into_iter().for_each(|link| pair.prove(link));
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn blocked_rdma_names_both_devices_and_gids() {
    let mut guest = Guest::enter();
    let rule = "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c udp dport 4791 drop'";
    guest.change(rule, "nft delete table inet t");
    let mut pair = Pair::new("rxe0", "rxe1");
    let link = pair.link();
    pair.a.send(link, &[b"hello"]).unwrap();
    pair.until(|pair| !pair.at_a.closed.is_empty());
    let error = &pair.at_a.closed[0];
    assert_eq!(error.kind, LinkErrorKind::Unreachable);
    assert!(
        ["rxe0", "10.78.0.1", "rxe1", "10.78.0.2", "4791"].iter().all(|word| error.detail.contains(word)),
        "{error}"
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_dial_tells_a_host_that_is_gone_from_a_process_that_does_not_poll() {
    let mut guest = Guest::enter();
    let rule = "nft 'table inet t { chain c { type filter hook input priority 0; meta l4proto tcp drop; }; }'";
    guest.change(rule, "nft delete table inet t");
    let mut pair = Pair::new("rxe0", "rxe1");
    let link = pair.dial();
    pair.a.poll(&mut pair.at_a);
    assert_eq!(pair.a.host_answers(link), Some(false));

    sh("nft flush chain inet t c");
    let start = std::time::Instant::now();
    // The link has a detail once the request has been sent.
    while pair.a.link_detail(link).is_none() || pair.a.host_answers(link) != Some(true) {
        assert!(start.elapsed().as_secs() < 90, "the host never answered");
        pair.a.wait(Some(std::time::Duration::from_millis(10)));
        pair.a.poll(&mut pair.at_a);
    }
    pair.until(|pair| pair.at_a.opened.contains(&link));
    assert_eq!(pair.a.host_answers(link), None);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_port_that_goes_down_ends_its_idle_links_and_no_others() {
    let mut guest = Guest::enter();
    guest.cable("ip address add 10.79.0.1/24 dev veth2; ip address add 10.79.0.2/24 dev veth3");
    let mut pair = Pair::new("left,rxe0", "right,rxe1");
    let other = pair.a.dial(Some(1), &pair.b.info().nics[1].locator).unwrap();
    pair.link();
    pair.until(|pair| pair.at_a.opened.contains(&other));
    sh("ip link set veth2 down");
    pair.until(|pair| !pair.at_a.closed.is_empty());
    assert!(pair.at_a.closed[0].detail.contains("went down"), "{:?}", pair.at_a.closed);
    pair.prove(other);
    sh("ip link set veth2 up");
    pair.until(|_| VerbsTransport::builder().devices("left,right").survey().unwrap()[..2].iter().all(|port| port.used));
    let link = pair.link();
    pair.prove(link);
    assert_eq!(pair.at_a.closed.len(), 1);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn opening_and_closing_200_times_leaks_nothing() {
    let _guest = Guest::enter();
    let count = || {
        (
            ["qp", "mr", "cq", "pd", "ctx"].map(resources),
            descriptors(),
            sh(&format!("grep VmPin /proc/{}/status", std::process::id())),
        )
    };
    let before = count();
    let round = |pair: &mut Pair, round: usize| {
        let link = pair.link();
        pair.at_b
            .places
            .insert(0, if round % 4 < 2 { pair.b.allocate(32 << 10).unwrap() } else { Buffer::zeroed(32 << 10) });
        pair.a.send_bulk(link, 0, &pair.b.allocate(32 << 10).unwrap().into()).unwrap();
        pair.until(|pair| pair.at_b.places.is_empty());
        if round.is_multiple_of(2) {
            pair.a.close(link)
        } else {
            pair.a.abort(link)
        }
        pair.until(|pair| pair.at_b.closed.pop().is_some());
        pair.at_b.filled.clear();
    };
    let mut lasting = Pair::new("rxe0", "rxe1");
    let idle = (resources("qp"), descriptors());
    for number in 0..200 {
        round(&mut lasting, number);
        Pair::new("rxe0", "rxe1").link();
    }
    // Its pools have grown to what one busy link needs, and no further.
    lasting.until(|_| (resources("qp"), descriptors()) == idle && resources("mr") <= before.0[1] + 8);
    drop(lasting);
    assert_eq!(count(), before);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn strangers_get_no_queue_pair_and_few_descriptors() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    let address = pair.b.describe(&pair.b.info().nics[0].locator).rsplit(' ').next().unwrap().to_owned();
    let before = (resources("qp"), descriptors());
    let silent: Vec<_> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    let mut browser = TcpStream::connect(&address).unwrap();
    browser.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    browser.set_nonblocking(true).unwrap();
    pair.until(|_| browser.read(&mut [0; 512]).is_ok_and(|len| len == 0));

    let mut other_token = pair.b.info().nics[0].locator.clone();
    other_token[5] ^= 1;
    pair.a.dial(Some(0), &other_token).unwrap();
    pair.until(|pair| !pair.at_a.closed.is_empty());
    assert_eq!(pair.at_a.closed[0].kind, LinkErrorKind::Refused);
    assert_eq!((resources("qp"), pair.at_b.opened.len()), (before.0, 0));
    assert!(descriptors() <= before.1 + silent.len() + 1 + 64);
    let link = pair.link();
    pair.prove(link);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn settings_are_obeyed_or_explained() {
    let _guest = Guest::enter();
    let narrow = || VerbsTransport::builder().interfaces("lo".parse().unwrap()).listen_ports("20000".parse().unwrap());
    let transport = narrow().devices("rxe1:1, rxe0").build().unwrap();
    assert_eq!(transport.info().nics.iter().map(|nic| &nic.name).collect::<Vec<_>>(), ["rxe1", "rxe0"]);
    assert_eq!(sh("ss -Hltn | awk '{ print $4 }'"), "127.0.0.1:20000\n");
    assert!(narrow().build().unwrap_err().message().contains("WIREUP_LISTEN_PORTS=20000"));
    assert!(narrow().devices("rxe0:2").build().unwrap_err().message().contains("names rxe0:2"));
    assert_eq!(narrow().interfaces("none".parse().unwrap()).build().unwrap_err().kind(), ErrorKind::Settings);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn more_links_than_one_completion_queue_serves_all_wake_a_sleeper() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    let links: Vec<_> = (0..50).map(|_| pair.link()).collect();
    for link in links {
        while pair.b.prepare_wait().is_some() {
            pair.b.poll(&mut pair.at_b);
        }
        pair.a.send(link, &[b"wake"]).unwrap();
        let start = std::time::Instant::now();
        while pair.at_b.packets.pop().is_none() {
            pair.b.wait(Some(std::time::Duration::from_secs(20)));
            pair.b.poll(&mut pair.at_b);
            assert!(start.elapsed().as_secs() < 20);
        }
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
#[allow(unsafe_code)]
fn a_forked_child_that_drops_its_copy_harms_nothing() {
    let _guest = Guest::enter();
    let mut pair = Pair::new("rxe0", "rxe1");
    let link = pair.link();
    let mut status = -1;
    // SAFETY: the child only drops its copy and exits, and other threads are waiting for their turn.
    unsafe {
        match libc::fork() {
            0 => {
                drop(pair);
                libc::_exit(0)
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
    pair.prove(link);
    pair.transfer(link, &[100_000], [true, true]);
}
