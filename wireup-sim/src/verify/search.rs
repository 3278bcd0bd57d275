//! Searches one model to exhaustion.

use stateright::{Checker, Expectation, HasDiscoveries, Model};

use super::agreements::{Agreements, WEAKENED};
use super::barriers::Barriers;
use super::explorer::Explorer;
use super::scenario::Scenario;
use super::trace;
use crate::oracle::invariant::{Breach, Invariant};

pub enum Failure {
    /// With a run that leads to it.
    Breach(Breach, String),
    Other(String),
}

/// How many states were seen, and what was found.
pub type Explored = (usize, Result<(), Failure>);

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

pub fn explore(scenario: Scenario, max_steps: usize) -> Explored {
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

pub fn explore_agreement(model: Agreements, max_steps: usize) -> Explored {
    check(model.search(), max_steps, |_, name, _, actions| {
        Failure::Other(format!("{name}: {:?}", actions.into_iter().map(|action| action.0).collect::<Vec<_>>()))
    })
}

/// Demands that the checker breaks I14 once the quorum is weakened.
pub fn find_second_successor(max_steps: usize) -> Explored {
    match explore_agreement(WEAKENED, max_steps) {
        (states, Err(Failure::Other(why))) if why.starts_with(Invariant::I14.name()) => (states, Ok(())),
        (states, Ok(())) => (states, Err(Failure::Other("no second successor was found".into()))),
        other => other,
    }
}

pub fn explore_barriers(size: u32, max_steps: usize) -> Explored {
    check(Barriers { size, rounds: 3 }, max_steps, |_, name, _, actions| Failure::Other(format!("{name}: {actions:?}")))
}
