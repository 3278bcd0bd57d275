//! What the protocol needs from the outside world. Only those who write a transport need this module.

pub(crate) mod deaf;

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::{Buffer, Error, Payload, Time};

/// The longest [`Nic::locator`]. It keeps a listener's address within 128 bytes.
pub const MAX_LOCATOR_BYTES: usize = 80;
/// The most [`Nic`]s that a transport may offer.
pub const MAX_NICS: usize = 32;
/// The least that [`Capabilities::max_packet_bytes`] may be.
pub const MIN_PACKET_BYTES: usize = 8192;

/// Moves bytes over links. It knows nothing of ranks, retries or readiness.
///
/// A transport listens from the moment that it is made. A link carries two things:
///
/// - **Packets** are small, copied, and arrive whole, once and in order.
/// - **Bulks** are a label and a payload, which is not copied. The label arrives first, so that the receiver can choose
///   the payload's place. Bulks keep no order, among themselves or with packets, and are only sent to an end that has
///   asked for them, so there is always a place.
///
/// # Contract
///
/// - Only [`wait`](Transport::wait) blocks. Nothing that arrives may cause a panic or unbounded use of memory.
/// - Everything is reported through the [`Sink`] of a later [`poll`](Transport::poll). A failed `send` or `flush` is
///   reported as [`Sink::closed`], after all the packets that had already arrived.
/// - A [`LinkId`] is never used twice. Calls that name a link which has ended are ignored.
/// - After `closed`, [`close`](Transport::close) or [`abort`](Transport::abort), the only further report for a link
///   is the return of the buffers that [`Sink::place`] lent. Each comes back exactly once, and soon.
/// - When the peer's process dies, its links should close; when nothing listens at a locator, a dial should end in
///   [`LinkErrorKind::Refused`]. The two together are how a killed peer is told from a broken cable within a second.
/// - A transport has no timeouts of its own for dials or idle links: the protocol ends those.
///
/// The trait grows only by methods that have a default. `wireup_sim::conformance` tests an implementation.
pub trait Transport {
    /// What this transport is, and what it offered when it was made. It never changes: see
    /// [`poll_nics`](Transport::poll_nics).
    fn info(&self) -> &TransportInfo;

    /// A monotonic clock. The protocol reads no clock but this one.
    fn now(&self) -> Time;

    /// Bytes that nobody can guess. The protocol has no randomness but this.
    fn entropy(&mut self) -> Result<[u8; 32], Error>;

    /// Starts a link to a peer's [`Nic::locator`], which is untrusted. It ends in [`Sink::connected`] or
    /// [`Sink::closed`]. Traffic leaves by `info().nics[from]`, or by any route if `from` is `None`.
    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError>;

    /// Queues one packet made of `parts` end to end, of 1 to [`Capabilities::max_packet_bytes`] bytes in all.
    ///
    /// It may wait for [`flush`](Transport::flush), so that several leave together. A link with nothing queued never
    /// answers [`Full`].
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full>;

    /// Queues one bulk of 1 to [`Capabilities::max_bulk_bytes`] bytes. The transport keeps a clone of `payload` for as
    /// long as it needs the memory.
    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full>;

    /// Starts all that is queued on `link`. True means that every packet so far will arrive even if this end never
    /// polls again. After false, or [`Full`], [`Sink::writable`] says when to try again.
    fn flush(&mut self, link: LinkId) -> bool;

    /// A [`send`](Transport::send) of `head` and `body` as one packet, and then a [`flush`](Transport::flush). It is worth
    /// overriding where a hop takes so little that two calls count.
    fn send_flushed(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        self.send(link, &[head, body]).map(|()| self.flush(link))
    }

    /// Ends a link once its queued packets have been delivered, flushed or not, or after a few seconds if they cannot
    /// be. The peer then sees it close.
    fn close(&mut self, link: LinkId);

    /// Ends a link or a dial at once. What is queued may be lost.
    fn abort(&mut self, link: LinkId);

    /// Does a bounded amount of work, fairly among links, and reports what has happened.
    fn poll(&mut self, sink: &mut dyn Sink);

