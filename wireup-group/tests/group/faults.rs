//! Leaving, and failing while alive.

use wireup_group::{ANY_RANK, ErrorKind, Event, Rank, Tag};

use crate::support::*;

fn repeat_barrier_then_close(rounds: usize) {
    for round in 0..rounds {
        ranks(2 + round as u32 % 3, |group| {
            let (me, size) = (group.rank().0, group.size());
            (0..4).for_each(|_| group.send(Rank((me + 1) % size), Tag(0), &[0; 1000]).unwrap());
            group.barrier().unwrap();
            match me {
                0 => assert_eq!(&group.within(PATIENCE).recv(Rank(size - 1), TAG).unwrap().payload()[..], b"last"),
                _ if me == size - 1 => group.send(Rank(0), TAG, b"last").unwrap(),
                _ => {}
            }
        });
    }
}

#[test]
fn barrier_then_close_with_unread_data_in_flight() {
    repeat_barrier_then_close(200);
}

#[test]
#[ignore = "needs several seconds"]
fn barrier_then_close_thousands_of_times() {
    repeat_barrier_then_close(2000);
}

#[test]
fn ranks_first_talk_after_the_root_has_gone() {
    let mut groups = groups_with(8, |builder| builder);
    groups.remove(0).close().unwrap();
    let (a, b) = (&groups[2], &groups[4]);
    eventually(|| matches!(a.poll_event(), Some(Event::PeerLeft { rank: Rank(0), .. })));
    assert!(a.rails(b.rank()).is_empty());
    a.send(b.rank(), TAG, b"hello").unwrap();
    assert_eq!(b.within(PATIENCE).recv(ANY_RANK, TAG).unwrap().source(), a.rank());
    assert_blames(&a.send(Rank(0), TAG, b"late").unwrap_err(), ErrorKind::PeerLeft, "0");
    assert_blames(&b.within(PATIENCE).recv(Rank(0), TAG).unwrap_err(), ErrorKind::PeerLeft, "0");
    run(groups, |group| assert_eq!(group.failure(), None));
}

#[test]
fn what_a_rank_sent_before_it_left_can_still_be_received() {
    let mut groups = groups_with(8, |builder| builder);
    let sender = groups.remove(5);
    (0..100).for_each(|i| drop(sender.post_send(Rank(3), TAG, vec![i])));
    drop(sender);
    (0..100).for_each(|i| assert_eq!(groups[3].within(PATIENCE).recv(Rank(5), TAG).unwrap().payload()[..], [i]));
    assert_blames(&groups[3].within(PATIENCE).recv(Rank(5), TAG).unwrap_err(), ErrorKind::PeerLeft, "5");
}

#[test]
fn an_abort_wakes_every_waiter_on_every_rank() {
    let groups = groups::<8>();
    each((0..8 * 3).map(|i| (&groups[i / 3], i % 3)), |(group, thread)| {
        let error = match (group.rank().0, thread) {
            (6, 0) => {
                std::thread::sleep(MOMENT);
                group.abort("the disk is full\x1b[2J");
                group.barrier().unwrap_err()
            }
            (_, 0) => group.within(PATIENCE).barrier().unwrap_err(),
            (_, 1) => group.within(PATIENCE).recv(ANY_RANK, TAG).unwrap_err(),
            _ => group.post_send(other(group), Tag(0), vec![0; 1 << 20]).wait_timeout(PATIENCE).unwrap_err(),
        };
        assert_blames(&error, ErrorKind::Aborted, "6");
        assert!(error.message().contains("the disk is full") && !error.message().contains('\x1b'), "{error}");
    });
}

#[test]
fn a_panic_aborts_the_group() {
    let [a, b] = groups();
    let thread = std::thread::spawn(move || {
        let _owned = b;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(thread.join().is_err());
    assert_blames(&a.within(PATIENCE).recv(Rank(1), TAG).unwrap_err(), ErrorKind::Aborted, "1");
}

#[test]
fn closing_is_bounded_when_a_live_peer_never_receives() {
    let [a, _b] = groups();
    let mut unsent = a.post_send(Rank(1), TAG, vec![0; 1 << 20]);
    let mut unreceived = a.post_recv(Rank(1), TAG, None);
    assert_eq!(a.close_within(MOMENT).unwrap_err().kind(), ErrorKind::Undelivered);
    assert!(unsent.test().is_err() && unreceived.test().is_err());
    assert_eq!(unsent.reclaim().unwrap().len(), 1 << 20);
}

#[test]
fn an_unread_message_whose_link_was_never_made_is_no_failure() {
    let join = |(rank, builder): (usize, wireup_group::Builder)| builder.manual(rank == 3).join().unwrap();
    let mut groups = each(builders(8).0.into_iter().enumerate(), join);
    let (receiver, sender) = (groups.remove(5), groups.remove(3));
    // The sender is not polled again, and so does not finish its dial, until the receiver has gone.
    drop(sender.post_send(Rank(5), TAG, vec![0]));
    let mut barrier = sender.post_barrier();
    std::thread::scope(|scope| {
        scope.spawn(|| run(groups, |group| group.barrier().unwrap()));
        receiver.barrier().and_then(|()| receiver.close()).unwrap();
        barrier.wait().unwrap();
        sender.close().unwrap();
    });
}

#[test]
fn a_failed_group_receives_nothing_from_a_link_that_is_made_later() {
    let groups = groups_with(8, |builder| builder.manual(true));
    // These two share no link, and no other rank runs, so rank 3 hears of the failure only by dialling.
    let (failed, late) = (&groups[5], &groups[3]);
    failed.abort("before the link");
    assert!(late.try_send(Rank(5), TAG, b"too late").unwrap());
    let deadline = std::time::Instant::now() + PATIENCE;
    while late.failure().is_none() {
        assert!(std::time::Instant::now() < deadline);
        [failed, late].iter().for_each(|group| group.progress(MOMENT / 10));
    }
    for from in [Some(Rank(0)), Some(Rank(3)), None] {
        assert_eq!(failed.recv(from, TAG).unwrap_err().kind(), ErrorKind::Aborted);
    }
    each(groups, drop);
}
