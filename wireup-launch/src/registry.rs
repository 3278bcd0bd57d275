//! The files by which a user finds their running jobs on a machine.
//!
//! Each rank keeps one file in a directory that only its user can enter, and holds a lock on it. The kernel drops the
//! lock however the process ends, so a file that is not locked is stale, whatever has become of its pid.

mod record;
mod speaker;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, process};

use rustix::fs::{AtFlags, Dir, DirEntry, Mode, OFlags, open, openat, unlinkat};
use wireup_core::{Error, ErrorKind, Phase, Rank};
use wireup_os::fork::Origin;
use wireup_os::unshared::Unshared;

pub use self::record::Entry;
pub(crate) use self::record::Record;
pub use self::speaker::Election;
use crate::environment::Environment;
use crate::errors::invalid;

const SUFFIX: &str = ".rank";
const SPEAKER_SUFFIX: &str = ".speaker";
const MAX_FILES: usize = 1 << 16;
/// One registration in this many also clears stale files, so that they do not pile up where nobody asks for status.
const SWEEP_ONE_IN: u64 = 256;

/// Where the files are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RuntimeDir {
    /// `/tmp/wireup-UID`. `TMPDIR` and `XDG_RUNTIME_DIR` differ between a job and its user's login shell.
    #[default]
    Standard,
    /// What `WIREUP_RUNTIME_DIR` names.
    At(PathBuf),
    /// Nowhere: ranks do not list themselves.
    Off,
}

impl RuntimeDir {
    pub(crate) fn read(env: &Environment) -> Result<RuntimeDir, Error> {
        match env.path("WIREUP_RUNTIME_DIR") {
            None => Ok(RuntimeDir::Standard),
            Some(path) if path.as_os_str().eq_ignore_ascii_case("off") => Ok(RuntimeDir::Off),
            Some(path) if path.is_absolute() => Ok(RuntimeDir::At(path.components().collect())),
            Some(_) => Err(invalid(format!("{} is neither an absolute path nor off", env.show("WIREUP_RUNTIME_DIR")))),
        }
    }

    fn path(&self) -> Option<PathBuf> {
        match self {
            RuntimeDir::Standard => Some(format!("/tmp/wireup-{}", user()).into()),
            RuntimeDir::At(path) => Some(path.clone()),
            RuntimeDir::Off => None,
        }
    }
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Opens the directory, if it is this user's alone to change. Files are then reached through the descriptor, so the
/// directory cannot be swapped after the check.
fn open_directory(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = File::from(open(path, flags, Mode::empty())?);
    let metadata = directory.metadata()?;
    if metadata.uid() != user() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("it belongs to another user, or others can write to it"));
    }
    Ok(directory)
}

/// Keeps a rank listed until it is dropped.
pub struct Registration {
    record: Record,
    directory: PathBuf,
    name: String,
    origin: Origin,
    /// Holds the lock, which a forked child must not keep alive.
    file: Unshared<File>,
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("directory", &self.directory)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// Lists this rank. A job does not need that, so a failure is only logged.
pub fn register(directory: &RuntimeDir, entry: &Entry<'_>) -> Option<Registration> {
    let path = directory.path()?;
    create(&path, Record::new(entry))
        .inspect_err(|error| tracing::warn!("wireup status will not find this job, as {path:?} is unusable: {error}"))
        .ok()
}

fn create(path: &Path, record: Record) -> io::Result<Registration> {
    let directory = open_directory(path).or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        open_directory(path)
    })?;
    let random = wireup_os::random::number().map_err(io::Error::other)?;
    if random % SWEEP_ONE_IN == 0 {
        let _ = scan(&directory);
    }
    let (pid, flags) = (process::id(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
    let name = format!("{pid}-{random:016x}{SUFFIX}");
    let file = Unshared::from(File::from(openat(&directory, &name, flags, Mode::RUSR | Mode::WUSR)?));
    let registration = Registration { record, directory: path.to_owned(), name, origin: Origin::here(), file };
    // Locked before it is written: readers neither lock nor remove a new file that is still empty.
    registration.file.try_lock()?;
    (&*registration.file).write_all(registration.record.encode().as_bytes())?;
    Ok(registration)
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A forked child's copy does not stand for the rank.
        if !self.origin.is_another_process()
            && let Ok(directory) = open_directory(&self.directory)
        {
            let _ = unlinkat(&directory, &self.name, AtFlags::empty());
        }
    }
}

