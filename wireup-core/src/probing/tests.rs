//! Golden bytes that pin the wire format, and seeded mutations of a sound input for every decoder.

use fastrand::Rng;

use super::*;
use crate::transport::Nic;
use crate::types::ids::{Context, Lane, Topic};
use crate::wire::advert::Identity;
use crate::wire::frame::Pull;
use crate::wire::handshake::{Grounds, Purpose, Refusal};
use crate::{Epoch, Secret, Tag};

fn identity() -> Identity {
    let nics = vec![Nic::new("e", Some(([10, 0, 0, 1].into(), 24)), vec![0xAA, 0xBB])];
    Identity { incarnation: Incarnation(2), host: "h".into(), pid: 3, advert: Advert { network: 4, revision: 1, nics } }
}

fn hello() -> Hello {
    Hello {
        features: 0,
        purpose: Purpose::Member { epoch: Epoch(5), local: 6, peer: 7 },
        from: identity(),
        to: Incarnation(1),
        serial: 0,
        connector: true,
        resumes: false,
        heartbeats: true,
        rail: (0, 1),
        generation: 8,
        padded_bytes: 0,
        nonce: [9; 16],
        dialled: vec![0xCC],
    }
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

const IDENTITY: &str = "0200000000000000 03000000 010068 0400000000000000 01000000 01 010065 040a00000118 0200aabb";

/// For each decoder, something that it accepts.
fn samples() -> Vec<Vec<u8>> {
    let unsealed = |(packet, _): (Vec<u8>, _)| packet[..packet.len() - 32].to_vec();
    let record = written(|out| {
        Record::Eager { topic: Topic::new(Lane::User, Tag(1)), header: b"h", payload: b"pp" }.encode(out)
    });
    vec![
        Address::new("tcp", 1, &identity()).unwrap().as_bytes().to_vec(),
        unsealed(hello().encode(&Config::default())),
        unsealed(
            Welcome {
                features: 0,
                from: identity(),
                heartbeats: true,
                nonce: [1; 16],
                seen: vec![0xDD],
                first: vec![0xEE],
                padded_bytes: 0,
            }
            .encode(&Config::default(), &[0; 32]),
        ),
        written(|out| Frame::Pull(Pull { label: 1, offer: 2, offset: 3, len: 4 }).encode(out)),
        record.clone(),
        record.repeat(3),
        written(|out| identity().advert.encode(out)).repeat(2),
        b"^=eth0, 10.0.0.0/8".to_vec(),
    ]
}

#[track_caller]
fn golden(bytes: &[u8], expected: &str) {
    assert_eq!(hex(bytes), expected.replace(' ', ""));
}

fn leaving() -> Refusal {
    Refusal { last_words: b"n"[..].into(), ..Refusal::new(Grounds::Leaving, "r") }
}

#[test]
fn golden_bytes_of_every_frame() {
    for (frame, expected) in [
        (Frame::Refusal(leaving()), "02 04 010072 01006e".into()),
        (Frame::Confirm([7; 32]), format!("03 {}", "07".repeat(32))),
        (Frame::Stream { acked: 1, offset: 2, bytes: b"x" }, "04 0100000000000000 0200000000000000 78".into()),
        (Frame::Ping(1), "05 0100000000000000".into()),
        (Frame::Pong(1), "06 0100000000000000".into()),
        (
            Frame::Pull(Pull { label: 1, offer: 2, offset: 3, len: 4 }),
            "07 0100000000000000 0200000000000000 0300000000000000 04000000".into(),
        ),
    ] {
        let bytes = written(|out| frame.encode(out));
        golden(&bytes, &expected);
        assert_eq!(Frame::decode(&mut Reader(&bytes)), Ok(frame));
    }
    let grounds = [Grounds::Foreign, Grounds::Replaced, Grounds::Unwanted, Grounds::Leaving, Grounds::Condemned];
    assert_eq!(grounds.map(|grounds| Refusal::new(grounds, "").encode()[1]), [1, 2, 3, 4, 5]);
}

#[test]
fn golden_bytes_of_every_record() {
    let (plain, lane) = (Topic::new(Lane::User, Tag(1)), Lane::Collective);
    let topic = Topic { lane, context: Context(2), tag: Tag(1) };
    let mut moved = identity().advert;
    moved.nics = vec![moved.nics[0].withdrawn(), Nic { is_outside: true, ..moved.nics[0].clone() }];
    for (record, expected) in [
        (Record::Eager { topic: plain, header: b"h", payload: b"pp" }, "13000000 01 00 0100000000000000 010068 7070"),
        (Record::Eager { topic, header: b"", payload: b"" }, "18000000 01 81 0200000000000000 0100000000000000 0000"),
        (
            Record::Offer { topic: plain, header: b"h", len: 3 },
            "19000000 02 00 0100000000000000 010068 0300000000000000",
        ),
        (Record::Settled { offer: 2, taken: true }, "0e000000 03 0200000000000000 01"),
        (Record::Credit { lane, limit: 2, spent: true }, "0f000000 04 01 0200000000000000 01"),
        (Record::Blocked { lane, wanted: 2 }, "0e000000 05 01 0200000000000000"),
        (Record::Control(b"c"), "06000000 06 63"),
        (Record::Close, "05000000 07"),
        (Record::Closing, "05000000 08"),
        (Record::Withdrawn { offer: 2 }, "0d000000 0a 0200000000000000"),
        (
            Record::Advert(Box::new(moved)),
            "25000000 09 0400000000000000 01000000 02 010065 00 0000 010065 0c0a00000118 0200aabb",
        ),
    ] {
        let bytes = written(|out| record.encode(out));
        golden(&bytes, expected);
        assert_eq!(Record::decode(&bytes), Ok(record));
    }
}

#[test]
fn golden_bytes_of_the_handshake() {
    for (purpose, expected) in [(Purpose::Listener(3), "00 03000000"), (Purpose::Join, "02"), (Purpose::Status, "03")] {
        let (packet, _) = Hello { purpose, ..hello() }.encode(&Config::default());
        let expected = format!("{expected} {IDENTITY}");
        golden(&packet[29..][..expected.replace(' ', "").len() / 2], &expected);
    }
    let samples = samples();
    golden(&samples[0], "01 e1bf 01000000 0200000000000000 0400000000000000 01000000 040a00000118 0200aabb");
    let start =
        "776972657570 0200 0200 0000000000000000 00 0600776972657570 0000 01 0500000000000000 06000000 07000000";
    let end = format!("0100000000000000 0000000000000000 01 00 01 0001 08000000 {} 0100cc", "09".repeat(16));
    golden(&samples[1], &format!("{start} {IDENTITY} {end}"));
    golden(&samples[2], &format!("01 0200 0000000000000000 01 {} {IDENTITY} 0100dd 0100ee", "01".repeat(16)));
    // The proofs, as an independent implementation of HMAC-SHA-256 computes them.
    golden(
        &leaving().answer(&Config::default(), &[0; 32])[8..],
        "82e2db02fca62bcc7fb5165d5c18fa06f320e4f2d27503b4b0a3fe74b861960a",
    );
    golden(
        &crate::wire::handshake::hold(&Config::default(), &[0; 32]),
        "08 924e4750c6fc45d7b6f5842b018a3bd4ad3f786eca7563056349f5dc463f9ff4",
    );
    golden(&hello().encode(&Config::default()).1, "dcb762606d59796687128e2ad18f42bfb28ee3a7526cbaf1a8d6919ddaba374c");
}

#[test]
fn a_version_out_of_range_is_refused_by_name() {
    let mut packet = samples().swap_remove(1);
    packet[6..10].copy_from_slice(&[7, 0, 9, 0]);
    let refusal =
        Hello::check(&sealed(&Config::default(), 1, &[], &packet), &Config::default(), Incarnation(1)).unwrap_err();
    assert_eq!(refusal.reason, "the dialler speaks protocol versions 7 to 9, and the listener 2 to 2");
}

#[test]
fn no_bit_of_a_hello_can_be_changed_without_the_secret() {
    let config = Config { secret: Some(Secret::new("s")), ..Config::default() };
    let (packet, _) = hello().encode(&config);
    assert!(Hello::check(&packet, &config, Incarnation(1)).is_ok());
    for bit in 0..packet.len() * 8 {
        let mut forged = packet.clone();
        forged[bit / 8] ^= 1 << (bit % 8);
        assert!(Hello::check(&forged, &config, Incarnation(1)).is_err(), "bit {bit}");
    }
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
