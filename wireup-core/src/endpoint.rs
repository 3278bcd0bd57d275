//! Connections between processes, with no ranks, root or thread.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::advert::transport_mark;
use crate::connection::{End, Notice, Terms};
use crate::frame::Lane;
use crate::handshake::Purpose;
use crate::hub::{Hub, sleep_time};
use crate::mailbox::{Source, Topic};
use crate::{
    Address, Buffer, Completion, Config, ConnectionId, Error, ErrorKind, Event, OpId, Payload, Phase, RailInfo, Tag,
    Time, Transport,
};

/// How many events are kept for an owner that does not take them.
const MAX_EVENTS: usize = 4096;
/// How many ended connections are remembered with their errors: those with no message left, and those with some.
const REMEMBERED: [usize; 2] = [1024, 16_384];

/// Names a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(u32);

/// One process's end of any number of independent connections, over one [`Transport`].
///
/// Nothing blocks but [`wait`](Endpoint::wait), and nothing moves unless the owner calls it or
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
    hub: Hub,
    backlogs: BTreeMap<u32, VecDeque<ConnectionId>>,
    listeners_made: u32,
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

impl<T: Transport> Endpoint<T> {
    /// An endpoint with no listeners and no connections.
    pub fn new(mut transport: T, config: Config) -> Result<Endpoint<T>, Error> {
        let hub = Hub::new(&mut transport, config, None, true)?;
        let (backlogs, events, ended, ended_order) = Default::default();
        Ok(Endpoint {
            transport,
            hub,
            backlogs,
            listeners_made: 0,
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
        let listener = self.listeners_made.checked_add(1).filter(|_| !self.hub.door.leaving).ok_or_else(closed)?;
        let address = Address::new(self.transport.info().name, listener, &self.hub.shared.me)?;
        self.listeners_made = listener;
        self.hub.door.listeners.insert(listener, 0);
        self.backlogs.insert(listener, VecDeque::new());
        Ok((ListenerId(listener), address))
    }

    /// Closes a listener, and the connections that wait at it. Those already accepted go on.
    pub fn close_listener(&mut self, listener: ListenerId) {
        self.hub.door.listeners.remove(&listener.0);
        self.hub.review_lobby();
        self.backlogs.remove(&listener.0).into_iter().flatten().for_each(|connection| self.disconnect(connection));
        self.flush();
    }

    /// Starts a new connection over every rail that leads to the listener. Operations may be posted on it at once, and
    /// wait for it (I6).
    pub fn connect(&mut self, address: &Address) -> Result<ConnectionId, Error> {
        self.start(address, None)
    }

    /// Like [`connect`](Endpoint::connect), but only over the local interface or RDMA device `device`.
    pub fn connect_via(&mut self, address: &Address, device: &str) -> Result<ConnectionId, Error> {
        let advert = &self.hub.shared.me.advert;
        if !advert.nics.iter().any(|nic| nic.name == device) {
            let names: Vec<_> = advert.nics.iter().map(|nic| nic.name.as_str()).collect();
            let problem = format!("the transport has no device {device:?}, only {}", names.join(", "));
            return Err(Error::new(ErrorKind::Usage, Phase::Connect, problem));
        }
        self.start(address, Some(advert.pinned(device)))
    }

    fn start(&mut self, address: &Address, pinned: Option<crate::advert::Advert>) -> Result<ConnectionId, Error> {
        let name = self.transport.info().name;
        if address.transport != transport_mark(name) {
            return Err(Error::new(
                ErrorKind::Usage,
                Phase::Connect,
                format!("the address is not of the {name} transport"),
            ));
        }
        if self.hub.door.leaving {
            return Err(closed());
        }
        self.connections_made += 1;
        self.hub.shared.now = self.transport.now();
        let connection = self.hub.open(Terms {
            purpose: Purpose::Listener(address.listener),
            peer: address.owner.clone(),
            serial: self.connections_made,
            connector: true,
            pinned,
            hold_back: Duration::ZERO,
            timeout: self.hub.shared.config.timeout,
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
        let backlog = self.backlogs.get_mut(&listener.0).ok_or_else(closed)?;
        let connection = backlog.pop_front();
        self.hub.door.listeners.insert(listener.0, backlog.len());
        Ok(connection)
    }

    /// Posts a send, which leaves with the next [`flush`](Endpoint::flush) or [`poll`](Endpoint::poll), together with
    /// any others. The payload comes back in the completion.
    ///
    /// A send that is refused, for its size say, has completed when this returns. One over [`EAGER_BYTES`], or one over
    /// 2 KiB for which the peer has no room yet, completes only once a receive has taken it.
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
        self.hub.post_send(to, Lane::User, tag, header, payload.into())
    }

    /// Posts a receive for the next message with `tag`, into `buffer` or else into a new one.
    pub fn post_recv(&mut self, connection: ConnectionId, tag: Tag, buffer: Option<Buffer>) -> OpId {
        let op =
            self.hub.post_recv(Topic { lane: Lane::User, tag, source: Source::Connection(connection) }, buffer, None);
        if self.hub.get(connection).is_none_or(|live| live.refuses_sends().is_some()) {
            self.hub.shared.mailbox.fail_posted(op, &self.why_ended(connection));
        }
        op
    }

    fn why_ended(&self, connection: ConnectionId) -> Error {
        let forgotten = || Error::new(ErrorKind::Closed, Phase::Transfer, "the connection has ended");
        self.ended.get(&connection).map_or_else(forgotten, |ended| ended.0.clone())
    }

    /// The completion of `op`, once. Every operation has to be taken, by this or by
    /// [`next_completion`](Endpoint::next_completion).
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        self.hub.shared.mailbox.take(op)
    }

    /// The oldest completion that has not been taken.
    pub fn next_completion(&mut self) -> Option<(OpId, Completion)> {
        self.hub.shared.mailbox.take_next()
    }

    /// Cancels a receive that no message has matched, or a send that still waits for credit. If this is true, `op` has
    /// completed with [`ErrorKind::Cancelled`]; if not, it completes as usual.
    pub fn cancel(&mut self, op: OpId) -> bool {
        self.hub.cancel(op)
    }

    /// Closes one connection: what was sent is delivered, and what was not received is thrown away.
    pub fn disconnect(&mut self, connection: ConnectionId) {
        let deadline = self.transport.now() + self.hub.shared.config.timeout;
        self.hub.stop_receiving(Source::Connection(connection), &closed());
        self.hub.with(connection, |connection, _| connection.close(deadline));
        self.flush();
    }

    /// Ends one connection at once, and delivers nothing more. Its operations fail with [`ErrorKind::Aborted`], and
    /// give their memory back without waiting for the peer, which sees a failure with this `reason`.
    pub fn abort(&mut self, connection: ConnectionId, reason: &str) {
        let error = Error::new(ErrorKind::Aborted, Phase::Close, format!("the connection was aborted: {reason}"));
        self.hub.with(connection, |connection, _| connection.kill(error.clone()));
        self.hub.stop_receiving(Source::Connection(connection), &error);
        self.flush();
    }

    /// Closes every listener and connection, as by [`disconnect`](Endpoint::disconnect).
    pub fn close(&mut self) {
        let deadline = self.transport.now() + self.hub.shared.config.timeout;
        self.hub.door.leaving = true;
        self.backlogs.clear();
        self.hub.review_lobby();
        self.hub.stop_receiving(Source::Any, &closed());
        self.hub.with_each(|connection, _| connection.close(deadline));
        self.flush();
    }

    /// Whether [`close`](Endpoint::close) has finished, which it does by [`Config::timeout`] at the latest.
    pub fn is_closed(&self) -> bool {
        self.hub.door.leaving && self.hub.is_empty()
    }

    /// Takes in what has arrived, acts on deadlines, and flushes.
    pub fn poll(&mut self) {
        self.hub.poll(self.transport.now(), false, &mut self.transport);
        self.settle();
        self.changes_polled = self.hub.changes();
    }

    /// Gives the transport all that has been posted and can go.
    pub fn flush(&mut self) {
        self.hub.shared.now = self.transport.now();
        self.settle();
    }

    fn settle(&mut self) {
        self.hub.flush(&mut self.transport);
        while let Some((connection, purpose, notice)) = self.hub.poll_notice() {
            let event = match notice {
                Notice::Ready { connector } => {
                    let listener = match purpose {
                        Purpose::Listener(listener) if !connector => {
                            self.backlogs.entry(listener).and_modify(|backlog| backlog.push_back(connection));
                            Some(ListenerId(listener))
                        }
                        _ => None,
                    };
                    Event::Connected { connection, listener }
                }
                Notice::RailUp(rail) => Event::RailUp { connection, rail },
                Notice::RailDown(rail, reason) => {
                    Event::RailDown { connection, rail, reason: crate::printable(&reason) }
                }
                Notice::Ended { end, error, was_open, .. } => {
                    self.remember(connection, error, was_open && !matches!(end, End::Failed(_) | End::Condemned(_)));
                    match end {
                        End::Closed => Event::Closed { connection },
                        End::Left { .. } => Event::Left { connection },
                        End::Failed(error) | End::Condemned(error) => Event::Failed { connection, error },
                    }
                }
                Notice::Control(_) => continue,
            };
            self.push_event(event);
        }
        if let Some(warning) = self.hub.poll_warning() {
            self.push_event(Event::Warning(warning));
        }
    }

    fn remember(&mut self, connection: ConnectionId, error: Error, worked: bool) {
        let source = Source::Connection(connection);
        self.hub.shared.mailbox.fail_topics(|topic| topic.source == source, &error);
        self.ended.insert(connection, (error, worked));
        // Those whose messages have since been taken or discarded need not push the list to its limit.
        let mailbox = &self.hub.shared.mailbox;
        while let Some(read) = self.ended_order[1].pop_front_if(|id| !mailbox.has_mail(Source::Connection(*id))) {
            self.ended.remove(&read);
        }
        let class = usize::from(self.hub.shared.mailbox.has_mail(source));
        self.ended_order[class].push_back(connection);
        if self.ended_order[class].len() > REMEMBERED[class]
            && let Some(oldest) = self.ended_order[class].pop_front()
        {
            self.ended.remove(&oldest);
            if self.hub.shared.mailbox.has_mail(Source::Connection(oldest)) {
                self.hub.stop_receiving(Source::Connection(oldest), &closed());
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
        if has_news && (self.hub.shared.mailbox.has_done() || !self.events.is_empty()) {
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
        self.hub.with(connection, |connection, _| connection.ping());
        self.flush();
    }

    /// Zeroed memory that the transport moves fastest, such as memory registered with an RDMA device.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.transport.allocate(len)
    }
}
