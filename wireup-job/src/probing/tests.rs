//! Golden bytes that pin the control messages, and seeded mutations of a sound input for every decoder.

use fastrand::Rng;
use wireup_core::internal::{Advert, Context, Identity, Incarnation, epoch};
use wireup_core::transport::Nic;
use wireup_core::{Error, ErrorKind, Phase, Status};

use super::*;
use crate::admission::messages::Application;
use crate::generations::Lineage;
use crate::generations::agreement::{Note, Verdict, Word};
use crate::overlay::calls::Call;
use crate::overlay::{OverlayAction, news_of};
use crate::rendezvous::Claim;
use crate::rendezvous::messages::{Message, Presence};
use crate::roster::{Entry, Roster};

fn entry() -> Entry {
    let advert = Advert {
        network: 4,
        revision: 0,
        nics: vec![Nic::new("e", Some(([10, 0, 0, 1].into(), 24)), vec![0xAA, 0xBB])],
    };
    let identity = Identity { incarnation: Incarnation(2), host: "h".into(), pid: 3, advert: advert.clone() };
    Entry { identity, data: Some(advert) }
}

fn error() -> Error {
    Error::new(ErrorKind::PeerFailed, Phase::Join, "x").blaming(Rank(4))
}

fn page() -> Page {
    Roster::seal(epoch(1), [Some(&entry()), Some(&entry())].into_iter()).unwrap().pages().next().unwrap()
}

fn call() -> CallMessage {
    let (called, refusing) = (Rank(3).into(), Default::default());
    CallMessage::Call(Call { caller: Rank(1), serial: 2, side: 1, called, refusing })
}

/// For each decoder, something that it accepts.
fn samples() -> Vec<Vec<u8>> {
    let mut join = vec![1, 255, 255, 255, 255, 1, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    entry().encode(&mut join);
    let application = Application { claim: Some(Rank(1)), transport: "t".into(), entry: entry() };
    let successor = Verdict::Successor { gone: Rank(2).into(), newcomers: [application.encode()].into() };
    let note = Note { step: 0, gone: Rank(2).into(), word: Word::Report(Wish::Successor(None), Some((1, successor))) };
    let (lineage, members) = (Lineage { number: 1, survivors: Rank(0).into() }, [(Rank(2), (Rank(1), entry()))].into());
    let welcome = Welcome { epoch: epoch(1), lineage, seat_count: 3, members }.pieces().remove(0);
    vec![
        join,
        page().bytes.to_vec(),
        news_of(&error(), false).to_vec(),
        vec![0; 46],
        call().encode().to_vec(),
        RecoveryMessage::Note(note).encode(1),
        AdmissionMessage::Apply(application).encode(),
        welcome[2..].to_vec(),
        ViewMessage::Broken { number: 2, error: error() }.encode(Context(1)).to_vec(),
    ]
}

const ENTRY: &str = "0200000000000000 03000000 010068 0400000000000000 00000000 01 010065 040a00000118 0200aabb \
                     01 0400000000000000 00000000 01 010065 040a00000118 0200aabb";
/// `peer-failed`, `join`, rank 4, `x`.
const ERROR: &str = "0b00706565722d6661696c6564 04006a6f696e 01000000 04000000 05000000 010078";

#[track_caller]
fn golden(bytes: &[u8], expected: &str) {
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), expected.replace(' ', ""));
}

#[test]
fn golden_bytes_of_a_call_and_its_vouch() {
    let vouch = CallMessage::Vouch { caller: Rank(1), alive: Rank(3).into() };
    for (message, expected) in [
        (call(), "12 01000000 0200000000000000 01 01000000 03000000 04000000 00000000"),
        (vouch, "13 01000000 01000000 03000000 04000000"),
    ] {
        golden(&message.encode(), expected);
        assert_eq!(CallMessage::decode(&message.encode(), 9), Ok(Some(message)));
    }
}

