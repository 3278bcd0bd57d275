//! The `wireup` command, as a library so that the Python package can hold it too. It has no public API.

mod args;
mod bench;
mod check;
mod devices;
mod environment;
mod exit;
mod local;
mod metrics;
mod output;
mod pattern;
mod progress;
mod rank;
mod screen;
mod status;
mod sys;
mod watch;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use wireup_group::internal::printable;

use crate::args::{Cli, Command};
use crate::environment::setting;
use crate::exit::Exit;

/// Runs the command as the whole of this process's work, and gives its exit status.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = Cli::parse_from(arguments).command;
    if let Err(problem) = start_logging() {
        output::error(problem);
        return Exit::USAGE.0;
    }
    wireup_os::descriptors::raise_limit();
    let exit = match command {
        Command::Check(args) => check::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Watch(args) => watch::main(&args),
        Command::Run(args) => local::run(&args),
        Command::Devices { json } => devices::main(json).unwrap_or_else(Exit::after),
        Command::Status { address, json } => status::main(address.as_deref(), json).unwrap_or_else(Exit::after),
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command().disable_help_subcommand(true), folder)
            .map_or_else(
                |why| {
                    output::error(format_args!("cannot write the manual: {why}"));
                    Exit::FAILED
                },
                |()| Exit::OK,
            ),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "wireup", &mut script);
            Exit::printing(&String::from_utf8_lossy(&script))
        }
    };
    exit.0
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
