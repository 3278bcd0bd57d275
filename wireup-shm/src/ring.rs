//! A ring of records with one writer and one reader, neither of which trusts the other.
//!
//! A record begins on a cache line, with a header word that holds its kind, its length and a *stamp* made from its
//! position. The reader watches that word and no index, so a small record costs it one line. The writer's index serves
//! only to find corruption, and the reader's is published a quarter of the ring at a time.
//!
//! An end that is about to sleep *arms* its flag and then looks again. The other end does its work and then looks at
//! the flag. With a fence between the steps at both ends, one of them sees the other.

#[cfg(test)]
mod model;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

pub(crate) const LINE_BYTES: usize = 64;
const HEADER_BYTES: usize = 8;
/// The words before the records. Each has a pair of lines, since processors fetch lines in pairs.
pub(crate) const HEAD: usize = 0;
pub(crate) const TAIL: usize = 128;
pub(crate) const READER_FLAG: usize = 256;
pub(crate) const WRITER_FLAG: usize = 384;
pub(crate) const RECORDS: usize = 512;
/// Any other value of a flag asks for the bell, so that a corrupt one loses no wake-up.
const AWAKE: u64 = u64::from_le_bytes(*b"is awake");

/// What a ring lies in. Offsets are in bytes, and those of words are multiples of 8.
pub(crate) trait Memory {
    /// A multiple of [`LINE_BYTES`], with room for at least four lines of records.
    fn len(&self) -> usize;
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, word: u64, order: Ordering);
    fn read(&self, at: usize, into: &mut [u8]);
    fn write(&self, at: usize, bytes: &[u8]);
    /// Keeps earlier stores ahead of later loads.
    fn fence(&self);
}

/// The other end has written what it never would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corrupt(pub &'static str);

/// What a record of `len` bytes takes up.
#[inline]
fn span(len: usize) -> usize {
    (HEADER_BYTES + len).next_multiple_of(LINE_BYTES)
}

/// One end's place in the ring.
struct Cursor<M> {
    memory: M,
    capacity: usize,
    /// The bytes that it has passed in all.
    position: u64,
    /// The same as an offset into the memory.
    at: usize,
}

impl<M: Memory> Cursor<M> {
    fn new(memory: M) -> Cursor<M> {
        Cursor { capacity: memory.len() - RECORDS, memory, position: 0, at: RECORDS }
    }

    #[inline]
    fn max_record_bytes(&self) -> usize {
        self.capacity / 4 / LINE_BYTES * LINE_BYTES - HEADER_BYTES
    }

    #[inline]
    fn stamp(&self) -> u64 {
        (self.position / LINE_BYTES as u64 + 1) & u64::from(u32::MAX)
    }

    #[inline]
    fn wrap(&self, at: usize) -> usize {
        if at >= RECORDS + self.capacity { at - self.capacity } else { at }
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        (self.position, self.at) = (self.position + span(len) as u64, self.wrap(self.at + span(len)));
    }

    /// Whether the other end has armed `flag`. It is told once.
    #[inline(always)]
    fn take_bell(&self, flag: usize) -> bool {
        self.memory.fence();
        let is_armed = self.memory.load(flag, Relaxed) != AWAKE;
        if is_armed {
            self.memory.store(flag, AWAKE, Relaxed);
        }
        is_armed
    }

    fn arm(&self, flag: usize) {
        self.memory.store(flag, 0, Relaxed);
        self.memory.fence();
    }
}

pub(crate) struct Writer<M> {
    cursor: Cursor<M>,
    /// The reader's position, when it was last looked at.
    tail: u64,
    /// The position at which the reader's flag was last looked at.
    announced: u64,
    /// The length of the last record that did not fit.
    wanted: usize,
    /// From this position on, every line begins with a header of the lap before, and none with a payload.
    littered_until: u64,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Writer<M> {
        memory.store(WRITER_FLAG, AWAKE, Relaxed);
        Writer { cursor: Cursor::new(memory), tail: 0, announced: 0, wanted: 0, littered_until: 0 }
    }

    pub fn len(&self) -> usize {
        self.cursor.memory.len()
    }

    #[inline]
    pub fn max_record_bytes(&self) -> usize {
        self.cursor.max_record_bytes()
    }

    #[inline]
    fn fits(&self, len: usize) -> bool {
        self.cursor.position + span(len) as u64 <= self.tail + self.cursor.capacity as u64
    }

    fn look_at_tail(&mut self) -> Result<(), Corrupt> {
        let tail = self.cursor.memory.load(TAIL, Acquire);
        if !(self.tail..=self.cursor.position).contains(&tail) || !tail.is_multiple_of(LINE_BYTES as u64) {
            return Err(Corrupt("the reader's index is out of range"));
        }
        self.tail = tail;
        Ok(())
    }

    /// Writes `parts`, of `len` bytes in all and at most [`max_record_bytes`](Writer::max_record_bytes), if they fit.
    #[inline]
    pub fn put(&mut self, kind: u8, parts: &[&[u8]], len: usize) -> Result<bool, Corrupt> {
        if !self.fits(len) {
            self.look_at_tail()?;
            if !self.fits(len) {
                self.wanted = len;
                return Ok(false);
            }
        }
        self.write(kind, len, |cursor, mut at| {
            for part in parts {
                let (first, rest) = part.split_at(part.len().min(RECORDS + cursor.capacity - at));
                cursor.memory.write(at, first);
                if !rest.is_empty() {
                    cursor.memory.write(RECORDS, rest);
                }
                at = cursor.wrap(at + part.len());
            }
        });
        Ok(true)
    }

