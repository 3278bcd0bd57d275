use std::time::Duration;

use proptest::prelude::*;
use wireup_core::Wait;

use super::*;

fn wait(ranks: &[u32], awaited: &[u32]) -> Wait {
    let set = |ranks: &[u32]| ranks.iter().copied().map(Rank).collect();
    Wait::new(set(ranks), set(awaited), "recv".into(), None, Duration::from_secs(1))
}

/// Ranks on a ring with chords. Rank `r` waits for the next, and sends 1,000 bytes a second. `picks` orders the messages.
fn survey(size: u32, asker: u32, frozen: Option<u32>, picks: &[usize]) -> (Answers, Duration) {
    let mut ranks = vec![Surveys::default(); size as usize];
    let (mut now, mut flying, mut picks) = (Time::ZERO, Vec::new(), picks.iter().cycle());
    let counters = |now: Time| {
        let mut traffic = Traffic::default();
        traffic.add((now - Time::ZERO).as_millis() as u64, 0);
        Counters::from([("rail0".to_owned(), traffic)])
    };
    ranks[asker as usize].ask(Rank(asker), RankSet::new().complement(size), counters(now), now);
    loop {
        for (me, rank) in (0..).zip(&mut ranks) {
            rank.handle_timeout(now);
            while let Some(action) = rank.poll_action() {
                match action {
                    SurveyAction::Spread(bytes) => {
                        flying.extend([1, size - 1, size / 2].map(|step| (me, (me + step) % size, bytes.clone())));
                    }
                    SurveyAction::Send(to, bytes) => flying.push((me, to.0, bytes)),
                    SurveyAction::Inquire => {
                        let mut own = Answers { answered: Rank(me).into(), ..Answers::default() };
                        own.add_wait(wait(&[me], &[(me + 1) % size]));
                        rank.answer(&own, &counters(now), now);
                    }
                    SurveyAction::Done(answers) => return (*answers, now - Time::ZERO),
                }
            }
        }
        if flying.is_empty() {
            now = ranks.iter().map(Surveys::next_deadline).min().unwrap();
            continue;
        }
        let (from, to, bytes) = flying.swap_remove(picks.next().unwrap() % flying.len());
        if Some(to) != frozen {
            ranks[to as usize].handle_message((Rank(to), Rank(from)), &bytes, size, || counters(now), now).unwrap();
        }
    }
}

proptest! {
    #[test]
    fn in_any_order_each_rank_answers_once_and_a_frozen_one_costs_only_its_own(
        size in 2..40u32, asker in 0..40u32, frozen in proptest::option::of(1..40u32), picks in any::<[usize; 16]>(),
    ) {
        let asker = asker % size;
        let frozen = frozen.map(|step| (asker + step) % size).filter(|&rank| rank != asker);
        let (answers, took) = survey(size, asker, frozen, &picks);
        let silent: RankSet = frozen.map(Rank).into_iter().collect();
        prop_assert_eq!(&answers.answered.complement(size), &silent);
        prop_assert_eq!(answers.rates["rail0"].sent, 1000 * answers.answered.len() as u64);
        prop_assert_eq!(took == PATIENCE, frozen.is_some());
        prop_assert_eq!(chains::ends(&answers), silent);
        let round: Vec<_> = (0..size).map(Rank).filter(|_| frozen.is_none()).collect();
        prop_assert_eq!(chains::cycle(&answers.waits), round);
    }

    #[test]
    fn no_message_panics(kind in QUESTION..=ANSWERS, rest in proptest::collection::vec(0..3u8, 0..80)) {
        let mut surveys = Surveys::default();
        let bytes = [&[kind][..], &rest].concat();
        _ = surveys.handle_message((Rank(1), Rank(2)), &bytes, 4, Counters::new, Time::ZERO);
        prop_assert!(surveys.rounds.len() <= 1);
    }
}

#[test]
fn a_cycle_leaves_out_those_that_only_wait_for_it() {
    let waits = [wait(&[0, 7], &[5]), wait(&[5], &[2]), wait(&[2], &[3, 6]), wait(&[3, 4], &[5])];
    assert_eq!(chains::cycle(&waits), [2, 3, 5].map(Rank));
    assert_eq!(chains::cycle(&waits[..3]), []);
    assert_eq!(chains::cycle(&[wait(&[1, 4], &[4])]), [Rank(4)]);
}

#[test]
fn a_status_takes_the_survey_across_and_no_part_of_one_panics() {
    let mut status = wireup_core::Status::new("j".into(), String::new(), None, 9, wireup_core::Phase::Transfer);
    (status.waits, status.cycle, status.silent) = (vec![wait(&[1, 3], &[2])], vec![Rank(3), Rank(1)], Rank(4).into());
    status.rails_down = vec![wireup_core::DownRail::new(Rank(1), "e".into(), Rank(2).into(), "why".into())];
    status.rates.entry("e".into()).or_default().add(1, 2);
    let bytes = crate::status::encode(&status);
    assert_eq!(crate::status::decode(&bytes).as_ref(), Ok(&status));
    assert!((0..bytes.len()).all(|len| crate::status::decode(&bytes[..len]).as_ref() != Ok(&status)));
}
