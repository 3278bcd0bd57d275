//! Bare links within one process.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use wireup_core::transport::LinkErrorKind;
use wireup_core::{Payload, Transport};

use crate::support::*;

const LARGE: usize = 1 << 20;

#[test]
fn a_link_gets_rings_as_it_gets_busy_and_leaves_none_behind() {
    let (_turn, mut ends) = (take_turn(), friends());
    assert_eq!((&*ends[0].detail(), segments().len()), ("out by the socket, in by the socket", 0));
    chat(&mut ends, 8);
    assert_eq!((&*ends[0].detail(), segments().len()), ("out by a ring of 16 KiB, in by a ring of 16 KiB", 4));
    chat(&mut ends, 30_000);
    assert_eq!((&*ends[0].detail(), segments().len()), ("out by a ring of 260 KiB, in by a ring of 260 KiB", 4));
    drop(ends);
    assert_eq!(segments(), []);
}

#[test]
fn the_rings_of_many_busy_links_stay_within_their_bound_in_both_directions() {
    let (_turn, mut hub) = (take_turn(), End::new());
    let mut spokes: Vec<_> = (0..127).map(|_| End::new()).collect();
    for (count, spoke) in (1..).zip(&mut spokes) {
        spoke.transport.dial(None, &hub.locator()).unwrap();
        until(|| spoke.poll().links.len() == 1 && hub.poll().links.len() == count);
        let link = hub.log.links[count - 1];
        spoke.transport.proven(spoke.link());
        hub.transport.proven(link);
        for _ in 0..6 {
            let due = [&hub, spoke].map(|end| end.log.packets + 1);
            spoke.say(&[1; 60_000]);
            hub.transport.send(link, &[&[1; 60_000]]).unwrap();
            hub.transport.flush(link);
            until(|| [hub.poll().packets, spoke.poll().packets] == due);
        }
        assert!(!spoke.detail().contains("socket"), "{}", spoke.detail());
    }
    // Both ends map each ring, and there is one for each direction.
    let bytes = segments().iter().map(|range| range.end - range.start).sum::<u64>() / 4;
    assert!((3 << 20..5 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn no_memory_is_shared_with_an_end_that_has_not_been_proven() {
    let (_turn, mut ends) = (take_turn(), strangers());
    ends[0].transport.proven(ends[0].link());
    chat(&mut ends, 30_000);
    assert!(ends.iter().all(|end| end.detail() == "out by the socket, in by the socket"));
    assert_eq!(segments(), []);
}

#[test]
fn a_busy_ring_needs_no_system_call() {
    let (_turn, mut ends) = (take_turn(), friends());
    chat(&mut ends, 8);
    let calls = [libc::SYS_sendmsg, libc::SYS_sendto, libc::SYS_recvmsg, libc::SYS_recvfrom, libc::SYS_epoll_pwait];
    let spin = |end: &mut End| end.transport.poll_link(end.link(), &mut end.log);
    ends.iter_mut().for_each(spin);
    without(&calls, libc::SECCOMP_RET_KILL_PROCESS, || {
        for turn in 0..2000 {
            ends[turn % 2].say(b"ping");
            spin(&mut ends[1 - turn % 2]);
        }
    });
    assert_eq!(ends.map(|end| end.log.packets), [1040; 2]);
}

#[test]
fn a_ring_that_has_fallen_quiet_still_wakes_its_reader() {
    let (_turn, mut ends) = (take_turn(), friends());
    chat(&mut ends, 8);
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(25));
        ends[1].poll();
    }
    chat(&mut ends, 8);
}

fn send_bulks([a, b]: &mut [End; 2]) {
    // The small ones are copied several to a call.
    let payloads: Vec<_> = (40_000..40_020).chain([LARGE; 3]).map(|len| Payload::from(pattern(len))).collect();
    (0..).zip(&payloads).for_each(|(label, payload)| a.transport.send_bulk(a.link(), label, payload).unwrap());
    a.transport.flush(a.link());
    until(|| a.poll().closed.is_none() && b.poll().filled.len() == payloads.len());
    b.log.filled.sort_by_key(|buffer| buffer.len());
    assert!(b.log.filled.iter().zip(&payloads).all(|(buffer, payload)| **buffer == **payload) && b.log.unfilled == 0);
}

#[test]
fn loans_that_are_copied_together_each_reach_their_own_place() {
    let (_turn, mut ends) = (take_turn(), friends());
    send_bulks(&mut ends);
    assert!(!ends[1].detail().contains("two copies"), "{}", ends[1].detail());
}

#[test]
fn a_large_bulk_is_taken_while_its_sender_does_nothing() {
    let (_turn, [mut a, mut b]) = (take_turn(), friends());
    a.transport.send_bulk(a.link(), 0, &pattern(LARGE).into()).unwrap();
    a.transport.flush(a.link());
    until(|| b.poll().filled.len() == 1);
    assert!(*b.log.filled[0] == pattern(LARGE));
}

#[test]
fn bulks_take_two_copies_where_the_kernel_refuses_one() {
    let (_turn, mut ends) = (take_turn(), friends());
    without(&[libc::SYS_process_vm_readv], REFUSE, || send_bulks(&mut ends));
    assert!(ends[1].detail().contains("two copies: process_vm_readv: Operation not permitted"), "{}", ends[1].detail());
}

#[test]
fn a_link_goes_on_over_its_socket_where_no_ring_can_be_made_or_mapped() {
    for (call, name) in [(libc::SYS_memfd_create, "memfd_create"), (libc::SYS_fstatfs, "fstatfs")] {
        let (_turn, mut ends) = (take_turn(), friends());
        without(&[call, libc::SYS_process_vm_readv], REFUSE, || {
            chat(&mut ends, 30_000);
            send_bulks(&mut ends);
        });
        assert!(ends[0].detail().starts_with(&format!("out by the socket, in by the socket; no new ring: {name}")));
    }
}

/// Memory that outlives its loan, and says when that has ended.
struct Lent(&'static [u8], Arc<AtomicBool>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.store(true, Relaxed);
    }
}

