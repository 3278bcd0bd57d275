//! The handshake, from the side of a dialler that the tests play by hand.

mod resting;

use bytes::Bytes;

use super::*;
use crate::link::lobby::Admission;
use crate::testing::{Recorder, identity, local};
use crate::transport::Sink;
use crate::wire::codec::Reader;
use crate::wire::frame::Frame;
use crate::wire::handshake::{Grounds, Hello, Proof, Refusal, Welcome};
use crate::{Epoch, Secret};

const PURPOSE: Purpose = Purpose::Member { epoch: Epoch(1), local: 0, peer: 0 };

#[derive(Clone, Debug)]
struct Fixed(Admission);

impl Gate for Fixed {
    fn vet(&self, _: &Hello) -> Admission {
        self.0.clone()
    }

    fn last_words(&self) -> Bytes {
        Bytes::from_static(b"the group has failed")
    }
}

/// The welcome and the proof that confirms it, or the refusal.
type Answer = Result<(Welcome, Proof), Refusal>;

struct Rig {
    hub: Hub<Fixed>,
    transport: Recorder,
    links: u64,
}

impl Rig {
    fn new(admission: Admission) -> Rig {
        let mut transport = Recorder::new();
        let hub = Hub::new(&mut transport, local().config, Fixed(admission), HubRole::First).unwrap();
        Rig { hub, transport, links: 100 }
    }

    fn hello(&self, nonce: u8) -> Hello {
        Hello {
            dialled: Vec::new(),
            features: 0,
            purpose: PURPOSE,
            from: identity(2),
            to: self.hub.me().incarnation,
            serial: 0,
            connector: true,
            resumes: false,
            heartbeats: false,
            rail: (0, 0),
            generation: 1,
            nonce: [nonce; 16],
            padded_bytes: 0,
        }
    }

    /// Says `hello` on a new link, and gives that with what the dialler makes of the answer, if there is one.
    fn greet(&mut self, hello: &Hello) -> (LinkId, Option<Answer>) {
        self.links += 1;
        let (link, (packet, proof)) = (LinkId(self.links), hello.encode(self.hub.config()));
        self.hub.accepted(link, &"a test");
        self.hub.packet(link, &packet);
        self.hub.flush(&mut self.transport);
        let answer = self.transport.packets.iter().find(|packet| packet.0 == link);
        (link, answer.map(|answer| Welcome::check(&answer.1, self.hub.config(), &proof)))
    }

    fn confirm(&mut self, link: LinkId, proof: Proof) {
        let mut packet = Vec::new();
        Frame::Confirm(proof).encode(&mut packet);
        self.hub.packet(link, &packet);
        self.hub.flush(&mut self.transport);
    }

    fn connect(&mut self, hello: &Hello) -> &Live {
        let (link, answer) = self.greet(hello);
        self.confirm(link, answer.unwrap().unwrap().1);
        self.hub.connections().next().unwrap()
    }

    fn refusal(&mut self, hello: &Hello) -> Refusal {
        self.greet(hello).1.unwrap().unwrap_err()
    }
}

#[test]
fn a_refusal_carries_news_only_with_a_proof() {
    let mut rig = Rig::new(Admission::refuse(Grounds::Leaving, "it has closed"));
    let hello = rig.hello(1);
    let refusal = rig.refusal(&hello);
    assert_eq!((refusal.grounds, &refusal.last_words[..]), (Grounds::Leaving, &b"the group has failed"[..]));

    let (config, proof) = (rig.hub.config(), hello.encode(rig.hub.config()).1);
    let stranger = Config { secret: Some(Secret::new("a guess")), ..Config::default() };
    for grounds in [Grounds::Unwanted, Grounds::Leaving, Grounds::Condemned] {
        let claim = Refusal { grounds, ..refusal.clone() };
        for forged in [claim.encode(), claim.answer(&stranger, &proof), claim.answer(config, &[0; 32])] {
            assert_eq!(Welcome::check(&forged, config, &proof), Err(Refusal::new(Grounds::Foreign, "it has closed")));
        }
    }
}

