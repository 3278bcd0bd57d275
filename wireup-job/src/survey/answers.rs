//! What ranks answer to a survey, and how many answers become one.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Put, Reader};
use wireup_core::{DownRail, Rank, RankSet, Tag, Traffic, Wait};

use crate::codec::{PutRanks, ReadRanks};

/// The most kinds of wait, of rails that are down, and of devices that a survey keeps.
const MAX_WAITS: usize = 1024;
const MAX_RAILS: usize = 256;
const MAX_DEVICES: usize = 64;
/// The most runs of each set in a wait or a rail. With the limits above, an answer fits a control message.
const MAX_RUNS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Answers {
    pub answered: RankSet,
    /// Those that wait for anything, also if there was no room to say for what.
    pub waiting: RankSet,
    pub waits: Vec<Wait>,
    pub rails: Vec<DownRail>,
    /// Bytes a second, by device.
    pub rates: BTreeMap<String, Traffic>,
}

impl Answers {
    pub fn add_wait(&mut self, wait: Wait) {
        self.waiting.merge(&wait.ranks);
        let is_alike = |it: &Wait| (&it.awaited, &it.call, it.tag) == (&wait.awaited, &wait.call, wait.tag);
        match self.waits.iter().position(is_alike) {
            Some(index) => {
                let known = &mut self.waits[index];
                known.ranks.merge(&wait.ranks);
                known.time = known.time.max(wait.time);
            }
            None if self.waits.len() < MAX_WAITS => self.waits.push(wait),
            None => {}
        }
    }

    pub fn merge(&mut self, other: Answers) {
        self.answered.merge(&other.answered);
        self.waiting.merge(&other.waiting);
        other.waits.into_iter().for_each(|wait| self.add_wait(wait));
        self.rails.extend(other.rails.into_iter().take(MAX_RAILS.saturating_sub(self.rails.len())));
        for (device, rate) in other.rates {
            if self.rates.len() < MAX_DEVICES || self.rates.contains_key(&device) {
                self.rates.entry(device).or_default().add(rate.sent, rate.received);
            }
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.ranks(&self.answered).ranks(&self.waiting).u16(self.waits.len() as u16);
        for Wait { ranks, awaited, call, tag, time, .. } in &self.waits {
            out.first_runs(ranks, MAX_RUNS).first_runs(awaited, MAX_RUNS).text(call, MAX_NAME_BYTES);
            out.flag(tag.is_some()).u64(tag.map_or(0, |tag| tag.0)).u64(time.as_millis() as u64);
        }
        out.u16(self.rails.len() as u16);
        for DownRail { rank, device, peers, problem, .. } in &self.rails {
            out.u32(rank.0).text(device, MAX_NAME_BYTES).first_runs(peers, MAX_RUNS).text(problem, MAX_NAME_BYTES);
        }
        out.u16(self.rates.len() as u16);
        for (device, rate) in &self.rates {
            out.text(device, MAX_NAME_BYTES).u64(rate.sent).u64(rate.received);
        }
    }

    /// No rank may be as high as `bound`. What is beyond a limit is dropped.
    pub fn decode(reader: &mut Reader<'_>, bound: u32) -> Decoded<Answers> {
        let mut all = Answers { answered: reader.ranks(bound)?, waiting: reader.ranks(bound)?, ..Answers::default() };
        for _ in 0..reader.u16()? {
            let (ranks, awaited, call) = (reader.ranks(bound)?, reader.ranks(bound)?, reader.text(MAX_NAME_BYTES)?);
            let tag = reader.flag()?.then_some(Tag(reader.u64()?));
            all.waits.push(Wait::new(ranks, awaited, call, tag, Duration::from_millis(reader.u64()?)));
        }
        for _ in 0..reader.u16()? {
            let (rank, device) = (Rank(reader.u32()?.min(bound - 1)), reader.text(MAX_NAME_BYTES)?);
            all.rails.push(DownRail::new(rank, device, reader.ranks(bound)?, reader.text(MAX_NAME_BYTES)?));
        }
        for _ in 0..reader.u16()?.min(MAX_DEVICES as u16) {
            all.rates.entry(reader.text(MAX_NAME_BYTES)?).or_default().add(reader.u64()?, reader.u64()?);
        }
        all.waits.truncate(MAX_WAITS);
        all.rails.truncate(MAX_RAILS);
        Ok(all)
    }
}
