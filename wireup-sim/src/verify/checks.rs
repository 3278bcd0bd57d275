//! The checks that need more than one process. Each program checks its own results.

use wireup_core::Rank;

use super::process::Table;
use super::scenario::{Goal, Scenario};
use super::view::{Activity, View};
use super::world::{Life, World};
use crate::oracle::blame::{Conduct, Suspect, check_blame};
use crate::oracle::collective::{check_agreement, check_conflict, is_at_odds};
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::*;

fn views<'a>(world: &'a World, table: &'a Table) -> impl Iterator<Item = (usize, &'a View)> + Clone {
    world.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, &table.local(node.local?).view)))
}

fn view_of<'a>(world: &World, table: &'a Table, index: usize) -> Option<&'a View> {
    Some(&table.local(world.nodes.get(index)?.local?).view)
}

/// What must hold in every state.
pub fn check_always(scenario: &Scenario, world: &World, table: &Table) -> Result<(), Breach> {
    views(world, table).try_for_each(|(index, view)| {
        let checked = check_process(scenario, world, table, index, view);
        checked.map_err(|breach| breach.invariant.broken(format!("{}: {}", scenario.cast[index].name, breach.what)))
    })
}

fn check_process(scenario: &Scenario, world: &World, table: &Table, index: usize, view: &View) -> Result<(), Breach> {
    view.breach.clone().map_or(Ok(()), Err)?;
    let is_calm = world.faults == 0 && world.delays == 0;
    I3.require(!(view.lost_a_rail && is_calm && scenario.keeps_rails), || "it loses a rail for no reason".into())?;
    for (peer, other) in views(world, table).filter(|other| other.0 != index) {
        let name = &scenario.cast[peer].name;
        let clashes = view.joined.zip(other.joined).is_some_and(|(a, b)| a.0 == b.0 || a.1 != b.1);
        I4.require(!clashes, || format!("it shares a rank with {name}, or differs in roster"))?;
        I8.require(other.entered.len() >= view.passed, || {
            format!("it has left a barrier that {name} has not entered")
        })?;
        check_agreement(&view.entered, view.passed, view.closed_well, &other.entered)?;

        let Some((ours, theirs)) = view.accounts.get(peer).zip(other.accounts.get(index)) else { continue };
        // A peer that closes in good order declines what it has not taken.
        I11.require(!view.closed_well || ours.sent <= theirs.arrived || other.conduct.left, || {
            format!("its close succeeds, and message {} has never reached {name}", ours.sent)
        })?;
        I12.require(!ours.told_left || other.conduct.left, || {
            format!("it is told that {name} has left, which is untrue")
        })?;
        I11.require(!ours.told_left || theirs.sent <= ours.received, || {
            format!("it is told that {name} has left, with {} of {} messages received", ours.received, theirs.sent)
        })?;
    }
    for (error, in_close) in &view.errors {
        check_conflict(error, |rank| view_of(world, table, rank.index()).map_or(&[], |view| &view.entered))?;
        I9.require(error.message().contains("compare the MTUs") == scenario.is_narrow(), || {
            format!("its error is wrong about the MTU: {error}")
        })?;
        let suspect = |other| suspect(scenario, world, table, other, (index, *in_close));
        let others = (0..world.nodes.len()).filter(|&other| other != index).map(suspect);
        if let Err(breach) = check_blame(error, suspect(index), others.clone()) {
            let innocent = |(_, conduct): Suspect| Conduct { left: false, ..conduct } == Conduct::default();
            let all_is_well = others.chain([suspect(index)]).all(innocent) && !world.stalled;
            return Err(if all_is_well { scenario.about.broken(breach.what) } else { breach });
        }
    }
    Ok(())
}

/// What can be held against a process by `judge`, which may have been closing.
fn suspect(scenario: &Scenario, world: &World, table: &Table, index: usize, judge: (usize, bool)) -> Suspect {
    let (role, node) = (&scenario.cast[index], world.nodes[index]);
    let Some((view, judges)) = view_of(world, table, index).zip(view_of(world, table, judge.0)) else {
        return (role.rank.map(Rank), role.conduct);
    };
    // No protocol can acknowledge its own last message. If a silent rail swallows that, a close cannot know that all was delivered,
    // and says so. That excuses nothing unless all was in fact received.
    let accounts = judges.accounts.get(index).zip(view.accounts.get(judge.0));
    let has_all = accounts.is_some_and(|(sender, receiver)| sender.posted == receiver.received);
    let unsure = node.life == Life::Exited && world.outage.rail.is_some() && judge.1 && has_all;
    // A process with no descriptor cannot hear a goodbye that is repeated after a reset, and the peer does not wait.
    let was_deaf = node.life == Life::Exited && world.lossy && judges.conduct.short;
    let gave_up = !view.errors.is_empty();
    let conduct = Conduct {
        dead: node.life == Life::Killed,
        silent: view.conduct.silent || node.life == Life::Frozen || node.overslept || scenario.is_narrow(),
        unheard: unsure || was_deaf || (node.life == Life::Exited && world.lossy && gave_up && !view.conduct.left),
        // The programs of a model fit each other, so one that runs to its end leaves nobody in need of it.
        left: view.conduct.left && (role.conduct.left || unsure || gave_up),
        at_odds: role.conduct.at_odds || views(world, table).any(|other| is_at_odds(&view.entered, &other.1.entered)),
        ..view.conduct
    };
    (role.rank.map(Rank), conduct)
}

pub fn has_reached(goal: Goal, world: &World, table: &Table) -> bool {
    views(world, table).any(|(_, view)| match goal {
        Goal::Error(kind) => view.errors.iter().any(|error| error.0.kind() == kind),
        Goal::Sight(sight) => sight(view),
    })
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
        let invariant = if scenario.about == I13 { I13 } else { I9 };
        return Err(match stopped.map(|other| &scenario.cast[other].name) {
            Some(other) => I2.broken(format!("{who} waits for {other}, which has stopped polling")),
            None => invariant.broken(format!("{who} has neither finished nor failed within {within:?}")),
        });
    }
    let polled = |owner: Option<u8>| owner.is_some_and(|owner| world.nodes[usize::from(owner)].life == Life::Running);
    let live = world.links.iter().filter(|link| link.owners.into_iter().all(polled) && !world.is_cut(link.end));
    let mut pairs: Vec<_> =
        live.map(|link| (link.owners.iter().min(), link.owners.iter().max(), link.end.rail)).collect();
    pairs.sort_unstable();
    let double = pairs.windows(2).find(|two| two[0] == two[1]);
    double.map_or(Ok(()), |two| Err(I7.broken(format!("two links stay between one pair on rail {}", two[0].2))))
}
