//! The three messages that prove a link (I1), and the refusals.
//!
//! ```text
//! dialler                      acceptor
//!    | -- hello, proof 1 ------->  |   checks it, and changes nothing yet
//!    | <------ welcome, proof 2 -- |
//!    | -- confirm (proof 3) ---->  |   ready
//!  ready, once that has left
//! ```
//!
//! Each proof is an HMAC of the one before and of the new message, and both ends add a nonce, so no recording can be
//! replayed. With no secret the key is empty, and the proofs still show that the round trip used this very link.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::advert::{Identity, Incarnation};
use crate::wire::{Decoded, MAX_NAME_BYTES, MAX_REASON_BYTES, Malformed, Put, Reader};
use crate::{Config, Epoch, Rank};

const MAGIC: &[u8; 6] = b"wireup";
/// The oldest and the newest protocol version spoken here.
const VERSIONS: (u16, u16) = (1, 1);
/// Optional features, of which a link has those that both ends offer. None is defined.
const FEATURES: u64 = 0;
/// With its proof, a padded message is the largest packet that every transport carries.
const PADDED_BYTES: usize = crate::transport::MIN_PACKET_BYTES - size_of::<Proof>();
const WELCOME: u8 = 1;
/// The first byte of a refusal, whose layout no version changes.
pub(crate) const REFUSAL: u8 = 2;

pub(crate) type Proof = [u8; 32];
pub(crate) type Nonce = [u8; 16];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Made by `Endpoint::connect` to this listener.
    Listener(u32),
    /// The one connection between two ranks.
    Pair {
        /// The roster that both are in.
        epoch: Epoch,
        /// The rank at this end.
        local: Rank,
        /// The rank at the other.
        peer: Rank,
    },
    /// Part of the rendezvous.
    Join,
    /// An operator's question, which may come from outside the job.
    Status,
}

impl Purpose {
    /// Whether the connection is one link, which is not replaced when it is lost.
    pub(crate) fn is_brief(self) -> bool {
        matches!(self, Purpose::Join | Purpose::Status)
    }

    pub(crate) fn rank(self) -> Option<Rank> {
        if let Purpose::Pair { peer, .. } = self { Some(peer) } else { None }
    }
}

/// The dialler's first message. Fields are from the point of view of whoever holds the value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hello {
    pub purpose: Purpose,
    pub from: Identity,
    pub to: Incarnation,
    /// With the two incarnations and `connector`, names the connection.
    pub serial: u64,
    /// Whether the dialler is the connection's first end.
    pub connector: bool,
    /// The acceptor is known to have had this connection, so it must not start it afresh.
    pub resumes: bool,
    pub heartbeats: bool,
    /// The indexes of the dialler's address and the acceptor's.
    pub rail: (u8, u8),
    /// One more than that of any link that the dialler has seen proven on this rail.
    pub generation: u32,
    pub nonce: Nonce,
    /// It is filled up to [`PADDED_BYTES`], and so is its welcome. A rail that has failed must show that it carries
    /// full frames both ways, or one with a wrong MTU would be proven, and stall the traffic, over and over.
    pub padded: bool,
}

/// The acceptor's answer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Welcome {
    pub from: Identity,
    pub heartbeats: bool,
    pub nonce: Nonce,
    pub padded: bool,
}

/// Why a link was turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    /// Another version, secret, job or attempt. Another of the peer's addresses may yet be right.
    Foreign = 1,
    /// Another process lives at this address now.
    Replaced,
    /// The right process, which does not want the connection.
    Unwanted,
    /// The right process, which has closed the connection.
    Leaving,
    /// The right process, which has given the dialler up for dead.
    Condemned,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Refusal {
    pub cause: Cause,
    pub reason: String,
    /// The news of why its group has failed, so that the dialler does not blame a rank that only gave up.
    pub last_words: Bytes,
}

