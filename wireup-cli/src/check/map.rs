//! The host-by-host map of latency on one rail. It fits 80 columns at any size of job.

use std::ops::Range;

use super::hosts::Hosts;
use super::speed::RailSpeed;
use crate::screen::{self, BAD, PLAIN, Screen, WARN};

/// Up to this many hosts, cells are figures.
const MAX_FIGURES: usize = 7;
/// The most rows and columns. Beyond it, each stands for several hosts and shows the worst.
const MAX_CELLS: usize = 24;
const NAME_COLUMNS: usize = 16;

enum Cell {
    Unmeasured,
    Micros(f32),
    Broken,
}

/// Draws the map, and says whether it needs the [`legend`].
pub fn draw(screen: &mut Screen, hosts: &Hosts, rail: &RailSpeed) -> bool {
    let total = hosts.all.len();
    let (has_figures, step) = (total <= MAX_FIGURES, total.div_ceil(MAX_CELLS));
    let bins: Vec<_> = (0..total).step_by(step).map(|first| first..total.min(first + step)).collect();
    let names: Vec<_> = bins.iter().map(|bin| name(hosts, bin)).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let heading = |i: usize| if has_figures { format!("{i:>8}") } else { format!("{:>2}", i % 10) };
    screen.line(format!("{:1$}{2}", "", width + 5, (0..bins.len()).map(heading).collect::<String>()));
    for (index, (from, name)) in bins.iter().zip(&names).enumerate() {
        let mut line = format!("  {index:>2} {name:width$}");
        for to in &bins {
            let (style, text) = match worst(rail, from, to) {
                Cell::Unmeasured => (PLAIN, if has_figures { "-" } else { " " }.to_owned()),
                Cell::Broken => (BAD, "X".to_owned()),
                Cell::Micros(rtt) => {
                    let text = if has_figures { screen::time(rtt.into()) } else { shade(rail, rtt).to_owned() };
                    (if rail.is_slow(rtt) { WARN } else { PLAIN }, text)
                }
            };
            line += &screen.paint(style, format_args!("{text:>0$}", if has_figures { 8 } else { 2 }));
        }
        screen.line(line);
    }
    !has_figures
}

pub fn legend(screen: &mut Screen) {
    screen.item(PLAIN, "  ", ". under twice the median, o under 5 times, # more, X broken");
}

fn shade(rail: &RailSpeed, rtt: f32) -> &'static str {
    match rail.rtt_range.map_or(1.0, |[_, median, _]| rtt / median) {
        ..2.0 => ".",
        ..5.0 => "o",
        _ => "#",
    }
}

fn worst(rail: &RailSpeed, from: &Range<usize>, to: &Range<usize>) -> Cell {
    if from.clone().any(|host| rail.broken.range((host, to.start)..(host, to.end)).next().is_some()) {
        return Cell::Broken;
    }
    let rtts = rail.rtts.range(from.clone()).flat_map(|(_, row)| &row[to.clone()]);
    rtts.copied().filter(|rtt| rtt.is_finite()).reduce(f32::max).map_or(Cell::Unmeasured, Cell::Micros)
}

/// The bin's first host, and how many more it has.
fn name(hosts: &Hosts, bin: &Range<usize>) -> String {
    let full = &hosts.all[bin.start].short;
    let is_address = full.parse::<std::net::IpAddr>().is_ok();
    let short: Vec<char> = full.chars().take_while(|&c| is_address || c != '.').collect();
    // Hosts differ at the end of their names.
    let name: String = match short.len().checked_sub(NAME_COLUMNS) {
        Some(excess @ 1..) => "..".chars().chain(short[excess + 2..].iter().copied()).collect(),
        _ => short.into_iter().collect(),
    };
    if bin.len() > 1 { format!("{name} +{}", bin.len() - 1) } else { name }
}
