//! `wireup status`.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};
use wireup_group::internal::{self, LocalJob, printable};
use wireup_group::{DownRail, Error, ErrorKind, Phase, Rank, RankSet, Secret, Status, Traffic, Wait};

use crate::environment::setting;
use crate::exit::Exit;
use crate::output;
use crate::screen::{self, BAD, GOOD, PLAIN, Screen, WARN, count};

/// Someone is waiting at a keyboard, so a longer `WIREUP_TIMEOUT`, which is meant for the job, is cut to this.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long one local rank is given before the next is asked. It may be the very one that has stopped.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The most hosts that are named for one set of ranks.
const SHOWN_HOSTS: usize = 8;
/// The most waits, and rails, that are spelled out.
const SHOWN_LINES: usize = 16;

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

/// With `WIREUP_ENCRYPTION=on` not even the question is in the clear.
fn query(address: &str, secret: Option<Secret>, timeout: Duration) -> Result<Status, Error> {
    let encrypts = internal::Settings::encrypts_from_env()?;
    (if encrypts { wireup_group::status_encrypted } else { wireup_group::status })(address, secret, timeout)
}

/// The secrets of local jobs are not tried: they are not for whoever answers at `address`.
fn ask(address: &str, timeout: Duration) -> Result<Status, Error> {
    let secret = internal::variable("WIREUP_SECRET").map(Secret::new);
    query(address, secret, timeout).map_err(|error| match error.kind() {
        ErrorKind::Refused if error.message().contains("WIREUP_SECRET") => {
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
        match query(&address.to_string(), job.secret().map(Secret::new), left.min(LOCAL_TIMEOUT)) {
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
        _ if status.error.is_some() => (BAD, "failing".to_owned()),
        Phase::Setup | Phase::Join => (WARN, format!("starting, {} of {} joined", status.present.len(), status.size)),
        _ if !status.cycle.is_empty() => (BAD, "waiting in a cycle".to_owned()),
        _ if !status.not_entered.is_empty() => (WARN, "waiting in a collective".to_owned()),
        _ if !status.waits.is_empty() => (WARN, "waiting".to_owned()),
        _ if !status.silent.is_empty() => (WARN, "running, but not every rank answers".to_owned()),
        _ if !status.failed.is_empty() => (WARN, "running, without ranks that have failed".to_owned()),
        _ if !status.rails_down.is_empty() => (WARN, "running, with rails down".to_owned()),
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
        (WARN, "no answer", &status.silent),
    ];
    for (style, label, ranks) in sets.into_iter().filter(|(.., ranks)| !ranks.is_empty()) {
        row(style, label, &with_hosts(ranks, &status.hosts));
    }
    if !status.culprits.is_empty() {
        let verb = if status.culprits.len() == 1 { "waits" } else { "wait" };
        let what =
            if status.culprits == status.silent { "did not answer".into() } else { format!("{verb} for nobody") };
        row(BAD, "culprit", &format!("{} {what}", with_hosts(&status.culprits, &status.hosts)));
    }
    if let Some(first) = status.cycle.first() {
        let ranks = status.cycle.iter().map(|&rank| with_hosts(&rank.into(), &status.hosts));
        let mut ranks = shortened(ranks, status.cycle.len());
        ranks.push(format!("rank {first}"));
        row(BAD, "deadlock", &ranks.join(" -> "));
    }
    for wait in shortened(status.waits.iter().map(describe_wait), status.waits.len()) {
        row(WARN, "waiting", &wait);
    }
    let describe_rail = |rail: &DownRail| {
        let (near, far) = (with_hosts(&rail.rank.into(), &status.hosts), screen::ranks(&rail.peers));
        format!("{} of {near} to {far}: {}", rail.device, rail.problem)
    };
    // A dead NIC is at one end of many rails, and comes first.
    let mut rails: Vec<_> = status.rails_down.iter().collect();
    rails.sort_by_key(|rail| Reverse(rail.peers.len()));
    for rail in shortened(rails.into_iter().map(describe_rail), status.rails_down.len()) {
        row(WARN, "rail down", &rail);
    }
    // Counted and not named, so that the only ranks on the screen are those to look at.
    let left = if status.left.is_empty() { String::new() } else { format!("; {} left", status.left.len()) };
    row(PLAIN, "present", &format!("{} of {}{left}", status.present.len(), count(status.size as usize, "rank")));
    let collective = status.collective.map(|number| format!(" number {number}")).unwrap_or_default();
    row(PLAIN, "phase", &format!("{}{collective}", status.phase));
    for (device, rate) in &status.rates {
        let [sent, received] = [rate.sent, rate.received].map(|rate| screen::rate(rate as f64));
        row(PLAIN, "rate", &format!("{device} sends {sent}, receives {received}"));
    }
}

/// `rank 1 for rank 2, in recv with tag 7, for 3.0 s`.
fn describe_wait(wait: &Wait) -> String {
    let awaited = match (wait.awaited.is_empty(), wait.call.as_str()) {
        (false, _) => format!(" for {}", screen::ranks(&wait.awaited)),
        (true, "recv" | "probe") => " for any rank".to_owned(),
        (true, _) => String::new(),
    };
    let tag = wait.tag.map(|tag| format!(" with tag {tag}")).unwrap_or_default();
    let time = screen::time(wait.time.as_secs_f64() * 1e6);
    format!("{}{awaited}, in {}{tag}, for {time}", screen::ranks(&wait.ranks), wait.call)
}

fn shortened(lines: impl Iterator<Item = String>, all: usize) -> Vec<String> {
    lines.take(SHOWN_LINES).chain((all > SHOWN_LINES).then(|| format!("and {} more", all - SHOWN_LINES))).collect()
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
        culprits: Vec<u32>,
        cycle: Vec<u32>,
        silent: Vec<u32>,
        waits: Vec<Value>,
        rails_down: Vec<Value>,
        rates: BTreeMap<&'a str, Value>,
    }
    // Whoever answers chooses the sets, and a few bytes of runs can stand for billions of ranks.
    let room = Cell::new(1 << 23);
    let list = |ranks: &RankSet| {
        let known = ranks.iter().map(|rank| rank.0).take_while(|&rank| rank < status.size);
        let list: Vec<u32> = known.take(room.get()).collect();
        room.set(room.get() - list.len());
        list
    };
    let wait = |it: &Wait| {
        let (tag, seconds) = (it.tag.map(|tag| tag.0), it.time.as_secs_f64());
        json!({"ranks": list(&it.ranks), "awaited": list(&it.awaited), "call": it.call, "tag": tag, "seconds": seconds})
    };
    let rail = |it: &DownRail| json!({"rank": it.rank.0, "device": it.device, "peers": list(&it.peers), "problem": it.problem});
    let rate = |it: &Traffic| json!({"sent_bytes_s": it.sent, "received_bytes_s": it.received});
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
        culprits: list(&status.culprits),
        cycle: status.cycle.iter().map(|rank| rank.0).collect(),
        silent: list(&status.silent),
        waits: status.waits.iter().map(wait).collect(),
        rails_down: status.rails_down.iter().map(rail).collect(),
        rates: status.rates.iter().map(|(device, it)| (device.as_str(), rate(it))).collect(),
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
