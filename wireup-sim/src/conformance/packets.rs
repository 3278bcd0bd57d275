//! Cases about links and packets.

use std::time::Instant;

use wireup_core::Transport;
use wireup_core::transport::{MAX_LOCATOR_BYTES, MAX_NICS, MIN_PACKET_BYTES};

use super::harness::{DEADLINE, Pair, pattern};

/// `info`, `now`, `entropy` and `allocate` keep their promises.
pub fn it_describes_itself_within_the_limits<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut transport, other) = (factory(), factory());
    let (info, before) = (transport.info().clone(), transport.now());
    assert!((1..=MAX_NICS).contains(&info.nics.len()));
    for nic in &info.nics {
        assert!((1..=MAX_LOCATOR_BYTES).contains(&nic.locator.len()), "{nic:?}");
        assert!(!nic.name.is_empty() && !transport.describe(&nic.locator).is_empty(), "{nic:?}");
    }
    assert!(info.capabilities.max_packet_bytes >= MIN_PACKET_BYTES && info.capabilities.max_bulk_bytes > 0);
    assert_eq!((info.name, info.process.network), (other.info().name, other.info().process.network));
    assert_ne!(info.nics[0].locator, other.info().nics[0].locator);
    assert_ne!(transport.entropy().unwrap(), transport.entropy().unwrap());
    assert!(*transport.allocate(5000).unwrap() == [0; 5000]);
    assert!(transport.now() >= before);
    assert_eq!(*transport.info(), info);
}

/// From one byte to the limit, however they are cut into parts.
pub fn packets_of_every_size_arrive_whole_and_in_order<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    let max = pair.a.transport.info().capabilities.max_packet_bytes;
    let edges = (8..max.ilog2()).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let sizes = (1..=255).chain(edges).chain([max, 1, max - 1, max, max, 2]);
    let sent: Vec<_> = sizes.zip(0..).map(|(len, seed)| pattern(seed, len)).collect();
    // The second time, every other one is sent and flushed by one call.
    let sent = [&sent[..], &sent].concat();
    for (number, packet) in sent.iter().enumerate() {
        let (head, tail) = packet.split_at(packet.len() / 3);
        let is_one_call = number >= sent.len() / 2 && number % 2 == 0;
        if !is_one_call || pair.a.transport.send_flushed(ab, head, tail).is_err() {
            pair.send(ab, &[head, &[], tail]);
        }
    }
    pair.flush(ab);
    pair.until("the packets", |p| p.b.log.packets(ba).len() >= sent.len());
    assert!(pair.b.log.packets(ba) == sent, "packets were changed, repeated or reordered");
}

/// A link can carry packets as soon as it is reported, whichever end hears of it first.
pub fn the_acceptor_may_speak_first<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    let ab = pair.a.dial(None, &pair.b.locator()).unwrap();
    pair.until("the dial", |p| !p.b.log.accepted.is_empty());
    pair.b.say(pair.b.log.accepted[0], b"first");
    pair.until("the packet", |p| !p.a.log.packets(ab).is_empty());
    assert_eq!(pair.a.log.packets(ab), [b"first"]);
}

/// Links dialled all at once each carry their own packets, and ending some touches no other.
pub fn links_are_independent_and_ids_are_not_reused<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    let links: Vec<_> = (0..8).map(|_| pair.a.dial(None, &pair.b.locator()).unwrap()).collect();
    pair.until("the links", |p| p.a.log.connected.len() == 8 && p.b.log.accepted.len() == 8);
    let (ended, kept) = links.split_at(4);
    ended.iter().for_each(|&link| pair.a.abort(link));
    pair.until("four links to close", |p| p.b.log.closed.len() == 4);
    let mut live = kept.to_vec();
    live.extend((0..4).map(|_| pair.link(None).0));
    for &link in ended {
        let _ = pair.a.transport.send(link, &[b"stale"]);
        pair.a.transport.flush(link);
        pair.a.transport.close(link);
        pair.a.transport.abort(link);
    }
    live.iter().for_each(|&link| pair.a.say(link, &link.0.to_le_bytes()));
    pair.until("a packet on each link", |p| p.b.log.packets.len() == live.len());
    for (link, packets) in pair.b.log.packets.clone() {
        assert_eq!(packets.len(), 1);
        pair.b.say(link, &packets[0]);
    }
    pair.until("the echoes", |p| p.a.log.packets.len() == live.len());
    for link in live {
        assert_eq!(pair.a.log.packets(link), [link.0.to_le_bytes()]);
    }
}

/// A peer that does not poll makes the link `Full` within a bound; then `writable` comes, and nothing is lost.
pub fn a_full_link_pushes_back_and_recovers<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    let mut count = 0;
    while pair.a.transport.send(ab, &[&pattern(count, MIN_PACKET_BYTES)]).is_ok() {
        count += 1;
        assert!(count as usize * MIN_PACKET_BYTES < 128 << 20, "128 MiB were queued for a peer that takes nothing");
        pair.a.transport.flush(ab);
        pair.a.poll();
    }
    assert!(count > 0, "a link with nothing queued was full");
    pair.a.log.writable.clear();
    pair.until("`writable`", |p| p.a.log.writable.contains(&ab));
    pair.send(ab, &[&pattern(count, MIN_PACKET_BYTES)]);
    pair.flush(ab);
    pair.until("the packets", |p| p.b.log.packets(ba).len() as u64 > count);
    for (packet, seed) in pair.b.log.packets(ba).iter().zip(0..) {
        assert!(*packet == pattern(seed, MIN_PACKET_BYTES), "packet {seed} is wrong");
    }
}

/// Once `flush` has said true, the sender may stop polling for good (I2). The first packet of a link is the hard one.
pub fn a_flushed_packet_needs_no_more_polling<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    let max = pair.a.transport.info().capabilities.max_packet_bytes;
    for (count, len) in [(1, 100), (1, max), (200, 1000), (12, max)] {
        let (ab, ba) = pair.link(None);
        let sent: Vec<_> = (0..count).map(|seed| pattern(seed, len)).collect();
        sent.iter().for_each(|packet| pair.send(ab, &[packet]));
        pair.flush(ab);
        pair.b.until("packets whose sender no longer polls", |log| log.packets(ba).len() >= sent.len());
        assert!(pair.b.log.packets(ba) == sent);
    }
}

/// `poll_link` alone carries a ping-pong.
pub fn polling_one_link_delivers_its_packets<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    let start = Instant::now();
    for round in 0..20u8 {
        pair.send(ab, &[&[round]]);
        pair.flush(ab);
        while pair.b.log.packets(ba).len() <= round.into() {
            assert!(start.elapsed() < DEADLINE, "`poll_link` did not deliver packet {round}");
            pair.b.transport.poll_link(ba, &mut pair.b.log);
            std::thread::yield_now();
        }
    }
    assert_eq!(pair.b.log.packets(ba).concat(), Vec::from_iter(0..20));
}