#[test]
fn an_end_takes_its_loans_back_at_once_and_nothing_read_later_is_delivered() {
    static MEMORY: [u8; LARGE] = [0; LARGE];
    for end in [Transport::abort, Transport::close] {
        let (_turn, [mut a, mut b], is_back) = (take_turn(), friends(), Arc::new(AtomicBool::new(false)));
        let link = a.link();
        a.transport.send_bulk(link, 0, &Payload::from_owner(Lent(&MEMORY, is_back.clone()))).unwrap();
        a.say(b"after the loan");
        assert!(!is_back.load(Relaxed));
        end(&mut a.transport, link);
        assert!(is_back.load(Relaxed));
        until(|| b.poll().closed.is_some());
        assert_eq!((b.log.filled.len(), b.log.unfilled, b.log.packets), (0, 1, 1));
    }
}

#[test]
fn a_segment_that_is_overwritten_ends_its_link_with_an_error() {
    let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
    for seed in 0..50 {
        let (_turn, mut ends, mut rng) = (take_turn(), friends(), fastrand::Rng::with_seed(seed));
        chat(&mut ends, [8, 30_000][seed as usize % 2]);
        ends.iter_mut().for_each(|end| end.say(b"unread"));
        for range in segments() {
            let byte = |_| [0, u8::MAX, rng.u8(..)][(seed as usize / 2).min(2)];
            memory.write_all_at(&range.clone().map(byte).collect::<Vec<_>>(), range.start).unwrap();
        }
        until(|| {
            ends.iter_mut().for_each(|end| end.say(b"more"));
            ends.each_mut().map(|end| end.poll().closed.is_some()) == [true; 2]
        });
        let errors = ends.map(|end| end.log.closed.unwrap());
        assert!(
            errors.iter().any(|it| it.kind == LinkErrorKind::Malformed && it.detail.contains("corrupt")),
            "{errors:?}"
        );
    }
}

#[test]
fn a_dial_waits_for_room_in_the_listeners_queue() {
    let (_turn, mut end) = (take_turn(), End::new());
    let locator = [&b"shm"[..], &fastrand::u64(..).to_be_bytes()].concat();
    let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    let name = end.transport.describe(&locator);
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(&name.as_bytes()[1..]).unwrap()).unwrap();
    net::listen(&listener, 0).unwrap();
    (0..2).for_each(|_| _ = end.transport.dial(None, &locator).unwrap());
    assert_eq!(end.poll().links.len(), 1);
    assert!(end.transport.prepare_wait().is_some());
    let _first = net::accept(&listener).unwrap();
    until(|| end.poll().links.len() == 2);
}
