//! The control messages of recovery. Each names the generation that it is about.

use std::collections::BTreeSet;

use bytes::Bytes;
use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Error, Rank};

use super::agreement::{MAX_NEWCOMERS, Note, Verdict, Wish, Word};
use crate::codec::{PutRanks, ReadRanks};
use crate::roster::MAX_RANKS;

const NOTE: u8 = 40;
const INTERRUPT: u8 = 41;
const WAITING: u8 = 42;
const DISMISS: u8 = 43;
/// The most that a newcomer may say of itself.
pub(crate) const MAX_APPLICATION_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RecoveryMessage {
    /// Its ranks are the generation's.
    Note(Note),
    /// To all: members wait to recover, so every operation of the generation is to fail with this.
    Interrupt(Error),
    /// To all: the ranks that those claim who wait at `sponsor`. A higher serial number replaces a lower.
    Waiting { sponsor: Rank, serial: u64, claims: Vec<Option<Rank>> },
    /// The receiver is to give up its place, for this reason.
    Dismiss(Error),
}

fn put_newcomers(out: &mut Vec<u8>, newcomers: &BTreeSet<Bytes>) {
    out.u16(newcomers.len() as u16);
    newcomers.iter().for_each(|newcomer| _ = out.short(newcomer));
}

fn count(reader: &mut Reader<'_>) -> Decoded<u16> {
    Some(reader.u16()?).filter(|&count| usize::from(count) <= MAX_NEWCOMERS).ok_or(Malformed("too many are waiting"))
}

fn newcomers(reader: &mut Reader<'_>) -> Decoded<BTreeSet<Bytes>> {
    (0..count(reader)?).map(|_| reader.short(MAX_APPLICATION_BYTES).map(Bytes::copy_from_slice)).collect()
}

fn put_verdict(out: &mut Vec<u8>, verdict: &Verdict) {
    match verdict {
        Verdict::Answer(yes) => _ = out.flag(*yes),
        Verdict::Successor { gone, newcomers } => put_newcomers(out.u8(2).ranks(gone), newcomers),
    }
}

fn verdict(reader: &mut Reader<'_>) -> Decoded<Verdict> {
    match reader.u8()? {
        yes @ (0 | 1) => Ok(Verdict::Answer(yes == 1)),
        2 => Ok(Verdict::Successor { gone: reader.ranks(MAX_RANKS)?, newcomers: newcomers(reader)? }),
        _ => Err(Malformed("a verdict is of no known kind")),
    }
}

fn put_word(out: &mut Vec<u8>, word: &Word) {
    match word {
        Word::Here => _ = out.u8(0),
        Word::Report(wish, accepted) => {
            match wish {
                Wish::Answer(yes) => _ = out.u8(1).flag(*yes),
                Wish::Successor(None) => _ = out.u8(1).u8(2),
                Wish::Successor(Some(newcomers)) => put_newcomers(out.u8(1).u8(3), newcomers),
            }
            out.flag(accepted.is_some());
            accepted.iter().for_each(|(round, verdict)| put_verdict(out.u32(*round), verdict));
        }
        Word::Propose(verdict) => put_verdict(out.u8(2), verdict),
        Word::Accept => _ = out.u8(3),
        Word::Decide(verdict) => put_verdict(out.u8(4), verdict),
    }
}

fn word(reader: &mut Reader<'_>) -> Decoded<Word> {
    Ok(match reader.u8()? {
        0 => Word::Here,
        1 => {
            let wish = match reader.u8()? {
                yes @ (0 | 1) => Wish::Answer(yes == 1),
                2 => Wish::Successor(None),
                3 => Wish::Successor(Some(newcomers(reader)?)),
                _ => return Err(Malformed("a wish is of no known kind")),
            };
            Word::Report(wish, reader.flag()?.then(|| Ok((reader.u32()?, verdict(reader)?))).transpose()?)
        }
        2 => Word::Propose(verdict(reader)?),
        3 => Word::Accept,
        4 => Word::Decide(verdict(reader)?),
        _ => return Err(Malformed("a note is of no known kind")),
    })
}

