//! Several groups from the environment in one process. The test binary is its own rank program.

use std::process::Command;

use wireup_group::Group;

use crate::common::Launch;

const AS_RANK: &str = "WIREUP_TEST_AS_RANK";

/// Runs the calling test again as each of `size` ranks, under each launcher that `launch` passes on.
pub fn under(size: usize, launch: impl FnOnce(&mut dyn FnMut(Command))) {
    if std::env::var_os(AS_RANK).is_some() {
        return be_a_rank();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    launch(&mut |mut launcher| {
        launcher.arg(std::env::current_exe().unwrap()).args(["--exact", &test, "--include-ignored", "--nocapture"]);
        let finished = launcher.env(AS_RANK, "1").finish().expect(0);
        assert_eq!(finished.stdout.matches("three groups worked").count(), size, "{finished:?}");
    });
}

fn be_a_rank() {
    let (first, second) = (Group::from_env().unwrap(), Group::from_env().unwrap());
    assert_ne!(first.epoch(), second.epoch());
    for group in [first, second] {
        let ranks = group.allgather(&[group.rank().0 as u8]).unwrap().concat();
        assert!(ranks.into_iter().eq(0..group.size() as u8));
        group.close().unwrap();
    }
    let third = Group::from_env().unwrap();
    third.barrier().unwrap();
    third.close().unwrap();
    println!("three groups worked");
}
