//! The root's address and the advertised ones, before any name is resolved.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use wireup_core::{Error, PortRange};

use crate::environment::Environment;
use crate::errors::{invalid, malformed};

/// A host name or IP literal, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootAddress {
    /// Without brackets.
    pub host: String,
    /// 0 stands for any free port.
    pub port: u16,
}

impl RootAddress {
    /// Whether it is *written* as loopback. A name that merely resolves to loopback here may be reachable elsewhere.
    pub fn is_loopback(&self) -> bool {
        self.host.trim_end_matches('.').eq_ignore_ascii_case("localhost")
            || self.host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }

    /// Reads `WIREUP_ROOT`.
    pub(crate) fn from_wireup(env: &Environment) -> Result<Option<RootAddress>, Error> {
        env.parse("WIREUP_ROOT", |text| match text.parse()? {
            RootAddress { port: 0, .. } => Err(malformed(text, "has port 0, which the other ranks could not find")),
            root => Ok(root),
        })
    }

    /// Reads `MASTER_ADDR` and `MASTER_PORT`.
    pub(crate) fn from_master(env: &Environment) -> Result<Option<RootAddress>, Error> {
        let port = env.parse("MASTER_PORT", parse_master_port)?;
        let Some((host, port_in_address)) = env.parse("MASTER_ADDR", split)? else { return Ok(None) };
        let address = env.show("MASTER_ADDR");
        match (port, port_in_address) {
            (Some(port), Some(other)) if port != other => {
                Err(invalid(format!("{address} and {} give two different ports", env.show("MASTER_PORT"))))
            }
            (Some(port), _) | (None, Some(port @ 1..)) => Ok(Some(RootAddress { host, port })),
            (None, _) => Err(invalid(format!("{address} is set, but MASTER_PORT is not"))),
        }
    }
}

/// An address at which others reach this process, although it is on no interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertised {
    /// A name or an IP literal, without brackets.
    pub host: String,
    /// The ports that lead to those which are listened on, unless they are the same.
    pub ports: Option<PortRange>,
}

/// Reads a list of `host`, `host:port` or `host:first-last`, separated by commas or blanks.
pub fn parse_advertised(text: &str) -> Result<Vec<Advertised>, Error> {
    let one = |item: &str| {
        let is_port = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        let ends_in_port = |start: &str| start.rsplit_once(':').is_some_and(|(_, port)| is_port(port));
        let (start, last) = match item.rsplit_once('-') {
            Some((start, last)) if ends_in_port(start) && is_port(last) => (start, Some(last)),
            _ => (item, None),
        };
        let (host, first) = split(start)?;
        let is_one_host = |ip: IpAddr| !ip.is_unspecified() && !ip.is_multicast();
        if host.contains('%') || host.parse().is_ok_and(|ip| !is_one_host(ip)) {
            return Err(malformed(item, "is not an address that another host could dial"));
        }
        let ports = match (first, last) {
            (None, None) => None,
            (None, Some(_)) => return Err(malformed(item, "is ambiguous; write [address]:first-last for IPv6")),
            (Some(first), last) => {
                let ports = last.map_or(first.to_string(), |last| format!("{first}-{last}")).parse();
                Some(ports.map_err(|_| malformed(item, "needs a port from 1 to 65535, or a rising range of them"))?)
            }
        };
        Ok(Advertised { host, ports })
    };
    let items = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
    let all: Vec<_> = items.map(one).collect::<Result<_, _>>()?;
    if all.is_empty() { Err(malformed(text, "gives no address")) } else { Ok(all) }
}

fn parse_master_port(text: &str) -> Result<u16, Error> {
    if text.contains("://") {
        return Err(malformed(
            text,
            "is not a port. Kubernetes sets this variable for a Service named \"master\": set MASTER_PORT in the pod, \
             rename the Service, set enableServiceLinks: false, or set WIREUP_ROOT",
        ));
    }
    text.parse().ok().filter(|&port| port > 0).ok_or_else(|| malformed(text, "is not a port from 1 to 65535"))
}

/// Splits `host`, `host:port`, `[v6]:port` or a bare IPv6 address, any of them perhaps behind `tcp://`.
fn split(text: &str) -> Result<(String, Option<u16>), Error> {
    let rest = match text.trim().split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/').trim(),
        Some(_) => return Err(malformed(text, "has a scheme other than tcp://; write host:port")),
        None => text.trim(),
    };
    let (host, port) = if let Some(bracketed) = rest.strip_prefix('[') {
        match bracketed.split_once(']').map(|(host, after)| (host.trim(), after.trim())) {
            Some((host, "")) if is_ipv6(host) => (host, None),
            Some((host, after)) if is_ipv6(host) && after.starts_with(':') => (host, Some(&after[1..])),
            _ => return Err(malformed(text, "is not an IPv6 address in brackets and a port, such as [::1]:29500")),
        }
    } else if is_ipv6(rest) {
        (rest, None)
    } else {
        match rest.rsplit_once(':') {
            Some((host, _)) if host.contains(':') => {
                return Err(malformed(text, "is ambiguous; write host:port, or [address]:port for IPv6"));
            }
            Some((host, port)) => (host.trim(), Some(port)),
            None => (rest, None),
        }
    };
    if !is_ipv6(host) && !is_host_name(host) {
        return Err(malformed(text, "does not give one host name or IP address"));
    }
    let port = port.map(|port| port.trim().parse()).transpose();
    Ok((host.to_owned(), port.map_err(|_| malformed(text, "does not end in a port from 1 to 65535"))?))
}

pub(crate) fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
    address.parse::<Ipv6Addr>().is_ok() && is_word(zone)
}

/// A name or a dotted quad. The resolver would read `10.1` as 10.0.0.1, and `010.0.0.1` as 8.0.0.1.
pub(crate) fn is_host_name(text: &str) -> bool {
    is_word(text) && (text.contains(|c: char| c.is_ascii_alphabetic()) || text.parse::<Ipv4Addr>().is_ok())
}

fn is_word(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl FromStr for RootAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<RootAddress, Error> {
        match split(text)? {
            (host, Some(port)) => Ok(RootAddress { host, port }),
            (_, None) => Err(malformed(text, "has no port; write host:port, or [address]:port for IPv6")),
        }
    }
}

/// Reads a comma-separated list of `host:port`.
pub fn parse_members(text: &str) -> Result<Vec<RootAddress>, Error> {
    let member = |text: &str| match text.parse()? {
        RootAddress { port: 0, .. } => Err(malformed(text, "has port 0, at which no member can listen")),
        member => Ok(member),
    };
    text.split(',').map(str::trim).filter(|member| !member.is_empty()).map(member).collect()
}

impl From<SocketAddr> for RootAddress {
    fn from(address: SocketAddr) -> RootAddress {
        let host = match address {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        RootAddress { host, port: address.port() }
    }
}

impl fmt::Display for RootAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RootAddress { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
