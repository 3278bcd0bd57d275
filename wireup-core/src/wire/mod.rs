//! The bytes that cross a link, and their meaning.

pub(crate) mod advert;
pub(crate) mod codec;
pub(crate) mod frame;
pub(crate) mod handshake;
