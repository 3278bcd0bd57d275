//! Blame needs evidence: a process's own absence or limits count against no peer (I12).

use std::thread::sleep;
use std::time::Duration;

use wireup_group::{Builder, ErrorKind, Group, RailState, Rank, Tag};

use crate::common::{Hosts, Launch, PATIENCE, finish_all, within};
use crate::support::*;

#[test]
#[ignore = "needs root"]
fn a_job_that_is_paused_for_longer_than_the_peer_timeout_goes_on() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(3);
    if is_rank() {
        let group = Builder::from_env().unwrap().peer_timeout(PEER_TIMEOUT).join().unwrap();
        group.connect_all().and_then(|()| group.barrier()).unwrap();
        println!("linked");
        // A rank that wakes often looks at its deadlines before its peers have had a chance to speak.
        while !cue("end").exists() {
            group.progress(Duration::from_millis(2));
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let (hosts, cues) = (Hosts::new(3, 1), Cues::new());
    let mut ranks = start(Hosts::ROOT, (0..3).map(|host| cues.for_rank(this_test(&hosts, host))));
    ranks.iter_mut().for_each(|rank| rank.wait_for("linked"));
    // Rank 0 stops last, with its pings unanswered, and goes on first.
    let steps = [
        (1..3, libc::SIGSTOP, PEER_TIMEOUT / 3),
        (0..1, libc::SIGSTOP, PEER_TIMEOUT),
        (0..1, libc::SIGCONT, PEER_TIMEOUT / 20),
        (1..3, libc::SIGCONT, Duration::ZERO),
    ];
    for (whom, signal, pause) in steps {
        ranks[whom].iter_mut().for_each(|rank| rank.signal(signal));
        sleep(pause);
    }
    cues.give("end");
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
}

#[test]
#[ignore = "needs root"]
fn a_manual_rank_that_polls_rarely_blames_nobody_for_a_reset() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(1);
    if is_rank() {
        let builder = Builder::from_env().unwrap().peer_timeout(PEER_TIMEOUT);
        let manual = builder.plan().rank == Some(Rank(0));
        let group = builder.manual(manual).join().unwrap();
        group.connect_all().and_then(|()| group.barrier()).unwrap();
        println!("linked");
        if manual {
            await_cue("reset");
            // A handshake takes several polls.
            for _ in 0..4 {
                group.progress(Duration::ZERO);
                sleep(PEER_TIMEOUT * 5 / 4);
            }
        }
        group.barrier().unwrap();
        return group.close().unwrap();
    }
    let (hosts, cues) = (Hosts::new(2, 1), Cues::new());
    let mut ranks = start(Hosts::ROOT, (0..2).map(|host| cues.for_rank(this_test(&hosts, host))));
    ranks.iter_mut().for_each(|rank| rank.wait_for("linked"));
    reset_connections(&hosts, 1);
    cues.give("reset");
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
}

#[test]
#[ignore = "needs root"]
fn a_rank_killed_while_one_rail_is_silent_is_named_without_the_peer_timeout() {
    if is_rank() {
        // No test waits that long.
        let group = Builder::from_env().unwrap().peer_timeout(PATIENCE * 100).timeout(PATIENCE * 100).join().unwrap();
        let peer = Rank(1 - group.rank().0);
        group.connect(peer).unwrap();
        let ready = || group.rails(peer).iter().filter(|rail| rail.state == RailState::Ready).count();
        assert!(within(PATIENCE, || ready() == 2));
        println!("linked twice");
        let error = group.recv(peer, Tag(0)).unwrap_err();
        return assert_eq!((error.kind(), blamed(&error)), (ErrorKind::PeerFailed, vec![1]), "{error}");
    }
    side_by_side(0..2, |rail| {
        let hosts = Hosts::new(2, 2);
        let mut ranks = start(Hosts::ROOT, (0..2).map(|host| this_test(&hosts, host)));
        ranks.iter_mut().for_each(|rank| rank.wait_for("linked twice"));
        hosts.switch_sh(&black_hole(rail));
        ranks[1].signal(libc::SIGKILL);
        ranks.remove(0).finish_within(PROMPT * 3).expect(0);
    });
}

#[test]
#[ignore = "needs root"]
fn more_undiallable_joiners_than_the_root_serves_at_once_join_or_hear_of_the_limit() {
    const SIZE: u32 = 60;
    /// The root serves a quarter as many joiners at once.
    const DESCRIPTORS: u64 = 200;
    if is_rank() {
        let builder = || Builder::from_env().unwrap().timeout(PROMPT).on_notice(|_| {});
        if builder().plan().rank != Some(Rank::ROOT) {
            // One process plays all the joiners. They keep their groups until the test ends it.
            let joiners = Vec::from_iter((1..SIZE).map(|rank| builder().rank(Rank(rank))));
            let _joined = Vec::from_iter(joiners.into_iter().map(|joiner| std::thread::spawn(|| joiner.join())));
            return sleep(PATIENCE);
        }
        limit_descriptors(std::process::id(), DESCRIPTORS);
        return match builder().join() {
            // The joiners cannot link to each other, so there is no orderly end to wait for.
            Ok(group) => std::mem::forget::<Group>(group),
            Err(error) => assert!(error.message().contains("ulimit -n"), "{error}"),
        };
    }
    let hosts = Hosts::new(2, 1);
    hosts.sh(1, &firewall("input", "tcp flags syn / syn,ack reject with tcp reset"));
    let [root, _joiners] = [0, 1].map(|host| this_test(&hosts, host).rank(host, SIZE, Hosts::ROOT).start());
    root.finish().expect(0);
}
