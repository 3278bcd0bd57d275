//! Groups made of some of another's ranks.

use std::time::Duration;

use wireup_group::{ANY_RANK, ErrorKind, Event, Group, Rank};

use crate::support::*;

fn list(group: &Group, ranks: &[u32]) -> Group {
    group.subgroup(&ranks.iter().copied().map(Rank).collect::<Vec<_>>()).unwrap()
}

/// The job's ranks of the members, as a collective and messages from any rank find them.
fn members(group: &Group) -> Vec<u8> {
    let (timed, mine) = (group.within(PATIENCE), group.job_rank(group.rank()).unwrap().0 as u8);
    let gathered = timed.allgather(&[mine]).unwrap().concat();
    (0..group.size()).for_each(|to| group.send(Rank(to), TAG, &[mine]).unwrap());
    for _ in 0..group.size() {
        let message = timed.recv(ANY_RANK, TAG).unwrap();
        assert_eq!(message.payload()[..], [gathered[message.source().index()]]);
    }
    let last = Rank(group.size() - 1);
    assert_eq!(timed.broadcast(last, &[mine]).unwrap(), [gathered[last.index()]]);
    timed.barrier().unwrap();
    gathered
}

#[test]
fn a_split_orders_by_key_then_rank_and_nests() {
    ranks(7, |group| {
        let me = group.rank().0;
        let Some(part) = group.split((me != 6).then_some(me % 2), -i64::from(me / 4)).unwrap() else {
            return assert_eq!(me, 6);
        };
        assert_eq!(members(&part), if me % 2 == 0 { [4, 0, 2] } else { [5, 1, 3] });
        assert_eq!((part.local_rank(), part.local_size()), (part.rank().0, 3));
        assert_eq!(part.member(Rank(1)).unwrap().rank, Rank(1));
        part.connect_all().unwrap();
        let inner = part.split(u32::from(part.rank().0 == 1), 0).unwrap().unwrap();
        assert_eq!(members(&inner), [&[0][..], &[1], &[4, 2], &[5, 3], &[4, 2], &[5, 3]][me as usize]);
        assert_eq!(part.status().size, 7);
    });
}

#[test]
fn overlapping_lists_are_made_in_any_order_and_on_any_thread() {
    ranks(4, |group| {
        let me = group.rank().0;
        let mut lists: Vec<&[u32]> = vec![&[0, 1, 2], &[1, 0, 3], &[2, 1, 0], &[3, 2], &[0, 1, 2, 3]];
        lists.retain(|ranks| ranks.contains(&me));
        lists.rotate_left(me as usize % 3);
        each(lists, |ranks| {
            let twins = [list(group, ranks), list(group, ranks)];
            each(twins, |twin| assert_eq!(members(&twin).into_iter().map(u32::from).collect::<Vec<_>>(), ranks));
        });
    });
}

#[test]
fn a_message_stays_in_its_group_also_if_it_comes_before_that_is_made() {
    let [a, b] = groups();
    let (first, second) = (list(&a, &[1, 0]), list(&a, &[1, 0]));
    second.send(Rank(0), TAG, b"second").unwrap();
    first.send(Rank(0), TAG, b"first").unwrap();
    a.send(Rank(1), TAG, b"whole").unwrap();
    assert_eq!(&b.within(PATIENCE).recv(ANY_RANK, TAG).unwrap().payload()[..], b"whole");
    for text in ["first", "second"] {
        assert_eq!(&list(&b, &[1, 0]).within(PATIENCE).recv(Rank(1), TAG).unwrap().payload()[..], text.as_bytes());
    }
}

#[test]
fn bad_lists_and_ranks_are_refused_and_change_nothing() {
    ranks(3, |group| {
        let me = group.rank().0;
        for ranks in [&[][..], &[me, me], &[me, 3], &[(me + 1) % 3]] {
            let error = group.subgroup(&ranks.iter().copied().map(Rank).collect::<Vec<_>>()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Usage, "{error}");
        }
        let alone = list(group, &[me]);
        assert!(alone.send(Rank(1), TAG, &[]).unwrap_err().message().contains("no rank 1 in a group of 1"));
        assert_eq!(alone.recv(Rank(1), TAG).unwrap_err().kind(), ErrorKind::Usage);
        let mut refused = alone.post_send(Rank(1), TAG, vec![1]);
        assert!(refused.wait().is_err() && refused.reclaim().is_some());
        assert_eq!((members(&alone), alone.member(Rank(1))), (vec![me as u8], None));
    });
}