#[test]
fn golden_bytes_of_every_message_of_the_rendezvous() {
    let (size_origin, transport, transport_origin) = ("s".into(), "t".into(), "o".into());
    let claim = Box::new(Claim {
        rank: Some(Rank(1)),
        size: 9,
        size_origin,
        transport,
        transport_origin,
        is_encrypted: true,
        entry: entry(),
    });
    let (rank, identity) = (Rank(1), ENTRY.split(" 01 0400").next().unwrap());
    let seats = [Presence::Attached, Presence::GaveUp, Presence::Lost].map(|presence| (rank, 2, presence));
    let (claimed, wards) = (format!("01000000 09000000 010073 010074 01006f 01 {ENTRY}"), vec![*claim.clone()]);
    let partial = Roster::seal_with(epoch(1), 1, [Some(&entry()), None].into_iter(), Some(error())).unwrap();
    for (message, expected) in [
        (Message::Join { claim: claim.clone(), avoid: None, wards: Vec::new() }, format!("01 ffffffff {claimed}")),
        (
            Message::Join { claim: claim.clone(), avoid: Some(rank), wards: wards.clone() },
            format!("01 01000000 {claimed} {claimed}"),
        ),
        (Message::Entrust(claim), format!("09 {claimed}")),
        (
            Message::Wards { speaker: rank, incarnation: Incarnation(2), wards },
            format!("0a 01000000 0200000000000000 {claimed}"),
        ),
        (Message::Seated { speaker: rank, ranks: vec![Some(Rank(2)), None] }, "0b 01000000 02000000 ffffffff".into()),
        (Message::Kept { rank, speaker: Rank(2) }, "0e 01000000 02000000".into()),
        (Message::Placed { rank, ticket: 2, parent: None }, "02 01000000 02000000 ffffffff".into()),
        (
            Message::Placed { rank, ticket: 2, parent: Some((Rank(3), entry().identity)) },
            format!("02 01000000 02000000 03000000 {identity}"),
        ),
        (Message::Attach { rank, ticket: 2 }, "03 01000000 02000000".into()),
        (Message::Report(seats.into()), "04 01000000 02000000 01 01000000 02000000 02 01000000 02000000 03".into()),
        (Message::Progress(Rank(4).into()), "05 01000000 04000000 05000000".into()),
        (
            Message::Roster(page(), None),
            format!("06 0100000000000000 02000000 0c 0000 17000000 5b000000 {ENTRY} {ENTRY}"),
        ),
        (Message::Fail(error()), format!("07 {ERROR}")),
        (
            Message::Roster(partial.pages().next().unwrap(), Some(error())),
            format!("0c {ERROR} 0100000000000000 02000000 01 0000 17000000 ffffffff {ENTRY}"),
        ),
        (Message::Hurry, "0d".into()),
        (Message::Hindered(Some("h".into())), "08 010068".into()),
        (Message::Hindered(None), "08 0000".into()),
    ] {
        golden(&message.encode(), &expected);
        assert_eq!(Message::decode(&message.encode(), 9), Ok(message));
    }
}

#[test]
fn golden_bytes_of_the_news() {
    golden(&news_of(&error(), true), &format!("10 00 0100 01 {ERROR} 00000000 00000000 0000000000000000 00"));
    let mut overlay = Overlay::new(Rank(0), 9, FailurePolicy::Isolate);
    overlay.handle_failure(error(), false, Time::ZERO);
    overlay.handle_left(Rank(6), Time::ZERO);
    overlay.handle_finished(2, true, Time::ZERO);
    overlay.handle_entered(3, None, Time::ZERO);
    overlay.time_wait(Time::ZERO);
    overlay.handle_timeout(Time::ZERO + std::time::Duration::from_secs(1));
    while overlay.poll_action().is_some() {}
    overlay.handle_linked(Rank(1));
    let Some(OverlayAction::Send(_, news)) = overlay.poll_action() else { panic!("a new neighbour is told nothing") };
    let (failed, left, stall) =
        ("01000000 04000000 05000000", "01000000 06000000 07000000", "01000000 00000000 01000000");
    golden(&news, &format!("10 00 0100 00 {ERROR} {failed} {left} 0200000000000000 01 0300000000000000 {stall}"));
}

#[test]
fn golden_bytes_of_a_status() {
    let mut status = Status::new("j".into(), "a".into(), Some(Rank(1)), 9, Phase::Join);
    (status.collective, status.missing, status.error) = (Some(2), Rank(4).into(), Some(error()));
    status.hosts.insert(Rank(4), "h".into());
    let sets = "00000000 01000000 04000000 05000000 00000000 00000000 00000000";
    let bytes = status::encode(&status);
    golden(
        &bytes,
        &format!(
            "01006a 010061 01000000 09000000 04006a6f696e 0200000000000000 {sets} 01 {ERROR} 0100 04000000 010068"
        ),
    );
    assert_eq!(status::decode(&bytes), Ok(status));
}

#[test]
fn decoders_survive_mutations_of_sound_input() {
    let mut rng = Rng::with_seed(1);
    for (which, sample) in (0u8..).zip(samples()) {
        let sound = [&[which][..], &sample].concat();
        assert!(probe_decoder(&sound), "decoder {which} refuses its sample");
        for _ in 0..3000 {
            let mut input = sound.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(1..=input.len());
                match (rng.u8(..8), input.get_mut(at)) {
                    (0, _) => input.truncate(at),
                    (1, _) | (_, None) => input.insert(at, rng.u8(..)),
                    (kind, Some(byte)) => *byte = if kind < 5 { rng.u8(..) } else { [0, 1, 255][rng.usize(..3)] },
                }
            }
            probe_decoder(&input);
        }
    }
}
