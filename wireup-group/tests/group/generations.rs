//! Shrinking, growing and agreeing, with ranks that are threads.

use std::time::Duration;

use wireup_group::{ANY_RANK, Builder, ErrorKind, Event, FailurePolicy, Group, Rank, Reduction, Secret};

use crate::support::*;

pub fn recovering(builder: Builder) -> Builder {
    builder.policy(FailurePolicy::Recover)
}

/// The groups, and the root's address.
fn start(size: u32) -> (Vec<Group>, String) {
    let (builders, root) = builders(size);
    (each(builders, |builder| recovering(builder).join().unwrap()), root)
}

/// The ranks that the members were launched with, checked by a collective.
pub fn launched(group: &Group) -> Vec<u32> {
    let listed: Vec<u32> = (0..group.size()).map(|rank| group.job_rank(Rank(rank)).unwrap().0).collect();
    let mut gathered = vec![0; listed.len()];
    gathered[group.rank().index()] = listed[group.rank().index()];
    group.within(PATIENCE).allreduce_in_place(&mut gathered, Reduction::Sum).unwrap();
    assert_eq!(gathered, listed);
    listed
}

/// Has the members admit `newcomers`.
fn grow(groups: Vec<Group>, newcomers: Vec<Builder>) -> Vec<Group> {
    let count = newcomers.len() as u32;
    std::thread::scope(|scope| {
        let joining = scope.spawn(|| each(newcomers, |builder| recovering(builder).join().unwrap()));
        let mut grown = each(groups, |group| {
            eventually(|| group.waiting() == count);
            assert!(std::iter::from_fn(|| group.poll_event()).any(|event| matches!(event, Event::Waiting { .. })));
            group.within(PATIENCE).grow().unwrap()
        });
        grown.extend(joining.join().unwrap());
        grown
    })
}

#[test]
fn agree_gives_all_one_answer_and_can_be_taken_up_again() {
    run(start(5).0, |group| {
        assert_eq!((group.agree(true), group.agree(group.rank() != Rank(3))), (Ok(true), Ok(false)));
        if group.rank() == Rank(2) {
            assert_eq!(group.within(MOMENT).agree(true).unwrap_err().kind(), ErrorKind::TimedOut);
        }
        group.barrier().unwrap();
        assert_eq!(group.agree(true), Ok(true));
    });
}

#[test]
fn only_the_whole_group_of_a_job_that_can_recover_takes_steps() {
    ranks(2, |group| assert!(group.shrink().unwrap_err().message().contains("`Recover`")));
    run(start(2).0, |group| {
        assert_eq!(group.subgroup(&[Rank(0), Rank(1)]).unwrap().agree(true).unwrap_err().kind(), ErrorKind::Usage);
        assert_eq!(group.shrink_without(&[Rank(2)]).unwrap_err().kind(), ErrorKind::Usage);
        let next = group.shrink().unwrap();
        for error in
            [group.shrink().unwrap_err(), group.barrier().unwrap_err(), group.send(Rank(0), TAG, &[]).unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::Superseded, "{error}");
        }
        assert_eq!((next.generation(), launched(&next)), (1, vec![0, 1]));
    });
}

#[test]
fn those_that_remain_go_on_without_a_majority_that_has_left_and_no_message_crosses() {
    let (mut groups, _) = start(5);
    groups[3].send(Rank(4), TAG, b"old").unwrap();
    each(groups.drain(..3), |group| group.close().unwrap());
    each(groups, |old| {
        let group = old.within(PATIENCE).shrink().unwrap();
        assert_eq!(launched(&group), [3, 4]);
        assert_eq!([0, 2].map(|rank| group.previous_rank(Rank(rank))), [Some(Rank(3)), None]);
        assert_eq!([0, 4].map(|rank| group.rank_of_previous(Rank(rank))), [None, Some(Rank(1))]);
        group.send(other(&group), TAG, b"new").unwrap();
        assert_eq!(&group.recv(ANY_RANK, TAG).unwrap().payload()[..], b"new");
        assert_eq!(old.recv(Rank(3), TAG).unwrap_err().kind(), ErrorKind::PeerLeft);
        group.close().unwrap();
    });
}

#[test]
fn ranks_are_excluded_by_name_also_if_they_are_most() {
    for (named, rest) in [(&[1][..], &[0, 2, 3][..]), (&[0, 1, 3], &[2])] {
        each(start(4).0, |group| {
            if named.contains(&group.rank().0) {
                let error = group.within(PATIENCE).recv(group.rank(), TAG).unwrap_err();
                // A member that waits in the shrink may have ended this generation's receives first.
                eventually(|| group.failure().is_some());
                return assert_eq!(group.failure().unwrap().kind(), ErrorKind::Excluded, "{error}");
            }
            let named: Vec<Rank> = named.iter().copied().map(Rank).filter(|_| group.rank() == Rank(2)).collect();
            assert_eq!(launched(&group.within(PATIENCE).shrink_without(&named).unwrap()), rest);
        });
    }
}

#[test]
fn replacements_find_the_group_also_that_of_rank_0_and_it_grows_beyond_its_size() {
    let (mut groups, root) = start(4);
    each([groups.remove(2), groups.remove(0)], |group| group.close().unwrap());
    groups = each(groups, |group| group.shrink().unwrap());
    groups = grow(groups, vec![builder(0, 4, &root)]);
    groups = grow(groups, vec![builder(2, 4, &root), builder(7, 8, &root), Builder::new().size(4).root(&root)]);
    run(groups, |group| {
        assert_eq!((group.generation(), launched(group)), (3, vec![1, 3, 0, 2, 7, 4]));
        assert_eq!(group.previous_rank(group.rank()).is_none(), group.rank().0 >= 3);
        assert_eq!(group.status().present.to_string(), "0-4, 7");
        group.split(group.rank().0 % 2, 0).unwrap().unwrap().barrier().unwrap();
        group.connect_all().unwrap();
    });
}

#[test]
fn without_rank_0_a_newcomer_needs_a_members_address_and_always_the_secret() {
    let (builders, root) = builders(3);
    let mut groups = each(builders, |builder| recovering(builder).secret(Secret::new("sesame")).join().unwrap());
    groups.remove(0).close().unwrap();
    let member = groups[1].addresses()[0].to_string();
    let newcomer = || builder(3, 4, &root).join_at(&member).secret(Secret::new("sesame"));
    let soon = Duration::from_secs(2);
    let lost = recovering(builder(3, 4, &root).secret(Secret::new("sesame")).timeout(soon));
    let outsiders = [lost, recovering(newcomer().secret(Secret::new("other")).timeout(soon)), newcomer()];
    let kinds = each(outsiders, |builder| builder.join().unwrap_err().kind());
    assert_eq!((kinds, groups[1].waiting()), (vec![ErrorKind::Missing, ErrorKind::Missing, ErrorKind::Refused], 0));
    run(grow(groups, vec![newcomer()]), |group| assert_eq!(launched(group), [1, 2, 3]));
}

#[test]
fn a_second_claim_to_a_living_rank_waits_and_disturbs_nobody() {
    let (groups, root) = start(2);
    let error = recovering(builder(1, 2, &root)).timeout(Duration::from_secs(1)).join().unwrap_err();
    assert!(error.message().contains("rank 1 is still among them"), "{error}");
    run(groups, |group| assert_eq!((group.waiting(), group.agree(true)), (0, Ok(true))));
}
