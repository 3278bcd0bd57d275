//! Memory to send from.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Bound, Deref, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use bytes::{Bytes, BytesMut};
use wireup_memory::View;

use super::buffer::Buffer;
use super::no_memory;
use crate::Error;

/// Immutable bytes to send. Cloning and slicing share the memory.
///
/// Every way to make one gives host memory. It converts to and from `Bytes` of the `bytes` crate, version 1.
///
/// ```
/// use wireup_core::Payload;
///
/// let payload = Payload::from(vec![1, 2, 3, 4]);
/// assert_eq!(&*payload.slice(1..3), [2, 3]);
/// ```
#[derive(Clone)]
pub struct Payload(Memory);

#[derive(Clone)]
enum Memory {
    Shared(Bytes),
    /// Nested, so that the whole is no larger than `Bytes`.
    Callers(Callers),
}

#[derive(Clone)]
enum Callers {
    Lent(View),
    /// At least one, none of them vectored, each behind the offset of its end.
    Parts(Arc<Vec<(usize, Payload)>>),
}

impl Payload {
    /// A payload that holds a copy of `bytes`.
    pub fn copy_from_slice(bytes: &[u8]) -> Payload {
        Bytes::copy_from_slice(bytes).into()
    }

    /// Like [`copy_from_slice`](Payload::copy_from_slice), but an error when the memory cannot be had.
    pub fn try_copy_from_slice(bytes: &[u8]) -> Result<Payload, Error> {
        try_join(bytes.len(), [bytes])
    }

    /// A payload in memory of the caller's own kind, such as a mapped file or a tensor. Nothing is copied, and `owner`
    /// is dropped with the last clone.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Payload {
        Bytes::from_owner(owner).into()
    }

    /// A payload in the caller's own numbers, such as a `Vec<f32>`. Nothing is copied, and
    /// [`into_owner`](Payload::into_owner) gives it back: a send of it ends only when nothing refers to it any more.
    ///
    /// ```
    /// let payload = wireup_core::Payload::from_numbers(vec![1f32, 2.0]);
    /// assert_eq!(payload.len(), 8);
    /// assert_eq!(payload.into_owner::<Vec<f32>>().unwrap(), [1.0, 2.0]);
    /// ```
    pub fn from_numbers<T: Pod>(owner: impl AsRef<[T]> + Send + 'static) -> Payload {
        Payload::lent(View::new(owner))
    }

    /// The owner that it was [made from](Payload::from_numbers), whole, if that is an `O` and no clone or slice is left.
    pub fn into_owner<O: 'static>(self) -> Result<O, Payload> {
        let Payload(Memory::Callers(Callers::Lent(view))) = self else { return Err(self) };
        view.into_owner().or_else(|view| Payload::lent(view).thaw()?.into_owner().map_err(Payload::from))
    }

    /// The buffer of the caller's that it was made from, if it is all that is left of that.
    fn thaw(self) -> Result<Buffer, Payload> {
        let Payload(Memory::Callers(Callers::Lent(view))) = self else { return Err(self) };
        let seen = view.as_ptr_range();
        let buffer: Buffer = view.into_owner().map_err(Payload::lent)?;
        let (start, len) = (seen.start.addr() - buffer.as_ptr().addr(), seen.end.addr() - seen.start.addr());
        if len == buffer.len() { Ok(buffer) } else { Err(Payload::from(buffer).slice(start..start + len)) }
    }

    /// Several payloads that are sent as one message. It dereferences to the first of them only: get them all back with
    /// [`into_parts`](Payload::into_parts). The receiver may cut the message up in any other way.
    ///
    /// ```
    /// use wireup_core::Payload;
    ///
    /// let both = Payload::vectored([Payload::from(&b"shape"[..]), Payload::from_numbers(vec![0f32; 9])]);
    /// assert_eq!(Vec::from(both).len(), 5 + 36);
    /// ```
    pub fn vectored(parts: impl IntoIterator<Item = Payload>) -> Payload {
        let mut end = 0usize;
        let with_end = |part: Payload| {
            end = end.saturating_add(part.len());
            (end, part)
        };
        let parts: Vec<_> = parts.into_iter().flat_map(Payload::into_parts).map(with_end).collect();
        if parts.is_empty() { Payload::default() } else { Payload(Memory::Callers(Callers::Parts(parts.into()))) }
    }

    /// The parts of a [vectored](Payload::vectored) payload. Any other is its one part.
    pub fn into_parts(self) -> Vec<Payload> {
        let Payload(Memory::Callers(Callers::Parts(parts))) = self else { return vec![self] };
        Arc::unwrap_or_clone(parts).into_iter().map(|part| part.1).collect()
    }

    /// A part of this payload, without copying.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Payload {
        match &self.0 {
            Memory::Shared(bytes) => bytes.slice(range).into(),
            Memory::Callers(Callers::Lent(view)) => {
                let range: (Bound<usize>, Bound<usize>) = (range.start_bound().cloned(), range.end_bound().cloned());
                let part = &view[range];
                let start = part.as_ptr().addr() - view.as_ptr().addr();
                Payload::lent(view.slice(start..start + part.len()))
            }
            Memory::Callers(Callers::Parts(parts)) => parts[0].1.slice(range),
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn lent(view: View) -> Payload {
        Payload(Memory::Callers(Callers::Lent(view)))
    }

    /// Whether it has to go back to its caller, with no clone left behind (I15).
    #[doc(hidden)]
    #[inline]
    pub fn is_lent(&self) -> bool {
        matches!(self.0, Memory::Callers(_))
    }

    /// The length of all its parts.
    #[doc(hidden)]
    #[inline]
    pub fn total_len(&self) -> usize {
        self.parts().last().map_or_else(|| self.len(), |last| last.0)
    }

    /// There are none unless it is vectored.
    #[inline]
    fn parts(&self) -> &[(usize, Payload)] {
        if let Memory::Callers(Callers::Parts(parts)) = &self.0 { parts } else { &[] }
    }

    /// All its bytes in one stretch, which takes a copy if it is vectored.
    #[inline]
    pub(crate) fn joined(&self) -> Cow<'_, [u8]> {
        match self.parts() {
            [] => Cow::Borrowed(self),
            parts => parts.iter().map(|part| &part.1[..]).collect::<Vec<_>>().concat().into(),
        }
    }

    /// The stretches that hold `range` of all its bytes, and where in them.
    fn stretches(&self, range: Range<usize>) -> impl Iterator<Item = (&Payload, Range<usize>)> {
        let parts = self.parts();
        let later = parts[parts.partition_point(|part| part.0 <= range.start)..].iter();
        let all = later.map(|part| (part.0, &part.1)).chain(parts.is_empty().then(|| (self.len(), self)));
        all.map(|(end, part)| (end - part.len(), end, part))
            .take_while(move |part| part.0 < range.end)
            .map(move |(start, end, part)| (part, range.start.saturating_sub(start)..range.end.min(end) - start))
    }

    /// `range` of all its bytes without a copy, if one part holds it.
    pub(crate) fn share(&self, range: Range<usize>) -> Option<Payload> {
        let (part, within) = self.stretches(range.clone()).next()?;
        (within.len() == range.len()).then(|| part.slice(within))
    }

    /// A copy of `range` of all its bytes.
    pub(crate) fn try_copy(&self, range: Range<usize>) -> Result<Payload, Error> {
        try_join(range.len(), self.stretches(range).map(|(part, within)| &part[within]))
    }
}

