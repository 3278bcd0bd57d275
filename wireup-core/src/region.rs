//! The memory that messages are sent from and received into.
//!
//! Both types own their memory. That is how I5 is kept: whoever may still touch the bytes holds the value.

use std::fmt;
use std::ops::{Deref, DerefMut, RangeBounds};

use bytes::{Bytes, BytesMut};

use crate::{Error, ErrorKind, Phase};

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
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Payload(Bytes);

impl Payload {
    /// A payload that holds a copy of `bytes`.
    pub fn copy_from_slice(bytes: &[u8]) -> Payload {
        Payload(Bytes::copy_from_slice(bytes))
    }

    /// A payload in memory of the caller's own kind, such as a mapped file or a tensor. Nothing is copied, and `owner`
    /// is dropped with the last clone.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Payload {
        Payload(Bytes::from_owner(owner))
    }

    /// A part of this payload, without copying.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Payload {
        Payload(self.0.slice(range))
    }
}

/// Room for one received message.
///
/// It dereferences to the bytes in use: all of them when new, and the message once one has been received. Posting it
/// again offers its whole [capacity](Buffer::capacity), so one buffer serves any number of receives.
///
/// Every way to make one gives host memory. One made from a `Vec` or a [`Payload`] has that one's length for its
/// capacity, so a buffer that has been sent on comes back only as large as its last message.
///
/// ```
/// use wireup_core::Buffer;
///
/// let mut buffer = Buffer::zeroed(8);
/// buffer.set_len(2);
/// assert_eq!((buffer.len(), buffer.capacity()), (2, 8));
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Buffer {
    bytes: BytesMut,
    len: usize,
}

impl Buffer {
    /// A buffer of `len` zero bytes.
    pub fn zeroed(len: usize) -> Buffer {
        BytesMut::zeroed(len).into()
    }

    /// Like [`zeroed`](Buffer::zeroed), but an error when the memory cannot be had.
    pub fn try_zeroed(len: usize) -> Result<Buffer, Error> {
        // Safe Rust has no fallible zeroed allocation, so ask first. Neither step touches the pages.
        if len > 1 << 20 && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(len).is_err() {
            return Err(Error::new(ErrorKind::Exhausted, Phase::Transfer, format!("cannot allocate {len} bytes")));
        }
        Ok(Buffer::zeroed(len))
    }

    /// The size of the largest message that fits.
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// Sets how many bytes are in use, up to the capacity.
    pub fn set_len(&mut self, len: usize) {
        self.len = len.min(self.capacity());
    }

    /// The whole capacity, to be cut into pieces.
    pub(crate) fn into_whole(self) -> BytesMut {
        self.bytes
    }
}

impl From<BytesMut> for Buffer {
    fn from(bytes: BytesMut) -> Buffer {
        Buffer { len: bytes.len(), bytes }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Buffer {
        BytesMut::from(Bytes::from(bytes)).into()
    }
}

impl From<Buffer> for BytesMut {
    fn from(mut buffer: Buffer) -> BytesMut {
        buffer.bytes.truncate(buffer.len);
        buffer.bytes
    }
}

impl From<Buffer> for Vec<u8> {
    fn from(buffer: Buffer) -> Vec<u8> {
        BytesMut::from(buffer).into()
    }
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Payload {
        Payload(BytesMut::from(buffer).freeze())
    }
}

/// Copies if a clone of the payload is still alive, or its memory is static, [lent](Payload::from_owner) or registered.
impl From<Payload> for Buffer {
    fn from(payload: Payload) -> Buffer {
        BytesMut::from(payload.0).into()
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Payload {
        Payload(bytes)
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Payload {
        Payload(bytes.into())
    }
}

impl From<&'static [u8]> for Payload {
    fn from(bytes: &'static [u8]) -> Payload {
        Payload(Bytes::from_static(bytes))
    }
}

impl From<Payload> for Bytes {
    fn from(payload: Payload) -> Bytes {
        payload.0
    }
}

/// Copies if a clone of the payload is still alive, or its memory is static, [lent](Payload::from_owner) or registered.
impl From<Payload> for Vec<u8> {
    fn from(payload: Payload) -> Vec<u8> {
        payload.0.into()
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity())
    }
}
