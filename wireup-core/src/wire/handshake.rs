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
//!
//! No data rides on the hello, which anyone can repeat. The acceptor's first messages may ride on the welcome and the
//! dialler's on the confirmation, so a link that brings a message each way costs these three packets and no more.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::transport::MAX_LOCATOR_BYTES;
use crate::types::ids::Incarnation;
use crate::types::text::MAX_NAME_BYTES;
use crate::wire::advert::Identity;
use crate::wire::codec::{Decoded, MAX_REASON_BYTES, Malformed, Put, Reader};
use crate::{Config, Epoch};

const MAGIC: &[u8; 6] = b"wireup";
/// The oldest and the newest protocol version spoken here.
const VERSIONS: (u16, u16) = (2, 2);
/// Optional features, of which a link has those that both ends offer. None is defined.
pub(crate) const FEATURES: u64 = 0;
/// In the place of the features: a handshake of `wireup-secure`'s follows, and no hello.
const SEALED: u64 = 1 << 63;
const DEMAND: &str = "the listener has WIREUP_ENCRYPTION=on, and the dialler has it off";
const WELCOME: u8 = 1;
/// The first byte of a refusal, whose layout no version changes.
pub const REFUSAL: u8 = 2;
const HOLD: u8 = 8;
/// The most of its stream that an acceptor puts into a welcome, which then still fits one frame of any network.
pub(crate) const MAX_FIRST_BYTES: usize = 512;

pub(crate) type Proof = [u8; 32];
pub(crate) type Nonce = [u8; 16];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// Made by `Endpoint::connect` to this listener.
    Listener(u32),
    /// The one connection between two members of a group. What the numbers mean is for the owner's gate to say.
    Member {
        /// The roster that both are in.
        epoch: Epoch,
        /// This end's place in it.
        local: u32,
        /// The other end's.
        peer: u32,
    },
    /// Part of the rendezvous.
    Join,
    /// An operator's question, which may come from outside the job.
    Status,
}

impl Purpose {
    /// Whether the connection is one link, which is not replaced when it is lost.
    pub fn is_brief(self) -> bool {
        matches!(self, Purpose::Join | Purpose::Status)
    }
}

/// The dialler's first message. Fields are from the point of view of whoever holds the value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hello {
    /// Those that the dialler offers.
    pub(crate) features: u64,
    /// What the connection is for.
    pub purpose: Purpose,
    /// The dialler.
    pub from: Identity,
    pub(crate) to: Incarnation,
    /// With the two incarnations and `connector`, names the connection.
    pub serial: u64,
    /// Whether the dialler is the connection's first end.
    pub connector: bool,
    /// The acceptor is known to have had this connection, so it must not start it afresh.
    pub resumes: bool,
    pub(crate) heartbeats: bool,
    /// The indexes of the dialler's address and the acceptor's.
    pub rail: (u8, u8),
    /// One more than that of any link that the dialler has seen proven on this rail.
    pub generation: u32,
    pub(crate) nonce: Nonce,
    /// The locator that was dialled, if it came from no advert, as the root's does. Otherwise it is empty.
    pub(crate) dialled: Vec<u8>,
    /// Its packet is filled up to this length, and so is its welcome's. A rail that has failed must show that it carries
    /// full frames both ways, or one with a wrong MTU would be proven, and stall the traffic, over and over.
    pub(crate) padded_bytes: usize,
}

/// The acceptor's answer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Welcome {
    /// Those of the hello's that the acceptor has too.
    pub features: u64,
    pub from: Identity,
    pub heartbeats: bool,
    pub nonce: Nonce,
    /// Where the link came from, as the acceptor sees it, or nothing.
    pub seen: Vec<u8>,
    /// The start of the acceptor's stream. The confirmation acknowledges it.
    pub first: Vec<u8>,
    pub padded_bytes: usize,
}

/// Why a link was turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grounds {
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

/// The answer to a link that is turned away.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    /// What the dialler decides on.
    pub grounds: Grounds,
    /// What people are told.
    pub reason: String,
    /// The news of why its group has failed, so that the dialler does not blame a process that only gave up.
    pub last_words: Bytes,
}

impl Refusal {
    /// A refusal with no last words.
    pub fn new(grounds: Grounds, reason: impl Into<String>) -> Refusal {
        Refusal { grounds, reason: reason.into(), last_words: Bytes::new() }
    }

