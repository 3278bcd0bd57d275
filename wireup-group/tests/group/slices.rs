//! The caller's own memory (I15). A rank in manual mode that makes no call stands for a frozen one.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use wireup_group::{ANY_RANK, Buffer, EAGER_BYTES, ErrorKind, Group, Payload, Rank, RawMemory, Tag};

use crate::support::*;

const LARGE: usize = 24 << 20;

fn numbers(seed: u32, len: usize) -> Vec<f32> {
    (0..len as u32).map(|at| (at ^ seed) as f32).collect()
}

/// Rank 1 moves only when it is called.
fn with_a_manual_peer() -> [Group; 2] {
    let groups = each(builders(2).0.into_iter().zip([false, true]), |(it, manual)| it.manual(manual).join().unwrap());
    each(&groups, |group| group.barrier().and_then(|()| group.connect(other(group))).unwrap());
    groups.try_into().unwrap()
}

#[test]
fn slices_of_every_size_go_round_a_ring() {
    ranks(3, |group| {
        let (me, next, previous) = (group.rank().0, (group.rank().0 + 1) % 3, (group.rank().0 + 2) % 3);
        for len in [0, 1, EAGER_BYTES / 4, EAGER_BYTES / 4 + 1, 700_001] {
            let mut incoming = vec![-1f32; len + 2];
            let got = group.send_recv((Rank(next), TAG, &numbers(me, len)), (ANY_RANK, TAG, &mut incoming)).unwrap();
            assert_eq!((got.source(), got.payload_bytes()), (Rank(previous), len * 4));
            assert!(incoming[..len] == numbers(previous, len) && incoming[len..] == [-1.0; 2], "{len} numbers");
        }
    });
}

#[test]
fn a_vectored_message_may_be_cut_differently_at_its_ends() {
    ranks(2, |group| {
        for len in [9, 300_000] {
            let all = numbers(5, len);
            if group.rank() == Rank(0) {
                group.send_vectored(Rank(1), TAG, &all.chunks(len / 7).collect::<Vec<_>>()).unwrap();
            } else {
                let mut into = vec![0f32; len];
                group.recv_vectored(Rank(0), TAG, &mut into.chunks_mut(len / 3 + 1).collect::<Vec<_>>()).unwrap();
                assert!(into == all);
            }
        }
    });
}

