//! The host-by-host map of latency or bandwidth on one rail. It fits 80 columns at any size of job.

use std::ops::Range;

use super::hosts::Hosts;
use super::speed::{Grade, Measure, RailSpeed};
use crate::screen::{BAD, PLAIN, Screen, WARN};

/// Up to this many hosts, cells are figures.
const MAX_FIGURES: usize = 7;
/// The most rows and columns. Beyond it, each stands for several hosts and shows the worst.
const MAX_CELLS: usize = 24;
const NAME_COLUMNS: usize = 16;

/// Draws the map, and says whether it needs the [`legend`].
pub fn draw(screen: &mut Screen, hosts: &Hosts, rail: &RailSpeed, measure: Measure) -> bool {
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
            let (style, text) = match (rail.is_broken(from, to), rail.worst(measure, from, to)) {
                (true, _) => (BAD, "X".to_owned()),
                (_, None) => (PLAIN, if has_figures { "-" } else { " " }.to_owned()),
                (_, Some(value)) => {
                    let grade = rail.grade(measure, value);
                    let text = if has_figures { measure.short(value) } else { grade.sign().to_owned() };
                    let stands_out = if measure == Measure::Rtt { rail.is_slow(value) } else { grade != Grade::Usual };
                    (if stands_out { WARN } else { PLAIN }, text)
                }
            };
            line += &screen.paint(style, format_args!("{text:>0$}", if has_figures { 8 } else { 2 }));
        }
        screen.line(line);
    }
    !has_figures
}

pub fn legend(screen: &mut Screen, measure: Measure) {
    let [usual, worse, worst] = measure.grades();
    screen.item(PLAIN, "  ", &format!(". {usual}, o {worse}, # {worst}, X broken"));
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
