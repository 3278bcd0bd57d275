//! Connections between processes, with no ranks, root or thread.

mod listeners;
mod slices;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use self::listeners::Listeners;
use crate::connection::ending::Cause;
use crate::connection::shared::{Notice, Terms};
use crate::hub::{Hub, HubRole, sleep_time};
use crate::types::ids::{Context, Lane, Source, Topic};
use crate::wire::advert::{Advert, transport_mark};
use crate::wire::handshake::Purpose;
use crate::{
    Address, Buffer, Completion, Config, ConnectionId, Envelope, Error, ErrorKind, Event, ListenerId, OpId, Payload,
    Phase, Rail, RailInfo, Tag, Time, Transport,
};

/// How many events are kept for an owner that does not take them.
const MAX_EVENTS: usize = 4096;
/// How many ended connections are remembered with their errors: those with no message left, and those with some.
const REMEMBERED: [usize; 2] = [1024, 16_384];

/// One process's end of any number of independent connections, over one [`Transport`].
///
/// Nothing blocks but [`wait`](Endpoint::wait) and the calls on slices, and nothing moves unless the owner calls them or
/// [`poll`](Endpoint::poll). To fit another event loop, sleep on [`descriptor`](Endpoint::descriptor) for as long as
/// [`prepare_wait`](Endpoint::prepare_wait) allows, and then poll.
///
/// Dropping an endpoint looks to its peers like a death. To leave, call [`close`](Endpoint::close) and poll until
/// [`is_closed`](Endpoint::is_closed).
///
/// ```
/// use wireup_core::{Address, Completion, Endpoint, Error, Tag, Transport};
///
/// /// Sends a greeting to a listener, and leaves.
/// fn greet<T: Transport>(mut endpoint: Endpoint<T>, address: &Address) -> Result<(), Error> {
///     let connection = endpoint.connect(address)?;
///     let send = endpoint.post_send(connection, Tag(7), b"hello".to_vec()); // waits for the link
///     endpoint.close();
///     while !endpoint.is_closed() {
///         endpoint.wait(None);
///     }
///     match endpoint.take(send) {
///         Some(Completion::SendFailed(error, _)) => Err(error),
///         _ => Ok(()),
///     }
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint<T> {
    transport: T,
    hub: Hub<Listeners>,
    connections_made: u64,
    events: VecDeque<Event>,
    lost_events: u64,
    /// The hub's changes when the last poll ended. The owner may not have looked for what other calls have yielded since.
    changes_polled: u64,
    ended: BTreeMap<ConnectionId, (Error, bool)>,
    ended_order: [VecDeque<ConnectionId>; 2],
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, Phase::Close, "this end has closed")
}

fn foreign(what: &str) -> Error {
    Error::new(ErrorKind::Usage, Phase::Transfer, format!("the {what} belongs to another endpoint"))
}

impl<T: Transport> Endpoint<T> {
    /// An endpoint with no listeners and no connections.
    pub fn new(mut transport: T, config: Config) -> Result<Endpoint<T>, Error> {
        let hub = Hub::new(&mut transport, config, Listeners::default(), HubRole::Listing)?;
        let (events, ended, ended_order) = Default::default();
        Ok(Endpoint {
            transport,
            hub,
            connections_made: 0,
            events,
            lost_events: 0,
            changes_polled: 0,
            ended,
            ended_order,
        })
    }

    /// The transport, to ask about itself.
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// The transport, for a simulator to drive. Sending or polling through it would confuse the endpoint.
    #[doc(hidden)]
    pub fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// Opens a listener. It costs no descriptor: all of an endpoint's listeners share the transport's.
    pub fn listen(&mut self) -> Result<(ListenerId, Address), Error> {
        let listener = self.hub.gate().made.checked_add(1).filter(|_| !self.hub.is_leaving()).ok_or_else(closed)?;
        let address = Address::new(self.transport.info().name, listener, self.hub.me())?;
        let listeners = self.hub.gate_mut();
        listeners.made = listener;
        listeners.backlogs.insert(listener, VecDeque::new());
        Ok((ListenerId(listener, self.hub.issuer()), address))
    }

