//! The binary behind `cargo xtask verify` and `cargo xtask simulate`.

use std::process::ExitCode;

use clap::Parser;
use wireup_sim::verify;

/// Checks wireup's protocol without a network.
#[derive(Parser)]
enum Tool {
    /// Explores every state of small models made of the production code.
    Verify(verify::Args),
}

fn main() -> ExitCode {
    let result = match Tool::parse() {
        Tool::Verify(args) => verify::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
