//! The side channel: a TCP connection for each link that is made by worker address.
//!
//! A worker address is too long for a locator, so each end sends its own in one [`Offer`]. After that the connection
//! carries nothing, and stays open because its end shows at once that the peer has gone. UCX takes 20 s to notice that
//! over shared memory, or never does.

use std::io;
use std::net::{IpAddr, SocketAddr};

use wireup_core::transport::{LinkError, LinkErrorKind};
use wireup_os::errors::link_error;
use wireup_os::side::{self, Listeners};

use crate::locator::take;

const MAGIC: [u8; 4] = *b"WUCX";
const VERSION: u8 = 1;
const FIXED_BYTES: usize = 39;

/// This end's worker address, for peers in its own network stack and for the rest.
///
/// UCX would also share memory with another network namespace of the same host. But it wakes a sleeper through an
/// abstract socket, which does not reach that far, so the wake-ups would be lost.
pub struct WorkerAddress {
    pub local: Vec<u8>,
    pub remote: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The sender's half of the listener's `Proofs`.
    pub proof: u64,
    /// Names the sender's worker.
    pub worker: u64,
    /// The sender's network stack, as in its locator.
    pub network: u32,
    /// The sender's name for the link.
    pub link: u64,
    /// Which of the endpoints between the two workers is to carry the link: see `routes`.
    pub generation: u32,
    /// At most 64 KiB. It is empty when a listener turns the dialler away, and the proof then says whether it is the
    /// listener that was meant.
    pub address: Vec<u8>,
}

impl Offer {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.push(VERSION);
        bytes.extend(self.proof.to_le_bytes());
        bytes.extend(self.worker.to_le_bytes());
        bytes.extend(self.network.to_le_bytes());
        bytes.extend(self.link.to_le_bytes());
        bytes.extend(self.generation.to_le_bytes());
        bytes.extend((self.address.len() as u16).to_le_bytes());
        bytes.extend(&self.address);
        bytes
    }

    /// The offer without its address, and the address's length.
    fn decode_fixed(mut bytes: &[u8]) -> Option<(Offer, usize)> {
        let bytes = &mut bytes;
        take::<5>(bytes)?;
        let offer = Offer {
            proof: u64::from_le_bytes(take(bytes)?),
            worker: u64::from_le_bytes(take(bytes)?),
            network: u32::from_le_bytes(take(bytes)?),
            link: u64::from_le_bytes(take(bytes)?),
            generation: u32::from_le_bytes(take(bytes)?),
            address: Vec::new(),
        };
        Some((offer, u16::from_le_bytes(take(bytes)?).into()))
    }

    /// The offer, once all of it is in `bytes`. One without `proof` is refused before its address is waited for.
    fn decode(bytes: &[u8], proof: u64) -> Result<Option<Offer>, LinkError> {
        let malformed = |why| Err(LinkError::new(LinkErrorKind::Malformed, why));
        if !MAGIC.iter().zip(bytes).all(|(ours, theirs)| ours == theirs) {
            return malformed("the other end is not wireup's UCX transport");
        }
        if bytes.get(MAGIC.len()).is_some_and(|&version| version != VERSION) {
            return malformed("the other end speaks another version of wireup's UCX side channel");
        }
        let Some((offer, len)) = Offer::decode_fixed(bytes) else { return Ok(None) };
        if offer.proof != proof {
            return Err(LinkError::new(LinkErrorKind::Refused, "another process listens there now"));
        }
        if len == 0 {
            let why = "the peer's UCX could not connect to this end; do UCX_TLS and the devices have a path in common?";
            return Err(LinkError::new(LinkErrorKind::Unreachable, why));
        }
        match &bytes[FIXED_BYTES..] {
            address if address.len() < len => Ok(None),
            address if address.len() == len => Ok(Some(Offer { address: address.to_vec(), ..offer })),
            _ => malformed("the other end sent more than its offer"),
        }
    }
}

pub struct Channel {
    pub socket: side::Channel,
    received: Vec<u8>,
    sent: bool,
}

impl Channel {
    pub fn new(socket: side::Channel) -> Channel {
        Channel { socket, received: Vec::new(), sent: false }
    }

    pub fn has_sent(&self) -> bool {
        self.sent
    }

    pub fn send(&mut self, offer: &Offer) -> Result<(), LinkError> {
        self.sent = true;
        self.socket.send(&offer.encode()).map_err(|error| link_error(&error))
    }

    /// Goes on sending.
    pub fn write(&mut self) -> Result<(), LinkError> {
        self.socket.flush().map_err(|error| link_error(&error))
    }

    /// Reads towards the other end's offer, which must show `proof`.
    pub fn receive(&mut self, proof: u64) -> Result<Option<Offer>, LinkError> {
        let mut chunk = [0; 2048];
        while let Some(len) = self.read(&mut chunk)? {
            self.received.extend(&chunk[..len]);
            if let Some(offer) = Offer::decode(&self.received, proof)? {
                self.received = Vec::new();
                // One that has been given up on meanwhile is not worth an endpoint.
                return self.watch().map(|()| Some(offer));
            }
        }
        Ok(None)
    }

    /// After the offers: an error once the other end has gone.
    pub fn watch(&mut self) -> Result<(), LinkError> {
        match self.read(&mut [0])? {
            None => Ok(()),
            Some(_) => Err(LinkError::new(LinkErrorKind::Malformed, "the other end sent more than its offer")),
        }
    }

    fn read(&mut self, into: &mut [u8]) -> Result<Option<usize>, LinkError> {
        match self.socket.read(into).map_err(|error| link_error(&error))? {
            Some(0) => Err(LinkError::new(LinkErrorKind::Reset, "the peer closed the link")),
            len => Ok(len),
        }
    }
}

/// Listens on `port` of every address. With port 0 the system chooses one for the first, and the rest follow.
pub fn listen(addresses: &[IpAddr], mut port: u16) -> io::Result<(Listeners, u16)> {
    let mut listeners = Listeners::default();
    for &ip in addresses {
        port = listeners.bind(SocketAddr::new(ip, port))?.port();
    }
    Ok((listeners, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = b"WUCX\x01\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x09\0\0\0\x07\0\0\0\0\0\0\0\x08\0\0\0\x02\0ab";

    #[test]
    fn golden_bytes_are_an_offer_only_when_whole() {
        let offer = Offer { proof: 5, worker: 6, network: 9, link: 7, generation: 8, address: b"ab".to_vec() };
        assert_eq!(offer.encode(), GOLDEN);
        assert_eq!(Offer::decode(GOLDEN, 5), Ok(Some(offer)));
        assert!((0..GOLDEN.len()).all(|len| Offer::decode(&GOLDEN[..len], 5) == Ok(None)));
    }

    #[test]
    fn strangers_are_told_at_their_first_wrong_field() {
        let kind = |bytes: &[u8], proof| Offer::decode(bytes, proof).unwrap_err().kind;
        assert_eq!(kind(b"G", 5), LinkErrorKind::Malformed);
        assert_eq!(kind(b"WUCX\x02", 5), LinkErrorKind::Malformed);
        assert_eq!(kind(&GOLDEN[..FIXED_BYTES], 4), LinkErrorKind::Refused);
        assert_eq!(kind(&[GOLDEN, b"c"].concat(), 5), LinkErrorKind::Malformed);
    }
}
