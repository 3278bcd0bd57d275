//! What a peer needs in order to dial this transport.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use wireup_core::transport::MAX_LOCATOR_BYTES;

const VERSION: u8 = 1;

/// How peers make their UCP endpoints to this transport. Both ends of a link must have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Addressing {
    /// From its worker address, which they fetch over a small TCP side channel.
    #[default]
    WorkerAddress,
    /// By host and port, through a UCP listener and UCX's own connection manager.
    HostAndPort,
}

/// Random bytes that only those who were given the locator know. The dialler shows one half and the listener the
/// other, so that neither hands UCX an address from a stranger.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proofs {
    pub dialler: u64,
    pub listener: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locator {
    pub addressing: Addressing,
    pub port: u16,
    /// Tells network stacks apart, and so whether a loopback address means anything to the dialler.
    pub network: u32,
    pub proofs: Proofs,
    /// At least one, best first.
    pub addresses: Vec<IpAddr>,
}

impl Locator {
    /// Names the worker behind this locator, without giving away either proof.
    pub fn worker(&self) -> u64 {
        self.proofs.dialler ^ self.proofs.listener
    }

    /// The last addresses are left out if they do not fit.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, u8::from(self.addressing == Addressing::HostAndPort)];
        bytes.extend(self.port.to_le_bytes());
        bytes.extend(self.network.to_le_bytes());
        bytes.extend(self.proofs.dialler.to_le_bytes());
        bytes.extend(self.proofs.listener.to_le_bytes());
        for address in &self.addresses {
            let entry = match address {
                IpAddr::V4(ip) => [&[4][..], &ip.octets()].concat(),
                IpAddr::V6(ip) => [&[6][..], &ip.octets()].concat(),
            };
            if bytes.len() + entry.len() <= MAX_LOCATOR_BYTES {
                bytes.extend(entry);
            }
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Locator> {
        if bytes.len() > MAX_LOCATOR_BYTES {
            return None;
        }
        let bytes = &mut bytes;
        let addressing = match take(bytes)? {
            [VERSION, 0] => Addressing::WorkerAddress,
            [VERSION, 1] => Addressing::HostAndPort,
            _ => return None,
        };
        let port = u16::from_le_bytes(take(bytes)?);
        let network = u32::from_le_bytes(take(bytes)?);
        let proofs = Proofs { dialler: u64::from_le_bytes(take(bytes)?), listener: u64::from_le_bytes(take(bytes)?) };
        let mut addresses = Vec::new();
        while let Some([family]) = take(bytes) {
            let address = match family {
                4 => IpAddr::from(take::<4>(bytes)?),
                6 => IpAddr::from(take::<16>(bytes)?),
                _ => return None,
            };
            addresses.push(address);
        }
        (!addresses.is_empty()).then_some(Locator { addressing, port, network, proofs, addresses })
    }
}

/// Takes `N` bytes off the front.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (front, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*front)
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, &ip) in self.addresses.iter().enumerate() {
            write!(f, "{}{}", if i > 0 { " or " } else { "" }, SocketAddr::new(ip, self.port))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn locator(addresses: Vec<IpAddr>) -> Locator {
        let proofs = Proofs { dialler: 3, listener: 4 };
        Locator { addressing: Addressing::WorkerAddress, port: 258, network: 9, proofs, addresses }
    }

    #[test]
    fn golden_bytes() {
        let locator = locator(vec![[10, 0, 0, 2].into()]);
        let bytes = [1, 0, 2, 1, 9, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 4, 10, 0, 0, 2];
        assert_eq!(locator.encode(), bytes);
        assert_eq!(locator.to_string(), "10.0.0.2:258");
        assert_eq!(Locator::decode(&bytes), Some(locator));
        assert!((0..bytes.len()).all(|len| Locator::decode(&bytes[..len]).is_none()));
    }

    #[test]
    fn the_best_addresses_are_kept_when_not_all_fit() {
        let addresses: Vec<IpAddr> = (0..9).map(|i| [0xfd00, 0, 0, 0, 0, 0, 0, i].into()).collect();
        assert_eq!(Locator::decode(&locator(addresses.clone()).encode()).unwrap().addresses, addresses[..3]);
    }
}
