//! An open device with its protection domain, its tables and its events.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys as sys;
use wireup_os::fork::Origin;

use super::{calls, check, created, set_nonblocking};
use crate::choice::{Fabric, GidEntry, PortFacts};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// How much of a table of P_Keys is read. Adapters have 128 entries or fewer.
const MAX_PARTITION_KEYS: libc::c_int = 1024;

/// What a device reports apart from completions.
pub(crate) enum AsyncEvent {
    PortDown(u8),
    /// The subnet manager may have changed the port's P_Keys.
    PartitionsChanged(u8),
    /// The queue pair of this link has gone into its error state.
    QueuePairFailed(u64, &'static str),
    DeviceFailed(&'static str),
    Other,
}

type Opened = io::Result<Arc<Device>>;

pub(crate) struct Device {
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) domain: *mut sys::ibv_pd,
    opener: Origin,
    pub(crate) name: String,
    pub(super) vendor: u32,
    /// Whether its writes to registered memory may pass each other on the bus.
    pub(crate) relaxes_ordering: bool,
    /// False for iWARP, EFA and usNIC, whose queue pairs cannot be connected by exchanging numbers.
    pub(crate) has_connected_queue_pairs: bool,
    pub(crate) has_windows: bool,
    /// Soft-RoCE checks a write against the region under a window, and not against the window's own bounds.
    pub(crate) windows_leak: bool,
    pub(crate) ports: u8,
    pub(crate) max_completions: usize,
}

// SAFETY: libibverbs is thread-safe, and the pointers never change.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Every device by name, opened if `wanted` says so. [`calls::load`] must have succeeded.
    pub(crate) fn list(
        wanted: impl Fn(&str) -> bool,
        relaxes_ordering: bool,
    ) -> io::Result<Vec<(String, Option<Opened>)>> {
        let mut count = 0;
        // SAFETY: the list has `count` live devices, each with a terminated name, until it is freed at the end.
        // A device that has been opened stays valid after that.
        unsafe {
            let list = created(calls::ibv_get_device_list(&mut count))?;
            let devices = std::slice::from_raw_parts(list.as_ptr(), usize::try_from(count).unwrap_or(0))
                .iter()
                .map(|&device| {
                    let name = CStr::from_ptr(calls::ibv_get_device_name(device)).to_string_lossy().into_owned();
                    let opened = wanted(&name).then(|| Device::open(device, &name, relaxes_ordering));
                    (name, opened)
                })
                .collect();
            calls::ibv_free_device_list(list.as_ptr());
            Ok(devices)
        }
    }

    /// # Safety
    /// `listed` is an entry of a device list that has not been freed.
    unsafe fn open(listed: *mut sys::ibv_device, name: &str, relaxes_ordering: bool) -> io::Result<Arc<Device>> {
        // SAFETY: the caller vouches for `listed`. From its creation on, `device` owns the context and closes it.
        unsafe {
            let mut device = Device {
                context: created(calls::ibv_open_device(listed))?,
                domain: std::ptr::null_mut(),
                opener: Origin::here(),
                name: name.to_owned(),
                vendor: 0,
                relaxes_ordering,
                has_connected_queue_pairs: (*listed).transport_type == sys::IBV_TRANSPORT_IB,
                has_windows: false,
                windows_leak: false,
                ports: 0,
                max_completions: 0,
            };
            let mut attributes = sys::ibv_device_attr::default();
            check(calls::ibv_query_device(device.context.as_ptr(), &mut attributes))?;
            device.has_windows = attributes.device_cap_flags & sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0;
            device.windows_leak = attributes.vendor_id == SOFT_ROCE_VENDOR;
            device.vendor = attributes.vendor_id;
            device.ports = attributes.phys_port_cnt;
            device.max_completions = usize::try_from(attributes.max_cqe).unwrap_or(0);
            set_nonblocking(device.event_descriptor())?;
            device.domain = created(calls::ibv_alloc_pd(device.context.as_ptr()))?.as_ptr();
            Ok(Arc::new(device))
        }
    }

