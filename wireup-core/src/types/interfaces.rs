//! The network settings that every transport obeys: which interfaces, and which ports.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;

use crate::{Error, ErrorKind, Phase};

fn malformed(text: &str, why: &str) -> Error {
    Error::new(ErrorKind::Settings, Phase::Setup, format!("\"{text}\" {why}"))
}

/// Chooses network interfaces, in the syntax of `NCCL_SOCKET_IFNAME` extended with subnets.
///
/// It is a comma-separated list of name prefixes, addresses or subnets. A leading `^` excludes what the list names,
/// and a leading `=` (after any `^`) makes its names exact.
///
/// ```
/// use wireup_core::InterfaceFilter;
///
/// let filter: InterfaceFilter = "^docker,172.17.0.0/16".parse()?;
/// assert!(filter.allows("eth0", "10.0.0.1".parse()?));
/// assert!(!filter.allows("docker0", "10.9.0.1".parse()?));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InterfaceFilter {
    text: String,
    excludes: bool,
    patterns: Vec<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Pattern {
    Prefix(String),
    Exact(String),
    Subnet(IpNet),
}

impl InterfaceFilter {
    /// Loopback addresses alone.
    pub fn loopback() -> InterfaceFilter {
        "127.0.0.0/8,::1".parse().expect("the literal is well-formed")
    }

    /// Whether the address `ip` of the interface `name` may be used.
    pub fn allows(&self, name: &str, ip: IpAddr) -> bool {
        let named = self.patterns.iter().any(|pattern| match pattern {
            Pattern::Prefix(prefix) => name.starts_with(prefix),
            Pattern::Exact(exact) => name == exact,
            Pattern::Subnet(subnet) => subnet.contains(&ip),
        });
        named != self.excludes
    }

    /// Whether this is a `^` list, which leaves the choice among the rest to the transport.
    pub fn is_exclusion(&self) -> bool {
        self.excludes
    }
}

impl FromStr for InterfaceFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<InterfaceFilter, Error> {
        fn strip(text: &str, mark: char) -> (bool, &str) {
            text.strip_prefix(mark).map_or((false, text), |rest| (true, rest.trim_start()))
        }
        let text = text.trim();
        let (excludes, list) = strip(text, '^');
        let (all_exact, list) = strip(list, '=');
        let mut patterns = Vec::new();
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (negated, item) = strip(item, '^');
            let (exact, item) = strip(item, '=');
            if negated && !excludes {
                return Err(malformed(
                    text,
                    "mixes interfaces to use with interfaces to exclude; put ^ first, or nowhere",
                ));
            }
            patterns.push(if let Ok(subnet) = item.parse().or_else(|_| item.parse::<IpAddr>().map(IpNet::from)) {
                Pattern::Subnet(subnet)
            } else if item.is_empty() || item.contains(|c: char| "/^=*;\"'".contains(c) || c.is_whitespace()) {
                return Err(malformed(
                    text,
                    "is not a comma-separated list of name prefixes or subnets (eth,10.1.0.0/16)",
                ));
            } else if exact || all_exact {
                Pattern::Exact(item.to_owned())
            } else {
                Pattern::Prefix(item.to_owned())
            });
        }
        if patterns.is_empty() {
            return Err(malformed(text, "names no interface"));
        }
        Ok(InterfaceFilter { text: text.to_owned(), excludes, patterns })
    }
}

impl fmt::Display for InterfaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The ports that listeners may bind, written `40000-40100` or as one port.
///
/// ```
/// let range: wireup_core::PortRange = "40000 - 40100".parse()?;
/// assert_eq!(range.ports(), 40000..=40100);
/// # Ok::<(), wireup_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// The ports, of which there is at least one.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.first..=self.last
    }
}

impl FromStr for PortRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<PortRange, Error> {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(PortRange { first, last }),
            _ => Err(malformed(text, "is not a rising range of ports from 1 to 65535, such as 40000-40100")),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
