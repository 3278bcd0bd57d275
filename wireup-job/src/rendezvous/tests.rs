use wireup_core::internal::{Advert, Identity, Incarnation};

use super::*;
use crate::roster::Entry;

const TIMEOUT: Duration = Duration::from_secs(60);
const PEER_TIMEOUT: Duration = Duration::from_secs(4);

/// One of three ranks.
fn start(rank: u32, timeout: Duration) -> Rendezvous {
    let advert = Advert { revision: 0, network: 0, nics: Vec::new() };
    let identity = Identity { incarnation: Incarnation((rank + 1).into()), host: String::new(), pid: rank, advert };
    let (size_origin, transport, transport_origin, root_label, expected_hosts) = Default::default();
    let entry = Entry { identity, data: None };
    let claim =
        Claim { rank: Some(Rank(rank)), size: 3, size_origin, transport, transport_origin, is_encrypted: false, entry };
    let (root_role, peer_timeout) = (RootRole::Bound, PEER_TIMEOUT);
    let config = RendezvousConfig {
        claim,
        root_role,
        root_label,
        expected_hosts,
        voice: Voice::Own,
        page_bits: 1,
        fanout: 2,
        timeout,
        peer_timeout,
        seed: 0,
    };
    Rendezvous::new(config, Time::ZERO)
}

fn actions(rendezvous: &mut Rendezvous) -> Vec<JoinAction> {
    std::iter::from_fn(|| rendezvous.poll_action()).collect()
}

fn failure(rendezvous: &Rendezvous) -> Option<(ErrorKind, RankSet)> {
    if let Outcome::Failed(error) = &rendezvous.outcome { Some((error.kind(), error.blamed().clone())) } else { None }
}

/// Rank 1 joins, and has the earlier deadline. Rank 2 never gets in. The root is hindered until `relief`.
fn failure_of_a_joiner(relief: Time) -> (ErrorKind, RankSet) {
    let (mut root, mut joiner) = (start(0, TIMEOUT), start(1, TIMEOUT - Duration::from_secs(1)));
    let (down, up, mut now) = (root.handle_guest(), joiner.joiner.channel().unwrap(), Time::ZERO);
    let pass = |from: &mut Rendezvous, to: &mut Rendezvous, channel, now| {
        for action in actions(from) {
            if let JoinAction::Send(_, bytes) = action {
                to.handle_message(channel, &bytes, now);
            }
        }
    };
    loop {
        pass(&mut joiner, &mut root, down, now);
        pass(&mut root, &mut joiner, up, now);
        if let Some(failure) = failure(&joiner) {
            assert_eq!(root.outcome, Outcome::Pending);
            return failure;
        }
        now = root.next_deadline().min(joiner.next_deadline());
        root.set_hindrance((now < relief).then(|| "it has no descriptors".into()));
        root.handle_timeout(now);
        joiner.handle_timeout(now);
    }
}

#[test]
fn a_joiner_blames_a_hindered_root_and_not_the_rank_that_it_keeps_out() {
    assert_eq!(failure_of_a_joiner(Time::NEVER), (ErrorKind::Exhausted, Rank::ROOT.into()));
}

#[test]
fn a_root_that_has_recovered_is_not_blamed_for_a_rank_that_is_missing() {
    assert_eq!(failure_of_a_joiner(Time::ZERO + TIMEOUT / 3), (ErrorKind::Missing, Rank(2).into()));
}

#[test]
fn a_root_that_answered_and_died_before_it_placed_a_joiner_is_waited_for_until_the_peer_timeout() {
    for (has_answered, patience, kind) in
        [(true, PEER_TIMEOUT, ErrorKind::PeerFailed), (false, TIMEOUT, ErrorKind::Missing)]
    {
        let (mut joiner, mut now) = (start(1, TIMEOUT), Time::ZERO);
        if has_answered {
            joiner.handle_ready(joiner.joiner.channel().unwrap(), now);
        }
        while failure(&joiner).is_none() {
            if let Some(channel) = joiner.joiner.channel() {
                joiner.handle_ended(channel, ChannelEnd::Broken("connection refused".into()), now);
            }
            now = joiner.next_deadline();
            joiner.handle_timeout(now);
        }
        assert_eq!((now - Time::ZERO, failure(&joiner)), (patience, Some((kind, Rank::ROOT.into()))));
    }
}

#[test]
fn the_root_tells_a_rank_that_came_and_died_from_one_that_never_came() {
    let (mut root, mut joiner) = (start(0, TIMEOUT), start(1, TIMEOUT));
    let down = root.handle_guest();
    for action in actions(&mut joiner) {
        if let JoinAction::Send(_, bytes) = action {
            root.handle_message(down, &bytes, Time::ZERO);
        }
    }
    root.handle_ended(down, ChannelEnd::Broken("connection reset".into()), Time::ZERO);
    while root.outcome == Outcome::Pending {
        root.handle_timeout(root.next_deadline());
    }
    let Outcome::Failed(error) = &root.outcome else { panic!("it has joined") };
    let text = "ranks 1-2 did not join within 60s (1 of 3 met at ); rank 1 had come, and then died or lost touch";
    assert_eq!(error.message(), text);
}

#[test]
fn one_ranks_host_is_not_given_as_that_of_others() {
    let (ranks, b) = ([Rank(2), Rank(3)].into_iter().collect(), || "b".to_owned());
    assert_eq!(describe_ranks(&ranks, |rank| (rank.0 == 2).then(b)), "ranks 2-3 (hosts b, ...)");
    assert_eq!(describe_ranks(&ranks, |_| Some(b())), "ranks 2-3 (host b)");
    assert_eq!(describe_ranks(&ranks, |_| None), "ranks 2-3");
}
