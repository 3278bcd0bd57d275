//! The `wireup` command.

#![allow(dead_code)]

mod args;
mod local;
mod output;
mod sys;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::args::{Cli, Command};

/// An exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Exit(u8);

impl Exit {
    const OK: Exit = Exit(0);
    /// The job failed.
    const FAILED: Exit = Exit(1);
    /// Wrong usage or settings.
    const USAGE: Exit = Exit(2);
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    sys::raise_descriptor_limit();
    let exit = match command {
        Command::Run(args) => local::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "wireup", &mut script);
            if output::out(&String::from_utf8_lossy(&script)) { Exit::OK } else { Exit::FAILED }
        }
        _ => {
            output::error("this command is not built yet");
            Exit::USAGE
        }
    };
    ExitCode::from(exit.0)
}
