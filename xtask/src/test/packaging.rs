//! Depends on wireup as a newcomer would: from outside the checkout, by its packages and by a git URL.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::metadata::{self, Package};
use crate::build::{self, Kind};
use crate::outside::{commit_working_tree, scratch};
use crate::report::all;
use crate::shell::{self, root};

const LIMIT_SECONDS: u32 = 120;

/// A project that depends on nothing but `crates`. Its source is an example of the last of them.
struct Project {
    example: &'static str,
    crates: &'static [&'static str],
    feature: Option<String>,
}

/// Packages every crate, builds the CLI from its package, and runs the projects against the others.
pub fn from_packages() -> Result<()> {
    let packages = metadata::published()?;
    // Cargo's own verification would compile every dependency again. The builds below do the same job.
    let mut package = shell::cargo("package --allow-dirty --no-verify");
    shell::run(package.args(packages.iter().flat_map(|package| ["--package", &package.name])))?;

    let scratch = scratch("package")?;
    let mut results = Vec::new();
    let mut patch = String::from("[patch.crates-io]\n");
    for Package { name, version, unset, .. } in &packages {
        let archive = shell::target_dir().join(format!("package/{name}-{version}.crate"));
        let folder = scratch.join(name);
        fs::create_dir(&folder)?;
        // Files get today's date: with the archive's fixed one, cargo would take an earlier build for current.
        shell::output(shell::command("tar").args(["--strip-components=1", "-xmf"]).arg(archive).current_dir(&folder))?;
        patch += &format!("{name} = {{ path = {folder:?} }}\n");
        results.push(is_complete(name, unset, &folder));
    }
    let members = packages.iter().map(|package| package.name.clone()).collect();
    let projects =
        write_workspace(&scratch, &packages, members, &format!("version = \"{}\"", packages[0].version), &patch)?;

    results.push(shell::run(&mut outside_cargo(&scratch, "check --package wireup-sim")));
    let cli = build::artifacts(&mut outside_cargo(&scratch, "build --package wireup-cli"))?;
    results.extend(projects.iter().map(|project| project.run(&scratch, cli.wireup()?)));
    all(results)
}

/// Installs the CLI from a git URL, and runs the projects against that URL.
pub fn from_git() -> Result<()> {
    let scratch = scratch("git")?;
    let url = commit_working_tree(&scratch.join("wireup.git"))?;
    let projects = write_workspace(&scratch, &metadata::published()?, Vec::new(), &format!("git = {url:?}"), "")?;

    // Optimising the whole program takes minutes on one core, and says nothing about where its source came from.
    let mut install = outside_cargo(&scratch, "install --debug --locked wireup-cli --root installed --git");
    shell::run(install.arg(url).arg("--target-dir").arg(shell::target_dir()))?;
    let wireup = scratch.join("installed/bin/wireup");
    shell::run(shell::isolated_within(LIMIT_SECONDS, &wireup).args(["check", "-n", "8"]).current_dir(&scratch))?;
    all(projects.iter().map(|project| project.run(&scratch, &wireup)))
}

fn is_complete(name: &str, unset: &[&str], folder: &Path) -> Result<()> {
    let absent = ["README.md", "LICENSE-MIT", "LICENSE-APACHE"].into_iter().filter(|file| !folder.join(file).is_file());
    let lacking: Vec<&str> = unset.iter().copied().chain(absent).collect();
    ensure!(lacking.is_empty(), "the package of {name} lacks {}", lacking.join(", "));
    Ok(())
}

/// Writes the projects, which take wireup's crates from `source`. They are built one at a time, so that each has
/// only its own features; they share a workspace, and our lock file and profiles, to reuse compiled dependencies.
fn write_workspace(
    scratch: &Path,
    packages: &[Package],
    mut members: Vec<String>,
    source: &str,
    patch: &str,
) -> Result<Vec<Project>> {
    let group = packages.iter().find(|package| package.name == "wireup-group").context("no wireup-group")?;
    let features = std::iter::once(None).chain(group.features.iter().cloned().map(Some));
    let mut projects = vec![
        Project { example: "endpoints", crates: &["wireup-core", "wireup-tcp"], feature: None },
        Project { example: "channels", crates: &["wireup-barrier"], feature: None },
    ];
    projects.extend(features.map(|feature| Project { example: "ring", crates: &["wireup-group"], feature }));
    for project in &projects {
        project.write(scratch, source)?;
        members.push(project.name());
    }
    let ours = fs::read_to_string(root().join("Cargo.toml"))?;
    let profiles = &ours[ours.find("[profile.").context("Cargo.toml has no profiles")?..];
    let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = {members:?}\n\n{patch}\n{profiles}");
    fs::write(scratch.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), scratch.join("Cargo.lock"))?;
    Ok(projects)
}

fn outside_cargo(scratch: &Path, words: &str) -> Command {
    let mut cargo = shell::cargo(words);
    cargo.current_dir(scratch).env("CARGO_TARGET_DIR", shell::target_dir()).env("CARGO_INCREMENTAL", "0");
    cargo
}

impl Project {
    fn name(&self) -> String {
        format!("outside-{}", [self.example].into_iter().chain(self.feature.as_deref()).collect::<Vec<_>>().join("-"))
    }

    fn write(&self, scratch: &Path, source: &str) -> Result<()> {
        let name = self.name();
        let mut manifest = format!("[package]\nname = {name:?}\nedition = \"2024\"\n\n[dependencies]\n");
        for dependency in self.crates {
            manifest += &format!("{dependency} = {{ {source}, features = {:?} }}\n", self.feature.as_slice());
        }
        manifest += "\n[lints.rust]\nwarnings = \"deny\"\n";
        let folder = scratch.join(name);
        fs::create_dir_all(folder.join("src"))?;
        let example = format!("{}/examples/{}.rs", self.crates[self.crates.len() - 1], self.example);
        fs::copy(root().join(&example), folder.join("src/main.rs")).context(example)?;
        Ok(fs::write(folder.join("Cargo.toml"), manifest)?)
    }

    fn run(&self, scratch: &Path, wireup: &Path) -> Result<()> {
        let name = self.name();
        let built = build::artifacts(&mut outside_cargo(scratch, &format!("build --package {name}")))?;
        let program = built.find(&name, Kind::Bin, &name)?;
        if self.crates != ["wireup-group"] {
            return shell::run(shell::isolated_within(LIMIT_SECONDS, program).current_dir(scratch));
        }
        // Verbs traffic needs a device, so that build runs over TCP here, and over verbs in `hw-test`.
        let transport = if self.feature.as_ref().is_some_and(|it| it.starts_with("ucx")) { "ucx" } else { "tcp" };
        let mut job = shell::isolated_within(LIMIT_SECONDS, wireup);
        job.args(["run", "-n", "3", "--"]).arg(program).env("WIREUP_TRANSPORT", transport);
        job.env("WIREUP_SHARED_MEMORY", if transport == "tcp" { "on" } else { "off" });
        shell::run(job.current_dir(scratch))
    }
}
