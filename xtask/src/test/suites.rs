//! Runs the tests and the examples, each in a namespace that has loopback alone.

use std::process::Command;

use anyhow::{Context, Result};

use crate::build::{self, Executable, Kind};
use crate::report::all;
use crate::shell;

/// A test program that takes longer has hung.
const LIMIT_SECONDS: u32 = 600;

/// Whether this example, or the ignored tests of this program, need an RDMA device. `hw-test` runs those.
fn needs_device(program: &Executable) -> bool {
    program.package == "wireup-verbs" || program.name == "verbs"
}

pub fn tests() -> Result<()> {
    let built = build::workspace()?;
    all(in_order(&built.0, Kind::Test).map(|test| {
        let mut command = shell::isolated_within(LIMIT_SECONDS, &test.path);
        command.args((!needs_device(test)).then_some("--include-ignored"));
        // These mostly wait for timers, so more can run at once than there are cores.
        command.args((test.name == "network").then_some("--test-threads=4"));
        // The step `python` has PyTorch, and runs these.
        command.args(["--skip", crate::torchrun::TESTS]);
        // It takes both processors for minutes. CONTRIBUTING.md says how to run it.
        command.args(["--skip", "among_200_hosts"]);
        run_in_package(test, &mut command)?;
        if (&*test.package, &*test.name) != ("wireup-group", "group") {
            return Ok(());
        }
        // Ranks of one host use shared memory, unless a transport is named.
        run_in_package(test, shell::isolated_within(LIMIT_SECONDS, &test.path).env("WIREUP_TEST_TRANSPORT", "tcp"))
    }))
}

pub fn doctests() -> Result<()> {
    // Cargo can download nothing from inside the namespace.
    build::workspace()?;
    let args = "test --doc --offline --workspace --all-features --no-fail-fast";
    shell::run(shell::isolated_within(LIMIT_SECONDS, shell::cargo_path()).args(args.split(' ')))
}

/// The examples of wireup-group are ranks of a job. The others stand alone.
pub fn examples() -> Result<()> {
    let built = build::workspace()?;
    all(in_order(&built.0, Kind::Example).filter(|example| !needs_device(example)).map(|example| {
        if example.package == "wireup-group" {
            let mut job = shell::isolated_within(LIMIT_SECONDS, built.wireup()?);
            run_in_package(example, job.args(["run", "-n", "4", "--"]).arg(&example.path))
        } else {
            run_in_package(example, &mut shell::isolated_within(LIMIT_SECONDS, &example.path))
        }
    }))
}

fn in_order(built: &[Executable], kind: Kind) -> impl Iterator<Item = &Executable> {
    let mut chosen: Vec<_> = built.iter().filter(|it| it.kind == kind).collect();
    chosen.sort_by_key(|it| (&it.package, &it.name));
    chosen.into_iter()
}

/// Runs a command in the folder and environment that cargo would give it.
fn run_in_package(executable: &Executable, command: &mut Command) -> Result<()> {
    let Executable { package, name, folder, .. } = executable;
    println!("\n--> {package} {name}");
    let status = command.env("CARGO_MANIFEST_DIR", folder).current_dir(folder).status();
    let status = status.with_context(|| format!("cannot start {package} {name}"))?;
    anyhow::ensure!(status.success(), "{package} {name} failed ({status})");
    Ok(())
}
