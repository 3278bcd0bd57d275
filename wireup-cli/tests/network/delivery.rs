//! A receiver gets a prefix of what was sent, and then the first cause (I11).

use std::thread::sleep;
use std::time::Duration;

use wireup_group::{Builder, Error, ErrorKind, FailurePolicy, Group, Rank, Tag};

use crate::common::{Hosts, PATIENCE, finish_all, within};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shortage {
    /// Over before anyone may give up.
    Brief,
    /// Longer than a rank goes on dialling in vain, and shorter than the peer timeout. Either outcome is right.
    Long,
    /// It outlasts the job.
    Lasting,
}

/// Rank 0 sends a batch before the shortage, one during it, and one after it.
fn stream_through_a_shortage() -> Result<(), Error> {
    let isolates = std::env::var("ISOLATE").unwrap() == "true";
    let policy = if isolates { FailurePolicy::Isolate } else { FailurePolicy::FailGroup };
    let group = Builder::from_env()?.policy(policy).join()?;
    for (batch, go) in (0..).zip(["start", "reset", "last"]) {
        if group.rank() == Rank(0) {
            await_cue(go);
        }
        for number in batch * 8..batch * 8 + 8 {
            if group.rank() == Rank(0) {
                group.send(Rank(1), Tag(0), &pattern(0, number, 100))?;
            } else {
                let message = group.recv(Rank(0), Tag(0))?;
                assert!(**message.payload() == pattern(0, number, 100), "another came in place of message {number}");
            }
        }
        println!("batch {batch} is through");
    }
    group.close()
}

/// The one link of two ranks is reset while `starved` has no descriptor for another.
fn a_reset_meets_a_shortage(starved: u32) {
    if is_rank() {
        return match stream_through_a_shortage() {
            Ok(()) => println!("delivered"),
            Err(error) => println!("blamed {:?}: {error}", blamed(&error)),
        };
    }
    let shortages = [Shortage::Brief, Shortage::Long, Shortage::Lasting];
    side_by_side(shortages.into_iter().flat_map(|it| [(it, false), (it, true)]), |(shortage, isolates)| {
        let (hosts, cues) = (Hosts::new(2, 1), Cues::new());
        let rank = |host| {
            let command = with(cues.for_rank(this_test(&hosts, host)), "ISOLATE", &isolates.to_string());
            with(command, "WIREUP_PEER_TIMEOUT", if shortage == Shortage::Lasting { "3" } else { "60" })
        };
        let mut ranks = start(Hosts::ROOT, (0..2).map(rank));
        cues.give("start");
        ranks.iter_mut().for_each(|rank| rank.wait_for("batch 0 is through"));

        let pid = ranks[starved as usize].pid();
        let usual = limit_descriptors(pid, 3);
        reset_connections(&hosts, 0);
        cues.give("reset");
        if shortage != Shortage::Lasting {
            sleep(Duration::from_millis(if shortage == Shortage::Brief { 100 } else { 4000 }));
            if ranks[starved as usize].is_running() {
                limit_descriptors(pid, usual);
            }
        }
        cues.give("last");

        let ranks = finish_all(ranks);
        let all_say = |text: &str| ranks.iter().all(|rank| rank.code == 0 && rank.stdout.contains(text));
        let (delivered, blamed) = (all_say("\ndelivered"), all_say(&format!("blamed [{starved}]")));
        let right = match shortage {
            Shortage::Brief => delivered,
            Shortage::Long => delivered || blamed,
            Shortage::Lasting => blamed,
        };
        assert!(right, "{shortage:?}, isolating: {isolates}: {ranks:#?}");
    });
}

#[test]
#[ignore = "needs root"]
fn a_sender_without_descriptors_loses_nothing_in_a_reset_or_is_blamed() {
    a_reset_meets_a_shortage(0);
}

#[test]
#[ignore = "needs root"]
fn a_receiver_without_descriptors_loses_nothing_in_a_reset_or_is_blamed() {
    a_reset_meets_a_shortage(1);
}

#[test]
#[ignore = "needs root"]
fn no_message_is_received_after_one_that_died_with_its_sender() {
    const LENS: [usize; 3] = [10, 200_000, 20];
    if is_rank() {
        let group = Builder::from_env().unwrap().policy(FailurePolicy::Isolate).join().unwrap();
        if group.rank() == Rank(1) {
            LENS.iter().for_each(|&len| group.send(Rank(0), Tag(0), &pattern(1, 0, len)).unwrap());
            group.send(Rank(0), Tag(1), b"that was all").unwrap();
            return sleep(PATIENCE);
        }
        group.recv(Rank(1), Tag(1)).unwrap();
        println!("the small ones are here");
        assert!(within(PATIENCE, || group.peer_error(Rank(1)).is_some()));
        let receive =
            |_| group.recv(Rank(1), Tag(0)).map(|it| it.payload().len()).map_err(|it| (it.kind(), blamed(&it)));
        let died = || Err((ErrorKind::PeerFailed, vec![1]));
        return assert_eq!(LENS.map(receive), [Ok(LENS[0]), died(), died()]);
    }
    let hosts = Hosts::new(2, 1);
    let mut ranks = start(Hosts::ROOT, (0..2).map(|host| this_test(&hosts, host)));
    ranks[0].wait_for("the small ones are here");
    ranks[1].signal(libc::SIGKILL);
    ranks.remove(0).finish().expect(0);
}

/// Rank 1 is part of the way through a large message from rank 2, and rank 2 through one from rank 1, when `culprit`
/// ends the group in the way of `kind`.
fn large_receives_report_the_cause(kind: ErrorKind, culprit: u32) {
    // Half a minute's worth.
    const LEN: usize = 32 << 20;
    if is_rank() {
        let group = Group::from_env().unwrap();
        group.barrier().unwrap();
        let me = group.rank().0;
        let swap = (me > 0).then(|| {
            (group.post_send(Rank(3 - me), Tag(0), vec![0; LEN]), group.post_recv(Rank(3 - me), Tag(0), None))
        });
        if (kind, me) == (ErrorKind::Aborted, culprit) {
            await_cue("abort");
            group.abort("on cue");
        }
        let errors = match swap {
            Some((mut send, mut receive)) => vec![receive.wait().map(drop), send.wait().map(drop)],
            None => vec![group.barrier()],
        };
        for error in errors.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), blamed(&error)), (kind, vec![culprit]), "{error}");
        }
        return;
    }
    let (hosts, cues) = (Hosts::shaped(3, 1, "8mbit"), Cues::new());
    let mut ranks = start(Hosts::ROOT, (0..3).map(|host| cues.for_rank(this_test(&hosts, host))));
    assert!(within(PATIENCE, || (1..3).all(|host| sent(&hosts, host, "rail0") > 400_000)));
    match kind {
        ErrorKind::Aborted => cues.give("abort"),
        _ => ranks.remove(culprit as usize).signal(libc::SIGKILL),
    }
    finish_all(ranks).into_iter().for_each(|rank| _ = rank.expect(0));
}

#[test]
#[ignore = "needs root"]
fn large_receives_under_way_blame_a_third_rank_that_is_killed() {
    large_receives_report_the_cause(ErrorKind::PeerFailed, 0);
}

#[test]
#[ignore = "needs root"]
fn large_receives_under_way_report_an_abort() {
    large_receives_report_the_cause(ErrorKind::Aborted, 1);
}
