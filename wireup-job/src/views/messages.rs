//! The control messages that the members of a view send each other. Their ranks are the job's.

use bytes::Bytes;
use wireup_core::internal::{Context, Decoded, Malformed, Put, Reader};
use wireup_core::{Error, RankSet};

use crate::codec::{PutRanks, ReadRanks};
use crate::roster::MAX_RANKS;

const ROLL: u8 = 24;
const LEFT: u8 = 25;
const BROKEN: u8 = 26;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ViewMessage {
    /// Who is known to have entered collective `number`, by inner rank. Number 0 only asks whether the view is open.
    Roll { number: u64, entered: RankSet, wants_answer: bool },
    /// The sender has closed the view. It follows all that the sender has sent there on this connection.
    Left,
    /// Collectives cannot finish from `number` on.
    Broken { number: u64, error: Error },
}

impl ViewMessage {
    /// Whether a control message is one of these.
    pub fn is_one(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(ROLL..=BROKEN)))
    }

    pub fn encode(&self, context: Context) -> Bytes {
        let mut out = Vec::new();
        match self {
            ViewMessage::Roll { number, entered, wants_answer } => {
                out.u8(ROLL).u64(context.0).u64(*number).flag(*wants_answer).ranks(entered)
            }
            ViewMessage::Left => out.u8(LEFT).u64(context.0),
            ViewMessage::Broken { number, error } => out.u8(BROKEN).u64(context.0).u64(*number).error(error),
        };
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Decoded<(Context, ViewMessage)> {
        let reader = &mut Reader(bytes);
        let (kind, context) = (reader.u8()?, Context(reader.u64()?));
        let message = match kind {
            ROLL => {
                let (number, wants_answer) = (reader.u64()?, reader.flag()?);
                ViewMessage::Roll { number, wants_answer, entered: reader.ranks(MAX_RANKS)? }
            }
            LEFT => ViewMessage::Left,
            BROKEN => ViewMessage::Broken { number: reader.u64()?, error: reader.error(MAX_RANKS)? },
            _ => return Err(Malformed("a control message is of no known kind")),
        };
        Ok((context, message))
    }
}