#[test]
fn a_repeated_hello_gets_no_place_in_the_lobby() {
    let mut rig = Rig::new(Admission::Admit);
    let hello = rig.hello(1);
    assert!(rig.greet(&hello).1.unwrap().is_ok());
    (0..300).for_each(|_| assert!(rig.refusal(&hello).reason.contains("repeat")));
    assert!(rig.transport.accepting && rig.hub.hindrance().is_none());
    (2..=255).for_each(|nonce| _ = rig.greet(&rig.hello(nonce)));
    assert!(rig.transport.accepting);
    rig.greet(&rig.hello(0));
    assert!(!rig.transport.accepting && rig.hub.hindrance().unwrap().contains("256 links"));
}

#[test]
fn a_hello_for_another_life_of_the_process_is_refused() {
    let mut rig = Rig::new(Admission::Admit);
    assert_eq!(rig.refusal(&Hello { to: Incarnation(5), ..rig.hello(1) }).grounds, Grounds::Replaced);
}

#[test]
fn nothing_is_admitted_without_the_right_confirmation() {
    let mut rig = Rig::new(Admission::Admit);
    let (link, _) = rig.greet(&rig.hello(1));
    rig.confirm(link, [0; 32]);
    assert!(rig.hub.is_empty() && rig.hub.poll_warning().unwrap().contains("did not prove itself"));
}

#[test]
fn a_connection_that_is_resumed_is_never_started_afresh() {
    let mut rig = Rig::new(Admission::Admit);
    assert_eq!(rig.refusal(&Hello { resumes: true, ..rig.hello(1) }).grounds, Grounds::Leaving);
    rig.connect(&rig.hello(2));
    rig.hub.leave();
    assert_eq!(rig.connect(&Hello { resumes: true, generation: 2, ..rig.hello(3) }).link_count(), 2);
    assert_eq!(rig.refusal(&Hello { serial: 1, ..rig.hello(4) }).grounds, Grounds::Leaving);
    assert_eq!(rig.refusal(&Hello { purpose: Purpose::Listener(1), ..rig.hello(5) }).grounds, Grounds::Unwanted);
}

#[test]
fn opening_a_connection_that_the_peer_has_just_begun_gives_that_one() {
    let mut rig = Rig::new(Admission::Admit);
    let accepted = rig.connect(&rig.hello(1)).id();
    let (peer, never) = (identity(2), Duration::MAX);
    let terms =
        Terms { purpose: PURPOSE, peer, serial: 0, connector: false, pinned: None, hold_back: never, timeout: never };
    assert_eq!((rig.hub.open(terms), rig.hub.connections().count()), (accepted, 1));
}

#[test]
fn a_welcomed_dialler_hears_of_a_close_that_comes_before_its_confirmation() {
    let mut rig = Rig::new(Admission::Admit);
    let (peer, never) = (identity(2), Duration::MAX);
    let terms =
        Terms { purpose: PURPOSE, peer, serial: 0, connector: false, pinned: None, hold_back: never, timeout: never };
    let connection = rig.hub.open(terms);
    let (link, answer) = rig.greet(&rig.hello(1));
    assert!(answer.unwrap().is_ok());
    rig.hub.leave();
    rig.hub.close(connection, never);
    rig.hub.flush(&mut rig.transport);
    let last = rig.transport.packets.iter().rfind(|packet| packet.0 == link).unwrap();
    assert!(matches!(Frame::decode(&mut Reader(&last.1)), Ok(Frame::Refusal(it)) if it.grounds == Grounds::Leaving));
}

#[test]
fn a_link_has_only_the_features_of_both_ends() {
    let mut rig = Rig::new(Admission::Admit);
    let (link, answer) = rig.greet(&Hello { features: u64::MAX, ..rig.hello(1) });
    let (welcome, confirm) = answer.unwrap().unwrap();
    rig.confirm(link, confirm);
    assert_eq!((welcome.features, rig.hub.connections().next().unwrap().features()), (0, 0));

    let (packet, _) = Welcome { features: 1, ..welcome }.encode(rig.hub.config(), &[0; 32]);
    assert!(Welcome::check(&packet, rig.hub.config(), &[0; 32]).unwrap_err().reason.contains("not offered"));
}