    /// A cheaper [`poll`](Transport::poll) for a caller that spins, and expects something on `link`. Other links may
    /// be neglected: a full poll follows soon, and always before a sleep. It may itself spin for a few microseconds.
    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        let _ = link;
        self.poll(sink);
    }

    /// Arms [`descriptor`](Transport::descriptor), and says how long the caller may sleep on it: zero if there is work
    /// now, `None` for as long as it likes.
    fn prepare_wait(&mut self) -> Option<Duration>;

    /// Becomes readable, after [`prepare_wait`](Transport::prepare_wait), when there is something to poll for. It is
    /// the same for the transport's whole life. Only a simulated transport has none.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Sleeps until there is something to poll for, or at most `timeout`. It may return early.
    fn wait(&mut self, timeout: Option<Duration>);

    /// The peer on `link` has passed the handshake. Until then it may be anyone, and should be given nothing costly.
    fn proven(&mut self, link: LinkId) {
        let _ = link;
    }

    /// While false, new links should be left waiting, not refused. The protocol uses this to bound its descriptors.
    fn set_accepting(&mut self, accepting: bool) {
        let _ = accepting;
    }

    /// A locator as people know it, such as `10.0.0.2:40000`. The locator is untrusted.
    fn describe(&self, locator: &[u8]) -> String;

    /// Zeroed memory that this transport moves fastest, such as memory registered with a device.
    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        Buffer::try_zeroed(len)
    }

    /// The caller's `memory` will be moved often, so it is worth registering with a device. The transport may keep a
    /// clone until [`deregister`](Transport::deregister). No peer gets access by this.
    fn register(&mut self, memory: &Payload) {
        let _ = memory;
    }

    /// Undoes [`register`](Transport::register), once no operation has any of that memory.
    fn deregister(&mut self, memory: &Payload) {
        let _ = memory;
    }

    /// What the transport has chosen for one link, for people, such as the UCX transports in use.
    fn link_detail(&self, link: LinkId) -> Option<String> {
        let _ = link;
        None
    }

    /// What may be to blame on this host when dials from [`Nic`] number `from` get no answer, for people.
    fn advice(&self, from: usize) -> Option<String> {
        let _ = from;
        None
    }

    /// Whether the peer's host answers on a link or a dial, whatever its process does. It is false while something
    /// that this end has sent awaits the host's own acknowledgement, and `None` if the transport cannot tell.
    ///
    /// It is how a host that has dropped off the network is told from a process that does not poll. It is asked only of
    /// a silent peer, some time after a ping, and must be false several times running to count.
    fn host_answers(&self, link: LinkId) -> Option<bool> {
        let _ = link;
        None
    }

    /// All of this end's addresses, if they have changed since the last call. It is called after every full poll. The
    /// list takes the place of [`TransportInfo::nics`], also for [`dial`](Transport::dial).
    ///
    /// Both ends name a [`Nic`] by its index, so the list never shrinks and no entry moves. An address that has gone
    /// leaves its entry [`withdrawn`](Nic::withdrawn), until it returns or another takes its place.
    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        None
    }

    /// A peer that has proven itself sees this end of `link` at `locator`, which is untrusted. With no link, it is
    /// where another process of this network stack is seen. If no interface has that address, the transport may offer
    /// it, as an [outside](Nic::is_outside) one.
    fn seen_at(&mut self, link: Option<LinkId>, locator: &[u8]) {
        let _ = (link, locator);
    }
}

/// Receives a transport's reports during [`Transport::poll`]. It grows only by methods that have a default.
pub trait Sink {
    /// Someone has opened a link to this end, and it can carry packets. `from` is only ever shown to people (I3).
    fn accepted(&mut self, link: LinkId, from: &dyn std::fmt::Display);

    /// Follows [`accepted`](Sink::accepted): where the link came from, for the dialler's [`Transport::seen_at`].
    fn came_from(&mut self, link: LinkId, locator: &[u8]) {
        let _ = (link, locator);
    }

    /// A dialled link can carry packets. This proves nothing about the peer (I1).
    fn connected(&mut self, link: LinkId);

    /// The next packet of `link`.
    fn packet(&mut self, link: LinkId, bytes: &[u8]);

    /// A bulk has begun to arrive: lends a buffer of exactly `len` bytes for it. `None` means that nobody asked for
    /// it; the transport drops the bulk or the link, and stores nothing.
    fn place(&mut self, link: LinkId, label: u64, len: usize) -> Option<Buffer>;

    /// Gives back a buffer that now holds its whole bulk.
    fn filled(&mut self, link: LinkId, label: u64, buffer: Buffer);

    /// Gives back a buffer whose link has ended. A transport that cannot be sure that the device has let go of the
    /// memory keeps it for good, and gives back another buffer of the same length.
    fn unfilled(&mut self, link: LinkId, label: u64, buffer: Buffer);

