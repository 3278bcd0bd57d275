//! Peers that are dead, peers that only look it, and too few descriptors.

use std::time::{Duration, Instant};

use wireup_group::{ErrorKind, Group, Rank, Tag};

use crate::common::{Hosts, Launch, Running, finish_all, within};
use crate::support::*;

const SIZE: u32 = 8;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const SECOND: Duration = Duration::from_secs(1);

/// Harms `victim`, alone on host 1, while every rank waits for an innocent one. Most have no link to the victim.
fn is_named_everywhere(victim: u32, limit: Duration, harm: impl FnOnce(&Hosts, &mut Running)) {
    if is_rank() {
        let group = Group::from_env().unwrap();
        group.barrier().unwrap();
        println!("waiting");
        let innocent = (1..SIZE).map(|step| (group.rank().0 + step) % SIZE).find(|&rank| rank != victim).unwrap();
        let error = group.recv(Rank(innocent), Tag(0)).unwrap_err();
        println!("blamed {:?}: {error}", Vec::from_iter(error.blamed().iter().map(|rank| rank.0)));
        return assert_eq!(error.kind(), ErrorKind::PeerFailed);
    }
    let hosts = Hosts::new(3, 2);
    let host = |rank| if rank == victim { 1 } else { rank % 2 * 2 };
    let rank = |rank| with(this_test(&hosts, host(rank)), "WIREUP_PEER_TIMEOUT", &PEER_TIMEOUT.as_secs().to_string());
    let mut ranks = start(&format!("10.77.0.{}:29500", host(0) + 1), (0..SIZE).map(rank));
    ranks.iter_mut().for_each(|rank| rank.wait_for("waiting"));
    let mut victim_process = ranks.remove(victim as usize);
    harm(&hosts, &mut victim_process);
    let harmed = Instant::now();
    let in_time = within(limit, || ranks.iter().all(|rank| rank.stdout().contains("blamed")));
    println!("named after: {:?}", harmed.elapsed());
    assert!(in_time, "{:#?}", Vec::from_iter(ranks.iter().map(Running::stdout)));
    for rank in finish_all(ranks) {
        rank.expect(0).says(&format!("blamed [{victim}]")).says(&format!("rank {victim} ("));
    }
}

#[test]
#[ignore = "needs root"]
fn a_killed_peer() {
    is_named_everywhere(5, SECOND, |_, victim| victim.signal(libc::SIGKILL));
}

#[test]
#[ignore = "needs root"]
fn a_killed_root() {
    is_named_everywhere(0, SECOND, |_, victim| victim.signal(libc::SIGKILL));
}

#[test]
#[ignore = "needs root"]
fn a_peer_killed_just_as_one_of_its_rails_goes_silent() {
    // One rail refuses and the other is quiet, as with a firewall on one rail and a slow peer: only time tells.
    is_named_everywhere(5, PEER_TIMEOUT + SECOND, |hosts, victim| {
        hosts.switch_sh(&black_hole(0));
        victim.signal(libc::SIGKILL);
    });
}

#[test]
#[ignore = "needs root"]
fn a_stopped_peer() {
    is_named_everywhere(5, PEER_TIMEOUT + SECOND, |_, victim| victim.signal(libc::SIGSTOP));
}

#[test]
#[ignore = "needs root"]
fn a_silent_host() {
    is_named_everywhere(5, PEER_TIMEOUT + SECOND, |hosts, _| {
        hosts.switch_sh("ip link set h1r0 nomaster; ip link set h1r1 nomaster");
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_stays_outside_the_library_is_not_dead() {
    if is_rank() {
        let group = Group::from_env().unwrap();
        group.barrier().unwrap();
        if group.rank() == Rank(1) {
            std::thread::sleep(3 * SECOND);
            assert!(**group.recv(Rank(0), Tag(0)).unwrap().payload() == pattern(0, 0, 1 << 20));
        } else if group.rank() == Rank(0) {
            group.send(Rank(1), Tag(0), &pattern(0, 0, 1 << 20)).unwrap();
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::new(3, 2);
    pass(start(Hosts::ROOT, (0..3).map(|host| with(this_test(&hosts, host), "WIREUP_PEER_TIMEOUT", "1"))));
}

#[test]
#[ignore = "needs root"]
fn a_saturated_link_is_not_a_dead_peer() {
    // The message takes three peer timeouts to cross, and a single bulk of it takes about one.
    const LEN: usize = 3 << 20;
    if is_rank() {
        let group = Group::from_env().unwrap();
        if group.rank() == Rank(0) {
            group.send(Rank(1), Tag(0), &pattern(0, 0, LEN)).unwrap();
        } else {
            assert!(**group.recv(Rank(0), Tag(0)).unwrap().payload() == pattern(0, 0, LEN));
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let hosts = Hosts::shaped(2, 1, "8mbit");
    pass(start(Hosts::ROOT, (0..2).map(|host| with(this_test(&hosts, host), "WIREUP_PEER_TIMEOUT", "1"))));
    assert!(
        sent(&hosts, 0, "rail0") < LEN as u64 * 3 / 2,
        "the slow link was taken for a dead one, and data sent again"
    );
}

#[test]
#[ignore = "needs root"]
fn too_few_descriptors_gives_the_limit_and_the_need() {
    let hosts = Hosts::new(2, 4);
    for poor in [0, 5] {
        let rank = |rank| {
            let limit = if rank == poor { "ulimit -n 28; export WIREUP_SHARED_MEMORY=off" } else { "" };
            wireup_after(&hosts, rank % 2, limit, "check --json").rank(rank, 12, Hosts::ROOT).start()
        };
        let ranks = finish_all((0..12).map(rank));
        assert!(ranks.iter().all(|rank| rank.code == 1 && rank.took < PROMPT), "{ranks:#?}");
        ranks[poor as usize].says("limit is 28").says("needs at least").says("ulimit -n");
    }
}
