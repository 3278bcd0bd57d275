//! The primitives that every frame is made of. Integers are little-endian.

use crate::text::{clip, printable};
use crate::{Error, ErrorKind, Phase, Rank, RankSet};

/// The longest name: of a job, an attempt, a host or a setting's origin.
pub(crate) const MAX_NAME_BYTES: usize = 255;
/// The longest reason that crosses the wire. A longer one is cut.
pub(crate) const MAX_REASON_BYTES: usize = 4000;
/// The most runs of blamed ranks that an error takes with it across the wire.
const MAX_BLAMED_RUNS: usize = 4096;

/// Bytes that are not what the protocol allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

pub(crate) type Decoded<T> = Result<T, Malformed>;

/// Appends primitives to a buffer.
pub(crate) trait Put {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self;

    #[inline]
    fn u8(&mut self, value: u8) -> &mut Self {
        self.raw(&[value])
    }
    #[inline]
    fn u16(&mut self, value: u16) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }
    #[inline]
    fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }
    #[inline]
    fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }
    fn flag(&mut self, value: bool) -> &mut Self {
        self.u8(value.into())
    }
    /// Bytes behind a 16-bit length. Every caller's own limit is far below that.
    #[inline]
    fn short(&mut self, bytes: &[u8]) -> &mut Self {
        self.u16(bytes.len() as u16).raw(bytes)
    }
    fn text(&mut self, text: &str, max_bytes: usize) -> &mut Self {
        self.short(clip(text, max_bytes).as_bytes())
    }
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

impl Put for Vec<u8> {
    #[inline]
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }
}

/// Takes primitives off the front of untrusted bytes.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Decoded<&'a [u8]> {
        self.0.split_off(..len).ok_or(Malformed("it is cut short"))
    }
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| Malformed("it is cut short"))
    }
    #[inline]
    pub fn u8(&mut self) -> Decoded<u8> {
        self.array().map(u8::from_le_bytes)
    }
    #[inline]
    pub fn u16(&mut self) -> Decoded<u16> {
        self.array().map(u16::from_le_bytes)
    }
    #[inline]
    pub fn u32(&mut self) -> Decoded<u32> {
        self.array().map(u32::from_le_bytes)
    }
    #[inline]
    pub fn u64(&mut self) -> Decoded<u64> {
        self.array().map(u64::from_le_bytes)
    }
    pub fn flag(&mut self) -> Decoded<bool> {
        Ok(self.u8()? != 0)
    }
    #[inline]
    pub fn short(&mut self, max_bytes: usize) -> Decoded<&'a [u8]> {
        match usize::from(self.u16()?) {
            len if len > max_bytes => Err(Malformed("a field is over its limit")),
            len => self.take(len),
        }
    }
    /// Text, already safe to show.
    pub fn text(&mut self, max_bytes: usize) -> Decoded<String> {
        Ok(printable(&String::from_utf8_lossy(self.short(max_bytes)?)))
    }
    #[inline]
    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }
    pub fn maybe_rank(&mut self) -> Decoded<Option<Rank>> {
        Ok(Some(Rank(self.u32()?)).filter(|rank| rank.0 != u32::MAX))
    }
    /// A set of ranks that are all below `size`.
    pub fn ranks(&mut self, size: u32) -> Decoded<RankSet> {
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
    pub fn phase(&mut self) -> Decoded<Phase> {
        Ok(Phase::from_code(&self.text(MAX_NAME_BYTES)?).unwrap_or(Phase::Transfer))
    }
    /// An error. A code from a later release reads as a plain failure, with its message kept.
    pub fn error(&mut self, size: u32) -> Decoded<Error> {
        let kind = ErrorKind::from_code(&self.text(MAX_NAME_BYTES)?).unwrap_or(ErrorKind::PeerFailed);
        let (phase, blamed) = (self.phase()?, self.ranks(size)?);
        Ok(Error::new(kind, phase, self.text(MAX_REASON_BYTES)?).blaming(blamed))
    }
}
