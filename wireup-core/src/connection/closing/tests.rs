use super::*;
use crate::Tag;
use crate::types::ids::{Lane, Topic};

const UNHEARD: Option<Cause> = Some(Cause::Closed { acknowledged: false });

fn at(ms: u64) -> Time {
    Time::ZERO + Duration::from_millis(ms)
}

fn closing() -> Closing {
    Closing::new(at(0), Duration::from_secs(60))
}

fn with_a_message() -> Outbox {
    let mut outbox = Outbox::new();
    assert!(outbox.try_eager(Topic::new(Lane::User, Tag(0)), b"", b"last"));
    outbox
}

fn last_record(outbox: &Outbox) -> Record<'_> {
    let unsent = outbox.stream.unsent();
    Record::decode(&unsent[unsent.len() - 5..]).unwrap()
}

#[test]
fn the_goodbye_waits_for_the_last_acknowledgement() {
    let (mut closing, mut outbox) = (closing(), with_a_message());
    let message_end = outbox.stream.end();
    for _ in 0..2 {
        assert_eq!((closing.advance(true, &mut outbox, at(0)), closing.goodbye_end()), (None, None));
        assert_eq!((last_record(&outbox), outbox.stream.end()), (Record::Closing, message_end + 5));
    }
    outbox.stream.handle_ack(message_end).unwrap();
    assert_eq!(closing.advance(true, &mut outbox, at(1)), None);
    assert_eq!((last_record(&outbox), closing.goodbye_end()), (Record::Close, Some(message_end + 10)));
    outbox.stream.handle_ack(message_end + 9).unwrap();
    assert_eq!(closing.advance(true, &mut outbox, at(2)), None);
    outbox.stream.handle_ack(message_end + 10).unwrap();
    assert_eq!(closing.advance(true, &mut outbox, at(3)), Some(Cause::Closed { acknowledged: true }));
}

#[test]
fn with_no_link_only_what_is_owed_holds_a_close_up() {
    assert_eq!(closing().advance(false, &mut Outbox::new(), at(0)), UNHEARD);
    assert_eq!(closing().advance(false, &mut with_a_message(), at(0)), None);
    for (owed, expected) in [(false, UNHEARD), (true, None)] {
        let (mut closing, mut outbox) = (closing(), Outbox::new());
        outbox.push_control(b"news", owed);
        assert_eq!((closing.advance(false, &mut outbox, at(0)), closing.goodbye_end()), (expected, None));
    }
}

#[test]
fn a_goodbye_that_nobody_answers_lingers_for_a_second_and_longer_if_the_peer_is_heard() {
    for (heard_at, over_at) in [(100, 1100), (500, 1500), (1100, 2100)] {
        let (mut closing, mut outbox) = (closing(), Outbox::new());
        closing.advance(true, &mut outbox, at(100));
        assert_eq!(closing.handle_timeout(&outbox, at(heard_at), at(1099)), None);
        assert_eq!(closing.next_deadline(&outbox), at(1100));
        if over_at > 1100 {
            assert_eq!(closing.handle_timeout(&outbox, at(heard_at), at(1100)), None);
        }
        assert_eq!(closing.next_deadline(&outbox), at(over_at));
        assert_eq!(closing.handle_timeout(&outbox, at(over_at.min(heard_at * 3 - 200)), at(over_at)), UNHEARD);
    }
}

#[test]
fn what_is_owed_is_waited_for_until_the_deadline_unless_this_process_was_away() {
    let (mut closing, mut outbox) = (closing(), Outbox::new());
    outbox.push_control(b"news", true);
    closing.advance(true, &mut outbox, at(0));
    assert_eq!(closing.handle_timeout(&outbox, at(0), at(1000)), None);
    for back in [60_000, 90_000] {
        assert_eq!(closing.clone().handle_timeout(&outbox, at(0), at(back)), None);
    }
    for step in [15_000, 30_000, 45_000] {
        assert_eq!(closing.next_deadline(&outbox), at(step));
        assert_eq!(closing.handle_timeout(&outbox, at(0), at(step)), None);
    }
    assert_eq!(closing.next_deadline(&outbox), at(60_000));
    assert_eq!(closing.handle_timeout(&outbox, at(0), at(60_000)), Some(Cause::Undelivered));
}
