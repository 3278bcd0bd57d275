//! Programs and libraries from conda-forge, for the versions that Debian does not have.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell;

/// The prefix of the cached environment `name`, made from `specs` (such as `ucx=1.18.0`) on first use.
///
/// An error means that conda-forge cannot be had here. Call this outside any namespace.
pub fn env(name: &str, specs: &[&str]) -> Result<PathBuf> {
    let prefix = shell::cache_dir().join("conda").join(name);
    // Written last, so that an interrupted download is not taken for an environment.
    let stamp = prefix.join("wireup-specs");
    if fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == specs.join(" ")) {
        return Ok(prefix);
    }
    let program = ["micromamba", "mamba", "conda"].into_iter().find_map(shell::which);
    let program = program.context("none of micromamba, mamba and conda is installed")?;
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    println!("fetching {} from conda-forge into {}", specs.join(" "), prefix.display());
    shell::output(shell::command(program).args(["create", "-yq", "-c", "conda-forge", "-p"]).arg(&prefix).args(specs))?;
    fs::write(stamp, specs.join(" "))?;
    Ok(prefix)
}

/// The prefix of an environment with PyTorch.
pub fn torch() -> Result<PathBuf> {
    env("torch", &["pytorch-cpu"])
}
