//! `cargo xtask bench`: wireup beside its peers. `docs/performance.md` gives the method.

mod plot;
mod rows;
mod runner;
mod table;

use std::time::Instant;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use self::rows::{Against, ROWS, Row, Work, Workload};
use self::runner::{Peer, Runner};
pub use self::table::median;
use self::table::{Measured, number};
use crate::{debian, shell};

/// A run that takes longer has hung.
const LIMIT_SECONDS: u32 = 180;
/// A peer this close to the fastest in the scouting run stays in, since one run may have misjudged it.
const CLOSE: f64 = 1.3;
/// Rows that compare wireup with itself are slow and vary little, so they stop at this many pairs.
const OWN_PAIRS: usize = 3;
/// The plot leaves out a run that takes longer.
const PLOT_LIMIT_SECONDS: u32 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// Measure only these rows. `plot` is the plot that --write draws.
    #[arg(long, value_name = "ROW", value_delimiter = ',', value_parser = row_names())]
    only: Vec<String>,
    /// How many times wireup and a peer take turns.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The peers to compare with.
    #[arg(long, value_delimiter = ',', default_value = "openmpi,gloo,torch,mpich,floor")]
    peers: Vec<Peer>,
    /// Put the results into docs/performance.md, and draw docs/startup.svg.
    #[arg(long)]
    write: bool,
    /// Install the Debian packages that are missing.
    #[arg(long)]
    install: bool,
}

fn row_names() -> PossibleValuesParser {
    PossibleValuesParser::new(ROWS.iter().map(|row| row.name).chain(["plot"]))
}

struct Bench {
    wireup: Runner,
    peers: Vec<Runner>,
    pairs: usize,
    /// Figures that several rows compare against.
    baselines: Vec<(Work, Vec<f64>)>,
}

pub fn run(args: &Args) -> Result<()> {
    let chosen = |name: &str| args.only.is_empty() || args.only.iter().any(|only| only == name);
    ensure!(args.write || !args.only.iter().any(|only| only == "plot"), "--only plot needs --write");
    if args.install {
        debian::install(&[debian::HOSTS, &["g++", "libgloo-dev"]])?;
    }
    shell::require_namespaces()?;
    let rows: Vec<&Row> = ROWS.iter().filter(|row| chosen(row.name)).collect();
    let plot = args.write && chosen("plot");
    let compared = rows.iter().filter(|row| matches!(row.against, Against::Peers)).map(|row| row.work.workload);
    let compared: Vec<Workload> = compared.chain(plot.then_some(Workload::Mesh)).collect();
    let peers = args.peers.iter().filter(|peer| compared.iter().any(|workload| peer.can_run(*workload)));
    let peers = peers.map(|&peer| Runner::peer(peer).with_context(|| format!("{peer:?} (--peers can leave it out)")));
    let (peers, pairs) = (peers.collect::<Result<_>>()?, args.pairs.into());
    let mut bench = Bench { wireup: Runner::wireup()?, peers, pairs, baselines: Vec::new() };

    let mut table = table::HEADER.to_owned();
    let (mut missed, mut failed) = (Vec::new(), Vec::new());
    for &row in &rows {
        println!("\n==> {}", row.name);
        match bench.measure(row) {
            Ok(measured) => {
                print!("{}", measured.line());
                table += &measured.line();
                missed.extend((!measured.is_met()).then_some(row.name));
            }
            Err(error) => {
                println!("{} FAILED: {error:#}", row.name);
                failed.push(row.name);
            }
        }
    }
    let results = format!("{table}\n{}\n", bench.conditions());
    println!("\n{results}");
    println!("{} of {} targets met", rows.len() - missed.len() - failed.len(), rows.len());
    ensure!(failed.is_empty(), "could not measure {}", failed.join(", "));
    if args.write && !rows.is_empty() {
        write_section("table", &results)?;
    }
    if plot {
        fs::write(shell::root().join("docs/startup.svg"), plot::svg(&bench.startup_series()?))?;
        write_section("plot", "![Time to wire a full mesh, against the number of ranks](startup.svg)\n")?;
    }
    Ok(())
}

impl Bench {
    fn measure(&mut self, row: &'static Row) -> Result<Measured> {
        let Against::Itself { work, times, label } = row.against else {
            return self.against_peers(row);
        };
        let known = self.baselines.iter().position(|(known, _)| *known == work).unwrap_or_else(|| {
            self.baselines.push((work, Vec::new()));
            self.baselines.len() - 1
        });
        let baseline = &mut self.baselines[known].1;
        let mut ours = Vec::new();
        for pair in 0..self.pairs.min(OWN_PAIRS) {
            if baseline.len() == pair {
                baseline.push(self.wireup.measure(&work, LIMIT_SECONDS)?);
            }
            ours.push(self.wireup.measure(&row.work, LIMIT_SECONDS)?);
        }
        let theirs = baseline.iter().map(|figure| figure * times).collect();
        Ok(Measured { row, ours, other: label, theirs, floor: Vec::new() })
    }

