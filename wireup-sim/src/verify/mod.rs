//! Model checking of the production state machines, with stateright. `docs/protocol.md` gives the bounds.

mod barriers;
mod invariant;
mod joiner;
mod models;
mod process;
mod program;
#[cfg(wireup_faults)]
mod races;
mod scenario;
mod stack;
#[cfg(test)]
mod tests;
mod trace;
mod wire;
mod world;

use std::sync::Mutex;
use std::time::Instant;

use stateright::{Checker, Expectation, HasDiscoveries, Model};

use self::barriers::Barriers;
use self::invariant::Breach;
use self::scenario::Scenario;
use self::world::Explorer;

/// The most ranks of a model in which each is a whole `Job`.
const MAX_RANKS: u32 = 4;

/// Which models to explore.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Explore only the models whose names contain one of these words.
    only: Vec<String>,
    /// Put each of the five races back in turn, and show how it is caught. Needs a build with `--cfg wireup_faults`.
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

enum Failure {
    /// With a run that leads to it.
    Breach(Breach, String),
    Other(String),
}

/// How many states were seen, and what was found.
type Explored = (usize, Result<(), Failure>);
type Task = Box<dyn FnOnce(usize) -> Explored + Send>;

/// Searches breadth first. `explain` tells of a run that breaks the property of that name.
fn check<M>(model: M, max_steps: usize, explain: impl Fn(&M, &str, M::State, Vec<M::Action>) -> Failure) -> Explored
where
    M: Model<State: std::hash::Hash + Clone + Send + Sync + PartialEq, Action: Clone + PartialEq>
        + Send
        + Sync
        + 'static,
{
    let properties = model.properties();
    let options = model.checker().finish_when(HasDiscoveries::AnyFailures).target_state_count(max_steps);
    let checker = options.spawn_bfs().join();
    let mut found = checker.discoveries();
    let (always, sometimes): (Vec<_>, Vec<_>) =
        properties.iter().partition(|property| matches!(property.expectation, Expectation::Always));
    let outcome = if let Some((name, run)) = always.iter().find_map(|property| found.remove_entry(property.name)) {
        Err(explain(checker.model(), name, run.last_state().clone(), run.into_actions()))
    } else if checker.state_count() >= max_steps {
        Err(Failure::Other(format!("it is not exhausted after {max_steps} steps")))
    } else if let Some(property) = sometimes.iter().find(|property| !found.contains_key(property.name)) {
        Err(Failure::Other(format!("it never happens that {}", property.name)))
    } else {
        Ok(())
    };
    (checker.unique_state_count(), outcome)
}

fn explore(scenario: Scenario, max_steps: usize) -> Explored {
    let explorer = Explorer::new(scenario);
    let table = explorer.table.clone();
    let (states, outcome) = check(explorer, max_steps, |model, _, world, actions| {
        let actions: Vec<_> = actions.into_iter().map(|action| action.0).collect();
        let breach = world.breach.as_deref().expect("only a breach fails a property").clone();
        Failure::Breach(breach, trace::tell(model, &actions))
    });
    match outcome {
        Ok(()) | Err(Failure::Other(_)) if table.lock().unwrap().is_full() => {
            (states, Err(Failure::Other("it is not exhausted: its processes have too many states to keep".into())))
        }
        outcome => (states, outcome),
    }
}

fn explore_barriers(size: u32, max_steps: usize) -> Explored {
    check(Barriers { size, rounds: 3 }, max_steps, |_, name, _, actions| Failure::Other(format!("{name}: {actions:?}")))
}
