//! What `check` and `bench` do alike as one rank of a job.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use wireup_group::{Builder, Error, ErrorKind, Group, Notice, Phase, Rank};

use crate::exit::Exit;
use crate::output;
use crate::progress::Progress;

/// Decides what a rank says on standard error.
pub struct Voice {
    pub progress: Progress,
    rank: Option<Rank>,
    /// Under `-n` all ranks share a stream and their settings, so rank 0 speaks for them where it can.
    defers: bool,
    hushed: Arc<AtomicBool>,
}

impl Voice {
    pub fn new(rank: Option<Rank>, is_forked: bool) -> Voice {
        let is_root = rank == Some(Rank::ROOT);
        let defers = is_forked && !is_root;
        let progress = if is_root { Progress::start() } else { Progress::default() };
        Voice { progress, rank, defers, hushed: Arc::new(AtomicBool::new(defers)) }
    }

    /// Joins, showing who is awaited.
    pub fn join(&mut self, builder: Builder) -> Result<Group, Error> {
        let (progress, hushed) = (self.progress.clone(), self.hushed.clone());
        let prefix = self.prefix();
        let group = builder
            .on_notice(move |notice| match notice {
                Notice::Joining { size, missing, .. } if !missing.is_empty() => progress.set(|| {
                    format!(
                        "joined {} of {size}, waiting for {missing}",
                        (*size as usize).saturating_sub(missing.len())
                    )
                }),
                Notice::Warning(text) if !hushed.load(Ordering::Relaxed) => {
                    output::error(format_args!("{prefix}{text}"))
                }
                _ => {}
            })
            .join()?;
        self.progress.set(String::new);
        self.rank = group.job_rank(group.rank());
        Ok(group)
    }

    /// Drops the library's warnings from now on.
    pub fn hush(&self) {
        self.hushed.store(true, Ordering::Relaxed);
    }

    /// Says why this rank fails.
    pub fn fail(&self, error: &Error) -> Exit {
        self.progress.end();
        let exit = Exit::of(error);
        let blamed = error.blamed();
        let is_elsewhere =
            !blamed.is_empty() && blamed.iter().all(|rank| rank != Rank::ROOT && Some(rank) != self.rank);
        if !(self.defers && (exit == Exit::USAGE || is_elsewhere)) {
            output::error(format_args!("{}{error}", self.prefix()));
        }
        exit
    }

    /// Not `rank 2:`, so that a search of the log for `rank 2` finds only the lines that blame it.
    fn prefix(&self) -> String {
        self.rank.map_or_else(String::new, |rank| format!("[{rank}] "))
    }
}

/// The settings of a rank that a launcher has started.
pub fn settings() -> Result<Builder, Error> {
    let builder = Builder::from_env()?;
    if builder.plan().size.is_none() {
        // This fails at once, and says what in the environment comes close to a launcher or a size.
        let problem = builder.join().err().map(|error| error.to_string()).unwrap_or_default();
        let advice = format!("{problem}. To start ranks on this machine, add `-n N`");
        return Err(Error::new(ErrorKind::Settings, Phase::Setup, advice));
    }
    Ok(builder)
}
