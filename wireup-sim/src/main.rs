//! The binary behind `cargo xtask verify` and `cargo xtask simulate`.

use std::process::ExitCode;

use clap::Parser;
use wireup_sim::{simulate, verify};

/// Checks wireup's protocol without a network.
#[derive(Parser)]
enum Tool {
    /// Explores every state of small models made of the production code.
    Verify(verify::Args),
    /// Runs whole groups on a virtual network.
    Simulate(simulate::Args),
}

fn main() -> ExitCode {
    let result = match Tool::parse() {
        Tool::Verify(args) => verify::run(&args),
        Tool::Simulate(args) => simulate::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
