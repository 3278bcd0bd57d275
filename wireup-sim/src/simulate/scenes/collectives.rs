//! What the driver of collectives does in one step, and whom it takes to be late.

use std::cell::RefCell;

use wireup_collective::{ElementType, Executor, Operation, Reduction};
use wireup_core::internal::{Context, Lane, Topic};
use wireup_core::{ErrorKind, Rank, Tag};
use wireup_job::{Collective, Drivers, Job, Outcome, Vector};

use super::{MOMENT, traffic};
use crate::simulate::network::{Network, SimTransport};
use crate::simulate::stage::{run, start};

const WHOLE: Context = Context(0);

fn drivers_of(job: &Job<SimTransport>) -> Drivers {
    let mut drivers = Drivers::default();
    drivers.open(job.first_view().unwrap());
    drivers
}

fn post_sum(drivers: &mut Drivers, job: &Job<SimTransport>) -> u64 {
    let (seat, sum) = (drivers.seat(job, WHOLE).unwrap(), Operation::allreduce(Reduction::Sum));
    let executor = Executor::new(&seat, &sum, ElementType::U8, None, &[1]).unwrap();
    drivers.post_vector(job, WHOLE, Vector::new(executor, None).into(), None).unwrap()
}

/// Says of each rank whether its drivers have reported progress.
fn play<const N: usize>(
    network: &RefCell<Network>,
    jobs: &mut [Job<SimTransport>; N],
    drivers: &mut [Drivers; N],
) -> [bool; N] {
    let mut have_moved = [false; N];
    for _ in 0..10 {
        (0..N).for_each(|rank| have_moved[rank] |= drivers[rank].advance(&mut jobs[rank]));
        run(network, jobs, MOMENT);
    }
    have_moved
}

#[test]
fn the_drivers_report_a_collective_that_has_yielded() {
    let (network, mut jobs) = start::<2>(|_| ());
    let mut drivers = jobs.each_ref().map(drivers_of);
    (0..2).for_each(|rank| _ = drivers[rank].post(&jobs[rank], WHOLE, Collective::barrier(), None).unwrap());
    assert_eq!(play(&network, &mut jobs, &mut drivers), [true, true]);
    assert_eq!(drivers[0].take(WHOLE, 1), Some(Ok(Outcome::Passed)));
    assert_eq!(play(&network, &mut jobs, &mut drivers), [false, false]);
}

#[test]
fn a_root_whose_broadcast_has_yielded_is_not_stalled_by_a_late_rank() {
    let (network, mut jobs) = start::<2>(|_| ());
    let mut drivers = jobs.each_ref().map(drivers_of);
    drivers[0].post(&jobs[0], WHOLE, Collective::broadcast(Rank(0), b"news").unwrap(), None).unwrap();
    play(&network, &mut jobs, &mut drivers);
    assert_eq!((drivers[0].yielded(WHOLE), jobs[0].status().collective), (1, None));
}

#[test]
fn a_recalled_collective_ends_the_later_ones_and_not_the_earlier() {
    let (network, mut jobs) = start::<2>(|_| ());
    let mut drivers = jobs.each_ref().map(drivers_of);
    for rank in 0..2 {
        drivers[rank].post(&jobs[rank], WHOLE, Collective::barrier(), None).unwrap();
        post_sum(&mut drivers[rank], &jobs[rank]);
        drivers[rank].post(&jobs[rank], WHOLE, Collective::barrier(), None).unwrap();
    }
    assert!(drivers[0].recall(&mut jobs[0], WHOLE, 2).is_some());
    play(&network, &mut jobs, &mut drivers);
    for drivers in &mut drivers {
        assert_eq!(drivers.take(WHOLE, 1), Some(Ok(Outcome::Passed)));
        assert_eq!(drivers.take(WHOLE, 3).unwrap().unwrap_err().kind(), ErrorKind::Missing);
    }
}

#[test]
fn a_signal_that_cannot_be_sent_at_once_leaves_without_another_poll() {
    let (network, mut jobs) = start::<2>(|_| ());
    let mut drivers = jobs.each_ref().map(drivers_of);
    (0..2).for_each(|rank| _ = post_sum(&mut drivers[rank], &jobs[rank]));
    drivers[1].advance(&mut jobs[1]);
    run(&network, &mut jobs, MOMENT);
    // The signal has to queue behind this, and the one that it awaits is there already.
    jobs[0].post_send(Topic::new(Lane::Collective, Tag(99)), Rank(1), &[], vec![0].into());
    let before = traffic(&jobs[0]).sent;
    drivers[0].advance(&mut jobs[0]);
    assert!(traffic(&jobs[0]).sent > before);
}

#[test]
fn a_roll_call_in_a_sub_group_finds_just_the_late_rank() {
    let (network, mut jobs) = start::<4>(|_| ());
    let contexts = jobs.each_mut().map(|job| {
        let whole = job.first_view().unwrap();
        job.open_listed(&whole, &[3, 2, 1, 0].map(Rank)).unwrap().context()
    });
    (0..3).for_each(|rank| jobs[rank].enter_collective(contexts[rank], 1, None));
    run(&network, &mut jobs, MOMENT * 10);
    (0..3).for_each(|rank| assert_eq!(jobs[rank].not_entered(contexts[rank], 1), Some(Rank(3).into())));
}
