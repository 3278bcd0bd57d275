//! How a process tells others where to reach it: whole in a hello or a roster, and compact in an [`Address`].

use std::fmt;
use std::net::IpAddr;

use crate::transport::{LinkLayer, MAX_LOCATOR_BYTES, MAX_NICS, Nic, TransportInfo};
use crate::types::ids::Incarnation;
use crate::types::text::MAX_NAME_BYTES;
use crate::wire::codec::{Decoded, Malformed, Put, Reader};
use crate::{Error, ErrorKind, Phase};

/// The most bytes that an [`Address`] has.
pub const MAX_ADDRESS_BYTES: usize = 128;
const ADDRESS_VERSION: u8 = 1;
const MAX_DEVICE_NAME_BYTES: usize = 72;
/// Is set in the byte for an address's family if it is on no interface.
const OUTSIDE: u8 = 8;

/// All the addresses of one process on one transport, which only ever travel together (I3).
///
/// Both ends name a [`Nic`] by its index. One with an empty locator holds the place of one that was left out,
/// or has gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Advert {
    /// See [`Process::network`](crate::transport::Process::network).
    pub network: u64,
    /// How often the addresses have changed. Only their owner counts, and a higher count replaces a lower one.
    pub revision: u32,
    /// Where it listens.
    pub nics: Vec<Nic>,
}

/// Who a process is, and where.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    /// What the protocol goes by.
    pub incarnation: Incarnation,
    /// For people.
    pub host: String,
    /// For people.
    pub pid: u32,
    /// Its addresses.
    pub advert: Advert,
}

impl Advert {
    pub(crate) fn of(info: &TransportInfo) -> Result<Advert, Error> {
        let fits = |nic: &Nic| (1..=MAX_LOCATOR_BYTES).contains(&nic.locator.len());
        if info.nics.is_empty() || info.nics.len() > MAX_NICS || !info.nics.iter().all(fits) {
            let problem = format!(
                "the {} transport must offer 1 to {MAX_NICS} addresses of 1 to {MAX_LOCATOR_BYTES} bytes each",
                info.name
            );
            return Err(Error::new(ErrorKind::Unavailable, Phase::Setup, problem));
        }
        Ok(Advert { network: info.process.network, revision: 0, nics: info.nics.clone() })
    }

    /// The revision that follows this one, unless `nics` changes nothing or breaks the transport's contract.
    pub(crate) fn revised(&self, nics: Vec<Nic>) -> Option<Advert> {
        let fits = (self.nics.len()..=MAX_NICS).contains(&nics.len())
            && nics.iter().all(|nic| nic.locator.len() <= MAX_LOCATOR_BYTES);
        (fits && nics != self.nics).then(|| Advert { revision: self.revision.saturating_add(1), nics, ..*self })
    }

    /// The locator of entry `index`, which is empty if there is none.
    pub(crate) fn locator(&self, index: u8) -> &[u8] {
        self.nics.get(usize::from(index)).map_or(&[], |nic| &nic.locator)
    }

    /// Whether there is an entry `index`, and it holds no address.
    pub(crate) fn lacks(&self, index: u8) -> bool {
        self.nics.get(usize::from(index)).is_some_and(|nic| nic.locator.is_empty())
    }

    /// The addresses that could lead beyond this host and its cables: all but loopback and link-local ones.
    pub fn routable(&self) -> impl Iterator<Item = &Nic> {
        let is_near = |(ip, _): (IpAddr, u8)| match ip {
            IpAddr::V4(ip) => ip.is_loopback() || ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_loopback() || ip.is_unicast_link_local(),
        };
        let networks = self.nics.iter().filter(|nic| nic.link_layer != LinkLayer::SharedMemory);
        networks.filter(move |nic| !nic.locator.is_empty() && !nic.subnet.is_some_and(is_near))
    }

    /// The same advert with only the entries of one device.
    pub(crate) fn pinned(&self, device: &str) -> Advert {
        let nics = self.nics.iter().map(|nic| if nic.name == device { nic.clone() } else { left_out() });
        Advert { nics: nics.collect(), ..*self }
    }

