//! The launcher that started this process, and how it lets a group meet.

use std::sync::atomic::{AtomicU32, Ordering};

use wireup_core::Error;

use crate::address::RootAddress;
use crate::channel::beacon::Beacon;
use crate::channel::exchange::{Channel, Exchange};
use crate::errors::invalid;

/// The innermost launcher of this process, if there is one.
#[derive(Clone, Debug, Default)]
pub struct Launcher {
    pub(crate) name: Option<&'static str>,
    pub(crate) way: Way,
    /// For when `srun` offers PMI or PMIx, and this process cannot use it.
    pub(crate) fallback: Option<Beacon>,
    pub(crate) root_host: Option<String>,
    /// The warning that half of a launcher's variables are set.
    pub(crate) hint: Option<String>,
}

/// How a launcher lets the ranks find rank 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Way {
    #[default]
    None,
    Address(RootAddress),
    Channel(Channel),
}

/// Where one group meets.
#[derive(Debug)]
pub enum Rendezvous {
    /// There is nobody to meet.
    Alone,
    /// Rank 0 binds this address, and the others dial it.
    At(RootAddress),
    /// Rank 0 binds any port and publishes it.
    Exchange(Exchange),
}

impl Launcher {
    /// Its name, for people.
    pub fn name(&self) -> Option<&'static str> {
        self.name
    }

    /// Says where rank 0 should be, for the error if it never comes.
    pub(crate) fn expect_root_on(&mut self, host: Option<&String>) {
        self.root_host = host.cloned();
    }

    /// Where the next group of this process meets, if no root is set.
    ///
    /// Groups are told apart by their order, so every rank has to make them in the same one.
    pub fn rendezvous(&self, size: u32) -> Result<Rendezvous, Error> {
        static GROUPS: AtomicU32 = AtomicU32::new(0);
        match &self.way {
            _ if size == 1 => Ok(Rendezvous::Alone),
            Way::Address(root) => Ok(Rendezvous::At(root.clone())),
            Way::Channel(channel) => Ok(Rendezvous::Exchange(Exchange {
                launcher: self.name.unwrap_or("the launcher"),
                channel: channel.clone(),
                fallback: self.fallback.clone(),
                root_host: self.root_host.clone(),
                size,
                // Not all of the launcher's ranks need be in a group that meets without it.
                group: GROUPS.fetch_add(u32::from(!matches!(channel, Channel::Given(_))), Ordering::Relaxed),
            })),
            Way::None => Err(invalid(format!(
                "this is one of {size} ranks{}, but they have no way to meet: set WIREUP_ROOT (or, with RANK and \
                 WORLD_SIZE, MASTER_ADDR and MASTER_PORT) to a host:port of rank 0",
                self.name.map(|name| format!(" (according to {name})")).unwrap_or_default(),
            ))),
        }
    }
}
