//! `cargo xtask hw-test`: the tests that need an RDMA device, on this machine's or in the Soft-RoCE guest.

mod measure;
mod plan;
mod setup;

use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result, ensure};

use self::plan::Step;
pub use self::setup::Args;
use self::setup::{Place, Transport, devices};
use crate::build::{self, Artifacts};
use crate::report::{Report, all};
use crate::{debian, shell};

pub fn run(args: &Args) -> Result<()> {
    match (&args.inside, args.measure) {
        (Some(wireup), true) => return measure::run(Path::new(wireup), ["rxe0", "rxe1"], "emulated"),
        (Some(steps), false) => return run_steps(&serde_json::from_str::<Vec<Step>>(steps)?),
        (None, _) => {}
    }
    let devices = devices();
    let place = match (args.guest, devices.is_empty(), &args.launcher) {
        (true, ..) | (_, true, None) => Place::Guest,
        (_, true, Some(_)) => Place::LauncherOnly,
        (_, false, _) => Place::Here,
    };
    let on = match place {
        Place::Here => format!("this machine's RDMA devices ({})", devices.join(", ")),
        Place::Guest => "Soft-RoCE in a QEMU guest, which is emulated and not real hardware".to_owned(),
        Place::LauncherOnly => "the launcher's machines only, since this one has no RDMA device".to_owned(),
    };
    println!("hw-test runs on {on}");
    if args.measure {
        let built = build::artifacts(&mut shell::cargo("build --release --package wireup-cli --features verbs"))?;
        let wireup = built.wireup()?;
        return match args.device.as_ref().or(devices.first()) {
            Some(device) if place == Place::Here => measure::run(wireup, [device, device], "within one device"),
            _ => in_guest(&["--measure", "--inside", &wireup.to_string_lossy()]),
        };
    }
    let built = build::artifacts(&mut shell::cargo(match args.transport {
        Transport::Verbs => {
            "test --no-run -p wireup-verbs -p wireup-group -p wireup-agent -p wireup-cli \
             --features wireup-cli/verbs,wireup-agent/verbs"
        }
        Transport::Ucx => {
            "test --no-run -p wireup-ucx -p wireup-group -p wireup-cli --no-default-features \
             --features wireup-cli/ucx-system"
        }
    }))?;
    let steps = plan::steps(args, place, &built)?;
    ensure!(!steps.is_empty(), "no step is left to run");
    let result = if place == Place::Guest { steps_in_guest(&steps) } else { run_steps(&steps) };
    println!("hw-test ran on {on}");
    result
}

/// What CI runs: a guest for each transport, side by side, from the programs that are already built.
pub fn ci() -> Result<()> {
    let built: Artifacts = build::workspace()?;
    let steps = |transport| plan::steps(&Args { transport, ..Args::default() }, Place::Guest, &built);
    let (verbs, ucx) = (steps(Transport::Verbs)?, serde_json::to_string(&steps(Transport::Ucx)?)?);
    thread::scope(|scope| {
        let ucx = scope.spawn(|| Ok::<_, anyhow::Error>(guest(&["--inside", &ucx])?.output()?));
        let verbs = steps_in_guest(&verbs);
        let ucx = ucx.join().expect("starting a program does not panic").and_then(|output| {
            print!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
            passed(output.status)
        });
        all([verbs, ucx])
    })
}

fn steps_in_guest(steps: &[Step]) -> Result<()> {
    in_guest(&["--inside", &serde_json::to_string(steps)?])
}

fn in_guest(args: &[&str]) -> Result<()> {
    passed(guest(args)?.status().context("cannot start rxe-vm")?)
}

fn passed(status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "the tests in the guest failed ({status})");
    Ok(())
}

/// `cargo xtask hw-test` with `args`, inside a guest.
fn guest(args: &[&str]) -> Result<Command> {
    let missing = debian::missing(&[debian::GUEST, debian::HOSTS])?;
    ensure!(missing.is_empty(), "the guest needs these packages: {}", missing.join(" "));
    let mut guest = shell::command(shell::script("rxe-vm"));
    // A backtrace takes seconds to print under emulation.
    guest.env("RXE_VM_MEM", "2048").env("RXE_VM_TIMEOUT", "2400").env("RUST_BACKTRACE", "0");
    if !args.contains(&"--measure") {
        guest.env("RXE_VM_STEADY", "1");
    }
    guest.arg(std::env::current_exe()?).arg("hw-test").args(args);
    Ok(guest)
}

fn run_steps(steps: &[Step]) -> Result<()> {
    let mut report = Report::default();
    for (name, words, expected) in steps {
        report.step(name, |_| {
            let mut command = shell::command(&words[0]);
            let Some(expected) = expected else { return shell::run(command.args(&words[1..])) };
            let output = shell::output(command.args(&words[1..]))?;
            ensure!(output.contains(expected), "no {expected:?} in:\n{output}");
            Ok(())
        });
    }
    report.finish()
}
