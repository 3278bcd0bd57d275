//! Choosing the rank that speaks for a host: the first to give its file a second name, which the job's ranks agree on.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::fs::{AtFlags, linkat, unlinkat};
use rustix::io::Errno;

use super::{Registration, SPEAKER_SUFFIX, open_directory, read_live};

/// Who speaks for this job's ranks in this network namespace.
#[derive(Debug)]
pub enum Election {
    /// This rank does, and is found by the others until this is dropped.
    Won(Office),
    /// The rank that listens at these addresses does.
    Lost(Vec<SocketAddr>),
}

/// Keeps a rank known as its host's speaker.
#[derive(Debug)]
pub struct Office {
    directory: PathBuf,
    name: CString,
}

impl Registration {
    /// Finds the speaker, or becomes it. A job works with any number of them, so a failure only means that there is none.
    pub fn elect_speaker(&self) -> Option<Election> {
        let (own, mut hasher) = (&self.record, DefaultHasher::new());
        (&own.job, &own.attempt, &own.root, &own.network).hash(&mut hasher);
        let name = CString::new(format!("{:016x}{SPEAKER_SUFFIX}", hasher.finish())).ok()?;
        let directory = open_directory(&self.directory).ok()?;
        // The first try may only clear away the name of a speaker that has died.
        (0..2).find_map(|_| match linkat(&directory, &self.name, &directory, &name, AtFlags::empty()) {
            Ok(()) => Some(Election::Won(Office { directory: self.directory.clone(), name: name.clone() })),
            Err(Errno::EXIST) => {
                let speaker = read_live(&directory, &name)?;
                (speaker.job_key() == own.job_key() && speaker.network == own.network)
                    .then_some(Election::Lost(speaker.addresses))
            }
            Err(_) => None,
        })
    }
}

impl Drop for Office {
    fn drop(&mut self) {
        if let Ok(directory) = open_directory(&self.directory) {
            let _ = unlinkat(&directory, &self.name, AtFlags::empty());
        }
    }
}
