//! Calls: how a rank that cannot dial another asks to be dialled, over the control links.
//!
//! A call spreads to every neighbour, once, until it comes to ranks that have a link to the one that is called. They
//! pass it to that rank, and vouch for it to the caller along the way that the call came: a refusal by a rank that
//! others have links to is a firewall's (I12).

use bytes::Bytes;
use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Rank, RankSet};

use crate::codec::{PutRanks, ReadRanks};

const CALL: u8 = 18;
const VOUCH: u8 = 19;
/// The most ranks that one message names.
pub(crate) const MAX_CALLED: usize = 64;

/// `caller` asks the ranks `called` to dial it, on the transport `side`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub caller: Rank,
    /// Higher than in any earlier call of that rank.
    pub serial: u64,
    pub side: usize,
    pub called: RankSet,
    /// Those that have refused its dials.
    pub refusing: RankSet,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CallMessage {
    Call(Call),
    /// For `caller`: some rank has a link to each of those that are `alive`.
    Vouch {
        caller: Rank,
        alive: RankSet,
    },
}

impl CallMessage {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        match self {
            CallMessage::Call(Call { caller, serial, side, called, refusing }) => {
                out.u8(CALL).u32(caller.0).u64(*serial).flag(*side > 0).ranks(called).ranks(refusing)
            }
            CallMessage::Vouch { caller, alive } => out.u8(VOUCH).u32(caller.0).ranks(alive),
        };
        out.into()
    }

    /// Reads a control message, unless it is of another kind.
    pub fn decode(bytes: &[u8], size: u32) -> Decoded<Option<CallMessage>> {
        let reader = &mut Reader(bytes);
        let kind @ (CALL | VOUCH) = reader.u8()? else { return Ok(None) };
        let caller = reader.maybe_rank()?.filter(|rank| rank.0 < size).ok_or(Malformed("a caller is out of range"))?;
        let few = |reader: &mut Reader<'_>| {
            Some(reader.ranks(size)?).filter(|set| set.len() <= MAX_CALLED).ok_or(Malformed("a call is too wide"))
        };
        Ok(Some(if kind == CALL {
            let (serial, side) = (reader.u64()?, reader.flag()?.into());
            CallMessage::Call(Call { caller, serial, side, called: few(reader)?, refusing: few(reader)? })
        } else {
            CallMessage::Vouch { caller, alive: few(reader)? }
        }))
    }
}
