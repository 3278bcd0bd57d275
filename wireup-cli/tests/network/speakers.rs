//! Jobs so large that one rank of each host takes the others' claims to the root.

use tempfile::TempDir;

use crate::common::{Hosts, Launch, PATIENCE, Running, finish_all, within};
use crate::support::{firewall, with};

const PER_HOST: u32 = 17;
const SIZE: u32 = 1 + 2 * PER_HOST;

/// Rank 0 has host 0 to itself.
fn start(hosts: &Hosts, files: &TempDir, rank: u32, timeout: &str) -> Running {
    let command = with(hosts.wireup(rank.div_ceil(PER_HOST), "bench start"), "WIREUP_TIMEOUT", timeout);
    let command = with(command, "WIREUP_PEER_TIMEOUT", "60");
    with(command, "WIREUP_RUNTIME_DIR", files.path().join("jobs").to_str().unwrap())
        .rank(rank, SIZE, Hosts::ROOT)
        .start()
}

/// Starts all but the root, and gives the lowest rank that speaks once all the others have found theirs.
fn gather(hosts: &Hosts, files: &TempDir) -> (Vec<Running>, u32) {
    let ranks = (1..SIZE).map(|rank| start(hosts, files, rank, "240")).collect();
    let has_gathered = |host| hosts.sh(host, "ss -Htn state established").lines().count() as u32 == 2 * (PER_HOST - 1);
    assert!(within(PATIENCE, || has_gathered(1) && has_gathered(2)));
    let paths = std::fs::read_dir(files.path().join("jobs")).unwrap().map(|file| file.unwrap().path());
    let texts =
        paths.filter(|path| path.extension().unwrap() == "speaker").map(|path| std::fs::read_to_string(path).unwrap());
    (
        ranks,
        texts.filter_map(|text| text.lines().find_map(|line| line.strip_prefix("rank=")?.parse().ok())).min().unwrap(),
    )
}

#[test]
#[ignore = "needs root"]
fn the_root_sees_hosts_and_not_ranks() {
    let (hosts, files) = (Hosts::new(3, 1), TempDir::new().unwrap());
    hosts.sh(0, &firewall("output", "tcp sport 29500 tcp flags == 0x12 counter"));
    let (mut ranks, _) = gather(&hosts, &files);
    ranks.push(start(&hosts, &files, 0, "240"));
    let finished = finish_all(ranks);
    assert!(finished.iter().all(|rank| rank.code == 0), "{finished:#?}");
    let rules = hosts.sh(0, "nft list ruleset");
    let accepted: u32 = rules.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    // A ward may not have been heard yet, and then its speaker comes again.
    assert!((2..=6).contains(&accepted), "the root has accepted {accepted} links");
}

#[test]
#[ignore = "needs root"]
fn a_dead_speaker_is_named_alone_unless_it_is_replaced() {
    for is_replaced in [false, true] {
        let (hosts, files) = (Hosts::new(3, 1), TempDir::new().unwrap());
        let (mut ranks, speaker) = gather(&hosts, &files);
        drop(ranks.remove(speaker as usize - 1));
        ranks.push(start(&hosts, &files, 0, if is_replaced { "240" } else { "4" }));
        ranks.extend(is_replaced.then(|| start(&hosts, &files, speaker, "240")));
        for rank in finish_all(ranks) {
            let is_named = rank.stderr.contains(&format!("rank {speaker} did not join"));
            assert!(if is_replaced { rank.code == 0 } else { is_named }, "{rank:#?}");
        }
    }
}
