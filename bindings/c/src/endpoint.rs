//! Connections with no ranks, root or thread. C names them, and what is posted on them, by numbers.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use wireup_core::{Address, Buffer, Completion, ConnectionId, Endpoint, Error, ErrorKind, ListenerId, OpId, Payload};
use wireup_core::{Phase, Tag, Transport};

use crate::options::{agent_builder, wireup_options_t};
use crate::pointers::{boxed, give, handle, lend, list, list_mut, offer, span, take, usage};
use crate::request::wireup_envelope_t;
use crate::status::guard;

/// The size of a listener's address.
pub const WIREUP_ADDRESS_BYTES: usize = 128;
/// A wait lets other threads in so often.
const SLICE: Duration = Duration::from_millis(1);

/// One process's end of any number of connections. Nothing moves unless it is polled or waited on.
pub struct wireup_endpoint_t(Mutex<State>);

struct State {
    endpoint: Endpoint<Box<dyn Transport + Send>>,
    serial: u64,
    listeners: HashMap<u64, ListenerId>,
    connections: HashMap<u64, ConnectionId>,
    /// Each with its connection and its tag.
    operations: HashMap<u64, (OpId, u64, u64)>,
}

fn find<T: Copy>(table: &HashMap<u64, T>, number: u64, what: &str) -> Result<T, Error> {
    table.get(&number).copied().ok_or_else(|| usage(format!("the endpoint has no {what} {number}")))
}

fn enter<T>(table: &mut HashMap<u64, T>, serial: &mut u64, value: T) -> u64 {
    *serial += 1;
    table.insert(*serial, value);
    *serial
}

unsafe fn lock<'a>(endpoint: *const wireup_endpoint_t) -> Result<MutexGuard<'a, State>, Error> {
    // SAFETY: the header's terms.
    Ok(unsafe { handle(endpoint) }?.0.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Drives the endpoint, at least once, until `ready` yields.
unsafe fn drive<R>(
    endpoint: *const wireup_endpoint_t,
    timeout: f64,
    mut ready: impl FnMut(&mut State) -> Result<Option<R>, Error>,
) -> Result<R, Error> {
    let (began, timeout, mut pause) = (Instant::now(), span(timeout)?, Duration::ZERO);
    loop {
        // SAFETY: the header's terms.
        let mut state = unsafe { lock(endpoint) }?;
        state.endpoint.wait(Some(pause));
        while state.endpoint.next_event().is_some() {}
        if let Some(result) = ready(&mut state)? {
            return Ok(result);
        }
        drop(state);
        let late = || Error::new(ErrorKind::TimedOut, Phase::Transfer, format!("timed out after {timeout:?}"));
        pause = timeout.checked_sub(began.elapsed()).ok_or_else(late)?.min(SLICE);
        std::thread::yield_now();
    }
}

/// Opens an endpoint with the WIREUP_ variables and `options`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_open(
    options: *const wireup_options_t,
    endpoint: *mut *mut wireup_endpoint_t,
) -> c_int {
    let (serial, listeners, connections, operations) = Default::default();
    let adopt =
        |endpoint| boxed(wireup_endpoint_t(Mutex::new(State { endpoint, serial, listeners, connections, operations })));
    // SAFETY: the header's terms.
    guard(|| unsafe { give(endpoint, || agent_builder(options, true)?.build_endpoint().map(adopt)) })
}

/// Opens a listener, and writes the WIREUP_ADDRESS_BYTES that others need to connect to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_listen(
    endpoint: *const wireup_endpoint_t,
    address: *mut c_void,
    listener: *mut u64,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (State { endpoint, listeners, serial, .. }, out) =
            (&mut *lock(endpoint)?, list_mut(address.cast(), WIREUP_ADDRESS_BYTES)?);
        give(listener, || {
            let (id, address) = endpoint.listen()?;
            out.fill(0u8);
            out[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
            Ok(enter(listeners, serial, id))
        })
    })
}

/// Closes a listener. The connections that it has given go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_close_listener(endpoint: *const wireup_endpoint_t, listener: u64) -> c_int {
    guard(|| {
        // SAFETY: the header's terms.
        let State { endpoint, listeners, .. } = &mut *unsafe { lock(endpoint) }?;
        endpoint.close_listener(find(listeners, listener, "listener")?);
        listeners.remove(&listener);
        Ok(())
    })
}

/// Starts a connection over every rail that leads to `address`. What is posted on it waits until it is up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_connect(
    endpoint: *const wireup_endpoint_t,
    address: *const c_void,
    connection: *mut u64,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (State { endpoint, connections, serial, .. }, address) =
            (&mut *lock(endpoint)?, list(address.cast(), WIREUP_ADDRESS_BYTES)?);
        give(connection, || Ok(enter(connections, serial, endpoint.connect(&Address::from_bytes(address)?)?)))
    })
}

