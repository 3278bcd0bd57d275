use super::*;
use crate::Tag;
use crate::types::ids::{Context, Lane, Topic};

const SOURCE: Source = Source::Member(Incarnation(7));
const FLOW: Flow = Flow { topic: Topic::new(Lane::User, Tag(1)), source: SOURCE };
const OTHER_TAG: Flow = Flow { topic: Topic::new(Lane::User, Tag(2)), ..FLOW };

fn mailbox() -> Mailbox {
    Mailbox::new(Issuer(1), 1 << 20, false)
}

fn died() -> Error {
    Error::new(ErrorKind::PeerFailed, Phase::Transfer, "it has died")
}

/// The one byte `number` arrives, or is announced. Gives the receive that has to fetch it.
fn arrive(mailbox: &mut Mailbox, flow: Flow, number: u8, is_offer: bool) -> Option<OpId> {
    let envelope = Envelope { flow, order: mailbox.next_order(), header: Default::default(), len: 1 };
    let body = if is_offer { Body::Offer(number.into()) } else { Body::Eager([number][..].into()) };
    let mail = Mail { envelope, body, charge: None };
    match mailbox.claim(flow, Size { len: 1, is_offer }) {
        Some(claim) => give(mailbox, claim, mail),
        None => {
            mailbox.keep(mail);
            None
        }
    }
}

fn give(mailbox: &mut Mailbox, claim: Claim, mail: Mail) -> Option<OpId> {
    let op = claim.op;
    if let Body::Offer(_) = mail.body {
        let connection = ConnectionId(op.0, op.1);
        let moving = Moving { connection, offer: 0, origin: Origin { source: Source::Any, order: 0 }, was_given: true };
        mailbox.start_moving(op, mail.envelope, moving);
        return Some(op);
    }
    mailbox.deliver_body(claim, mail.envelope, mail.body);
    None
}

fn post(mailbox: &mut Mailbox, flow: Flow) -> OpId {
    let (op, found) = mailbox.post(flow, None, None);
    found.map(|(claim, mail)| give(mailbox, claim, mail));
    op
}

fn result(mailbox: &mut Mailbox, op: OpId) -> Option<Result<u8, ErrorKind>> {
    Some(match mailbox.ops.take(op)? {
        Completion::Received(message) => Ok(message.payload()[0]),
        Completion::RecvFailed(error, _) => Err(error.kind()),
        other => panic!("{other:?}"),
    })
}

#[test]
fn nothing_that_follows_a_lost_message_can_be_received() {
    let mailbox = &mut mailbox();
    let elsewhere = Flow { source: Source::Member(Incarnation(8)), ..FLOW };
    for (flow, number, is_offer) in [
        (FLOW, 0, false),
        (FLOW, 1, true),
        (FLOW, 2, false),
        (OTHER_TAG, 3, false),
        (elsewhere, 4, true),
        (elsewhere, 5, false),
    ] {
        arrive(mailbox, flow, number, is_offer);
    }
    assert_eq!(mailbox.cut(SOURCE, &died()).len(), 2);
    let got = [FLOW, FLOW, OTHER_TAG].map(|flow| post(mailbox, flow));
    assert_eq!(got.map(|op| result(mailbox, op)), [Some(Ok(0)), None, Some(Ok(3))]);
    assert_eq!(mailbox.purge(|_| true).len(), 2);
}

#[test]
fn a_receive_waits_for_the_earlier_ones_of_its_flow_and_shares_their_fate() {
    for failure in [None, Some(died())] {
        let mailbox = &mut mailbox();
        let [first, second, third, aside] = [FLOW, FLOW, FLOW, OTHER_TAG].map(|flow| post(mailbox, flow));
        for (flow, number, is_offer) in
            [(FLOW, 0, true), (FLOW, 1, false), (FLOW, 2, true), (OTHER_TAG, 3, false), (FLOW, 4, false)]
        {
            arrive(mailbox, flow, number, is_offer);
        }
        mailbox.finish_moving(third, vec![2].into(), None);
        assert_eq!([first, second, third, aside].map(|op| result(mailbox, op)), [None, None, None, Some(Ok(3))]);
        failure.iter().for_each(|error| assert_eq!(mailbox.cut(SOURCE, error).len(), 1));
        mailbox.finish_moving(first, vec![0].into(), failure.clone());
        let expected = [0, 1, 2].map(|number| Some(failure.as_ref().map_or(Ok(number), |error| Err(error.kind()))));
        assert_eq!([first, second, third].map(|op| result(mailbox, op)), expected);
    }
}

#[test]
fn abandoned_receives_give_their_messages_to_later_ones_in_order() {
    let mailbox = &mut mailbox();
    let abandoned = [FLOW; 3].map(|flow| post(mailbox, flow));
    [(0, false), (1, true), (2, false)]
        .into_iter()
        .for_each(|(number, is_offer)| _ = arrive(mailbox, FLOW, number, is_offer));
    [1, 2, 0].into_iter().for_each(|which| mailbox.abandon(abandoned[which]));
    let later = [FLOW; 3].map(|flow| post(mailbox, flow));
    assert_eq!(later.map(|op| result(mailbox, op)), [Some(Ok(0)), None, None]);
    mailbox.finish_moving(abandoned[1], vec![1].into(), None);
    assert_eq!(later.map(|op| result(mailbox, op)), [None, Some(Ok(1)), Some(Ok(2))]);
}

#[test]
fn a_failed_allocation_lets_no_later_message_overtake() {
    let mailbox = &mut mailbox();
    mailbox.max_allocation_bytes = 0;
    let starved = [FLOW; 2].map(|flow| post(mailbox, flow));
    assert_eq!((arrive(mailbox, FLOW, 0, true), arrive(mailbox, FLOW, 1, false)), (None, None));
    assert_eq!(starved.map(|op| result(mailbox, op)), [Some(Err(ErrorKind::Exhausted)); 2]);
    let (_, found) = mailbox.post(FLOW, Some(Buffer::zeroed(1)), None);
    assert_eq!(found.unwrap().1.body, Body::Offer(0));
}

#[test]
fn contexts_keep_one_tag_apart() {
    let mailbox = &mut mailbox();
    let inner = Flow { topic: Topic { context: Context(1), ..FLOW.topic }, ..FLOW };
    let ops = [Flow { source: Source::Any, ..FLOW }, inner].map(|flow| post(mailbox, flow));
    arrive(mailbox, inner, 1, false);
    assert_eq!(ops.map(|op| result(mailbox, op)), [None, Some(Ok(1))]);
}

#[test]
fn only_watched_operations_are_listed_and_each_once() {
    let mailbox = &mut mailbox();
    let [early, unwatched, late] = [FLOW; 3].map(|flow| post(mailbox, flow));
    mailbox.ops.watch(late);
    (0..3).for_each(|number| _ = arrive(mailbox, FLOW, number, false));
    mailbox.ops.watch(early);
    assert_eq!(std::iter::from_fn(|| mailbox.ops.poll_done()).collect::<Vec<_>>(), [late, early]);
    assert!(mailbox.ops.is_done(unwatched));
}
