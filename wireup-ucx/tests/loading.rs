//! Loading UCX into a process that is already running. It happens once, so this test has a binary to itself.

#![allow(unsafe_code)]

use std::{fs, mem, ptr};

extern "C" fn own_handler(_: libc::c_int) {}

fn handler(signal: libc::c_int) -> libc::sighandler_t {
    // SAFETY: zeroes are valid for the struct, and the call only writes it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

#[test]
#[ignore = "needs UCX"]
fn ucx_is_loaded_on_first_use_and_leaves_the_programs_signal_handlers_alone() {
    let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libucp.so");
    let signals = [libc::SIGHUP, libc::SIGSEGV];
    let own = own_handler as *const () as libc::sighandler_t;
    for signal in signals {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(signal, own) };
    }
    assert!(!is_loaded());
    assert!(wireup_ucx::version().starts_with("1."));
    assert!(is_loaded());
    assert_eq!(signals.map(handler), [own; 2]);
}
