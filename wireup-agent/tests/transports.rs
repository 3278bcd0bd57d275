//! The suite on every transport that needs no device, and the limits.

#[macro_use]
mod suite;

use suite::{PATIENCE, loopback, meet};
use wireup_agent::*;

fn encrypted() -> Builder {
    loopback().shared_memory(false).secret(Secret::new("sixteen bytes or more")).encryption(true)
}

suite!(tcp: loopback().shared_memory(false));
suite!(shared_memory: loopback());
suite!(tcp_encrypted: encrypted());
#[cfg(any(feature = "ucx", feature = "ucx-system"))]
suite!(#[ignore = "needs UCX, in a network namespace"] ucx: loopback().shared_memory(false).transport(TransportKind::Ucx));

#[test]
fn agents_that_differ_in_encryption_or_secret_are_told_so() {
    let plain = || encrypted().encryption(false);
    for (from, to, reason) in [
        (encrypted(), plain(), "the dialler has WIREUP_ENCRYPTION=on, and the listener has it off"),
        (plain(), encrypted(), "the listener has WIREUP_ENCRYPTION=on, and the dialler has it off"),
        (encrypted(), encrypted().secret(Secret::new("another secret that is long")), "the secrets differ"),
    ] {
        let [from, to] = [from, to].map(|builder| builder.on_warning(|_| {}).build().unwrap());
        let error = meet(&from, &to, []).0.notify(b"").unwrap().wait_timeout(PATIENCE).unwrap_err();
        assert!(error.kind() == ErrorKind::Refused && error.message().contains(reason), "{error:?}");
    }
}

#[test]
fn notifications_keep_their_order_and_one_too_many_is_refused() {
    let (initiator, target) = (loopback().build().unwrap(), loopback().build().unwrap());
    let remote = meet(&initiator, &target, []).0;
    let transfers: Vec<_> = (0..=16_384u32).map(|number| remote.notify(&number.to_le_bytes()).unwrap()).collect();
    let error = transfers[16_384].wait_timeout(PATIENCE).unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && error.message().contains("notifications"), "{error}");
    for number in 0..16_384u32 {
        assert_eq!(target.wait_notification(PATIENCE).unwrap().unwrap().bytes, number.to_le_bytes());
    }
    remote.notify(&[0; MAX_NOTIFICATION_BYTES]).unwrap().wait_timeout(PATIENCE).unwrap();
    assert_eq!(remote.notify(&[0; MAX_NOTIFICATION_BYTES + 1]).unwrap_err().kind(), ErrorKind::TooLarge);
}

#[test]
fn the_longest_lists_move_both_ways_at_once() {
    let (initiator, target) = (loopback().build().unwrap(), loopback().build().unwrap());
    let ours = initiator.register([vec![1u8; MAX_BLOCKS], vec![2; MAX_BLOCKS]].concat(), Access::Local).unwrap();
    let theirs = target.register([vec![3u8; MAX_BLOCKS], vec![4; MAX_BLOCKS]].concat(), Access::ReadWrite).unwrap();
    let (remote, [far]) = meet(&initiator, &target, [&theirs]);
    let list = |direction, range: std::ops::Range<usize>| {
        remote.prepare(direction, range.map(|at| Block::new(ours.at(at), far.at(at), 1)))
    };
    assert_eq!(list(Direction::Read, 0..MAX_BLOCKS + 1).unwrap_err().kind(), ErrorKind::TooLarge);
    let lists =
        [list(Direction::Read, 0..MAX_BLOCKS).unwrap(), list(Direction::Write, MAX_BLOCKS..2 * MAX_BLOCKS).unwrap()];
    [0, 1, 0].map(|at| lists[at].post().unwrap()).iter().for_each(|transfer| transfer.wait_timeout(PATIENCE).unwrap());
    let expected = [vec![3u8; MAX_BLOCKS], vec![2; MAX_BLOCKS]].concat();
    assert!(*ours.deregister() == expected && *theirs.deregister() == expected);
}

#[test]
fn an_agent_that_has_gone_turns_diallers_away_although_its_region_lives_on() {
    let (initiator, target) = (loopback().build().unwrap(), loopback().build().unwrap());
    let (_region, blob) = (target.register(vec![0u8; 8], Access::Read).unwrap(), target.export([]).unwrap());
    drop(target);
    let error = initiator.add_remote(&blob).unwrap().notify(b"").unwrap().wait_timeout(PATIENCE / 2).unwrap_err();
    assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
}
