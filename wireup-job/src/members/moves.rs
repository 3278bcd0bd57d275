//! The ranks whose addresses are no longer those in the roster.
//!
//! A connection tells its own peer of every change, and a handshake carries the latest addresses. That leaves those who
//! have yet to dial, and would find nobody. For them the news is passed along the control links.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use wireup_core::Rank;
use wireup_core::internal::{Advert, Decoded, Malformed, Put, Reader};

/// The first byte of the control message.
pub(crate) const MOVES: u8 = 17;
/// The most adverts in one message, which keeps it within what a member may send.
const MAX_PER_MESSAGE: usize = 256;

/// A rank, and which of its transports.
type Key = (Rank, usize);

/// It holds one advert for each rank and transport at most.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Moves {
    latest: BTreeMap<Key, Advert>,
    untold: BTreeSet<Key>,
}

/// Whether a rank that is known by `listed` may be out of reach for those who do not hear of `now`. A link-local
/// address does not count, as a host with containers gains and loses them all the time.
pub(super) fn is_news(listed: &Advert, now: &Advert) -> bool {
    let has_outside = |advert: &Advert| advert.nics.iter().any(|nic| nic.is_outside);
    listed.routable().any(|nic| !now.nics.contains(nic))
        || (listed.routable().next().is_none() && now.routable().next().is_some())
        || (!has_outside(listed) && has_outside(now))
}

impl Moves {
    pub fn get(&self, rank: Rank, side: usize) -> Option<&Advert> {
        self.latest.get(&(rank, side))
    }

    /// Keeps `advert`, to be passed on, if it is the latest. Says whether it is.
    pub fn note(&mut self, rank: Rank, side: usize, advert: &Advert) -> bool {
        let is_later = self.get(rank, side).map_or(0, |known| known.revision) < advert.revision;
        if is_later {
            self.latest.insert((rank, side), advert.clone());
            self.untold.insert((rank, side));
        }
        is_later
    }

    #[inline]
    pub fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    /// The messages that tell what has not been passed on.
    pub fn take_untold(&mut self) -> Vec<Bytes> {
        let untold = std::mem::take(&mut self.untold);
        self.encode(untold.into_iter().collect())
    }

    /// The messages that tell a new neighbour everything.
    pub fn all(&self) -> Vec<Bytes> {
        self.encode(self.latest.keys().copied().collect())
    }

    fn encode(&self, keys: Vec<Key>) -> Vec<Bytes> {
        let message = |keys: &[Key]| {
            let mut out = vec![MOVES];
            keys.iter().for_each(|key| self.latest[key].encode(out.u32(key.0.0).u8(key.1 as u8)));
            out.into()
        };
        keys.chunks(MAX_PER_MESSAGE).map(message).collect()
    }

    /// Reads a message in a group of `size` with so many transports.
    pub fn decode(bytes: &[u8], size: u32, sides: usize) -> Decoded<Vec<(Rank, usize, Advert)>> {
        let (reader, mut moves) = (&mut Reader(bytes), Vec::new());
        reader.u8()?;
        while !reader.0.is_empty() {
            let (rank, side) = (reader.u32()?, usize::from(reader.u8()?));
            if rank >= size || side >= sides || moves.len() == MAX_PER_MESSAGE {
                return Err(Malformed("news of addresses is out of range"));
            }
            moves.push((Rank(rank), side, Advert::decode(reader)?));
        }
        Ok(moves)
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::transport::Nic;

    use super::*;

    fn advert(revision: u32, ips: &[&str]) -> Advert {
        let nic = |ip: &&str| Nic::new("e", Some((ip.parse().unwrap(), 24)), ip.as_bytes().to_vec());
        Advert { network: 1, revision, nics: ips.iter().map(nic).collect() }
    }

    #[test]
    fn only_a_change_that_could_strand_a_dialler_is_news() {
        let listed = advert(0, &["10.0.0.1", "fe80::1"]);
        assert!(is_news(&listed, &advert(1, &["10.0.0.2", "fe80::1"])));
        assert!(!is_news(&listed, &advert(1, &["10.0.0.1", "fe80::2", "10.1.0.1"])));
        assert!(is_news(&advert(0, &["127.0.0.1"]), &advert(1, &["127.0.0.1", "10.0.0.1"])));
    }

    #[test]
    fn a_move_is_passed_on_once_and_an_earlier_one_never() {
        let (mut moves, moved) = (Moves::default(), advert(2, &["10.0.0.2"]));
        assert!(moves.note(Rank(3), 0, &moved));
        let message = moves.take_untold().remove(0);
        assert_eq!(message[..6], [17, 3, 0, 0, 0, 0]);
        assert_eq!(Moves::decode(&message, 4, 1), Ok(vec![(Rank(3), 0, moved.clone())]));
        assert!(Moves::decode(&message, 3, 1).is_err());
        assert!((2..message.len()).all(|len| Moves::decode(&message[..len], 4, 1).is_err()));
        assert!(!moves.note(Rank(3), 0, &moved) && !moves.note(Rank(3), 0, &advert(1, &[])) && !moves.has_untold());
    }
}
