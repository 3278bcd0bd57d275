//! Barrier, broadcast and allgather over real links.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use wireup_group::{ErrorKind, Rank};

use crate::support::*;

#[test]
fn nobody_leaves_a_barrier_early() {
    for size in [1, 2, 3, 7] {
        let entered = AtomicU32::new(0);
        ranks(size, |group| {
            for round in 1..=100 {
                if round % 10 == 0 && group.rank().0 == round / 10 % size {
                    std::thread::sleep(MOMENT / 10);
                }
                entered.fetch_add(1, SeqCst);
                group.barrier().unwrap();
                assert!(entered.load(SeqCst) >= round * size);
            }
        });
    }
}

#[test]
fn broadcast_and_allgather_carry_unequal_sizes() {
    let len = |rank: usize| [0, 5, 100_000, 1, 2 << 20, 300][rank];
    for size in [1, 2, 6] {
        ranks(size, |group| {
            let mine = pattern(group.rank().index(), len(group.rank().index()));
            let all: Vec<_> = (0..size as usize).map(|rank| pattern(rank, len(rank))).collect();
            for root in (0..size).map(Rank) {
                assert!(group.broadcast(root, &mine).unwrap() == all[root.index()]);
            }
            assert!(group.allgather(&mine).unwrap() == all);
        });
    }
}

#[test]
fn posted_collectives_finish_with_no_caller_inside() {
    let groups = groups::<5>();
    let post = |group: &wireup_group::Group| {
        let me = [group.rank().0 as u8];
        (group.post_barrier(), group.post_broadcast(Rank(3), &me), group.post_allgather(&me))
    };
    // Each rank is waited for while all the others are left to their standby threads.
    for (mut barrier, mut broadcast, mut allgather) in groups.each_ref().map(post) {
        assert_eq!(allgather.wait_timeout(PATIENCE).unwrap(), [[0], [1], [2], [3], [4]]);
        assert_eq!(broadcast.test().unwrap(), Some(vec![3]));
        assert_eq!(barrier.test().unwrap(), Some(()));
    }
}

#[test]
fn closing_finishes_a_posted_barrier() {
    ranks(4, |group| drop(group.post_barrier()));
}

#[test]
fn a_collective_that_timed_out_is_taken_up_again() {
    let [a, b] = groups();
    for _ in 0..3 {
        assert_eq!(a.within(MOMENT).allgather(b"a").unwrap_err().kind(), ErrorKind::TimedOut);
    }
    assert_eq!(a.within(MOMENT).allgather(b"other").unwrap_err().kind(), ErrorKind::Usage);
    assert_eq!(b.allgather(b"b").unwrap(), [b"a", b"b"]);
    assert_eq!(a.within(PATIENCE).allgather(b"a").unwrap(), [b"a", b"b"]);

    assert_eq!(a.within(MOMENT).barrier().unwrap_err().kind(), ErrorKind::TimedOut);
    b.barrier().unwrap();
    a.within(PATIENCE).barrier().unwrap();
    assert_eq!(b.within(MOMENT).barrier().unwrap_err().kind(), ErrorKind::TimedOut);
    run(vec![a, b], |group| group.barrier().unwrap());
}

#[test]
fn every_rank_names_the_one_that_skips_a_barrier() {
    let notices: Vec<_> = (0..8).map(|_| Notices::default()).collect();
    let groups =
        each(builders(8).0.into_iter().zip(&notices), |(builder, notices)| notices.record(builder).join().unwrap());
    each(groups.iter().filter(|group| group.rank() != Rank(5)), |group| {
        let error = group.within(Duration::from_secs(5)).barrier().unwrap_err();
        assert_blames(&error, ErrorKind::TimedOut, "5");
        assert!(error.message().contains(&group.member(Rank(5)).unwrap().host), "{error}");
        assert!(notices[group.rank().index()].warned("for rank 5 "));
    });
    let status = wireup_group::status(&groups[2].addresses()[0].to_string(), None, PATIENCE).unwrap();
    assert_eq!(status.not_entered.to_string(), "5");
    run(groups, |group| group.barrier().unwrap());
}

#[test]
fn a_rank_that_gives_up_on_a_barrier_is_not_blamed_for_it() {
    let [a, b, c, late] = groups();
    let waiting = [b.post_barrier(), c.post_barrier()];
    eventually(|| a.within(MOMENT * 4).barrier().unwrap_err().blamed().to_string() == "3");
    drop(a);
    for mut barrier in waiting {
        assert_blames(&barrier.wait_timeout(PATIENCE).unwrap_err(), ErrorKind::Missing, "3");
    }
    assert_blames(&late.within(PATIENCE).barrier().unwrap_err(), ErrorKind::Missing, "3");
}

#[test]
fn a_barrier_blames_only_the_rank_that_left() {
    let mut groups = groups_with(8, |builder| builder);
    groups.remove(6).close().unwrap();
    each(groups, |group| assert_blames(&group.within(PATIENCE).barrier().unwrap_err(), ErrorKind::PeerLeft, "6"));
}

#[test]
fn an_allgather_may_total_more_than_the_largest_message() {
    for (size, limit, share) in [(4, 1 << 20, 400 << 10), (7, 300_000, 300_000), (2, 1000, 1000), (5, 3, 2)] {
        run(groups_with(size, |builder| builder.max_message_bytes(limit)), |group| {
            let shares = group.within(PATIENCE).allgather(&pattern(group.rank().index(), share)).unwrap();
            assert!(shares.into_iter().eq((0..size as usize).map(|rank| pattern(rank, share))));
            group.barrier().unwrap();
        });
    }
}

#[test]
fn one_share_over_the_limit_is_refused_on_all_ranks_and_the_group_goes_on() {
    for size in [1, 2, 5] {
        run(groups_with(size, |builder| builder.max_message_bytes(1000)), |group| {
            for large in 0..size {
                let share = vec![1; if group.rank().0 == large { 1001 } else { 1000 }];
                let error = group.within(PATIENCE / 3).allgather(&share).unwrap_err();
                assert_blames(&error, ErrorKind::TooLarge, &large.to_string());
            }
            assert_eq!(group.allgather(b"x").unwrap().len(), size as usize);
        });
    }
}

#[test]
fn a_root_runs_ahead_of_a_late_rank_by_a_bounded_number_of_broadcasts() {
    let [root, late] = groups();
    (0..32).for_each(|i| drop(root.within(PATIENCE).broadcast(Rank(0), &[i]).unwrap()));
    eventually(|| root.within(MOMENT * 4).broadcast(Rank(0), &[32]).unwrap_err().blamed().to_string() == "1");
    (0..=32).for_each(|i| assert_eq!(late.within(PATIENCE).broadcast(Rank(0), &[]).unwrap(), [i]));
    assert_eq!(root.broadcast(Rank(0), &[32]).unwrap(), [32]);
    run(vec![root, late], |_| {});
}

#[test]
fn a_close_names_the_rank_that_never_entered_a_broadcast() {
    let [root, b, c, _late] = groups();
    for group in [&root, &b, &c] {
        assert_eq!(group.within(PATIENCE).broadcast(Rank(0), b"id").unwrap(), b"id");
    }
    assert_blames(&root.close_within(Duration::from_secs(5)).unwrap_err(), ErrorKind::Missing, "3");
}
