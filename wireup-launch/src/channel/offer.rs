//! What rank 0 tells the others through a launcher.

use std::fmt;
use std::net::SocketAddr;

use super::failure::Failure;
use super::wait::Server;

const VERSION: &str = "wireup1";
const MAX_ADDRESSES: usize = 16;
/// With its key and command, an offer has to fit a PMI-1 line of 1,024 bytes.
pub(crate) const MAX_OFFER_BYTES: usize = 640;

/// Where rank 0 listens, and what it has minted for the group.
pub struct RootOffer {
    /// Where the others dial.
    pub addresses: Vec<SocketAddr>,
    /// Only where no one outside the job can read the channel.
    pub secret: Option<Vec<u8>>,
    /// Only where ranks cannot agree on one by themselves.
    pub attempt: Option<String>,
    /// On rank 0: what the user should know about how this was published.
    pub warning: Option<String>,
    /// Answers the other ranks until it is dropped.
    server: Option<Server>,
}

impl RootOffer {
    /// Loopback is offered only if there is nothing else: on another host it would lead to a stranger.
    pub(crate) fn new(mut addresses: Vec<SocketAddr>) -> RootOffer {
        if addresses.iter().any(|address| !address.ip().is_loopback()) {
            addresses.retain(|address| !address.ip().is_loopback());
        }
        RootOffer { addresses, secret: None, attempt: None, warning: None, server: None }
    }

    pub(crate) fn generate_secret(&mut self) -> Result<(), Failure> {
        self.secret = Some(random_hex::<16>()?.into_bytes());
        Ok(())
    }

    pub(crate) fn generate_attempt(&mut self, restarts: u32) -> Result<(), Failure> {
        self.attempt = Some(format!("{restarts}-{}", random_hex::<4>()?));
        Ok(())
    }

    pub(crate) fn keep_serving(&mut self, server: Option<Server>) {
        self.server = server;
    }

    /// `wireup1,SECRET,ATTEMPT,ADDRESS,...`: no blank, `=` or `;`, which PMI reserves.
    pub(crate) fn encode(&self) -> String {
        let secret = String::from_utf8_lossy(self.secret.as_deref().unwrap_or_default());
        let mut text = format!("{VERSION},{secret},{}", self.attempt.as_deref().unwrap_or_default());
        for address in self.addresses.iter().take(MAX_ADDRESSES).map(|address| format!(",{address}")) {
            if text.len() + address.len() <= MAX_OFFER_BYTES {
                text.push_str(&address);
            }
        }
        text
    }

    /// Fields after the attempt that are not addresses are left for later versions.
    pub(crate) fn decode(text: &str) -> Result<RootOffer, Failure> {
        let mut fields = text.split(',');
        let (version, secret, attempt) = (fields.next(), fields.next(), fields.next());
        let addresses: Vec<_> = fields.filter_map(|field| field.parse().ok()).take(MAX_ADDRESSES).collect();
        if version != Some(VERSION) || addresses.is_empty() || text.len() > MAX_OFFER_BYTES {
            // Not quoted, since it may hold the secret.
            return Err(Failure::Launcher("what rank 0 published is not an address that this version reads".into()));
        }
        let given = |field: Option<&str>| field.filter(|field| !field.is_empty()).map(str::to_owned);
        Ok(RootOffer { secret: given(secret).map(String::into_bytes), attempt: given(attempt), ..Self::new(addresses) })
    }
}

impl fmt::Debug for RootOffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RootOffer").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

fn random_hex<const BYTES: usize>() -> Result<String, Failure> {
    let bytes = wireup_os::random::bytes::<BYTES>().map_err(|error| Failure::Launcher(error.message().to_owned()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
