//! The launcher tests that need PyTorch. The step `python` runs them, and `cargo xtask torchrun` runs them alone.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::build::{self, Artifacts};
use crate::{conda, shell};

/// What the names of these tests have in common.
pub const TESTS: &str = "torchrun::";
const PROGRAM: &str = "WIREUP_TEST_TORCHRUN";

pub fn run() -> Result<()> {
    shell::require_namespaces()?;
    let torchrun = match env::var_os(PROGRAM) {
        Some(path) => PathBuf::from(path),
        None => conda::torch().with_context(|| format!("cannot get PyTorch; set {PROGRAM}"))?.join("bin/torchrun"),
    };
    let built = build::artifacts(&mut shell::cargo("test --no-run --package wireup-cli --test launchers"))?;
    tests(&built, &torchrun)
}

pub fn tests(built: &Artifacts, torchrun: &Path) -> Result<()> {
    let mut tests = shell::isolated(built.test("wireup-cli", "launchers")?);
    shell::run(tests.args(["--ignored", TESTS]).env(PROGRAM, torchrun))
}
