//! `cargo xtask stress`: many jobs in a row on a machine with no idle core, where races show.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use anyhow::{Context, Result};

use crate::{build, shell};

#[derive(clap::Args)]
pub struct Args {
    /// How many times to run `wireup check`.
    #[arg(long, default_value_t = 500)]
    runs: u32,
    /// The ranks of each run.
    #[arg(long, default_value_t = 16)]
    ranks: u32,
    /// The binary to run. Set by this task when it starts itself again inside the namespace.
    #[arg(long, hide = true)]
    inside: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let Some(wireup) = &args.inside else {
        shell::require_namespaces()?;
        let built = build::release_cli()?;
        // One namespace for all runs, so that each meets the ports that the earlier ones left in TIME_WAIT.
        let mut again = shell::isolated(env::current_exe()?);
        again.args(["stress", "--runs", &args.runs.to_string(), "--ranks", &args.ranks.to_string(), "--inside"]);
        return shell::run(again.arg(built.wireup()?));
    };
    let cores = thread::available_parallelism()?.get();
    let done = AtomicBool::new(false);
    let slowest = thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        let result = repeat(args, wireup);
        done.store(true, Ordering::Relaxed);
        result
    })?;
    let Args { runs, ranks, .. } = args;
    println!("{runs} runs of `check -n {ranks}` passed with {cores} cores kept busy; the slowest took {slowest:.2?}");
    Ok(())
}

/// Stops at the first failure. Returns the time of the slowest run.
fn repeat(args: &Args, wireup: &Path) -> Result<Duration> {
    let mut slowest = Duration::ZERO;
    for run in 1..=args.runs {
        let start = Instant::now();
        let mut check = shell::command("timeout");
        check.args(["--verbose", "--kill-after=5", "90"]).arg(wireup).args(["check", "-n", &args.ranks.to_string()]);
        shell::output(check.env("WIREUP_TIMEOUT", "60s")).with_context(|| format!("run {run} of {}", args.runs))?;
        slowest = slowest.max(start.elapsed());
        if run % 50 == 0 {
            println!("{run} of {} passed", args.runs);
        }
    }
    Ok(slowest)
}
