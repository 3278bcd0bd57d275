//! `cargo xtask bench`: wireup beside its peers. `docs/performance.md` gives the method.

mod plot;
mod rows;
mod runner;
mod table;

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use self::rows::{Against, Path, ROWS, Row, Work, Workload};
use self::runner::{Peer, Runner};
pub use self::table::median;
use self::table::{Measured, number};
use crate::{debian, shell};

/// A run that takes longer has hung.
const LIMIT_SECONDS: u32 = 180;
/// A peer this close to the fastest in the scouting run stays in, since one run may have misjudged it.
const CLOSE: f64 = 1.3;
/// Rows on shaped links, and the largest job, are slow and vary little, so they stop at this many pairs.
const OWN_PAIRS: usize = 3;
/// The plot leaves out a run that takes longer.
const PLOT_LIMIT_SECONDS: u32 = 30;

#[derive(clap::Args)]
pub struct Args {
    /// Measure only the rows whose names have one of these words, such as `shm`, `allreduce` or `tcp-stream-8`.
    /// `plot` is the plot that --write draws.
    #[arg(long, value_name = "WORD", value_delimiter = ',', value_parser = known_word)]
    only: Vec<String>,
    /// How many times wireup and a peer take turns.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The peers to compare with.
    #[arg(long, value_delimiter = ',', default_value = "gloo,openmpi,torch,mpich,ulfm,nixl,floor")]
    peers: Vec<Peer>,
    /// Put the results into docs/performance.md, and draw docs/startup.svg.
    #[arg(long)]
    write: bool,
    /// Install the Debian packages that are missing.
    #[arg(long)]
    install: bool,
}

fn known_word(word: &str) -> Result<String, String> {
    if word == "plot" || ROWS.iter().any(|row| row.is_named(word)) {
        return Ok(word.into());
    }
    Err(format!("the rows are {}", ROWS.iter().map(|row| row.name).collect::<Vec<_>>().join(", ")))
}

struct Bench {
    /// With default settings, and with TCP alone.
    wireup: [Runner; 2],
    peers: Vec<Runner>,
    pairs: usize,
    /// Figures that several rows compare against.
    baselines: Vec<(Work, Vec<f64>)>,
}

