//! What goes into a collective and what comes out. All large copies are made here, where the driver is not borrowed,
//! so a caller that keeps the driver under a lock makes them outside it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use wireup_core::{Error, ErrorKind, Phase, Rank};

use super::call::Call;
use super::memory::copy_of;
use super::table;
use super::vector::Vector;
use crate::tree::Signals;

/// One rank's call of a collective, ready to be posted. Clones share its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    pub(super) call: Call,
    pub(super) given: Bytes,
    digest: Option<u64>,
    /// How far a [shortcut](super::shortcut) has taken it.
    pub(super) begun: Option<Signals>,
}

impl Collective {
    /// Ends once every rank has entered it.
    #[inline]
    pub fn barrier() -> Collective {
        Collective::of_call(Call::Barrier)
    }

    #[inline]
    pub(super) fn of_call(call: Call) -> Collective {
        Collective { call, given: Bytes::new(), digest: None, begun: None }
    }

    #[inline]
    pub(super) fn resumed(self, begun: Option<Signals>) -> Collective {
        Collective { begun, ..self }
    }

    /// Gives every rank the `bytes` of `root`. Those of the other ranks are ignored.
    pub fn broadcast(root: Rank, bytes: &[u8]) -> Result<Collective, Error> {
        Ok(Collective { call: Call::Broadcast { root }, given: copy_of(&[bytes])?.into(), digest: None, begun: None })
    }

    /// Gives every rank the `bytes` of all. If any rank's are over its limit, every rank gets that error instead.
    pub fn allgather(bytes: &[u8], max_message_bytes: usize) -> Result<Collective, Error> {
        Ok(Collective {
            call: Call::Allgather,
            given: table::of_share(bytes, max_message_bytes)?,
            digest: None,
            begun: None,
        })
    }

    /// Tells every rank the colour and key of all. See [`Outcome::into_part`].
    pub fn split(colour: Option<u32>, key: i64) -> Result<Collective, Error> {
        let share = colour.map_or(Vec::new(), |colour| [&colour.to_le_bytes()[..], &key.to_le_bytes()].concat());
        Ok(Collective { call: Call::Split, given: table::of_share(&share, usize::MAX)?, digest: None, begun: None })
    }

    /// Tells an interrupted call's bytes from others. It reads them all the first time, and the driver asks for it
    /// only when a call is or has been interrupted.
    pub fn digest(&mut self) -> u64 {
        *self.digest.get_or_insert_with(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.given))
    }
}

/// What a collective has yielded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// A barrier's.
    Passed,
    /// A broadcast's.
    Bytes(Bytes),
    /// An allgather's: the pieces of its table, and the ranks in the order of their shares there.
    Table(Vec<Bytes>, Arc<[Rank]>),
    /// A collective on vectors, whether it has succeeded or not.
    Vector(Box<Vector>),
}

impl Outcome {
    /// The collective on vectors that it is of.
    #[inline]
    pub fn into_vector(self) -> Result<Box<Vector>, Error> {
        let Outcome::Vector(vector) = self else {
            return Err(Error::new(ErrorKind::Usage, Phase::Collective, "this collective has no vectors"));
        };
        Ok(vector)
    }

    /// A broadcast's bytes. Other collectives have none.
    pub fn into_bytes(self) -> Result<Vec<u8>, Error> {
        match self {
            Outcome::Bytes(bytes) if bytes.is_unique() => Ok(bytes.into()),
            Outcome::Bytes(bytes) => copy_of(&[&bytes]),
            _ => Ok(Vec::new()),
        }
    }

    /// An allgather's shares, in order of rank. Other collectives have none.
    pub fn into_shares(self) -> Result<Vec<Vec<u8>>, Error> {
        if let Outcome::Table(pieces, order) = self { table::shares(pieces, &order) } else { Ok(Vec::new()) }
    }

    /// The ranks that gave `colour` to a split, in the order of their keys, and then of rank.
    pub fn into_part(self, colour: u32) -> Result<Vec<Rank>, Error> {
        let mut part = Vec::new();
        for (rank, share) in (0..).map(Rank).zip(self.into_shares()?).filter(|(_, share)| !share.is_empty()) {
            let malformed = |_| Error::new(ErrorKind::Protocol, Phase::Collective, "a split's table is malformed");
            let mut share = &share[..];
            if share.try_get_u32_le().map_err(malformed)? == colour {
                part.push((share.try_get_i64_le().map_err(malformed)?, rank));
            }
        }
        part.sort_unstable();
        Ok(part.into_iter().map(|(_, rank)| rank).collect())
    }
}
