//! Endpoints promise no heartbeats. Only the peer's kernel tells a host that has gone from a process that is busy.

use std::thread::sleep;
use std::time::{Duration, Instant};

use wireup_core::{Address, Completion, Config, ConnectionId, Endpoint, ErrorKind, Event, OpId, Tag};
use wireup_tcp::TcpTransport;

use crate::common::{Hosts, PATIENCE, Running, finish_all, within};
use crate::support::*;

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const LEN: usize = 2 << 20;

/// One end of a connection. That of host 0 listens.
struct End {
    endpoint: Endpoint<TcpTransport>,
    connection: ConnectionId,
    listens: bool,
}

impl End {
    fn connect() -> End {
        let mut config = Config::default();
        config.peer_timeout = PEER_TIMEOUT;
        let mut endpoint = Endpoint::new(TcpTransport::builder().build().unwrap(), config).unwrap();
        let listens = std::env::var("WIREUP_RANK").unwrap() == "0";
        let connection = if listens {
            let (listener, address) = endpoint.listen().unwrap();
            std::fs::write(cue("draft"), address.as_bytes()).unwrap();
            std::fs::rename(cue("draft"), cue("address")).unwrap();
            drive(&mut endpoint, |endpoint| endpoint.accept(listener).unwrap())
        } else {
            await_cue("address");
            let address = Address::from_bytes(&std::fs::read(cue("address")).unwrap()).unwrap();
            let connection = endpoint.connect(&address).unwrap();
            drive(&mut endpoint, |endpoint| endpoint.is_connected(connection).unwrap().then_some(connection))
        };
        println!("connected");
        End { endpoint, connection, listens }
    }

    fn complete(&mut self, op: OpId) -> Completion {
        drive(&mut self.endpoint, |endpoint| endpoint.take(op))
    }

    fn poll_until_cue(&mut self, name: &str) {
        drive(&mut self.endpoint, |_| cue(name).exists().then_some(()));
    }

    fn close(mut self) {
        self.endpoint.close();
        drive(&mut self.endpoint, |endpoint| endpoint.is_closed().then_some(()));
    }
}

fn drive<T>(
    endpoint: &mut Endpoint<TcpTransport>,
    mut done: impl FnMut(&mut Endpoint<TcpTransport>) -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = done(endpoint) {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        endpoint.wait(Some(Duration::from_millis(20)));
    }
}

fn start_ends(hosts: &Hosts, cues: &Cues) -> Vec<Running> {
    let mut ends = start(Hosts::ROOT, (0..2).map(|host| cues.for_rank(this_test(hosts, host))));
    ends.iter_mut().for_each(|end| end.wait_for("connected"));
    ends
}

#[test]
#[ignore = "needs root"]
fn operations_fail_when_the_host_of_an_endpoints_peer_drops_off_the_network() {
    if is_rank() {
        let mut end = End::connect();
        let mut ops = vec![end.endpoint.post_recv(end.connection, Tag(0), None)];
        end.poll_until_cue("cut");
        // One end has something to send, and the other only listens.
        ops.extend(end.listens.then(|| end.endpoint.post_send(end.connection, Tag(1), vec![0; LEN])));
        for op in ops {
            match end.complete(op) {
                Completion::SendFailed(error, _) | Completion::RecvFailed(error, _) => {
                    assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}")
                }
                _ => panic!("a message crossed a dead network"),
            }
        }
        return;
    }
    let (hosts, cues) = (Hosts::new(2, 1), Cues::new());
    let ends = start_ends(&hosts, &cues);
    hosts.switch_sh(&black_hole(0));
    cues.give("cut");
    // Far less than the kernel takes to give up by itself, or than the endpoint's timeout.
    ends.into_iter().for_each(|end| _ = end.finish_within(PROMPT * 3).expect(0));
}

#[test]
#[ignore = "needs root"]
fn a_live_endpoint_that_does_not_poll_with_a_full_window_only_draws_a_warning() {
    if is_rank() {
        let mut end = End::connect();
        if end.listens {
            let send = end.endpoint.post_send(end.connection, Tag(0), pattern(0, 0, LEN));
            let warning = drive(&mut end.endpoint, |endpoint| match endpoint.next_event()? {
                Event::Warning(text) => Some(text),
                Event::Failed { error, .. } => panic!("{error}"),
                _ => None,
            });
            println!("warned: {warning}");
            assert!(matches!(end.complete(send), Completion::Sent(_)));
        } else {
            let receive = end.endpoint.post_recv(end.connection, Tag(0), None);
            end.poll_until_cue("pause");
            await_cue("resume");
            assert!(matches!(end.complete(receive), Completion::Received(it) if **it.payload() == pattern(0, 0, LEN)));
        }
        return end.close();
    }
    let (hosts, cues) = (Hosts::shaped(2, 1, "8mbit"), Cues::new());
    hosts.sh(1, "echo 4096 16384 16384 > /proc/sys/net/ipv4/tcp_rmem");
    let ends = start_ends(&hosts, &cues);
    assert!(within(PATIENCE, || sent(&hosts, 0, "rail0") > 300_000));
    cues.give("pause");
    assert!(within(PROMPT, || hosts.sh(0, "ss -Htno").contains("persist")), "the window never filled");
    // By the end, the kernel's probes of the window are further apart than the peer timeout.
    sleep(PEER_TIMEOUT * 7 / 2);
    assert!(within(PROMPT, || ends[0].stdout().contains("warned")), "no warning: {}", ends[0].stderr());
    cues.give("resume");
    finish_all(ends).into_iter().for_each(|end| _ = end.expect(0));
}
