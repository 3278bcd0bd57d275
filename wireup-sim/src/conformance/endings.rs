//! Cases about how links and dials end.

use wireup_core::Transport;
use wireup_core::transport::{LinkErrorKind, MAX_LOCATOR_BYTES};

use super::harness::{End, Pair, pattern};

/// The packets need no flush, and the peer sees the close after the last of them.
pub fn close_delivers_what_was_queued<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    for count in [0, 1, 100] {
        let (ab, ba) = pair.link(None);
        let sent: Vec<_> = (0..count).map(|seed| pattern(seed, 5000)).collect();
        sent.iter().for_each(|packet| pair.send(ab, &[packet]));
        pair.a.close(ab);
        pair.until("the close", |p| p.b.log.closed.contains_key(&ba));
        assert!(pair.b.log.packets(ba) == sent, "{} of {count} packets arrived", pair.b.log.packets(ba).len());
        assert_eq!(pair.b.log.closed[&ba].kind, LinkErrorKind::Reset);
    }
}

/// The last packets survive although the peer has sent, and goes on sending, what will never be read (I10).
pub fn close_delivers_despite_unread_packets<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    for count in [1, 1, 1, 60] {
        let (ab, ba) = pair.link(None);
        let sent: Vec<_> = (0..count).map(|seed| pattern(seed, 8000)).collect();
        sent.iter().for_each(|packet| pair.send(ab, &[packet]));
        pair.b.say(ba, b"unread");
        pair.a.close(ab);
        pair.until("the close", |p| {
            let _ = p.b.transport.send(ba, &[b"unread"]);
            p.b.transport.flush(ba);
            p.b.log.closed.contains_key(&ba)
        });
        assert!(pair.b.log.packets(ba) == sent, "{} of {count} packets arrived", pair.b.log.packets(ba).len());
    }
}

/// Whichever end aborts, the other sees the link close and the aborting end hears nothing more.
pub fn abort_is_seen_by_the_peer_alone<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (mut pair, ab, ba) = Pair::linked(factory);
    pair.b.say(ba, b"too late");
    pair.a.abort(ab);
    pair.until("the acceptor to see the abort", |p| p.b.log.closed.contains_key(&ba));
    let (ab, ba) = pair.link(None);
    pair.b.abort(ba);
    pair.until("the dialler to see the abort", |p| p.a.log.closed.contains_key(&ab));
    pair.idle();
    assert_eq!((pair.a.log.closed.len(), pair.b.log.closed.len(), pair.a.log.packets.len()), (1, 1, 0));
}

/// The two signs by which the protocol knows that a peer is dead.
pub fn a_dropped_peer_closes_its_links_and_refuses_dials<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let (Pair { mut a, b }, ab, _) = Pair::linked(factory);
    let locator = b.locator();
    drop(b);
    a.until("the link to close", |log| log.closed.contains_key(&ab));
    let error = match a.dial(None, &locator) {
        Err(error) => error,
        Ok(link) => {
            a.until("the dial to fail", |log| log.closed.contains_key(&link));
            a.log.closed[&link].clone()
        }
    };
    assert_eq!(error.kind, LinkErrorKind::Refused, "{error}");
}

/// And if the other end has accepted it, that end sees it close.
pub fn an_aborted_dial_reports_nothing<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut pair = Pair::new(factory);
    let aborted = pair.a.dial(None, &pair.b.locator()).unwrap();
    pair.a.abort(aborted);
    pair.idle();
    pair.until("the acceptor to let go", |p| p.b.log.accepted.len() == p.b.log.closed.len());
    assert!(pair.a.log.connected.is_empty() && pair.a.log.closed.is_empty());
}

/// Locators come from peers. None of these is well-formed, so none makes a transport send anything anywhere.
pub fn garbage_locators_fail_cleanly<T: Transport>(factory: &mut dyn FnMut() -> T) {
    let mut end = End::new(factory());
    let own = end.locator();
    let garbage = [vec![], vec![0], own[..1].to_vec(), vec![0xff; 3], vec![0xff; MAX_LOCATOR_BYTES], vec![0; 4096]];
    for locator in garbage {
        assert!(!end.transport.describe(&locator).contains(char::is_control));
        if let Ok(link) = end.dial(None, &locator) {
            end.until("a dial to garbage to fail", |log| log.closed.contains_key(&link));
        }
    }
    assert!(end.log.connected.is_empty());
}
