//! Ranks that call different collectives (I13).

use std::time::Duration;

use wireup_group::{Error, ErrorKind, Group, Rank};

use crate::support::*;

/// Long enough for a very busy machine, and short enough that a hang fails a test soon.
const LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Barrier,
    Allgather,
    Broadcast(u32),
}

impl Call {
    fn all(size: u32) -> Vec<Call> {
        [Call::Barrier, Call::Allgather].into_iter().chain((0..size).map(Call::Broadcast)).collect()
    }

    fn words(self) -> String {
        match self {
            Call::Barrier => "a barrier on".into(),
            Call::Allgather => "an allgather on".into(),
            Call::Broadcast(root) => format!("a broadcast from rank {root} on"),
        }
    }

    /// Makes the call in a group that disagrees. Only a broadcast may succeed, and only with its own root's bytes.
    fn make(self, group: &Group, len: usize) -> Result<(), Error> {
        let (timed, mine) = (group.within(LIMIT), pattern(group.rank().index(), len));
        match self {
            Call::Barrier => Err(timed.barrier().unwrap_err()),
            Call::Allgather => Err(timed.allgather(&mine).map(drop).unwrap_err()),
            Call::Broadcast(root) => {
                timed.broadcast(Rank(root), &mine).map(|bytes| assert!(bytes == pattern(root as usize, len)))
            }
        }
    }
}

#[track_caller]
fn assert_names_both(error: &Error, calls: &[Call]) {
    assert_eq!(error.kind(), ErrorKind::Conflict, "{calls:?}: {error}");
    let blamed: Vec<Call> = error.blamed().iter().map(|rank| calls[rank.index()]).collect();
    assert!(blamed.len() == 2 && blamed[0] != blamed[1], "{calls:?}: {error}");
    assert!(blamed.iter().all(|call| error.message().contains(&call.words())), "{calls:?}: {error}");
}

/// Every rank has a conflict by the end of the barrier that follows, or of the close.
fn check(calls: &[Call], len: usize, with_barrier: bool) {
    let groups = groups_with(calls.len() as u32, |builder| builder);
    each(groups, |group| {
        let result = calls[group.rank().index()].make(&group, len);
        let then = || if with_barrier { group.within(LIMIT).barrier() } else { group.close_within(LIMIT) };
        assert_names_both(&result.and_then(|()| then()).unwrap_err(), calls);
    });
}

#[test]
fn every_disagreement_of_two_or_three_ranks_is_a_conflict_everywhere() {
    for size in [2, 3] {
        let all = Call::all(size);
        for choice in 0..all.len().pow(size) {
            let calls: Vec<_> = (0..size).map(|rank| all[choice / all.len().pow(rank) % all.len()]).collect();
            if calls.iter().any(|&call| call != calls[0]) {
                [true, false].into_iter().for_each(|with_barrier| check(&calls, 1, with_barrier));
            }
        }
    }
}

#[test]
fn one_rank_that_differs_is_found_wherever_it_is_and_whatever_the_length() {
    let mut case = 0;
    for size in [4, 7] {
        for odd in 0..size {
            let next = (odd + 1) % size;
            for (usual, unusual) in [
                (Call::Barrier, Call::Broadcast(odd)),
                (Call::Broadcast(next), Call::Broadcast(odd)),
                (Call::Broadcast(odd), Call::Broadcast(next)),
                (Call::Broadcast(next), Call::Allgather),
                (Call::Allgather, Call::Barrier),
            ] {
                let calls: Vec<_> = (0..size).map(|rank| if rank == odd { unusual } else { usual }).collect();
                case += 1;
                check(&calls, [0, 20_000, 400_000][case % 3], case % 2 == 0);
            }
        }
    }
}

#[test]
fn halves_that_each_agree_with_themselves_are_a_conflict() {
    for with_barrier in [true, false] {
        check(&[0, 0, 2, 2].map(Call::Broadcast), 8, with_barrier);
        check(&[2, 2, 0, 0].map(Call::Broadcast), 8, with_barrier);
    }
}

#[test]
fn a_mismatch_shows_although_later_broadcasts_use_up_the_credit() {
    let groups = groups_with(16, |builder| builder.budget_bytes(0));
    each(&groups, |group| group.barrier().unwrap());
    // Ranks 4 to 7 are a subtree of rank 0. Their first broadcast sends that one nothing, and rank 4 cannot signal
    // to it before 6 and 7 have entered.
    let first = |rank: usize| groups[rank].post_broadcast(Rank(5), b"first");
    let _early = [first(5), first(4)];
    let _later: Vec<_> = (0..20).map(|_| groups[4].post_broadcast(Rank(4), &[0; 1000])).collect();
    eventually(|| groups[0].unmatched_bytes() > 7000);
    let _late = [first(6), first(7)];
    each(groups.iter().filter(|group| !(4..8).contains(&group.rank().0)), |group| {
        assert_eq!(group.within(LIMIT).barrier().unwrap_err().kind(), ErrorKind::Conflict);
    });
}

#[test]
fn a_close_says_that_a_rank_left_without_the_broadcast() {
    let [a, b] = groups();
    a.broadcast(Rank(0), b"unheard").unwrap();
    b.close().unwrap();
    assert_blames(&a.close_within(LIMIT).unwrap_err(), ErrorKind::PeerLeft, "1");
}

#[test]
fn ranks_that_call_different_collectives_fail() {
    let [a, b] = groups();
    let mut barrier = a.post_barrier();
    assert_blames(&b.within(PATIENCE).allgather(b"b").unwrap_err(), ErrorKind::Conflict, "0-1");
    assert_blames(&barrier.wait_timeout(PATIENCE).unwrap_err(), ErrorKind::Conflict, "0-1");
}
