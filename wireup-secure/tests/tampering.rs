//! Two endpoints whose every link runs through a relay that tampers with what it carries.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use wireup_core::transport::{Full, LinkError, LinkId, Nic, Sink, TransportInfo};
use wireup_core::{Buffer, Completion, Config, Endpoint, Error, Event, Payload, Secret, Tag, Time, Transport};
use wireup_secure::Secure;
use wireup_tcp::TcpTransport;

#[derive(Clone, Copy, Debug)]
enum Harm {
    /// A bit of the kind, the text or the tag.
    Change(fn(usize) -> usize),
    Repeat,
    Drop,
    Reorder,
    /// The record of that number on another link takes its place.
    Move,
    /// A bit of the framing below.
    Misframe,
}

/// Does `harm` to record number `at` of the dialler's, on so many `links` of rail 0.
#[derive(Clone)]
struct Plot {
    harm: Harm,
    at: usize,
    links: Arc<AtomicUsize>,
    recorded: Arc<Mutex<Option<Vec<u8>>>>,
}

/// Frames are those of `wireup-tcp`: after a greeting, a kind and 24 bits of length.
fn relay(mut from: TcpStream, mut to: TcpStream, plot: Option<Plot>) -> io::Result<()> {
    let (mut head, mut late) = ([0; 4], Vec::new());
    from.read_exact(&mut head)?;
    to.write_all(&head)?;
    for number in 0.. {
        from.read_exact(&mut head)?;
        let mut frame = [&head[..], &vec![0; u32::from_le_bytes(head) as usize >> 8]].concat();
        from.read_exact(&mut frame[4..])?;
        let is_due = |plot: &&Plot| {
            plot.at == number
                && plot.links.try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)).is_ok()
        };
        let (len, earlier) = (frame.len(), std::mem::take(&mut late));
        match plot.as_ref().filter(is_due).map(|plot| (plot.harm, plot)) {
            None => {}
            Some((Harm::Change(place), _)) => frame[4 + place(len - 4)] ^= 1,
            Some((Harm::Misframe, _)) => frame[0] ^= 3,
            Some((Harm::Repeat, _)) => frame = frame.repeat(2),
            Some((Harm::Drop, _)) => frame.clear(),
            Some((Harm::Reorder, _)) => late = std::mem::take(&mut frame),
            // The first link gives its record, and is cut.
            Some((Harm::Move, plot)) => {
                frame = plot.recorded.lock().unwrap().replace(frame).ok_or(io::ErrorKind::Other)?
            }
        }
        to.write_all(&[frame, earlier].concat())?;
    }
    Ok(())
}

fn start_relay(target: SocketAddr, plot: Option<Plot>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for near in listener.incoming().take(100).flatten() {
            let Ok(far) = TcpStream::connect(target) else { return };
            for (from, to, plot) in [(&near, &far, plot.clone()), (&far, &near, None)] {
                let [from, to, ending] = [from, to, to].map(|stream| stream.try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || (relay(from, to, plot), ending.shutdown(Shutdown::Write)));
            }
        }
    });
    address
}

/// TCP, which others can reach only at its relays, as if on a network for each. With none, it cannot be dialled.
struct Behind(TcpTransport, TransportInfo);

impl Behind {
    fn new(host: u8, rails: u8, plot: Option<Plot>) -> Behind {
        let tcp = TcpTransport::builder().interfaces("127.0.0.1".parse().unwrap()).build().unwrap();
        let (mut info, own) = (tcp.info().clone(), wireup_tcp::socket_address(&tcp.info().nics[0].locator).unwrap());
        let nic = |rail| {
            let locator = plot
                .as_ref()
                .map_or(vec![0], |plot| wireup_tcp::locator(start_relay(own, (rail == 0).then(|| plot.clone()))));
            Nic::new(format!("rail{rail}"), Some(([10, 0, rail, host].into(), 24)), locator)
        };
        (info.nics, info.process.network) = ((0..rails).map(nic).collect(), host.into());
        Behind(tcp, info)
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $($argument: $type),*) -> $result { self.0.$name($($argument),*) })*
    };
}

