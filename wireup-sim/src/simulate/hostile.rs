//! A rank that has joined, and then sends anything at all. It serves the fuzzer and the property tests.

use std::time::Duration;

use wireup_core::internal::{Lane, Topic};
use wireup_core::transport::LinkId;
use wireup_core::{Buffer, Payload, Rank, Tag, Transport};

use super::stage::{run, start};

/// Has rank 1 of a job send `input`, cut into packets and bulks, to rank 0, which has sends and receives under way.
///
/// # Panics
/// If rank 0 panics, spins, exceeds its budget, cannot close, or does not give its buffers back.
pub fn hostile_peer(input: &[u8]) {
    const BUDGET: usize = 256 << 10;
    let (network, mut jobs) = start::<2>(|config| {
        (config.endpoint.budget_bytes, config.endpoint.max_message_bytes) = (BUDGET, 1 << 20);
        config.endpoint.timeout = Duration::from_secs(5);
    });
    let [victim, peer] = &mut jobs;
    let ops = [
        victim.post_send(Topic::new(Lane::User, Tag(0)), Rank(1), &[], vec![0; 50_000].into()),
        victim.post_recv(Topic::new(Lane::User, Tag(0)), Some(Rank(1)), None, None),
        victim.post_recv(Topic::new(Lane::User, Tag(1)), None, Some(Buffer::zeroed(100)), None),
    ];

    // Each piece is a byte that says what it is, a length, and that many bytes. The stream starts empty.
    let (links, mut rest, mut offset) = (network.borrow().open_links(1), input, 0u64);
    while let [kind, len, tail @ ..] = rest {
        let bytes;
        (bytes, rest) = tail.split_at(tail.len().min((*len).into()));
        let (link, transport): (LinkId, _) = (links[usize::from(kind >> 2) % links.len()], peer.control_mut());
        let _ = match kind & 3 {
            0 => transport.send(link, &[bytes]),
            1 => transport.send_bulk(link, u64::from(kind >> 4), &Payload::copy_from_slice(bytes)),
            // A record with a sound length in a sound frame, so that the input reaches past those checks.
            _ => {
                let record = [&(bytes.len() as u32 + 4).to_le_bytes()[..], bytes].concat();
                offset += record.len() as u64;
                transport.send(link, &[&[4], &[0; 8], &(offset - record.len() as u64).to_le_bytes(), &record])
            }
        };
        while !transport.flush(link) {}
        run(&network, std::slice::from_mut(victim), Duration::from_millis(1));
        assert!(victim.unmatched_bytes() <= BUDGET);
    }
    victim.close();
    run(&network, std::slice::from_mut(victim), Duration::from_secs(7));
    assert!(victim.poll_close().is_some(), "close did not finish");
    assert!(ops.iter().all(|&op| victim.take(op).is_some()), "an operation never completed");
}