    /// Appends it to a message.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.u64(self.network).u32(self.revision).u8(self.nics.len() as u8);
        for nic in &self.nics {
            encode_place(nic, out.text(&nic.name, MAX_DEVICE_NAME_BYTES));
        }
    }

    /// Takes one off untrusted bytes.
    pub fn decode(reader: &mut Reader<'_>) -> Decoded<Advert> {
        let (network, revision, count) = (reader.u64()?, reader.u32()?, usize::from(reader.u8()?));
        if count > MAX_NICS {
            return Err(Malformed("it lists too many addresses"));
        }
        let nics = (0..count).map(|_| decode_place(reader.text(MAX_DEVICE_NAME_BYTES)?, reader));
        Ok(Advert { network, revision, nics: nics.collect::<Decoded<_>>()? })
    }
}

impl Identity {
    /// What people call it when it has no other name.
    pub fn title(&self) -> String {
        if self.host.is_empty() { "the listener".into() } else { format!("the peer ({self})") }
    }

    /// Whoever listens at one of `locators`.
    pub fn whoever(locators: &[Vec<u8>]) -> Identity {
        let nics = locators.iter().take(MAX_NICS).map(|locator| Nic::new("", None, locator.clone())).collect();
        Identity {
            incarnation: Incarnation::ANY,
            host: String::new(),
            pid: 0,
            advert: Advert { nics, ..Advert::default() },
        }
    }

    /// Appends it to a message.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.advert.encode(out.u64(self.incarnation.0).u32(self.pid).text(&self.host, MAX_NAME_BYTES));
    }

    /// Takes one off untrusted bytes.
    pub fn decode(reader: &mut Reader<'_>) -> Decoded<Identity> {
        let (incarnation, pid, host) = (Incarnation(reader.u64()?), reader.u32()?, reader.text(MAX_NAME_BYTES)?);
        Ok(Identity { incarnation, host, pid, advert: Advert::decode(reader)? })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host, self.pid)
    }
}

fn left_out() -> Nic {
    Nic::new("", None, Vec::new())
}

/// The first byte has the address's family in its low three bits, then `is_outside`, the link layer in the next three,
/// and then `shared`.
fn encode_place(nic: &Nic, out: &mut Vec<u8>) {
    let kind = (nic.link_layer as u8) << 4 | u8::from(nic.shared) << 7 | if nic.is_outside { OUTSIDE } else { 0 };
    match nic.subnet {
        None => out.u8(kind),
        Some((IpAddr::V4(ip), prefix)) => out.u8(kind | 4).raw(&ip.octets()).u8(prefix),
        Some((IpAddr::V6(ip), prefix)) => out.u8(kind | 6).raw(&ip.octets()).u8(prefix),
    };
    out.short(&nic.locator);
}

fn decode_place(name: String, reader: &mut Reader<'_>) -> Decoded<Nic> {
    let kind = reader.u8()?;
    let link_layer = match kind >> 4 & 7 {
        0 => LinkLayer::Ip,
        1 => LinkLayer::RoceV1,
        2 => LinkLayer::InfiniBand,
        3 => LinkLayer::SharedMemory,
        _ => return Err(Malformed("an address is of no known link layer")),
    };
    let subnet = match kind & 7 {
        0 => None,
        4 => Some((IpAddr::from(reader.array::<4>()?), reader.u8()?)),
        6 => Some((IpAddr::from(reader.array::<16>()?), reader.u8()?)),
        _ => return Err(Malformed("an address is of no known family")),
    };
    let nic = Nic::new(name, subnet, reader.short(MAX_LOCATOR_BYTES)?.to_vec());
    Ok(Nic { link_layer, shared: kind >> 7 == 1, is_outside: kind & OUTSIDE != 0, ..nic })
}

