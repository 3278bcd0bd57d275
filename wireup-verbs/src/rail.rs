//! One open port, with what its links share: completion queues and a pool of slots.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use wireup_core::transport::{LinkError, LinkErrorKind};
use wireup_os::rdma::Tuning;

use crate::choice::{End, Fabric, GidEntry, label};
use crate::credits::FIRST_WINDOW;
use crate::ffi::{Channel, Completion, CompletionQueue, Device, RECEIVE_DEPTH, SEND_DEPTH, SLOT_BYTES, Slot};
use crate::locked::{self, Allowance, Use};
use crate::partition::{self, Key};
use crate::service::Service;
use crate::survey::Usable;

/// What a link cannot do without: its first receives, and one slot to send from.
pub(crate) const LINK_SLOTS: usize = FIRST_WINDOW + 1;
/// The pool grows by this many slots at a time.
const CHUNK_SLOTS: usize = 2 * LINK_SLOTS;
/// The most slots, 32 MiB of them, that a rail registers only to make its links faster.
const MAX_EXTRA_SLOTS: usize = 4096;
/// A link that fails completes all of its requests at once, and a queue that overflows fails all of its links.
const COMPLETIONS_PER_LINK: usize = SEND_DEPTH + RECEIVE_DEPTH;
/// How many links the first queue serves. Each further one serves twice as many, so few need polling.
const FIRST_QUEUE_LINKS: usize = 16;

struct Queue {
    queue: Arc<CompletionQueue>,
    seats: usize,
    taken: usize,
    /// Seats of ended links, whose last completions may still be in the queue.
    vacated: usize,
    armed: bool,
}

pub(crate) struct Rail {
    pub(crate) name: String,
    pub(crate) device: Arc<Device>,
    pub(crate) number: u8,
    pub(crate) entry: GidEntry,
    pub(crate) subnet: (IpAddr, u8),
    pub(crate) channel: Arc<Channel>,
    pub(crate) allowance: Allowance,
    /// Cleared if the device turns out to refuse the memory windows that it offers.
    pub(crate) use_windows: bool,
    pub(crate) service: Service,
    /// The P_Keys that links may use, best first. RoCE has none.
    pub(crate) keys: Vec<Key>,
    /// The device or a completion queue has failed for good, so the port has to be [opened anew](Rail::reopen).
    pub(crate) broken: bool,
    tuning: Tuning,
    queues: Vec<Queue>,
    free: Vec<Slot>,
    extra_slots: usize,
}

impl Rail {
    pub(crate) fn open(
        name: String,
        port: Usable,
        subnet: (IpAddr, u8),
        windows: Option<bool>,
        tuning: &Tuning,
    ) -> Result<Rail, LinkError> {
        let Usable { device, number, entry } = port;
        let channel = Channel::new(&device).map_err(|error| failure(&name, "create a completion channel", &error))?;
        let mut rail = Rail {
            name,
            use_windows: device.has_windows && windows.unwrap_or(!device.windows_leak),
            device,
            number,
            entry,
            subnet,
            channel,
            allowance: Allowance::of_this_process(),
            service: Service::new(entry.fabric, tuning),
            keys: Vec::new(),
            broken: false,
            tuning: tuning.clone(),
            queues: Vec::new(),
            free: Vec::new(),
            extra_slots: 0,
        };
        rail.read_keys();
        // A limit too low for one link is better found now than at the first dial.
        rail.grow_for_link()?;
        rail.add_queue()?;
        Ok(rail)
    }

    /// The same port on a new context. The kernel ends the old one for good when a device is reset or removed.
    pub(crate) fn reopen(&self) -> Result<Rail, LinkError> {
        let listed = Device::list(|name| name == self.device.name, self.device.relaxes_ordering);
        let opened = listed.map(|devices| devices.into_iter().find_map(|(_, device)| device));
        let device = opened.and_then(|device| device.unwrap_or(Err(io::Error::from_raw_os_error(libc::ENODEV))));
        let device = device.map_err(|error| failure(&self.name, "be opened again after it failed", &error))?;
        let port = Usable { device, number: self.number, entry: self.entry };
        Rail::open(self.name.clone(), port, self.subnet, Some(self.use_windows), &self.tuning)
    }

    pub(crate) fn read_keys(&mut self) {
        if self.entry.fabric == Fabric::InfiniBand {
            self.keys = partition::usable(&self.device.partition_keys(self.number), &self.tuning);
        }
    }

    /// The index in the port's table of one of [`keys`](Rail::keys). RoCE's only key is at 0.
    pub(crate) fn key_index(&self, key: Option<u16>) -> u16 {
        self.keys.iter().find(|it| Some(it.key) == key).map_or(0, |it| it.index)
    }

    pub(crate) fn label(&self) -> String {
        label(&self.name, self.entry.gid)
    }