    /// Closes a listener, and the connections that wait at it. Those already accepted go on.
    pub fn close_listener(&mut self, listener: ListenerId) {
        if listener.1 == self.hub.issuer() {
            let backlog = self.hub.change_gate(|listeners| listeners.backlogs.remove(&listener.0));
            backlog.into_iter().flatten().for_each(|connection| self.disconnect(connection));
            self.flush();
        }
    }

    /// Starts a new connection over every rail that leads to the listener. Operations may be posted on it at once, and
    /// wait for it (I6).
    pub fn connect(&mut self, address: &Address) -> Result<ConnectionId, Error> {
        self.start(address, None)
    }

    /// Like [`connect`](Endpoint::connect), but only over the local interface or RDMA device `device`.
    pub fn connect_via(&mut self, address: &Address, device: &str) -> Result<ConnectionId, Error> {
        let advert = &self.hub.me().advert;
        if !advert.nics.iter().any(|nic| nic.name == device) {
            let names: Vec<_> = advert.nics.iter().map(|nic| nic.name.as_str()).collect();
            let problem = format!("the transport has no device {device:?}, only {}", names.join(", "));
            return Err(Error::new(ErrorKind::Usage, Phase::Connect, problem));
        }
        self.start(address, Some(advert.pinned(device)))
    }

    fn start(&mut self, address: &Address, pinned: Option<Advert>) -> Result<ConnectionId, Error> {
        let name = self.transport.info().name;
        if address.transport != transport_mark(name) {
            return Err(Error::new(
                ErrorKind::Usage,
                Phase::Connect,
                format!("the address is not of the {name} transport"),
            ));
        }
        if self.hub.is_leaving() {
            return Err(closed());
        }
        self.connections_made += 1;
        self.hub.set_now(self.transport.now());
        let connection = self.hub.open(Terms {
            purpose: Purpose::Listener(address.listener),
            peer: address.owner.clone(),
            serial: self.connections_made,
            connector: true,
            pinned,
            hold_back: Duration::ZERO,
            timeout: self.hub.config().timeout,
        });
        self.flush();
        Ok(connection)
    }

    /// Whether a connection has been proven, or why it never will be. It does not poll.
    ///
    /// Once this is true, the other end's `accept` yields even if this end never polls again (I2).
    pub fn is_connected(&self, connection: ConnectionId) -> Result<bool, Error> {
        match self.hub.get(connection) {
            Some(live) => Ok(live.is_ready()),
            None if self.ended.get(&connection).is_some_and(|ended| ended.1) => Ok(true),
            None => Err(self.why_ended(connection)),
        }
    }

    /// The next proven connection that waits at `listener`. It does not poll. At most 4,096 wait; more are refused.
    pub fn accept(&mut self, listener: ListenerId) -> Result<Option<ConnectionId>, Error> {
        if listener.1 != self.hub.issuer() {
            return Err(foreign("listener"));
        }
        let is_open = !self.hub.is_leaving();
        Ok(self.hub.gate_mut().backlogs.get_mut(&listener.0).filter(|_| is_open).ok_or_else(closed)?.pop_front())
    }

    /// Posts a send, which leaves with the next [`flush`](Endpoint::flush) or [`poll`](Endpoint::poll), together with
    /// any others. The payload comes back in the completion.
    ///
    /// A send that is refused, for its size say, has completed when this returns. One over [`EAGER_BYTES`], or one over
    /// 2 KiB while the peer's budget is spent, completes only once a receive has taken it.
    ///
    /// [`EAGER_BYTES`]: crate::EAGER_BYTES
    pub fn post_send(&mut self, connection: ConnectionId, tag: Tag, payload: impl Into<Payload>) -> OpId {
        self.post_send_with_header(connection, tag, &[], payload)
    }

