//! The formats of this transport: locators, the side channel's greetings, and messages on a queue pair.
//!
//! Integers are big-endian. Everything that is decoded here is untrusted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut};
use wireup_core::printable;
use wireup_core::transport::MAX_LOCATOR_BYTES;

use crate::choice::{End, Fabric};
use crate::partition::MAX_KEYS;

/// Covers all three formats.
const VERSION: u8 = 1;
const MAGIC: &[u8; 8] = b"wireupRC";
/// Every greeting has this length, so nothing that a stranger says decides how much is read.
pub(crate) const GREETING_BYTES: usize = 256;
/// The dialler's last word on the side channel: its queue pair can receive.
pub(crate) const READY: u8 = b'R';

fn put_text(out: &mut Vec<u8>, text: &str, max_bytes: usize) {
    let text = &text[..text.floor_char_boundary(max_bytes)];
    out.put_u8(text.len() as u8);
    out.put_slice(text.as_bytes());
}

fn get_text(bytes: &mut &[u8]) -> Option<String> {
    let len = bytes.try_get_u8().ok()?;
    Some(printable(&String::from_utf8_lossy(bytes.split_off(..usize::from(len))?)))
}

/// How to reach one port of one transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Locator {
    /// Random, so that only who has been told the locator can make this process create a queue pair.
    pub(crate) token: u64,
    /// Tells whether the dialler shares the listener's network stack.
    pub(crate) network: u32,
    pub(crate) port: u8,
    pub(crate) fabric: Fabric,
    pub(crate) gid: Ipv6Addr,
    pub(crate) name: String,
    /// Where the side channel listens, best first.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Locator {
    pub(crate) fn has_room_for(&self, ip: IpAddr) -> bool {
        self.encode().len() + if ip.is_ipv4() { 7 } else { 19 } <= MAX_LOCATOR_BYTES
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = vec![VERSION, self.port, self.fabric as u8];
        out.put_u64(self.token);
        out.put_u32(self.network);
        out.put_u128(self.gid.to_bits());
        put_text(&mut out, &self.name, 20);
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => out.extend([4].iter().chain(&ip.octets())),
                IpAddr::V6(ip) => out.extend([6].iter().chain(&ip.octets())),
            }
            out.put_u16(address.port());
        }
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Locator> {
        let (&[VERSION, port, fabric], mut rest) = bytes.split_first_chunk()? else { return None };
        let mut locator = Locator {
            port,
            fabric: Fabric::from_byte(fabric)?,
            token: rest.try_get_u64().ok()?,
            network: rest.try_get_u32().ok()?,
            gid: rest.try_get_u128().ok()?.into(),
            name: get_text(&mut rest)?,
            addresses: Vec::new(),
        };
        while let Ok(family) = rest.try_get_u8() {
            let ip = match family {
                4 if bytes.len() <= MAX_LOCATOR_BYTES => IpAddr::V4(Ipv4Addr::from(rest.try_get_u32().ok()?)),
                6 if bytes.len() <= MAX_LOCATOR_BYTES => IpAddr::V6(Ipv6Addr::from(rest.try_get_u128().ok()?)),
                _ => return None,
            };
            locator.addresses.push(SocketAddr::new(ip, rest.try_get_u16().ok()?));
        }
        (!locator.addresses.is_empty()).then_some(locator)
    }
}

/// The one message that each end of a side channel sends. Its sender has receives posted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    Request {
        token: u64,
        port: u8,
        end: End,
    },
    /// The acceptor's queue pair is connected.
    Reply(End),
    /// The token is not this listener's.
    Unknown,
    /// The acceptor could not make the link, and says why.
    Declined(String),
}

/// Whether `bytes` could be the start of a greeting.
pub(crate) fn could_be_greeting(bytes: &[u8]) -> bool {
    bytes.iter().zip(MAGIC).all(|(a, b)| a == b)
}

fn put_end(out: &mut Vec<u8>, end: &End) {
    out.extend([end.fabric as u8, end.needs_global_route.into()]);
    out.put_u128(end.gid.to_bits());
    out.put_u16(end.lid);
    out.put_u32(end.mtu_bytes);
    out.put_u32(end.queue_pair);
    out.put_u32(end.psn);
    put_text(out, &end.name, 80);
    out.put_u8(end.keys.len() as u8);
    end.keys.iter().for_each(|&key| out.put_u16(key));
}

