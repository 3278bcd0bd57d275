//! Who moves things along: the caller, the standby thread, or in manual mode nobody.

use std::time::Duration;

use wireup_group::{EAGER_BYTES, ErrorKind, Rank};

use crate::support::*;

#[test]
fn what_was_sent_arrives_while_the_sender_computes() {
    let groups = groups::<8>();
    // These two have no link yet, and the sender makes no further call.
    let (sender, receiver) = (&groups[3], &groups[5]);
    sender.send(Rank(5), TAG, b"first").unwrap();
    receiver.within(PATIENCE).recv(Rank(3), TAG).unwrap();

    let _burst: Vec<_> = (0..100).map(|i| sender.post_send(Rank(5), TAG, vec![i])).collect();
    (0..100).for_each(|i| assert_eq!(receiver.within(PATIENCE).recv(Rank(3), TAG).unwrap().payload()[..], [i]));

    let _large = sender.post_send(Rank(5), TAG, vec![0; 32 << 20]);
    receiver.within(PATIENCE).recv(Rank(3), TAG).unwrap();
}

#[test]
fn ranks_that_compute_or_only_send_are_never_declared_dead() {
    let groups = groups_with(3, |builder| builder.peer_timeout(Duration::from_secs(2)));
    for _ in 0..1000 {
        assert!(groups[0].try_send(Rank(1), TAG, &[]).is_ok());
        std::thread::sleep(Duration::from_millis(4));
    }
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn manual_groups_work_with_no_thread() {
    run(groups_with(6, |builder| builder.manual(true)), |group| {
        let (me, size) = (group.rank().0, group.size());
        let mut large = group.post_send(Rank((me + 3) % size), TAG, pattern(4, 1 << 20));
        assert!(is_pattern(4, group.recv(Rank((me + 3) % size), TAG).unwrap().payload()));
        large.wait().unwrap();
        group.connect_all().unwrap();
        assert_eq!(group.allgather(&[me as u8]).unwrap().concat(), [0, 1, 2, 3, 4, 5]);
        group.barrier().unwrap();
    });
}

#[test]
fn manual_ranks_may_all_send_first_up_to_the_eager_size() {
    for (size, len) in [(1, EAGER_BYTES), (2, 8 << 10), (4, 16 << 10), (7, EAGER_BYTES)] {
        let ring = move |group: &wireup_group::Group| {
            let me = group.rank().0;
            for round in 0..10 {
                group.send(Rank((me + 1) % size), TAG, &pattern(round, len)).unwrap();
                assert!(group.recv(Rank((me + size - 1) % size), TAG).unwrap().payload()[..] == pattern(round, len));
            }
            group.barrier().unwrap();
        };
        ends(move || run(groups_with(size, |builder| builder.manual(true)), ring));
    }
}

#[test]
fn a_manual_rank_leaves_nothing_unsent_and_its_silence_is_no_failure() {
    let groups = each(builders(8).0.into_iter().enumerate(), |(rank, builder)| {
        builder.manual(rank == 3).peer_timeout(Duration::from_secs(2)).join().unwrap()
    });
    let (manual, receiver) = (&groups[3], &groups[5]);
    manual.send(Rank(5), TAG, b"over a new link").unwrap();
    receiver.within(PATIENCE).recv(Rank(3), TAG).unwrap();
    let _burst: Vec<_> = (0..20).map(|i| manual.post_send(Rank(5), TAG, vec![i])).collect();
    (0..20).for_each(|i| assert_eq!(receiver.within(PATIENCE).recv(Rank(3), TAG).unwrap().payload()[..], [i]));

    assert_eq!(receiver.within(Duration::from_secs(4)).recv(Rank(3), TAG).unwrap_err().kind(), ErrorKind::TimedOut);
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn a_dial_to_a_manual_rank_waits_for_its_next_call() {
    let groups =
        each(builders(8).0.into_iter().enumerate(), |(rank, builder)| builder.manual(rank == 3).join().unwrap());
    let mut connect = groups[5].post_connect(Rank(3));
    assert_blames(&connect.wait_timeout(MOMENT).unwrap_err(), ErrorKind::TimedOut, "3");
    eventually(|| {
        groups[3].progress(MOMENT);
        connect.test().unwrap().is_some()
    });
    run(groups, |_| {});
}
