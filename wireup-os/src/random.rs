//! Bytes that nobody can guess.

use wireup_core::{Error, ErrorKind, Phase};

/// From the kernel's generator.
pub fn bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::new(ErrorKind::Unavailable, Phase::Setup, format!("the system gives no random numbers: {error}"))
    })?;
    Ok(bytes)
}

/// Eight of them.
pub fn number() -> Result<u64, Error> {
    bytes().map(u64::from_le_bytes)
}
