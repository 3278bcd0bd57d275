//! A rank brings its faults on itself. That hits a window of microseconds, and can touch no other trial.

use std::sync::mpsc;
use std::thread::{sleep, spawn};

use crate::plan::{Fault, Plan, Stage, UNAFFORDABLE_BYTES};
use crate::record::{self, Fact};
use crate::sys;

/// Sets off this rank's part of the plan's faults when the rank reaches their stage.
pub struct Fuse {
    at: (Stage, u32),
    light: mpsc::Sender<()>,
}

impl Fuse {
    pub fn lay(plan: &Plan, me: u32) -> Fuse {
        let (light, lit) = mpsc::channel();
        let (fault, resets) = ((me == plan.victim).then_some(plan.fault), plan.resetting.contains(&me));
        if fault == Some(Fault::NoMemory) {
            sys::refuse_allocations(UNAFFORDABLE_BYTES, plan.rng(&[me, 0, 2]).u32(1..=3));
        }
        if fault.is_some() || resets {
            let plan = plan.clone();
            spawn(move || lit.recv().map(|()| strike(&plan, fault, resets)));
        }
        Fuse { at: (plan.stage, plan.round), light }
    }

    pub fn reach(&self, stage: Stage, round: u32) {
        if (stage, round) == self.at {
            _ = self.light.send(());
        }
    }
}

fn strike(plan: &Plan, fault: Option<Fault>, resets: bool) {
    let reset = || {
        for _ in (0..plan.burst.count).filter(|_| resets) {
            record::write(Fact::Reset(sys::reset_own_connections()));
            sleep(plan.burst.gap);
        }
    };
    sleep(plan.delay);
    match fault {
        None | Some(Fault::Resets | Fault::NoMemory) => reset(),
        Some(fault @ (Fault::Kill | Fault::Stop | Fault::ShortStop | Fault::Pause)) => {
            reset();
            record::write(Fact::Struck);
            // The trial sees a stop, and does the rest.
            sys::signal(std::process::id(), if fault == Fault::Kill { libc::SIGKILL } else { libc::SIGSTOP });
        }
        Some(fault @ (Fault::LastingShortage | Fault::BriefShortage)) => {
            record::write(Fact::Struck);
            // The standard streams have all three, so a descriptor that is closed does not come free.
            let usual = sys::limit_descriptors(3);
            reset();
            if fault == Fault::BriefShortage {
                sleep(plan.length);
                sys::limit_descriptors(usual);
            }
        }
    }
}