#[test]
fn a_dialler_of_version_1_is_told_both_versions_in_a_form_that_it_reads() {
    let mut rig = Rig::new(Admission::Admit);
    let (mut packet, _) = rig.hello(1).encode(rig.hub.config());
    packet[6..10].copy_from_slice(&[1, 0, 1, 0]);
    rig.hub.accepted(LinkId(1), &"a test");
    rig.hub.packet(LinkId(1), &packet);
    rig.hub.flush(&mut rig.transport);
    let reason = b"the dialler speaks protocol versions 1 to 1, and the listener 2 to 2";
    assert_eq!(rig.transport.packets[0].1, [&[2, 1, reason.len() as u8, 0][..], reason, &[0, 0]].concat());
}

#[test]
fn a_dialler_is_told_where_it_was_seen() {
    let mut rig = Rig::new(Admission::Admit);
    let (link, (packet, proof)) = (LinkId(1), rig.hello(1).encode(rig.hub.config()));
    rig.hub.accepted(link, &"a test");
    rig.hub.came_from(link, b"a gateway");
    rig.hub.packet(link, &packet);
    rig.hub.flush(&mut rig.transport);
    let (welcome, _) = Welcome::check(&rig.transport.packets[0].1, rig.hub.config(), &proof).unwrap();
    assert_eq!(welcome.seen, b"a gateway");
}

#[test]
fn only_the_first_end_gives_up_a_guess_that_a_better_rail_has_made_needless() {
    for (dialler_is_first, links_left) in [(true, 3), (false, 2)] {
        let mut rig = Rig::new(Admission::Admit);
        for (nonce, rail) in (0..).zip([(0, 1), (0, 0), (1, 1)]) {
            rig.connect(&Hello { rail, connector: dialler_is_first, ..rig.hello(nonce) });
        }
        assert_eq!(rig.hub.connections().next().unwrap().link_count(), links_left);
    }
}

#[test]
fn a_hub_is_busy_until_what_it_has_sent_has_left() {
    let mut rig = Rig::new(Admission::Admit);
    let id = rig.connect(&Hello { connector: false, ..rig.hello(1) }).id();
    for flushes in [false, true] {
        rig.transport.flushes = flushes;
        rig.hub.send_control(id, b"news", false);
        rig.hub.flush(&mut rig.transport);
        assert_eq!(rig.hub.is_busy(), !flushes);
    }
}

#[test]
fn an_idle_hub_wakes_only_to_ping_and_does_so_for_all_its_links_at_once() {
    let at_millis = |millis| Time::ZERO + Duration::from_millis(millis);
    let mut rig = Rig::new(Admission::Admit);
    for (number, millis) in [(2, 100), (3, 700)] {
        rig.hub.set_now(at_millis(millis));
        let mut from = identity(number);
        from.advert.nics.truncate(1);
        let (peer, hold_back, timeout) = (from.clone(), Duration::ZERO, Duration::from_secs(60));
        rig.hub.open(Terms { purpose: PURPOSE, peer, serial: 0, connector: true, pinned: None, hold_back, timeout });
        rig.connect(&Hello { from, heartbeats: true, connector: false, ..rig.hello(number) });
    }
    let mut wakes = Vec::new();
    while rig.hub.next_deadline() < at_millis(30_000) {
        while rig.hub.poll_notice().is_some() {}
        rig.hub.set_now(rig.hub.next_deadline());
        rig.transport.packets.clear();
        rig.hub.poll(false, &mut rig.transport);
        rig.hub.flush(&mut rig.transport);
        let mut pings = 0;
        for (link, packet) in std::mem::take(&mut rig.transport.packets) {
            if let Ok(Frame::Ping(stamp)) = Frame::decode(&mut Reader(&packet)) {
                let mut pong = Vec::new();
                Frame::Pong(stamp).encode(&mut pong);
                rig.hub.packet(link, &pong);
                pings += 1;
            }
        }
        rig.hub.flush(&mut rig.transport);
        wakes.push((rig.hub.now(), pings));
    }
    wakes.retain(|wake| wake.0 > at_millis(10_000));
    assert_eq!(wakes, [12_000, 18_000, 24_000].map(|millis| (at_millis(millis), 2)));
}
