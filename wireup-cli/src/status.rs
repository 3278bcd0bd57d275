//! `wireup status`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Serialize;
use wireup_group::internal::{self, LocalJob, printable};
use wireup_group::{Error, ErrorKind, Phase, Rank, RankSet, Secret, Status};

use crate::screen::{self, BAD, GOOD, PLAIN, Screen, WARN, count};
use crate::{Exit, output, setting};

/// Someone is waiting at a keyboard, so a longer `WIREUP_TIMEOUT`, which is meant for the job, is cut to this.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long one local rank is given before the next is asked. It may be the very one that has stopped.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The most hosts that are named for one set of ranks.
const SHOWN_HOSTS: usize = 8;

pub fn main(address: Option<&str>, json: bool) -> Result<Exit, Error> {
    let timeout = match setting("WIREUP_TIMEOUT") {
        Some(text) => TIMEOUT.min(
            internal::parse_duration(&text)
                .map_err(|error| Error::new(error.kind(), error.phase(), format!("WIREUP_TIMEOUT: {error}")))?,
        ),
        None => TIMEOUT,
    };
    let answers = match address {
        Some(address) => vec![Ok(ask(address, timeout)?)],
        None => internal::local_jobs()?.iter().map(|job| ask_local(job, timeout)).collect(),
    };
    if answers.is_empty() {
        output::error("this user has no job on this machine; give host:port of a rank to ask one elsewhere");
    }
    let (mut screen, mut exit) = (Screen::for_stdout(), Exit::OK);
    for answer in answers {
        match answer {
            Ok(status) if json => screen.line(to_json(&status)),
            Ok(status) => draw(&mut screen, &status),
            Err(error) => exit = Exit::after(error),
        }
    }
    Ok(if output::out(&screen.finish()) { exit } else { Exit::FAILED })
}

/// The secrets of local jobs are not tried: they are not for whoever answers at `address`.
fn ask(address: &str, timeout: Duration) -> Result<Status, Error> {
    let secret = internal::variable("WIREUP_SECRET").map(Secret::new);
    wireup_group::status(address, secret, timeout).map_err(|error| match error.kind() {
        ErrorKind::Refused => {
            let advice = "set WIREUP_SECRET as the job has it, or give no address on one of the job's hosts";
            Error::new(error.kind(), error.phase(), format!("{error}; {advice}"))
        }
        _ => error,
    })
}

