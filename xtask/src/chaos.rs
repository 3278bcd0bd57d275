//! `cargo xtask chaos`: a random soak on real processes, in a namespace that has loopback alone.

use anyhow::Result;

use crate::build::{self, Kind};
use crate::shell;

/// About a minute's worth.
const IN_CI: [&str; 2] = ["--trials", "300"];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// `--trials COUNT`, `--seed FIRST`, `--lanes COUNT`, and more that `--help` lists.
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    shell::require_namespaces()?;
    let built = build::artifacts(&mut shell::cargo("build --profile checked --package wireup-chaos"))?;
    shell::run(shell::isolated(built.find("wireup-chaos", Kind::Bin, "wireup-chaos")?).args(&args.options))
}

pub fn ci() -> Result<()> {
    run(&Args { options: IN_CI.map(String::from).into() })
}
