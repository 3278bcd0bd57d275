//! Development tasks of the wireup workspace: `cargo xtask --help`.

#![allow(dead_code)]

mod build;
mod conda;
mod report;
mod shell;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks of the wireup workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every check that CI runs.
    Test(test::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(args) => test::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
