//! What the rendezvous tells people of why the group has not formed.

use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet};

use super::Rendezvous;
use super::driver::RootDoubt;
use super::messages::MAX_MISSING_RUNS;

impl Rendezvous {
    /// The host of `rank`: where it joined from, or else where it should be.
    pub fn host_of(&self, rank: Rank) -> Option<String> {
        let joined = self.root.as_ref().and_then(|root| root.seats.entry(rank)).map(|entry| &entry.identity.host);
        joined.or(self.config.expected_hosts.get(rank.index())).filter(|host| !host.is_empty()).cloned()
    }

    /// Why the root cannot be reached just now, to be quoted at the deadline.
    pub fn set_root_problem(&mut self, problem: String) {
        self.joiner.problem = problem;
    }

    /// What is odd about the root's address, if anything is.
    pub fn set_root_doubt(&mut self, doubt: Option<RootDoubt>) {
        self.doubt = doubt;
    }

    fn doubt(&self) -> Option<&str> {
        match self.doubt.as_ref()? {
            RootDoubt::Astray(text) => (!self.has_met).then_some(text),
            RootDoubt::Confined(text) => Some(text),
        }
    }

    /// The doubt, as the end of an error.
    pub(super) fn aside(&self) -> String {
        self.doubt().map_or(String::new(), |doubt| format!("; {doubt}"))
    }

    /// What this process knows of why the group has not formed, beyond who is missing.
    pub fn explain(&self) -> Option<String> {
        let problem = Some(&self.joiner.problem).filter(|problem| !problem.is_empty() && self.root.is_none());
        let known = [self.hindrance.as_deref(), problem.map(String::as_str), self.doubt()];
        known.into_iter().flatten().map(str::to_owned).reduce(|all, next| format!("{all}; {next}"))
    }

    pub(super) fn hindered_error(&self, rank: RankSet, hindrance: &str) -> Error {
        let who = if rank.is_empty() { "this process".into() } else { describe_ranks(&rank, |it| self.host_of(it)) };
        Error::new(ErrorKind::Exhausted, Phase::Join, format!("{who} cannot form the group: {hindrance}")).blaming(rank)
    }

    pub(super) fn missing_error(&self, missing: RankSet) -> Error {
        let (who, size) = (describe_ranks(&missing, |rank| self.host_of(rank)), self.config.claim.size);
        let (timeout, joined, root) = (self.config.timeout, size as usize - missing.len(), &self.config.root_label);
        // A joiner is told only so many runs, and its own rank may have been one of them.
        let at_most = if self.root.is_none() && missing.runs().len() + 1 >= MAX_MISSING_RUNS { "at most " } else { "" };
        let has_gone = |&rank: &Rank| self.root.as_ref().is_some_and(|root| root.seats.has_vanished(rank));
        let gone: RankSet = missing.iter().filter(has_gone).collect();
        let gone = match gone.is_empty() {
            true => String::new(),
            false => format!("; {} had come, and then died or lost touch", describe_ranks(&gone, |_| None)),
        };
        let text = format!(
            "{who} did not join within {timeout:?} ({at_most}{joined} of {size} met at {root}){gone}{}",
            self.aside()
        );
        Error::new(ErrorKind::Missing, Phase::Join, text).blaming(missing)
    }
}

/// Ranks for people: `rank 3 (host b)`, or `ranks 3, 17-18 (hosts b, c)`. Dots stand for hosts that are unknown or
/// too many.
pub(crate) fn describe_ranks(ranks: &RankSet, host_of: impl Fn(Rank) -> Option<String>) -> String {
    const SHOWN_HOSTS: usize = 8;
    const ASKED_RANKS: usize = 4096;
    let (mut hosts, mut has_more) = (Vec::<String>::new(), false);
    for host in ranks.iter().take(ASKED_RANKS).map(host_of) {
        match host {
            Some(host) if hosts.contains(&host) => {}
            Some(host) if hosts.len() < SHOWN_HOSTS => hosts.push(host),
            _ => has_more = true,
        }
    }
    if has_more && !hosts.is_empty() {
        hosts.push("...".into());
    }
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    match hosts.len() {
        0 => format!("rank{} {ranks}", plural(ranks.len())),
        count => format!("rank{} {ranks} (host{} {})", plural(ranks.len()), plural(count), hosts.join(", ")),
    }
}
