//! Discrete-event simulation of whole groups: small ones under faults, replayable from a seed, and very large ones.

mod faults;
mod group;
mod hostile;
mod network;
mod program;
mod scale;

use std::panic::catch_unwind;
use std::time::Instant;

use self::group::{Summary, run_seed};
pub use self::hostile::hostile_peer;
use self::scale::{ScaleReport, run_scale};

/// What the large run has to meet.
const MOST_SECONDS: f64 = 10.0;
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
}

/// Runs the simulation, and prints what it found.
pub fn run(args: &Args) -> Result<(), String> {
    match (args.seeds, args.seed, args.ranks) {
        (_, Some(seed), _) => run_seeds(seed..seed + 1, true),
        (_, _, Some(ranks)) => run_ranks(ranks),
        (seeds, ..) => run_seeds(0..seeds.unwrap_or(0), false),
    }
}

fn run_seeds(seeds: std::ops::Range<u64>, trace: bool) -> Result<(), String> {
    let (mut summary, mut failures, count) = (Summary::default(), 0, seeds.end - seeds.start);
    for seed in seeds {
        let result = catch_unwind(std::panic::AssertUnwindSafe(|| run_seed(seed, trace, &mut summary)));
        if let Err(why) = result.unwrap_or_else(|_| Err("it panicked".into())) {
            failures += 1;
            eprintln!("{why}\n  replay: cargo xtask simulate --seed {seed}");
        }
    }
    let Summary { faults, crashes, lost_goodbyes } = summary;
    println!(
        "{count} simulated groups met {faults} faults; {crashes} lost a rank; {lost_goodbyes} lost a rank's last words"
    );
    if failures == 0 { Ok(()) } else { Err(format!("{failures} of {count} seeds failed")) }
}

fn run_ranks(ranks: u32) -> Result<(), String> {
    println!("Simulated: 10 Gbit/s, 50 µs links, 10 µs for each connection and message");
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
        Ok::<_, String>(report)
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