/// Where a listener can be reached, in at most [`MAX_ADDRESS_BYTES`] opaque bytes.
///
/// It holds as many of the process's addresses as fit, and the rest travel in the handshake. It names one listener of
/// one life of a process, so a process that has restarted on the same port does not answer to it.
///
/// ```
/// let error = wireup_core::Address::from_bytes(&[9; 40]).unwrap_err();
/// assert!(error.message().contains("version 9"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    bytes: Vec<u8>,
    pub(crate) transport: u16,
    pub(crate) listener: u32,
    pub(crate) owner: Identity,
}

/// Stands for a transport's name, to catch an address being given to the wrong one.
pub(crate) fn transport_mark(name: &str) -> u16 {
    name.bytes().fold(0, |mark: u16, byte| mark.wrapping_mul(31).wrapping_add(byte.into()))
}

impl Address {
    pub(crate) fn new(transport: &str, listener: u32, owner: &Identity) -> Result<Address, Error> {
        let nics = &owner.advert.nics;
        let place = |index: usize| {
            let mut bytes = Vec::new();
            encode_place(&nics[index], &mut bytes);
            bytes
        };
        let mut bytes = Vec::new();
        bytes.u8(ADDRESS_VERSION).u16(transport_mark(transport)).u32(listener);
        bytes.u64(owner.incarnation.0).u64(owner.advert.network);

        // The best address, then loopback, which may be all that a peer on this host has, then outside ones, which
        // may be all that the others can reach, then shared memory, then the rest.
        let loopback = nics.iter().position(|nic| nic.subnet.is_some_and(|(ip, _)| ip.is_loopback()));
        let (mut included, mut room) = (0u32, MAX_ADDRESS_BYTES - bytes.len() - size_of::<u32>());
        let outside = (0..nics.len()).filter(|&index| nics[index].is_outside);
        let memory = nics.iter().position(|nic| nic.link_layer == LinkLayer::SharedMemory);
        let order = [0].into_iter().chain(loopback).chain(outside).chain(memory).chain(1..nics.len());
        for index in order.filter(|&index| !nics[index].locator.is_empty()) {
            if let (0, Some(left)) = (included >> index & 1, room.checked_sub(place(index).len())) {
                (included, room) = (included | 1 << index, left);
            }
        }
        bytes.u32(included);
        bytes.extend((0..nics.len()).filter(|index| included >> index & 1 == 1).flat_map(place));
        Address::from_bytes(&bytes)
    }

    /// The bytes to hand to whoever will connect.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Reads what [`as_bytes`](Address::as_bytes) gave. It may be padded, as in a handle of fixed size.
    pub fn from_bytes(bytes: &[u8]) -> Result<Address, Error> {
        let problem = match bytes.first() {
            Some(&version) if version != ADDRESS_VERSION => {
                format!("it is of version {version}, and this release reads version {ADDRESS_VERSION}")
            }
            _ => match Address::decode(&bytes[..bytes.len().min(MAX_ADDRESS_BYTES)]) {
                Ok(address) => return Ok(address),
                Err(malformed) => malformed.to_string(),
            },
        };
        Err(Error::new(ErrorKind::Usage, Phase::Connect, format!("not a listener's address: {problem}")))
    }

    fn decode(bytes: &[u8]) -> Decoded<Address> {
        let mut reader = Reader(bytes);
        let (_version, transport, listener) = (reader.u8()?, reader.u16()?, reader.u32()?);
        let (incarnation, network, included) = (Incarnation(reader.u64()?), reader.u64()?, reader.u32()?);
        if included == 0 || incarnation == Incarnation::ANY {
            return Err(Malformed("it leads nowhere"));
        }
        let nics = (0..u32::BITS - included.leading_zeros()).map(|index| match included >> index & 1 {
            0 => Ok(left_out()),
            _ => decode_place(String::new(), &mut reader),
        });
        let advert = Advert { network, revision: 0, nics: nics.collect::<Decoded<_>>()? };
        let owner = Identity { incarnation, host: String::new(), pid: 0, advert };
        Ok(Address { bytes: bytes[..bytes.len() - reader.0.len()].to_vec(), transport, listener, owner })
    }
}
