//! `Noise_NNpsk0_25519_AESGCM_SHA256`, run by `snow`. Neither of its two messages carries data.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use sha2::{Digest, Sha256};
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::{Builder, Error, HandshakeState, types};
use wireup_core::internal::sealed_opening;
use zeroize::{Zeroize, Zeroizing};

use crate::primitives::{self, Aead};
use crate::record::{Cipher, TAG_BYTES, nonce};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// An ephemeral key, and the tag of an empty payload.
const MESSAGE_BYTES: usize = 32 + TAG_BYTES;
/// The first byte of the second message. The first message begins as a hello does, so that any listener can say why not.
const ANSWER: u8 = 0x0f;

pub(crate) type Psk = Zeroizing<[u8; 32]>;
/// For sending, and for receiving.
pub(crate) type Keys = Box<(Cipher, Cipher)>;

pub(crate) fn psk(secret: &[u8]) -> Psk {
    Zeroizing::new(Sha256::new().chain_update(b"wireup encryption 1").chain_update(secret).finalize().into())
}

/// `snow` wipes nothing, so its state stays in one place, which is wiped after it has been dropped.
pub(crate) struct Handshake(Box<MaybeUninit<HandshakeState>>);

impl Handshake {
    fn new(psk: &Psk, private: [u8; 32], dials: bool) -> Option<Handshake> {
        let (prologue, resolver) = (sealed_opening(), Box::new(Resolver(private.into())));
        let builder =
            Builder::with_resolver(PATTERN.parse().ok()?, resolver).psk(0, psk).ok()?.prologue(&prologue).ok()?;
        let state = if dials { builder.build_initiator() } else { builder.build_responder() };
        Some(Handshake(Box::new(MaybeUninit::new(state.ok()?))))
    }

    fn state(&mut self) -> &mut HandshakeState {
        // SAFETY: it is initialised until the drop.
        unsafe { self.0.assume_init_mut() }
    }

    fn write(&mut self, mut packet: Vec<u8>) -> Option<Vec<u8>> {
        let mut message = [0; MESSAGE_BYTES];
        self.state().write_message(&[], &mut message).ok()?;
        packet.extend_from_slice(&message);
        Some(packet)
    }

    fn read(&mut self, packet: &[u8], prefix: &[u8]) -> Option<()> {
        let message = packet.strip_prefix(prefix).filter(|message| message.len() == MESSAGE_BYTES)?;
        self.state().read_message(message, &mut []).ok().map(drop)
    }

    fn split(&mut self) -> Keys {
        let (out, back) = self.state().dangerously_get_raw_split();
        let (out, back) = (Cipher::new(&Zeroizing::new(out)), Cipher::new(&Zeroizing::new(back)));
        Box::new(if self.state().is_initiator() { (out, back) } else { (back, out) })
    }

    /// The dialler's part, with the first message. `private` is random.
    pub fn dial(psk: &Psk, private: [u8; 32]) -> Option<(Handshake, Vec<u8>)> {
        let mut handshake = Handshake::new(psk, private, true)?;
        let first = handshake.write(sealed_opening())?;
        Some((handshake, first))
    }

    /// The acceptor's part, with the answer. A first message that is not under the secret costs no key exchange.
    pub fn accept(psk: &Psk, private: [u8; 32], first: &[u8]) -> Option<(Keys, Vec<u8>)> {
        let mut handshake = Handshake::new(psk, private, false)?;
        handshake.read(first, &sealed_opening())?;
        let answer = handshake.write(vec![ANSWER])?;
        Some((handshake.split(), answer))
    }

    pub fn finish(&mut self, answer: &[u8]) -> Option<Keys> {
        self.read(answer, &[ANSWER]).map(|()| self.split())
    }

    #[cfg(test)]
    pub fn finish_in_snow(mut self, answer: &[u8]) -> snow::TransportState {
        self.read(answer, &[ANSWER]).unwrap();
        let mut other = Handshake::new(&psk(b""), [0; 32], true).unwrap();
        std::mem::swap(self.state(), other.state());
        // SAFETY: it is initialised, and is not dropped again.
        unsafe { std::mem::ManuallyDrop::new(other).0.assume_init_read() }.into_transport_mode().unwrap()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and is not used as such again.
        unsafe { self.0.assume_init_drop() };
        (*self.0).zeroize();
    }
}

/// Gives `snow` primitives that wipe their own keys, and the transport's entropy for the one ephemeral key.
#[derive(Clone)]
struct Resolver(Zeroizing<[u8; 32]>);

impl snow::resolvers::CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn types::Random>> {
        Some(Box::new(self.clone()))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn types::Dh>> {
        Some(Box::new(X25519::default()))
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn types::Hash>> {
        Some(Box::new(Hash(Sha256::new())))
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        Some(Box::new(AesGcm::default()))
    }
}

impl types::Random for Resolver {
    fn try_fill_bytes(&mut self, out: &mut [u8]) -> Result<(), Error> {
        (out.len() == self.0.len()).then(|| out.copy_from_slice(&*self.0)).ok_or(Error::Rng)
    }
}

#[derive(Default)]
struct X25519 {
    private: Zeroizing<[u8; 32]>,
    public: [u8; 32],
}

impl types::Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        32
    }

    fn priv_len(&self) -> usize {
        32
    }

    fn set(&mut self, private: &[u8]) {
        self.private.copy_from_slice(private);
        self.public = primitives::public_key(&self.private);
    }

    fn generate(&mut self, random: &mut dyn types::Random) -> Result<(), Error> {
        random.try_fill_bytes(&mut *self.private)?;
        self.public = primitives::public_key(&self.private);
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &*self.private
    }

    fn dh(&self, public: &[u8], out: &mut [u8]) -> Result<(), Error> {
        public.first_chunk().filter(|public| primitives::agree(&self.private, public, out)).map(drop).ok_or(Error::Dh)
    }
}

struct Hash(Sha256);

impl types::Hash for Hash {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        64
    }

    fn hash_len(&self) -> usize {
        32
    }

    fn reset(&mut self) {
        self.0 = Sha256::new();
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self, out: &mut [u8]) {
        out[..32].copy_from_slice(&self.0.finalize_reset());
    }
}

/// Most of the keys that `snow` sets are never used, so they are expanded only on use.
#[derive(Default)]
struct AesGcm(Zeroizing<[u8; 32]>);

impl types::Cipher for AesGcm {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        *self.0 = *key;
    }

    fn encrypt(&self, count: u64, associated: &[u8], text: &[u8], out: &mut [u8]) -> usize {
        let (sealed, rest) = out.split_at_mut(text.len());
        sealed.copy_from_slice(text);
        rest[..TAG_BYTES].copy_from_slice(&Aead::new(&self.0).seal(&nonce(count), associated, sealed));
        text.len() + TAG_BYTES
    }

    fn decrypt(&self, count: u64, associated: &[u8], sealed: &[u8], out: &mut [u8]) -> Result<usize, Error> {
        let (sealed, tag) = sealed.split_last_chunk().ok_or(Error::Decrypt)?;
        let text = out.get_mut(..sealed.len()).ok_or(Error::Decrypt)?;
        text.copy_from_slice(sealed);
        Aead::new(&self.0).open(&nonce(count), associated, text, tag).then_some(sealed.len()).ok_or(Error::Decrypt)
    }
}
