//! `cargo xtask test`: every check that a change must pass.

use anyhow::Result;

use crate::report::Report;
use crate::{build, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Install the Debian packages that are missing.
    #[arg(long)]
    install: bool,
}

pub fn run(_args: &Args) -> Result<()> {
    let mut report = Report::default();
    report.step("fmt", |_| shell::run(&mut shell::cargo("fmt --all --check")));
    report.step("tests", |_| {
        build::workspace()?;
        let args = "test --offline --workspace --all-features -- --include-ignored".split(' ');
        shell::run(shell::isolated(shell::cargo_path()).args(args))
    });
    report.finish()
}
