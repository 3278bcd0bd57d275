//! `cargo xtask ucx --measure`: two ranks of `wireup bench` beside `ucx_perftest`, in turns.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::installation::Ucx;
use crate::{build, shell};

/// Starts the server, waits for its port, and runs the client with the arguments. Each gets a core.
const PERFTEST: &str = r#"
    program=$1; shift
    "$program" -c 0 >/dev/null &
    until ss -Hltn 'sport = 13337' | grep -q .; do kill -0 $! && sleep 0.05 || exit; done
    "$program" 127.0.0.1 -c 1 -f "$@" && wait
"#;
const WINDOW: u32 = 64;

pub fn run(versions: &[Ucx], pairs: usize) -> Result<()> {
    ensure!(shell::which("ucx_perftest").is_some(), "ucx_perftest is not installed; on Debian it is in ucx-utils");
    let built = build::artifacts(&mut shell::cargo("build --release --package wireup-cli --features ucx-system"))?;
    let wireup = built.wireup()?;
    println!("| UCX | over | workload | wireup | `ucx_perftest` | median of pairs | target |\n|{}", " --- |".repeat(7));
    for ucx in versions {
        for (transports, trips) in [("tcp", 20_000), ("sm", 400_000)] {
            let row = |workload: &str, ours: &str, theirs: &str, column: usize| -> Result<Vec<(f64, f64)>> {
                print!("| {} | {transports} | {workload} ", ucx.version);
                let pair = |_| Ok((bench(ucx, wireup, transports, ours)?, perftest(ucx, transports, theirs, column)?));
                (0..pairs).map(pair).collect()
            };
            let ours = format!("latency --bytes 8 --steps {trips} --warmup 2000");
            let runs = row("8 B latency, µs", &ours, &format!("-t ucp_am_lat -s 8 -n {trips} -w 2000"), 3)?;
            let (ours, theirs) = (median(&runs, |a, _| a), median(&runs, |_, b| b));
            match transports {
                "tcp" => println!("| {ours:.2} | {theirs:.2} | {:.2}× | ≤ 1.15× |", median(&runs, |a, b| a / b)),
                _ => println!("| {ours:.2} | {theirs:.2} | {:+.2} µs | ≤ +0.5 µs |", median(&runs, |a, b| a - b)),
            }
            let ours = format!("stream --bytes 1048576 --steps 30 --warmup 2 --window {WINDOW}");
            let theirs = format!("-t ucp_am_bw -s 1048576 -n {} -w {}", 30 * WINDOW, 2 * WINDOW);
            let runs = row("1 MiB stream, msg/s", &ours, &theirs, 7)?;
            let (ours, theirs) = (median(&runs, |a, _| a), median(&runs, |_, b| b));
            println!("| {ours:.0} | {theirs:.0} | {:.0}% | ≥ 90% |", median(&runs, |a, b| 100.0 * a / b));
        }
    }
    Ok(())
}

fn bench(ucx: &Ucx, wireup: &Path, transports: &str, args: &str) -> Result<f64> {
    let mut command = ucx.command(wireup);
    command.arg("bench").args(args.split(' ')).args(["-n", "2"]);
    command.env("WIREUP_SHARED_MEMORY", "off");
    number(&shell::output(command.env("WIREUP_TRANSPORT", "ucx").env("UCX_TLS", transports))?, 1)
}

/// Of the final row's columns, 3 is the mean latency and 7 the mean message rate.
fn perftest(ucx: &Ucx, transports: &str, args: &str, column: usize) -> Result<f64> {
    let program = ucx.prefix.as_ref().map_or("ucx_perftest".into(), |prefix| prefix.join("bin/ucx_perftest"));
    let mut command = ucx.command("sh");
    command.args(["-c", PERFTEST, "sh"]).arg(program).args(args.split(' '));
    number(&shell::output(command.env("UCX_TLS", transports))?, column)
}

fn number(output: &str, column: usize) -> Result<f64> {
    let number = output.lines().rev().find_map(|line| line.split_whitespace().nth(column)?.parse().ok());
    number.with_context(|| format!("no figure in {output:?}"))
}

fn median(runs: &[(f64, f64)], figure: impl Fn(f64, f64) -> f64) -> f64 {
    crate::bench::median(&runs.iter().map(|&(ours, theirs)| figure(ours, theirs)).collect::<Vec<_>>())
}
