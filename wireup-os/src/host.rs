//! Which machine, network stack and process this is.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use wireup_core::transport::Process;

use crate::interfaces;

/// This process, as every transport describes it.
pub fn process() -> Process {
    Process::new(&name(), std::process::id(), network_identity().as_bytes())
}

/// The same for two threads exactly when they share a network stack.
///
/// The files that `wireup status` reads hold this text, so its form has to stay.
pub fn network_identity() -> String {
    static BOOT: OnceLock<String> = OnceLock::new();
    let read = || fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|boot| BOOT.get_or_init(|| boot));
    match (BOOT.get().or_else(read), fs::metadata("/proc/thread-self/ns/net")) {
        (Some(boot), Ok(namespace)) => format!("{}/{}", boot.trim(), namespace.ino()),
        _ => identity_without_proc(),
    }
}

/// The name and the addresses are the best evidence there is of the machine.
fn identity_without_proc() -> String {
    let mut addresses: Vec<_> = interfaces::list().unwrap_or_default().iter().map(|address| address.ip).collect();
    addresses.sort();
    format!("{} {addresses:?}/{}", name(), namespace_cookie().unwrap_or(0))
}

/// The kernel's number for this thread's network namespace. It needs Linux 5.14.
fn namespace_cookie() -> Option<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let socket = UnixDatagram::unbound().ok()?;
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the socket is open, and the kernel writes at most `len` bytes, which is the size of `cookie`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut len)
    };
    (status == 0).then_some(cookie)
}

/// The host's name.
pub fn name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length given is within the buffer, and leaves its last zero alone.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// The machine's cores, including those that this process is not bound to.
pub fn online_cores() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.try_into().unwrap_or(1)
}

#[test]
#[ignore = "needs root"]
fn identity_follows_the_network_namespace_with_or_without_proc() {
    let identities = || [network_identity(), identity_without_proc()];
    let in_thread = |flags| {
        let thread = std::thread::spawn(move || {
            // SAFETY: the call takes no pointers, and changes only this thread.
            assert_eq!(unsafe { libc::unshare(flags) }, 0);
            identities()
        });
        thread.join().unwrap()
    };
    assert_eq!(in_thread(0), identities());
    assert!(in_thread(libc::CLONE_NEWNET).iter().zip(identities()).all(|(theirs, ours)| *theirs != ours));
}
