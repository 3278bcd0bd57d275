//! The real launchers are tested through the command line; these are the cases that they cannot be made to produce.

mod detection;
mod failures;
mod parsers;
mod pmix;
mod rdma;
mod settings;

use proptest::test_runner::{Config, RngSeed};
use wireup_core::{Error, ErrorKind};

use crate::environment::Environment;
use crate::settings::Settings;

/// Reads `NAME=value` pairs that are separated by `|`.
fn read(variables: &str) -> Result<Settings, Error> {
    Settings::read(&environment(variables))
}

fn environment(variables: &str) -> Environment {
    Environment::new(variables.split('|').filter_map(|pair| pair.split_once('=')))
}

#[track_caller]
fn refusal(variables: &str) -> String {
    let error = read(variables).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Settings, "{error}");
    error.to_string()
}

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
