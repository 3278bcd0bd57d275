//! Runs named steps, carries on after a failure, and sums up at the end.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// How much of an error the summary repeats.
const SUMMARY_LINES: usize = 8;

/// The steps so far.
#[derive(Default)]
pub struct Report {
    steps: Vec<(String, Duration, Result<()>)>,
    left_out: Vec<String>,
}

impl Report {
    /// Runs and times one step.
    pub fn step(&mut self, name: &str, work: impl FnOnce(&mut Self) -> Result<()>) {
        println!("\n==> {name}");
        let start = Instant::now();
        let result = work(self);
        if let Err(error) = &result {
            println!("{name} FAILED: {error:#}");
        }
        self.steps.push((name.to_owned(), start.elapsed(), result));
    }

    /// Records something that was not checked, and why. It is listed at the end, and is no failure.
    pub fn leave_out(&mut self, what: impl Display, why: impl Display) {
        let line = format!("{what}: {why}");
        println!("left out {line}");
        self.left_out.push(line);
    }

    /// Prints the summary. It is an error if any step failed.
    pub fn finish(self) -> Result<()> {
        let width = self.steps.iter().map(|(name, ..)| name.len()).max().unwrap_or(0);
        let mut failed = Vec::new();
        println!();
        for (name, time, result) in &self.steps {
            let verdict = match result {
                Ok(()) => "ok".to_owned(),
                Err(error) => {
                    failed.push(name.as_str());
                    let lines: Vec<_> = format!("{error:#}").lines().take(SUMMARY_LINES).map(String::from).collect();
                    format!("FAILED: {}", lines.join("\n    "))
                }
            };
            println!("{name:width$} {:6.1} s  {verdict}", time.as_secs_f64());
        }
        for line in &self.left_out {
            println!("left out {}", line.lines().next().unwrap_or_default());
        }
        println!("steps: {} passed, {} failed", self.steps.len() - failed.len(), failed.len());
        ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
        Ok(())
    }
}

/// One result for several that must all succeed, so that a failure hides none of the others.
pub fn all(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors: Vec<String> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

#[test]
fn steps_go_on_after_a_failure_and_the_end_names_each() {
    let mut report = Report::default();
    report.step("first", |_| all([Err(anyhow::anyhow!("a")), Ok(()), Err(anyhow::anyhow!("b"))]));
    report.step("second", |_| Ok(()));
    report.step("third", |_| anyhow::bail!("c"));
    assert_eq!(report.steps[0].2.as_ref().unwrap_err().to_string(), "a\nb");
    assert_eq!(report.finish().unwrap_err().to_string(), "failed: first, third");
}
