//! `cargo xtask torchrun`: the launcher tests that CI leaves out, because PyTorch is a large download.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{build, conda, shell};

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
    let mut tests = shell::isolated(built.test("wireup-cli", "launchers")?);
    shell::run(tests.args(["--ignored", TESTS]).env(PROGRAM, torchrun))
}
