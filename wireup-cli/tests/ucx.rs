//! Whole jobs over UCX. `cargo xtask ucx` runs these again on other versions of it.

#![cfg(any(feature = "ucx", feature = "ucx-system"))]

mod common;
mod recovery;

use std::process::Command;
use std::time::{Duration, Instant};

use common::{Finished, Hosts, Launch, Port, Running, clean, finish_all, wireup};
use wireup_group::{Builder, Error, ErrorKind, Group, Payload, Rank, Tag, TransportKind};

fn over<'a>(command: &'a mut Command, transports: &str) -> &'a mut Command {
    command.env("WIREUP_SHARED_MEMORY", "off");
    command.env("WIREUP_TRANSPORT", "ucx").env("UCX_TLS", transports).env("WIREUP_TIMEOUT", "100")
}

/// What UCX chose for each link. UCX logs to standard output, so a warning of its own fails this too.
#[track_caller]
fn details(finished: &Finished) -> Vec<String> {
    let links = finished.json_lines().into_iter().flat_map(|line| line["links"].as_array().unwrap().clone());
    links.map(|link| link["detail"].as_str().unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn sixteen_ranks_pass_the_check_over_tcp_and_over_shared_memory() {
    for (transports, chosen) in [("tcp", ": tcp/lo"), ("sm", "/memory")] {
        let details = details(&over(&mut wireup("check -n 16 --json"), transports).finish().expect(0));
        assert_eq!(details.len(), 16 * 15);
        let version = format!("UCX {}", wireup_ucx::version());
        assert!(details.iter().all(|it| it.starts_with(&version) && it.ends_with(chosen)), "{details:?}");
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn streams_of_eager_and_of_rendezvous_sizes_arrive_intact_and_in_order() {
    for transports in ["tcp", "sm"] {
        for bytes in [8, 20_000, 1_060_000] {
            let mut bench =
                wireup(&format!("bench stream -n 2 --verify --bytes {bytes} --steps 2 --warmup 0 --window 16"));
            let stdout = over(&mut bench, transports).finish().expect(0).stdout;
            assert!(stdout.starts_with("stream ") && stdout.lines().count() == 1, "{stdout}");
        }
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn with_no_usable_transport_the_error_quotes_the_settings() {
    for transports in ["nonesuch", "self"] {
        let finished = over(&mut wireup("check -n 2"), transports).finish();
        assert_ne!(finished.code, 0);
        finished.says("no usable transport").says(&format!("UCX_TLS=\"{transports}\""));
    }
}

/// These hosts share `/dev/shm`, but a sleeper cannot be woken through it from another network namespace.
#[test]
#[ignore = "needs UCX, and root for test hosts"]
fn between_hosts_ucx_keeps_to_the_interfaces_and_ports_allowed() {
    let hosts = Hosts::new(2, 2);
    for host in 0..2 {
        let rules = "table inet t { chain c { type filter hook input priority 0; \
                     iifname rail1 counter drop; iifname rail0 tcp flags == syn tcp dport != { 29500, 40000-40020 } counter drop; }; }";
        hosts.sh(host, &format!("nft '{rules}'"));
    }
    let rank = |rank: u32| {
        let mut command = hosts.wireup(rank / 2, "check --json");
        over(&mut command, "all").rank(rank, 4, Hosts::ROOT);
        command.env("WIREUP_INTERFACES", "rail0").env("WIREUP_LISTEN_PORTS", "40000-40020").start()
    };
    for finished in finish_all((0..4).map(rank)) {
        let details = details(&finished.expect(0));
        assert_eq!(details.iter().filter(|it| it.ends_with(": tcp/rail0")).count(), 2, "{details:?}");
        assert_eq!(details.iter().filter(|it| it.contains("/memory")).count(), 1, "{details:?}");
    }
    assert!(hosts.sh(0, "nft list ruleset").contains("40020 } counter packets 0 "));
}

#[test]
#[ignore = "needs UCX, and root for test hosts"]
fn a_bridge_that_every_host_has_is_not_used() {
    let hosts = Hosts::new(2, 2);
    for host in 0..2 {
        hosts.sh(host, "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0");
        hosts.sh(host, "ip link add guest up master docker0 type veth peer name inside; ip link set inside up");
    }
    let rank = |rank| over(&mut hosts.wireup(rank, "check --json"), "all").rank(rank, 2, Hosts::ROOT).start();
    for finished in finish_all((0..2).map(rank)) {
        let finished = finished.expect(0);
        assert_eq!(finished.json()["links"][0]["device"], "rail0+rail1");
        assert!(details(&finished)[0].contains("tcp/rail") && !finished.stdout.contains("docker0"), "{finished:?}");
    }
}

#[test]
#[ignore = "needs UCX, and root for test hosts"]
fn when_loopback_was_asked_for_nothing_listens_elsewhere() {
    let hosts = Hosts::new(1, 1);
    let waiting = over(&mut hosts.wireup(0, "check"), "all").rank(0, 2, "127.0.0.1:29500").start();
    waiting.wait_for("waiting for");
    let listeners = hosts.sh(0, "ss -Hltn");
    // The root, the side channel and UCX's `tcp`, at least.
    assert!(listeners.lines().count() >= 3, "{listeners}");
    assert!(listeners.lines().all(|line| line.contains(" 127.0.0.1:") || line.contains(" [::1]:")), "{listeners}");
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_group_shrinks_after_each_kill_and_takes_the_rank_back() {
    recovery::play_adder();
    for transports in ["tcp", "sm"] {
        let port = Port::reserve();
        let start = |rank| over(&mut recovery::adder(), transports).rank(rank, 4, &port.address()).start();
        recovery::kill_and_rejoin(4, 3, start, |_, _| {});
    }
}

const DATA: Tag = Tag(1);
const PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// In the peer: joins as rank 1, and plays its part until it is killed.
fn play_peer() {
    let Ok(part) = std::env::var("PEER_PART") else { return };
    let group = Group::from_env().unwrap();
    println!("joined");
    if part == "stream" {
        let payload = Payload::from(vec![1; 8 << 20]);
        let sends: Vec<_> = (0..10_000).map(|_| group.post_send(Rank(0), DATA, payload.clone())).collect();
        sends.into_iter().for_each(|mut send| drop(send.wait()));
    }
    panic!("it was not killed: {:?}", group.recv(Rank(0), Tag(2)));
}

/// Rank 0 in this process, and rank 1 in another that runs the calling test. Shared memory is UCX's own choice.
fn join(part: &str, settings: impl FnOnce(Builder) -> Builder) -> (Group, Running) {
    let port = Port::reserve();
    let mut peer = clean(std::env::current_exe().unwrap());
    peer.args([std::thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]);
    let peer = over(&mut peer, "all").env("PEER_PART", part).rank(1, 2, &port.address()).start();
    let builder = Group::builder().rank(Rank(0)).size(2).root(port.address()).transport(TransportKind::Ucx);
    let group = settings(builder.timeout(common::PATIENCE)).join().unwrap();
    peer.wait_for("joined");
    (group, peer)
}

fn stop(peer: &mut Running) {
    peer.signal(libc::SIGSTOP);
    let threads = || std::fs::read_dir(format!("/proc/{}/task", peer.pid())).unwrap().map(Result::unwrap);
    let is_stopped =
        |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("stat")).is_ok_and(|it| it.contains(") T "));
    assert!(common::within(common::PATIENCE, || threads().all(is_stopped)));
}

#[track_caller]
fn assert_names_the_peer(error: &Error) {
    assert!(error.blamed().contains(Rank(1)) && error.message().contains("rank 1"), "{error:?}");
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_stopped_peer_is_not_ready_and_the_deadline_names_it() {
    play_peer();
    let (group, mut peer) =
        join("idle", |it| it.connect_timeout(Duration::from_secs(2)).peer_timeout(common::PATIENCE));
    stop(&mut peer);
    let error = group.connect(Rank(1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert_names_the_peer(&error);
    assert!(group.rails(Rank(1)).iter().all(|rail| rail.state != wireup_group::RailState::Ready));
    peer.signal(libc::SIGKILL);
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn a_peer_killed_during_wire_up_when_idle_or_in_mid_rendezvous_is_named() {
    play_peer();
    for part in ["wire-up", "idle", "stream"] {
        let (group, mut peer) = join(part, |builder| builder.peer_timeout(PEER_TIMEOUT));
        if part == "wire-up" {
            stop(&mut peer);
            assert_eq!(
                group.within(Duration::from_millis(100)).connect(Rank(1)).unwrap_err().kind(),
                ErrorKind::TimedOut
            );
        } else {
            group.connect(Rank(1)).unwrap();
            assert!(group.rails(Rank(1))[0].detail.as_ref().unwrap().contains("/memory"));
        }
        let mut receives: Vec<_> = (0..32).map(|_| group.post_recv(Rank(1), DATA, None)).collect();
        if part == "stream" {
            receives.remove(0).wait().unwrap();
        }
        peer.signal(libc::SIGKILL);
        let killed = Instant::now();
        let error = group.recv(Rank(1), Tag(3)).unwrap_err();
        println!("{part}: named after {:?}", killed.elapsed());
        assert!(killed.elapsed() < PEER_TIMEOUT + Duration::from_secs(1), "{part}");
        assert!(matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable), "{part}: {error:?}");
        assert_names_the_peer(&error);
        drop((receives, group));
        assert!(killed.elapsed() < 2 * PEER_TIMEOUT, "{part}: closing took {:?}", killed.elapsed());
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn ranks_that_disagree_on_the_transport_fail_at_once_with_both_values() {
    let port = Port::reserve();
    let ranks = [(0, "tcp"), (1, "ucx")].map(|(rank, transport)| {
        let mut command = wireup("check --json");
        over(&mut command, "tcp").env("WIREUP_TRANSPORT", transport).rank(rank, 2, &port.address()).start()
    });
    for done in finish_all(ranks) {
        let line = done.expect(1).json();
        let error = line["error"].as_str().unwrap();
        assert!(["has tcp", "has ucx", "WIREUP_TRANSPORT"].iter().all(|part| error.contains(part)), "{line}");
        assert_eq!(line["code"], "conflict");
    }
}