#[test]
fn the_job_closes_with_the_last_of_its_groups() {
    each(groups::<3>(), |group| {
        let (me, part) = (group.rank().0, list(&group, &[2, 1, 0]));
        list(&part, &[0, 1, 2]).close().unwrap();
        members(&group);
        if me == 0 {
            group.close().unwrap()
        } else {
            drop(group)
        }
        assert_eq!(members(&part), [2, 1, 0]);
        if me != 0 {
            eventually(|| matches!(part.wait_event(MOMENT), Some(Event::PeerLeft { rank: Rank(2), .. })));
        }
        part.close().unwrap();
    });
}

#[test]
fn a_closed_group_keeps_no_message_and_those_who_wait_for_it_are_told() {
    let [a, b, c] = groups();
    let [of_a, of_b, of_c] = [&a, &b, &c].map(|group| list(group, &[2, 1, 0]));
    of_b.send(Rank(2), TAG, b"early").unwrap();
    eventually(|| a.unmatched_bytes() > 0);
    of_a.send(Rank(1), TAG, b"last").unwrap();
    let mut orphan = of_a.post_recv(Rank(0), TAG, None);
    let mut probe = of_a.post_probe(Rank(0), TAG);
    of_a.close().unwrap();
    assert_eq!(probe.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(orphan.wait().unwrap_err().kind(), ErrorKind::Closed);
    of_b.send(Rank(2), TAG, b"late").unwrap();
    assert_blames(&of_b.post_send(Rank(2), TAG, vec![0; 1 << 20]).wait().unwrap_err(), ErrorKind::PeerLeft, "2");
    assert_eq!(a.unmatched_bytes(), 0);
    assert_eq!(&of_b.within(PATIENCE).recv(Rank(2), TAG).unwrap().payload()[..], b"last");
    assert_blames(&of_b.within(PATIENCE).recv(Rank(2), TAG).unwrap_err(), ErrorKind::PeerLeft, "2");
    each([of_b, of_c], |part| assert_blames(&part.within(PATIENCE).barrier().unwrap_err(), ErrorKind::PeerLeft, "2"));
    run(vec![a, b, c], |group| group.barrier().unwrap());
}

#[test]
fn a_stalled_collective_names_who_has_not_entered_and_giving_up_spares_the_job() {
    ranks(6, |group| {
        // Ranks 1 and 2 of the list have not even made it, and are all that links ranks 0 and 3.
        if [5, 2].contains(&group.rank().0) {
            let part = list(group, &[5, 4, 3, 2]);
            let error = part.within(Duration::from_secs(3)).barrier().unwrap_err();
            assert_blames(&error, ErrorKind::TimedOut, "1-2");
            assert!(error.message().contains("ranks 3-4"), "{error}");
            list(group, &[5, 2]).barrier().unwrap();
            // The other's giving up may have ended the barrier first.
            _ = part.close().map_err(|error| assert_blames(&error, ErrorKind::Missing, "1-2"));
        }
        group.within(PATIENCE).barrier().unwrap();
    });
}

#[test]
fn a_mismatch_in_a_sub_group_is_a_conflict_in_its_ranks() {
    each(groups::<3>(), |group| {
        let error = match group.rank().0 {
            0 => group.recv(ANY_RANK, TAG).unwrap_err(),
            1 => list(&group, &[1, 2]).split(0, 0).unwrap_err(),
            _ => list(&group, &[1, 2]).allgather(&[0; 12]).unwrap_err(),
        };
        assert_blames(&error, ErrorKind::Conflict, if group.rank().0 == 0 { "1-2" } else { "0-1" });
        assert!(error.message().contains("a split") && error.message().contains("an allgather"), "{error}");
    });
}