    /// Like [`post_send`](Endpoint::post_send), with a header of up to [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES),
    /// which is copied.
    pub fn post_send_with_header(
        &mut self,
        connection: ConnectionId,
        tag: Tag,
        header: &[u8],
        payload: impl Into<Payload>,
    ) -> OpId {
        let to = self.hub.get(connection).map(|_| connection).ok_or_else(|| self.why_ended(connection));
        self.hub.post_send(to, Topic::new(Lane::User, tag), header, payload.into())
    }

    /// Posts a receive for the next message with `tag`, into `buffer` or else into a new one. The receives of one
    /// connection and tag complete in order, and if a message is lost no later one is received (I11).
    pub fn post_recv(&mut self, connection: ConnectionId, tag: Tag, buffer: Option<Buffer>) -> OpId {
        self.post_recv_from(Some(connection), tag, buffer)
    }

    /// Like [`post_recv`](Endpoint::post_recv), but a large message comes over `rail` alone for as long as that works.
    pub fn post_recv_over(&mut self, connection: ConnectionId, rail: Rail, tag: Tag, buffer: Option<Buffer>) -> OpId {
        let (source, obstacle) = (Source::Connection(connection), self.obstacle(Some(connection)));
        self.hub.post_recv(source, Topic::new(Lane::User, tag), buffer, Some(rail), obstacle)
    }

    /// Like [`post_recv`](Endpoint::post_recv), from whichever connection has such a message, in turn. That includes those
    /// which wait to be accepted. [`Message::connection`](crate::Message::connection) says which it was.
    pub fn post_recv_any(&mut self, tag: Tag, buffer: Option<Buffer>) -> OpId {
        self.post_recv_from(None, tag, buffer)
    }

    fn post_recv_from(&mut self, from: Option<ConnectionId>, tag: Tag, buffer: Option<Buffer>) -> OpId {
        let source = from.map_or(Source::Any, Source::Connection);
        self.hub.post_recv(source, Topic::new(Lane::User, tag), buffer, None, self.obstacle(from))
    }

    /// Why nothing more will come from one connection, or from any.
    fn obstacle(&self, from: Option<ConnectionId>) -> Option<Error> {
        match from {
            Some(id) => self.hub.get(id).is_none_or(|live| live.is_closing()).then(|| self.why_ended(id)),
            None => self.hub.is_leaving().then(closed),
        }
    }

    /// The next message that no receive has taken, before any memory is given for it. `None` stands for any connection,
    /// and for any tag. It is an error if there is none and none can come. It does not poll.
    pub fn probe(
        &mut self,
        from: impl Into<Option<ConnectionId>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Option<Envelope>, Error> {
        let from = from.into();
        match self.hub.probe(from.map_or(Source::Any, Source::Connection), Context::default(), tag.into()) {
            None => self.obstacle(from).map_or(Ok(None), Err),
            found => Ok(found),
        }
    }

    fn why_ended(&self, connection: ConnectionId) -> Error {
        match self.ended.get(&connection) {
            Some(ended) => ended.0.clone(),
            None if connection.1 != self.hub.issuer() => foreign("connection"),
            None => Error::new(ErrorKind::Closed, Phase::Transfer, "the connection has ended"),
        }
    }

    /// The completion of `op`, once. Every operation has to be taken, by this or by
    /// [`next_completion`](Endpoint::next_completion).
    ///
    /// An operation of another endpoint gives [`Completion::RecvFailed`] with [`ErrorKind::Usage`], and is left alone.
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        if !self.hub.has_issued(op) {
            return Some(Completion::RecvFailed(foreign("operation"), None));
        }
        self.hub.take(op)
    }

    /// The oldest completion that has not been taken.
    pub fn next_completion(&mut self) -> Option<(OpId, Completion)> {
        let op = self.hub.poll_done()?;
        Some((op, self.hub.take(op)?))
    }

