//! What `cargo metadata` says of the workspace's own packages.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell;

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

/// The packages that are meant for a registry.
pub fn published() -> Result<Vec<Package>> {
    let text = shell::output(&mut shell::cargo("metadata --format-version 1 --no-deps"))?;
    let metadata: Value = serde_json::from_str(&text)?;
    let packages = list(&metadata["packages"]).filter(|package| package["publish"].is_null());
    packages.map(|json| package(json).context("cannot read what `cargo metadata` printed")).collect()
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