fn get_end(mut bytes: &[u8]) -> Option<End> {
    let fits_24_bits = |number: &u32| number >> 24 == 0;
    Some(End {
        fabric: Fabric::from_byte(bytes.try_get_u8().ok()?)?,
        needs_global_route: bytes.try_get_u8().ok()? != 0,
        gid: bytes.try_get_u128().ok()?.into(),
        lid: bytes.try_get_u16().ok()?,
        mtu_bytes: bytes.try_get_u32().ok().filter(|mtu| mtu.is_power_of_two() && (256..=4096).contains(mtu))?,
        queue_pair: bytes.try_get_u32().ok().filter(fits_24_bits)?,
        psn: bytes.try_get_u32().ok().filter(fits_24_bits)?,
        name: get_text(&mut bytes)?,
        keys: {
            let count = bytes.try_get_u8().ok().filter(|&count| usize::from(count) <= MAX_KEYS)?;
            (0..count).map(|_| bytes.try_get_u16().ok()).collect::<Option<_>>()?
        },
    })
}

impl Greeting {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = [&MAGIC[..], &[VERSION]].concat();
        match self {
            Greeting::Request { token, port, end } => {
                out.extend([1, *port]);
                out.put_u64(*token);
                put_end(&mut out, end);
            }
            Greeting::Reply(end) => {
                out.put_u8(2);
                put_end(&mut out, end);
            }
            Greeting::Unknown => out.put_u8(3),
            Greeting::Declined(why) => {
                out.put_u8(4);
                put_text(&mut out, why, GREETING_BYTES - MAGIC.len() - 3);
            }
        }
        out.resize(GREETING_BYTES, 0);
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Greeting, String> {
        let greeting = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, 1, port, rest @ ..]) => rest.split_first_chunk().and_then(|(token, end)| {
                Some(Greeting::Request { token: u64::from_be_bytes(*token), port: *port, end: get_end(end)? })
            }),
            Some([VERSION, 2, rest @ ..]) => get_end(rest).map(Greeting::Reply),
            Some([VERSION, 3, ..]) => Some(Greeting::Unknown),
            Some([VERSION, 4, rest @ ..]) => get_text(&mut &*rest).map(Greeting::Declined),
            Some([version, ..]) if *version != VERSION => {
                return Err(format!("versions {version} and {VERSION} of the verbs transport cannot be connected"));
            }
            _ => None,
        };
        greeting.ok_or_else(|| "the other end does not speak wireup's verbs transport".into())
    }
}

/// What a message on a queue pair is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Packet = 0,
    /// Only its header counts.
    Credit = 1,
    /// An [`Offer`].
    Offer = 2,
    /// A [`Grant`] for the oldest offer that has asked for one.
    Grant = 3,
    /// The next bytes of the oldest bulk.
    Fragment = 4,
    /// The oldest bulk has been written. A message that invalidates a window, and has no header, says the same.
    Written = 5,
    /// Nothing follows.
    Goodbye = 6,
}

/// A message's header, which travels as its immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// Receives that the sender has posted since its last message.
    pub(crate) credits: u8,
    /// The sender has run out of credits, and would use more.
    pub(crate) starved: bool,
}

impl Header {
    pub(crate) fn encode(self) -> u32 {
        u32::from_be_bytes([0, self.starved.into(), self.credits, self.kind as u8])
    }

    pub(crate) fn decode(immediate: u32) -> Option<Header> {
        use Kind::*;
        let [_, flags, credits, kind] = immediate.to_be_bytes();
        let kind = *[Packet, Credit, Offer, Grant, Fragment, Written, Goodbye].get(usize::from(kind))?;
        Some(Header { kind, credits, starved: flags & 1 == 1 })
    }
}

/// Announces a bulk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) label: u64,
    pub(crate) len: u32,
    /// It will come as fragments, and needs no grant.
    pub(crate) pushed: bool,
}

impl Offer {
    pub(crate) const BYTES: usize = 13;

    pub(crate) fn encode(self) -> [u8; Offer::BYTES] {
        let mut bytes = [0; Offer::BYTES];
        let mut out = &mut bytes[..];
        out.put_u64(self.label);
        out.put_u32(self.len);
        out.put_u8(self.pushed.into());
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Offer> {
        (bytes.len() == Offer::BYTES).then(|| Offer {
            label: bytes.get_u64(),
            len: bytes.get_u32(),
            pushed: bytes.get_u8() != 0,
        })
    }
}

/// Says how a bulk may be sent. Fragments are always allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grant {
    Fragments,
    /// With `window`, the write is to be followed by a message that invalidates the key.
    Write {
        address: u64,
        key: u32,
        window: bool,
    },
}