fn try_join<'a>(len: usize, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<Payload, Error> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(len).map_err(|_| no_memory(len))?;
    parts.into_iter().for_each(|part| copy.extend_from_slice(part));
    Ok(copy.into())
}

impl Default for Payload {
    #[inline]
    fn default() -> Payload {
        Bytes::new().into()
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Payload {
        match (buffer.is_vectored(), buffer.is_lent()) {
            (true, _) => Payload::vectored(buffer.into_parts().into_iter().map(Payload::from)),
            (_, true) => Payload::from_numbers(buffer),
            _ => BytesMut::from(buffer).freeze().into(),
        }
    }
}

/// Copies if a clone of the payload is still alive, or its memory is static, [lent](Payload::from_owner) or registered.
impl From<Payload> for Buffer {
    fn from(payload: Payload) -> Buffer {
        if !payload.parts().is_empty() {
            return Buffer::vectored(payload.into_parts().into_iter().map(Buffer::from));
        }
        payload.thaw().unwrap_or_else(|payload| BytesMut::from(Bytes::from(payload)).into())
    }
}

impl From<Bytes> for Payload {
    #[inline]
    fn from(bytes: Bytes) -> Payload {
        Payload(Memory::Shared(bytes))
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Payload {
        Bytes::from(bytes).into()
    }
}

impl From<&'static [u8]> for Payload {
    fn from(bytes: &'static [u8]) -> Payload {
        Bytes::from_static(bytes).into()
    }
}

/// Copies if it is vectored.
impl From<Payload> for Bytes {
    fn from(payload: Payload) -> Bytes {
        match payload.0 {
            Memory::Shared(bytes) => bytes,
            Memory::Callers(Callers::Lent(view)) => Bytes::from_owner(view),
            Memory::Callers(Callers::Parts(_)) => payload.joined().into_owned().into(),
        }
    }
}

/// Copies if a clone of the payload is still alive, or its memory is static, [lent](Payload::from_owner) or registered.
impl From<Payload> for Vec<u8> {
    fn from(payload: Payload) -> Vec<u8> {
        Bytes::from(payload).into()
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Shared(bytes) => bytes,
            Memory::Callers(Callers::Lent(view)) => view,
            Memory::Callers(Callers::Parts(parts)) => &parts[0].1,
        }
    }
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Payload) -> bool {
        self.joined() == other.joined()
    }
}

impl Eq for Payload {}

impl Hash for Payload {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.joined().hash(state);
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.total_len())
    }
}

#[test]
fn any_range_of_a_vectored_payload_has_the_bytes_of_its_parts() {
    let all: Vec<u8> = (0..9).collect();
    let payload = Payload::vectored([0..0, 0..4, 4..4, 4..5, 5..9].map(|part| Payload::copy_from_slice(&all[part])));
    for (start, end) in (0..9).flat_map(|start| (start + 1..=9).map(move |end| (start, end))) {
        assert_eq!(*payload.try_copy(start..end).unwrap(), all[start..end]);
        let is_in_one = end <= 4 || (start, end) == (4, 5) || start >= 5;
        assert_eq!(payload.share(start..end).map(Vec::from), is_in_one.then(|| all[start..end].to_vec()));
    }
}

#[test]
fn a_callers_buffer_can_be_sent_on_and_received_into_again_with_no_copy() {
    let buffer = Buffer::from_owner(vec![7u32; 4]);
    let (address, payload) = (buffer.as_ptr(), Payload::from(buffer));
    let buffer = Buffer::from(payload);
    assert_eq!(buffer.as_ptr(), address);
    let half = Payload::from(buffer).slice(8..);
    assert_eq!(Buffer::from(half).len(), 8);
    assert_eq!(Payload::from(Buffer::from_owner(vec![1u8])).into_owner::<Vec<u8>>().unwrap(), [1]);
}
