//! Model checking of the production state machines.

/// Which models to explore.
#[derive(Debug, clap::Args)]
pub struct Args {}

/// Explores the models.
pub fn run(_: &Args) -> Result<(), String> {
    Err("there are no models".into())
}