impl Grant {
    pub(crate) const BYTES: usize = 13;

    pub(crate) fn encode(self) -> [u8; Grant::BYTES] {
        let mut bytes = [0; Grant::BYTES];
        if let Grant::Write { address, key, window } = self {
            let mut out = &mut bytes[..];
            out.put_u8(1 + u8::from(window));
            out.put_u64(address);
            out.put_u32(key);
        }
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Grant> {
        match (bytes.len() == Grant::BYTES).then(|| bytes.get_u8())? {
            0 => Some(Grant::Fragments),
            how @ (1 | 2) => Some(Grant::Write { address: bytes.get_u64(), key: bytes.get_u32(), window: how == 2 }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hex(bytes: &[u8]) -> String {
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn locator() -> Locator {
        let (gid, addresses) = ("::ffff:10.0.0.1".parse().unwrap(), vec!["10.0.0.1:258".parse().unwrap()]);
        Locator { token: 7, network: 9, port: 1, fabric: Fabric::RoceV2, gid, name: "rx".into(), addresses }
    }

    fn request() -> Greeting {
        let Locator { name, fabric, gid, .. } = locator();
        let end = End {
            name,
            fabric,
            gid,
            lid: 3,
            needs_global_route: false,
            mtu_bytes: 1024,
            queue_pair: 4,
            psn: 5,
            keys: vec![0x8001],
        };
        Greeting::Request { token: 7, port: 1, end }
    }

    #[test]
    fn golden_bytes() {
        let gid = "00000000000000000000ffff0a000001";
        assert_eq!(hex(&locator().encode()), format!("010102000000000000000700000009{gid}027278040a0000010102"));
        assert_eq!(
            hex(&request().encode()).trim_end_matches('0'),
            format!("776972657570524301010100000000000000070200{gid}0003000004000000000400000005027278018001")
        );
        assert_eq!(Header { kind: Kind::Grant, credits: 5, starved: true }.encode(), 0x0001_0503);
        assert_eq!(hex(&Offer { label: 1, len: 2, pushed: true }.encode()), "00000000000000010000000201");
        assert_eq!(hex(&Grant::Write { address: 1, key: 3, window: true }.encode()), "02000000000000000100000003");
    }

    #[test]
    fn the_longest_name_leaves_room_for_an_ipv6_address() {
        let mut locator = Locator { name: "n".repeat(64), addresses: Vec::new(), ..locator() };
        let address: SocketAddr = "[fd00::1]:1".parse().unwrap();
        while locator.has_room_for(address.ip()) {
            locator.addresses.push(address);
        }
        assert_eq!(Locator::decode(&locator.encode()).unwrap().addresses, [address]);
    }

    #[test]
    fn the_longest_name_leaves_room_for_every_partition_key() {
        let Greeting::Request { end, .. } = request() else { unreachable!() };
        let end = End { name: "n".repeat(80), keys: vec![0xffff; MAX_KEYS], ..end };
        let request = Greeting::Request { token: 7, port: 1, end };
        assert_eq!(Greeting::decode(&request.encode()), Ok(request));
    }

    #[test]
    fn another_version_is_named_and_a_peers_text_is_escaped() {
        let mut bytes = request().encode();
        bytes[MAGIC.len()] = 9;
        assert!(Greeting::decode(&bytes).unwrap_err().contains("versions 9 and 1"));
        let declined = Greeting::Declined(format!("\n{}", "é".repeat(300))).encode();
        assert!(matches!(Greeting::decode(&declined), Ok(Greeting::Declined(why)) if why.starts_with("\\né")));
    }

    proptest! {
        #[test]
        fn damaged_input_is_rejected_or_in_range(at in 0..64usize, byte: u8, keep in 0..80usize) {
            let damage = |mut bytes: Vec<u8>| {
                let at = at % bytes.len();
                bytes[at] = byte;
                bytes.truncate(keep);
                bytes
            };
            if let Ok(Greeting::Request { end, .. }) = Greeting::decode(&damage(request().encode())) {
                prop_assert!(end.mtu_bytes.is_power_of_two() && end.mtu_bytes >= 256 && end.psn < 1 << 24);
            }
            if let Some(locator) = Locator::decode(&damage(locator().encode())) {
                prop_assert!(!locator.addresses.is_empty());
            }
        }
    }
}
