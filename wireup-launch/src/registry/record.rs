//! The contents of a rank's file: a version line, `key=value` lines, and `end`.
//!
//! Readers skip keys that they do not know, and files of a version that they do not know.

use std::net::SocketAddr;

use wireup_core::Rank;

/// How every version starts. Every version is also locked by its rank.
pub(super) const MAGIC: &str = "wireup-rank ";
const VERSION: &str = "1";
pub(super) const MAX_BYTES: u64 = 1 << 20;
const MAX_ADDRESSES: usize = 64;

/// What a rank says of itself.
pub struct Entry<'a> {
    /// The job's name.
    pub job: &'a str,
    /// The attempt, or an empty string.
    pub attempt: &'a str,
    /// Tells apart jobs that have the same name.
    pub root: &'a str,
    /// The rank, unless the root is to assign it.
    pub rank: Option<Rank>,
    /// How many ranks the whole job has.
    pub size: u32,
    /// The secret that it asks for.
    pub secret: Option<&'a [u8]>,
    /// Where it answers requests for status.
    pub addresses: &'a [SocketAddr],
}

#[derive(Clone, Default, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub(crate) struct Record {
    pub(super) job: String,
    pub(super) attempt: String,
    pub(super) root: String,
    pub(super) size: u32,
    pub(super) secret: Option<Vec<u8>>,
    pub(super) rank: Option<Rank>,
    pub(super) pid: u32,
    pub(super) network: String,
    pub(super) addresses: Vec<SocketAddr>,
}

impl Record {
    pub(super) fn new(entry: &Entry<'_>) -> Record {
        Record {
            job: entry.job.to_owned(),
            attempt: entry.attempt.to_owned(),
            root: entry.root.to_owned(),
            size: entry.size,
            secret: entry.secret.map(<[u8]>::to_vec),
            rank: entry.rank,
            pid: std::process::id(),
            network: wireup_os::host::network_identity(),
            addresses: entry.addresses.iter().copied().take(MAX_ADDRESSES).collect(),
        }
    }

    /// The same for all ranks of one job.
    pub(super) fn job_key(&self) -> impl Ord + '_ {
        (&self.job, &self.attempt, &self.root, self.size, &self.secret)
    }

    pub(crate) fn encode(&self) -> String {
        let mut text = format!("{MAGIC}{VERSION}\n");
        let mut line = |key: &str, value: &[u8]| text.push_str(&format!("{key}={}\n", escape(value)));
        line("job", self.job.as_bytes());
        line("attempt", self.attempt.as_bytes());
        line("root", self.root.as_bytes());
        line("size", self.size.to_string().as_bytes());
        self.secret.iter().for_each(|secret| line("secret", secret));
        self.rank.iter().for_each(|rank| line("rank", rank.to_string().as_bytes()));
        line("pid", self.pid.to_string().as_bytes());
        line("network", self.network.as_bytes());
        self.addresses.iter().for_each(|address| line("address", address.to_string().as_bytes()));
        text + "end\n"
    }

    /// `None` also for a file that is still being written.
    pub(crate) fn decode(text: &str) -> Option<Record> {
        let body = text.strip_prefix(MAGIC)?.strip_prefix(VERSION)?.strip_prefix('\n')?.strip_suffix("\nend\n")?;
        let mut record = Record::default();
        for line in body.lines() {
            let (key, value) = line.split_once('=')?;
            let bytes = unescape(value)?;
            let text = || String::from_utf8(bytes.clone()).ok();
            match key {
                "job" => record.job = text()?,
                "attempt" => record.attempt = text()?,
                "root" => record.root = text()?,
                "size" => record.size = value.parse().ok()?,
                "secret" => record.secret = Some(bytes),
                "rank" => record.rank = Some(Rank(value.parse().ok()?)),
                "pid" => record.pid = value.parse().ok()?,
                "network" => record.network = text()?,
                "address" if record.addresses.len() < MAX_ADDRESSES => record.addresses.push(text()?.parse().ok()?),
                _ => {}
            }
        }
        (!record.addresses.is_empty()).then_some(record)
    }
}

fn escape(bytes: &[u8]) -> String {
    let plain = |byte: u8| byte.is_ascii_graphic() && byte != b'%';
    bytes.iter().map(|&byte| if plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02x}") }).collect()
}

fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (hex, plain) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend_from_slice(plain.as_bytes());
    }
    Some(bytes)
}
