//! Memory to receive into.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};
use wireup_memory::Span;

use super::no_memory;
use super::room::Room;
use crate::Error;

/// Room for one received message.
///
/// It dereferences to the bytes in use: all of them when new, and the message once one has been received. Posting it
/// again offers its whole [capacity](Buffer::capacity), so one buffer serves any number of receives.
///
/// Every way to make one gives host memory. One made from a `Vec` or a [`Payload`](crate::Payload) has that one's length
/// for its capacity, so a buffer that has been sent on comes back only as large as its last message.
///
/// ```
/// use wireup_core::Buffer;
///
/// let mut buffer = Buffer::zeroed(8);
/// buffer.set_len(2);
/// assert_eq!((buffer.len(), buffer.capacity()), (2, 8));
/// ```
#[derive(Default)]
pub struct Buffer {
    memory: Memory,
    len: usize,
}

enum Memory {
    Own(BytesMut),
    /// Nested, so that the whole is no larger than `BytesMut`.
    Callers(Callers),
}

enum Callers {
    Lent(Span),
    /// At least one, none of them vectored, and their total capacity.
    Parts(Box<(Vec<Buffer>, usize)>),
}

impl Default for Memory {
    fn default() -> Memory {
        Memory::Own(BytesMut::new())
    }
}

impl Buffer {
    /// A buffer of `len` zero bytes.
    pub fn zeroed(len: usize) -> Buffer {
        BytesMut::zeroed(len).into()
    }

    /// Like [`zeroed`](Buffer::zeroed), but an error when the memory cannot be had.
    pub fn try_zeroed(len: usize) -> Result<Buffer, Error> {
        Buffer::try_zeroed_up_to(len, usize::MAX)
    }

    pub(crate) fn try_zeroed_up_to(len: usize, max_bytes: usize) -> Result<Buffer, Error> {
        // Safe Rust has no fallible zeroed allocation, so ask first. Neither step touches the pages.
        if len > max_bytes
            || (len > 1 << 20 && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(len).is_err())
        {
            return Err(no_memory(len));
        }
        Ok(Buffer::zeroed(len))
    }

    /// A buffer in the caller's own memory, such as a `Vec<f32>` or a tensor. Nothing is copied, and
    /// [`into_owner`](Buffer::into_owner) gives it back. A clone is a copy.
    ///
    /// ```
    /// let mut buffer = wireup_core::Buffer::from_owner(vec![0f32; 2]);
    /// buffer[4..].copy_from_slice(&1.5f32.to_ne_bytes());
    /// assert_eq!(buffer.into_owner::<Vec<f32>>().unwrap(), [0.0, 1.5]);
    /// ```
    pub fn from_owner<T: Pod>(owner: impl AsMut<[T]> + Send + 'static) -> Buffer {
        Buffer::lent(Span::new(owner))
    }

