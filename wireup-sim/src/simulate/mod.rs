//! Discrete-event simulation of whole groups: small ones under faults, replayable from a seed, and very large ones.

mod faults;
mod group;
mod hostile;
mod judge;
mod network;
mod observer;
mod plan;
mod program;
mod recovery;
mod scale;
#[cfg(test)]
mod scenes;
mod stage;
#[cfg(test)]
mod tests;
mod traffic;
mod witness;

use std::fmt::Display;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use self::group::run_seed;
pub use self::hostile::hostile_peer;
use self::judge::Summary;
use self::recovery::Tally;
use self::scale::{ScaleReport, run_scale};
use crate::oracle::invariant::Breach;

/// What the large run has to meet.
const MOST_SECONDS: f64 = 2.0;
const MOST_GROWTH: f64 = 15.0;

/// What to simulate.
#[derive(clap::Args)]
#[group(required = true)]
pub struct Args {
    /// Run this many small groups under faults, from seed 0 on.
    #[arg(long)]
    seeds: Option<u64>,
    /// Replay one seed, and print what happens.
    #[arg(long)]
    seed: Option<u64>,
    /// Start a job of this size and of a tenth of it, pass a barrier, and kill one rank in a hundred.
    #[arg(long, value_parser = clap::value_parser!(u32).range(20..=1 << 20))]
    ranks: Option<u32>,
    /// With --seeds or --seed: groups that shrink and grow, under kills, freezes and partitions.
    #[arg(long, conflicts_with = "ranks")]
    recover: bool,
}

/// Runs the simulation, and prints what it found.
pub fn run(args: &Args) -> Result<(), String> {
    let (seeds, trace) = args.seed.map_or((0..args.seeds.unwrap_or(0), false), |seed| (seed..seed + 1, true));
    match args.ranks {
        Some(ranks) if !trace => run_ranks(ranks),
        _ if args.recover => run_seeds(seeds, |seed| recovery::run_seed(seed, trace), Tally::add, "--recover "),
        _ => run_seeds(seeds, |seed| run_seed(seed, trace), Summary::add, ""),
    }
}

fn run_seeds<S: Default + Display + Send>(
    seeds: std::ops::Range<u64>,
    run: impl Fn(u64) -> Result<S, Breach> + Sync + RefUnwindSafe,
    add: fn(&mut S, S),
    flags: &str,
) -> Result<(), String> {
    let count = seeds.end - seeds.start;
    let (queue, results) = (Mutex::new(seeds), Mutex::new((S::default(), 0)));
    let work = || {
        while let Some(seed) = { queue.lock().unwrap().next() } {
            let result = catch_unwind(|| run(seed).map_err(|breach| breach.to_string()));
            match result.unwrap_or_else(|_| Err("it panicked".into())) {
                Ok(summary) => add(&mut results.lock().unwrap().0, summary),
                Err(why) => {
                    results.lock().unwrap().1 += 1;
                    eprintln!("{why}\n  replay: cargo xtask simulate {flags}--seed {seed}");
                }
            }
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let (summary, failures) = results.into_inner().unwrap();
    println!("{count} simulated groups: {summary}");
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of {count} seeds failed")) }
}

fn run_ranks(ranks: u32) -> Result<(), String> {
    println!("Simulated: 10 Gbit/s, 50 µs links, 10 µs for each connection and message, 8 ranks to a host");
    let run = |size: u32| {
        let (started, deaths) = (Instant::now(), (size / 100).max(1));
        let report = run_scale(size, deaths)?;
        let ScaleReport { joined, passed, busiest, alarmed } = report;
        println!("{size} ranks, computed in {:.0?}", started.elapsed());
        println!("  roster everywhere after {joined:.2?}, barrier passed after {passed:.2?}");
        println!(
            "  busiest process: {} messages, {} bytes, {} sockets",
            busiest.messages, busiest.bytes, busiest.sockets
        );
        println!("  {deaths} killed at once: every survivor knew after {alarmed:.0?}, and no live rank was blamed");
        let recovered = recovery::scale::recover(size, deaths, alarmed)?;
        println!(
            "  from then, with one more death meanwhile, the next generation passed a barrier after {recovered:.0?}"
        );
        if recovered.as_secs() >= 1 {
            return Err("recovery took a second or more".to_owned());
        }
        Ok(report)
    };
    let (small, large) = (run(ranks / 10)?, run(ranks)?);
    let growth = large.busiest.bytes as f64 / small.busiest.bytes as f64;
    println!("the busiest process's bytes grew {growth:.1}-fold");
    match ranks {
        ..=100_000 if large.passed.as_secs_f64() >= MOST_SECONDS => {
            Err(format!("start-up took {MOST_SECONDS} s or more"))
        }
        // Below this, the root has not all its children yet.
        1000.. if growth > MOST_GROWTH => Err(format!("bytes grew more than {MOST_GROWTH}-fold")),
        _ => Ok(()),
    }
}
