//! Pieces of lent memory: exclusive ones to write to, and shared ones to read.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use crate::hold::Hold;

/// Bytes that nothing else can reach for as long as this lives.
pub struct Span {
    bytes: NonNull<[u8]>,
    hold: Arc<Hold>,
}

/// Bytes that nothing can change for as long as this lives.
#[derive(Clone)]
pub struct View {
    bytes: NonNull<[u8]>,
    hold: Arc<Hold>,
}

// SAFETY: a span is a `&mut [u8]` whose lifetime the hold ensures.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}
// SAFETY: a view is a `&[u8]` whose lifetime the hold ensures.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

fn part(bytes: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= bytes.len(), "{range:?} is not within {} bytes", bytes.len());
    // SAFETY: the start is within the bytes, or at their end.
    NonNull::slice_from_raw_parts(unsafe { bytes.cast::<u8>().add(range.start) }, range.len())
}

impl Span {
    /// All of `owner`'s numbers.
    pub fn new<T: Pod>(owner: impl AsMut<[T]> + Send + 'static) -> Span {
        let (hold, bytes) = Hold::new(owner, |owner| bytemuck::cast_slice_mut(owner.as_mut()).into());
        Span { bytes, hold }
    }

    /// # Safety
    /// Nothing else may use `bytes` while any piece refers to `hold`.
    pub(crate) unsafe fn borrowed(bytes: &mut [u8], hold: Arc<Hold>) -> Span {
        Span { bytes: bytes.into(), hold }
    }

    /// Its length, for which it does not look at its bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// A part of it, which it still has too.
    ///
    /// # Safety
    /// The bytes of two spans that overlap must never be in use at the same time.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub unsafe fn alias(&self, range: Range<usize>) -> Span {
        Span { bytes: part(self.bytes, range), hold: self.hold.clone() }
    }

    /// The same bytes, to be read.
    pub fn into_view(self) -> View {
        View { bytes: self.bytes, hold: self.hold }
    }

    /// Takes the first `len` bytes off.
    ///
    /// # Panics
    /// If there are fewer.
    pub fn split_to(&mut self, len: usize) -> Span {
        let head = part(self.bytes, 0..len);
        self.bytes = part(self.bytes, len..self.bytes.len());
        Span { bytes: head, hold: self.hold.clone() }
    }

    /// Appends `next` if it is the following piece of the same loan, and otherwise gives it back.
    pub fn unsplit(&mut self, next: Span) -> Result<(), Span> {
        let (start, len) = (self.bytes.cast::<u8>(), self.bytes.len());
        if !Arc::ptr_eq(&self.hold, &next.hold) || start.addr().get() + len != next.bytes.addr().get() {
            return Err(next);
        }
        self.bytes = NonNull::slice_from_raw_parts(start, len + next.bytes.len());
        Ok(())
    }

    /// The owner, if it is an `O` and no other piece is left.
    pub fn into_owner<O: 'static>(mut self) -> Result<O, Span> {
        Hold::release(&mut self.hold).ok_or(self)
    }
}

impl View {
    /// All of `owner`'s numbers.
    pub fn new<T: Pod>(owner: impl AsRef<[T]> + Send + 'static) -> View {
        let (hold, bytes) = Hold::new(owner, |owner| bytemuck::cast_slice((*owner).as_ref()).into());
        View { bytes, hold }
    }

    /// # Safety
    /// Nothing may change `bytes` while any piece refers to `hold`.
    pub(crate) unsafe fn borrowed(bytes: &[u8], hold: Arc<Hold>) -> View {
        View { bytes: bytes.into(), hold }
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> View {
        View { bytes: part(self.bytes, range), hold: self.hold.clone() }
    }

    /// The owner, if it is an `O` and no other piece is left.
    pub fn into_owner<O: 'static>(mut self) -> Result<O, View> {
        Hold::release(&mut self.hold).ok_or(self)
    }
}

impl Deref for Span {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the hold keeps the bytes valid, and no span that overlaps is in use.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Span {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Any bytes are valid numbers, since those are `Pod`.
        unsafe { self.bytes.as_mut() }
    }
}

impl Deref for View {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the hold keeps the bytes valid and unchanged.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[test]
fn the_owner_comes_back_only_whole_and_with_what_was_written() {
    let mut tail = Span::new([1u16, 2, 3]);
    let mut head = tail.split_to(2);
    tail[..2].copy_from_slice(&7u16.to_ne_bytes());
    let mut tail = tail.into_owner::<[u16; 3]>().unwrap_err();
    let last = tail.split_to(2);
    let (tail, last) = (last, head.unsplit(tail).unwrap_err());
    assert!(head.unsplit(tail).is_ok() && head.unsplit(last).is_ok());
    let whole = head.into_owner::<Vec<u16>>().unwrap_err();
    assert_eq!(whole.into_owner::<[u16; 3]>().ok(), Some([1, 7, 3]));
}

#[test]
fn the_owner_is_dropped_with_the_last_view() {
    let owner: Arc<[u32]> = Arc::new([1, 2]);
    let second = View::new(owner.clone()).slice(4..8);
    assert_eq!((&*second, Arc::strong_count(&owner)), (&2u32.to_ne_bytes()[..], 2));
    drop(second);
    assert_eq!(Arc::strong_count(&owner), 1);
}