    fn against_peers(&self, row: &'static Row) -> Result<Measured> {
        let workload = row.work.workload;
        let able = self.peers.iter().filter(|runner| runner.peer.is_some_and(|peer| peer.can_run(workload)));
        let (floor, rivals): (Vec<_>, Vec<_>) = able.partition(|runner| runner.peer == Some(Peer::Floor));
        let runners = [vec![&self.wireup], scout(&rivals, &row.work)?, floor].concat();
        let mut runs: Vec<_> = runners.into_iter().map(|runner| (runner, Vec::new())).collect();
        for _ in 0..self.pairs {
            for (runner, figures) in &mut runs {
                figures.push(runner.measure(&row.work, LIMIT_SECONDS)?);
            }
        }
        for (runner, figures) in &runs {
            let figures: Vec<_> = figures.iter().copied().map(number).collect();
            println!("{}: {} {}", runner.name, figures.join("  "), workload.unit());
        }
        let ours = runs.remove(0).1;
        let floor = runs.pop_if(|(runner, _)| runner.peer == Some(Peer::Floor)).map(|it| it.1).unwrap_or_default();
        let speed = |figures: &[f64]| workload.speed(median(figures));
        let fastest = runs.into_iter().max_by(|a, b| speed(&a.1).total_cmp(&speed(&b.1)));
        let (runner, theirs) = fastest.context("none of the chosen peers ran this workload")?;
        Ok(Measured { row, ours, other: runner.name, theirs, floor })
    }

    fn startup_series(&self) -> Result<Vec<plot::Series>> {
        let mut all = Vec::new();
        for runner in [&self.wireup].into_iter().chain(&self.peers) {
            let is_quick = matches!(runner.peer, None | Some(Peer::Floor));
            let mut points = Vec::new();
            for ranks in plot::RANKS {
                let run = |_| runner.measure(&rows::job(Workload::Mesh, ranks), PLOT_LIMIT_SECONDS);
                match (0..if is_quick { self.pairs } else { 1 }).map(run).collect::<Result<Vec<_>>>() {
                    Ok(figures) => points.push((ranks, median(&figures))),
                    Err(error) if is_quick => return Err(error),
                    Err(error) => {
                        println!("the plot of {} ends before {ranks} ranks: {error:#}", runner.name);
                        break;
                    }
                }
            }
            println!("{}, ranks and ms: {points:.1?}", runner.name);
            all.push(plot::Series { name: runner.name, points });
        }
        Ok(all)
    }

    /// The command, the machine and the versions.
    fn conditions(&self) -> String {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let versions = self.peers.iter().filter_map(|it| Some(format!(", {} {}", it.name, it.version.as_ref()?)));
        format!(
            "Measured by `cargo xtask {}`, {} pairs, on {} cores of {}.\nLinux {}{}.",
            env::args().skip(1).collect::<Vec<_>>().join(" "),
            self.pairs,
            thread::available_parallelism().map_or(1, usize::from),
            model.map_or(env::consts::ARCH, |(_, model)| model),
            read("/proc/sys/kernel/osrelease").split(['-', '\n']).next().unwrap_or_default(),
            versions.collect::<String>(),
        )
    }
}

/// Runs each rival once, and returns those that may be the fastest.
fn scout<'a>(rivals: &[&'a Runner], work: &Work) -> Result<Vec<&'a Runner>> {
    let mut limit = LIMIT_SECONDS;
    let mut speeds = Vec::new();
    for &rival in rivals {
        let start = Instant::now();
        match rival.measure(work, limit) {
            Ok(figure) => {
                println!("scouting {}: {} {}", rival.name, number(figure), work.workload.unit());
                speeds.push((rival, work.workload.speed(figure)));
                // One that needs twice as long, and time to load besides, cannot be the fastest.
                limit = limit.min(2 * start.elapsed().as_secs() as u32 + 6);
            }
            Err(_) if start.elapsed().as_secs() >= limit.into() => {
                println!("scouting {}: stopped after {limit} s", rival.name);
            }
            // Going on without it could flatter wireup.
            Err(error) => return Err(error),
        }
    }
    let best = speeds.iter().map(|(_, speed)| *speed).fold(0.0, f64::max);
    Ok(speeds.into_iter().filter(|(_, speed)| speed * CLOSE >= best).map(|(rival, _)| rival).collect())
}

/// Replaces what stands between `<!-- name -->` and `<!-- end of name -->` in the page.
fn write_section(name: &str, text: &str) -> Result<()> {
    let path = shell::root().join("docs/performance.md");
    let page = fs::read_to_string(&path)?;
    let (start, end) = (format!("<!-- {name} -->\n"), format!("<!-- end of {name} -->"));
    let parts = page.split_once(&start).and_then(|(before, rest)| Some((before, rest.split_once(&end)?.1)));
    let (before, after) = parts.with_context(|| format!("{} lacks the markers of the {name}", path.display()))?;
    println!("wrote the {name} of {}", path.display());
    Ok(fs::write(path, format!("{before}{start}{text}{end}{after}"))?)
}
