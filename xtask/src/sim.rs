//! `cargo xtask verify`: model checking of the code that ships, and of the known races put back into it.

use anyhow::Result;

use crate::{report, shell};

const RUN: &str = "run --quiet --profile checked -p wireup-sim --features tools";

#[derive(clap::Args, Default)]
pub struct Args {
    /// Explore only the models whose names contain one of these words, and put no race back.
    only: Vec<String>,
    /// Only put the races back.
    #[arg(long, conflicts_with = "only")]
    races: bool,
}

pub fn verify(args: &Args) -> Result<()> {
    let races = if args.only.is_empty() { races() } else { Ok(()) };
    let models =
        if args.races { Ok(()) } else { shell::run(shell::cargo(RUN).args(["--", "verify"]).args(&args.only)) };
    report::all([races, models])
}

/// Cargo wraps only the workspace's own crates, and keeps what it makes of them apart. Unlike with `RUSTFLAGS`, the
/// dependencies are not built again. These searches are short, so they are not worth optimising.
fn races() -> Result<()> {
    let mut cargo = shell::cargo(RUN);
    for package in ["wireup-core", "wireup-job", "wireup-sim"] {
        cargo.arg(format!("--config=profile.checked.package.{package}.opt-level=0"));
    }
    shell::run(
        cargo.env("RUSTC_WORKSPACE_WRAPPER", shell::script("rustc-with-faults")).args(["--", "verify", "--races"]),
    )
}
