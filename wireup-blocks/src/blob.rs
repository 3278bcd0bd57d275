//! What an agent hands to others, by any means.

use sha2::{Digest, Sha256};
use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Malformed, Put, Reader};
use wireup_core::{Address, Error, ErrorKind, MAX_ADDRESS_BYTES, Phase};

use crate::place::{Access, Key, Place, place};

const MAGIC: &[u8; 8] = b"wireup-a";
const VERSION: u8 = 1;

/// How to reach one life of one agent, and the keys to some of its regions. Whoever has it can use those, so keep it
/// as you would a password.
///
/// ```
/// let error = wireup_blocks::Blob::from_bytes(b"wireup-a\x09").unwrap_err();
/// assert!(error.message().contains("version 9"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blob {
    pub(crate) name: String,
    pub(crate) address: Address,
    pub(crate) regions: Vec<RemoteRegion>,
}

/// A region of another agent's, as its [`Blob`] describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    pub(crate) key: Key,
    pub(crate) len: u64,
    pub(crate) access: Access,
}

impl RemoteRegion {
    /// The byte at `offset`. The owner checks the bounds, for each transfer.
    pub fn at(&self, offset: usize) -> Place {
        place(self.key, offset)
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        usize::try_from(self.len).unwrap_or(usize::MAX)
    }

    /// What may be done with it.
    pub fn access(&self) -> Access {
        self.access
    }
}

impl Blob {
    /// The agent's name, which is for people.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The regions, in the order in which they were exported.
    pub fn regions(&self) -> &[RemoteRegion] {
        &self.regions
    }

    /// The bytes to hand over.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.raw(MAGIC).u8(VERSION).text(&self.name, MAX_NAME_BYTES).short(self.address.as_bytes());
        out.u32(self.regions.len() as u32);
        for region in &self.regions {
            out.raw(&region.key.0).u64(region.len).u8(region.access as u8);
        }
        out.extend(checksum(&out[MAGIC.len() + 1..]));
        out
    }

    /// Reads what [`to_bytes`](Blob::to_bytes) gave. It may be padded.
    pub fn from_bytes(bytes: &[u8]) -> Result<Blob, Error> {
        let problem = match bytes.strip_prefix(MAGIC) {
            None => "it does not begin as one".into(),
            Some([VERSION, rest @ ..]) => match Blob::decode(&mut Reader(rest)) {
                Ok(blob) => return Ok(blob),
                Err(malformed) => malformed.to_string(),
            },
            Some([version, ..]) => format!("it is of version {version}, and this release reads version {VERSION}"),
            Some([]) => "it is cut short".into(),
        };
        Err(Error::new(ErrorKind::Usage, Phase::Connect, format!("not an agent's blob: {problem}")))
    }

    fn decode(reader: &mut Reader<'_>) -> Decoded<Blob> {
        let whole = reader.0;
        let name = reader.text(MAX_NAME_BYTES)?;
        let address =
            Address::from_bytes(reader.short(MAX_ADDRESS_BYTES)?).map_err(|_| Malformed("its address is damaged"))?;
        let regions = (0..reader.u32()?).map(|_| {
            let (key, len) = (Key(reader.array()?), reader.u64()?);
            let access = *Access::ALL.get(usize::from(reader.u8()?)).ok_or(Malformed("its rights are unknown"))?;
            Ok(RemoteRegion { key, len, access })
        });
        let blob = Blob { name, address, regions: regions.collect::<Decoded<_>>()? };
        let expected = checksum(&whole[..whole.len() - reader.0.len()]);
        if reader.array()? == expected { Ok(blob) } else { Err(Malformed("it is damaged")) }
    }
}

/// Blobs travel by any means, and damage should not look like a peer that is down or a key that is revoked.
pub(crate) fn checksum(body: &[u8]) -> [u8; 4] {
    let digest = Sha256::digest(body);
    [digest[0], digest[1], digest[2], digest[3]]
}