impl Transport for Behind {
    fn info(&self) -> &TransportInfo {
        &self.1
    }
    fn now(&self) -> Time {
        self.0.now()
    }
    fn dial(&mut self, _: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        match locator {
            [0] => Err(LinkError::new(wireup_core::transport::LinkErrorKind::Unreachable, "it only dials")),
            _ => self.0.dial(None, locator),
        }
    }
    fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.0.descriptor()
    }
    fn describe(&self, locator: &[u8]) -> String {
        self.0.describe(locator)
    }
    forward! {
        entropy() -> Result<[u8; 32], Error>;
        send(link: LinkId, parts: &[&[u8]]) -> Result<(), Full>;
        send_bulk(link: LinkId, label: u64, payload: &Payload) -> Result<(), Full>;
        flush(link: LinkId) -> bool;
        close(link: LinkId) -> ();
        abort(link: LinkId) -> ();
        poll(sink: &mut dyn Sink) -> ();
        prepare_wait() -> Option<Duration>;
        wait(timeout: Option<Duration>) -> ();
    }
}

/// Sends messages, small and large, until `is_enough` of the reasons for which rails went down, and checks every byte.
fn run(harm: Harm, at: usize, links: usize, rails: u8, is_enough: impl Fn(&[String]) -> bool) -> Result<(), Error> {
    let plot = Plot { harm, at, links: Arc::new(links.into()), recorded: Arc::default() };
    let [mut sender, mut receiver] = [(1, None), (2, Some(plot))].map(|(host, plot)| {
        let mut config = Config::default();
        (config.heartbeats, config.peer_timeout) = (true, Duration::from_secs(4));
        let secure = Secure::new(Behind::new(host, rails, plot), &Secret::new("sixteen bytes or more")).unwrap();
        Endpoint::new(secure, config).unwrap()
    });
    let (connection, began) = (sender.connect(&receiver.listen()?.1)?, Instant::now());
    let mut reasons = Vec::new();
    for number in 0.. {
        let mut bytes = vec![0; [8, 3000, 200_000][number % 3]];
        fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
        sender.post_send(connection, Tag(0), bytes.clone());
        let receive = receiver.post_recv_any(Tag(0), Some(Buffer::zeroed(bytes.len())));
        let message = loop {
            assert!(began.elapsed() < Duration::from_secs(60), "{harm:?} at {at}: {reasons:?}");
            for endpoint in [&mut sender, &mut receiver] {
                endpoint.wait(Some(Duration::from_micros(100)));
                match endpoint.next_event() {
                    Some(Event::RailDown { reason, .. }) => reasons.push(reason),
                    Some(Event::Failed { error, .. }) => return Err(error),
                    _ => {}
                }
            }
            if let Some(Completion::Received(message)) = receiver.take(receive) {
                break message;
            }
        };
        assert!(**message.payload() == bytes, "{harm:?} at {at}: message {number} is wrong");
        if number >= 12 && is_enough(&reasons) {
            break;
        }
    }
    Ok(())
}

#[test]
fn no_kind_of_tampering_is_delivered_and_nothing_is_lost() {
    let changes = [|_| 0, |len| len / 2, |len| len - 1].map(Harm::Change);
    let harms = changes.into_iter().chain([Harm::Repeat, Harm::Drop, Harm::Reorder, Harm::Move, Harm::Misframe]);
    let is_noticed = |reasons: &[String]| reasons.iter().any(|reason| reason.contains("tampered with"));
    std::thread::scope(|scope| {
        // Among them are a small message, the label of a bulk, and chunks of one.
        for (harm, at) in harms.flat_map(|harm| [4, 6, 7, 8].map(|at| (harm, at))) {
            let links = if matches!(harm, Harm::Move) { 2 } else { 1 };
            scope.spawn(move || {
                run(harm, at, links, 1, is_noticed).unwrap_or_else(|error| panic!("{harm:?} at {at}: {error}"))
            });
        }
    });
}

#[test]
fn a_rail_that_keeps_tampering_is_given_up_and_named() {
    let is_given_up = |reasons: &[String]| reasons.iter().any(|reason| reason.contains("given up"));
    run(Harm::Change(|len| len / 2), 5, 99, 2, is_given_up).unwrap();
    let error = run(Harm::Change(|len| len / 2), 5, 99, 1, |_| false).unwrap_err();
    assert!(error.message().contains("rail0") && error.message().contains("given up, as what it carries"), "{error}");
}
