//! The invariants, and the checks of them that need more than one process. Each program checks its own results.

use std::fmt;

use wireup_core::{ErrorKind, Rank};

use super::process::{Activity, Table, View};
use super::scenario::{Fault, Scenario};
use super::world::{Life, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Invariant {
    I1,
    I2,
    I3,
    I4,
    I5,
    I6,
    I7,
    I8,
    I9,
    I10,
}

impl Invariant {
    pub fn name(self) -> &'static str {
        match self {
            Invariant::I1 => "I1, ready means proven",
            Invariant::I2 => "I2, nobody is stranded",
            Invariant::I3 => "I3, peers are whole",
            Invariant::I4 => "I4, rosters are complete",
            Invariant::I5 => "I5, sent means owned",
            Invariant::I6 => "I6, early sends wait",
            Invariant::I7 => "I7, one link for each connection and rail",
            Invariant::I8 => "I8, barriers hold",
            Invariant::I9 => "I9, no silent wait",
            Invariant::I10 => "I10, clean exit",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Breach {
    pub invariant: Invariant,
    pub what: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.invariant.name(), self.what)
    }
}

fn breach(invariant: Invariant, what: String) -> Result<(), Breach> {
    Err(Breach { invariant, what })
}

fn views<'a>(world: &'a World, table: &'a Table) -> impl Iterator<Item = (usize, &'a View)> + Clone {
    world.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, &table.local(node.local?).view)))
}

/// What must hold in every state.
pub fn check_always(scenario: &Scenario, world: &World, table: &Table) -> Result<(), Breach> {
    let (all, name) = (views(world, table), |index: usize| &scenario.cast[index].name);
    for (index, view) in all.clone() {
        let who = name(index);
        if let Some(own) = &view.breach {
            return breach(own.invariant, format!("{who}: {}", own.what));
        }
        if view.lost_a_rail && world.faults == 0 && world.delays == 0 && scenario.keeps_rails {
            return breach(Invariant::I3, format!("{who} loses a rail, although nothing has failed"));
        }
        if let Some((rank, roster)) = view.joined {
            let clashes = |other: (u32, u64)| other.0 == rank || other.1 != roster;
            if let Some((other, _)) = all.clone().find(|other| other.0 != index && other.1.joined.is_some_and(clashes))
            {
                return breach(Invariant::I4, format!("{who} and {} share a rank, or differ in roster", name(other)));
            }
        }
        if view.passed > 0
            && let Some((other, _)) = all.clone().find(|other| other.1.entered < view.passed)
        {
            return breach(Invariant::I8, format!("{who} has left a barrier that {} has not entered", name(other)));
        }
        check_error(scenario, world, who, view)?;
    }
    Ok(())
}

/// An error needs a cause, and may blame only the ranks that are one.
fn check_error(scenario: &Scenario, world: &World, who: &str, view: &View) -> Result<(), Breach> {
    let Some(error) = &view.error else { return Ok(()) };
    // No protocol can acknowledge its own last message. If that is lost, a close cannot know that all was delivered,
    // and says so. That it was delivered is still demanded of the receiver's program.
    let exited = |rank: Rank| world.nodes[rank.index()].life == Life::Exited;
    let unsure = view.failed_in_close
        && world.faults > 0
        && scenario.faults.iter().any(|fault| matches!(fault, Fault::Reset | Fault::Cut));
    if unsure && (error.kind() == ErrorKind::PeerLeft || error.blamed().iter().all(exited)) {
        return Ok(());
    }
    let struck = world.nodes.iter().map(|node| matches!(node.life, Life::Killed | Life::Frozen));
    let culprits: Vec<_> = scenario.cast.iter().zip(struck).filter(|(role, struck)| *struck || role.culprit).collect();
    if culprits.is_empty() {
        return breach(scenario.about, format!("{who} fails, although every process is well: {error}"));
    }
    let guilty = |rank: Rank| culprits.iter().any(|(role, _)| role.rank.is_none_or(|own| own == rank.0));
    // A refusal is this process's own fault, and an endpoint has no rank.
    let nameless = error.kind() == ErrorKind::Refused || culprits.iter().all(|(role, _)| role.rank.is_none());
    if !error.blamed().iter().all(guilty) || (error.blamed().is_empty() && !nameless) {
        return breach(Invariant::I9, format!("{who} blames [{}], which is not the cause: {error}", error.blamed()));
    }
    Ok(())
}

/// The first process that still waits for something.
pub fn waiter(world: &World, table: &Table) -> Option<usize> {
    world.nodes.iter().position(|node| match (node.life, node.local) {
        (Life::Running, Some(local)) => table.local(local).view.activity != Activity::Finished,
        _ => false,
    })
}

/// What must hold where a run ends: nothing is on its way, and either nobody waits or the model's time is up.
pub fn check_end(scenario: &Scenario, world: &World, table: &Table) -> Result<(), Breach> {
    let stopped = world.nodes.iter().position(|node| node.life == Life::Stopped);
    if let Some(index) = waiter(world, table) {
        let (who, within) = (&scenario.cast[index].name, scenario.within);
        return match stopped.map(|other| &scenario.cast[other].name) {
            Some(other) => breach(Invariant::I2, format!("{who} waits for {other}, which has stopped polling")),
            None => breach(Invariant::I9, format!("{who} has neither finished nor failed within {within:?}")),
        };
    }
    let polled = |owner: Option<u8>| owner.is_some_and(|owner| world.nodes[usize::from(owner)].life == Life::Running);
    let live = world.links.iter().filter(|link| link.owners.into_iter().all(polled) && !world.is_cut(link.end));
    let mut pairs: Vec<_> =
        live.map(|link| (link.owners.iter().min(), link.owners.iter().max(), link.end.rail)).collect();
    pairs.sort_unstable();
    match pairs.windows(2).find(|two| two[0] == two[1]) {
        Some(two) => breach(Invariant::I7, format!("two links stay between one pair on rail {}", two[0].2)),
        None => Ok(()),
    }
}
