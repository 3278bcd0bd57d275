//! One copy: the receiver reads a bulk straight out of the sender's memory.
//!
//! The sender cannot wait for a receiver that may be frozen, so it takes its loans back by itself. It keeps a random
//! word, the *pledge*, and clears that before it lets go of a payload. The receiver reads the pledge after the payload,
//! in the same call. If it still stands, the payload was on offer all along, and the process was still the sender.

#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::process::Pid;
use wireup_core::Buffer;

/// The most loans that one call copies. The call and the pledge cost as much as 25 KiB do.
pub(crate) const MAX_BATCH: usize = 16;

/// Stands until it is dropped.
pub(crate) struct Pledge(Box<AtomicU64>);

impl Pledge {
    pub fn new() -> Option<Pledge> {
        wireup_os::random::number().ok().map(|number| Pledge(Box::new(AtomicU64::new(number | 1))))
    }

    /// A loan of `payload`, which has to outlive the answer to it, or else this pledge.
    pub fn lend(&self, label: u64, payload: &[u8]) -> Loan {
        Loan {
            label,
            len: payload.len() as u64,
            address: payload.as_ptr().expose_provenance() as u64,
            pledge_address: self.0.as_ptr().expose_provenance() as u64,
            pledge: self.0.load(Ordering::Relaxed),
        }
    }
}

impl Drop for Pledge {
    fn drop(&mut self) {
        self.0.store(0, Ordering::SeqCst);
        // Whoever sees a later write to a payload sees this one.
        fence(Ordering::SeqCst);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Loan {
    pub label: u64,
    pub len: u64,
    address: u64,
    pledge_address: u64,
    pledge: u64,
}

impl Loan {
    pub fn from_numbers([label, len, address, pledge_address, pledge]: [u64; 5]) -> Loan {
        Loan { label, len, address, pledge_address, pledge }
    }

    pub fn numbers(self) -> [u64; 5] {
        [self.label, self.len, self.address, self.pledge_address, self.pledge]
    }

    /// Whether one call can copy both.
    pub fn shares_pledge_with(&self, other: &Loan) -> bool {
        (self.pledge_address, self.pledge) == (other.pledge_address, other.pledge)
    }
}

/// Fills the places of loans that share a pledge from the memory of `lender`. After an error they hold anything.
pub(crate) fn copy(lender: Pid, loans: &mut [(Loan, Buffer)]) -> io::Result<()> {
    let (Some(&(first, _)), mut pledge) = (loans.first(), 0u64) else { return Ok(()) };
    let span = |base: *mut u8, len| libc::iovec { iov_base: base.cast(), iov_len: len };
    let afar = |address: u64| std::ptr::without_provenance_mut(address as usize);
    let (mut here, mut there) = ([span(afar(0), 0); MAX_BATCH + 1], [span(afar(0), 0); MAX_BATCH + 1]);
    let (count, mut len) = (loans.len(), 8);
    for (at, (loan, place)) in loans.iter_mut().enumerate() {
        (here[at], there[at]) = (span(place.as_mut_ptr(), place.len()), span(afar(loan.address), place.len()));
        len += place.len();
    }
    (here[count], there[count]) = (span((&raw mut pledge).cast(), 8), span(afar(first.pledge_address), 8));
    let (pid, spans) = (lender.as_raw_pid(), count as libc::c_ulong + 1);
    // SAFETY: the kernel writes only to `here`, which is the places and `pledge`, and checks the other addresses itself.
    let copied = unsafe { libc::process_vm_readv(pid, here.as_ptr(), spans, there.as_ptr(), spans, 0) };
    match usize::try_from(copied) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(copied) if copied == len && pledge == first.pledge => Ok(()),
        Ok(_) => Err(io::Error::other("the payload could not be read whole, or had been taken back")),
    }
}
