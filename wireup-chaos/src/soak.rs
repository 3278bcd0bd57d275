//! Runs many trials side by side, and says how they went.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::judge::{Finding, Judge};
use crate::plan::{Carrier, Fault, Plan, Stage};
use crate::record::Record;
use crate::trial;

/// Trials mostly wait for timeouts.
const LANES_PER_CORE: usize = 4;
const SHOWN_FINDINGS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// How many trials to run.
    #[arg(long, default_value = "2000")]
    trials: NonZeroUsize,
    /// The seed of the first trial.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// How many trials run at once [default: four for each core].
    #[arg(long)]
    lanes: Option<NonZeroUsize>,
    /// Skip the seeds that have none of these as their main fault.
    #[arg(long, value_delimiter = ',')]
    fault: Vec<Fault>,
    /// Skip the seeds whose fault comes in none of these stages.
    #[arg(long, value_delimiter = ',')]
    stage: Vec<Stage>,
    /// Skip the seeds whose links run on none of these.
    #[arg(long, value_delimiter = ',')]
    over: Vec<Carrier>,
    /// Run the first trial every time. A seed fixes the plan, but not how the processes are scheduled.
    #[arg(long)]
    repeat: bool,
    /// Print all that the ranks of a wrong trial recorded, in order of time.
    #[arg(long)]
    trace: bool,
}

#[derive(Default)]
struct Tally {
    trials: usize,
    felt: usize,
    with_errors: usize,
    wrong: usize,
    longest: Duration,
}

pub fn run(args: &Args) -> Result<()> {
    let (started, plans) = (Instant::now(), Mutex::new(choose_plans(args)?.into_iter()));
    let lanes = args.lanes.map_or(std::thread::available_parallelism()?.get() * LANES_PER_CORE, NonZeroUsize::get);
    let mut tallies = BTreeMap::<Fault, Tally>::new();
    std::thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        for report in std::iter::repeat_n(report, lanes) {
            let next = || plans.lock().expect("no lane panics").next();
            let timed = |plan| (Instant::now(), trial::run(&plan), Instant::now(), plan);
            scope.spawn(move || std::iter::from_fn(next).try_for_each(|plan| report.send(timed(plan)).ok()));
        }
        for (done, (began, records, ended, plan)) in (1..).zip(reports) {
            let judge = Judge { plan: &plan, records: &records? };
            let (findings, tally) = (judge.findings(), tallies.entry(plan.fault).or_default());
            tally.trials += 1;
            tally.felt += usize::from(judge.was_felt());
            tally.with_errors += usize::from(judge.records.iter().flat_map(Record::failures).next().is_some());
            tally.wrong += usize::from(!findings.is_empty());
            tally.longest = tally.longest.max(ended - began);
            if !findings.is_empty() {
                println!("{}", describe(&judge, &findings, args.trace)?);
            }
            if done % 250 == 0 {
                println!("{done} of {} trials have run", args.trials);
            }
        }
        anyhow::Ok(())
    })?;

    println!("{:<18}{:>8}{:>8}{:>13}{:>8}{:>9}", "fault", "trials", "felt", "with errors", "wrong", "longest");
    for (fault, Tally { trials, felt, with_errors, wrong, longest }) in &tallies {
        let name = fault.to_possible_value().expect("no fault is hidden");
        println!(
            "{:<18}{trials:>8}{felt:>8}{with_errors:>13}{wrong:>8}{:>7.1} s",
            name.get_name(),
            longest.as_secs_f64()
        );
    }
    let total = |of: fn(&Tally) -> usize| tallies.values().map(of).sum::<usize>();
    let (felt, wrong) = (total(|it| it.felt), total(|it| it.wrong));
    println!("{} trials in {:.0?}: {felt} felt their fault, {wrong} wrong", args.trials, started.elapsed());
    ensure!(wrong == 0, "{wrong} trials went wrong");
    ensure!(felt > 0, "no fault was felt, so the trials show nothing");
    Ok(())
}

fn choose_plans(args: &Args) -> Result<Vec<Plan>> {
    let is_wanted = |plan: &Plan| {
        (args.fault.is_empty() || args.fault.contains(&plan.fault))
            && (args.stage.is_empty() || args.stage.contains(&plan.stage))
            && (args.over.is_empty() || args.over.contains(&plan.carrier()))
    };
    // Every pair of a fault and a stage that occurs at all is far more common than one seed in a thousand.
    let seeds = (args.seed..=u64::MAX).take(args.trials.get().saturating_mul(1000));
    let wanted = seeds.map(Plan::draw).filter(is_wanted);
    let distinct = if args.repeat { 1 } else { args.trials.get() };
    let plans = Vec::from_iter(wanted.take(distinct).cycle().take(args.trials.get()));
    ensure!(!plans.is_empty(), "no seed has that fault in that stage");
    Ok(plans)
}

fn describe(judge: &Judge, findings: &[Finding], trace: bool) -> Result<String> {
    let seed = judge.plan.seed;
    let mut text = format!("seed {seed} went wrong: {}\n", judge.plan);
    for finding in findings.iter().take(SHOWN_FINDINGS) {
        writeln!(text, "  {finding}")?;
    }
    if findings.len() > SHOWN_FINDINGS {
        writeln!(text, "  and {} more", findings.len() - SHOWN_FINDINGS)?;
    }
    if trace {
        let ranks = judge.records.iter().enumerate();
        let mut facts = Vec::from_iter(ranks.flat_map(|(rank, it)| it.facts.iter().map(move |fact| (rank, fact))));
        facts.sort_by_key(|(_, (at_us, _))| *at_us);
        let first_us = facts.iter().map(|(_, (at_us, _))| *at_us).find(|&at_us| at_us > 0).unwrap_or(0);
        for (rank, (at_us, fact)) in facts {
            writeln!(text, "  {:>10.3} ms  rank {rank}: {fact:?}", at_us.saturating_sub(first_us) as f64 / 1e3)?;
        }
    }
    write!(text, "  replay: cargo xtask chaos --seed {seed} --repeat --trials 20 --trace")?;
    Ok(text)
}
