//! A host that can dial and cannot be dialled.

use std::process::Command;
use std::time::{Duration, Instant};

use wireup_group::{Builder, ErrorKind, Group, Rank, Tag};

use crate::common::{Hosts, Launch, PATIENCE, Running, finish_all, within};
use crate::support::*;

const SIZE: u32 = 8;
/// It is alone on host 1. Ranks 0, 2 and 3 are not its control neighbours.
const SHY: Rank = Rank(5);
const RESET: &str = "reject with tcp reset";
const WAYS: [&str; 4] = [RESET, "reject with icmpx port-unreachable", "reject with icmpx admin-prohibited", "drop"];

/// Has `host` answer every dial in that way, but one to the root's port.
fn shut(hosts: &Hosts, host: u32, way: &str) {
    let dials = "iifname != lo tcp dport != 29500 tcp flags & (syn|ack) == syn";
    hosts.sh(host, &firewall("input", &format!("{dials} {way}")));
}

fn ranks(hosts: &Hosts) -> impl Iterator<Item = Command> {
    (0..SIZE).map(|rank| this_test(hosts, (Rank(rank) == SHY).into()))
}

fn in_every_way(host: u32) {
    std::thread::scope(|scope| {
        for way in WAYS {
            let hosts = Hosts::new(2, 1);
            shut(&hosts, host, way);
            let ranks = start(Hosts::ROOT, ranks(&hosts));
            std::thread::Builder::new().name(way.into()).spawn_scoped(scope, || (pass(ranks), drop(hosts))).unwrap();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_first_connect_receive_or_last_send_has_it_dial() {
    if !is_rank() {
        return in_every_way(1);
    }
    let group = Group::from_env().unwrap();
    group.barrier().unwrap();
    match group.rank() {
        // Nothing but the close keeps this rank until its message has arrived.
        Rank(0) => group.send(SHY, Tag(0), b"last words").unwrap(),
        Rank(2) => assert_eq!(**group.recv(SHY, Tag(0)).unwrap().payload(), *b"late"),
        Rank(3) => {
            group.connect(SHY).unwrap();
            group.send(SHY, Tag(0), b"connected").unwrap();
        }
        SHY => {
            assert_eq!(**group.recv(Rank(0), Tag(0)).unwrap().payload(), *b"last words");
            group.recv(Rank(3), Tag(0)).unwrap();
            // A receive that has waited for a second dials its source.
            assert!(within(PROMPT, || !group.rails(Rank(2)).is_empty()));
            group.send(Rank(2), Tag(0), b"late").unwrap();
            [1, 4, 6, 7].into_iter().for_each(|rank| group.send(Rank(rank), Tag(0), b"done").unwrap());
        }
        _ => drop(group.recv(SHY, Tag(0)).unwrap()),
    }
    group.close().unwrap();
}

#[test]
#[ignore = "needs root"]
fn the_roots_host_takes_part_in_broadcasts_from_every_rank() {
    if !is_rank() {
        return in_every_way(0);
    }
    let group = Group::from_env().unwrap();
    for root in 0..SIZE {
        assert_eq!(group.broadcast(Rank(root), &pattern(root, 0, 100)).unwrap(), pattern(root, 0, 100));
    }
    group.barrier().unwrap();
    group.close().unwrap();
}

#[test]
#[ignore = "needs root"]
fn others_vouch_for_it_while_it_does_not_poll_and_loses_a_link() {
    if is_rank() {
        let is_shy = std::env::var("WIREUP_RANK").unwrap() == SHY.to_string();
        let group = Builder::from_env().unwrap().manual(is_shy).join().unwrap();
        group.barrier().unwrap();
        if is_shy {
            group.send(Rank(3), Tag(0), b"linked").unwrap();
            group.recv(Rank(3), Tag(0)).unwrap();
            println!("computing");
            std::thread::sleep(Duration::from_secs(4));
            [0, 3].into_iter().for_each(|rank| drop(group.recv(Rank(rank), Tag(1)).unwrap()));
        } else if group.rank() == Rank(3) {
            group.recv(SHY, Tag(0)).unwrap();
            group.send(SHY, Tag(0), b"linked").unwrap();
            assert!(within(PROMPT, || group.rails(SHY).iter().any(|rail| rail.failures > 0)));
            group.send(SHY, Tag(1), b"again").unwrap();
            group.send(Rank(0), Tag(0), b"your turn").unwrap();
        } else if group.rank() == Rank(0) {
            group.recv(Rank(3), Tag(0)).unwrap();
            group.send(SHY, Tag(1), b"first").unwrap();
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::new(3, 1);
    shut(&hosts, 1, RESET);
    let host = |rank| if Rank(rank) == SHY { 1 } else { u32::from(rank == 3) * 2 };
    let ranks = start(Hosts::ROOT, (0..SIZE).map(|rank| this_test(&hosts, host(rank))));
    ranks[SHY.0 as usize].wait_for("computing");
    hosts.sh(2, "ss -K dst 10.77.0.2");
    pass(ranks);
}

#[test]
#[ignore = "needs root"]
fn its_refusal_of_a_redial_is_no_death_while_it_computes() {
    if is_rank() {
        let group = Builder::from_env().unwrap().manual(true).peer_timeout(Duration::from_secs(1)).join().unwrap();
        group.barrier().unwrap();
        if group.rank() == Rank(1) {
            std::thread::sleep(Duration::from_secs(4));
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::new(2, 1);
    shut(&hosts, 1, RESET);
    pass(start(Hosts::ROOT, (0..2).map(|host| this_test(&hosts, host))));
}

#[test]
#[ignore = "needs root"]
fn joiners_soon_pass_it_over_as_a_parent() {
    // The root has 32 children, and those who come later are given to them.
    const EARLY: u32 = 33;
    let hosts = Hosts::new(2, 1);
    shut(&hosts, 1, "drop");
    // Ranks that share a runtime directory would join through one of them, and leave the root with room.
    let folders: Vec<_> = (0..=EARLY).map(|_| tempfile::tempdir().unwrap()).collect();
    let rank = |rank: u32, host| {
        let folder = folders[rank as usize].path().to_str().unwrap();
        let mut command = with(hosts.wireup(host, "bench barrier --steps 1"), "WIREUP_RUNTIME_DIR", folder);
        command.rank(rank, EARLY + 1, Hosts::ROOT).start()
    };
    let mut ranks: Vec<_> = (0..EARLY).map(|early| rank(early, early.min(1))).collect();
    let joined = || hosts.sh(0, "ss -Htn state established src :29500").lines().count() as u32;
    assert!(within(PATIENCE, || joined() >= EARLY - 1));
    ranks.insert(0, rank(EARLY, 0));
    let ranks = finish_all(ranks);
    assert!(ranks.iter().all(|rank| rank.code == 0) && ranks[0].took < 2 * PROMPT, "{ranks:#?}");
}

#[test]
#[ignore = "needs root"]
fn it_is_named_at_once_when_it_dies() {
    if is_rank() {
        let group = Group::from_env().unwrap();
        group.connect_all().unwrap();
        group.barrier().unwrap();
        println!("waiting");
        let error = group.recv(SHY, Tag(0)).unwrap_err();
        return assert!(error.kind() == ErrorKind::PeerFailed && *error.blamed() == SHY.into(), "{error}");
    }
    let hosts = Hosts::new(2, 1);
    shut(&hosts, 1, RESET);
    let mut ranks = start(Hosts::ROOT, ranks(&hosts));
    ranks.iter().for_each(|rank| rank.wait_for("waiting"));
    ranks.remove(SHY.0 as usize).signal(libc::SIGKILL);
    assert!(within(Duration::from_secs(2), || !ranks.iter_mut().any(Running::is_running)));
    finish_all(ranks).into_iter().for_each(|rank| drop(rank.expect(0)));
}

#[test]
#[ignore = "needs root"]
fn two_that_refuse_each_other_say_so_without_waiting_for_the_deadline() {
    if is_rank() {
        let group = Group::from_env().unwrap();
        let since = Instant::now();
        if group.rank() == Rank(3) {
            group.send(SHY, Tag(0), b"").unwrap();
        }
        let error = group.recv(None, Tag(1)).unwrap_err();
        return assert!(error.message().contains("refused") && since.elapsed() < PROMPT, "{error}");
    }
    let hosts = Hosts::new(3, 1);
    (1..3).for_each(|host| shut(&hosts, host, RESET));
    let host = |rank| if Rank(rank) == SHY { 1 } else { u32::from(rank == 3) * 2 };
    pass(start(Hosts::ROOT, (0..SIZE).map(|rank| this_test(&hosts, host(rank)))));
}

#[test]
#[ignore = "needs root"]
fn check_waits_for_a_rail_that_only_the_other_end_can_dial() {
    for host in 0..2 {
        let hosts = Hosts::new(2, 2);
        hosts.sh(host, &firewall("input", &format!("iifname rail1 tcp flags & (syn|ack) == syn {RESET}")));
        pass(start(Hosts::ROOT, (0..2).map(|host| hosts.wireup(host, "check --strict"))));
    }
}
