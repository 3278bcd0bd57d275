//! Ranks that add up vectors in every generation, and ways to watch a group change. Each test binary uses a part of this.

#![allow(dead_code)]

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use wireup_group::{Builder, Error, FailurePolicy, Group, Rank, Reduction};

use crate::common::{PATIENCE, Running, clean, within};

const ROLE: &str = "TEST_IS_ADDER";
/// Short enough to travel on the signals, and long enough to be pulled in pieces.
const LENGTHS: [usize; 2] = [1, 40_000];

/// One rank that runs the calling test, which has to begin with [`play_adder`].
pub fn adder() -> Command {
    let mut command = clean(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env(ROLE, "1");
    command
}

/// In an [`adder`]: goes on until it is killed. Once a generation's sums have been right, it prints the line of `watch`.
pub fn play_adder() {
    if std::env::var_os(ROLE).is_none() {
        return;
    }
    let mut group = Builder::from_env().unwrap().policy(FailurePolicy::Recover).join().unwrap();
    let mut printed = None;
    for step in 0.. {
        let (generation, rank) = (group.generation(), group.rank().0);
        let members: Vec<u32> = (0..group.size()).map(|rank| group.job_rank(Rank(rank)).unwrap().0).collect();
        let is_ok = LENGTHS.into_iter().try_for_each(|length| add(&group, &members, length)).is_ok();
        if is_ok && printed.replace(generation) != Some(generation) {
            println!("\n{}", json!({"generation": generation, "rank": rank, "members": members}));
        }
        match group.agree(is_ok && group.waiting() == 0).unwrap_or_else(|error| panic!("step {step}: {error}")) {
            // This leaves the processor to other tests, and moves the moment at which a kill comes.
            true => std::thread::sleep(Duration::from_millis(step % 8)),
            false => group = group.grow().unwrap(),
        }
    }
}

/// What a rank brings depends on the generation, so a piece of an earlier one would show.
fn add(group: &Group, members: &[u32], length: usize) -> Result<(), Error> {
    let (generation, mine) = (group.generation() as u32, members[group.rank().index()]);
    let (share, total) = ((generation + 1) << mine, members.iter().map(|member| (generation + 1) << member).sum());
    let pattern = |value: u32| [value, value * 3, value * 5, value * 7, value * 11].repeat(length.div_ceil(5));
    let vector = &mut pattern(share)[..length];
    group.allreduce_in_place(vector, Reduction::Sum)?;
    assert!(*vector == pattern(total)[..length], "a wrong sum of {length} in generation {generation} of {members:?}");
    Ok(())
}

/// Only lines of JSON count. An [`adder`] runs under the test harness, which after a minute prints a line of its own.
pub fn last_line(rank: &Running) -> Value {
    rank.stdout().lines().rev().find_map(|line| serde_json::from_str(line).ok()).unwrap_or_default()
}

/// Waits until `ranks`, in that order, are the members of one generation, and were launched as `members`.
#[track_caller]
pub fn settle<'a>(ranks: impl IntoIterator<Item = &'a Running>, members: &[u32]) {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let is_settled = || {
        let generation = last_line(ranks[0])["generation"].clone();
        (0..)
            .zip(&ranks)
            .all(|(at, rank)| last_line(rank) == json!({"generation": generation, "rank": at, "members": members}))
    };
    let has_panicked = || ranks.iter().any(|rank| rank.stderr().contains("panicked"));
    let said = || ranks.iter().map(|rank| format!("{}\n{}", last_line(rank), rank.stderr())).collect::<String>();
    assert!(within(PATIENCE, || has_panicked() || is_settled()) && !has_panicked(), "never {members:?}:\n{}", said());
}

/// Of `size` ranks, rank 1 lives throughout, and is shown to `after_round`. The others, rank 0 first, are killed and
/// started again in turn. Gives the last members.
pub fn kill_and_rejoin(
    size: u32,
    rounds: usize,
    start: impl Fn(u32) -> Running,
    mut after_round: impl FnMut(usize, &Running),
) -> Vec<Running> {
    let (mut members, mut ranks): (Vec<_>, Vec<_>) = (0..size).map(|rank| (rank, start(rank))).unzip();
    settle(&ranks, &members);
    for round in 0..rounds {
        let at = members.iter().position(|&rank| rank != 1).unwrap();
        let (victim, mut process) = (members.remove(at), ranks.remove(at));
        process.signal(libc::SIGKILL);
        let ended = process.finish().expect(-libc::SIGKILL);
        assert!(!ended.stderr.contains("panicked"), "{ended:?}");
        // In every other round the replacement races the recovery.
        if round % 2 == 0 {
            settle(&ranks, &members);
        }
        ranks.push(start(victim));
        members.push(victim);
        settle(&ranks, &members);
        after_round(round, &ranks[0]);
    }
    ranks
}
