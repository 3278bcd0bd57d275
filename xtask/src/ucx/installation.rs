//! The versions of UCX at hand, and running a program on one of them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::report::Report;
use crate::{conda, shell};

/// From conda-forge. 1.18.0 is the last that corrupts copied headers.
pub const FETCHED: [&str; 2] = ["1.18.0", "1.22.0"];
/// A test program that takes longer has hung.
const LIMIT_SECONDS: u32 = 600;
/// How UCX words the warnings of a context or worker that is destroyed with something still in it.
const LEAKS: [&str; 4] = ["not returned to mpool", "were not removed", "not destroyed", "is not empty"];

/// An installation of UCX.
pub struct Ucx {
    pub version: String,
    /// None for the system's.
    pub prefix: Option<PathBuf>,
}

impl Ucx {
    /// The system's, and then those that conda-forge can supply.
    pub fn all(report: &mut Report) -> Result<Vec<Ucx>> {
        let system = shell::output(shell::command("pkg-config").args(["--modversion", "ucx"]));
        let mut all = vec![Ucx { version: system.context("UCX is not installed")?.trim().to_owned(), prefix: None }];
        for version in FETCHED {
            match conda::env(&format!("ucx-{version}"), &[&format!("ucx={version}")]) {
                Ok(prefix) => all.push(Ucx { version: version.to_owned(), prefix: Some(prefix) }),
                Err(why) => report.leave_out(format_args!("UCX {version}"), format_args!("{why:#}")),
            }
        }
        Ok(all)
    }

    /// `program`, loading this UCX, in a namespace that has loopback alone.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = shell::isolated_within(LIMIT_SECONDS, "env");
        command.args(self.prefix.iter().map(|prefix| format!("LD_LIBRARY_PATH={}/lib", prefix.display()))).arg(program);
        command
    }

    /// Runs the tests of `program` that `filters` choose, with these variables. UCX must not complain of a leak.
    pub fn test(&self, program: &Path, filters: &[&str], variables: &[(&str, &str)]) -> Result<String> {
        let mut command = self.command(program);
        command.args(["--include-ignored", "--nocapture"]).args(filters).envs(variables.iter().copied());
        let name = program.file_name().unwrap_or_default().display();
        let what = format!("UCX {}, {name} {} {variables:?}", self.version, filters.join(" "));
        let output = shell::output(&mut command).context(what.clone())?;
        let leak = output.lines().find(|line| LEAKS.iter().any(|leak| line.contains(leak)));
        ensure!(leak.is_none(), "{what}: {}", leak.unwrap_or_default());
        let result = output.lines().rfind(|line| line.starts_with("test result")).unwrap_or_default();
        ensure!(!result.contains(" 0 passed"), "{what}: no test was run");
        println!("{what}: {result}");
        Ok(output)
    }
}
