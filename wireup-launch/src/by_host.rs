//! A rank, a size and a root from a host file alone, for jobs that `pdsh` or a loop of `ssh` starts.

use std::collections::HashSet;
use std::net::IpAddr;

use wireup_core::{Error, PortRange, Rank, printable};

use crate::channel::beacon::{self, Beacon};
use crate::channel::exchange::Channel;
use crate::errors::invalid;
use crate::hostfile::short_name;
use crate::launcher::Way;
use crate::settings::Settings;

const ORIGIN: &str = "WIREUP_HOSTFILE";

impl Settings {
    /// Whether a host file is all that there is to go by. It is asked last, since a builder may yet give a size.
    pub fn goes_by_host(&self) -> bool {
        self.size.is_none() && self.rank.is_none() && self.launcher.hint.is_none() && !self.expected_hosts.is_empty()
    }

    /// If so, finds this process in that file.
    pub fn place_by_host(&mut self) -> Result<(), Error> {
        if !self.goes_by_host() {
            return Ok(());
        }
        let addresses: Vec<_> = wireup_os::interfaces::list().unwrap_or_default().iter().map(|it| it.ip).collect();
        self.place_as(&wireup_os::host::name(), &addresses)
    }

    pub(crate) fn place_as(&mut self, name: &str, addresses: &[IpAddr]) -> Result<(), Error> {
        let mut hosts = self.expected_hosts.clone();
        // With nothing to tell its processes apart, a host has one, whatever its count.
        if self.local_rank.is_none() {
            let mut seen = HashSet::new();
            hosts.retain(|host| seen.insert(plain(host)));
        }
        let own = own_entry(&hosts, name, addresses)?;
        let places: Vec<u32> = (0..).zip(&hosts).filter(|(_, host)| plain(host) == own).map(|it| it.0).collect();
        let local_rank = self.local_rank.unwrap_or(0);
        let rank = *places.get(local_rank as usize).ok_or_else(|| {
            invalid(format!("WIREUP_LOCAL_RANK is {local_rank}, but {ORIGIN} has {} places on {own}", places.len()))
        })?;
        (self.rank, self.size, self.size_origin) = (Some(Rank(rank)), Some(hosts.len() as u32), ORIGIN.to_owned());
        (self.local_rank, self.local_size) = (Some(local_rank), Some(places.len() as u32));
        self.launcher.name = Some(ORIGIN);
        if self.root.is_none() && self.launcher.way == Way::None {
            // The size is no part of it, so that ranks whose files differ meet, and are told so.
            let step = format!("hosts-{}.{}", self.job.as_deref().unwrap_or(""), self.attempt.as_deref().unwrap_or(""));
            let first = if places[0] == 0 { "127.0.0.1".to_owned() } else { hosts[0].clone() };
            let range = self.listen_ports.map_or(beacon::DEFAULT_PORTS, PortRange::ports);
            let step = step.escape_default().to_string();
            self.launcher.way = Way::Channel(Channel::Beacon(Beacon { step, hosts: vec![first], range }));
        }
        self.expected_hosts = hosts;
        Ok(())
    }
}

fn plain(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

/// The entry that means this host: its name, perhaps with a domain on one side only, or an address.
///
/// Names are not resolved, since every host of a large job would look up half of the others.
fn own_entry(hosts: &[String], name: &str, addresses: &[IpAddr]) -> Result<String, Error> {
    let name = plain(name);
    let is_own = |host: &String| match host.parse::<IpAddr>() {
        Ok(ip) => addresses.contains(&ip),
        Err(_) => *host == name || short_name(host) == name || *host == short_name(&name) || host == "localhost",
    };
    let mut matches = hosts.iter().map(|host| plain(host)).filter(is_own);
    if let Some(first) = matches.next() {
        return match matches.find(|other| *other != first) {
            None => Ok(first),
            Some(other) => Err(invalid(format!("{ORIGIN} has {first} and {other}, and either may be this host"))),
        };
    }
    Err(invalid(format!(
        "this host, {}, is not in {ORIGIN} by that name or by a numeric address, and no launcher or WIREUP_SIZE gives it a rank",
        printable(&name)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hostfile::parse_hosts;

    fn place(file: &str, name: &str, local_rank: Option<u32>) -> Result<(u32, u32), String> {
        let expected_hosts = parse_hosts(file.as_bytes()).unwrap();
        let mut settings = Settings { expected_hosts, local_rank, ..Settings::default() };
        settings.place_as(name, &[[10, 0, 0, 7].into()]).map_err(|error| error.to_string())?;
        Ok((settings.rank.unwrap().0, settings.size.unwrap()))
    }

    #[test]
    fn a_host_is_found_however_it_is_written() {
        for (entry, name) in [("b", "b"), ("B", "b.example"), ("b.example.", "B"), ("10.0.0.7", "x")] {
            assert_eq!(place(&format!("a\n{entry}\nc\n"), name, None), Ok((1, 3)), "{entry} {name}");
        }
        assert_eq!(place("b.one\nb.two\n", "b.two", None), Ok((1, 2)));
        assert!(place("b.one\nb.two\n", "b", None).unwrap_err().contains("b.one and b.two"));
        assert!(place("a\nb.one\n", "b.two", None).unwrap_err().contains("this host, b.two, is not in"));
        assert!(place("b\n10.0.0.7\n", "b", None).unwrap_err().contains("b and 10.0.0.7"));
        assert!(place("10.0.0.1\n", "10", None).is_err());
    }

    #[test]
    fn counts_matter_only_with_a_local_rank() {
        assert_eq!(place("a slots=4\nb slots=2\n", "b", None), Ok((1, 2)));
        assert_eq!(place("a slots=4\nb slots=2\n", "b", Some(1)), Ok((5, 6)));
        assert!(place("a slots=4\nb slots=2\n", "b", Some(2)).unwrap_err().contains("has 2 places on b"));
    }
}
