//! The primitives that every frame is made of. Integers are little-endian.

use crate::types::text::{clip, printable};

/// The longest reason that crosses the wire. A longer one is cut.
pub const MAX_REASON_BYTES: usize = 4000;

/// Bytes that are not what the protocol allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// What reading untrusted bytes gives.
pub type Decoded<T> = Result<T, Malformed>;

/// Appends primitives to a buffer.
#[allow(missing_docs)]
pub trait Put {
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
pub struct Reader<'a>(pub &'a [u8]);

#[allow(missing_docs)]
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
}
