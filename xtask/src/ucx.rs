//! `cargo xtask ucx`: the UCX transport on each version of UCX that it is meant for, and with both bindings.

mod measure;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::Packages;
use crate::report::{Report, all};
use crate::{build, conda, shell};

pub const PACKAGES: Packages = &["ucx-utils", "valgrind"];

/// From conda-forge. 1.18.0 is the last that corrupts copied headers.
const FETCHED: [&str; 2] = ["1.18.0", "1.22.0"];
/// A test program that takes longer has hung.
const LIMIT_SECONDS: u32 = 600;
/// How UCX words the warnings of a context or worker that is destroyed with something still in it.
const LEAKS: [&str; 4] = ["not returned to mpool", "were not removed", "not destroyed", "is not empty"];

#[derive(clap::Args)]
pub struct Args {
    /// Do not test: measure latency and streaming beside `ucx_perftest`.
    #[arg(long)]
    measure: bool,
    /// How many times wireup and `ucx_perftest` take turns.
    #[arg(long, default_value_t = 7, requires = "measure", value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
}

/// An installation of UCX.
struct Ucx {
    version: String,
    /// None for the system's.
    prefix: Option<PathBuf>,
}

impl Ucx {
    /// The system's, and then those that conda-forge can supply.
    fn all(report: &mut Report) -> Result<Vec<Ucx>> {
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
    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = shell::isolated_within(LIMIT_SECONDS, "env");
        command.args(self.prefix.iter().map(|prefix| format!("LD_LIBRARY_PATH={}/lib", prefix.display()))).arg(program);
        command
    }

    /// Runs the tests of `program` that `filters` choose, with these variables. UCX must not complain of a leak.
    fn test(&self, program: &Path, filters: &[&str], variables: &[(&str, &str)]) -> Result<String> {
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

pub fn run(args: &Args) -> Result<()> {
    shell::require_namespaces()?;
    let mut report = Report::default();
    if args.measure {
        let versions = Ucx::all(&mut report)?;
        report.step("measure", |_| measure::run(&versions, args.pairs.into()));
    } else {
        report.step("ucx", |report| matrix(report, true));
    }
    report.finish()
}

/// What `cargo xtask test` adds to its run of every test on the system's UCX.
pub fn ci(report: &mut Report) -> Result<()> {
    matrix(report, false)
}

/// `thorough` repeats whole jobs on the system's UCX, and runs the slower tests on every version.
fn matrix(report: &mut Report, thorough: bool) -> Result<()> {
    let versions = Ucx::all(report)?;
    // With every feature on, these have the checked-in bindings.
    let built = build::workspace()?;
    let test = |name| built.test("wireup-ucx", name);
    let mut results = Vec::new();
    for ucx in &versions {
        results.push(ucx.test(test("peers")?, &[], &[]).map(drop));
        if ucx.prefix.is_none() && !thorough {
            continue;
        }
        results.push(ucx.test(test("conformance")?, &["--skip", "environment::"], &[]).map(drop));
        results.push(ucx.test(test("links")?, &[], &[]).map(drop));
        results.push(ucx.test(built.test("wireup-cli", "ucx")?, &[], &[]).map(drop));
        let both: &[&[_]] = &[&[("UCX_PROTO_ENABLE", "y")], &[("UCX_PROTO_ENABLE", "n")]];
        let default: &[&[_]] = &[&[]];
        for variables in if ucx.version == FETCHED[0] { both } else { default } {
            let output = ucx.test(test("headers")?, &[], variables);
            results.push(output.and_then(|output| {
                output
                    .lines()
                    .filter(|line| line.contains("corrupted") && line.contains("UCX"))
                    .for_each(|it| println!("    {it}"));
                ensure!(output.contains(&format!("UCX {}", ucx.version)), "UCX {} was not the one loaded", ucx.version);
                Ok(())
            }));
        }
    }
    match shell::which("valgrind") {
        Some(_) => results.extend(["tcp", "sm"].map(|transports| valgrind(&versions[0], built.wireup()?, transports))),
        None => report.leave_out("UCX under valgrind", "valgrind is not installed"),
    }

    let default = build::artifacts(&mut shell::cargo("test --no-run --package wireup-ucx --test conformance"))?;
    println!("with the bindings of ucx1-sys:");
    for ucx in &versions {
        let filters = ["--skip", "environment::", "--skip", "listener_shared_memory::"];
        results.push(ucx.test(default.test("wireup-ucx", "conformance")?, &filters, &[]).map(drop));
    }
    all(results)
}

/// Two ranks exchange eager and rendezvous messages, and close. "Possible" leaks do not count: libnl, which UCX loads,
/// has dozens from its constructors.
fn valgrind(ucx: &Ucx, wireup: &Path, transports: &str) -> Result<()> {
    let mut command = ucx.command("valgrind");
    command.args(["--quiet", "--error-exitcode=99", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect"]);
    command.args(["--show-leak-kinds=definite,indirect", "--num-callers=30", "--fair-sched=try"]);

    command.arg(wireup).args("bench stream -n 2 --verify --bytes 100000 --steps 2 --warmup 0 --window 4".split(' '));
    shell::run(command.env("WIREUP_TRANSPORT", "ucx").env("UCX_TLS", transports))
}
