//! Builds with cargo, and finds the executables that it made.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell;

/// One binary, example or test harness.
pub struct Executable {
    /// The folder of its package, such as `wireup-tcp`.
    pub package: String,
    /// The name of its target. For a library's unit tests that is the library's, such as `wireup_tcp`.
    pub name: String,
    pub kind: Kind,
    pub path: PathBuf,
    /// Where its package is.
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bin,
    Example,
    Test,
}

/// The executables of one build.
pub struct Artifacts(pub Vec<Executable>);

impl Artifacts {
    /// The `wireup` command. Every build puts it at the same path, so use it before starting another.
    pub fn wireup(&self) -> Result<&Path> {
        self.find("wireup-cli", Kind::Bin, "wireup")
    }

    pub fn test(&self, package: &str, name: &str) -> Result<&Path> {
        self.find(package, Kind::Test, name)
    }

    pub fn example(&self, package: &str, name: &str) -> Result<&Path> {
        self.find(package, Kind::Example, name)
    }

    pub fn find(&self, package: &str, kind: Kind, name: &str) -> Result<&Path> {
        let found = self.0.iter().find(|it| it.package == package && it.kind == kind && it.name == name);
        found.map(|it| it.path.as_path()).with_context(|| format!("cargo built no {kind:?} `{name}` in {package}"))
    }
}

/// Every binary, example and test, with every feature. `cargo xtask test` has built these already, so a step that
/// takes its executables from here compiles nothing.
pub fn workspace() -> Result<Artifacts> {
    artifacts(&mut shell::cargo("test --no-run --workspace --all-features"))
}

/// The `wireup` command as users build it.
pub fn release_cli() -> Result<Artifacts> {
    artifacts(&mut shell::cargo("build --release --package wireup-cli"))
}

/// Runs a `cargo build` or `cargo test --no-run` from [`shell::cargo`].
pub fn artifacts(cargo: &mut Command) -> Result<Artifacts> {
    let line = shell::describe(cargo);
    println!("$ {line}");
    let output = cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    let messages = String::from_utf8_lossy(&output.stdout);
    Ok(Artifacts(messages.lines().filter_map(|line| executable(&serde_json::from_str(line).ok()?)).collect()))
}

fn executable(message: &Value) -> Option<Executable> {
    let kind = match message["target"]["kind"][0].as_str()? {
        _ if message["profile"]["test"] == true => Kind::Test,
        "example" => Kind::Example,
        _ => Kind::Bin,
    };
    let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
    Some(Executable {
        folder: folder.into(),
        package: folder.file_name()?.to_str()?.to_owned(),
        name: message["target"]["name"].as_str()?.to_owned(),
        kind,
        path: message["executable"].as_str()?.into(),
    })
}
