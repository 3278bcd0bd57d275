//! The `wireup` command.

mod args;
mod bench;
mod check;
mod devices;
mod local;
mod output;
mod pattern;
mod progress;
mod rank;
mod screen;
mod status;
mod sys;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use wireup_group::internal::printable;
use wireup_group::{Error, ErrorKind};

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

    fn of(error: &Error) -> Exit {
        match error.kind() {
            ErrorKind::Settings | ErrorKind::Usage | ErrorKind::TooLarge => Exit::USAGE,
            _ => Exit::FAILED,
        }
    }

    /// Says what went wrong.
    fn after(error: Error) -> Exit {
        output::error(&error);
        Exit::of(&error)
    }

    /// Prints a command's result.
    fn printing(text: &str) -> Exit {
        if output::out(text) { Exit::OK } else { Exit::FAILED }
    }
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    if let Err(problem) = start_logging() {
        output::error(problem);
        return ExitCode::from(Exit::USAGE.0);
    }
    sys::raise_descriptor_limit();
    let exit = match command {
        Command::Check(args) => check::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Run(args) => local::run(&args),
        Command::Devices { json } => devices::main(json).unwrap_or_else(Exit::after),
        Command::Status { address, json } => status::main(address.as_deref(), json).unwrap_or_else(Exit::after),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "wireup", &mut script);
            Exit::printing(&String::from_utf8_lossy(&script))
        }
    };
    ExitCode::from(exit.0)
}

/// A variable as the library reads it: without blanks or quotes, and unset if empty.
fn setting(name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&wireup_group::internal::variable(name)?).into_owned())
}

fn start_logging() -> Result<(), String> {
    let Some(value) = setting("WIREUP_LOG") else { return Ok(()) };
    // A bare word would otherwise be taken for a target, and a misspelt level would silently log nothing.
    let is_sound = |part: &str| {
        part.contains('=') || part.starts_with("wireup") || part.parse::<tracing::metadata::LevelFilter>().is_ok()
    };
    let targets = value.parse::<Targets>().ok().filter(|_| value.split(',').all(is_sound)).ok_or_else(|| {
        format!("WIREUP_LOG=\"{}\" is not a level such as debug, or a list such as wireup_tcp=trace", printable(&value))
    })?;
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_timer(Stamp);
    tracing_subscriber::registry().with(lines).with(targets).init();
    Ok(())
}

/// Begins a log line with the time and the pid, which tells apart the ranks that share a stream.
struct Stamp;

impl tracing_subscriber::fmt::time::FormatTime for Stamp {
    fn format_time(&self, line: &mut tracing_subscriber::fmt::format::Writer<'_>) -> std::fmt::Result {
        tracing_subscriber::fmt::time::SystemTime.format_time(line)?;
        write!(line, " [{}]", std::process::id())
    }
}