#[test]
fn owners_come_back_where_they_were() {
    ranks(2, |group| {
        for len in [3, 200_000] {
            let (mine, room) = (numbers(group.rank().0, len), vec![0f32; len]);
            let places = (mine.as_ptr(), room.as_ptr());
            let mut receive = group.post_recv(other(group), TAG, Buffer::from_owner(room));
            let sent = group.post_send(other(group), TAG, Payload::from_numbers(mine)).wait().unwrap();
            let mine: Vec<f32> = sent.into_owner().unwrap();
            let room: Vec<f32> = receive.wait().unwrap().into_payload().into_owner().unwrap();
            assert!((mine.as_ptr(), room.as_ptr()) == places && room == numbers(other(group).0, len));
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn raw_memory_is_received_into() {
    let [zero, one] = groups();
    let mut into = vec![0u8; 100_000];
    // SAFETY: `into` is not touched until the receive has given its result.
    let raw = unsafe { RawMemory::new(into.as_mut_ptr(), into.len()) };
    zero.send(Rank(1), TAG, &pattern(1, into.len())).unwrap();
    drop(one.post_recv(Rank(0), TAG, Buffer::from_owner(raw)).wait().unwrap());
    assert!(is_pattern(1, &into));
}

#[test]
fn a_slice_that_is_too_small_is_told_the_size_and_loses_nothing() {
    ranks(2, |group| {
        let (peer, mine) = (other(group), numbers(1, 50_000));
        let error = group.send_recv((peer, TAG, &mine), (peer, TAG, &mut [0u8; 5])).unwrap_err();

        assert_eq!((error.kind(), error.needed_bytes()), (ErrorKind::BufferTooSmall, Some(200_000)), "{error}");
        group.send_slice(peer, Tag(1), &[1u64, 2]).unwrap();
        assert_eq!(group.recv_slice(peer, Tag(1), &mut [0u64; 1]).unwrap_err().needed_bytes(), Some(16));
        assert_eq!(group.recv_slice(peer, Tag(1), &mut [0u64; 2]).unwrap().payload_bytes(), 16);
    });
}

#[test]
fn a_send_that_times_out_is_never_received() {
    let [zero, one] = with_a_manual_peer();
    let mut receive = one.post_recv(Rank(0), TAG, Buffer::zeroed(LARGE));
    for steps in 0..4 {
        let mut bytes = pattern(steps, LARGE);
        let mut send = zero.post_send(Rank(1), TAG, Payload::from_numbers(bytes.clone()));
        (0..steps).for_each(|_| one.progress(Duration::from_millis(2)));
        if let Ok(payload) = send.recall() {
            payload.into_owner::<Vec<u8>>().unwrap().fill(0);
            assert!(is_pattern(steps, receive.wait().unwrap().payload()));
            receive = one.post_recv(Rank(0), TAG, Buffer::zeroed(LARGE));
        }
        assert_blames(&zero.within(MOMENT).send_slice(Rank(1), TAG, &bytes).unwrap_err(), ErrorKind::TimedOut, "1");
        bytes.fill(0);
        (0..20).for_each(|_| one.progress(Duration::from_millis(2)));
    }
    zero.send(Rank(1), TAG, b"last").unwrap();
    assert_eq!(**receive.wait().unwrap().payload(), *b"last");
    each([zero, one], |group| group.close().unwrap());
}

#[test]
fn a_receive_that_times_out_half_way_is_not_written_to_again() {
    let [zero, one] = with_a_manual_peer();
    let mut send = one.post_send(Rank(0), TAG, pattern(3, LARGE));
    let mut first = vec![0u8; LARGE];
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| zero.within(MOMENT * 6).recv_slice(Rank(1), TAG, &mut first));
        while one.rails(Rank(0))[0].bytes_sent < 100_000 && !receiver.is_finished() {
            one.progress(Duration::ZERO);
        }
        assert_blames(&receiver.join().unwrap().unwrap_err(), ErrorKind::TimedOut, "1");
    });
    first.fill(0xee);
    let mut second = vec![0u8; LARGE];
    std::thread::scope(|scope| {
        scope.spawn(|| send.wait().unwrap());
        zero.recv_slice(Rank(1), TAG, &mut second).unwrap();
    });
    assert!(is_pattern(3, &second) && first.iter().all(|&byte| byte == 0xee));
    each([zero, one], |group| group.close().unwrap());
}

/// Its destructor uses the group, which would deadlock under the lock.
struct Owner(Vec<u8>, Arc<Group>, mpsc::Sender<()>);

impl AsMut<[u8]> for Owner {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.flush();
        self.2.send(()).unwrap();
    }
}

#[test]
fn a_dropped_receive_drops_its_owner_outside_the_lock_and_leaves_its_message() {
    ends(|| {
        let [zero, one] = groups().map(Arc::new);
        for (len, is_there) in [(8, false), (8, true), (LARGE, true)] {
            let (dropped, wait) = mpsc::channel();
            let send = || zero.send(Rank(1), TAG, &pattern(2, len)).unwrap();
            if is_there {
                send();
                one.probe(Rank(0), TAG).unwrap();
            }
            drop(one.post_recv(Rank(0), TAG, Buffer::from_owner(Owner(vec![0; len], one.clone(), dropped))));
            wait.recv().unwrap();
            if !is_there {
                send();
            }
            let message = one.recv(Rank(0), TAG).unwrap();
            assert!(message.payload().len() == len && is_pattern(2, message.payload()));
        }
    });
}

#[test]
fn small_messages_keep_their_order_however_they_are_received() {
    ranks(2, |group| {
        let (peer, mut rng) = (other(group), 1u64);
        for round in 0..300u64 {
            let len = |number: u64| if number.is_multiple_of(37) { 5000 } else { 1 };
            (round * 9..round * 9 + 9).for_each(|number| {
                group.send(peer, Tag(number % 2), &number.to_ne_bytes().repeat(len(number))).unwrap();
            });
            for number in round * 9..round * 9 + 9 {
                rng = rng.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let (tag, mut room) = (Tag(number % 2), vec![0u64; len(number)]);
                match rng >> 61 {
                    0 => room[0] = group.recv(ANY_RANK, tag).unwrap().payload()[0].into(),
                    1 => drop(group.probe(peer, tag).and_then(|_| group.recv_slice(peer, tag, &mut room)).unwrap()),
                    2 => {
                        drop(group.post_recv(peer, tag, None));
                        group.recv_slice(peer, tag, &mut room).unwrap();
                    }
                    _ => assert_eq!(group.recv_slice(peer, tag, &mut room).unwrap().payload_bytes(), 8 * len(number)),
                }
                assert_eq!(room[0] as u8, number as u8);
            }
        }
        assert_eq!(group.unmatched_bytes(), 0);
    });
}