impl Refusal {
    pub fn new(cause: Cause, reason: impl Into<String>) -> Refusal {
        Refusal { cause, reason: reason.into(), last_words: Bytes::new() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![REFUSAL, self.cause as u8];
        let fits = self.last_words.len() <= MAX_REASON_BYTES;
        out.text(&self.reason, MAX_REASON_BYTES).short(if fits { &self.last_words } else { &[] });
        out
    }

    /// Reads what follows the first byte.
    pub fn decode(reader: &mut Reader<'_>) -> Decoded<Refusal> {
        let code = reader.u8()?;
        let known = [Cause::Replaced, Cause::Unwanted, Cause::Leaving, Cause::Condemned];
        let cause = known.into_iter().find(|&cause| cause as u8 == code).unwrap_or(Cause::Foreign);
        let reason = reader.text(MAX_REASON_BYTES)?;
        Ok(Refusal { cause, reason, last_words: Bytes::copy_from_slice(reader.short(MAX_REASON_BYTES)?) })
    }
}

impl From<Malformed> for Refusal {
    fn from(malformed: Malformed) -> Refusal {
        Refusal::new(Cause::Foreign, format!("not a wireup handshake: {malformed}"))
    }
}

fn mac(config: &Config, step: u8, before: &[u8], message: &[u8]) -> Hmac<Sha256> {
    let key = config.secret.as_ref().map_or(&[][..], |secret| &secret.0);
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update([step]).chain_update(before).chain_update(message)
}

fn seal(mac: Hmac<Sha256>, mut message: Vec<u8>) -> (Vec<u8>, Proof) {
    let proof: Proof = mac.finalize().into_bytes().into();
    message.raw(&proof);
    (message, proof)
}

/// `message` with the proof of one step of the handshake, whatever it holds.
pub(crate) fn sealed(config: &Config, step: u8, before: &[u8], message: &[u8]) -> Vec<u8> {
    seal(mac(config, step, before, message), message.to_vec()).0
}

fn pad(message: &mut Vec<u8>, padded: bool) {
    if padded {
        message.resize(message.len().max(PADDED_BYTES), 0);
    }
}

fn split_proof(packet: &[u8]) -> Decoded<(&[u8], &Proof)> {
    packet.split_last_chunk().ok_or(Malformed("it is cut short"))
}

impl Hello {
    pub fn encode(&self, config: &Config) -> (Vec<u8>, Proof) {
        let mut out = Vec::with_capacity(256);
        out.raw(MAGIC).u16(VERSIONS.0).u16(VERSIONS.1).u64(FEATURES).flag(config.secret.is_some());
        out.short(config.job.as_bytes()).short(config.attempt.as_bytes());
        match self.purpose {
            Purpose::Listener(listener) => out.u8(0).u32(listener),
            Purpose::Pair { epoch, local, peer } => out.u8(1).u64(epoch.0).u32(local.0).u32(peer.0),
            Purpose::Join => out.u8(2),
            Purpose::Status => out.u8(3),
        };
        self.from.encode(&mut out);
        out.u64(self.to.0).u64(self.serial).flag(self.connector).flag(self.resumes).flag(self.heartbeats);
        out.u8(self.rail.0).u8(self.rail.1).u32(self.generation).raw(&self.nonce);
        pad(&mut out, self.padded);
        seal(mac(config, 1, &[], &out), out)
    }

    /// Reads a hello, and checks all that needs no state: version, secret, addressee, job and attempt.
    pub fn check(packet: &[u8], config: &Config, me: Incarnation) -> Result<(Hello, Proof), Refusal> {
        let foreign = |reason: String| Err(Refusal::new(Cause::Foreign, reason));
        let mut reader = Reader(packet);
        if reader.array()? != *MAGIC {
            return Err(Malformed("it does not begin as one").into());
        }
        let (oldest, newest) = (reader.u16()?, reader.u16()?);
        if oldest > VERSIONS.1 || newest < VERSIONS.0 {
            let (first, last) = VERSIONS;
            return foreign(format!(
                "the dialler speaks protocol versions {oldest} to {newest}, and the listener {first} to {last}"
            ));
        }
        let (_features, has_secret) = (reader.u64()?, reader.flag()?);
        let (message, proof) = split_proof(packet)?;
        // Nothing about the job is told to someone who lacks the secret.
        if mac(config, 1, &[], message).verify_slice(proof).is_err() {
            return foreign(String::from(match (has_secret, config.secret.is_some()) {
                (true, true) => "the secrets differ (WIREUP_SECRET)",
                (true, false) => "the dialler has a secret (WIREUP_SECRET), and the listener has none",
                (false, true) => "the listener has a secret (WIREUP_SECRET), and the dialler has none",
                (false, false) => "the hello is corrupt",
            }));
        }
        let names = [reader.short(MAX_NAME_BYTES)?, reader.short(MAX_NAME_BYTES)?];
        let hello = Hello::decode_rest(&mut reader, message.len() >= PADDED_BYTES)?;
        if hello.to != Incarnation::ANY && hello.to != me {
            return Err(Refusal::new(Cause::Replaced, "another process listens there now"));
        }
        for (what, theirs, ours) in [("job", names[0], &config.job), ("attempt", names[1], &config.attempt)] {
            if theirs != ours.as_bytes() && hello.purpose != Purpose::Status {
                let theirs = String::from_utf8_lossy(theirs);
                return foreign(format!("the dialler is of {what} {theirs:?}, and the listener of {what} {ours:?}"));
            }
        }
        Ok((hello, *proof))
    }

