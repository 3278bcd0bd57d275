//! Cases on the caller's own memory (I15).

use wireup_core::{Buffer, Completion, EAGER_BYTES, ErrorKind, Payload, Tag, Transport};

use super::endpoints::{connect, endpoint, received, until};
use super::harness::pattern;

const TAG: Tag = Tag(3);
/// Over a link's first window and over it again, so that some pieces move while others wait.
const SIZES: [usize; 2] = [100_000, 1_500_000];

/// Owners come back whole, and a vectored message may be cut differently at its two ends.
pub fn the_callers_memory_carries_messages_and_comes_back<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut a, mut b) = (endpoint(factory), endpoint(factory));
    let (ab, ba) = connect(&mut a, &mut b);
    for len in [0, 8, EAGER_BYTES, EAGER_BYTES + 4, 700_000] {
        let bytes = pattern(len as u64, len);
        let cut = |at: [usize; 4]| (0..3).map(move |part| at[part]..at[part + 1]);
        let parts = cut([0, len / 3, len / 3, len]).map(|part| Payload::from_numbers(bytes[part].to_vec()));
        let rooms = cut([0, len / 7, len / 2, len + 9]).map(|part| Buffer::from_owner(vec![0u8; part.len()]));
        let sends = [Payload::from_numbers(bytes.clone()), Payload::vectored(parts)].map(|it| a.post_send(ab, TAG, it));
        let [scattered, whole] = [Buffer::vectored(rooms), Buffer::from_owner(vec![0u32; len / 4])]
            .map(|buffer| b.post_recv(ba, TAG, Some(buffer)))
            .map(|op| received([&mut b, &mut a], op).into_payload());

        let parts = scattered.into_parts();
        assert!(parts.iter().flat_map(|part| part.iter()).eq(&bytes), "{len} bytes");
        assert!(parts.into_iter().all(|part| part.into_owner::<Vec<u8>>().is_ok()));
        let numbers: Vec<u32> = whole.into_owner().unwrap();
        assert!(numbers.iter().flat_map(|number| number.to_ne_bytes()).eq(bytes.iter().copied()), "{len} bytes");
        for op in sends {
            let Completion::Sent(payload) = until("a send", [&mut a, &mut b], |[a, _]| a.take(op)) else { panic!() };
            assert!(payload.into_parts().into_iter().all(|part| part.into_owner::<Vec<u8>>().is_ok()));
        }
    }
}

/// At whatever step the sender freezes, the buffer comes back, and the next receive gets the message.
pub fn a_recalled_receive_needs_nothing_of_a_frozen_sender<T: Transport>(factory: &mut dyn FnMut() -> T) {
    for (len, steps) in SIZES.into_iter().flat_map(|len| (0..5).map(move |steps| (len, steps))) {
        let (mut a, mut b) = (endpoint(factory), endpoint(factory));
        let (ab, ba) = connect(&mut a, &mut b);
        a.post_send(ab, TAG, pattern(steps, len));
        let op = b.post_recv(ba, TAG, Some(Buffer::from_owner(vec![0u8; len])));
        (0..steps).for_each(|_| [&mut a, &mut b].into_iter().for_each(|end| end.poll()));
        b.recall(op);
        let Completion::RecvFailed(error, Some(buffer)) = until("the buffer", [&mut b], |[b]| b.take(op)) else {
            continue;
        };
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        let mut mine: Vec<u8> = buffer.into_owner().unwrap();
        mine.fill(0xee);
        let op = b.post_recv(ba, TAG, Some(Buffer::from_owner(vec![0u8; len])));
        assert!(**received([&mut b, &mut a], op).payload() == pattern(steps, len), "{len} bytes, {steps} steps");
        assert!(mine.iter().all(|&byte| byte == 0xee), "it was written to after it had come back");
    }
}

/// At whatever step the receiver freezes, the payload comes back, and is received as it was or not at all.
pub fn a_recalled_send_needs_nothing_of_a_frozen_receiver<T: Transport>(factory: &mut dyn FnMut() -> T) {
    for (len, steps) in SIZES.into_iter().flat_map(|len| (0..5).map(move |steps| (len, steps))) {
        let (mut a, mut b) = (endpoint(factory), endpoint(factory));
        let (ab, ba) = connect(&mut a, &mut b);
        let op = a.post_send(ab, TAG, Payload::from_numbers(pattern(steps, len)));
        let receive = b.post_recv(ba, TAG, Some(Buffer::from_owner(vec![0u8; len])));
        (0..steps).for_each(|_| [&mut b, &mut a].into_iter().for_each(|end| end.poll()));
        a.recall(op);
        let (expected, payload) = match until("the payload", [&mut a], |[a]| a.take(op)) {
            Completion::Sent(payload) => (pattern(steps, len), payload),
            Completion::SendFailed(error, payload) if error.kind() == ErrorKind::Cancelled => (vec![7], payload),
            other => panic!("a recalled send ended as {other:?}"),
        };
        let mut mine: Vec<u8> = payload.into_owner().unwrap();
        mine.fill(0xee);
        a.post_send(ab, TAG, vec![7]);
        assert!(**received([&mut b, &mut a], receive).payload() == expected, "{len} bytes, {steps} steps");
    }
}
