//! `cargo xtask simulate`: whole groups on a virtual network.

use anyhow::Result;

use crate::shell;

/// What CI runs: a fixed set of seeds, and a job large enough for the tree to have three levels.
/// In the lone seed, a sender gives a peer up on the data transport alone.
const IN_CI: [&str; 3] = ["--seeds 1000", "--seed 2451", "--ranks 10000"];

#[derive(clap::Args)]
pub struct Args {
    /// `--seeds COUNT`, `--seed SEED` to replay one, or `--ranks SIZE`.
    #[arg(required = true, allow_hyphen_values = true)]
    what: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    simulate(&args.what.join(" "))
}

pub fn ci() -> Result<()> {
    IN_CI.into_iter().try_for_each(simulate)
}

fn simulate(what: &str) -> Result<()> {
    shell::run(&mut shell::cargo(&format!(
        "run --quiet --profile checked -p wireup-sim --features tools -- simulate {what}"
    )))
}
