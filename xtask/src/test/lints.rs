//! The checks that read code and run none of it.

use std::fs;

use anyhow::Result;

use super::metadata;
use crate::report::all;
use crate::shell::{self, cargo, root, run};

pub fn rustfmt() -> Result<()> {
    all(["fmt --all --check", "fmt --check --manifest-path fuzz/Cargo.toml"].map(|words| run(&mut cargo(words))))
}

pub fn shellcheck() -> Result<()> {
    let mut scripts = shell::files_in(&root().join("xtask/scripts"))?;
    scripts.extend(shell::files_in(&root().join("bindings/nccl/tests"))?);
    scripts.extend([".ci/run", "bindings/c/install", "deploy/drain-bad-nodes"].map(|script| root().join(script)));
    scripts.retain(|path| {
        fs::read_to_string(path).is_ok_and(|text| text.lines().next().is_some_and(|line| line.ends_with("sh")))
    });
    run(shell::command("shellcheck").args(scripts))
}

pub fn clippy() -> Result<()> {
    let everything = "clippy --workspace --all-targets --all-features --keep-going -- --deny warnings";
    let faulty_variants = "clippy --package wireup-sim --features tools -- --deny warnings --cfg wireup_faults";
    all([everything, faulty_variants].map(|words| run(&mut cargo(words))))
}

/// Each package by itself, with no feature and with each one alone: the whole workspace hides a missing `cfg`.
pub fn features() -> Result<()> {
    let mut results = Vec::new();
    for package in metadata::published()? {
        // wireup-ucx needs one of its two bindings.
        let none = (package.name != "wireup-ucx").then_some("");
        for feature in none.into_iter().chain(package.features.iter().map(String::as_str)) {
            let build = format!("--package {} --no-default-features --features={feature}", package.name);
            results.push(run(&mut cargo(&format!("clippy {build} -- --deny warnings"))));
        }
    }
    all(results)
}

pub fn rustdoc() -> Result<()> {
    let mut doc = cargo("doc --workspace --all-features --no-deps --keep-going");
    run(doc.env("RUSTDOCFLAGS", "--deny warnings"))
}
