//! I5, and the bug that it guards against: UCX 1.16.0 to 1.18.0 corrupt a header that they were asked to copy, if it
//! is sent during wire-up and overwritten after the call. Before 1.14 the request is ignored, to the same effect.
//!
//! Eight processes each send 16 messages on a new connection, and overwrite each header at once.

#![allow(unsafe_code)]

mod common;
#[allow(dead_code, non_camel_case_types, non_upper_case_globals, clippy::all)]
#[path = "../src/ffi/bindings.rs"]
mod sys;

use std::ffi::c_void;
use std::net::{SocketAddr, TcpListener};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{mem, ptr, slice, thread};

use common::{PATHS, PATIENCE, Peer, from_hex, open, role, tell, to_hex};
use socket2::SockAddr;
use wireup_core::{Address, Completion, Config, Endpoint, Tag};

// The transport loads UCX for itself. This is for the calls that go round it.
#[link(name = "ucp")]
unsafe extern "C" {}

const SENDERS: usize = 8;
const SENDS: usize = 16;
const HEADER_BYTES: usize = 32;
/// `UCP_AM_SEND_FLAG_COPY_HEADER`, which is newer than the bindings.
const COPY_HEADER: u32 = 1 << 3;

/// Calls `send` with each header, and with a payload that says what the header was.
fn send_all(mut send: impl FnMut(&[u8], &'static [u8])) {
    let header = Box::leak(Box::new([0; HEADER_BYTES]));
    for i in 0..SENDS {
        header.fill(i as u8);
        send(header, Box::leak(Box::new([i as u8])));
        header.fill(0xee);
    }
}

fn is_intact(header: &[u8], payload: &[u8]) -> bool {
    header == [payload[0]; HEADER_BYTES]
}

/// True once the test has closed this peer's input.
fn watch_input() -> impl Fn() -> bool {
    let reader = thread::spawn(|| std::io::stdin().lines().count());
    move || reader.is_finished()
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn through_wireup_every_header_arrives_intact() {
    if let Some(role) = role() {
        let (path, address) = role.split_once('@').unwrap();
        let mut endpoint = Endpoint::new(open(path), Config::default()).unwrap();
        let connection = endpoint.connect(&Address::from_bytes(&from_hex(address)).unwrap()).unwrap();
        send_all(|header, payload| {
            endpoint.post_send_with_header(connection, Tag(1), header, payload);
            endpoint.flush();
        });
        assert_eq!(endpoint.is_connected(connection), Ok(false), "the sends were meant to be early");
        let done = watch_input();
        while !done() {
            endpoint.wait(Some(Duration::from_millis(10)));
        }
        return;
    }
    for path in &PATHS[..3] {
        let mut endpoint = Endpoint::new(open(path), Config::default()).unwrap();
        let (listener, address) = endpoint.listen().unwrap();
        let role = format!("{path}@{}", to_hex(address.as_bytes()));
        let senders: Vec<Peer> = (0..SENDERS).map(|_| Peer::start(&role)).collect();
        let (start, mut receives, mut messages) = (Instant::now(), Vec::new(), Vec::new());
        while messages.len() < SENDERS * SENDS {
            assert!(start.elapsed() < PATIENCE, "{path}: only {} messages arrived", messages.len());
            endpoint.wait(Some(Duration::from_millis(100)));
            while let Some(connection) = endpoint.accept(listener).unwrap() {
                receives.extend((0..SENDS).map(|_| endpoint.post_recv(connection, Tag(1), None)));
            }
            while let Some(completion) = receives.get(messages.len()).and_then(|&op| endpoint.take(op)) {
                let Completion::Received(message) = completion else { panic!("{path}: {completion:?}") };
                messages.push(message);
            }
        }
        for (i, message) in messages.iter().enumerate() {
            assert_eq!(**message.payload(), [(i % SENDS) as u8], "{path}");
            assert!(is_intact(message.header(), message.payload()), "{path}: {message:?}");
        }
        println!("UCX {}, wireup, {path}: 0 of {} headers corrupted", wireup_ucx::version(), messages.len());
        senders.into_iter().for_each(Peer::finish);
    }
}

#[test]
#[ignore = "needs UCX, in a network namespace"]
fn sent_raw_they_are_corrupted_until_1_18_1() {
    if let Some(address) = role() {
        let worker = Raw::new();
        let endpoint = worker.connect(address.parse().unwrap());
        send_all(|header, payload| worker.send(endpoint, header, payload));
        tell("sent");
        let done = watch_input();
        while !done() {
            worker.step();
        }
        return;
    }
    let worker = Raw::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    worker.listen(address);
    let mut senders: Vec<Peer> = (0..SENDERS).map(|_| Peer::start(&address.to_string())).collect();
    senders.iter_mut().for_each(|sender| drop(sender.hear()));
    let start = Instant::now();
    while VERDICTS.lock().unwrap().len() < SENDERS * SENDS {
        assert!(start.elapsed() < PATIENCE, "only {:?} arrived", VERDICTS.lock().unwrap());
        worker.step();
    }
    let corrupted = VERDICTS.lock().unwrap().iter().filter(|&&intact| !intact).count();
    let version = wireup_ucx::version();
    println!("UCX {version}, raw: {corrupted} of {} headers corrupted", SENDERS * SENDS);
    match version.split('.').map(|number| number.parse().unwrap()).collect::<Vec<u32>>()[1..] {
        [..14, _] => assert!(corrupted > 0),
        // The bug is in the newer of UCX's two sets of protocols, which is the default.
        [16 | 17, _] | [18, 0] => assert_eq!(corrupted > 0, std::env::var("UCX_PROTO_ENABLE").as_deref() != Ok("n")),
        [14 | 15, _] => println!("this version has not been examined"),
        _ => assert_eq!(corrupted, 0),
    }
}

/// Whether each raw message was intact.
static VERDICTS: Mutex<Vec<bool>> = Mutex::new(Vec::new());

/// A worker on `tcp` over loopback, used as UCX's manual says. It lasts as long as the process.
#[derive(Clone, Copy)]
struct Raw(sys::ucp_worker_h);

#[track_caller]
fn check(status: sys::ucs_status_t) {
    assert_eq!(status as i8, 0);
}

impl Raw {
    fn new() -> Raw {
        // SAFETY: UCP's parameter structures may be zeroed, and every handle is used only after its call has succeeded.
        unsafe {
            let (mut config, mut context, mut worker) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
            check(sys::ucp_config_read(ptr::null(), ptr::null(), &mut config));
            check(sys::ucp_config_modify(config, c"TLS".as_ptr(), c"tcp".as_ptr()));
            check(sys::ucp_config_modify(config, c"NET_DEVICES".as_ptr(), c"lo".as_ptr()));
            let mut params: sys::ucp_params_t = mem::zeroed();
            params.field_mask = sys::ucp_params_field::UCP_PARAM_FIELD_FEATURES.0.into();
            params.features = sys::ucp_feature::UCP_FEATURE_AM.0.into();
            check(sys::ucp_init_version(1, 12, &params, config, &mut context));
            sys::ucp_config_release(config);
            check(sys::ucp_worker_create(context, &mem::zeroed(), &mut worker));
            use sys::ucp_am_handler_param_field as Field;
            let mut handler: sys::ucp_am_handler_param_t = mem::zeroed();
            handler.field_mask = (Field::UCP_AM_HANDLER_PARAM_FIELD_ID | Field::UCP_AM_HANDLER_PARAM_FIELD_CB).0.into();
            handler.cb = Some(on_message);
            check(sys::ucp_worker_set_am_recv_handler(worker, &handler));
            Raw(worker)
        }
    }

    fn listen(self, address: SocketAddr) {
        use sys::ucp_listener_params_field as Field;
        let address = SockAddr::from(address);
        // SAFETY: as in `new`; the address outlives the call.
        unsafe {
            let mut params: sys::ucp_listener_params_t = mem::zeroed();
            params.field_mask =
                (Field::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | Field::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER).0.into();
            params.sockaddr = sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() };
            params.conn_handler.cb = Some(on_request);
            params.conn_handler.arg = self.0.cast();
            check(sys::ucp_listener_create(self.0, &params, &mut ptr::null_mut()));
        }
    }

    fn connect(self, address: SocketAddr) -> sys::ucp_ep_h {
        use sys::ucp_ep_params_field as Field;
        let address = SockAddr::from(address);
        let mut endpoint = ptr::null_mut();
        // SAFETY: as in `listen`.
        unsafe {
            let mut params: sys::ucp_ep_params_t = mem::zeroed();
            params.field_mask = (Field::UCP_EP_PARAM_FIELD_SOCK_ADDR | Field::UCP_EP_PARAM_FIELD_FLAGS).0.into();
            params.flags = sys::ucp_ep_params_flags_field::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER.0;
            params.sockaddr = sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() };
            check(sys::ucp_ep_create(self.0, &params, &mut endpoint));
        }
        endpoint
    }

    fn send(self, endpoint: sys::ucp_ep_h, header: &[u8], payload: &'static [u8]) {
        // SAFETY: as in `new`. The header's memory is never freed, so UCX reading it late finds wrong bytes and no worse.
        let request = unsafe {
            let mut params: sys::ucp_request_param_t = mem::zeroed();
            params.op_attr_mask = sys::ucp_op_attr_t::UCP_OP_ATTR_FIELD_FLAGS as u32;
            params.flags = COPY_HEADER;
            sys::ucp_am_send_nbx(
                endpoint,
                0,
                header.as_ptr().cast(),
                header.len() as _,
                payload.as_ptr().cast(),
                1,
                &params,
            )
        };
        assert!(request as isize > 0, "the send was meant to wait for the wire-up");
    }

    fn step(self) {
        // SAFETY: the worker is live.
        if unsafe { sys::ucp_worker_progress(self.0) } == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

unsafe extern "C" fn on_request(request: sys::ucp_conn_request_h, worker: *mut c_void) {
    // SAFETY: as in `Raw::new`. UCX allows an endpoint to be made in this callback.
    unsafe {
        let mut params: sys::ucp_ep_params_t = mem::zeroed();
        params.field_mask = sys::ucp_ep_params_field::UCP_EP_PARAM_FIELD_CONN_REQUEST.0.into();
        params.conn_request = request;
        check(sys::ucp_ep_create(worker.cast(), &params, &mut ptr::null_mut()));
    }
}

unsafe extern "C" fn on_message(
    _: *mut c_void,
    header: *const c_void,
    header_len: sys::size_t,
    data: *mut c_void,
    len: sys::size_t,
    _: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the messages are eager, so UCX lends both during the call.
    let intact = unsafe {
        is_intact(slice::from_raw_parts(header.cast(), header_len as _), slice::from_raw_parts(data.cast(), len as _))
    };
    VERDICTS.lock().unwrap().push(intact);
    sys::ucs_status_t::UCS_OK
}