    /// The owner that it was [made from](Buffer::from_owner), whole, if that is an `O`.
    pub fn into_owner<O: 'static>(self) -> Result<O, Buffer> {
        let Buffer { memory: Memory::Callers(Callers::Lent(span)), len } = self else { return Err(self) };
        span.into_owner().map_err(|span| Buffer { len, ..Buffer::lent(span) })
    }

    /// Several buffers that take one message, each to its capacity before the next. It dereferences to the first of
    /// them only: get them all back with [`into_parts`](Buffer::into_parts).
    ///
    /// ```
    /// use wireup_core::Buffer;
    ///
    /// let mut both = Buffer::vectored([Buffer::zeroed(4), Buffer::from_owner(vec![0u64; 2])]);
    /// both.set_len(12);
    /// assert_eq!(both.into_parts().iter().map(|part| part.len()).collect::<Vec<_>>(), [4, 8]);
    /// ```
    pub fn vectored(parts: impl IntoIterator<Item = Buffer>) -> Buffer {
        let parts: Vec<_> = parts.into_iter().flat_map(Buffer::into_parts).collect();
        if parts.is_empty() {
            return Buffer::default();
        }
        let capacity = parts.iter().map(Buffer::capacity).sum();
        let mut buffer = Buffer { memory: Memory::Callers(Callers::Parts(Box::new((parts, capacity)))), len: 0 };
        buffer.set_len(capacity);
        buffer
    }

    /// The parts of a [vectored](Buffer::vectored) buffer, each as long as what it holds. Any other is its one part.
    pub fn into_parts(self) -> Vec<Buffer> {
        if let Memory::Callers(Callers::Parts(parts)) = self.memory { parts.0 } else { vec![self] }
    }

    /// The size of the largest message that fits.
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.memory {
            Memory::Own(bytes) => bytes.len(),
            Memory::Callers(Callers::Lent(span)) => span.len(),
            Memory::Callers(Callers::Parts(parts)) => parts.1,
        }
    }

    /// Sets how many bytes are in use, up to the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        self.len = len.min(self.capacity());
        if let Memory::Callers(Callers::Parts(parts)) = &mut self.memory {
            let mut left = self.len;
            for part in &mut parts.0 {
                part.len = left.min(part.capacity());
                left -= part.len;
            }
        }
    }

    /// How many bytes are in use, in all parts.
    #[doc(hidden)]
    #[inline]
    pub fn total_len(&self) -> usize {
        self.len
    }

    #[doc(hidden)]
    #[inline]
    pub fn lent(span: Span) -> Buffer {
        Buffer { len: span.len(), memory: Memory::Callers(Callers::Lent(span)) }
    }

    /// Whether it has to go back to its caller, as it is (I15).
    #[doc(hidden)]
    #[inline]
    pub fn is_lent(&self) -> bool {
        matches!(self.memory, Memory::Callers(_))
    }

    /// Takes the first `len` bytes of the capacity off, without a copy unless it is vectored.
    #[doc(hidden)]
    pub fn split_to(&mut self, len: usize) -> Buffer {
        let mut rest = std::mem::take(self).into_room();
        let first = rest.split_to(len).into();
        *self = rest.into();
        first
    }

    /// Undoes [`split_to`](Buffer::split_to).
    #[doc(hidden)]
    pub fn unsplit(&mut self, next: Buffer) {
        *self = std::mem::take(self).into_room().unsplit(next.into_room()).into();
    }

    /// Its whole capacity, or nothing if it is vectored.
    #[doc(hidden)]
    #[inline]
    pub fn whole_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Own(bytes) => bytes,
            Memory::Callers(Callers::Lent(span)) => span,
            Memory::Callers(Callers::Parts(_)) => &mut [],
        }
    }

    fn parts(&self) -> &[Buffer] {
        if let Memory::Callers(Callers::Parts(parts)) = &self.memory { &parts.0 } else { std::slice::from_ref(self) }
    }

    /// Makes it hold `bytes`, which fit.
    #[inline]
    pub(crate) fn fill(&mut self, mut bytes: &[u8]) {
        self.set_len(bytes.len());
        let Memory::Callers(Callers::Parts(parts)) = &mut self.memory else { return self.copy_from_slice(bytes) };
        for part in &mut parts.0 {
            let (own, rest) = bytes.split_at(part.len);
            part.copy_from_slice(own);
            bytes = rest;
        }
    }

    /// A copy of the bytes in use, in one stretch of this crate's own memory.
    pub(crate) fn to_own(&self) -> Buffer {
        Room::copy_of(&self.parts().iter().map(|part| &part[..]).collect::<Vec<_>>()).into()
    }

    /// The whole capacity, to be cut into pieces.
    pub(crate) fn into_room(mut self) -> Room {
        match self.memory {
            Memory::Own(bytes) => Room::Own(bytes),
            Memory::Callers(Callers::Lent(span)) => Room::Lent(span),
            Memory::Callers(Callers::Parts(_)) => {
                self.set_len(usize::MAX);
                self.to_own().into_room()
            }
        }
    }

    pub(crate) fn is_vectored(&self) -> bool {
        matches!(self.memory, Memory::Callers(Callers::Parts(_)))
    }

    /// Each part's whole capacity.
    fn wholes(&self) -> impl Iterator<Item = &[u8]> {
        self.parts().iter().map(|part| match &part.memory {
            Memory::Own(bytes) => &bytes[..],
            Memory::Callers(Callers::Lent(span)) => span,
            Memory::Callers(Callers::Parts(_)) => &[],
        })
    }
}

impl From<Room> for Buffer {
    #[inline]
    fn from(room: Room) -> Buffer {
        match room {
            Room::Own(bytes) => bytes.into(),
            Room::Lent(span) => Buffer::lent(span),
        }
    }
}

impl From<BytesMut> for Buffer {
    #[inline]
    fn from(bytes: BytesMut) -> Buffer {
        Buffer { len: bytes.len(), memory: Memory::Own(bytes) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Buffer {
        BytesMut::from(Bytes::from(bytes)).into()
    }
}

/// Copies if the memory is [the caller's](Buffer::from_owner), or vectored.
impl From<Buffer> for BytesMut {
    fn from(buffer: Buffer) -> BytesMut {
        let Buffer { memory: Memory::Own(mut bytes), len } = buffer else { return buffer.to_own().into() };
        bytes.truncate(len);
        bytes
    }
}

/// Copies if the memory is [the caller's](Buffer::from_owner), or vectored.
impl From<Buffer> for Vec<u8> {
    fn from(buffer: Buffer) -> Vec<u8> {
        BytesMut::from(buffer).into()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Own(bytes) => &bytes[..self.len],
            Memory::Callers(Callers::Lent(span)) => &span[..self.len],
            Memory::Callers(Callers::Parts(parts)) => &parts.0[0],
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Own(bytes) => &mut bytes[..self.len],
            Memory::Callers(Callers::Lent(span)) => &mut span[..self.len],
            Memory::Callers(Callers::Parts(parts)) => &mut parts.0[0],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Buffer {
        let mut copies = self.wholes().map(|whole| Buffer::from(BytesMut::from(whole)));
        let mut copy = if self.is_vectored() { Buffer::vectored(copies) } else { copies.next().unwrap_or_default() };
        copy.set_len(self.len);
        copy
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Buffer) -> bool {
        self.len == other.len && self.wholes().eq(other.wholes())
    }
}

impl Eq for Buffer {}

impl Hash for Buffer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.wholes().for_each(|whole| whole.hash(state));
        self.len.hash(state);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity())
    }
}
