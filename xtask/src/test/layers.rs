//! Holds the shape that `docs/architecture.md` describes: who may use whom, among crates and among modules.

mod circles;
mod purity;
mod ranks;
mod resolve;
mod source;

use std::fs;

use anyhow::{Result, ensure};

use super::metadata;
use crate::report::all;
use crate::shell;

/// Each crate, and the crates of ours that it may use, without their `wireup-`.
const LAYERS: &[(&str, &[&str])] = &[
    ("memory", &[]),
    ("core", &["memory"]),
    ("barrier", &[]),
    ("collective", &[]),
    ("os", &["core"]),
    ("tcp", &["core", "os"]),
    ("shm", &["core", "os"]),
    ("verbs", &["core", "os"]),
    ("ucx", &["core", "os"]),
    ("job", &["core", "barrier", "collective"]),
    ("launch", &["core", "os"]),
    ("blocks", &["core"]),
    ("secure", &["core"]),
    ("sim", &["core", "barrier", "blocks", "collective", "job"]),
    ("runtime", &["core", "os", "tcp", "shm", "verbs", "ucx", "secure", "launch"]),
    ("agent", &["memory", "core", "os", "blocks", "launch", "runtime"]),
    ("group", &["core", "barrier", "collective", "os", "tcp", "job", "launch", "runtime"]),
    ("cli", &["core", "barrier", "os", "tcp", "shm", "verbs", "ucx", "group", "agent"]),
];

/// Sockets, threads and randomness.
const IMPURE: &[&str] = &["crossbeam-channel", "getrandom", "mio", "nix", "rand", "rustix", "socket2", "tokio"];

/// Builds, and what they must not contain at any depth.
const KEPT_OUT: &[(&str, &[&str])] = &[
    ("--package wireup-core --all-features", IMPURE),
    ("--package wireup-barrier --all-features", IMPURE),
    ("--package wireup-collective --all-features", IMPURE),
    ("--package wireup-blocks --all-features", IMPURE),
    ("--package wireup-job --all-features", IMPURE),
    // A default build needs Rust alone.
    ("--package wireup-cli", &["bindgen", "cc", "cmake", "pkg-config", "wireup-ucx", "wireup-verbs"]),
    ("--package wireup-cli --features ucx-system", &["bindgen", "ucx1-sys"]),
    ("--package wireup-group --all-features", &["async-std", "smol", "tokio"]),
];

pub fn check() -> Result<()> {
    all([crates(), modules(), purity::check()])
}

fn crates() -> Result<()> {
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

fn modules() -> Result<()> {
    let mut problems = Vec::new();
    for target in metadata::targets()? {
        let modules = source::load(&target.root_file, &|file| fs::read_to_string(shell::root().join(file)).ok())?;
        let circles = circles::find(&target.name, &modules);
        circles.through_parents.iter().for_each(|circle| println!("note: a circle of parent and children: {circle}"));
        problems.extend(circles.among_siblings);
        if target.name == "wireup_core" {
            problems.extend(ranks::named_in(&modules));
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

fn upward_edges(name: &str, dependencies: &[String]) -> Vec<String> {
    let Some((_, allowed)) = LAYERS.iter().find(|(layer, _)| name.strip_prefix("wireup-") == Some(layer)) else {
        return vec![format!("{name} has no place in LAYERS of {}", file!())];
    };
    let wrong = dependencies.iter().filter(|it| it.strip_prefix("wireup-").is_some_and(|it| !allowed.contains(&it)));
    wrong.map(|dependency| format!("{name} must not depend on {dependency}")).collect()
}

#[test]
fn a_transport_may_use_no_other() {
    let dependencies = ["libc", "wireup-core", "wireup-tcp"].map(String::from);
    assert_eq!(upward_edges("wireup-verbs", &dependencies), ["wireup-verbs must not depend on wireup-tcp"]);
    assert!(upward_edges("wireup-runtime", &dependencies).is_empty());
    assert_eq!(upward_edges("wireup-new", &[]).len(), 1);
}

#[test]
fn the_pure_job_stays_off_the_system_and_nothing_reaches_up() {
    for (name, dependency) in [("job", "os"), ("core", "os"), ("core", "job"), ("os", "tcp"), ("launch", "group")] {
        assert_eq!(upward_edges(&format!("wireup-{name}"), &[format!("wireup-{dependency}")]).len(), 1, "{name}");
    }
}

#[test]
fn each_layer_uses_only_those_listed_before_it() {
    for (index, (name, allowed)) in LAYERS.iter().enumerate() {
        assert!(allowed.iter().all(|used| LAYERS[..index].iter().any(|(lower, _)| lower == used)), "{name}");
    }
}
