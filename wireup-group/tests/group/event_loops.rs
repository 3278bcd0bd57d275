//! Probes, completion sets and batches.

use std::time::Duration;

use wireup_group::{ANY_RANK, ANY_TAG, CompletionSet, ErrorKind, Event, Rank, Ready, Request, Tag};

use crate::support::*;

/// The next token, past the events of rails.
fn token(set: &CompletionSet, timeout: Duration) -> Option<u64> {
    loop {
        if let Ready::Request(token) = set.wait(Some(timeout))? {
            return Some(token);
        }
    }
}

#[test]
fn a_probe_of_any_tag_finds_the_oldest_and_takes_nothing() {
    let [zero, one] = groups();
    let sent = [(9, 100_000), (2, 0), (9, 5), (4, 7)];
    sent.iter().for_each(|&(tag, len)| zero.send_with_header(Rank(1), Tag(tag), b"h", &pattern(0, len)).unwrap());
    assert_eq!(one.probe(Rank(0), Tag(4)).unwrap().payload_bytes(), 7);
    for (tag, len) in sent {
        let next = one.probe(ANY_RANK, ANY_TAG).unwrap();
        assert_eq!(
            (next.source(), next.tag(), next.header(), next.payload_bytes()),
            (Rank(0), Tag(tag), &b"h"[..], len)
        );
        assert_eq!(one.probe(Rank(0), ANY_TAG).unwrap(), next);
        assert_eq!(one.recv_slice(next.source(), next.tag(), &mut vec![0u8; len]).unwrap(), next);
    }
    assert_blames(&one.within(MOMENT).probe(Rank(0), ANY_TAG).unwrap_err(), ErrorKind::TimedOut, "0");
    zero.close().unwrap();
    assert_blames(&one.probe(Rank(0), TAG).unwrap_err(), ErrorKind::PeerLeft, "0");
}

#[test]
fn a_set_gives_requests_of_every_kind_as_they_end_and_events_too() {
    for manual in [false, true] {
        let joined =
            each(builders(2).0.into_iter().zip([false, manual]), |(it, manual)| it.manual(manual).join().unwrap());
        let [zero, one] = joined.try_into().unwrap();
        let set = one.completion_set();
        let mut receives: Vec<_> = (0..1000).map(|tag| one.post_recv(Rank(0), Tag(tag), None)).collect();
        (0..).zip(&mut receives).for_each(|(token, request)| set.add(request, token).unwrap());
        let (mut barrier, mut probe) = (one.post_barrier(), one.post_probe(Rank(0), Tag(5000)));
        set.add(&mut barrier, 2000).unwrap();
        assert_eq!(token(&set, MOMENT), None);

        for tag in [700, 3] {
            zero.send(Rank(1), Tag(tag), b"x").unwrap();
            assert_eq!(token(&set, PATIENCE), Some(tag));
            assert!(receives[tag as usize].test().unwrap().is_some());
        }
        let mut theirs = zero.post_barrier();
        assert_eq!((token(&set, PATIENCE), barrier.test()), (Some(2000), Ok(Some(()))));
        theirs.wait().unwrap();

        set.add(&mut probe, 5000).unwrap();
        zero.send(Rank(1), Tag(5000), b"x").unwrap();
        eventually(|| token(&set, PATIENCE) == Some(5000) && probe.test().unwrap().is_some());

        let mut refused = one.post_send(Rank(9), TAG, vec![1]);
        set.add(&mut refused, 9).unwrap();
        assert_eq!((token(&set, PATIENCE), refused.test().unwrap_err().kind()), (Some(9), ErrorKind::Usage));

        receives.clear();
        std::thread::scope(|scope| {
            scope.spawn(|| zero.close().unwrap());
            while !matches!(set.wait(Some(PATIENCE)).unwrap(), Ready::Event(Event::PeerLeft { .. })) {}
        });
        assert_eq!(token(&set, Duration::ZERO), None);
    }
}

#[test]
fn a_request_that_has_ended_is_due_at_once_and_once_however_often_it_is_added() {
    let ([zero, one], [stranger]) = (groups(), groups());
    let (set, mut receive) = (one.completion_set(), one.post_recv(Rank(0), TAG, None));
    zero.send(Rank(1), TAG, b"x").unwrap();
    zero.send(Rank(1), Tag(8), b"").and_then(|()| one.recv(Rank(0), Tag(8))).unwrap();
    (1..=3).for_each(|token| set.add(&mut receive, token).unwrap());
    assert_eq!([(); 2].map(|()| token(&set, Duration::ZERO)), [Some(3), None]);
    assert_eq!(**receive.wait().unwrap().payload(), *b"x");
    assert_eq!(set.add(&mut stranger.post_barrier(), 0).unwrap_err().kind(), ErrorKind::Usage);
}

#[test]
fn a_batch_keeps_its_order_and_each_request_its_own_result() {
    ranks(2, |group| {
        let (peer, lens) = (other(group), [3, 100_000, 0, 40]);
        let mut receives = group.post_recvs(lens.map(|_| (peer, TAG, None)));
        let to = [peer, peer, Rank(7), peer, peer];
        let mut sends =
            group.post_sends(to.into_iter().zip([3, 100_000, 1, 0, 40]).map(|(to, len)| (to, TAG, pattern(0, len))));
        let received = Request::wait_all(&mut receives).into_iter().map(|message| message.unwrap().payload().len());
        assert_eq!(received.collect::<Vec<_>>(), lens);
        let sent = Request::wait_all(&mut sends).into_iter().map(|sent| sent.map(|it| it.len()).ok());
        assert_eq!(sent.collect::<Vec<_>>(), [Some(3), Some(100_000), None, Some(0), Some(40)]);
    });
}
