//! An agent, its regions and its notifications.

use std::ffi::{c_char, c_int, c_void};

use wireup_agent::{Access, Agent, Error, ErrorKind, Phase, Region};

use crate::options::{agent_builder, wireup_options_t};
use crate::pointers::{boxed, give, handle, lend, list, list_mut, span, take, usage};
use crate::status::guard;

/// The direction of a transfer. Together, what others may do with a region; with neither, it is for local use.
pub const WIREUP_READ: c_int = 1;
pub const WIREUP_WRITE: c_int = 2;
/// The longest notification.
pub const WIREUP_NOTIFICATION_BYTES: usize = 4096;

/// One party to one-sided transfers. Its thread serves the others.
pub struct wireup_agent_t(pub(crate) Agent);

/// Memory that has been registered with an agent.
pub struct wireup_region_t(pub(crate) Region);

/// Word from another agent.
#[repr(C)]
pub struct wireup_notification_t {
    /// The name that the sender gives itself.
    pub from: [c_char; 256],
    pub bytes: usize,
    pub data: [u8; WIREUP_NOTIFICATION_BYTES],
}

/// Opens an agent with the WIREUP_ variables and `options`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_open(options: *const wireup_options_t, agent: *mut *mut wireup_agent_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { give(agent, || Ok(boxed(wireup_agent_t(agent_builder(options, false)?.build()?)))) })
}

/// Registers memory, which has to stay until it is deregistered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_register(
    agent: *const wireup_agent_t,
    data: *mut c_void,
    bytes: usize,
    access: c_int,
    region: *mut *mut wireup_region_t,
) -> c_int {
    let rights = [
        (0, Access::Local),
        (WIREUP_READ, Access::Read),
        (WIREUP_WRITE, Access::Write),
        (WIREUP_READ | WIREUP_WRITE, Access::ReadWrite),
    ];
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let access =
            rights.iter().find(|it| it.0 == access).ok_or_else(|| usage(format!("there is no access {access}")))?.1;
        give(region, || Ok(boxed(wireup_region_t(handle(agent)?.0.register(lend(data, bytes)?, access)?))))
    })
}

/// Revokes a region's key, fails the transfers that use it, and frees the handle. Nothing lands there afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_region_deregister(region: *mut wireup_region_t) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(region) }.map(drop))
}

/// Writes the blob with which another agent reaches this one and these regions. `bytes` gets its length, also with
/// WIREUP_BUFFER_TOO_SMALL. It takes at most 512 bytes, and 25 for each region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_export(
    agent: *const wireup_agent_t,
    regions: *const *mut wireup_region_t,
    count: usize,
    blob: *mut c_void,
    capacity: usize,
    bytes: *mut usize,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let regions =
            list(regions, count)?.iter().map(|&region| Ok(&handle(region)?.0)).collect::<Result<Vec<_>, Error>>()?;
        let exported = handle(agent)?.0.export(regions)?.to_bytes();
        give(bytes, || Ok(exported.len()))?;
        let short =
            || Error::new(ErrorKind::BufferTooSmall, Phase::Setup, format!("the blob has {} bytes", exported.len()));
        list_mut(blob.cast(), capacity)?
            .get_mut(..exported.len())
            .map(|out| out.copy_from_slice(&exported))
            .ok_or_else(short)
    })
}

/// Waits for the next notification.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_notification(
    agent: *const wireup_agent_t,
    timeout: f64,
    notification: *mut wireup_notification_t,
) -> c_int {
    let late = || Error::new(ErrorKind::TimedOut, Phase::Transfer, "no notification has come");
    // SAFETY: the header's terms.
    guard(|| unsafe {
        give(notification, || {
            let got = handle(agent)?.0.wait_notification(span(timeout)?)?.ok_or_else(late)?;
            let mut out =
                wireup_notification_t { from: [0; 256], bytes: got.bytes.len(), data: [0; WIREUP_NOTIFICATION_BYTES] };
            out.from[..255].iter_mut().zip(got.from.bytes()).for_each(|(place, byte)| *place = byte as c_char);
            out.data[..got.bytes.len()].copy_from_slice(&got.bytes);
            Ok(out)
        })
    })
}

/// Serves others for that long, and at least once. Only an agent that has the option "manual" needs it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_progress(agent: *const wireup_agent_t, seconds: f64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { handle(agent) }?.0.progress(span(seconds)?))
}

/// Waits for its own transfers, takes leave, and frees it, also if it fails. Its other handles have still to be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_agent_close(agent: *mut wireup_agent_t, timeout: f64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe { take(agent) }?.0.close(span(timeout)?))
}
