//! `wireup check`, with no setting of its own, under the real launchers.

#[path = "../common/mod.rs"]
mod common;
mod environment;
mod groups;
mod mpi;
mod slow;
mod slurm;
mod torchrun;

use serde_json::{Value, json};

use crate::common::{Finished, WIREUP};

/// Long enough for the ranks that do start to meet on a loaded machine, and short enough to wait for.
const DEADLINE: &str = "6s";

/// A shell command that runs `wireup check`, except on the rank `absent`, which the launcher gives in `variable`.
fn check_without(variable: &str, absent: u32) -> String {
    // It exits 0, since some launchers end all ranks when the first fails.
    format!("test ${variable} = {absent} || WIREUP_TIMEOUT={DEADLINE} {WIREUP} check --json; exit 0")
}

/// Asserts that `lines` are those of one whole, fully linked job under `launcher`.
#[track_caller]
fn assert_wired(lines: &[Value], size: usize, launcher: &str) {
    assert_eq!(lines.len(), size, "{lines:?}");
    for (rank, line) in lines.iter().enumerate() {
        let seen = json!([line["rank"], line["size"], line["ok"], line["launcher"]]);
        assert_eq!(seen, json!([rank, size, true, launcher]), "{line}");
        let linked = |peer: usize| line["links"].as_array().unwrap().iter().any(|link| link["peer"] == peer);
        assert!((0..size).all(|peer| linked(peer) == (peer != rank)), "{line}");
    }
}

/// Asserts that the launcher succeeded, and so did `times` jobs of `size` ranks, one after another.
#[track_caller]
fn assert_passed(finished: Finished, times: usize, size: usize, launcher: &str) {
    let lines = finished.expect(0).json_lines();
    assert_eq!(lines.len(), times * size, "{lines:?}");
    for time in 0..times {
        assert_wired(&lines.iter().skip(time).step_by(times).cloned().collect::<Vec<_>>(), size, launcher);
    }
}

/// Asserts that all ranks but `absent` blamed it and no other, and said `text`.
#[track_caller]
fn assert_named(finished: Finished, size: usize, absent: u32, text: &str) {
    let lines = finished.json_lines();
    assert_eq!(lines.len(), size - 1, "{finished:?}");
    for line in lines {
        assert_eq!(json!([line["ok"], line["blamed"]]), json!([false, [absent]]), "{line}");
        assert!(line["error"].as_str().unwrap().contains(text), "no {text:?} in {line}");
    }
}
