//! A few ranks on the simulated network, for a caller that directs them by hand.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use wireup_core::Rank;
use wireup_job::{Job, JobConfig};

use super::network::{Network, SimTransport, locator};

/// `N` ranks that have yet to run, each on a host of its own with two rails.
pub fn launch<const N: usize>(configure: impl Fn(&mut JobConfig)) -> (Rc<RefCell<Network>>, [Job<SimTransport>; N]) {
    let network = Rc::new(RefCell::new(Network::new(Rng::with_seed(0), &[2; N], Duration::from_micros(50))));
    let jobs = std::array::from_fn(|rank| launch_one(&network, rank, N, &configure));
    (network, jobs)
}

/// A new process for `rank` of `size`.
pub fn launch_one(
    network: &Rc<RefCell<Network>>,
    rank: usize,
    size: usize,
    configure: impl Fn(&mut JobConfig),
) -> Job<SimTransport> {
    let mut config = JobConfig::new(Some(Rank(rank as u32)), size as u32);
    configure(&mut config);
    let mut job = Job::new(SimTransport::new(network, rank, 0), None, config).expect("the settings are valid");
    job.set_root(vec![locator(0, 0)]);
    job
}

/// The same, once they have joined.
pub fn start<const N: usize>(configure: impl Fn(&mut JobConfig)) -> (Rc<RefCell<Network>>, [Job<SimTransport>; N]) {
    let (network, mut jobs) = launch(configure);
    run(&network, &mut jobs, Duration::from_millis(5));
    assert!(jobs.iter().all(|job| job.poll_join() == Ok(true)));
    (network, jobs)
}

/// Lets `jobs` run for `span`.
pub fn run(network: &RefCell<Network>, jobs: &mut [Job<SimTransport>], span: Duration) {
    let until = network.borrow().now + span;
    for _ in 0..10_000 {
        jobs.iter_mut().for_each(Job::poll);
        let network = &mut *network.borrow_mut();
        let timer = jobs.iter().map(Job::next_deadline).fold(until, Ord::min);
        if network.next_wake() <= timer {
            network.pop_wake();
        } else if network.now < until {
            network.now = network.now.max(timer);
        } else {
            return;
        }
    }
    panic!("the job spins");
}
