//! Groups under `Recover`: whose word counts, who waits where, and how a later generation is shown.

use std::time::Duration;

use wireup_core::{FailurePolicy, Rank, RankSet};
use wireup_job::{JobConfig, Step};

use super::MOMENT;
use crate::simulate::network::locator;
use crate::simulate::stage::{launch_one, run, start};

fn recovering(config: &mut JobConfig) {
    (config.policy, config.endpoint.heartbeats) = (FailurePolicy::Recover, true);
    config.endpoint.peer_timeout = Duration::from_secs(4);
}

#[test]
fn of_two_ranks_that_accuse_each_other_at_one_moment_only_the_first_is_heard() {
    let (network, mut jobs) = start::<3>(recovering);
    for (rank, accused) in [(1, 2), (2, 1)] {
        let view = jobs[rank].first_view().unwrap();
        jobs[rank].begin_step(&view, Step::Shrink(Rank(accused).into())).unwrap();
        jobs[rank].flush();
    }
    run(&network, &mut [], MOMENT);
    jobs[0].poll();
    assert_eq!(jobs[0].failed().len(), 1);
}

#[test]
fn a_replaced_rank_is_shown_as_it_was_launched() {
    let (network, mut jobs) = start::<3>(recovering);
    network.borrow_mut().exit_in_sight(1);
    jobs[1] = launch_one(&network, 1, 3, recovering);
    run(&network, &mut jobs, MOMENT * 10);
    for rank in [0, 2] {
        let view = jobs[rank].first_view().unwrap();
        jobs[rank].begin_step(&view, Step::Grow).unwrap();
    }
    run(&network, &mut jobs, MOMENT * 10);
    assert_eq!((jobs[1].poll_join(), jobs[1].rank()), (Ok(true), Some(Rank(3))));
    for (rank, status) in (0..).zip(jobs.each_ref().map(|job| job.status())) {
        assert_eq!((status.rank, status.size), (Some(Rank(rank)), 3));
        assert_eq!((status.present.to_string(), status.failed), ("0-2".into(), RankSet::new()));
    }
}

#[test]
fn a_new_rank_0_that_waits_to_be_admitted_tells_other_newcomers_that_the_group_is_running() {
    let (network, mut jobs) = start::<5>(recovering);
    [0, 4].into_iter().for_each(|host| network.borrow_mut().exit_in_sight(host));
    jobs[0] = launch_one(&network, 0, 5, |config| {
        recovering(config);
        config.join_at = vec![locator(1, 0)];
    });
    run(&network, &mut jobs[..4], MOMENT * 10);
    jobs[4] = launch_one(&network, 4, 5, recovering);
    run(&network, &mut jobs, MOMENT * 10);
    let said = jobs[4].explain_join();
    assert!(said.as_ref().is_some_and(|said| said.contains("the group is already running")), "{said:?}");
}
