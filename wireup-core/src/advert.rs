//! How a process tells others where to reach it: whole in a hello or a roster, and compact in an [`Address`].

use std::fmt;
use std::net::IpAddr;

use crate::transport::{MAX_LOCATOR_BYTES, MAX_NICS, Nic, TransportInfo};
use crate::wire::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use crate::{Error, ErrorKind, Phase};

/// The most bytes that an [`Address`] has.
pub const MAX_ADDRESS_BYTES: usize = 128;
const ADDRESS_VERSION: u8 = 1;
const MAX_DEVICE_NAME_BYTES: usize = 72;

/// Tells one life of a process from every other. It is random, and never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Incarnation(pub u64);

impl Incarnation {
    /// Stands for whoever answers at an address.
    pub const ANY: Incarnation = Incarnation(0);
}

/// All the addresses of one process on one transport, which only ever travel together (I3).
///
/// Both ends name a [`Nic`] by its index. One with an empty locator holds the place of one that was left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Advert {
    /// See [`Process::network`](crate::transport::Process::network).
    pub network: u64,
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
        Ok(Advert { network: info.process.network, nics: info.nics.clone() })
    }

    /// The same advert with only the entries of one device.
    pub(crate) fn pinned(&self, device: &str) -> Advert {
        let nics = self.nics.iter().map(|nic| if nic.name == device { nic.clone() } else { left_out() });
        Advert { network: self.network, nics: nics.collect() }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.u64(self.network).u8(self.nics.len() as u8);
        for nic in &self.nics {
            encode_place(nic, out.text(&nic.name, MAX_DEVICE_NAME_BYTES));
        }
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Decoded<Advert> {
        let (network, count) = (reader.u64()?, usize::from(reader.u8()?));
        if count > MAX_NICS {
            return Err(Malformed("it lists too many addresses"));
        }
        let nics = (0..count).map(|_| decode_place(reader.text(MAX_DEVICE_NAME_BYTES)?, reader));
        Ok(Advert { network, nics: nics.collect::<Decoded<_>>()? })
    }
}

impl Identity {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.advert.encode(out.u64(self.incarnation.0).u32(self.pid).text(&self.host, MAX_NAME_BYTES));
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Decoded<Identity> {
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

fn encode_place(nic: &Nic, out: &mut Vec<u8>) {
    match nic.subnet {
        None => out.u8(0),
        Some((IpAddr::V4(ip), prefix)) => out.u8(4).raw(&ip.octets()).u8(prefix),
        Some((IpAddr::V6(ip), prefix)) => out.u8(6).raw(&ip.octets()).u8(prefix),
    };
    out.short(&nic.locator);
}

fn decode_place(name: String, reader: &mut Reader<'_>) -> Decoded<Nic> {
    let subnet = match reader.u8()? {
        0 => None,
        4 => Some((IpAddr::from(reader.array::<4>()?), reader.u8()?)),
        6 => Some((IpAddr::from(reader.array::<16>()?), reader.u8()?)),
        _ => return Err(Malformed("an address is of no known family")),
    };
    Ok(Nic::new(name, subnet, reader.short(MAX_LOCATOR_BYTES)?.to_vec()))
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

        // The best address, then loopback, which may be all that a peer on this host has, then the rest.
        let loopback = nics.iter().position(|nic| nic.subnet.is_some_and(|(ip, _)| ip.is_loopback()));
        let (mut included, mut room) = (0u32, MAX_ADDRESS_BYTES - bytes.len() - size_of::<u32>());
        for index in [0].into_iter().chain(loopback).chain(1..nics.len()) {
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
        let advert = Advert { network, nics: nics.collect::<Decoded<_>>()? };
        let owner = Identity { incarnation, host: String::new(), pid: 0, advert };
        Ok(Address { bytes: bytes[..bytes.len() - reader.0.len()].to_vec(), transport, listener, owner })
    }
}
