//! Cases about bulks and the buffers lent for them.

use wireup_core::{Payload, Transport};

use super::harness::{Pair, pattern};

fn largest_bulk<T: Transport>(pair: &Pair<T>) -> usize {
    pair.a.transport.info().capabilities.max_bulk_bytes.min(4 << 20)
}

/// Of any size and alignment, in any memory, although the sender drops its payload at once (I5).
pub fn bulks_arrive_in_the_lent_buffers<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, _) = Pair::linked(factory);
    let max = largest_bulk(&pair);
    let sizes =
        [1, 7, 1024, 4097, 65_537, max, max - 1, 3].into_iter().chain([20_000; 40]).map(|len| len.clamp(1, max));
    let bulks: Vec<_> = sizes.zip(0..).map(|(len, index)| (u64::MAX - index, len)).collect();
    for &(label, len) in &bulks {
        let payload = if label % 3 == 0 {
            let mut own = pair.a.transport.allocate(len).unwrap();
            own.copy_from_slice(&pattern(label, len));
            pair.b.log.places.insert(label, pair.b.transport.allocate(len).unwrap());
            Payload::from(own)
        } else {
            pair.b.expect(label, len);
            Payload::from([&[0], &pattern(label, len)[..]].concat()).slice(1..)
        };
        pair.send_bulk(ab, label, &payload);
    }
    pair.flush(ab);
    pair.until("the bulks", |p| p.b.log.filled.len() == bulks.len());
    for (label, len) in bulks {
        assert!(*pair.b.log.filled[&label] == pattern(label, len), "the bulk of {len} bytes is wrong");
    }
}

/// Both ends send both kinds at once, and the packets keep their order.
pub fn bulks_and_packets_share_a_link_both_ways<T: Transport>(factory: &mut dyn FnMut() -> T) {
    const COUNT: u64 = 24;
    let (mut pair, ab, ba) = Pair::linked(factory);
    let len = largest_bulk(&pair).min(100_003);
    for label in 0..COUNT {
        pair.a.expect(label, len);
        pair.b.expect(label, len);
    }
    let mut steps = [0, 0];
    pair.until("the traffic", |p| {
        for ((end, link), step) in [(&mut p.a, ab), (&mut p.b, ba)].into_iter().zip(&mut steps) {
            while *step < 2 * COUNT {
                let sent = match *step % 2 {
                    0 => end.transport.send_bulk(link, *step / 2, &pattern(*step / 2, len).into()),
                    _ => end.transport.send(link, &[&pattern(*step / 2, 300)]),
                };
                let Ok(()) = sent else { break };
                *step += 1;
            }
            end.transport.flush(link);
        }
        [(&p.a.log, ab), (&p.b.log, ba)]
            .iter()
            .all(|(log, link)| log.filled.len().min(log.packets(*link).len()) == COUNT as usize)
    });
    for (log, link) in [(&pair.a.log, ab), (&pair.b.log, ba)] {
        assert!(log.packets(link) == Vec::from_iter((0..COUNT).map(|seed| pattern(seed, 300))));
        assert!(log.filled.iter().all(|(&label, buffer)| **buffer == pattern(label, len)));
    }
}

/// The bulk is dropped, or the link is; and the transport goes on.
pub fn a_bulk_that_nobody_asked_for_is_not_stored<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    let len = largest_bulk(&pair).min(200_000);
    pair.send_bulk(ab, 9, &pattern(9, len).into());
    pair.a.transport.flush(ab);
    pair.until("the label", |p| p.b.log.declined == 1);
    pair.until("room", |p| p.a.log.closed.contains_key(&ab) || p.a.transport.send(ab, &[b"after"]).is_ok());
    pair.a.transport.flush(ab);
    pair.until("the next packet or the end", |p| p.b.log.packets(ba) == [b"after"] || p.b.log.closed.contains_key(&ba));
    let (ab, ba) = pair.link(None);
    pair.a.say(ab, b"alive");
    pair.until("a packet on a new link", |p| p.b.log.packets(ba) == [b"alive"]);
    assert_eq!((pair.b.log.declined, pair.b.log.filled.len()), (1, 0));
}

/// Whoever ends a link in mid-transfer, and however, each lent buffer comes back exactly once.
pub fn lent_buffers_come_back_when_a_link_ends<T: Transport>(factory: &mut dyn FnMut() -> T) {
    for ending in ["the receiver aborts", "the receiver closes", "the sender aborts"] {
        let (mut pair, ab, ba) = Pair::linked(factory);
        let len = largest_bulk(&pair);
        let payload = Payload::from(pattern(0, len));
        for label in 0..8 {
            pair.b.expect(label, len);
            let _ = pair.a.transport.send_bulk(ab, label, &payload);
        }
        pair.a.transport.flush(ab);
        pair.until("a transfer to begin", |p| !p.b.log.lent.is_empty() || !p.b.log.filled.is_empty());
        match ending {
            "the receiver aborts" => pair.b.abort(ba),
            "the receiver closes" => pair.b.close(ba),
            _ => pair.a.abort(ab),
        }
        pair.until(&format!("the buffers after {ending}"), |p| {
            p.b.log.lent.is_empty() && p.a.log.closed.len() + p.b.log.closed.len() == 1
        });
        let log = &pair.b.log;
        assert_eq!(log.places.len() + log.filled.len() + log.unfilled.len(), 8);
        assert!(log.filled.values().all(|buffer| **buffer == *payload), "a buffer is called filled, and is not");
    }
}
