//! `cargo xtask test`: every check that a change must pass.

mod api;
mod aside;
mod layers;
mod lints;
mod metadata;
mod packaging;
mod python;
mod suites;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

use self::aside::{Aside, Lane};
use crate::debian::{self, HOSTS, LAUNCHERS, NATIVE, Packages};
use crate::report::Report;
use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// Install the Debian packages that are missing, which needs root, and the Python tools.
    #[arg(long)]
    install: bool,
    /// Run only these steps.
    #[arg(long, value_name = "STEP", value_delimiter = ',', value_parser = step_names())]
    only: Vec<String>,
    /// Make the snapshot of the public API match the code, where the step `api` would fail.
    #[arg(long)]
    bless: bool,
}

struct Step {
    name: &'static str,
    packages: &'static [Packages],
    /// Whether it makes network namespaces, which takes root.
    namespaces: bool,
    run: fn(&Args, &mut Report) -> Result<()>,
}

const SHELLCHECK: Packages = &["shellcheck"];
const PROMTOOL: Packages = &["prometheus"];
const GIT: Packages = &["git"];

#[rustfmt::skip]
const STEPS: &[Step] = &[
    Step { name: "fmt", namespaces: false, packages: &[], run: |_, _| lints::rustfmt() },
    Step { name: "shellcheck", namespaces: false, packages: &[SHELLCHECK], run: |_, _| lints::shellcheck() },
    Step { name: "ruff", namespaces: false, packages: &[python::PACKAGES], run: |_, _| python::ruff() },
    Step { name: "mypy", namespaces: false, packages: &[python::PACKAGES], run: |_, _| python::mypy() },
    Step { name: "layers", namespaces: false, packages: &[], run: |_, _| layers::check() },
    Step { name: "build", namespaces: false, packages: &[NATIVE], run: |_, _| crate::build::workspace().map(drop) },
    Step { name: "tests", namespaces: true, packages: &[NATIVE, HOSTS, LAUNCHERS, PROMTOOL], run: |_, _| suites::tests() },
    Step { name: "doctests", namespaces: true, packages: &[NATIVE, HOSTS], run: |_, _| suites::doctests() },
    Step { name: "examples", namespaces: true, packages: &[NATIVE, HOSTS], run: |_, _| suites::examples() },
    Step { name: "bindings", namespaces: true, packages: &[NATIVE, HOSTS, LAUNCHERS, crate::bindings::PACKAGES], run: |_, _| crate::bindings::ci() },
    Step { name: "ucx", namespaces: true, packages: &[NATIVE, HOSTS, crate::ucx::PACKAGES], run: |_, report| crate::ucx::ci(report) },
    Step { name: "hw-test", namespaces: false, packages: &[NATIVE, HOSTS, debian::GUEST], run: |_, _| crate::hw_test::ci() },
    Step { name: "verify", namespaces: false, packages: &[], run: |_, _| crate::sim::verify(&Default::default()) },
    Step { name: "simulate", namespaces: false, packages: &[], run: |_, _| crate::simulate::ci() },
    Step { name: "chaos", namespaces: true, packages: &[HOSTS], run: |_, _| crate::chaos::ci() },
    Step { name: "clippy", namespaces: false, packages: &[NATIVE], run: |_, _| lints::clippy() },
    Step { name: "features", namespaces: false, packages: &[NATIVE], run: |_, _| lints::features() },
    Step { name: "api", namespaces: false, packages: &[NATIVE], run: |args, _| api::check(args.bless) },
    Step { name: "doc", namespaces: false, packages: &[NATIVE], run: |_, _| lints::rustdoc() },
    Step { name: "python", namespaces: true, packages: &[NATIVE, HOSTS, LAUNCHERS, python::PACKAGES], run: |_, report| crate::python::ci(report) },
    // These come last: they replace what `build` has made, which a later step would have to compile again.
    Step { name: "package", namespaces: true, packages: &[NATIVE, HOSTS, GIT], run: |_, _| packaging::from_packages() },
    Step { name: "git", namespaces: true, packages: &[NATIVE, HOSTS, GIT], run: |_, _| packaging::from_git() },
];

fn step_names() -> PossibleValuesParser {
    PossibleValuesParser::new(STEPS.iter().map(|step| step.name))
}

pub fn run(args: &Args) -> Result<()> {
    let chosen = |step: &&Step| args.only.is_empty() || args.only.iter().any(|name| name == step.name);
    let mut report = Report::default();
    if args.install {
        let packages: Vec<Packages> = STEPS.iter().filter(chosen).flat_map(|step| step.packages).copied().collect();
        report.step("install", |_| debian::install(&packages));
        if STEPS.iter().filter(chosen).any(Step::needs_python_tools) {
            report.step("install from PyPI", |_| python::install_tools());
        }
    }
    let can_run = |lane: &Lane| STEPS.iter().all(|step| !lane.steps.contains(&step.name) || step.can_run().is_ok());
    let lanes: Vec<&Lane> = aside::LANES.iter().filter(|lane| args.only.is_empty() && can_run(lane)).collect();
    let finish = |report: &mut Report, aside: Aside| report.step(&aside.lane.steps.join(", "), |_| aside.finish());
    let mut running = Vec::<Aside>::new();
    for step in STEPS.iter().filter(chosen).filter(|step| !lanes.iter().any(|lane| lane.steps.contains(&step.name))) {
        running.extract_if(.., |it| it.lane.until == Some(step.name)).for_each(|aside| finish(&mut report, aside));
        for lane in lanes.iter().filter(|lane| lane.from == step.name) {
            running.push(Aside::start(lane, args.bless)?);
        }
        match step.can_run() {
            Ok(()) => report.step(step.name, |report| (step.run)(args, report)),
            Err(why) if shell::in_ci() || !args.only.is_empty() => report.step(step.name, |_| Err(why)),
            Err(why) => {
                report.leave_out(step.name, format_args!("{why:#}"));
                if step.name == "tests" {
                    report.step("plain tests", |_| shell::run(&mut shell::cargo("test --no-fail-fast")));
                }
            }
        }
    }
    running.into_iter().for_each(|aside| finish(&mut report, aside));
    report.finish()
}

impl Step {
    fn needs_python_tools(&self) -> bool {
        matches!(self.name, "ruff" | "mypy")
    }

    fn can_run(&self) -> Result<()> {
        let missing = debian::missing(self.packages)?;
        ensure!(missing.is_empty(), "needs {}; --install installs them", missing.join(", "));
        let has_tools = !self.needs_python_tools() || python::are_tools_installed();
        ensure!(has_tools, "needs ruff and mypy from PyPI; --install installs them");
        if self.namespaces { shell::require_namespaces() } else { Ok(()) }
    }
}
