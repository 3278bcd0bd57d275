//! What an operator is told of a job that hangs.

use std::sync::atomic::{AtomicBool, Ordering};

use wireup_group::{ErrorKind, Group, Rank, Status, Tag};

use crate::support::*;

/// Runs `work` on each rank until the status that `asked` gives is as it `should` be, and gives that.
fn status_when(size: u32, asked: usize, work: impl Fn(&Group) + Sync, should: impl Fn(&Status) -> bool) -> Status {
    let groups = groups_with(size, |builder| builder.on_notice(|_| {}));
    let (address, mut last) = (groups[asked].addresses()[0].to_string(), None);
    std::thread::scope(|scope| {
        groups.iter().for_each(|group| _ = scope.spawn(|| work(group)));
        let ask = |_| wireup_group::status(&address, None, PATIENCE).ok();
        _ = (0..100).map_while(ask).any(|status| should(last.insert(status)));
        groups[0].abort("the test is over");
    });
    last.unwrap()
}

fn told(status: &Status) -> Vec<String> {
    let line =
        |it: &wireup_group::Wait| format!("{} > {} {} {:?}", it.ranks, it.awaited, it.call, it.tag.map(|it| it.0));
    status.waits.iter().map(line).collect()
}

#[test]
fn a_late_rank_is_the_culprit_also_in_a_sub_group() {
    let work = |group: &Group| {
        let half = group.split(group.rank().0 % 2, 0).unwrap().unwrap();
        _ = match group.rank().0 {
            5 => return eventually(|| group.failure().is_some()),
            1 | 3 => half.barrier(),
            _ => group.barrier(),
        };
    };
    let expected = ["0, 2, 4 > 1, 3, 5 collective 2, a barrier None", "1, 3 > 5 collective 1, a barrier None"];
    let status = status_when(6, 2, work, |status| told(status) == expected);
    assert_eq!((told(&status), status.culprits.to_string()), (expected.map(String::from).to_vec(), "5".into()));
    assert!(status.cycle.is_empty() && status.silent.is_empty() && status.hosts.contains_key(&Rank(5)));
}

#[test]
fn a_chain_of_receives_ends_at_the_rank_that_never_sends_also_if_they_wait_in_slices() {
    let has_given_up = AtomicBool::new(false);
    let work = |group: &Group| match group.rank().0 {
        0 => _ = group.recv(Rank(1), Tag(4)),
        1 => while group.within(MOMENT).recv(Rank(2), Tag(9)).is_err_and(|it| it.kind() == ErrorKind::TimedOut) {},
        // Neither a receive that is only posted, nor one that has timed out for good, is a wait.
        _ => {
            let _posted = group.post_recv(Rank(0), TAG, None);
            has_given_up.store(group.within(MOMENT * 30).recv(Rank(0), Tag(1)).is_err(), Ordering::SeqCst);
            eventually(|| group.failure().is_some());
        }
    };
    let status = status_when(3, 0, work, |status| has_given_up.load(Ordering::SeqCst) && status.waits.len() == 2);
    assert_eq!(told(&status), ["0 > 1 recv Some(4)", "1 > 2 recv Some(9)"]);
    assert_eq!(status.culprits.to_string(), "2");
    assert!(status.waits.iter().all(|wait| wait.time > MOMENT * 20));
}

#[test]
fn a_deadlock_is_followed_round_and_leaves_out_who_only_waits_for_it() {
    let work = |group: &Group| _ = group.recv(Rank([2, 3, 1, 2][group.rank().index()]), TAG);
    let status = status_when(4, 0, work, |status| status.waits.iter().map(|it| it.ranks.len()).sum::<usize>() == 4);
    assert_eq!((status.cycle, status.culprits.is_empty()), ([1, 3, 2].map(Rank).to_vec(), true));
}

#[test]
fn a_job_at_work_has_rates_and_no_waits() {
    let work = |group: &Group| {
        while group.send(other(group), TAG, &[0; 1000]).and_then(|()| group.recv(other(group), TAG)).is_ok() {}
    };
    let is_flowing = |status: &Status| status.rates.values().any(|rate| rate.sent > 10_000 && rate.received > 10_000);
    let status = status_when(2, 1, work, |status| is_flowing(status) && status.waits.is_empty());
    assert!(is_flowing(&status) && status.waits.is_empty(), "{status:?}");
}

#[test]
fn counters_see_every_way_of_sending_and_outlast_a_peer() {
    let [a, b] = groups();
    each([&a, &b], |group| {
        let peer = other(group);
        let mut posted = group.post_send(peer, TAG, vec![0; 100_000]);
        [8, 8, 50_000].into_iter().for_each(|len| group.send(peer, TAG, &vec![0; len]).unwrap());
        (0..4).for_each(|_| drop(group.recv(peer, TAG).unwrap()));
        posted.wait().unwrap();
    });
    let before = a.stats();
    assert_eq!((before.messages_sent, before.messages_received), (4, 4));
    assert!(before.bytes_received >= 150_016 && before.devices.values().any(|device| device.rails_up > 0));
    b.close().unwrap();
    eventually(|| a.stats().devices.values().all(|device| device.rails_up == 0));
    assert!(a.stats().bytes_received >= before.bytes_received);
}

#[test]
fn a_close_that_hangs_names_who_has_not_received() {
    let [sender, idle] = groups();
    let address = sender.addresses()[0].to_string();
    drop(sender.post_send(Rank(1), TAG, vec![0; 1 << 20]));
    std::thread::scope(|scope| {
        scope.spawn(|| sender.close().unwrap());
        let status =
            (0..100).flat_map(|_| wireup_group::status(&address, None, PATIENCE)).find(|it| !it.waits.is_empty());
        idle.recv(Rank(0), TAG).unwrap();
        assert_eq!(told(&status.unwrap()), ["0 > 1 close None"]);
    });
}
