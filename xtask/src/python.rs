//! The Python package: the step `python` of `cargo xtask test`, and `cargo xtask bench-python`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

use crate::build::{self, Artifacts};
use crate::report::{Report, all};
use crate::shell::{self, root};
use crate::{conda, outside, torchrun};

const FOLDER: &str = "bindings/python";
const REQUIREMENTS: &str = "bindings/python/tests/requirements.txt";
const LIMIT_SECONDS: u32 = 900;

/// Installs the package in each way that users can, and runs its tests and PyTorch's against the wheel.
pub fn ci(report: &mut Report) -> Result<()> {
    // Cargo may take the wheel's crates for changes to these, and would then compile them again.
    let built = build::workspace()?;
    let scratch = outside::scratch("python")?;
    let builder = venv(Path::new("python3"), &scratch.join("builder"), &[])?;
    shell::run(pip(&builder, "install --only-binary :all: maturin --constraint").arg(REQUIREMENTS))?;
    let mut sdist = shell::command(builder.with_file_name("maturin"));
    // Files get today's date: with the archive's fixed one, cargo would take an earlier build for current.
    sdist.env("SOURCE_DATE_EPOCH", UNIX_EPOCH.elapsed()?.as_secs().to_string());
    shell::run(sdist.args(["sdist", "--out"]).arg(scratch.join("sdist")).current_dir(root().join(FOLDER)))?;
    // pip installs a source distribution by way of this wheel, so one build tests both.
    let wheel = build_wheel(&builder, &only_file(&scratch.join("sdist"))?, "dev", &scratch.join("wheel"))?;
    let url = format!("git+{}#subdirectory={FOLDER}", outside::commit_working_tree(&scratch.join("wireup.git"))?);
    let mut results =
        vec![run_example(&scratch.join("from-wheel"), &wheel), run_example(&scratch.join("from-git"), Path::new(&url))];
    match conda::torch() {
        Ok(prefix) => results.push(with_pytorch(&prefix, &wheel).and_then(|python| tests(&prefix, &python, &built))),
        Err(why) => report.leave_out("the tests of the Python package, PyTorch and torchrun", format_args!("{why:#}")),
    }
    all(results)
}

fn tests(prefix: &Path, python: &Path, built: &Artifacts) -> Result<()> {
    let folder = Path::new(FOLDER).join("tests");
    let mut ours = shell::with_hosts(2, 2, "timeout");
    ours.args(["--foreground", &LIMIT_SECONDS.to_string()]).arg(python);
    ours.args(["-B", "-m", "pytest", "--quiet", "--durations=5", "-p", "no:cacheprovider"]).arg(&folder);
    let mut theirs = shell::isolated_within(LIMIT_SECONDS, python);
    theirs.arg(folder.join("pytorch_suite.py"));
    thread::scope(|scope| {
        // PyTorch's tests mostly sleep, so they run beside the others.
        let theirs = scope.spawn(|| shell::output(&mut theirs).map(|output| output.lines().last().map(String::from)));
        let ours = shell::run(&mut ours);
        let torchrun = torchrun::tests(built, &prefix.join("bin/torchrun"));
        let theirs = theirs.join().expect("running a command does not panic");
        all([ours, torchrun, theirs.map(|summary| println!("{}", summary.unwrap_or_default()))])
    })
}

#[derive(clap::Args)]
pub struct BenchArgs {
    /// Run only the rows whose names have one of these words.
    words: Vec<String>,
}

pub fn bench(args: &BenchArgs) -> Result<()> {
    shell::require_namespaces()?;
    let (prefix, scratch) = (conda::torch().context("cannot get PyTorch")?, outside::scratch("bench-python")?);
    let wheel = build_wheel(&prefix.join("bin/python"), &root().join(FOLDER), "release", &scratch)?;
    let python = with_pytorch(&prefix, &wheel)?;
    let mut bench = shell::isolated_within(LIMIT_SECONDS, python);
    // Without a name server, PyTorch's store warns of every client.
    shell::run(bench.arg("xtask/peers/python_bench.py").args(&args.words).env("TORCH_CPP_LOG_LEVEL", "ERROR"))
}

fn build_wheel(python: &Path, source: &Path, profile: &str, folder: &Path) -> Result<PathBuf> {
    let mut build = pip(python, "wheel --no-deps --wheel-dir");
    shell::run(build.arg(folder).arg(source).env("MATURIN_PEP517_ARGS", format!("--profile {profile}")))?;
    only_file(folder)
}

/// Installs `source` in a new environment, and runs an example there, under the command that came with it.
fn run_example(folder: &Path, source: &Path) -> Result<()> {
    let python = venv(Path::new("python3"), folder, &[])?;
    shell::run(pip(&python, "install").arg(source).env("MATURIN_PEP517_ARGS", "--profile dev"))?;
    let mut job = shell::isolated_within(LIMIT_SECONDS, python.with_file_name("wireup"));
    job.args(["run", "-n", "3", "--"]).arg(&python).arg(root().join(FOLDER).join("examples/ring.py"));
    shell::run(job.current_dir(folder))
}

/// A Python that has the PyTorch of `prefix`, the tools of the tests, and `wheel`.
fn with_pytorch(prefix: &Path, wheel: &Path) -> Result<PathBuf> {
    let folder = shell::target_dir().join("python-tests");
    let python = venv(&prefix.join("bin/python"), &folder, &["--system-site-packages"])?;
    let mut install = pip(&python, "install --only-binary :all: --constraint");
    shell::run(install.args([REQUIREMENTS, "expecttest", "pytest"]).arg(wheel))?;
    Ok(python)
}

/// Makes a new virtual environment, and gives its Python.
pub fn venv(base: &Path, folder: &Path, options: &[&str]) -> Result<PathBuf> {
    shell::run(shell::command(base).args(["-m", "venv", "--clear"]).args(options).arg(folder))?;
    Ok(folder.join("bin/python"))
}

/// What it builds shares the workspace's compiled dependencies.
pub fn pip(python: &Path, words: &str) -> Command {
    let mut pip = shell::command(python);
    pip.args(["-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]).args(words.split(' '));
    pip.env("CARGO_TARGET_DIR", shell::target_dir()).env("CARGO_INCREMENTAL", "0");
    pip
}

fn only_file(folder: &Path) -> Result<PathBuf> {
    let [file] = <[PathBuf; 1]>::try_from(shell::files_in(folder)?).ok().context("expected one file")?;
    Ok(fs::canonicalize(file)?)
}
