//! Byte buffers shared among links, so that a busy link allocates nothing and an idle one holds next to nothing.

/// A link may keep an empty buffer of up to this size.
const KEPT_BYTES: usize = 512;
const MAX_SPARES: usize = 8;

#[derive(Default)]
pub(crate) struct Pool {
    spares: Vec<Vec<u8>>,
}

impl Pool {
    /// Moves `bytes` into a spare buffer if it is about to outgrow its own.
    #[inline]
    pub(crate) fn make_room(&mut self, bytes: &mut Vec<u8>, more: usize) {
        let needed = bytes.len() + more;
        if needed > bytes.capacity()
            && needed > KEPT_BYTES
            && bytes.capacity() <= KEPT_BYTES
            && let Some(mut spare) = self.spares.pop()
        {
            spare.extend_from_slice(bytes);
            *bytes = spare;
        }
    }

    /// Empties `bytes`, and takes its memory if that is large.
    #[inline]
    pub(crate) fn clear(&mut self, bytes: &mut Vec<u8>) {
        bytes.clear();
        if bytes.capacity() > KEPT_BYTES {
            let spare = std::mem::take(bytes);
            if self.spares.len() < MAX_SPARES {
                self.spares.push(spare);
            }
        }
    }
}