    /// The same for a record of any length, if it is known to fit, and in one stretch.
    #[inline(always)]
    pub fn put_whole(&mut self, kind: u8, head: &[u8], body: &[u8]) -> bool {
        let (len, stretch) = (head.len() + body.len(), RECORDS + self.cursor.capacity - self.cursor.at);
        let fits = len <= self.max_record_bytes() && span(len) <= stretch && self.fits(len);
        if fits {
            self.write(
                kind,
                len,
                #[inline(always)]
                |cursor, at| {
                    cursor.memory.write(at, head);
                    cursor.memory.write(at + head.len(), body);
                },
            );
        }
        fits
    }

    /// Adds a record for which there is room. `fill` is told where its bytes begin.
    #[inline(always)]
    fn write(&mut self, kind: u8, len: usize, fill: impl FnOnce(&Cursor<M>, usize)) {
        let cursor = &mut self.cursor;
        let (start, header) = (cursor.at, cursor.stamp() << 32 | u64::from(kind) << 24 | len as u64);
        if span(len) > LINE_BYTES {
            self.littered_until = cursor.position + (span(len) + cursor.capacity) as u64;
        }
        cursor.advance(len);
        // The next header's place may hold an old payload that happens to look like one. Only then is it touched.
        if cursor.position < self.littered_until && cursor.memory.load(cursor.at, Relaxed) >> 32 == cursor.stamp() {
            cursor.memory.store(cursor.at, !cursor.stamp() << 32, Relaxed);
        }
        fill(cursor, start + HEADER_BYTES);
        cursor.memory.store(start, header, Release);
        cursor.memory.store(HEAD, cursor.position, Release);
    }

    /// Whether the reader seems to be polling.
    pub fn is_watched(&self) -> bool {
        self.cursor.memory.load(READER_FLAG, Relaxed) == AWAKE
    }

    /// Whether the reader has to be woken for what has been written.
    #[inline(always)]
    pub fn take_bell(&mut self) -> bool {
        std::mem::replace(&mut self.announced, self.cursor.position) != self.announced
            && self.cursor.take_bell(READER_FLAG)
    }

    /// Asks for the bell once there is more room. Says whether it may sleep, since its last record still does not fit.
    pub fn arm(&mut self) -> Result<bool, Corrupt> {
        self.cursor.arm(WRITER_FLAG);
        self.look_at_tail()?;
        Ok(!self.fits(self.wanted))
    }

    pub fn disarm(&mut self) {
        self.cursor.memory.store(WRITER_FLAG, AWAKE, Relaxed);
    }
}

pub(crate) struct Reader<M> {
    cursor: Cursor<M>,
    /// The position that the writer has been told.
    published: u64,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Reader<M> {
        memory.store(READER_FLAG, AWAKE, Relaxed);
        Reader { cursor: Cursor::new(memory), published: 0 }
    }

    pub fn len(&self) -> usize {
        self.cursor.memory.len()
    }

    /// The kind and length of the next record.
    #[inline(always)]
    pub fn peek(&self) -> Result<Option<(u8, usize)>, Corrupt> {
        let header = self.cursor.memory.load(self.cursor.at, Acquire);
        if header >> 32 != self.cursor.stamp() {
            return Ok(None);
        }
        match header as usize & 0xff_ffff {
            len if len > self.cursor.max_record_bytes() => Err(Corrupt("a record is longer than its ring allows")),
            len => Ok(Some(((header >> 24) as u8, len))),
        }
    }

    /// Copies out the record that [`peek`](Reader::peek) gave.
    #[inline(always)]
    pub fn read(&self, into: &mut [u8]) {
        let (cursor, at) = (&self.cursor, self.cursor.at + HEADER_BYTES);
        let (first, rest) = into.split_at_mut(into.len().min(RECORDS + cursor.capacity - at));
        cursor.memory.read(at, first);
        if !rest.is_empty() {
            cursor.memory.read(RECORDS, rest);
        }
    }

    /// Passes that record. Says whether the writer has to be woken.
    ///
    /// Less than a quarter of the ring is held back, and no record is longer, so a drained ring has room for any.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) -> bool {
        let cursor = &mut self.cursor;
        cursor.advance(len);
        if cursor.position - self.published < cursor.capacity as u64 / 4 {
            return false;
        }
        self.published = cursor.position;
        cursor.memory.store(TAIL, cursor.position, Release);
        cursor.take_bell(WRITER_FLAG)
    }

    /// Asks for the bell once there is a record. Says whether it may sleep, since there is none.
    pub fn arm(&mut self) -> Result<bool, Corrupt> {
        let cursor = &self.cursor;
        cursor.arm(READER_FLAG);
        // A header that was overwritten would look like one that has yet to come.
        let head = cursor.memory.load(HEAD, Acquire);
        if self.peek()?.is_some() {
            return Ok(false);
        }
        if head > cursor.position {
            return Err(Corrupt("a record's header is missing"));
        }
        if cursor.memory.load(TAIL, Relaxed) != self.published {
            return Err(Corrupt("the reader's index has been overwritten"));
        }
        Ok(true)
    }

    pub fn disarm(&mut self) {
        self.cursor.memory.store(READER_FLAG, AWAKE, Relaxed);
    }
}
