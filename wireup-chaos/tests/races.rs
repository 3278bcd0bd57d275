//! Races that are too narrow to stage, and that only many jobs find.

use std::process::Command;

#[track_caller]
fn soak(args: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_wireup-chaos")).args(args.split(' ')).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{stdout}{stderr}");
}

#[test]
fn resets_during_close_make_no_rank_dead() {
    soak("--fault resets --stage close --trials 100 --lanes 4");
}

/// A test beside `Plan` holds this seed to that meaning.
#[test]
fn a_rank_that_runs_out_of_descriptors_as_an_isolating_group_forms_fails_alone() {
    soak("--seed 2754 --repeat --trials 6 --lanes 6");
}
