//! Golden bytes that pin the wire format, and seeded mutations of a sound input for every decoder.

use fastrand::Rng;

use super::*;
use crate::advert::Identity;
use crate::frame::{Lane, Pull};
use crate::handshake::Purpose;
use crate::roster::Entry;
use crate::transport::Nic;
use crate::{Epoch, Secret, Tag};

fn identity() -> Identity {
    let nics = vec![Nic::new("e", Some(([10, 0, 0, 1].into(), 24)), vec![0xAA, 0xBB])];
    Identity { incarnation: Incarnation(2), host: "h".into(), pid: 3, advert: Advert { network: 4, nics } }
}

fn hello() -> Hello {
    Hello {
        purpose: Purpose::Pair { epoch: Epoch(5), local: Rank(6), peer: Rank(7) },
        from: identity(),
        to: Incarnation(1),
        serial: 0,
        connector: true,
        resumes: false,
        heartbeats: true,
        rail: (0, 1),
        generation: 8,
        padded: false,
        nonce: [9; 16],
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

const IDENTITY: &str = "0200000000000000 03000000 010068 0400000000000000 01 010065 040a00000118 0200aabb";

/// For each decoder, something that it accepts.
fn samples() -> Vec<Vec<u8>> {
    let unsealed = |(packet, _): (Vec<u8>, _)| packet[..packet.len() - 32].to_vec();
    let record =
        written(|out| Record::Eager { lane: Lane::User, tag: Tag(1), header: b"h", payload: b"pp" }.encode(out));
    let entry = Entry { identity: identity(), data: Some(identity().advert) };
    let roster = Roster::seal(Epoch(1), [Some(&entry), Some(&entry)].into_iter()).unwrap().bytes().to_vec();
    let join = written(|out| {
        out.extend([1, 1, 0, 0, 0, 9, 0, 0, 0, 255, 255, 255, 255, 0, 0, 0, 0, 0, 0]);
        entry.encode(out);
    });
    let mut overlay = Overlay::new(Rank(0), 9, FailurePolicy::Isolate);
    let error = crate::Error::new(crate::ErrorKind::PeerFailed, crate::Phase::Join, "x").blaming(Rank(4));
    overlay.handle_failure(error, false, Time::ZERO);
    let news = std::iter::from_fn(|| overlay.poll_action()).find_map(|action| match action {
        crate::overlay::OverlayAction::Send(_, bytes) => Some(bytes.to_vec()),
        _ => None,
    });
    vec![
        Address::new("tcp", 1, &identity()).unwrap().as_bytes().to_vec(),
        unsealed(hello().encode(&Config::default())),
        unsealed(
            Welcome { from: identity(), heartbeats: true, nonce: [1; 16], padded: false }
                .encode(&Config::default(), &[0; 32]),
        ),
        written(|out| Frame::Pull(Pull { label: 1, offer: 2, offset: 3, len: 4 }).encode(out)),
        record.clone(),
        record.repeat(3),
        join,
        roster,
        news.unwrap(),
        vec![0; 46],
        written(|out| identity().advert.encode(out)).repeat(2),
        b"^=eth0, 10.0.0.0/8".to_vec(),
    ]
}

#[test]
fn golden_bytes() {
    let golden = |bytes: &[u8], expected: &str| assert_eq!(hex(bytes), expected.replace(' ', ""));
    let samples = samples();
    golden(&samples[0], "01 e1bf 01000000 0200000000000000 0400000000000000 01000000 040a00000118 0200aabb");
    let start =
        "776972657570 0100 0100 0000000000000000 00 0600776972657570 0000 01 0500000000000000 06000000 07000000";
    let end = format!("0100000000000000 0000000000000000 01 00 01 0001 08000000 {}", "09".repeat(16));
    golden(&samples[1], &format!("{start} {IDENTITY} {end}"));
    golden(&samples[2], &format!("01 0100 0000000000000000 01 {} {IDENTITY}", "01".repeat(16)));
    golden(&samples[3], "07 0100000000000000 0200000000000000 0300000000000000 04000000");
    golden(&samples[4], "13000000 01 00 0100000000000000 010068 7070");
    golden(
        &written(|out| Frame::Stream { acked: 1, offset: 2, bytes: b"x" }.encode(out)),
        "04 0100000000000000 0200000000000000 78",
    );
    golden(&samples[7][..20], "0100000000000000 02000000 14000000 50000000");
    // The proof, as an independent implementation of HMAC-SHA-256 computes it.
    golden(&hello().encode(&Config::default()).1, "f9a188a5314ce5a943f4ce7a5ad657fe8706556a5f2eb4140cce6715da099817");
}

#[test]
fn a_version_out_of_range_is_refused_by_name() {
    let mut packet = samples().swap_remove(1);
    packet[6..10].copy_from_slice(&[7, 0, 9, 0]);
    let refusal =
        Hello::check(&sealed(&Config::default(), 1, &[], &packet), &Config::default(), Incarnation(1)).unwrap_err();
    assert_eq!(refusal.reason, "the dialler speaks protocol versions 7 to 9, and the listener 1 to 1");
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
