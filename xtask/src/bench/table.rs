//! Turns the figures of a row into ratios, and rows into a table.

use super::rows::{Row, Target};

/// The figures of one row. Those at one index were taken one after the other.
pub struct Measured {
    pub row: &'static Row,
    pub ours: Vec<f64>,
    pub other: &'static str,
    pub theirs: Vec<f64>,
    /// Of bare sockets, or empty.
    pub floor: Vec<f64>,
}

const HEADER: &str = "| workload | wireup | against | ratio | spread | target | met | bare sockets |\n\
                          | --- | --- | --- | --- | --- | --- | --- | --- |\n";

/// The rows under their headings, in the order given.
pub fn tables(all: &[Measured]) -> String {
    let table = |rows: &[Measured]| {
        format!("### {}\n\n{HEADER}{}\n", rows[0].row.section(), rows.iter().map(Measured::line).collect::<String>())
    };
    all.chunk_by(|a, b| a.row.section() == b.row.section()).map(table).collect()
}

impl Measured {
    /// One ratio for each pair of runs, in the target's terms.
    fn ratios(&self) -> Vec<f64> {
        let speed = |figure: &f64| self.row.work.workload.speed(*figure);
        let pairs = self.ours.iter().zip(&self.theirs);
        pairs.map(|(ours, theirs)| self.row.target.ratio(speed(ours) / speed(theirs))).collect()
    }

    pub fn is_met(&self) -> bool {
        self.row.target.is_met_by(median(&self.ratios()))
    }

    /// A line of the table under [`HEADER`].
    pub fn line(&self) -> String {
        let unit = self.row.work.workload.unit().replace("us", "µs");
        let typical = |figures: &[f64]| format!("{} {unit}", number(median(figures)));
        let ratios = self.ratios();
        let (least, most) = ratios.iter().fold((f64::MAX, 0.0), |(least, most), it| (it.min(least), it.max(most)));
        let (of, target) = match self.row.target {
            Target::Speed(least) => ("speed", format!("≥ {least}")),
            Target::Time(most) => ("time", format!("≤ {most}")),
        };
        let over_floor: Vec<f64> = self.ours.iter().zip(&self.floor).map(|(ours, floor)| ours / floor).collect();
        let cells = [
            self.row.title.to_owned(),
            typical(&self.ours),
            format!("{}: {}", self.other, typical(&self.theirs)),
            format!("{}× the {of}", number(median(&ratios))),
            format!("{}–{}", number(least), number(most)),
            target,
            if self.is_met() { "yes" } else { "**no**" }.to_owned(),
            if self.floor.is_empty() {
                String::new()
            } else {
                format!("{} (wireup takes {}×)", typical(&self.floor), number(median(&over_floor)))
            },
        ];
        format!("| {} |\n", cells.join(" | "))
    }
}

/// The median of at least one figure.
pub fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// Three digits, or a whole number with commas.
pub fn number(value: f64) -> String {
    if value < 100.0 {
        let decimals = 1 + usize::from(value < 10.0) + usize::from(value < 1.0);
        return format!("{value:.decimals$}");
    }
    let mut text = format!("{value:.0}");
    for at in (1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::rows::ROWS;

    fn measured(name: &str, ours: &[f64], theirs: &[f64]) -> Measured {
        let row = ROWS.iter().find(|row| row.name == name).unwrap();
        Measured { row, ours: ours.to_vec(), other: "peer", theirs: theirs.to_vec(), floor: Vec::new() }
    }

    #[test]
    fn ratios_are_taken_pair_by_pair() {
        let line = measured("tcp-latency", &[10.0, 30.0, 12.0], &[10.0, 20.0, 24.0]).line();
        assert_eq!(line, "| latency, 8 B | 12.0 µs | peer: 20.0 µs | 1.00× the time | 0.500–1.50 | ≤ 1 | yes |  |\n");
    }

    #[test]
    fn less_time_and_more_messages_are_better() {
        assert!(measured("tcp-mesh-64", &[100.0], &[900.0]).is_met());
        assert!(!measured("tcp-mesh-64", &[900.0], &[100.0]).is_met());
        assert!(measured("tcp-stream-8", &[1100.0], &[100.0]).is_met());
        assert!(!measured("tcp-stream-8", &[100.0], &[1100.0]).is_met());
        assert!(!measured("tcp-latency", &[11.0], &[10.0]).is_met());
    }

    #[test]
    fn numbers_are_rounded_and_grouped() {
        assert_eq!(
            [0.9712, 9.5, 130.4, 4719.0, 1_307_340.0].map(number),
            ["0.971", "9.50", "130", "4,719", "1,307,340"]
        );
        assert_eq!(median(&[4.0, 1.0, 2.0, 9.0]), 3.0);
    }
}
