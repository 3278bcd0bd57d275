use super::*;
use crate::transport::{LinkError, LinkErrorKind};

fn at(ms: u64) -> Time {
    Time::ZERO + Duration::from_millis(ms)
}

fn config() -> Config {
    Config { peer_timeout: Duration::from_secs(10), timeout: Duration::from_secs(100), ..Config::default() }
}

fn shortage() -> LinkError {
    LinkError::new(LinkErrorKind::Exhausted, "no descriptor")
}

/// A peer that was last heard at 0, and pinged at 2 s.
fn pinged(heartbeats: bool) -> Liveness {
    let mut liveness = Liveness::new(heartbeats, at(0));
    liveness.handle_probed(at(2000), &config());
    liveness
}

/// Wakes on time until `until`, and gives all that was found.
fn run(liveness: &mut Liveness, until: u64, host: Host) -> Vec<(Time, Finding)> {
    let mut found = Vec::new();
    while liveness.next_deadline() <= at(until) {
        let now = liveness.next_deadline();
        match liveness.handle_timeout(now, &config(), false, || host.clone()) {
            Finding::Nothing => {}
            dead @ Finding::Dead(_) => return [found, vec![(now, dead)]].concat(),
            busy => found.push((now, busy)),
        }
    }
    found
}

fn silent_at(ms: u64) -> (Time, Finding) {
    (at(ms), Finding::Dead(Cause::Silent(Duration::from_millis(ms))))
}

#[test]
fn a_peer_that_promised_heartbeats_is_dead_after_the_peer_timeout_whatever_its_host_does() {
    for host in [Host::Answers, Host::Silent, Host::Unknown] {
        assert_eq!(run(&mut pinged(true), 60_000, host), [silent_at(10_000)]);
    }
}

#[test]
fn half_of_the_time_comes_after_the_ping() {
    let mut liveness = Liveness::new(true, at(0));
    liveness.handle_probed(at(30_000), &config());
    assert_eq!(liveness.redial_at(), at(32_500));
    assert_eq!(run(&mut liveness, 60_000, Host::Unknown), [silent_at(35_000)]);
}

#[test]
fn any_sign_of_life_ends_the_doubt() {
    let mut liveness = pinged(true);
    assert!(liveness.is_in_doubt() && run(&mut liveness, 9000, Host::Silent).is_empty());
    liveness.handle_heard(at(9000));
    assert_eq!(
        (liveness.is_in_doubt(), liveness.next_deadline(), liveness.redial_at()),
        (false, Time::NEVER, Time::NEVER)
    );
}

#[test]
fn a_pause_of_this_process_is_not_the_peers_silence() {
    let mut liveness = pinged(true);
    assert_eq!(liveness.handle_timeout(at(500_000), &config(), false, || Host::Silent), Finding::Nothing);
    assert!(run(&mut liveness, 507_000, Host::Silent).is_empty());
    assert!(matches!(run(&mut liveness, 508_000, Host::Silent)[..], [(_, Finding::Dead(Cause::Silent(_)))]));
}

#[test]
fn without_heartbeats_a_host_that_answers_draws_one_warning_and_is_asked_again_and_again() {
    let found = run(&mut pinged(false), 1_000_000, Host::Answers);
    assert!(found.len() > 300 && found.iter().all(|(_, it)| matches!(it, Finding::Busy { ping: true, .. })));
    let warnings = found.iter().filter(|(_, it)| matches!(it, Finding::Busy { warn: true, .. }));
    assert_eq!(warnings.map(|warning| warning.0).collect::<Vec<_>>(), [at(11_500)]);
}

#[test]
fn without_heartbeats_only_the_hosts_silence_counts() {
    let mut liveness = pinged(false);
    run(&mut liveness, 9000, Host::Answers);
    assert_eq!(run(&mut liveness, 60_000, Host::Silent), [silent_at(19_000)]);
}

#[test]
fn a_transport_that_cannot_tell_is_not_asked_for_ever() {
    let mut liveness = pinged(false);
    assert_eq!(run(&mut liveness, 60_000, Host::Unknown).last().unwrap().1, Finding::Busy { ping: false, warn: true });
    assert_eq!(liveness.next_deadline(), Time::NEVER);
    liveness.handle_cut_off(at(70_000), &config());
    assert_eq!(run(&mut liveness.clone(), 500_000, Host::Silent), [silent_at(80_000)]);
    run(&mut liveness, 100_000, Host::Unknown);
    assert_eq!(run(&mut liveness.clone(), 500_000, Host::Silent), [silent_at(110_000)]);
    assert_eq!(run(&mut liveness, 500_000, Host::Unknown).pop(), Some(silent_at(170_000)));
}

#[test]
fn a_refusal_condemns_soon_and_later_if_another_link_stands() {
    for (has_link, dead_at) in [(false, 1300), (true, 3000)] {
        let mut liveness = Liveness::new(false, at(0));
        liveness.handle_vacated(has_link, at(1000), &config());
        liveness.handle_vacated(has_link, at(1100), &config());
        assert_eq!(liveness.redial_at(), at(1300));
        assert_eq!(run(&mut liveness, 60_000, Host::Silent), [(at(dead_at), Finding::Dead(Cause::Gone))]);
    }
}

#[test]
fn a_dial_that_the_host_has_taken_outweighs_one_that_it_has_refused() {
    let mut liveness = Liveness::new(false, at(0));
    liveness.handle_vacated(false, at(1000), &config());
    assert_eq!(liveness.handle_timeout(at(1300), &config(), true, || Host::Answers), Finding::Nothing);
    assert!(run(&mut liveness, 60_000, Host::Answers).iter().all(|(_, it)| matches!(it, Finding::Busy { .. })));
}

#[test]
fn a_lasting_shortage_is_this_ends_fault_and_a_brief_one_counts_against_nobody() {
    for heartbeats in [false, true] {
        let mut liveness = pinged(heartbeats);
        run(&mut liveness, 8000, Host::Silent);
        [9000, 9500].into_iter().for_each(|ms| liveness.handle_shortage(at(ms), &config()));
        let lasting = run(&mut liveness.clone(), 60_000, Host::OutOfReach(shortage()));
        assert_eq!(lasting, [(at(19_000), Finding::Dead(Cause::Exhausted(shortage())))]);
        run(&mut liveness, 17_000, Host::OutOfReach(shortage()));
        assert_eq!(run(&mut liveness, 60_000, Host::Silent), [silent_at(29_000)]);
    }
}

#[test]
fn a_reprieve_outlasts_further_refusals_and_needs_one_to_begin() {
    let mut liveness = pinged(true);
    liveness.reprieve(at(2000), Duration::ZERO);
    assert!(liveness.handle_vacated(false, at(2000), &config()));
    liveness.reprieve(at(2100), Duration::from_secs(2));
    assert!(!liveness.handle_vacated(false, at(2200), &config()));
    assert_eq!(run(&mut liveness, 60_000, Host::Unknown), [(at(4100), Finding::Dead(Cause::Gone))]);
}

#[test]
fn each_silence_is_sounded_once_and_late_if_it_is_to_be_expected() {
    for (is_odd, due) in [(true, 3000), (false, 4500)] {
        let mut liveness = pinged(is_odd);
        let taken = (2000..9000).step_by(500).filter(|&ms| liveness.take_sounding(at(ms), || is_odd));
        assert_eq!(taken.collect::<Vec<_>>(), [due]);
        assert!(liveness.is_sounded());
        liveness.handle_heard(at(9000));
        assert!(!liveness.is_sounded());
    }
}
