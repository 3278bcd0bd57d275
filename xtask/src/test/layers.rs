//! Holds the direction of dependencies that `docs/architecture.md` describes.

use anyhow::{Result, ensure};

use super::metadata;
use crate::shell;

/// Each crate, and the crates of ours that it may use.
const LAYERS: &[(&str, &[&str])] = &[
    ("wireup-core", &[]),
    ("wireup-barrier", &[]),
    ("wireup-tcp", &["wireup-core"]),
    ("wireup-verbs", &["wireup-core"]),
    ("wireup-ucx", &["wireup-core"]),
    ("wireup-sim", &["wireup-core", "wireup-barrier"]),
    ("wireup-group", &["wireup-core", "wireup-barrier", "wireup-tcp", "wireup-verbs", "wireup-ucx"]),
    ("wireup-cli", &["wireup-core", "wireup-barrier", "wireup-tcp", "wireup-verbs", "wireup-ucx", "wireup-group"]),
];

/// Sockets, threads and randomness.
const IMPURE: &[&str] = &["crossbeam-channel", "getrandom", "mio", "nix", "rand", "rustix", "socket2", "tokio"];

/// Builds, and what they must not contain at any depth.
const KEPT_OUT: &[(&str, &[&str])] = &[
    ("--package wireup-core --all-features", IMPURE),
    ("--package wireup-barrier --all-features", IMPURE),
    // A default build needs Rust alone.
    ("--package wireup-cli", &["bindgen", "cc", "cmake", "pkg-config", "wireup-ucx", "wireup-verbs"]),
    ("--package wireup-cli --features ucx-system", &["bindgen", "ucx1-sys"]),
    ("--package wireup-group --all-features", &["async-std", "smol", "tokio"]),
];

pub fn check() -> Result<()> {
    let mut problems = Vec::new();
    for package in metadata::published()? {
        problems.extend(upward_edges(&package.name, &package.dependencies));
    }
    for (build, banned) in KEPT_OUT {
        let tree = shell::output(&mut shell::cargo(&format!("tree --edges no-dev --prefix none {build}")))?;
        let found = banned.iter().filter(|name| tree.lines().any(|line| line.split(' ').next() == Some(name)));
        problems.extend(found.map(|name| format!("`cargo build {build}` must not need {name}")));
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

fn upward_edges(name: &str, dependencies: &[String]) -> Vec<String> {
    let Some((_, allowed)) = LAYERS.iter().find(|(layer, _)| *layer == name) else {
        return vec![format!("{name} has no place in LAYERS of {}", file!())];
    };
    let wrong = dependencies.iter().filter(|it| it.starts_with("wireup-") && !allowed.contains(&it.as_str()));
    wrong.map(|dependency| format!("{name} must not depend on {dependency}")).collect()
}

#[test]
fn a_transport_may_use_core_alone() {
    let dependencies = ["libc", "wireup-core", "wireup-tcp"].map(String::from);
    assert_eq!(upward_edges("wireup-verbs", &dependencies), ["wireup-verbs must not depend on wireup-tcp"]);
    assert!(upward_edges("wireup-group", &dependencies).is_empty());
    assert_eq!(upward_edges("wireup-new", &[]).len(), 1);
}