    /// The port as it is now, for a new link. Its GID may have moved in the table, and its LID or MTU changed.
    pub(crate) fn end(&mut self) -> Result<End, String> {
        let facts =
            self.device.port(self.number).map_err(|error| format!("{} cannot be queried: {error}", self.name))?;
        if !facts.active {
            return Err(format!("{} is down", self.name));
        }
        let GidEntry { gid, fabric, .. } = self.entry;
        let entry = self.device.gids(self.number).into_iter().find(|entry| (entry.gid, entry.fabric) == (gid, fabric));
        self.entry = entry.ok_or_else(|| format!("{} has lost its GID", self.name))?;
        Ok(End {
            name: self.name.clone(),
            fabric,
            gid,
            lid: facts.lid,
            needs_global_route: facts.needs_global_route,
            mtu_bytes: facts.mtu_bytes,
            queue_pair: 0,
            psn: 0,
            keys: self.keys.iter().map(|it| it.key).collect(),
        })
    }

    fn grow(&mut self, purpose: Use) -> io::Result<()> {
        let charge = self.allowance.charge(CHUNK_SLOTS * SLOT_BYTES, purpose).ok_or(io::ErrorKind::OutOfMemory)?;
        self.free.extend(Slot::register(&self.device, CHUNK_SLOTS, charge)?);
        Ok(())
    }

    fn grow_for_link(&mut self) -> Result<(), LinkError> {
        self.grow(Use::Link).map_err(|error| failure(&self.name, "register memory", &error))
    }

    /// The slots that a new link needs.
    pub(crate) fn link_slots(&mut self) -> Result<Vec<Slot>, LinkError> {
        if self.free.len() < LINK_SLOTS {
            self.grow_for_link()?;
        }
        Ok(self.free.split_off(self.free.len() - LINK_SLOTS))
    }

    /// A slot that a link can do without.
    pub(crate) fn extra_slot(&mut self) -> Option<Slot> {
        if self.free.is_empty() && self.extra_slots < MAX_EXTRA_SLOTS {
            match self.grow(Use::Lasting) {
                Ok(()) => self.extra_slots += CHUNK_SLOTS,
                // The kernel has refused, and asking it again for every packet would be slow.
                Err(error) if error.raw_os_error().is_some() => self.extra_slots = MAX_EXTRA_SLOTS,
                Err(_) => {}
            }
        }
        self.free.pop()
    }

    pub(crate) fn release(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    fn add_queue(&mut self) -> Result<usize, LinkError> {
        let wanted = self.queues.last().map_or(FIRST_QUEUE_LINKS, |queue| queue.seats * 2);
        let (seats, index) = (wanted.min(self.device.max_completions / COMPLETIONS_PER_LINK).max(1), self.queues.len());
        let queue = CompletionQueue::new(&self.channel, seats * COMPLETIONS_PER_LINK, index)
            .map_err(|error| failure(&self.name, "create a completion queue", &error))?;
        self.queues.push(Queue { queue, seats, taken: 0, vacated: 0, armed: false });
        Ok(index)
    }

    /// Reserves room for one link's completions.
    pub(crate) fn take_seat(&mut self) -> Result<(usize, Arc<CompletionQueue>), LinkError> {
        let free = self.queues.iter().position(|queue| queue.taken + queue.vacated < queue.seats);
        let index = free.map_or_else(|| self.add_queue(), Ok)?;
        self.queues[index].taken += 1;
        Ok((index, self.queues[index].queue.clone()))
    }

    pub(crate) fn vacate_seat(&mut self, index: usize) {
        self.queues[index].taken -= 1;
        self.queues[index].vacated += 1;
    }

    /// Takes a batch from each queue, or with `all`, whatever each held when the call began.
    pub(crate) fn poll(&mut self, all: bool, into: &mut Vec<Completion>) -> io::Result<()> {
        for queue in self.queues.iter_mut().filter(|queue| queue.taken + queue.vacated > 0) {
            let enough = into.len() + if all { queue.seats * COMPLETIONS_PER_LINK } else { 1 };
            while into.len() < enough {
                if queue.queue.poll(into)? {
                    queue.vacated = 0;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Makes the channel readable when the next completion is added. Earlier ones have to be polled for afterwards.
    pub(crate) fn arm(&mut self) -> io::Result<()> {
        for queue in self.queues.iter_mut().filter(|queue| !queue.armed) {
            queue.queue.arm()?;
            queue.armed = true;
        }
        Ok(())
    }

    pub(crate) fn drain_channel(&mut self) {
        while let Some(queue) = self.channel.next_fired().and_then(|index| self.queues.get_mut(index)) {
            queue.armed = false;
        }
    }
}

/// Explains why a device would not do something that a link needs.
pub(crate) fn failure(device: &str, action: &str, error: &io::Error) -> LinkError {
    let what = format!("{device} cannot {action}: {error}");
    if locked::is_shortage(error) {
        let why = locked::explain_shortage(CHUNK_SLOTS * SLOT_BYTES, LINK_SLOTS * SLOT_BYTES);
        LinkError::new(LinkErrorKind::Exhausted, format!("{what}; {why}"))
    } else if let Some(why) = wireup_os::errors::descriptor_shortage(error) {
        LinkError::new(LinkErrorKind::Exhausted, format!("{what}; {why}"))
    } else {
        LinkError::new(LinkErrorKind::Unreachable, what)
    }
}