    fn decode_rest(reader: &mut Reader<'_>, padded: bool) -> Decoded<Hello> {
        let purpose = match reader.u8()? {
            0 => Purpose::Listener(reader.u32()?),
            1 => Purpose::Pair { epoch: Epoch(reader.u64()?), peer: Rank(reader.u32()?), local: Rank(reader.u32()?) },
            2 => Purpose::Join,
            3 => Purpose::Status,
            _ => return Err(Malformed("its purpose is unknown")),
        };
        Ok(Hello {
            purpose,
            from: Identity::decode(reader)?,
            to: Incarnation(reader.u64()?),
            serial: reader.u64()?,
            connector: reader.flag()?,
            resumes: reader.flag()?,
            heartbeats: reader.flag()?,
            rail: (reader.u8()?, reader.u8()?),
            generation: reader.u32()?,
            nonce: reader.array()?,
            padded,
        })
    }
}

impl Welcome {
    pub fn encode(&self, config: &Config, hello: &Proof) -> (Vec<u8>, Proof) {
        let mut out = Vec::with_capacity(160);
        self.from.encode(out.u8(WELCOME).u16(VERSIONS.1).u64(FEATURES).flag(self.heartbeats).raw(&self.nonce));
        pad(&mut out, self.padded);
        seal(mac(config, 2, hello, &out), out)
    }

    /// Reads the answer to the hello whose proof was `hello`, and gives the proof that confirms it.
    pub fn check(packet: &[u8], config: &Config, hello: &Proof) -> Result<(Welcome, Proof), Refusal> {
        let mut reader = Reader(packet);
        match reader.u8()? {
            WELCOME => {}
            REFUSAL => return Err(Refusal::decode(&mut reader)?),
            _ => return Err(Malformed("the answer is of no known kind").into()),
        }
        let (message, proof) = split_proof(packet)?;
        if mac(config, 2, hello, message).verify_slice(proof).is_err() {
            return Err(Refusal::new(Cause::Foreign, "the listener did not prove that it knows the secret"));
        }
        let (version, _features) = (reader.u16()?, reader.u64()?);
        if !(VERSIONS.0..=VERSIONS.1).contains(&version) {
            return Err(Malformed("the listener chose a version that was not offered").into());
        }
        let welcome = Welcome {
            heartbeats: reader.flag()?,
            nonce: reader.array()?,
            from: Identity::decode(&mut reader)?,
            padded: message.len() >= PADDED_BYTES,
        };
        Ok((welcome, mac(config, 3, proof, &[]).finalize().into_bytes().into()))
    }
}

/// Whether `confirm` answers the welcome whose proof was `welcome`.
pub(crate) fn confirms(config: &Config, welcome: &Proof, confirm: &Proof) -> bool {
    mac(config, 3, welcome, &[]).verify_slice(confirm).is_ok()
}

/// Stretches one unguessable seed into as many nonces as are needed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Nonces {
    seed: [u8; 32],
    drawn: u64,
}

impl Nonces {
    pub fn new(seed: [u8; 32]) -> Nonces {
        Nonces { seed, drawn: 0 }
    }

    pub fn draw<const N: usize>(&mut self) -> [u8; N] {
        self.drawn += 1;
        let digest = Sha256::new().chain_update(self.seed).chain_update(self.drawn.to_le_bytes()).finalize();
        std::array::from_fn(|i| digest[i])
    }

    /// A number that is never zero.
    pub fn number(&mut self) -> u64 {
        u64::from_le_bytes(self.draw()).max(1)
    }
}

impl std::fmt::Debug for Nonces {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Nonces(..)")
    }
}