impl RecoveryMessage {
    /// Whether a control message is one of these.
    pub fn is_one(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(NOTE..=DISMISS)))
    }

    pub fn encode(&self, generation: u64) -> Vec<u8> {
        let mut out = Vec::new();
        match self {
            RecoveryMessage::Note(Note { step, gone, word }) => {
                put_word(out.u8(NOTE).u64(generation).u64(*step).ranks(gone), word)
            }
            RecoveryMessage::Interrupt(error) => _ = out.u8(INTERRUPT).u64(generation).error(error),
            RecoveryMessage::Waiting { sponsor, serial, claims } => {
                out.u8(WAITING).u64(generation).u32(sponsor.0).u64(*serial).u16(claims.len() as u16);
                claims.iter().for_each(|&claim| _ = out.maybe_rank(claim));
            }
            RecoveryMessage::Dismiss(error) => _ = out.u8(DISMISS).u64(generation).error(error),
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Decoded<(u64, RecoveryMessage)> {
        let reader = &mut Reader(bytes);
        let (kind, generation) = (reader.u8()?, reader.u64()?);
        let message = match kind {
            NOTE => {
                RecoveryMessage::Note(Note { step: reader.u64()?, gone: reader.ranks(MAX_RANKS)?, word: word(reader)? })
            }
            INTERRUPT => RecoveryMessage::Interrupt(reader.error(MAX_RANKS)?),
            WAITING => {
                let (sponsor, serial) = (Rank(reader.u32()?), reader.u64()?);
                let claims = (0..count(reader)?).map(|_| reader.maybe_rank()).collect::<Decoded<_>>()?;
                RecoveryMessage::Waiting { sponsor, serial, claims }
            }
            DISMISS => RecoveryMessage::Dismiss(reader.error(MAX_RANKS)?),
            _ => return Err(Malformed("a control message is of no known kind")),
        };
        Ok((generation, message))
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::{ErrorKind, Phase, RankSet};

    use super::*;

    #[test]
    fn every_message_comes_back_whole_and_none_that_is_cut_short() {
        let (gone, newcomers) = (RankSet::from(Rank(3)), BTreeSet::from([Bytes::from("a"), Bytes::from("bc")]));
        let successor = Verdict::Successor { gone: gone.clone(), newcomers: newcomers.clone() };
        let words = [
            Word::Here,
            Word::Report(Wish::Answer(true), None),
            Word::Report(Wish::Successor(None), Some((1, Verdict::Answer(false)))),
            Word::Report(Wish::Successor(Some(newcomers)), Some((2, successor.clone()))),
            Word::Propose(Verdict::Answer(true)),
            Word::Accept,
            Word::Decide(successor),
        ];
        let error = Error::new(ErrorKind::PeerFailed, Phase::Transfer, "x").blaming(Rank(1));
        let waiting = RecoveryMessage::Waiting { sponsor: Rank(2), serial: 5, claims: vec![None, Some(Rank(0))] };
        let others = [RecoveryMessage::Interrupt(error.clone()), waiting, RecoveryMessage::Dismiss(error)];
        let notes = words.map(|word| RecoveryMessage::Note(Note { step: 7, gone: gone.clone(), word }));
        assert_eq!(notes[5].encode(9), b"\x28\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x01\0\0\0\x03\0\0\0\x04\0\0\0\x03");
        for message in notes.into_iter().chain(others) {
            let bytes = message.encode(9);
            assert!(RecoveryMessage::is_one(&bytes));
            assert!((0..bytes.len()).all(|len| RecoveryMessage::decode(&bytes[..len]).is_err()));
            assert_eq!(RecoveryMessage::decode(&bytes), Ok((9, message)));
        }
    }
}
