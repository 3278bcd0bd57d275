//! One suite for every transport. Its volumes suit an emulated device.

use std::time::Duration;

use wireup_agent::*;

pub const PATIENCE: Duration = Duration::from_secs(120);
const SIZE: usize = 3 << 20;

pub type Open = fn() -> Builder;

/// A `#[test]` for each case, on agents from that builder.
macro_rules! suite {
    ($(#[$attribute:meta])? $name:ident: $builder:expr) => {
        suite!(@ [$(#[$attribute])?] $name: $builder;
            blocks_of_every_size_are_read_and_written_and_nothing_else_is
            a_refusal_names_its_reason_and_touches_no_byte
            the_blob_of_an_agent_that_has_restarted_reaches_nobody
            no_write_lands_once_deregistering_has_returned
            a_frozen_initiator_cannot_keep_a_region
            transfers_wait_for_connections_that_all_come_up_at_once
            removing_a_remote_cancels_its_transfers_and_no_others
        );
    };
    (@ $attributes:tt $name:ident: $builder:expr; $($case:ident)*) => {
        mod $name {
            use super::*;
            $(suite!(@case $attributes $case $builder);)*
        }
    };
    (@case [$($attribute:tt)*] $case:ident $builder:expr) => {
        #[test]
        $($attribute)*
        fn $case() {
            suite::$case(|| $builder);
        }
    };
}

pub fn loopback() -> Builder {
    Agent::builder().interfaces(InterfaceFilter::loopback()).timeout(PATIENCE).peer_timeout(PATIENCE)
}

fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut period = vec![0; 65_521];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// The blob goes through its bytes, as it does between processes.
pub fn meet<const N: usize>(from: &Agent, to: &Agent, regions: [&Region; N]) -> (Remote, [RemoteRegion; N]) {
    let blob = Blob::from_bytes(&to.export(regions).unwrap().to_bytes()).unwrap();
    (from.add_remote(&blob).unwrap(), blob.regions().try_into().unwrap())
}

fn run(remote: &Remote, direction: Direction, blocks: impl IntoIterator<Item = Block>) -> Result<(), Error> {
    remote.prepare(direction, blocks)?.post_and_notify(b"done")?.wait_timeout(PATIENCE)
}

pub fn blocks_of_every_size_are_read_and_written_and_nothing_else_is(open: Open) {
    let (initiator, target) = (open().name("initiator").build().unwrap(), open().build().unwrap());
    let mut models = [0, 1, 2, 3].map(|seed| random(seed, SIZE));
    let ours = [0, 1].map(|at| initiator.register(models[at].clone(), Access::Local).unwrap());
    let theirs = [2, 3].map(|at| target.register(models[at].clone(), Access::ReadWrite).unwrap());
    let (remote, far) = meet(&initiator, &target, [&theirs[0], &theirs[1]]);
    let mut rng = fastrand::Rng::with_seed(1);
    for (len, count) in [(0, 2), (1, 1), (7, 3000), (5000, 220), (16 << 10, 70), (1_200_001, 2)] {
        for direction in [Direction::Read, Direction::Write] {
            // Each end has its blocks in an order of its own, in both regions, with gaps between them.
            let [near, there] = [(); 2].map(|()| {
                let mut places: Vec<_> = (0..count).map(|at| (at % 2, at / 2 * (len + 3))).collect();
                rng.shuffle(&mut places);
                places
            });
            let pairs = || near.iter().zip(&there);
            run(&remote, direction, pairs().map(|(a, b)| Block::new(ours[a.0].at(a.1), far[b.0].at(b.1), len)))
                .unwrap();
            for (&a, &b) in pairs() {
                let (from, to) = if direction == Direction::Read { ((b.0 + 2, b.1), a) } else { (a, (b.0 + 2, b.1)) };
                let bytes = models[from.0][from.1..][..len].to_vec();
                models[to.0][to.1..][..len].copy_from_slice(&bytes);
            }
            let notification = target.wait_notification(PATIENCE).unwrap().unwrap();
            assert_eq!((&*notification.from, &*notification.bytes), ("initiator", &b"done"[..]));
            assert!(ours.iter().chain(&theirs).map(contents).eq(models.clone()), "{direction:?} of {count} × {len}");
        }
    }
}

pub fn a_refusal_names_its_reason_and_touches_no_byte(open: Open) {
    const LEN: usize = 1 << 20;
    let (initiator, target) = (open().build().unwrap(), open().name("cache").build().unwrap());
    let ours = initiator.register(random(1, 2 * LEN), Access::Local).unwrap();
    let [both, readable, writable, revoked] = [Access::ReadWrite, Access::Read, Access::Write, Access::ReadWrite]
        .map(|access| target.register(random(2, LEN), access).unwrap());
    let (remote, far) = meet(&initiator, &target, [&both, &readable, &writable, &revoked]);
    let revoked = revoked.deregister();
    let (read, write) = (Direction::Read, Direction::Write);
    for (directions, local, remote_place, reason) in [
        (&[read, write][..], ours.at(LEN), far[0].at(LEN - 9), "agent \"cache\" finds block 1 out of bounds"),
        (
            &[read, write],
            ours.at(LEN),
            far[0].at(usize::MAX - 4),
            "block 1 out of bounds: its region has 1048576 bytes",
        ),
        (&[write], ours.at(LEN), far[1].at(0), "has not exported the region of block 1 for that direction"),
        (&[read], ours.at(LEN), far[2].at(0), "has not exported the region of block 1 for that direction"),
        (&[read, write], ours.at(LEN), far[3].at(0), "agent \"cache\" has no region with the key of block 1"),
        (&[read], ours.at(LEN), ours.at(0), "agent \"cache\" has no region with the key of block 1"),
        (&[read, write], ours.at(2 * LEN - 9), far[0].at(0), "this agent finds block 1 out of bounds"),
    ] {
        for &direction in directions {
            // The first block is sound, and is all of a segment where only this end can object.
            let sound = Block::new(ours.at(0), far[0].at(0), if direction == read { LEN } else { 40_000 });
            let error = run(&remote, direction, [sound, Block::new(local, remote_place, 10)]).unwrap_err();
            assert!(error.kind() == ErrorKind::Denied && error.message().contains(reason), "{direction:?}: {error:?}");
        }
    }
    assert!(contents(&ours) == random(1, 2 * LEN) && *revoked == random(2, LEN));
    assert!([&both, &readable, &writable].iter().all(|region| contents(region) == random(2, LEN)));
    assert_eq!(target.wait_notification(Duration::ZERO), Ok(None));
    run(&remote, read, [Block::new(ours.at(0), far[1].at(1), 9)]).unwrap();
    assert_eq!(contents(&ours)[..9], random(2, 10)[1..]);
}

pub fn the_blob_of_an_agent_that_has_restarted_reaches_nobody(open: Open) {
    let (initiator, first) = (open().build().unwrap(), open().name("cache").build().unwrap());
    let ours = initiator.register(vec![1u8; 8], Access::Local).unwrap();
    let theirs = first.register(vec![0u8; 8], Access::Write).unwrap();
    let (blob, (old, [far])) = (first.export([&theirs]).unwrap(), meet(&initiator, &first, [&theirs]));
    old.notify(b"").unwrap().wait_timeout(PATIENCE).unwrap();
    drop((theirs, first));
    let second = open().name("cache").build().unwrap();
    let theirs = second.register(vec![0u8; 8], Access::Write).unwrap();
    let block = [Block::new(ours.at(0), far.at(0), 8)];
    assert!(run(&old, Direction::Write, block).is_err());
    let error = run(&initiator.add_remote(&blob).unwrap(), Direction::Write, block).unwrap_err();
    assert!(error.message().starts_with("agent \"cache\"") && error.message().contains("out of date"), "{error}");
    // Nor does the old key open the new region.
    let error = run(&meet(&initiator, &second, []).0, Direction::Write, block).unwrap_err();
    assert_eq!((error.kind(), contents(&theirs)), (ErrorKind::Denied, vec![0; 8]));
}

pub fn no_write_lands_once_deregistering_has_returned(open: Open) {
    let (initiator, target) = (open().build().unwrap(), open().build().unwrap());
    let ours = initiator.register(vec![1u8; 256 << 10], Access::Local).unwrap();
    for len in [100, 64 << 10] {
        let theirs = target.register(vec![0u8; 256 << 10], Access::Write).unwrap();
        let (remote, [far]) = meet(&initiator, &target, [&theirs]);
        let blocks = (0..(256 << 10) / len).map(|at| Block::new(ours.at(at * len), far.at(at * len), len));
        let prepared = remote.prepare(Direction::Write, blocks).unwrap();
        prepared.post().unwrap().wait_timeout(PATIENCE).unwrap();
        let mut transfers: Vec<_> = (0..6).map(|_| prepared.post().unwrap()).collect();
        let mut memory = theirs.deregister().into_owner::<Vec<u8>>().unwrap();
        memory.fill(0);
        transfers.push(prepared.post().unwrap());
        let outcomes: Vec<_> = transfers.iter().map(|transfer| transfer.wait_timeout(PATIENCE).is_ok()).collect();
        assert!(outcomes.is_sorted_by(|a, b| a >= b) && !outcomes[6], "{outcomes:?}");
        assert!(memory == vec![0; 256 << 10]);
    }
}

pub fn a_frozen_initiator_cannot_keep_a_region(open: Open) {
    let (initiator, target) = (open().manual(true).build().unwrap(), open().manual(true).build().unwrap());
    let ours = initiator.register(vec![1u8; SIZE], Access::Local).unwrap();
    let theirs = target.register(vec![0u8; SIZE], Access::Write).unwrap();
    let (remote, [far]) = meet(&initiator, &target, [&theirs]);
    let finish = |transfer: Transfer| loop {
        target.progress(Duration::from_millis(1)).unwrap();
        if transfer.test()? {
            return Ok::<(), Error>(());
        }
    };
    finish(remote.notify(b"connected").unwrap()).unwrap();
    let transfer = remote.prepare(Direction::Write, [Block::new(ours.at(0), far.at(0), SIZE)]).unwrap().post().unwrap();
    target.progress(Duration::from_millis(500)).unwrap();
    let mut memory = theirs.deregister().into_owner::<Vec<u8>>().unwrap();
    memory.fill(0);
    let error = finish(transfer).unwrap_err();
    assert!(memory == vec![0; SIZE], "{error}");
    finish(remote.notify(b"connected again").unwrap()).unwrap();
}

pub fn transfers_wait_for_connections_that_all_come_up_at_once(open: Open) {
    let agents = [0, 1, 2].map(|_| open().build().unwrap());
    let regions = [0u8, 1, 2].map(|at| agents[usize::from(at)].register(vec![at; 4], Access::Write).unwrap());
    std::thread::scope(|scope| {
        for me in 0..3 {
            let (agents, regions) = (&agents, &regions);
            scope.spawn(move || {
                // One is to itself.
                let transfers = [0, 1, 2].map(|to| {
                    let (remote, [far]) = meet(&agents[me], &agents[to], [&regions[to]]);
                    let block = Block::new(regions[me].at(3), far.at(me), 1);
                    remote.prepare(Direction::Write, [block]).unwrap().post_and_notify(&[]).unwrap()
                });
                (0..3).for_each(|_| assert!(agents[me].wait_notification(PATIENCE).unwrap().is_some()));
                assert_eq!(contents(&regions[me])[..3], [0, 1, 2]);
                transfers.iter().for_each(|transfer| transfer.wait_timeout(PATIENCE).unwrap());
            });
        }
    });
}

pub fn removing_a_remote_cancels_its_transfers_and_no_others(open: Open) {
    let [initiator, frozen, target] = [false, true, false].map(|manual| open().manual(manual).build().unwrap());
    let (stuck, working) = (meet(&initiator, &frozen, []).0, meet(&initiator, &target, []).0);
    let transfer = stuck.notify(b"never").unwrap();
    let error = transfer.wait_timeout(Duration::from_millis(20)).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && error.message().contains("not connected"), "{error}");
    stuck.remove();
    assert_eq!(transfer.wait_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(stuck.notify(b"").unwrap_err().kind(), ErrorKind::Usage);
    // A transfer outlives its handles, and a close waits for it.
    drop((working.notify(b"last").unwrap(), working));
    initiator.close(PATIENCE).unwrap();
    assert_eq!(target.wait_notification(PATIENCE).unwrap().unwrap().bytes, b"last");
    assert_eq!(initiator.wait_notification(None).unwrap_err().kind(), ErrorKind::Closed);
}
