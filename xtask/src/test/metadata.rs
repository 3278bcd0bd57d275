//! What `cargo metadata` says of the workspace's own packages.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

const UNREADABLE: &str = "cannot read what `cargo metadata` printed";

pub struct Package {
    pub name: String,
    pub version: String,
    /// All but `default`.
    pub features: Vec<String>,
    /// Those that a user of the package gets too: not the ones for its tests.
    pub dependencies: Vec<String>,
    pub is_library: bool,
    /// The fields of the manifest that a registry shows, and that are not set.
    pub unset: Vec<&'static str>,
}

/// A library, binary, example, benchmark or build script.
pub struct Target {
    pub name: String,
    /// From the top of the checkout.
    pub root_file: PathBuf,
}

/// The packages that are meant for a registry.
pub fn published() -> Result<Vec<Package>> {
    let metadata = read()?;
    let packages = list(&metadata["packages"]).filter(|package| package["publish"].is_null());
    packages.map(|json| package(json).context(UNREADABLE)).collect()
}

/// The targets of every package, published or not, apart from tests.
pub fn targets() -> Result<Vec<Target>> {
    let metadata = read()?;
    let target = |json: &Value| {
        let file = Path::new(json["src_path"].as_str()?);
        let root_file = file.strip_prefix(shell::root()).unwrap_or(file).to_owned();
        Some(Target { name: json["name"].as_str()?.to_owned(), root_file })
    };
    let all = list(&metadata["packages"]).flat_map(|package| list(&package["targets"]));
    all.filter(|json| json["kind"][0] != "test").map(|json| target(json).context(UNREADABLE)).collect()
}

fn read() -> Result<Value> {
    Ok(serde_json::from_str(&shell::output(&mut shell::cargo("metadata --format-version 1 --no-deps"))?)?)
}

fn package(json: &Value) -> Option<Package> {
    let name = |json: &Value| json["name"].as_str().map(str::to_owned);
    let is_unset = |field: &&str| json[field].is_null() || json[field].as_array().is_some_and(Vec::is_empty);
    let shown = ["description", "license", "readme", "keywords", "categories", "rust_version"];
    Some(Package {
        name: name(json)?,
        version: json["version"].as_str()?.to_owned(),
        features: json["features"].as_object()?.keys().filter(|feature| *feature != "default").cloned().collect(),
        dependencies: list(&json["dependencies"]).filter(|it| it["kind"] != "dev").filter_map(name).collect(),
        is_library: list(&json["targets"]).any(|target| target["kind"][0] == "lib"),
        unset: shown.into_iter().filter(is_unset).collect(),
    })
}

fn list(json: &Value) -> impl Iterator<Item = &Value> {
    json.as_array().into_iter().flatten()
}