pub fn run(args: &Args) -> Result<()> {
    let asks_for_plot = args.only.iter().any(|only| only == "plot");
    ensure!(args.write || !asks_for_plot, "--only plot needs --write");
    if args.install {
        debian::install(&[debian::HOSTS, &["g++", "libgloo-dev"]])?;
    }
    shell::require_namespaces()?;
    let is_chosen = |row: &&Row| args.only.is_empty() || args.only.iter().any(|word| row.is_named(word));
    let rows: Vec<&Row> = ROWS.iter().filter(is_chosen).collect();
    let plot = args.write && (args.only.is_empty() || asks_for_plot);
    let compared = rows.iter().filter(|row| matches!(row.against, Against::Peers(_))).map(|row| row.work);
    let compared: Vec<Work> = compared.chain(plot.then_some(rows::job(Workload::Mesh, plot::RANKS[0]))).collect();
    let peers = args.peers.iter().filter(|peer| compared.iter().any(|work| peer.can_run(work)));
    let peers = peers.map(|&peer| Runner::peer(peer).with_context(|| format!("{peer:?} (--peers can leave it out)")));
    let (peers, pairs) = (peers.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(), args.pairs.into());
    let mut bench = Bench { wireup: Runner::wireup()?, peers, pairs, baselines: Vec::new() };

    let (mut all, mut failed, mut left) = (Vec::new(), Vec::new(), rows.clone());
    while let Some(&&Row { work, .. }) = left.first() {
        // Rows of the same work share their peers' runs.
        let alike: Vec<_> = left.extract_if(.., |row| row.work == work).collect();
        let (names, start) = (alike.iter().map(|row| row.name).collect::<Vec<_>>().join(", "), Instant::now());
        println!("\n==> {names}");
        match bench.measure(&alike) {
            Ok(measured) => {
                println!("{}took {:.0?}", measured.iter().map(Measured::line).collect::<String>(), start.elapsed());
                all.extend(measured);
            }
            Err(error) => {
                println!("{names} FAILED: {error:#}");
                failed.push(names);
            }
        }
    }
    all.sort_by_key(|measured| rows.iter().position(|row| row.name == measured.row.name));
    let results = format!("{}{}\n", table::tables(&all), bench.conditions());
    println!("\n{results}");
    println!("{} of {} targets met", all.iter().filter(|measured| measured.is_met()).count(), rows.len());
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
    /// Measures rows that have the same work.
    fn measure(&mut self, rows: &[&'static Row]) -> Result<Vec<Measured>> {
        let (row, wireup) = (rows[0], &self.wireup[0]);
        let is_slow = row.work.hosts > 0 || row.work.workload == Workload::Start;
        let pairs = if is_slow { self.pairs.min(OWN_PAIRS) } else { self.pairs };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        let other = match row.against {
            Against::Peers(_) => return self.against_peers(rows),
            Against::Links(figure) => {
                theirs = vec![figure; pairs];
                ours = (0..pairs).map(|_| wireup.measure(&row.work, LIMIT_SECONDS)).collect::<Result<_>>()?;
                "the links' rate"
            }
            Against::Itself { work, times, label } => {
                let known = self.baselines.iter().position(|(known, _)| *known == work).unwrap_or_else(|| {
                    self.baselines.push((work, Vec::new()));
                    self.baselines.len() - 1
                });
                let baseline = &mut self.baselines[known].1;
                for pair in 0..pairs {
                    if baseline.len() == pair {
                        baseline.push(wireup.measure(&work, LIMIT_SECONDS)?);
                    }
                    theirs.push(baseline[pair] * times);
                    ours.push(wireup.measure(&row.work, LIMIT_SECONDS)?);
                }
                label
            }
        };
        Ok(vec![Measured { row, ours, other, theirs, floor: Vec::new() }])
    }

    fn against_peers(&self, rows: &[&'static Row]) -> Result<Vec<Measured>> {
        let (work, path_of) =
            (&rows[0].work, |row: &Row| if let Against::Peers(path) = row.against { path } else { Path::Tcp });
        let paths: Vec<Path> = rows.iter().map(|row| path_of(row)).collect();
        let is_floor = |runner: &&Runner| runner.peer == Some(Peer::Floor) && Peer::Floor.can_run(work);
        let ours = self.wireup.iter().filter(|runner| paths.contains(&runner.path));
        let floor = self.peers.iter().filter(is_floor).filter(|_| paths.contains(&Path::Tcp));
        let mut runs: Vec<_> =
            ours.chain(scout(&self.peers, work, &paths)?).chain(floor).map(|it| (it, Vec::new())).collect();
        for _ in 0..self.pairs {
            for (runner, figures) in &mut runs {
                figures.push(runner.measure(work, LIMIT_SECONDS)?);
            }
        }
        for (runner, figures) in &runs {
            let figures: Vec<_> = figures.iter().copied().map(number).collect();
            println!("{}: {} {}", runner.name, figures.join("  "), work.workload.unit());
        }
        let speed = |figures: &[f64]| work.workload.speed(median(figures));
        let measured = |(&row, path)| {
            let of = |peer| runs.iter().find(|(runner, _)| (runner.peer, runner.path) == (peer, path));
            let [ours, floor] = [None, Some(Peer::Floor)].map(|peer| of(peer).map_or(Vec::new(), |run| run.1.clone()));
            let rivals = runs.iter().filter(|(runner, _)| runner.is_rival(work, path));
            let fastest = rivals.max_by(|a, b| speed(&a.1).total_cmp(&speed(&b.1)));
            let (runner, theirs) = fastest.context("none of the chosen peers ran this workload")?;
            Ok(Measured { row, ours, other: runner.name, theirs: theirs.clone(), floor })
        };
        rows.iter().zip(paths.iter().copied()).map(measured).collect()
    }

    fn startup_series(&self) -> Result<Vec<plot::Series>> {
        let mut all = Vec::new();
        // Each library as it comes, and MPICH only where it has a core for each rank.
        let is_default = |runner: &&Runner| {
            self.peers.iter().find(|it| it.peer == runner.peer).is_some_and(|it| it.path == runner.path)
        };
        for runner in self.wireup.iter().take(1).chain(self.peers.iter().filter(is_default)) {
            let is_quick = matches!(runner.peer, None | Some(Peer::Floor));
            let mut points = Vec::new();
            let can_run = |ranks: &u32| runner.peer.is_none_or(|peer| peer.can_run(&rows::job(Workload::Mesh, *ranks)));
            for ranks in plot::RANKS.into_iter().take_while(can_run) {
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
            all.extend((!points.is_empty()).then_some(plot::Series { name: runner.name, points }));
        }
        Ok(all)
    }

    /// The command, the machine and the versions.
    fn conditions(&self) -> String {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let peers = self.peers.chunk_by(|a, b| a.peer == b.peer).map(|paths| &paths[0]);
        let versions = peers.filter_map(|it| Some(format!(", {} {}", it.name, it.version.as_ref()?)));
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

/// Runs each rival once, and returns those that may be the fastest on one of the `paths`.
fn scout<'a>(peers: &'a [Runner], work: &Work, paths: &[Path]) -> Result<Vec<&'a Runner>> {
    let mut runs: Vec<(&Runner, f64, Duration)> = Vec::new();
    let on = |runner: &'a Runner| paths.iter().copied().filter(move |&path| runner.is_rival(work, path));
    for rival in peers {
        // One that needs twice as long, and time to load besides, cannot be the fastest.
        let loading_seconds = if rival.peer == Some(Peer::Torch) { 6 } else { 3 };
        let limit = |path| {
            let quickest = runs.iter().filter(|run| run.0.is_rival(work, path)).map(|run| run.2).min();
            quickest.map_or(LIMIT_SECONDS, |quickest| (2 * quickest).as_secs() as u32 + loading_seconds)
        };
        let (Some(limit), start) = (on(rival).map(limit).max(), Instant::now()) else { continue };
        match rival.measure(work, limit) {
            Ok(figure) => {
                println!("scouting {}: {} {}", rival.name, number(figure), work.workload.unit());
                runs.push((rival, work.workload.speed(figure), start.elapsed()));
            }
            Err(_) if start.elapsed().as_secs() >= limit.into() => {
                println!("scouting {}: stopped after {limit} s", rival.name);
            }
            // Going on without it could flatter wireup.
            Err(error) => return Err(error),
        }
    }
    let best = |path| runs.iter().filter(|run| run.0.is_rival(work, path)).map(|run| run.1).fold(0.0, f64::max);
    Ok(runs.iter().filter(|run| on(run.0).any(|path| run.1 * CLOSE >= best(path))).map(|run| run.0).collect())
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
