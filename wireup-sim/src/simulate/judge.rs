//! Whether the errors of a run are justified, and whether they come in time.

use std::fmt;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, Time};

use super::faults::{Ordeal, PEER_TIMEOUT};
use super::plan::Plan;
use super::witness::Witness;
use crate::oracle::blame::{Conduct, check_blame, same_cause};
use crate::oracle::collective::{check_conflict, is_at_odds};
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I9, I12};

/// How long a run may take when nothing holds it up, apart from its rests.
const BRISK: Duration = Duration::from_secs(4);

/// What runs have been through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    /// Faults that struck while some rank was still running.
    pub faults: u64,
    pub ordeals: u64,
    /// Runs in which ranks were told that their collectives differ.
    pub conflicts: u64,
    /// Runs in which a fault kept the last words of a rank from a peer until it had exited, so that it was taken for
    /// dead. No protocol whose close is bounded can rule that out.
    pub lost_goodbyes: u64,
}

impl Summary {
    pub fn add(&mut self, other: Summary) {
        self.faults += other.faults;
        self.ordeals += other.ordeals;
        self.conflicts += other.conflicts;
        self.lost_goodbyes += other.lost_goodbyes;
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { faults, ordeals, conflicts, lost_goodbyes } = self;
        write!(
            f,
            "{faults} faults that heal, {ordeals} ordeals, {conflicts} conflicts, {lost_goodbyes} lost a rank's last words"
        )
    }
}

/// What is known of one process.
#[derive(Clone, Copy, Default)]
pub(super) struct Dossier {
    /// Its rank, if that is settled.
    pub rank: Option<Rank>,
    /// What faults have made of it.
    pub conduct: Conduct,
    /// A fault has touched it or one of its links.
    pub touched: bool,
    /// A fault has kept it from its peers for a while, which a reset does not.
    pub hindered: bool,
    pub joined_at: Option<Time>,
    pub first_error_at: Option<Time>,
    pub exited_at: Option<Time>,
}

pub(super) struct Judge {
    /// By process.
    pub dossiers: Vec<Dossier>,
    pub ordeal: Option<(Time, Ordeal)>,
    pub summary: Summary,
    /// Each cause that has been found justified for the rank that first gave it, and that others may pass on.
    upheld: Vec<Error>,
}

impl Judge {
    pub fn new(dossiers: Vec<Dossier>) -> Judge {
        Judge { dossiers, ordeal: None, summary: Summary::default(), upheld: Vec::new() }
    }

    /// Judges an error at the moment that `process` gets it.
    pub fn check_error(&mut self, process: usize, error: Error, now: Time, witness: &Witness) -> Result<(), Breach> {
        self.dossiers[process].first_error_at.get_or_insert(now);
        check_conflict(&error, |rank| &witness.records[rank.index()].entered)?;
        if !error.blamed().is_empty() && self.upheld.iter().any(|upheld| same_cause(upheld, &error)) {
            return Ok(());
        }
        if self.weigh(process, &error, witness, false).is_err() {
            self.weigh(process, &error, witness, true)?;
            self.summary.lost_goodbyes = 1;
        }
        self.summary.conflicts |= u64::from(error.kind() == ErrorKind::Conflict);
        self.upheld.push(error);
        Ok(())
    }

    /// With `lost_words`, a process that has exited may be taken for dead if a fault has touched either of the two.
    fn weigh(&self, judge: usize, error: &Error, witness: &Witness, lost_words: bool) -> Result<(), Breach> {
        let suspect = |process: usize| {
            let dossier = &self.dossiers[process];
            let record = dossier.rank.map(|rank| &witness.records[rank.index()]);
            let at_odds =
                record.is_some_and(|own| witness.records.iter().any(|other| is_at_odds(&own.entered, &other.entered)));
            let struck = lost_words && (dossier.touched || self.dossiers[judge].touched);
            // A rank that has not heard from the root by the time that has gone can only name the root.
            let never_met =
                process == 0 && error.phase() == Phase::Join && (struck || dossier.first_error_at.is_some());
            // The plan has a rank leave only once it has all that is meant for it, unless it has been failed.
            let left = record.is_some_and(|record| record.left) && (struck || dossier.first_error_at.is_some());
            // A rank that closes in good order repeats its goodbye after a reset. One that has failed is in a hurry.
            let hindered = dossier.hindered || self.dossiers[judge].hindered || dossier.first_error_at.is_some();
            let unheard = dossier.exited_at.is_some() && ((struck && hindered) || never_met);
            // A joiner that has lost its link to the root waits no longer than the peer timeout, heartbeats or not.
            let dozes = matches!(self.ordeal, Some((_, Ordeal::RarePolls(_)))) && dossier.hindered;
            let silent = dossier.conduct.silent || (process == 0 && error.phase() == Phase::Join && dozes);
            (dossier.rank, Conduct { at_odds, left, unheard, silent, ..dossier.conduct })
        };
        check_blame(error, suspect(judge), (0..self.dossiers.len()).filter(|&other| other != judge).map(suspect))
    }

    /// Demands that a run in which no other fault has struck ends, or learns of its ordeal, neither late nor early.
    pub fn check_timing(&self, plan: &Plan) -> Result<(), Breach> {
        if self.summary.faults > 0 {
            return Ok(());
        }
        let (struck_at, ordeal) = self.ordeal.unzip();
        let struck_at = struck_at.unwrap_or(Time::ZERO);
        // A rank that dies during start-up is waited for, since it may be replaced.
        let had_formed =
            self.dossiers.iter().all(|dossier| dossier.joined_at.is_some_and(|at| at + BRISK / 8 < struck_at));
        let (earliest, latest) = match ordeal {
            None => (Duration::ZERO, BRISK),
            Some(Ordeal::Crash | Ordeal::Abort) if had_formed => (Duration::ZERO, BRISK),
            Some(Ordeal::PowerOff | Ordeal::Coma(_)) if had_formed => (PEER_TIMEOUT / 2, PEER_TIMEOUT + 2 * BRISK),
            Some(Ordeal::DeadRail) if had_formed => (Duration::ZERO, 3 * BRISK),
            _ => return Ok(()),
        };
        for (process, dossier) in self.dossiers.iter().enumerate().filter(|(_, dossier)| !dossier.conduct.dead) {
            if let Some(at) = dossier.first_error_at.filter(|_| ordeal.is_some()) {
                let (span, isolates) = (at - struck_at, plan.policy == FailurePolicy::Isolate);
                I12.require(span >= earliest, || format!("h{process} gives a silent rank up after {span:?}"))?;
                I9.require(span <= latest || isolates, || format!("h{process} learns of {ordeal:?} after {span:?}"))?;
            }
            let span = dossier.exited_at.unwrap_or(Time::NEVER).max(struck_at) - struck_at;
            I9.require(span <= latest + plan.rest(), || format!("h{process} ends {span:?} after {ordeal:?}"))?;
        }
        Ok(())
    }
}