/// The records of live ranks. Removes the files of dead ones.
fn scan(directory: &File) -> io::Result<Vec<Record>> {
    let entries = Dir::read_from(directory)?.map_while(Result::ok);
    let has = |entry: &DirEntry, suffix: &str| entry.file_name().to_bytes().ends_with(suffix.as_bytes());
    let ours = entries.filter(|entry| has(entry, SUFFIX) || has(entry, SPEAKER_SUFFIX)).take(MAX_FILES);
    Ok(ours.filter_map(|entry| read_live(directory, entry.file_name()).filter(|_| has(&entry, SUFFIX))).collect())
}

fn read_live(directory: &File, name: &CStr) -> Option<Record> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(directory, name, flags, Mode::empty()).ok()?);
    let metadata = file.metadata().ok().filter(|it| it.is_file() && it.uid() == user() && it.mode() & 0o077 == 0)?;
    let mut text = String::new();
    (&file).take(record::MAX_BYTES).read_to_string(&mut text).ok()?;
    // An empty file is about to be locked, unless it is old. Any other that is not ours is never removed.
    let abandoned = text.is_empty() && metadata.modified().ok()?.elapsed().is_ok_and(|age| age.as_secs() > 3600);
    if (abandoned || text.starts_with(record::MAGIC)) && file.try_lock_shared().is_ok() {
        let _ = unlinkat(directory, name, AtFlags::empty());
        return None;
    }
    Record::decode(&text)
}

/// A running job that has ranks on this machine.
#[derive(Clone)]
pub struct LocalJob {
    /// The record of one rank, for what they all share.
    record: Record,
    ranks: Vec<LocalRank>,
}

/// A rank of a [`LocalJob`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalRank {
    rank: Option<Rank>,
    pid: u32,
    addresses: Vec<SocketAddr>,
}

/// The jobs of this user that have ranks on this machine, in this network namespace.
///
/// Ranks list themselves in `/tmp/wireup-UID`, or where `WIREUP_RUNTIME_DIR` says.
///
/// ```
/// for job in wireup_launch::internal::local_jobs()? {
///     println!("{}: {} of {} ranks are here", job.job(), job.ranks().len(), job.size());
/// }
/// # Ok::<(), wireup_core::Error>(())
/// ```
pub fn local_jobs() -> Result<Vec<LocalJob>, Error> {
    list(&RuntimeDir::read(&Environment::of_this_process())?)
}

fn list(directory: &RuntimeDir) -> Result<Vec<LocalJob>, Error> {
    let Some(path) = directory.path() else { return Ok(Vec::new()) };
    let mut records = match open_directory(&path).and_then(|directory| scan(&directory)) {
        Ok(records) => records,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => {
            let message = format!("cannot list jobs in {path:?}: {error}; WIREUP_RUNTIME_DIR chooses another place");
            return Err(Error::new(ErrorKind::Unavailable, Phase::Setup, message));
        }
    };
    // In another network, the same addresses would lead somewhere else.
    let network = wireup_os::host::network_identity();
    records.retain(|record| record.network == network);
    records.sort_by(|a, b| (a.job_key(), a.rank.is_none(), a.rank).cmp(&(b.job_key(), b.rank.is_none(), b.rank)));
    let rank = |record: &Record| LocalRank { rank: record.rank, pid: record.pid, addresses: record.addresses.clone() };
    let job = |records: &[Record]| LocalJob { record: records[0].clone(), ranks: records.iter().map(rank).collect() };
    Ok(records.chunk_by(|a, b| a.job_key() == b.job_key()).map(job).collect())
}

impl LocalJob {
    /// The job's name.
    pub fn job(&self) -> &str {
        &self.record.job
    }

    /// The attempt, or an empty string.
    pub fn attempt(&self) -> &str {
        &self.record.attempt
    }

    /// How many ranks the whole job has.
    pub fn size(&self) -> u32 {
        self.record.size
    }

    /// The secret that its ranks ask for.
    pub fn secret(&self) -> Option<&[u8]> {
        self.record.secret.as_deref()
    }

    /// Its ranks on this machine, lowest first. There is at least one.
    pub fn ranks(&self) -> &[LocalRank] {
        &self.ranks
    }
}

impl fmt::Debug for LocalJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalJob").field("job", &self.job()).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}

impl LocalRank {
    /// The rank, unless the root was to assign it.
    pub fn rank(&self) -> Option<Rank> {
        self.rank
    }

    /// Its process id, as it sees it.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Where it answers requests for status.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}
