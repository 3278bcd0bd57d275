//! The bytes of every message and collective, and the check of what has arrived.

use wireup_group::Payload;

use crate::plan::{Fault, LARGE_BYTES, Plan, Stream, UNAFFORDABLE_BYTES};
use crate::record::Fact;

/// At how many places a message can start.
const STARTS: usize = 1 << 16;

/// Random bytes, onto which each message is a window.
pub struct Content<'a> {
    plan: &'a Plan,
    noise: Payload,
}

impl<'a> Content<'a> {
    pub fn new(plan: &'a Plan) -> Content<'a> {
        let longest = if plan.fault == Fault::NoMemory { UNAFFORDABLE_BYTES } else { LARGE_BYTES };
        let mut noise = vec![0; STARTS + longest];
        plan.rng(&[]).fill(&mut noise);
        Content { plan, noise: noise.into() }
    }

    /// Its header is `number`, little-endian.
    pub fn message(&self, stream: Stream, number: u32) -> Payload {
        let start = self.plan.rng(&[number, stream.tag, stream.to, stream.from, 0]).usize(..STARTS);
        self.noise.slice(start..start + self.plan.message_bytes(stream, number))
    }

    /// What `rank` gives to the collective of `round`.
    pub fn share(&self, round: u32, rank: u32) -> Payload {
        let rng = &mut self.plan.rng(&[round, rank]);
        let (start, len) = (rng.usize(..STARTS), rng.usize(..80_000) >> rng.u8(..12));
        self.noise.slice(start..start + len)
    }

    /// Compares a message with the one that its header names. Whether that was due is for the judge to say.
    pub fn inspect(&self, stream: Stream, header: &[u8], payload: &[u8]) -> Fact {
        let Ok(number) = header.try_into().map(u32::from_le_bytes) else {
            return Fact::Corrupt(format!("a message of {stream:?} has the header {header:?}"));
        };
        match difference(&self.message(stream, number), payload) {
            None => Fact::Received(stream, number),
            Some(flaw) => Fact::Corrupt(format!("message {number} of {stream:?}: {flaw}")),
        }
    }

    /// Compares the result of the collective of `round` with the shares of `ranks`.
    pub fn inspect_shares(&self, round: u32, ranks: std::ops::Range<u32>, parts: &[Vec<u8>]) -> Fact {
        if parts.len() != ranks.len() {
            return Fact::Corrupt(format!("the collective of round {round} has {} parts", parts.len()));
        }
        let flaw = ranks.zip(parts).find_map(|(rank, part)| Some((rank, difference(&self.share(round, rank), part)?)));
        flaw.map_or(Fact::Collected(round), |(rank, flaw)| {
            Fact::Corrupt(format!("the share of rank {rank} in the collective of round {round}: {flaw}"))
        })
    }
}

fn difference(wanted: &[u8], got: &[u8]) -> Option<String> {
    (wanted != got).then(|| match wanted.iter().zip(got).position(|(wanted, got)| wanted != got) {
        Some(at) => format!("byte {at} of {} is wrong", wanted.len()),
        None => format!("it has {} bytes, not {}", got.len(), wanted.len()),
    })
}