    /// A link that was [`Full`] has room, or one that was not flushed has drained.
    fn writable(&mut self, link: LinkId);

    /// A link or a dial has ended, other than by this end's `close` or `abort`.
    fn closed(&mut self, link: LinkId, error: LinkError);

    /// A link could not be accepted, for want of descriptors for instance. The transport tries again later.
    fn accept_failed(&mut self, error: LinkError);

    /// Something that an operator should know, although nothing has failed.
    fn warning(&mut self, text: &str) {
        let _ = text;
    }
}

/// Names a link to its transport, which chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// The link's queue is full, and nothing was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the link's queue is full")]
pub struct Full;

/// Why a link or a dial ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{detail}")]
#[non_exhaustive]
pub struct LinkError {
    /// What the protocol decides on.
    pub kind: LinkErrorKind,
    /// What people are told.
    pub detail: std::borrow::Cow<'static, str>,
}

impl LinkError {
    /// An error of `kind`, explained by `detail`.
    pub fn new(kind: LinkErrorKind, detail: impl Into<std::borrow::Cow<'static, str>>) -> LinkError {
        LinkError { kind, detail: detail.into() }
    }
}

/// The kinds of [`LinkError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkErrorKind {
    /// The host answered that nothing listens there.
    Refused,
    /// The other end closed or reset the link.
    Reset,
    /// There is no route, the port is down, or retransmissions ran out.
    Unreachable,
    /// The other end does not speak this transport's framing, or the locator is malformed.
    Malformed,
    /// This process has run out of something. The detail gives the limit and the remedy.
    Exhausted,
    /// This host has seen the process at the other end exit. That is proof, and the protocol acts on it at once.
    Exited,
    /// What one end received is not what the other sent. A rail on which that keeps happening is given up.
    Corrupt,
}

/// A transport's description of itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TransportInfo {
    /// `tcp`, `verbs`, `ucx`, or a name of your own. Both ends of a link must have the same.
    pub name: &'static str,
    /// For people: a library's version, say.
    pub detail: String,
    /// Where this process runs.
    pub process: Process,
    /// Where it listens, best first: at least one, and at most [`MAX_NICS`].
    pub nics: Vec<Nic>,
    /// What it can do.
    pub capabilities: Capabilities,
}

impl TransportInfo {
    /// A description with no detail and the default capabilities.
    pub fn new(name: &'static str, process: Process, nics: Vec<Nic>) -> TransportInfo {
        TransportInfo { name, detail: String::new(), process, nics, capabilities: Capabilities::default() }
    }
}

/// Where a process runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Process {
    /// The host's name. It is for people, and is never resolved or trusted to be unique.
    pub host: String,
    /// The process id, for people.
    pub pid: u32,
    /// The same for two processes exactly when they share a network stack.
    pub network: u64,
}

impl Process {
    /// `network_identity` is anything that tells network stacks apart: on Linux, the boot id together with the
    /// identity of the network namespace.
    pub fn new(host: &str, pid: u32, network_identity: &[u8]) -> Process {
        use sha2::Digest;
        let digest = sha2::Sha256::digest(network_identity);
        let network = u64::from_le_bytes(std::array::from_fn(|i| digest[i]));
        Process { host: crate::printable(host), pid, network }
    }
}

/// One address of one device. A device with several addresses has an entry for each, all of one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Nic {
    /// The interface or RDMA device, such as `eth0` or `mlx5_0`.
    pub name: String,
    /// The address and prefix length that rails are matched by: an IP address, or a GID. A loopback address is only
    /// used within one network stack. With `None`, it is taken to reach every other `Nic` that has none.
    pub subnet: Option<(IpAddr, u8)>,
    /// What a peer passes to [`Transport::dial`], at most [`MAX_LOCATOR_BYTES`] long.
    pub locator: Vec<u8>,
    /// What kind of network it is on. Only two of a kind are paired.
    pub link_layer: LinkLayer,
    /// Whether the address is the adapter's and not this network stack's, so that a peer may rightly have it too.
    pub shared: bool,
    /// Whether the address is on no interface, and only leads to this device, as that of a port mapping does. It is
    /// tried when the device's own addresses do not answer.
    pub is_outside: bool,
}

/// The kinds of network, none of which reaches another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Whatever IP routes, which includes RoCE v2.
    #[default]
    Ip,
    /// RoCE v1, which stays within one Ethernet segment.
    RoceV1,
    /// The address is a GID, of which the first 64 bits name the subnet. That is `fe80::` unless a site has changed it.
    InfiniBand,
    /// The memory of one host. Two processes of one network stack that both have it use nothing else, if it works.
    SharedMemory,
}

