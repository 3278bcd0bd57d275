//! The transport as plain sockets see it: its framing, its endings and its listeners.

mod common;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use common::{GREETING, Log, Raw};
use wireup_core::transport::LinkErrorKind;
use wireup_core::{ErrorKind, InterfaceFilter, Payload, Transport};
use wireup_tcp::{TcpTransport, locator};

#[test]
fn frames_may_be_cut_anywhere() {
    let stream = [GREETING, b"\x01\x02\0\0hi", b"\x02\x03\0\0\x07\0\0\0\0\0\0\0abc", b"\x01\x01\0\0!"].concat();
    for piece in 1..=stream.len() {
        let mut raw = Raw::new();
        let (link, mut peer) = raw.plain_peer();
        for bytes in stream.chunks(piece) {
            peer.write_all(bytes).unwrap();
            raw.transport.poll_link(link, &mut raw.log);
        }
        raw.until("the frames", |log| log.packets.len() == 2);
        assert_eq!((raw.log.packets.concat(), raw.log.bulks), (b"hi!".to_vec(), vec![(7, b"abc".to_vec())]));
    }
}

#[test]
fn garbage_is_refused_from_its_first_bytes() {
    let cases: [(&[u8], &str); 6] = [
        (b"G", "does not speak"),
        (b"\x16\x03\x01", "does not speak"),
        (b"\x89wu\x02", "version 2"),
        (b"\x89wu\x01\x01\xff\xff\xff", "16777215 bytes"),
        (b"\x89wu\x01\x02\x01\x00\x10", "1048577 bytes"),
        (b"\x89wu\x01\x09\x01\0\0", "kind 9"),
    ];
    for (bytes, reason) in cases {
        let mut raw = Raw::new();
        let (_, mut peer) = raw.plain_peer();
        peer.write_all(bytes).unwrap();
        raw.until("the refusal", |log| !log.closed.is_empty());
        assert_eq!(raw.log.closed[0].kind, LinkErrorKind::Malformed);
        assert!(raw.log.closed[0].detail.contains(reason), "{}", raw.log.closed[0]);
        assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_bulk_cut_short_gives_its_buffer_back() {
    let mut raw = Raw::new();
    raw.plain_peer().1.write_all(&[GREETING, b"\x02\x03\0\0\x07\0\0\0\0\0\0\0ab"].concat()).unwrap();
    raw.until("the end", |log| !log.closed.is_empty());
    assert_eq!((raw.log.unfilled, raw.log.bulks.len()), (1, 0));
}

#[test]
fn a_failed_write_is_reported_after_the_packets_that_had_arrived() {
    let mut raw = Raw::new();
    let (link, mut peer) = raw.plain_peer();
    peer.write_all(&[GREETING, b"\x01\x04\0\0last"].concat()).unwrap();
    drop(peer);
    common::until("a write to fail", || raw.transport.send(link, &[b"x"]).is_err() || !raw.transport.flush(link));
    raw.until("the end", |log| !log.closed.is_empty());
    assert_eq!(raw.log.packets, [b"last"]);
}

#[test]
fn a_packet_overtakes_queued_bulks() {
    let mut raw = Raw::new();
    let (link, mut peer) = raw.plain_peer();
    let payload = Payload::from(vec![0; 10]);
    (0..3).for_each(|label| raw.transport.send_bulk(link, label, &payload).unwrap());
    raw.transport.send(link, &[b"urgent"]).unwrap();
    assert!(raw.transport.flush(link));
    let mut bytes = [0; 4 + 22 + 10];
    peer.read_exact(&mut bytes).unwrap();
    assert_eq!(&bytes[26..], b"\x01\x06\0\0urgent");
}

#[test]
fn a_drop_delivers_to_a_late_reader_that_keeps_writing() {
    let mut raw = Raw::new();
    let (link, mut peer) = raw.plain_peer();
    let mut sent = GREETING.len();
    while raw.transport.send(link, &[&[7; 60_000]]).is_ok() {
        sent += 4 + 60_000;
    }
    peer.write_all(GREETING).unwrap();
    let dropping = std::thread::spawn(move || drop(raw));
    let (mut received, mut scratch) = (0, vec![0; 1 << 18]);
    while let Ok(len @ 1..) = peer.read(&mut scratch) {
        received += len;
        let _ = peer.write(b"\x01\x01\0\0x");
    }
    dropping.join().unwrap();
    assert_eq!(received, sent);
}

#[test]
fn a_drop_gives_up_on_a_peer_that_never_reads() {
    let mut raw = Raw::new();
    let (link, _peer) = raw.plain_peer();
    while raw.transport.send(link, &[&[7; 60_000]]).is_ok() {}
    let dropping = std::thread::spawn(move || drop(raw));
    common::until("the drop", || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        dropping.is_finished()
    });
}

#[test]
fn a_flood_of_dials_is_taken_a_part_at_a_time() {
    let mut raw = Raw::new();
    let _peers: Vec<_> = (0..100).map(|_| TcpStream::connect(raw.address()).unwrap()).collect();
    raw.transport.poll(&mut raw.log);
    assert!(raw.log.links.len() <= 64);
    raw.until("the rest", |log| log.links.len() == 100);
}

#[test]
fn a_given_listener_is_served_and_not_advertised() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _early = TcpStream::connect(address).unwrap();
    let builder = TcpTransport::builder().interfaces(InterfaceFilter::loopback());
    let mut raw = Raw { transport: builder.also_listen(listener).build().unwrap(), log: Log::default() };
    assert!(raw.transport.info().nics.iter().all(|nic| nic.locator != locator(address)));
    raw.until("the early dial", |log| log.links.len() == 1);
}

#[test]
fn a_port_range_is_kept_to() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let range = || port.to_string().parse().unwrap();
    let error =
        TcpTransport::builder().interfaces("127.0.0.1".parse().unwrap()).listen_ports(range()).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.message().contains(&format!("every port in {port}-{port} is taken")), "{error}");
}

#[test]
fn a_filter_that_matches_nothing_lists_what_there_is() {
    let error = TcpTransport::builder().interfaces("=nonesuch".parse().unwrap()).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Settings);
    assert!(error.message().contains("nonesuch") && error.message().contains("127.0.0.1"), "{error}");
}