    /// With no proof.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![REFUSAL, self.grounds as u8];
        let fits = self.last_words.len() <= MAX_REASON_BYTES;
        out.text(&self.reason, MAX_REASON_BYTES).short(if fits { &self.last_words } else { &[] });
        out
    }

    /// As the answer to the hello whose proof was `hello`, with a proof of its own.
    pub(crate) fn answer(&self, config: &Config, hello: &Proof) -> Vec<u8> {
        sealed(config, 4, hello, &self.encode())
    }

    /// Reads the answer to a hello. Without a sound proof it shows only that the peer is not there, whatever it claims.
    fn check(packet: &[u8], config: &Config, hello: &Proof) -> Decoded<Refusal> {
        let mut reader = Reader(&packet[1..]);
        let refusal = Refusal::decode(&mut reader)?;
        let (message, proof) = packet.split_at(packet.len() - reader.0.len());
        Ok(match refusal.grounds {
            _ if mac(config, 4, hello, message).verify_slice(proof).is_ok() => refusal,
            Grounds::Replaced => Refusal::new(Grounds::Replaced, refusal.reason),
            _ => Refusal::new(Grounds::Foreign, refusal.reason),
        })
    }

    /// Reads what follows the first byte.
    pub(crate) fn decode(reader: &mut Reader<'_>) -> Decoded<Refusal> {
        let code = reader.u8()?;
        let known = [Grounds::Replaced, Grounds::Unwanted, Grounds::Leaving, Grounds::Condemned];
        let grounds = known.into_iter().find(|&grounds| grounds as u8 == code).unwrap_or(Grounds::Foreign);
        let reason = reader.text(MAX_REASON_BYTES)?;
        Ok(Refusal { grounds, reason, last_words: Bytes::copy_from_slice(reader.short(MAX_REASON_BYTES)?) })
    }
}