impl Nic {
    /// An entry with these fields, for an IP address that is this network stack's own.
    pub fn new(name: impl Into<String>, subnet: Option<(IpAddr, u8)>, locator: Vec<u8>) -> Nic {
        Nic { name: name.into(), subnet, locator, link_layer: LinkLayer::Ip, shared: false, is_outside: false }
    }

    /// What holds its place once its address has gone.
    #[must_use]
    pub fn withdrawn(&self) -> Nic {
        Nic::new(self.name.clone(), None, Vec::new())
    }

    /// The same with this [`link_layer`](Nic::link_layer).
    #[must_use]
    pub fn with_link_layer(self, link_layer: LinkLayer) -> Nic {
        Nic { link_layer, ..self }
    }

    /// The same with this [`shared`](Nic::shared).
    #[must_use]
    pub fn with_shared(self, shared: bool) -> Nic {
        Nic { shared, ..self }
    }
}

/// What a transport can do. Start from the default, and set what differs. Both ends must have the same limits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Capabilities {
    /// The largest packet, at least [`MIN_PACKET_BYTES`]. 64 KiB by default.
    pub max_packet_bytes: usize,
    /// The largest bulk. 1 MiB by default.
    pub max_bulk_bytes: usize,
    /// Whether traffic within one host bypasses the devices, so that one rail is as good as many. True by default.
    pub local_bypass: bool,
    /// Whether addresses may come later, so that a connection waits for one while this end has none. False by default.
    pub follows_addresses: bool,
    /// Whether it always gives back the very buffer that it was lent, and drops its payloads, as soon as their link has
    /// been aborted. False by default, and then the caller's own memory is copied on its way (I15).
    pub returns_memory: bool,
    /// Whether it encrypts all that leaves the host. The ranks of a group must agree on that. False by default.
    pub is_encrypted: bool,
}

impl Default for Capabilities {
    fn default() -> Capabilities {
        Capabilities {
            max_packet_bytes: 64 << 10,
            max_bulk_bytes: 1 << 20,
            local_bypass: true,
            follows_addresses: false,
            returns_memory: false,
            is_encrypted: false,
        }
    }
}

impl<T: Transport + ?Sized> Transport for Box<T> {
    fn info(&self) -> &TransportInfo {
        (**self).info()
    }
    fn now(&self) -> Time {
        (**self).now()
    }
    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        (**self).entropy()
    }
    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        (**self).dial(from, locator)
    }
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        (**self).send(link, parts)
    }
    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        (**self).send_bulk(link, label, payload)
    }
    fn flush(&mut self, link: LinkId) -> bool {
        (**self).flush(link)
    }
    fn send_flushed(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        (**self).send_flushed(link, head, body)
    }
    fn close(&mut self, link: LinkId) {
        (**self).close(link);
    }
    fn abort(&mut self, link: LinkId) {
        (**self).abort(link);
    }
    fn poll(&mut self, sink: &mut dyn Sink) {
        (**self).poll(sink);
    }
    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        (**self).poll_link(link, sink);
    }
    fn prepare_wait(&mut self) -> Option<Duration> {
        (**self).prepare_wait()
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (**self).descriptor()
    }
    fn wait(&mut self, timeout: Option<Duration>) {
        (**self).wait(timeout);
    }
    fn proven(&mut self, link: LinkId) {
        (**self).proven(link);
    }
    fn set_accepting(&mut self, accepting: bool) {
        (**self).set_accepting(accepting);
    }
    fn describe(&self, locator: &[u8]) -> String {
        (**self).describe(locator)
    }
    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        (**self).allocate(len)
    }
    fn register(&mut self, memory: &Payload) {
        (**self).register(memory);
    }
    fn deregister(&mut self, memory: &Payload) {
        (**self).deregister(memory);
    }
    fn link_detail(&self, link: LinkId) -> Option<String> {
        (**self).link_detail(link)
    }
    fn advice(&self, from: usize) -> Option<String> {
        (**self).advice(from)
    }
    fn host_answers(&self, link: LinkId) -> Option<bool> {
        (**self).host_answers(link)
    }
    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        (**self).poll_nics()
    }
    fn seen_at(&mut self, link: Option<LinkId>, locator: &[u8]) {
        (**self).seen_at(link, locator);
    }
}
