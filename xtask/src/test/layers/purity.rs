//! Keeps clocks, threads, sockets, files and randomness out of the pure crates, by the list in their `clippy.toml`.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell;

/// The first has the list, and the others link to it.
const PURE: [&str; 5] = ["wireup-core", "wireup-barrier", "wireup-blocks", "wireup-collective", "wireup-job"];

/// Forbidden, so that only tests, benchmarks and examples can allow themselves an exception.
const LINTS: [&str; 3] = ["-Fclippy::disallowed_methods", "-Fclippy::disallowed_types", "-Fclippy::disallowed_macros"];

pub fn check() -> Result<()> {
    let list = |name: &str| fs::read_to_string(shell::root().join(name).join("clippy.toml")).ok();
    let mut clippy = shell::cargo("clippy --lib --all-features --keep-going");
    for name in PURE {
        ensure!(list(name).is_some() && list(name) == list(PURE[0]), "{name} needs the clippy.toml of {}", PURE[0]);
        clippy.args(["--package", name]);
    }
    shell::run(clippy.arg("--").args(LINTS))
}

#[test]
fn each_kind_of_impurity_is_refused_and_cannot_be_allowed() {
    let folder = tempfile::tempdir().unwrap();
    let lint = |code: &str| {
        let file = folder.path().join("planted.rs");
        fs::write(&file, format!("pub fn planted() {{ {code}; }}")).unwrap();
        let mut clippy = shell::command("clippy-driver");
        clippy.args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--out-dir"]).arg(folder.path());
        clippy.arg(file).args(LINTS).env("CLIPPY_CONF_DIR", shell::root().join(PURE[0]));
        let output = clippy.output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    // A misspelt entry of the list would draw a warning here.
    assert_eq!(lint("_ = std::time::Duration::from_secs(1)"), (true, String::new()));
    for code in [
        "_ = std::time::Instant::now()",
        "_ = std::time::UNIX_EPOCH.elapsed()",
        "_ = std::thread::spawn(|| ())",
        "std::thread::sleep(Default::default())",
        "_ = std::net::UdpSocket::bind(\"\")",
        "_ = std::fs::read(\"\")",
        "_ = std::env::var(\"\")",
        "_ = std::process::id()",
        "_ = std::collections::HashMap::<u8, u8>::new()",
        "_ = std::hash::RandomState::new()",
        "eprintln!()",
        "#[allow(clippy::disallowed_methods)] let _ = std::process::id()",
    ] {
        let (passed, printed) = lint(code);
        assert!(!passed && printed.contains("disallowed"), "{code}: {printed}");
    }
}
