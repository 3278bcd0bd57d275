//! The process's allowance of locked memory, which every registration draws on.
//!
//! Links must have their slots; everything else only makes things faster, and leaves room for more links.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// What all the transports of this process have registered.
static LOCKED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What a registration is for, which decides how much of the limit it may bring into use.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    /// A link cannot be made without it. The kernel alone decides.
    Link,
    /// One transfer, which is copied otherwise. Up to three quarters.
    Transfer,
    /// Speed, for a long time. Up to half.
    Lasting,
}

/// A share of the allowance, given back on drop.
pub(crate) struct Charge(usize);

impl Drop for Charge {
    fn drop(&mut self) {
        LOCKED_BYTES.fetch_sub(self.0, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    limit_bytes: usize,
}

fn limit_bytes() -> Option<usize> {
    getrlimit(Resource::Memlock).current.and_then(|bytes| bytes.try_into().ok())
}

/// The kernel asks for `CAP_IPC_LOCK` in the first user namespace. Root in a rootless container has it only in its own.
fn is_exempt() -> bool {
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && std::fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() == FIRST_USER_NAMESPACE)
}

impl Allowance {
    pub(crate) fn of_this_process() -> Allowance {
        Allowance { limit_bytes: limit_bytes().filter(|_| !is_exempt()).unwrap_or(usize::MAX) }
    }

    pub(crate) fn charge(self, len: usize, purpose: Use) -> Option<Charge> {
        let ceiling = match purpose {
            Use::Link => usize::MAX,
            Use::Transfer => self.limit_bytes / 4 * 3,
            Use::Lasting => self.limit_bytes / 2,
        };
        // Whole pages are locked, and the range may start anywhere in one.
        let page = rustix::param::page_size();
        let bytes = len.checked_next_multiple_of(page)?.checked_add(page)?;
        let add = |locked: usize| locked.checked_add(bytes).filter(|&total| total <= ceiling);
        LOCKED_BYTES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().map(|_| Charge(bytes))
    }
}

/// Whether `error` is how a device says that the limit has been reached.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
}

/// The limit, the need and the remedy, after `more_bytes` could not be locked.
pub(crate) fn explain_shortage(more_bytes: usize, link_bytes: usize) -> String {
    let Some(limit) = limit_bytes() else {
        return "the locked-memory limit (ulimit -l) is unlimited, so the device or the machine is out of memory"
            .into();
    };
    format!(
        "the locked-memory limit (ulimit -l) is {} KiB, and this process needs at least {} KiB, then {} KiB for each \
         further link; raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, LimitMEMLOCK in the \
         launcher's systemd unit, or `--ulimit memlock=-1` for a container",
        limit >> 10,
        (LOCKED_BYTES.load(Ordering::Relaxed) + more_bytes) >> 10,
        link_bytes >> 10,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs user namespaces"]
    fn root_in_a_user_namespace_is_held_to_the_limit() {
        if std::env::var_os("WIREUP_TEST_INSIDE").is_some() {
            assert!(capabilities(None).unwrap().effective.contains(CapabilitySet::IPC_LOCK));
            return assert_eq!(Allowance::of_this_process().limit_bytes, 64 << 10);
        }
        let mut inside = std::process::Command::new("prlimit");
        inside.args(["--memlock=65536", "unshare", "--map-root-user"]).arg(std::env::current_exe().unwrap());
        let output =
            inside.args(["--ignored", "root_in_a_user_namespace"]).env("WIREUP_TEST_INSIDE", "1").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }

    #[test]
    fn optional_uses_leave_room_for_links() {
        let allowance = Allowance { limit_bytes: 8 << 20 };
        let lasting = allowance.charge(3 << 20, Use::Lasting).unwrap();
        assert!(allowance.charge(2 << 20, Use::Lasting).is_none());
        let transfer = allowance.charge(2 << 20, Use::Transfer).unwrap();
        assert!(allowance.charge(1 << 20, Use::Transfer).is_none());
        assert!(allowance.charge(2 << 20, Use::Link).is_some());
        drop((lasting, transfer));
        assert!(allowance.charge(5 << 20, Use::Transfer).is_some());
        assert!(allowance.charge(usize::MAX, Use::Link).is_none());
    }
}
