//! `wireup check`.
//!
//! Each rank tests the links that lead to it ([`sample`], [`probe`], [`timing`]) while it answers the others
//! ([`session`]). Rank 0 collects their reports ([`gather`]), has suspects tested again ([`retest`]), judges
//! ([`verdict`], [`gaps`], [`gate`], [`speed`]) and shows the result ([`summary`], [`files`]). A failure is isolated to
//! its peer and no phase may use up the deadline, so one run finds everything that is wrong.

mod digest;
mod files;
mod gaps;
mod gate;
mod gather;
mod hosts;
mod json;
mod load;
mod map;
mod nics;
mod page;
mod probe;
mod rates;
mod report;
mod retest;
mod run;
mod sample;
mod session;
mod speed;
mod summary;
#[cfg(test)]
mod tests;
mod timing;
mod verdict;

use std::io::IsTerminal;

use wireup_group::Rank;

use self::digest::Digest;
use self::run::Run;
use self::speed::Speeds;
use self::summary::Summary;
use crate::args::Check;
use crate::exit::Exit;
use crate::rank::{self, Voice};
use crate::screen::{self, BAD, Screen};
use crate::{local, output};

pub fn main(args: &Check) -> Exit {
    match args.ranks {
        Some(size) => local::fork_ranks(size, || one_rank(args)),
        None => one_rank(args),
    }
}

fn one_rank(args: &Check) -> Exit {
    let mut run = Run::default();
    let builder = rank::settings();
    let rank = builder.as_ref().ok().and_then(|builder| builder.plan().rank);
    let mut voice = Voice::new(rank, args.ranks.is_some());
    if rank.is_none_or(|rank| rank == Rank::ROOT) {
        files::prepare(args);
    }
    let error = builder.and_then(|builder| run.check(args, builder, &mut voice)).err();
    voice.progress.end();

    let summary = run.judged.as_ref().map(|(witnesses, hosts, verdict)| Summary {
        witnesses,
        hosts,
        verdict,
        speeds: Speeds::new(witnesses, hosts),
    });
    let mut screen = Screen::for_stdout();
    match (&summary, &error) {
        _ if args.json => screen.line(json::line(&run, summary.as_ref(), error.as_ref())),
        (Some(summary), _) => summary.draw(&mut screen, &run.setting, &run.phases, error.as_ref()),
        (None, Some(error)) if run.rank == Some(Rank::ROOT) && Exit::of(error) == Exit::FAILED => {
            screen.item(BAD, "FAILED: ", error.message());
        }
        (None, _) => {}
    }
    let text = screen.finish();
    let mut is_written = text.is_empty() || output::out(&text);
    if run.rank == Some(Rank::ROOT) && files::are_asked(args) {
        let digest = Digest::new(&run, summary.as_ref(), error.as_ref());
        is_written &= files::write(args, &digest, summary.as_ref());
    }
    let is_shown = !args.json && !text.is_empty();
    match error {
        // The screen has said it, to the same terminal.
        Some(error) if is_shown && std::io::stdout().is_terminal() && std::io::stderr().is_terminal() => {
            Exit::of(&error)
        }
        Some(error) if is_shown && summary.is_some() => {
            let whom = (!error.blamed().is_empty()).then(|| format!(", and blames {}", screen::ranks(error.blamed())));
            output::error(format_args!(
                "[0] the check has failed{}; standard output says why",
                whom.unwrap_or_default()
            ));
            Exit::of(&error)
        }
        // Rank 0 says it once, for the job.
        Some(error) if run.has_verdict => Exit::of(&error),
        Some(error) => voice.fail(&error),
        None if is_written => Exit::OK,
        None => Exit::FAILED,
    }
}