fn ask_local(job: &LocalJob, timeout: Duration) -> Result<Status, Error> {
    let deadline = Instant::now() + timeout;
    let mut first_error = None;
    // Every rank's best address comes before any rank's second.
    let most = job.ranks().iter().map(|rank| rank.addresses().len()).max().unwrap_or(0);
    for address in (0..most).flat_map(|i| job.ranks().iter().filter_map(move |rank| rank.addresses().get(i))) {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break;
        }
        match wireup_group::status(&address.to_string(), job.secret().map(Secret::new), left.min(LOCAL_TIMEOUT)) {
            Ok(status) => return Ok(status),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    let pids: Vec<_> = job.ranks().iter().take(SHOWN_HOSTS).map(|rank| rank.pid().to_string()).collect();
    let why = first_error.map(|error| format!(": {error}")).unwrap_or_default();
    let message = format!("no rank of job {} on this machine answers (pid {}){why}", job.job(), pids.join(", "));
    Err(Error::new(ErrorKind::Unreachable, Phase::Connect, message))
}

fn draw(screen: &mut Screen, status: &Status) {
    let attempt = if status.attempt.is_empty() { String::new() } else { format!(", attempt {}", status.attempt) };
    let (style, state) = match status.phase {
        _ if status.error.is_some() || !status.failed.is_empty() => (BAD, "failing".to_owned()),
        Phase::Setup | Phase::Join => (WARN, format!("starting, {} of {} joined", status.present.len(), status.size)),
        _ if !status.not_entered.is_empty() => (WARN, "waiting in a collective".to_owned()),
        Phase::Close => (GOOD, "closing".to_owned()),
        _ => (GOOD, "running".to_owned()),
    };
    screen.gap();
    screen.line(format_args!("job {}{}: {}", printable(&status.job), printable(&attempt), screen.paint(style, state)));
    let mut row = |style, label: &str, text: &str| screen.item(style, &format!("  {label:13}"), text);
    if let Some(error) = &status.error {
        row(BAD, "error", error.message());
    }
    let sets = [
        (BAD, "failed", &status.failed),
        (WARN, "missing", &status.missing),
        (WARN, "not entered", &status.not_entered),
    ];
    for (style, label, ranks) in sets.into_iter().filter(|(.., ranks)| !ranks.is_empty()) {
        row(style, label, &with_hosts(ranks, &status.hosts));
    }
    // Counted and not named, so that the only ranks on the screen are those to look at.
    let left = if status.left.is_empty() { String::new() } else { format!("; {} left", status.left.len()) };
    row(PLAIN, "present", &format!("{} of {}{left}", status.present.len(), count(status.size as usize, "rank")));
    let collective = status.collective.map(|number| format!(" number {number}")).unwrap_or_default();
    row(PLAIN, "phase", &format!("{}{collective}", status.phase));
}

/// `ranks 3-4 (host a), rank 9`.
fn with_hosts(ranks: &RankSet, hosts: &BTreeMap<Rank, String>) -> String {
    let mut rest = ranks.clone();
    let mut by_host = Vec::<(&str, RankSet)>::new();
    for (rank, host) in hosts.iter().filter(|(rank, _)| ranks.contains(**rank)) {
        let index = by_host.iter().position(|(known, _)| known == host).unwrap_or(by_host.len());
        if index < SHOWN_HOSTS {
            by_host.resize(by_host.len().max(index + 1), (host, RankSet::new()));
            by_host[index].1.insert(*rank);
            rest.remove(*rank);
        }
    }
    let named = by_host.iter().map(|(host, ranks)| format!("{} (host {host})", screen::ranks(ranks)));
    named.chain((!rest.is_empty()).then(|| screen::ranks(&rest))).collect::<Vec<_>>().join(", ")
}

fn to_json(status: &Status) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        job: &'a str,
        attempt: &'a str,
        rank: Option<u32>,
        size: u32,
        phase: &'a str,
        present: Vec<u32>,
        missing: Vec<u32>,
        failed: Vec<u32>,
        left: Vec<u32>,
        collective: Option<u64>,
        not_entered: Vec<u32>,
        hosts: BTreeMap<u32, &'a str>,
        error: Option<&'a str>,
        code: Option<&'a str>,
        blamed: Vec<u32>,
    }
    // Whoever answers chooses the sets, and a few bytes of runs can stand for billions of ranks.
    let list = |ranks: &RankSet| {
        ranks.iter().map(|rank| rank.0).take_while(|&rank| rank < status.size).take(1 << 22).collect()
    };
    let line = Line {
        job: &status.job,
        attempt: &status.attempt,
        rank: status.rank.map(|rank| rank.0),
        size: status.size,
        phase: status.phase.code(),
        present: list(&status.present),
        missing: list(&status.missing),
        failed: list(&status.failed),
        left: list(&status.left),
        collective: status.collective,
        not_entered: list(&status.not_entered),
        hosts: status.hosts.iter().map(|(rank, host)| (rank.0, host.as_str())).collect(),
        error: status.error.as_ref().map(Error::message),
        code: status.error.as_ref().map(|error| error.kind().code()),
        blamed: status.error.as_ref().map(|error| list(error.blamed())).unwrap_or_default(),
    };
    serde_json::to_string(&line).expect("every key is a string or a number")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_grouped_by_host_where_that_is_known() {
        let ranks = [3, 4, 7, 9].into_iter().map(Rank).collect();
        let hosts = [(1, "z"), (3, "a"), (7, "b"), (4, "a")].map(|(rank, host)| (Rank(rank), host.to_owned()));
        assert_eq!(with_hosts(&ranks, &hosts.into()), "ranks 3-4 (host a), rank 7 (host b), rank 9");
    }
}
