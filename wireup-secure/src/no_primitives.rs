//! In the place of `primitives.rs`, for processors that its library does not serve. No link gets as far as using them.

pub(crate) fn are_available() -> bool {
    false
}

pub(crate) fn public_key(_: &[u8; 32]) -> [u8; 32] {
    unreachable!("no transport is wrapped here")
}

pub(crate) fn agree(_: &[u8; 32], _: &[u8; 32], _: &mut [u8]) -> bool {
    false
}

pub(crate) enum Aead {}

impl Aead {
    pub fn new(_: &[u8; 32]) -> Aead {
        unreachable!("no transport is wrapped here")
    }

    pub fn seal(&self, _: &[u8; 12], _: &[u8], _: &mut [u8]) -> [u8; 16] {
        match *self {}
    }

    pub fn open(&self, _: &[u8; 12], _: &[u8], _: &mut [u8], _: &[u8; 16]) -> bool {
        match *self {}
    }
}
