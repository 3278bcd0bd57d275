//! The memory of a ring: a sealed memfd, mapped by both ends.
//!
//! The other process may write anywhere in it at any time. So it is reached only through atomics and copies, and what
//! has been copied out is treated as bytes from a network are.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use wireup_os::fork::Origin;
use wireup_os::unshared::{Unshared, without_forks};

use crate::ring::{LINE_BYTES, Memory};

/// The sizes that a segment may have.
pub(crate) const MIN_BYTES: usize = 16 << 10;
const MAX_BYTES: usize = 4 << 20;
/// With these, nobody can take a page away from under a mapping.
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

pub(crate) struct Segment {
    start: NonNull<u8>,
    len: usize,
    owner: Origin,
}

// SAFETY: the mapping belongs to the process, and is only reached through atomics and copies.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

fn failed(call: &'static str) -> impl Fn(rustix::io::Errno) -> io::Error {
    move |errno| {
        let error = io::Error::from(errno);
        let cause = wireup_os::errors::descriptor_shortage(&error).unwrap_or_else(|| error.to_string());
        io::Error::new(error.kind(), format!("{call}: {cause}"))
    }
}

impl Segment {
    /// `len` zero bytes, and the descriptor by which another process can map them.
    pub fn create(len: usize) -> io::Result<(Segment, Unshared<OwnedFd>)> {
        // Going over that limit raises a signal, which kills.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
            return Err(io::Error::other(format!("the limit on file sizes (`ulimit -f`) is under {len} bytes")));
        }
        let file = Unshared::open(|| fs::memfd_create("wireup", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))
            .map_err(failed("memfd_create"))?;
        // A page that could not be had at its first use would raise a signal too.
        fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64).map_err(failed("fallocate"))?;
        fs::fcntl_add_seals(&file, SEALS).map_err(failed("sealing a memfd"))?;
        Ok((Segment::map(file.as_fd(), len)?, file))
    }

    /// Maps what a peer has sent, unless touching it could raise a signal or block.
    pub fn adopt(file: BorrowedFd<'_>) -> io::Result<Segment> {
        let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS));
        if !is_sealed || fs::fstatfs(file).map_err(failed("fstatfs"))?.f_type as u64 != libc::TMPFS_MAGIC as u64 {
            return Err(io::Error::other("the peer's segment is not a sealed memfd"));
        }
        match usize::try_from(fs::fstat(file).map_err(failed("fstat"))?.st_size) {
            Ok(len @ MIN_BYTES..=MAX_BYTES) if len.is_multiple_of(LINE_BYTES) => Segment::map(file, len),
            _ => Err(io::Error::other("the peer's segment is of a size that no ring has")),
        }
    }

    fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Segment> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        without_forks(|| {
            // SAFETY: the kernel chooses the place, so nothing is replaced.
            let start = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, file, 0) }.map_err(failed("mmap"))?;
            let segment = NonNull::new(start.cast()).map(|start| Segment { start, len, owner: Origin::here() });
            // SAFETY: the range is the new mapping, and the advice leaves its contents alone.
            unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }.map_err(failed("madvise"))?;
            segment.ok_or_else(|| io::Error::other("mmap gave address zero"))
        })
    }

    #[inline]
    fn place(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at, "a ring stays within its segment");
        // SAFETY: the offset is within the mapping.
        unsafe { self.start.as_ptr().add(at) }
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is within the mapping, which outlives the borrow, and aligned as the mapping is. An atomic
        // is the one type that others may change under a reference.
        unsafe { AtomicU64::from_ptr(self.place(at & !7, 8).cast()) }
    }
}

impl Memory for Segment {
    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline]
    fn store(&self, at: usize, word: u64, order: Ordering) {
        self.word(at).store(word, order);
    }

    #[inline]
    fn read(&self, at: usize, into: &mut [u8]) {
        // SAFETY: the range is within the mapping, of which `into` is no part. A peer that writes there meanwhile
        // changes only which bytes the copy holds.
        unsafe { ptr::copy_nonoverlapping(self.place(at, into.len()), into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as for `read`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.place(at, bytes.len()), bytes.len()) }
    }

    #[inline]
    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A forked child never had the mapping, and may have something else in its place.
        if !self.owner.is_another_process() {
            // SAFETY: the range is this segment's mapping, and nothing borrows from it any more.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

#[test]
fn only_a_sealed_memfd_of_a_fit_size_is_adopted() {
    let adopts = |len: usize, seals| {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, len as u64).and_then(|()| fs::fcntl_add_seals(&file, seals)).unwrap();
        Segment::adopt(file.as_fd()).is_ok()
    };
    assert!(adopts(MIN_BYTES, SEALS) && adopts(MAX_BYTES, SEALS));
    assert!(!adopts(MIN_BYTES, SEALS.difference(SealFlags::SHRINK)) && !adopts(MIN_BYTES, SEALS | SealFlags::WRITE));
    assert!([0, MIN_BYTES - 64, MIN_BYTES + 8, MAX_BYTES + 64].into_iter().all(|len| !adopts(len, SEALS)));
    assert!(Segment::adopt(std::fs::File::open("/dev/null").unwrap().as_fd()).is_err());
}
