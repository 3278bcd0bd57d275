//! Verified all-to-all traffic while rails flap. `SOAK_SECONDS=600` gives the long form.

use std::time::{Duration, Instant};

use wireup_group::{Group, Rank, Tag};

use crate::common::{Hosts, Running, finish_all};
use crate::support::*;

const SIZE: u32 = 4;
const RAILS: u32 = 3;
const SIZES: [usize; 7] = [0, 8, 1000, 30_000, 70_000, 300_000, 1_500_000];
/// The most that one round can hold at once: a copy of its three messages for each peer, the one being made, and the one
/// being compared with its pattern. How much of that it does hold depends on the timing.
const ROUND_KIB: u64 = (3 * 1_870_000 + 3 * 1_500_000) >> 10;
const SLACK_KIB: u64 = 4 << 10;

/// This process's own memory in KiB, once every peer has said that it has taken all that was sent.
fn at_rest(group: &Group, peers: impl Iterator<Item = Rank> + Clone) -> u64 {
    peers.clone().for_each(|peer| group.send(peer, Tag(1), &[]).unwrap());
    peers.for_each(|peer| drop(group.recv(peer, Tag(1)).unwrap()));
    status_kib(std::process::id(), "RssAnon:")
}

/// Exchanges messages with every rank, round after round, until the file `stop` exists.
fn all_to_all(stop: &str) {
    let group = Group::from_env().unwrap();
    let me = group.rank().0;
    let peers = || (1..SIZE).map(|step| Rank((me + step) % SIZE));
    let (mut bytes, mut rounds, mut warm) = (0, 0, 0);
    let failures = loop {
        let numbers = || (rounds * 3..rounds * 3 + 3).map(|number| (number, SIZES[number as usize % SIZES.len()]));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (peer, (number, len)) in peers().flat_map(|peer| numbers().map(move |message| (peer, message))) {
                    group.send(peer, Tag(0), &pattern(me * SIZE + peer.0, number, len)).unwrap();
                }
            });
            for (peer, (number, len)) in peers().rev().flat_map(|peer| numbers().map(move |message| (peer, message))) {
                let message = group.recv(peer, Tag(0)).unwrap();
                assert!(
                    **message.payload() == pattern(peer.0 * SIZE + me, number, len),
                    "message {number} of {peer:?}"
                );
                bytes += len;
            }
        });
        rounds += 1;
        // By now it has had every size beside every other, and needs no more memory unless it leaks.
        if rounds as usize == SIZES.len() {
            warm = at_rest(&group, peers());
            println!("running");
        }
        let failures: u32 = peers().flat_map(|peer| group.rails(peer)).map(|rail| rail.failures).sum();
        let votes = group.allgather(&[std::fs::exists(stop).unwrap().into()]).unwrap();
        if votes.iter().any(|vote| vote[0] == 1) {
            break failures;
        }
    };
    let (mib, last) = (bytes >> 20, at_rest(&group, peers()));
    println!("rank {me} verified {mib} MiB in {rounds} rounds, through {failures} rail failures; {warm} to {last} KiB");
    assert!(last <= warm + SLACK_KIB, "its memory at rest has grown");
    assert!(failures > 0, "no flap was noticed");
    group.close().unwrap();
}

/// The scripts that break a rail and mend it, for flap number `number`.
fn flap(number: u32) -> (String, String) {
    let (rail, host) = (number / 3 % RAILS, number % SIZE);
    let link = |state| format!("ip -n h{host} link set rail{rail} {state}");
    match number % 3 {
        0 => (black_hole(rail), "nft flush ruleset".into()),
        1 => (link("down"), link("up")),
        _ => {
            let reset = firewall("input", &format!("iifname rail{rail} meta l4proto tcp reject with tcp reset"));
            (format!("ip netns exec h{host} {reset}"), format!("ip netns exec h{host} nft flush ruleset"))
        }
    }
}

#[test]
#[ignore = "needs root"]
fn flapping_rails_lose_nothing_and_leak_nothing() {
    if is_rank() {
        return all_to_all(&std::env::var("STOP").unwrap());
    }
    let length = Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(10, |seconds| seconds.parse().unwrap()));
    let (hosts, folder) = (Hosts::shaped(SIZE, RAILS, "40mbit"), tempfile::tempdir().unwrap());
    let stop = folder.path().join("stop");
    // Otherwise glibc keeps a varying number of freed messages for each thread.
    let rank = |host| with(this_test(&hosts, host), "MALLOC_MMAP_THRESHOLD_", "131072");
    let mut ranks = start(Hosts::ROOT, (0..SIZE).map(|host| with(rank(host), "STOP", stop.to_str().unwrap())));
    ranks.iter_mut().for_each(|rank| rank.wait_for("running"));

    let (began, mut samples) = (Instant::now(), Vec::new());
    for number in (0..).take_while(|_| began.elapsed() < length) {
        // Some outages are over before they are noticed, and some rails are cut again before they are back.
        let (cut, mend) = flap(number);
        for (script, millis) in [(cut, [2500, 100, 700, 1500, 300]), (mend, [200, 800, 50, 400, 2000])] {
            hosts.switch_sh(&script);
            std::thread::sleep(Duration::from_millis(millis[number as usize % 5]));
            assert!(
                ranks.iter_mut().all(Running::is_running),
                "{:#?}",
                Vec::from_iter(ranks.iter().map(Running::stderr))
            );
            samples.push(Vec::from_iter(ranks.iter().map(|rank| footprint(rank.pid()))));
        }
    }
    std::fs::write(stop, "").unwrap();
    let finished = finish_all(ranks);
    assert!(finished.iter().all(|rank| rank.code == 0), "{finished:#?}");
    for (rank, finished) in finished.into_iter().enumerate() {
        let peak = |half: &[Vec<(u64, usize)>]| {
            half.iter().fold((0, 0), |(a, b), all| (all[rank].0.max(a), all[rank].1.max(b)))
        };
        let (early, late) = samples.split_at(samples.len() / 2);
        let (early, late) = (peak(early), peak(late));
        let output = finished.stdout;
        let summary = output.lines().find(|line| line.contains("verified")).unwrap();
        println!("{summary}; peak KiB and descriptors in each half: {early:?}, {late:?}");
        assert!(late.0 <= early.0 + ROUND_KIB + SLACK_KIB && late.1 <= early.1 + (SIZE * RAILS) as usize);
    }
}
