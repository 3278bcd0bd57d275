//! That the oracle turns down what is wrong.

use wireup_core::ErrorKind::{self, *};
use wireup_core::{Error, FailurePolicy, Phase, Rank, RankSet};

use super::blame::{Conduct, check_blame, check_cause, check_isolation};
use super::collective::Collective::{Allgather, Barrier, Broadcast};
use super::collective::{check_agreement, check_conflict};

fn error(kind: ErrorKind, blamed: &[u32], text: &str) -> Error {
    Error::new(kind, Phase::Collective, text).blaming(blamed.iter().copied().map(Rank).collect::<RankSet>())
}

#[test]
fn blame_must_name_the_guilty_rank_for_what_it_did() {
    let (well, dead) = (Conduct::default(), Conduct { dead: true, ..Conduct::default() });
    let others = [(Some(Rank(1)), dead), (Some(Rank(2)), well)];
    let holds = |kind, blamed| check_blame(&error(kind, blamed, ""), (Some(Rank(0)), well), others.into_iter()).is_ok();
    assert!(holds(PeerFailed, &[1]));
    assert!(!holds(PeerFailed, &[2]) && !holds(PeerFailed, &[1, 2]) && !holds(PeerFailed, &[]));
    assert!(!holds(PeerLeft, &[1]) && !holds(Protocol, &[1]) && !holds(Exhausted, &[]) && !holds(Refused, &[]));
}

#[test]
fn an_endpoint_s_error_needs_a_fault_of_its_peer_of_the_right_kind() {
    let (well, dead) = (Conduct::default(), Conduct { dead: true, ..Conduct::default() });
    let holds = |kind, own, peer| check_blame(&error(kind, &[], ""), (None, own), [(None, peer)].into_iter()).is_ok();
    assert!(holds(PeerFailed, well, dead));
    assert!(!holds(PeerFailed, dead, well) && !holds(PeerLeft, well, dead) && !holds(Closed, well, dead));
}

#[test]
fn an_operation_fails_only_by_its_peer_or_by_the_group() {
    let death = error(PeerFailed, &[2], "");
    assert!(check_cause(&death, Some(Rank(2)), None).is_ok());
    assert!(check_cause(&death, Some(Rank(1)), Some(&death)).is_ok());
    assert!(check_cause(&death, Some(Rank(1)), None).is_err());
    assert!(check_cause(&error(Closed, &[], ""), Some(Rank(1)), Some(&death)).is_err());
    assert!(check_isolation(FailurePolicy::Isolate, Rank(0), &death, false).is_err());
}

#[test]
fn ranks_that_differ_may_finish_only_broadcasts_and_must_be_told_both_calls() {
    let calls = [[Barrier, Broadcast(0, 8), Barrier], [Barrier, Broadcast(1, 8), Barrier]];
    let agree = |passed, closed_well| check_agreement(&calls[0], passed, closed_well, &calls[1]).is_ok();
    assert!(agree(1, false) && !agree(3, false) && !agree(1, true));
    let names = |blamed, text| check_conflict(&error(Conflict, blamed, text), |rank| &calls[rank.index()]).is_ok();
    let both = "a broadcast from rank 0, and a broadcast from rank 1";
    assert!(names(&[0, 1], both) && !names(&[0], both) && !names(&[0, 1], "a broadcast from rank 0"));
}

#[test]
fn a_result_must_have_each_rank_s_bytes_for_that_very_call() {
    let share = |rank, number| Allgather(8).given(rank, number);
    assert!(Allgather(8).check_result(2, 1, &[share(0, 1), share(1, 1)]).is_ok());
    for wrong in [vec![share(1, 1), share(0, 1)], vec![share(0, 1), share(1, 2)], vec![share(0, 1)]] {
        assert!(Allgather(8).check_result(2, 1, &wrong).is_err());
    }
}
