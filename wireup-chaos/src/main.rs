//! A random soak on real processes. `docs/simulation.md` says what it demands.
//!
//! A seed stands for a [`plan`]. A [`trial`] starts this program again as each [`rank`]. The ranks bring the faults on
//! themselves, and [`record`] what they see. The [`judge`] reads the records once all have ended.

mod content;
mod judge;
mod plan;
mod rank;
mod record;
mod soak;
mod strike;
mod sys;
mod trial;

use std::process::ExitCode;

use clap::Parser;

/// Runs jobs on loopback through kills, stops, resets and shortages, and verifies every byte and every blame.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Cli {
    #[command(flatten)]
    soak: soak::Args,
    /// Play this rank of the trial with that seed. Set by a trial for its processes.
    #[arg(long, hide = true)]
    rank: Option<u32>,
}

fn main() -> ExitCode {
    let Cli { soak, rank } = Cli::parse();
    if let Some(rank) = rank {
        rank::play(&plan::Plan::draw(soak.seed), rank);
    } else if let Err(error) = soak::run(&soak) {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
