//! X25519 and AES-256-GCM, from a library that wipes its keys and needs no C compiler.

use graviola::aead::AesGcm;
use graviola::key_agreement::x25519::{PublicKey, StaticPrivateKey};

/// The library panics on a processor that lacks these.
pub(crate) fn are_available() -> bool {
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as has;
    #[cfg(target_arch = "x86_64")]
    return has!("aes") && has!("pclmulqdq") && has!("avx2") && has!("bmi1") && has!("bmi2") && has!("adx");
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as has;
    #[cfg(target_arch = "aarch64")]
    return has!("neon") && has!("aes") && has!("pmull") && has!("sha2");
}

pub(crate) fn public_key(private: &[u8; 32]) -> [u8; 32] {
    StaticPrivateKey::from_array(private).public_key().as_bytes()
}

/// Says whether the peer's key was sound.
pub(crate) fn agree(private: &[u8; 32], public: &[u8; 32], out: &mut [u8]) -> bool {
    let shared = StaticPrivateKey::from_array(private).diffie_hellman(&PublicKey::from_array(public));
    shared.map(|shared| out[..32].copy_from_slice(&shared.0)).is_ok()
}

pub(crate) struct Aead(AesGcm);

impl Aead {
    pub fn new(key: &[u8; 32]) -> Aead {
        Aead(AesGcm::new(key))
    }

    /// Gives the tag.
    pub fn seal(&self, nonce: &[u8; 12], associated: &[u8], text: &mut [u8]) -> [u8; 16] {
        let mut tag = [0; 16];
        self.0.encrypt(nonce, associated, text, &mut tag);
        tag
    }

    /// After a failure the text is all zeros.
    pub fn open(&self, nonce: &[u8; 12], associated: &[u8], text: &mut [u8], tag: &[u8; 16]) -> bool {
        self.0.decrypt(nonce, associated, text, tag).is_ok()
    }
}
