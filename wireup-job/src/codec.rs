//! How ranks, sets of ranks and errors cross the wire.

use wireup_core::internal::{Decoded, MAX_NAME_BYTES, MAX_REASON_BYTES, Malformed, Put, Reader};
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet};

/// The most runs of blamed ranks that an error takes with it across the wire.
const MAX_BLAMED_RUNS: usize = 4096;

pub(crate) trait PutRanks: Put {
    fn maybe_rank(&mut self, rank: Option<Rank>) -> &mut Self {
        self.u32(rank.map_or(u32::MAX, |rank| rank.0))
    }
    fn ranks(&mut self, set: &RankSet) -> &mut Self {
        self.first_runs(set, usize::MAX)
    }
    fn first_runs(&mut self, set: &RankSet, max_runs: usize) -> &mut Self {
        self.u32(set.runs().len().min(max_runs) as u32);
        for run in set.runs().iter().take(max_runs) {
            self.u32(run.start).u32(run.end);
        }
        self
    }
    fn error(&mut self, error: &Error) -> &mut Self {
        self.short(error.kind().code().as_bytes()).short(error.phase().code().as_bytes());
        self.first_runs(error.blamed(), MAX_BLAMED_RUNS).text(error.message(), MAX_REASON_BYTES)
    }
}

impl PutRanks for Vec<u8> {}

pub(crate) trait ReadRanks {
    fn maybe_rank(&mut self) -> Decoded<Option<Rank>>;
    /// A set of ranks that are all below `size`.
    fn ranks(&mut self, size: u32) -> Decoded<RankSet>;
    fn phase(&mut self) -> Decoded<Phase>;
    /// An error. A code from a later release reads as a plain failure, with its message kept.
    fn error(&mut self, size: u32) -> Decoded<Error>;
}

impl ReadRanks for Reader<'_> {
    fn maybe_rank(&mut self) -> Decoded<Option<Rank>> {
        Ok(Some(Rank(self.u32()?)).filter(|rank| rank.0 != u32::MAX))
    }
    fn ranks(&mut self, size: u32) -> Decoded<RankSet> {
        let (mut set, mut floor) = (RankSet::new(), 0);
        for _ in 0..self.u32()? {
            let (start, end) = (self.u32()?, self.u32()?);
            if start < floor || end <= start || end > size {
                return Err(Malformed("a set of ranks is out of order or out of range"));
            }
            set.push(start..end);
            floor = end;
        }
        Ok(set)
    }
    fn phase(&mut self) -> Decoded<Phase> {
        Ok(Phase::from_code(&self.text(MAX_NAME_BYTES)?).unwrap_or(Phase::Transfer))
    }
    fn error(&mut self, size: u32) -> Decoded<Error> {
        let kind = ErrorKind::from_code(&self.text(MAX_NAME_BYTES)?).unwrap_or(ErrorKind::PeerFailed);
        let (phase, blamed) = (self.phase()?, self.ranks(size)?);
        Ok(Error::new(kind, phase, self.text(MAX_REASON_BYTES)?).blaming(blamed))
    }
}
