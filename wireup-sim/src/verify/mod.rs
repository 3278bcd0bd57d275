//! Model checking of the production state machines, with stateright. `docs/protocol.md` gives the bounds.

mod agent;
mod agreements;
mod barriers;
mod call;
mod checks;
mod explorer;
mod joiner;
mod message;
mod models;
mod packet;
mod process;
mod program;
#[cfg(wireup_faults)]
mod races;
mod scenario;
mod search;
mod stack;
#[cfg(test)]
mod tests;
mod trace;
mod view;
mod wire;
mod world;

use std::sync::Mutex;
use std::time::Instant;

use self::search::{Explored, Failure, explore, explore_agreement, explore_barriers, find_second_successor};

type Task = Box<dyn FnOnce(usize) -> Explored + Send>;

/// Which models to explore.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Explore only the models whose names contain one of these words.
    only: Vec<String>,
    /// Put each known race back in turn, and show how it is caught. Needs a build with `--cfg wireup_faults`.
    #[arg(long, conflicts_with = "only")]
    races: bool,
    /// Fail a model that has not been exhausted after so many steps.
    #[arg(long, default_value_t = 20_000_000)]
    max_steps: usize,
}

/// Explores the models. It is an error if one breaks an invariant, or is not exhausted.
pub fn run(args: &Args) -> Result<(), String> {
    if args.races {
        #[cfg(wireup_faults)]
        return races::run(args.max_steps);
        #[cfg(not(wireup_faults))]
        return Err("this build has no faulty variants; run `cargo xtask verify`".into());
    }
    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|word| name.contains(word));
    let mut tasks: Vec<(String, String, Task)> = Vec::new();
    for scenario in models::all() {
        let (name, bounds) = (scenario.name.into(), scenario.bounds());
        tasks.push((name, bounds, Box::new(|max_steps| explore(scenario, max_steps))));
    }
    for size in 1..=5 {
        let task = Box::new(move |max_steps| explore_barriers(size, max_steps));
        tasks.push((format!("barrier/{size}-ranks"), "3 barriers, every order".into(), task));
    }
    for (name, model) in agreements::models() {
        tasks.push((name.into(), model.bounds(), Box::new(move |max_steps| explore_agreement(model, max_steps))));
    }
    tasks.push(("agreement/weakened".into(), "must find a second successor".into(), Box::new(find_second_successor)));
    tasks.retain(|task| chosen(&task.0));
    if tasks.is_empty() {
        return Err(format!("no model's name contains any of {:?}", args.only));
    }

    println!("{:28} {:>9} {:>7}  bounds", "model", "states", "seconds");
    let (count, queue, results) = (tasks.len(), Mutex::new(tasks.into_iter()), Mutex::new((0, Vec::new())));
    let work = || {
        while let Some((name, bounds, task)) = { queue.lock().unwrap().next() } {
            let start = Instant::now();
            let (states, outcome) = task(args.max_steps);
            let mut results = results.lock().unwrap();
            println!("{name:28} {states:9} {:7.1}  {bounds}", start.elapsed().as_secs_f64());
            results.0 += states;
            match outcome {
                Ok(()) => continue,
                Err(Failure::Breach(breach, trace)) => println!("{trace}  FAILED {breach}\n"),
                Err(Failure::Other(why)) => println!("  FAILED: {why}\n"),
            }
            results.1.push(name);
        }
    };
    // Each thread holds one model's states in memory.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    match results.into_inner().unwrap() {
        (states, failed) if failed.is_empty() => {
            println!("{count} models explored to exhaustion: {states} states, and no invariant broken");
            Ok(())
        }
        (_, failed) => Err(format!("{} of {count} models failed: {}", failed.len(), failed.join(", "))),
    }
}
