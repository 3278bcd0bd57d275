//! Memory that is known only by its address.

use std::ptr::NonNull;

/// Memory of another language, as the owner for `Buffer::from_owner` or `Payload::from_numbers`.
///
/// ```
/// # use wireup_memory::RawMemory;
/// let mut bytes = [1, 2, 3];
/// // SAFETY: `bytes` outlives `raw`, and is not used meanwhile.
/// let raw = unsafe { RawMemory::new(bytes.as_mut_ptr(), bytes.len()) };
/// assert_eq!(raw.as_ref(), [1, 2, 3]);
/// ```
#[derive(Debug)]
pub struct RawMemory(NonNull<[u8]>);

// SAFETY: whoever made it has promised that any thread may use the bytes.
unsafe impl Send for RawMemory {}
// SAFETY: a shared one is only read.
unsafe impl Sync for RawMemory {}

impl RawMemory {
    /// The `len` bytes at `start`. With a null pointer there are none.
    ///
    /// # Safety
    /// Until this value has been dropped, or given back, the bytes must stay valid for any thread, and nothing else may
    /// write to them. If it is received into, they must be writable, and nothing else may read them either.
    ///
    /// An operation that has given its result has let go of its memory. Dropping a request is not enough: recall it.
    pub unsafe fn new(start: *mut u8, len: usize) -> RawMemory {
        let empty = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        RawMemory(NonNull::new(start).map_or(empty, |start| NonNull::slice_from_raw_parts(start, len)))
    }
}

impl AsRef<[u8]> for RawMemory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `new` was promised so.
        unsafe { self.0.as_ref() }
    }
}

impl AsMut<[u8]> for RawMemory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: `new` was promised so.
        unsafe { self.0.as_mut() }
    }
}