    /// Cancels a receive that no message has matched, or a send that still waits for credit. If this is true, `op` has
    /// completed with [`ErrorKind::Cancelled`]; if not, it completes as usual.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.hub.cancel(op)
    }

    /// Has `op` complete now or within a few polls, and give its memory back, even if the peer is frozen (I15).
    ///
    /// If it completes with [`ErrorKind::Cancelled`], a send will never be received, and a receive's message is left for the
    /// next one. A send that may have arrived succeeds instead, and a copy goes on. Pieces that the transport still holds
    /// after 20 ms are got back by resetting the connection's links, which loses nothing.
    pub fn recall(&mut self, op: OpId) {
        if self.hub.has_issued(op) && !self.hub.is_done(op) {
            self.hub.set_now(self.transport.now());
            self.hub.recall(op);
            self.settle();
        }
    }

    /// Closes one connection: what was sent is delivered, and what was not received is thrown away.
    pub fn disconnect(&mut self, connection: ConnectionId) {
        self.hub.set_now(self.transport.now());
        self.hub.stop_receiving(Some(connection), &closed());
        self.hub.close(connection, self.hub.config().timeout);
        self.settle();
    }

    /// Ends one connection at once, and delivers nothing more. Its operations fail with [`ErrorKind::Aborted`], and
    /// give their memory back without waiting for the peer, which sees a failure with this `reason`.
    pub fn abort(&mut self, connection: ConnectionId, reason: &str) {
        let error = Error::new(ErrorKind::Aborted, Phase::Close, format!("the connection was aborted: {reason}"));
        self.hub.kill(connection, error.clone());
        self.hub.stop_receiving(Some(connection), &error);
        self.flush();
    }

    /// Closes every listener and connection, as by [`disconnect`](Endpoint::disconnect).
    pub fn close(&mut self) {
        self.hub.set_now(self.transport.now());
        self.hub.leave();
        self.hub.stop_receiving(None, &closed());
        for connection in self.hub.connections().map(|live| live.id()).collect::<Vec<_>>() {
            self.hub.close(connection, self.hub.config().timeout);
        }
        self.settle();
    }

    /// Whether [`close`](Endpoint::close) has finished, which it does by [`Config::timeout`] at the latest.
    pub fn is_closed(&self) -> bool {
        self.hub.is_leaving() && self.hub.is_empty()
    }

    /// Takes in what has arrived, acts on deadlines, and flushes.
    pub fn poll(&mut self) {
        self.hub.set_now(self.transport.now());
        self.hub.poll(false, &mut self.transport);
        self.settle();
        self.changes_polled = self.hub.changes();
    }

    /// Gives the transport all that has been posted and can go.
    pub fn flush(&mut self) {
        self.hub.set_now(self.transport.now());
        self.settle();
    }

    fn settle(&mut self) {
        self.hub.flush(&mut self.transport);
        while let Some((connection, purpose, notice)) = self.hub.poll_notice() {
            self.handle_notice(connection, purpose, notice);
            if !self.hub.has_notices() {
                self.hub.flush(&mut self.transport);
            }
        }
        if let Some(warning) = self.hub.poll_warning() {
            self.push_event(Event::Warning(warning));
        }
    }

    fn handle_notice(&mut self, connection: ConnectionId, purpose: Purpose, notice: Notice) {
        let who = || self.hub.get(connection).map_or(String::new(), |live| live.peer().title());
        let event = match notice {
            Notice::Ready { connector } => {
                let listener = match purpose {
                    Purpose::Listener(listener) if !connector => Some(ListenerId(listener, self.hub.issuer())),
                    _ => None,
                };
                Event::Connected { connection, listener }
            }
            Notice::RailUp(rail) => Event::RailUp { connection, rail },
            Notice::RailDown(rail, reason) => Event::RailDown { connection, rail, reason: crate::printable(&reason) },
            Notice::Unresponsive => {
                let (who, span) = (who(), self.hub.config().peer_timeout);
                Event::Warning(format!("{who} has not answered for {span:?}: it may be stopped, or not polling"))
            }
            Notice::Declined => return self.hub.fail_declined(connection, &Cause::Leaving.error(&who(), "")),
            Notice::Swallowed(why) => Event::Warning(crate::printable(&format!("{} is cut off: {why}", who()))),
            Notice::Control(_) | Notice::Refused => return,
            Notice::Ended(ending) => {
                let error = ending.error(&ending.peer.title());
                self.hub.release(connection, &error);
                self.remember(connection, error.clone(), ending.was_open && ending.cause.is_orderly());
                match ending.cause {
                    Cause::Closed { .. } => Event::Closed { connection },
                    cause if cause.is_orderly() => Event::Left { connection },
                    _ => Event::Failed { connection, error },
                }
            }
        };
        self.push_event(event);
    }

    fn remember(&mut self, connection: ConnectionId, error: Error, worked: bool) {
        let source = Source::Connection(connection);
        self.hub.fail_receives(source, &error);
        self.ended.insert(connection, (error, worked));
        // Those whose messages have since been taken or discarded need not push the list to its limit.
        while let Some(read) = self.ended_order[1].pop_front_if(|id| !self.hub.has_mail(Source::Connection(*id))) {
            self.ended.remove(&read);
        }
        let class = usize::from(self.hub.has_mail(source));
        self.ended_order[class].push_back(connection);
        if self.ended_order[class].len() > REMEMBERED[class]
            && let Some(oldest) = self.ended_order[class].pop_front()
        {
            self.ended.remove(&oldest);
            if self.hub.has_mail(Source::Connection(oldest)) {
                self.hub.stop_receiving(Some(oldest), &closed());
                let most = REMEMBERED[class];
                self.push_event(Event::Warning(format!(
                    "over {most} ended connections hold unread messages; the oldest's are gone"
                )));
            }
        }
    }

    fn push_event(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
            self.lost_events += 1;
        }
        self.events.push_back(event);
    }

    /// The next event. It does not poll. The latest 4,096 are kept, and a warning says if any were lost.
    pub fn next_event(&mut self) -> Option<Event> {
        match std::mem::take(&mut self.lost_events) {
            0 => self.events.pop_front(),
            lost => Some(Event::Warning(format!("{lost} events were not taken in time"))),
        }
    }

    /// Arms [`descriptor`](Endpoint::descriptor), and says how long the owner may sleep on it before the next
    /// [`poll`](Endpoint::poll): zero if there is work now, `None` for as long as it likes.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        sleep_time(self.transport.now(), self.next_deadline(), self.transport.prepare_wait())
    }

    fn next_deadline(&self) -> Time {
        let has_news = self.hub.changes() != self.changes_polled;
        if has_news && (self.hub.has_done() || !self.events.is_empty()) {
            return Time::ZERO;
        }
        self.hub.next_deadline()
    }

    /// Becomes readable when there is something to poll for. Only a simulated transport has none.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.transport.descriptor()
    }

    /// Sleeps until something happens or `timeout` has passed, and polls. It may return early.
    ///
    /// Look for completions and events after each call: it does not wake again for those that a poll has yielded.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        let sleep = sleep_time(self.transport.now(), self.next_deadline(), timeout);
        if sleep != Some(Duration::ZERO) && !self.is_closed() {
            self.transport.wait(sleep);
        }
        self.poll();
    }

    /// The rails of a connection, with their counters. There are none once it has ended.
    pub fn rails(&self, connection: ConnectionId) -> Vec<RailInfo> {
        self.hub.rails(connection, &self.transport)
    }

    /// Measures the round trip of each ready rail. [`RailInfo::pongs`] grows when the answer is in.
    pub fn ping(&mut self, connection: ConnectionId) {
        self.hub.ping(connection);
        self.flush();
    }

    /// Zeroed memory that the transport moves fastest, such as memory registered with an RDMA device.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.transport.allocate(len)
    }

    /// Says that the caller's `memory` will be sent or received into often, so that an RDMA device registers it once.
    pub fn register(&mut self, memory: &Payload) {
        self.transport.register(memory);
    }

    /// Undoes [`register`](Endpoint::register), once no operation has any of that memory.
    pub fn deregister(&mut self, memory: &Payload) {
        self.transport.deregister(memory);
    }
}
