//! Copies of any size, for which a lack of memory is an error.

use wireup_core::{Error, ErrorKind, Phase};

pub(super) fn room_for(len: usize) -> Result<Vec<u8>, Error> {
    let mut room = Vec::new();
    let no_memory = |_| Error::new(ErrorKind::Exhausted, Phase::Transfer, format!("cannot allocate {len} bytes"));
    room.try_reserve_exact(len).map_err(no_memory)?;
    Ok(room)
}

/// `parts`, one after another, in new memory.
pub(super) fn copy_of(parts: &[&[u8]]) -> Result<Vec<u8>, Error> {
    let mut copy = room_for(parts.iter().map(|part| part.len()).sum())?;
    parts.iter().for_each(|part| copy.extend_from_slice(part));
    Ok(copy)
}