impl From<Malformed> for Refusal {
    fn from(malformed: Malformed) -> Refusal {
        Refusal::new(Grounds::Foreign, format!("not a wireup handshake: {malformed}"))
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

fn pad(message: &mut Vec<u8>, packet_bytes: usize) {
    message.resize(message.len().max(packet_bytes.saturating_sub(size_of::<Proof>())), 0);
}

/// The length that a packet was filled up to, or zero.
fn padded_bytes(packet: &[u8]) -> usize {
    if packet.len() >= crate::transport::MIN_PACKET_BYTES { packet.len() } else { 0 }
}

fn split_proof(packet: &[u8]) -> Decoded<(&[u8], &Proof)> {
    packet.split_last_chunk().ok_or(Malformed("it is cut short"))
}

fn check_version(reader: &mut Reader<'_>) -> Result<(), Refusal> {
    if reader.array()? != *MAGIC {
        return Err(Malformed("it does not begin as one").into());
    }
    let (oldest, newest, (first, last)) = (reader.u16()?, reader.u16()?, VERSIONS);
    if oldest > last || newest < first {
        let reason =
            format!("the dialler speaks protocol versions {oldest} to {newest}, and the listener {first} to {last}");
        return Err(Refusal::new(Grounds::Foreign, reason));
    }
    Ok(())
}

/// How the first packet of an encrypted link begins: as a hello does, so that any listener can say why it refuses.
pub fn sealed_opening() -> Vec<u8> {
    let mut out = Vec::new();
    out.raw(MAGIC).u16(VERSIONS.0).u16(VERSIONS.1).u64(SEALED).flag(true);
    out
}

/// What a listener that encrypts answers to any other first packet.
pub fn refuse_unsealed(packet: &[u8]) -> Refusal {
    check_version(&mut Reader(packet)).err().unwrap_or_else(|| Refusal::new(Grounds::Foreign, DEMAND))
}

/// Whether `packet` says that the listener would go on if the link were encrypted.
pub fn is_demand(packet: &[u8]) -> bool {
    packet.first() == Some(&REFUSAL) && packet == Refusal::new(Grounds::Foreign, DEMAND).encode()
}

impl Hello {
    /// The features that the dialler offers, and this end has too.
    pub(crate) fn common_features(&self) -> u64 {
        self.features & FEATURES
    }

    pub(crate) fn encode(&self, config: &Config) -> (Vec<u8>, Proof) {
        let mut out = Vec::with_capacity(256);
        out.raw(MAGIC).u16(VERSIONS.0).u16(VERSIONS.1).u64(self.features).flag(config.secret.is_some());
        out.short(config.job.as_bytes()).short(config.attempt.as_bytes());
        match self.purpose {
            Purpose::Listener(listener) => out.u8(0).u32(listener),
            Purpose::Member { epoch, local, peer } => out.u8(1).u64(epoch.0).u32(local).u32(peer),
            Purpose::Join => out.u8(2),
            Purpose::Status => out.u8(3),
        };
        self.from.encode(&mut out);
        out.u64(self.to.0).u64(self.serial).flag(self.connector).flag(self.resumes).flag(self.heartbeats);
        out.u8(self.rail.0).u8(self.rail.1).u32(self.generation).raw(&self.nonce).short(&self.dialled);
        pad(&mut out, self.padded_bytes);
        seal(mac(config, 1, &[], &out), out)
    }

    /// Reads a hello, and checks all that needs no state: version, secret, addressee, job and attempt.
    pub(crate) fn check(packet: &[u8], config: &Config, me: Incarnation) -> Result<(Hello, Proof), Refusal> {
        let foreign = |reason: String| Err(Refusal::new(Grounds::Foreign, reason));
        let mut reader = Reader(packet);
        check_version(&mut reader)?;
        let (features, has_secret) = (reader.u64()?, reader.flag()?);
        if features == SEALED {
            let listener = if config.secret.is_some() { "has it off" } else { "has it off, and has no secret" };
            return foreign(format!("the dialler has WIREUP_ENCRYPTION=on, and the listener {listener}"));
        }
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
        let hello = Hello::decode_rest(&mut reader, features, padded_bytes(packet))?;
        if hello.to != Incarnation::ANY && hello.to != me {
            return Err(Refusal::new(Grounds::Replaced, "another process listens there now"));
        }
        for (what, theirs, ours) in [("job", names[0], &config.job), ("attempt", names[1], &config.attempt)] {
            if theirs != ours.as_bytes() && hello.purpose != Purpose::Status {
                let theirs = String::from_utf8_lossy(theirs);
                return foreign(format!("the dialler is of {what} {theirs:?}, and the listener of {what} {ours:?}"));
            }
        }
        Ok((hello, *proof))
    }

    fn decode_rest(reader: &mut Reader<'_>, features: u64, padded_bytes: usize) -> Decoded<Hello> {
        let purpose = match reader.u8()? {
            0 => Purpose::Listener(reader.u32()?),
            1 => Purpose::Member { epoch: Epoch(reader.u64()?), peer: reader.u32()?, local: reader.u32()? },
            2 => Purpose::Join,
            3 => Purpose::Status,
            _ => return Err(Malformed("its purpose is unknown")),
        };
        Ok(Hello {
            features,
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
            dialled: reader.short(MAX_LOCATOR_BYTES)?.to_vec(),
            padded_bytes,
        })
    }
}

impl Welcome {
    pub fn encode(&self, config: &Config, hello: &Proof) -> (Vec<u8>, Proof) {
        let mut out = Vec::with_capacity(160);
        self.from.encode(out.u8(WELCOME).u16(VERSIONS.1).u64(self.features).flag(self.heartbeats).raw(&self.nonce));
        out.short(&self.seen).short(&self.first);
        pad(&mut out, self.padded_bytes);
        seal(mac(config, 2, hello, &out), out)
    }

    /// Reads the answer to the hello whose proof was `hello`, and gives the proof that confirms it.
    pub fn check(packet: &[u8], config: &Config, hello: &Proof) -> Result<(Welcome, Proof), Refusal> {
        let mut reader = Reader(packet);
        match reader.u8()? {
            WELCOME => {}
            REFUSAL => return Err(Refusal::check(packet, config, hello)?),
            _ => return Err(Malformed("the answer is of no known kind").into()),
        }
        let (message, proof) = split_proof(packet)?;
        if mac(config, 2, hello, message).verify_slice(proof).is_err() {
            return Err(Refusal::new(Grounds::Foreign, "the listener did not prove that it knows the secret"));
        }
        let (version, features) = (reader.u16()?, reader.u64()?);
        if !(VERSIONS.0..=VERSIONS.1).contains(&version) {
            return Err(Malformed("the listener chose a version that was not offered").into());
        }
        if features & !FEATURES != 0 {
            return Err(Malformed("the listener chose a feature that was not offered").into());
        }
        let welcome = Welcome {
            features,
            heartbeats: reader.flag()?,
            nonce: reader.array()?,
            from: Identity::decode(&mut reader)?,
            seen: reader.short(MAX_LOCATOR_BYTES)?.to_vec(),
            first: reader.short(MAX_FIRST_BYTES)?.to_vec(),
            padded_bytes: padded_bytes(packet),
        };
        Ok((welcome, mac(config, 3, proof, &[]).finalize().into_bytes().into()))
    }
}

/// Tells the dialler whose hello had the proof `hello` that the acceptor runs, and cannot judge it yet (I12).
pub(crate) fn hold(config: &Config, hello: &Proof) -> Vec<u8> {
    sealed(config, 5, hello, &[HOLD])
}

/// Whether `packet` is such a [`hold`].
pub(crate) fn holds(config: &Config, hello: &Proof, packet: &[u8]) -> bool {
    matches!(packet, [HOLD, proof @ ..] if mac(config, 5, hello, &[HOLD]).verify_slice(proof).is_ok())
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