    /// Whether this process is a forked child of the one that opened the device.
    pub(super) fn is_inherited(&self) -> bool {
        self.opener.is_another_process()
    }

    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context lives as long as `self`, and its table does not change.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    pub(crate) fn port(&self, port: u8) -> io::Result<PortFacts> {
        let mut attributes = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills an older structure that is a prefix of this one, as verbs.h relies on.
        check(unsafe { calls::ibv_query_port(self.context.as_ptr(), port, (&raw mut attributes).cast()) })?;
        Ok(PortFacts {
            active: attributes.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            initializing: attributes.state == sys::ibv_port_state::IBV_PORT_INIT,
            ethernet: u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            needs_global_route: attributes.flags & 1 != 0,
            lid: attributes.lid,
            mtu_bytes: 128 << attributes.active_mtu.clamp(1, 5),
        })
    }

    /// The entries of a port's GID table that are set, and that a path can name: it has one byte for the index.
    pub(crate) fn gids(&self, port: u8) -> Vec<GidEntry> {
        let (context, size) = (self.context.as_ptr(), size_of::<sys::ibv_gid_entry>());
        let mut entries = vec![sys::ibv_gid_entry::default(); 256];
        // SAFETY: each call writes at most as many entries of `size` bytes as it is given.
        unsafe {
            match usize::try_from(calls::_ibv_query_gid_table(context, entries.as_mut_ptr(), entries.len(), 0, size)) {
                Ok(count) => entries.truncate(count),
                // The device's ports have more entries than that in all.
                Err(_) => {
                    let mut indexes = 0..;
                    entries.retain_mut(|entry| {
                        indexes.next().is_some_and(|index| {
                            calls::_ibv_query_gid_ex(context, port.into(), index, entry, 0, size) == 0
                        })
                    });
                }
            }
        }
        let convert = |entry: &sys::ibv_gid_entry| GidEntry {
            index: entry.gid_index,
            // SAFETY: every bit pattern is a valid `raw`.
            gid: Ipv6Addr::from(unsafe { entry.gid.raw }),
            fabric: match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V2 => Fabric::RoceV2,
                sys::IBV_GID_TYPE_ROCE_V1 => Fabric::RoceV1,
                _ => Fabric::InfiniBand,
            },
            interface_index: entry.ndev_ifindex,
        };
        entries.iter().filter(|entry| entry.port_num == port.into() && entry.gid_index < 256).map(convert).collect()
    }

    /// A port's table of P_Keys, up to the first index that it does not have. Each costs a read from sysfs.
    pub(crate) fn partition_keys(&self, port: u8) -> Vec<u16> {
        let query = |index| {
            let mut key = 0;
            // SAFETY: the context is live, and the call writes one key.
            let status = unsafe { calls::ibv_query_pkey(self.context.as_ptr(), port, index, &mut key) };
            (status == 0).then_some(u16::from_be(key))
        };
        (0..MAX_PARTITION_KEYS).map_while(query).collect()
    }

    pub(crate) fn event_descriptor(&self) -> RawFd {
        // SAFETY: the context lives as long as `self`.
        unsafe { (*self.context.as_ptr()).async_fd }
    }

    /// The next event, already acknowledged, since destroying an object waits for that.
    pub(crate) fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the type of an event says which member of its union is set, and the queue pair that it names cannot
        // be destroyed until it is acknowledged.
        unsafe {
            check(calls::ibv_get_async_event(self.context.as_ptr(), &mut event)).ok()?;
            let link = || (*event.element.qp).qp_context.addr() as u64;
            let meaning = match event.event_type {
                sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(event.element.port_num as u8),
                sys::IBV_EVENT_PKEY_CHANGE | sys::IBV_EVENT_PORT_ACTIVE => {
                    AsyncEvent::PartitionsChanged(event.element.port_num as u8)
                }
                sys::IBV_EVENT_QP_FATAL => AsyncEvent::QueuePairFailed(link(), "the queue pair failed"),
                sys::IBV_EVENT_QP_REQ_ERR => AsyncEvent::QueuePairFailed(link(), "the peer sent an invalid request"),
                sys::IBV_EVENT_QP_ACCESS_ERR => AsyncEvent::QueuePairFailed(link(), "the peer used a bad memory key"),
                sys::IBV_EVENT_CQ_ERR => AsyncEvent::DeviceFailed("a completion queue failed"),
                sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed("the device failed or was removed"),
                _ => AsyncEvent::Other,
            };
            calls::ibv_ack_async_event(&mut event);
            Some(meaning)
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made from the device holds an `Arc` of it, so none of that is left to use it.
        unsafe {
            if !self.is_inherited() {
                if !self.domain.is_null() {
                    calls::ibv_dealloc_pd(self.domain);
                }
                calls::ibv_close_device(self.context.as_ptr());
            }
        }
    }
}