/// Waits until a connection has been proven. From then on the other end's accept needs no further call here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_wait_connected(
    endpoint: *const wireup_endpoint_t,
    connection: u64,
    timeout: f64,
) -> c_int {
    let ready =
        |it: &mut State| Ok(it.endpoint.is_connected(find(&it.connections, connection, "connection")?)?.then_some(()));
    // SAFETY: the header's terms.
    guard(|| unsafe { drive(endpoint, timeout, ready) })
}

/// Waits for the next proven connection at a listener.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_accept(
    endpoint: *const wireup_endpoint_t,
    listener: u64,
    timeout: f64,
    connection: *mut u64,
) -> c_int {
    let ready = |State { endpoint, listeners, connections, serial, .. }: &mut State| {
        Ok(endpoint.accept(find(listeners, listener, "listener")?)?.map(|id| enter(connections, serial, id)))
    };
    // SAFETY: the header's terms.
    guard(|| unsafe { give(connection, || drive(endpoint, timeout, ready)) })
}

/// Posts a send. It has the caller's memory until a wait has ended it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_send(
    endpoint: *const wireup_endpoint_t,
    connection: u64,
    tag: u64,
    data: *const c_void,
    bytes: usize,
    operation: *mut u64,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (State { endpoint, connections, operations, serial, .. }, memory) =
            (&mut *lock(endpoint)?, lend(data, bytes)?);
        give(operation, || {
            let op = endpoint.post_send(
                find(connections, connection, "connection")?,
                Tag(tag),
                Payload::from_numbers(memory),
            );
            endpoint.flush();
            Ok(enter(operations, serial, (op, connection, tag)))
        })
    })
}

/// Posts a receive for the next message with `tag`, on the same terms.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_recv(
    endpoint: *const wireup_endpoint_t,
    connection: u64,
    tag: u64,
    data: *mut c_void,
    capacity: usize,
    operation: *mut u64,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        let (State { endpoint, connections, operations, serial, .. }, memory) =
            (&mut *lock(endpoint)?, lend(data, capacity)?);
        give(operation, || {
            let op = endpoint.post_recv(
                find(connections, connection, "connection")?,
                Tag(tag),
                Some(Buffer::from_owner(memory)),
            );
            endpoint.flush();
            Ok(enter(operations, serial, (op, connection, tag)))
        })
    })
}

/// Waits for a send or a receive. After WIREUP_TIMED_OUT it goes on, and any other result ends it. `envelope` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_wait(
    endpoint: *const wireup_endpoint_t,
    operation: u64,
    timeout: f64,
    envelope: *mut wireup_envelope_t,
) -> c_int {
    let ready = |State { endpoint, operations, .. }: &mut State| {
        let (op, source, tag) = find(operations, operation, "operation")?;
        let Some(completion) = endpoint.take(op) else { return Ok(None) };
        operations.remove(&operation);
        let bytes = match completion {
            Completion::SendFailed(error, _) | Completion::RecvFailed(error, _) => return Err(error),
            Completion::Received(message) => message.payload().len(),
            Completion::Sent(payload) => payload.len(),
            _ => 0,
        };
        Ok(Some(wireup_envelope_t { source, tag, bytes }))
    };
    // SAFETY: the header's terms.
    guard(|| unsafe { drive(endpoint, timeout, ready).map(|it| offer(envelope, it)) })
}

/// Has a send or a receive end soon, even if its peer is frozen. A wait then gives WIREUP_CANCELLED, or its result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_recall(endpoint: *const wireup_endpoint_t, operation: u64) -> c_int {
    guard(|| {
        // SAFETY: the header's terms.
        let State { endpoint, operations, .. } = &mut *unsafe { lock(endpoint) }?;
        find(operations, operation, "operation").map(|it| endpoint.recall(it.0))
    })
}

/// For an event loop: does what is due, and says which descriptor to sleep on, and for how long at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_poll(
    endpoint: *const wireup_endpoint_t,
    descriptor: *mut c_int,
    timeout: *mut f64,
) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        drive(endpoint, 0.0, |State { endpoint, .. }| {
            give(timeout, || {
                Ok(endpoint.prepare_wait().map_or(crate::pointers::WIREUP_FOREVER, |span| span.as_secs_f64()))
            })?;
            give(descriptor, || Ok(endpoint.descriptor().map_or(-1, |fd| fd.as_raw_fd()))).map(Some)
        })
    })
}

/// Closes one connection. What was sent is still delivered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_disconnect(endpoint: *const wireup_endpoint_t, connection: u64) -> c_int {
    guard(|| {
        // SAFETY: the header's terms.
        let State { endpoint, connections, .. } = &mut *unsafe { lock(endpoint) }?;
        endpoint.disconnect(find(connections, connection, "connection")?);
        connections.remove(&connection);
        Ok(())
    })
}

/// Closes every connection, waits for that, and frees the endpoint, also if the timeout passes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wireup_endpoint_close(endpoint: *mut wireup_endpoint_t, timeout: f64) -> c_int {
    // SAFETY: the header's terms.
    guard(|| unsafe {
        lock(endpoint)?.endpoint.close();
        let closed = drive(endpoint, timeout, |state| Ok(state.endpoint.is_closed().then_some(())));
        take(endpoint).and(closed)
    })
}
