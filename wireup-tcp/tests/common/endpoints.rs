//! Driving endpoints from one thread.

use wireup_core::{Address, Completion, Config, ConnectionId, Endpoint, ListenerId, Message, Tag, Transport};
use wireup_tcp::TcpTransport;

use super::until;

pub type Tcp = Endpoint<TcpTransport>;

pub fn endpoint() -> Tcp {
    endpoint_with(|_| ())
}

pub fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

pub fn endpoint_with(change: impl FnOnce(&mut Config)) -> Tcp {
    Endpoint::new(TcpTransport::loopback().unwrap(), config(change)).unwrap()
}

/// Repeats `step` until it yields.
#[track_caller]
pub fn wait_for<R>(what: &str, mut step: impl FnMut() -> Option<R>) -> R {
    let mut result = None;
    until(what, || {
        result = step();
        result.is_some()
    });
    result.unwrap()
}

/// A connection from `a` to a listener of `b`, as each names it.
#[track_caller]
pub fn connect(
    a: &mut Endpoint<impl Transport>,
    b: &mut Endpoint<impl Transport>,
    (listener, address): &(ListenerId, Address),
) -> (ConnectionId, ConnectionId) {
    let ab = a.connect(address).unwrap();
    let ba = wait_for("the connection", || {
        a.poll();
        b.poll();
        if a.is_connected(ab).unwrap() { b.accept(*listener).unwrap() } else { None }
    });
    (ab, ba)
}

#[track_caller]
pub fn receive(
    receiver: &mut Endpoint<impl Transport>,
    connection: ConnectionId,
    tag: Tag,
    sender: &mut Endpoint<impl Transport>,
) -> Message {
    let op = receiver.post_recv(connection, tag, None);
    let completion = wait_for("a message", || {
        sender.poll();
        receiver.poll();
        receiver.take(op)
    });
    match completion {
        Completion::Received(message) => message,
        other => panic!("a receive ended as {other:?}"),
    }
}
