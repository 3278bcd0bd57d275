//! Sockets that a forked child does not inherit.
//!
//! Linux has no close-on-fork. A worker that outlived its killed rank would keep the rank's connections open and its
//! ports taken, so the child's fork handler puts a dummy in the place of each [`Unshared`] descriptor. The number stays
//! in use, because the child's copy of its owner may still close it. A bare `clone` runs no handler.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

/// A bit for each descriptor number. It is locked only during a [`Change`], so a child finds it unlocked.
static MARKED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
/// How many threads are in a [`Change`], plus [`FORK`] for each that is forking.
static BUSY: AtomicU64 = AtomicU64::new(0);
const FORK: u64 = 1 << 32;
/// Sleeping, unlike yielding, also lets a thread of lower priority finish.
const PAUSE: Duration = Duration::from_micros(50);

thread_local! {
    /// Whether this thread is in a [`Change`]. A signal's handler can fork in the middle of one.
    static IS_CHANGING: Cell<bool> = const { Cell::new(false) };
}

/// Keeps forks out while a descriptor and its mark disagree. Changes do not wait for each other.
struct Change {
    is_nested: bool,
}

impl Change {
    fn begin() -> Change {
        static REGISTER: Once = Once::new();
        // SAFETY: the handlers use only atomics and plain system calls.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        let is_nested = IS_CHANGING.get();
        let enter = |busy| (busy < FORK).then_some(busy + 1);
        while !is_nested && BUSY.fetch_update(Ordering::Acquire, Ordering::Relaxed, enter).is_err() {
            std::thread::sleep(PAUSE);
        }
        IS_CHANGING.set(true);
        Change { is_nested }
    }

    fn mark(&self, descriptor: BorrowedFd<'_>, is_marked: bool) {
        let number = descriptor.as_raw_fd() as usize;
        let mut marked = MARKED.lock().unwrap_or_else(PoisonError::into_inner);
        if marked.len() <= number / 64 {
            marked.resize(number / 64 + 1, 0);
        }
        let word = &mut marked[number / 64];
        *word = *word & !(1 << (number % 64)) | u64::from(is_marked) << (number % 64);
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        if !self.is_nested {
            IS_CHANGING.set(false);
            BUSY.fetch_sub(1, Ordering::Release);
        }
    }
}

extern "C" fn before_fork() {
    BUSY.fetch_add(FORK, Ordering::Relaxed);
    let has_others = || BUSY.load(Ordering::Acquire) % FORK > u64::from(IS_CHANGING.get());
    // The wait is bounded, since another thread's change may be waiting for a lock that this one holds.
    for _ in (0..100_000).take_while(|_| has_others()) {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn in_parent() {
    BUSY.fetch_sub(FORK, Ordering::Release);
}

/// It may do only what is allowed between fork and exec.
extern "C" fn in_child() {
    BUSY.store(IS_CHANGING.get().into(), Ordering::Relaxed);
    let Ok(mut marked) = MARKED.try_lock() else { return };
    let ones = |(index, &word): (usize, &u64)| {
        (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| (index * 64 + bit) as RawFd)
    };
    replace(marked.iter().enumerate().flat_map(ones));
    // The child may close these numbers wholesale and use them again, and then fork in its turn.
    marked.fill(0);
}

/// Makes each of `numbers`, which rise, a descriptor that leads nowhere.
fn replace(mut numbers: impl Iterator<Item = RawFd>) {
    let Some(first) = numbers.next() else { return };
    // SAFETY: the calls take no pointers. Each number belongs to an `Unshared`, and is open again when this returns.
    unsafe {
        let new_dummy = || libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        let is_full = || io::Error::last_os_error().raw_os_error() == Some(libc::EMFILE);
        let mut dummy = new_dummy();
        // With every number taken, one that is closed is the next to be given out, unless it is above the limit.
        if dummy < 0 && is_full() && libc::fcntl(first, libc::F_DUPFD_CLOEXEC, first) < 0 && is_full() {
            libc::close(first);
            dummy = new_dummy();
        }
        if dummy < 0 {
            return;
        }
        for number in numbers.chain([first]).filter(|&number| number != dummy) {
            libc::dup3(dummy, number, libc::O_CLOEXEC);
        }
        if dummy != first {
            libc::close(dummy);
        }
    }
}

/// The owner of a descriptor that, in a forked child, leads nowhere.
#[derive(Debug)]
pub struct Unshared<T: AsFd>(Option<T>);

impl<T: AsFd> Unshared<T> {
    /// Calls `open`, which must not block, so that no fork comes between that and the mark.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Unshared<T>, E> {
        without_forks(|| open().map(Unshared::from))
    }

    /// The same for `accept`, which also gives an address.
    pub fn accept<A>(accept: impl FnOnce() -> io::Result<(T, A)>) -> io::Result<(Unshared<T>, A)> {
        without_forks(|| accept().map(|(socket, address)| (socket.into(), address)))
    }

    /// Gives the descriptor an owner of another type.
    pub fn map<U: AsFd>(mut self, convert: impl FnOnce(T) -> U) -> Unshared<U> {
        let change = Change::begin();
        let owner = self.0.take().expect("it is taken only on the way out");
        change.mark(owner.as_fd(), false);
        convert(owner).into()
    }
}

/// Calls `work`, which must not block, while other threads' forks wait.
pub fn without_forks<R>(work: impl FnOnce() -> R) -> R {
    let _change = Change::begin();
    work()
}

/// For a descriptor that someone else has opened. Children that were forked before keep their copies.
impl<T: AsFd> From<T> for Unshared<T> {
    fn from(owner: T) -> Unshared<T> {
        Change::begin().mark(owner.as_fd(), true);
        Unshared(Some(owner))
    }
}

impl<T: AsFd> Deref for Unshared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only on the way out")
    }
}

/// For calls that want `&mut`. The owner must not be replaced through it.
impl<T: AsFd> DerefMut for Unshared<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is taken only on the way out")
    }
}

impl<T: AsFd> AsFd for Unshared<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        if let Some(owner) = self.0.take() {
            let change = Change::begin();
            change.mark(owner.as_fd(), false);
            drop(owner);
        }
    }
}
