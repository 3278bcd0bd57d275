//! wireup beside perftest on the same two ports, in alternation.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::shell;

const ROUNDS: usize = 15;
const MIB: u32 = 1 << 20;

pub fn run(wireup: &Path, devices: [&str; 2], caveat: &str) -> Result<()> {
    let (pings, messages) = if caveat == "emulated" { (10_000, 16) } else { (100_000, 2048) };
    let mut rows = Vec::new();
    for round in 1..=ROUNDS {
        let latency = perftest("ib_send_lat", devices, 8, pings)?;
        let row = [
            // The columns are bytes, iterations, minimum, maximum and median.
            *latency.get(4).context("no median")?,
            bench(wireup, devices, &format!("latency --bytes 8 --steps {pings} --warmup 200 --median"))?,
            // Bytes, iterations, peak and mean MiB/s.
            *perftest("ib_write_bw", devices, MIB, messages)?.get(3).context("no bandwidth")?,
            bench(wireup, devices, &format!("stream --bytes {MIB} --window {messages} --steps 1 --warmup 1"))?,
        ];
        let [theirs, ours, bandwidth, stream] = row;
        println!(
            "round {round}: ib_send_lat {theirs} us, wireup {ours} us; \
             ib_write_bw {bandwidth} MiB/s, wireup {stream} MiB/s"
        );
        rows.push(row);
    }
    let median = |figure: fn(&[f64; 4]) -> f64| crate::bench::median(&rows.iter().map(figure).collect::<Vec<_>>());
    println!("medians of {ROUNDS} rounds, {} to {}, {caveat}:", devices[0], devices[1]);
    println!(
        "median 8-byte latency: {:.1} us; {:.2} times ib_send_lat's {:.1} us",
        median(|row| row[1]),
        median(|row| row[1] / row[0]),
        median(|row| row[0]),
    );
    println!(
        "1 MiB stream: {:.1} MiB/s; {:.0}% of ib_write_bw's {:.1} MiB/s",
        median(|row| row[3]),
        median(|row| 100.0 * row[3] / row[2]),
        median(|row| row[2]),
    );
    Ok(())
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Runs `second` while `first` runs, once `ready`, and returns its output.
fn together(first: &mut Command, ready: impl Fn() -> bool, second: &mut Command) -> Result<String> {
    let mut child = first.stdout(Stdio::null()).spawn().with_context(|| shell::describe(first))?;
    let start = Instant::now();
    while !ready() && start.elapsed() < Duration::from_secs(60) && child.try_wait()?.is_none() {
        std::thread::sleep(Duration::from_millis(50));
    }
    let output = shell::output(second).inspect_err(|_| drop(child.kill()));
    let status = child.wait()?;
    ensure!(output.is_err() || status.success(), "`{}` failed ({status})", shell::describe(first));
    output
}

/// The figures of a perftest program's one row of results.
fn perftest(program: &str, devices: [&str; 2], bytes: u32, count: u32) -> Result<Vec<f64>> {
    let port = free_port()?;
    let [mut client, mut server] = devices.map(|device| {
        let (device, number) = device.split_once(':').unwrap_or((device, "1"));
        let mut command = shell::command(program);
        command.args(format!("-F -d {device} -i {number} -p {port} -s {bytes} -n {count}").split(' '));
        command
    });
    let listening =
        |table| std::fs::read_to_string(table).is_ok_and(|table| table.contains(&format!(":{port:04X} 0000")));
    let output =
        together(&mut server, || listening("/proc/net/tcp") || listening("/proc/net/tcp6"), client.arg("127.0.0.1"))?;
    let row = output.lines().find(|line| line.split_whitespace().next() == Some(&bytes.to_string()));
    let row = row.with_context(|| format!("no results in:\n{output}"))?;
    Ok(row.split_whitespace().filter_map(|figure| figure.parse().ok()).collect())
}

/// The figure of `wireup bench`.
fn bench(wireup: &Path, devices: [&str; 2], workload: &str) -> Result<f64> {
    let root = format!("127.0.0.1:{}", free_port()?);
    let [mut first, mut second] = [0, 1].map(|rank| {
        let mut command = shell::command(wireup);
        command.arg("bench").args(workload.split(' ')).env("WIREUP_RANK", rank.to_string());
        command.envs([("WIREUP_SIZE", "2"), ("WIREUP_ROOT", &root), ("WIREUP_TIMEOUT", "60")]);
        command.envs([
            ("WIREUP_TRANSPORT", "verbs"),
            ("WIREUP_SHARED_MEMORY", "off"),
            ("WIREUP_RDMA_DEVICES", devices[rank]),
        ]);
        command
    });
    let output = together(&mut second, || true, &mut first)?;
    output
        .split_whitespace()
        .nth(1)
        .and_then(|figure| figure.parse().ok())
        .with_context(|| format!("no figure in {output:?}"))
}
