//! `cargo xtask ucx`: the UCX transport on each version of UCX that it is meant for, and with both bindings.

mod installation;
mod measure;

use std::path::Path;

use anyhow::{Result, ensure};

use self::installation::{FETCHED, Ucx};
use crate::debian::Packages;
use crate::report::{Report, all};
use crate::{build, shell};

pub const PACKAGES: Packages = &["ucx-utils", "valgrind"];

#[derive(clap::Args)]
pub struct Args {
    /// Do not test: measure latency and streaming beside `ucx_perftest`.
    #[arg(long)]
    measure: bool,
    /// How many times wireup and `ucx_perftest` take turns.
    #[arg(long, default_value_t = 7, requires = "measure", value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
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
    // Otherwise glibc's own clean-up drops the loader's last pointer to its record of a library that is still open.
    command.arg("--run-libc-freeres=no");

    command.arg(wireup).args("bench stream -n 2 --verify --bytes 100000 --steps 2 --warmup 0 --window 4".split(' '));
    command.env("WIREUP_SHARED_MEMORY", "off");
    shell::run(command.env("WIREUP_TRANSPORT", "ucx").env("UCX_TLS", transports))
}
