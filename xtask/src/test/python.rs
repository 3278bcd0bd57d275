//! Lints and type-checks the Python in the repository, with tools from PyPI that live in the target directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::debian::Packages;
use crate::report::all;
use crate::shell::{self, root};

pub const PACKAGES: Packages = &["git", "python3-venv"];

const REQUIREMENTS: &str = "xtask/requirements.txt";

fn venv() -> PathBuf {
    shell::target_dir().join("python-tools")
}

/// A copy of the requirements. It is written last, so that an interrupted installation is not taken for one.
fn stamp() -> PathBuf {
    venv().join("wireup-requirements")
}

pub fn are_tools_installed() -> bool {
    let wanted = fs::read(root().join(REQUIREMENTS)).ok();
    venv().join("bin/python").exists() && fs::read(stamp()).is_ok_and(|installed| Some(installed) == wanted)
}

pub fn install_tools() -> Result<()> {
    if !are_tools_installed() {
        shell::run(shell::command("python3").args(["-m", "venv", "--clear"]).arg(venv()))?;
        shell::run(tool("pip install --quiet --only-binary :all: --requirement").arg(REQUIREMENTS))?;
        fs::copy(root().join(REQUIREMENTS), stamp())?;
    }
    Ok(())
}

pub fn ruff() -> Result<()> {
    let files = files()?;
    all(["ruff check --no-cache", "ruff format --no-cache --check"].map(|words| shell::run(tool(words).args(&files))))
}

pub fn mypy() -> Result<()> {
    // These pass wrong types on purpose, and import what is not installed here.
    let files = files()?.into_iter().filter(|file| !file.starts_with("bindings/python/tests"));
    shell::run(tool("mypy --cache-dir").arg(venv().join("mypy-cache")).args(files))
}

fn tool(words: &str) -> Command {
    let mut python = shell::command(venv().join("bin/python"));
    python.arg("-m").args(words.split(' '));
    python
}

/// The Python files that git does not ignore.
fn files() -> Result<Vec<PathBuf>> {
    let listed = shell::output(shell::command("git").args(["ls-files", "-z", "-co", "--exclude-standard"]))?;
    let is_wanted = |path: &PathBuf| fs::read_to_string(root().join(path)).is_ok_and(|text| is_python(path, &text));
    let files: Vec<_> = listed.split_terminator('\0').map(PathBuf::from).filter(is_wanted).collect();
    ensure!(!files.is_empty(), "git lists no Python file");
    Ok(files)
}

fn is_python(path: &Path, text: &str) -> bool {
    path.extension().is_some_and(|extension| extension == "py" || extension == "pyi")
        || text.lines().next().is_some_and(|line| line.starts_with("#!/") && line.contains("python"))
}

#[test]
fn python_is_known_by_its_extension_or_its_first_line() {
    assert!(is_python(Path::new("a/peer.py"), ""));
    assert!(is_python(Path::new("scripts/plot"), "#!/usr/bin/env python3\n"));
    assert!(!is_python(Path::new("scripts/hosts"), "#!/bin/sh\npython3 a.py\n"));
}
