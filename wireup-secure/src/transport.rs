//! The wrapper: its table of links, and what it does round each poll.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use wireup_core::internal::secret_bytes;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Sink, TransportInfo};
use wireup_core::{Buffer, Error, ErrorKind, Payload, Phase, Secret, Time, Transport};

use crate::link::{Link, Terms, Verdict};
use crate::outbox::Below;
use crate::{handshake, primitives};

/// The shortest secret that may key encryption. Whoever sees a handshake can try guesses against it.
pub const MIN_SECRET_BYTES: usize = 16;
/// How long a closed link may take to deliver its last packet.
const LINGER: Duration = Duration::from_secs(3);

/// A transport whose links are encrypted and authenticated. It has the name, the addresses and the limits of the one below.
///
/// Every byte passes through it, so it opens no memory to a device. A link that has been tampered with ends in
/// [`LinkErrorKind::Corrupt`].
pub struct Secure<T> {
    below: T,
    info: TransportInfo,
    table: Table,
}

struct Table {
    terms: Terms,
    /// A link that has turned out to be plain is not here.
    links: BTreeMap<LinkId, Link>,
    /// Those that are to be served after the poll.
    stirred: BTreeSet<LinkId>,
    /// When those that are closing are given up, oldest first.
    lingering: VecDeque<(Time, LinkId)>,
    returns: Vec<(LinkId, u64, Buffer)>,
    scratch: Vec<u8>,
}

impl<T: Transport> Secure<T> {
    /// Wraps `below`. It talks only to others that are wrapped, with the same secret of at least [`MIN_SECRET_BYTES`].
    pub fn new(below: T, secret: &Secret) -> Result<Secure<T>, Error> {
        Secure::<T>::check(Some(secret))?;
        Ok(Secure::wrap(below, secret, true))
    }

    /// For a rank whose own setting is off: its links are plain, unless the other end insists. That is how ranks which
    /// disagree can prove the secret to each other, and fail for that reason. It has to pass `check` first.
    #[doc(hidden)]
    pub fn on_demand(below: T, secret: &Secret) -> Secure<T> {
        Secure::wrap(below, secret, false)
    }

    /// Whether this process can encrypt with that secret.
    #[doc(hidden)]
    pub fn check(secret: Option<&Secret>) -> Result<&Secret, Error> {
        let len = secret.map_or(0, |secret| secret_bytes(secret).len());
        let Some(secret) = secret.filter(|_| len >= MIN_SECRET_BYTES) else {
            let has = if len == 0 { "there is none".into() } else { format!("this one has {len}") };
            let problem = format!(
                "encryption needs a secret of at least {MIN_SECRET_BYTES} bytes, and {has}: make one with \
                 `export WIREUP_SECRET=$(openssl rand -hex 32)`, and give every process the same"
            );
            return Err(Error::new(ErrorKind::Settings, Phase::Setup, problem));
        };
        let problem = "encryption needs an x86-64 processor with AES, AVX2 and ADX, or a 64-bit Arm with AES and SHA-2";
        primitives::are_available()
            .then_some(secret)
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, Phase::Setup, problem))
    }

    fn wrap(below: T, secret: &Secret, insists: bool) -> Secure<T> {
        let mut info = below.info().clone();
        info.capabilities.returns_memory |= insists;
        info.capabilities.is_encrypted = insists;
        let terms = Terms { psk: handshake::psk(secret_bytes(secret)), insists, limits: info.capabilities.clone() };
        let (links, stirred, lingering, returns, scratch) = Default::default();
        Secure { below, info, table: Table { terms, links, stirred, lingering, returns, scratch } }
    }

    /// Acts on a link of the table, or else says whether the transport below is to have the call.
    #[inline]
    fn with<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Link, &Terms, &mut Below<'_>) -> R) -> Result<R, bool> {
        let Table { terms, links, scratch, .. } = &mut self.table;
        let link = links.get_mut(&id).ok_or(!terms.insists)?;
        if link.is_closing {
            Err(false)
        } else {
            Ok(act(link, terms, &mut Below { transport: &mut self.below, link: id, scratch }))
        }
    }

    #[inline]
    fn after_poll(&mut self, sink: &mut dyn Sink) {
        if !(self.table.stirred.is_empty() && self.table.returns.is_empty() && self.table.lingering.is_empty()) {
            self.serve_links(sink);
        }
    }

    fn serve_links(&mut self, sink: &mut dyn Sink) {
        self.table.returns.drain(..).for_each(|(id, label, buffer)| sink.unfilled(id, label, buffer));
        for id in std::mem::take(&mut self.table.stirred) {
            let verdict =
                self.table.links.get_mut(&id).map(|link| link.serve(&self.table.terms, &mut self.below, sink));
            if let Some(Verdict::End(error)) = verdict {
                self.table.end(id, error, sink);
            }
            let Table { terms, links, scratch, .. } = &mut self.table;
            let Some(link) = links.get_mut(&id) else { continue };
            let owed = std::mem::take(&mut link.owes_writable);
            let is_flushed = link.flush(terms, &mut Below { transport: &mut self.below, link: id, scratch });
            if link.is_closing {
                self.finish_closing(id);
            } else if owed && is_flushed && link.outbox.takes_bulk() {
                sink.writable(id);
            } else if owed && link.is_drained() {
                // There is room for a packet, and another word is owed for the rest.
                link.owes_writable = true;
                sink.writable(id);
            } else {
                link.owes_writable = owed;
            }
        }
        let now = self.below.now();
        while let Some((_, id)) =
            self.table.lingering.pop_front_if(|it| it.0 <= now || !self.table.links.contains_key(&it.1))
        {
            self.table.links.remove(&id).into_iter().for_each(|_| self.below.close(id));
        }
    }

    fn finish_closing(&mut self, id: LinkId) {
        if self.table.links.get(&id).is_none_or(Link::is_drained) {
            self.table.links.remove(&id);
            self.below.close(id);
        } else if self.table.lingering.iter().all(|lingering| lingering.1 != id) {
            self.table.lingering.push_back((self.below.now() + LINGER, id));
        }
    }
}

impl Table {
    /// The owner has no more to do with a link.
    fn disown(&mut self, id: LinkId) -> Option<(u64, Buffer)> {
        let link = self.links.get_mut(&id)?;
        link.is_closing = true;
        link.outbox.drop_bulks();
        link.inbox.take_lent()
    }

    fn end(&mut self, id: LinkId, error: LinkError, sink: &mut dyn Sink) {
        if self.links.get(&id).is_some_and(|link| !link.is_closing) {
            self.disown(id).into_iter().for_each(|(label, buffer)| sink.unfilled(id, label, buffer));
            sink.closed(id, error);
        }
        self.stirred.insert(id);
    }

    fn is_plain(&self, id: LinkId) -> bool {
        self.links.get(&id).map_or(!self.terms.insists, |link| link.is_plain(&self.terms))
    }
}

/// Takes the reports of the transport below, and makes those of the wrapper.
struct Relay<'a>(&'a mut Table, &'a mut dyn Sink);

impl Sink for Relay<'_> {
    fn accepted(&mut self, id: LinkId, from: &dyn fmt::Display) {
        self.0.links.insert(id, Link::new(Some(from.to_string())));
        self.1.accepted(id, from);
    }

    fn came_from(&mut self, id: LinkId, locator: &[u8]) {
        self.1.came_from(id, locator);
    }

    fn connected(&mut self, id: LinkId) {
        let Some(link) = self.0.links.get_mut(&id) else { return };
        link.handle_connected(&self.0.terms);
        self.0.stirred.extend(self.0.terms.insists.then_some(id));
        if !link.is_closing {
            self.1.connected(id);
        }
    }

    #[inline]
    fn packet(&mut self, id: LinkId, bytes: &[u8]) {
        let Relay(table, sink) = self;
        match table
            .links
            .get_mut(&id)
            .map(|link| link.handle_packet((id, bytes), &table.terms, &mut table.scratch, *sink))
        {
            None if !table.terms.insists => sink.packet(id, bytes),
            None | Some(Verdict::Nothing) => {}
            Some(Verdict::Serve) => _ = table.stirred.insert(id),
            Some(Verdict::Plain) => {
                table.links.remove(&id);
                sink.packet(id, bytes);
            }
            Some(Verdict::End(error)) => table.end(id, error, *sink),
        }
    }

    /// An encrypted link has no bulks below, so that is damage to the framing.
    fn place(&mut self, id: LinkId, label: u64, len: usize) -> Option<Buffer> {
        if self.0.is_plain(id) {
            return self.1.place(id, label, len);
        }
        if let Verdict::End(error) = self.0.links.get_mut(&id)?.handle_breach(crate::inbox::Breach::Here) {
            self.0.end(id, error, self.1);
        }
        None
    }

    fn filled(&mut self, id: LinkId, label: u64, buffer: Buffer) {
        self.1.filled(id, label, buffer);
    }

    fn unfilled(&mut self, id: LinkId, label: u64, buffer: Buffer) {
        self.1.unfilled(id, label, buffer);
    }

    fn writable(&mut self, id: LinkId) {
        if self.0.is_plain(id) { self.1.writable(id) } else { _ = self.0.stirred.insert(id) }
    }

    fn closed(&mut self, id: LinkId, error: LinkError) {
        match self.0.links.get(&id) {
            None => self.1.closed(id, error),
            Some(link) if link.is_open() && error.kind == LinkErrorKind::Malformed => {
                let detail = format!("what arrived had been damaged or tampered with: {error}");
                self.0.end(id, LinkError::new(LinkErrorKind::Corrupt, detail), self.1);
            }
            Some(_) => self.0.end(id, error, self.1),
        }
        self.0.links.remove(&id);
    }

    fn accept_failed(&mut self, error: LinkError) {
        self.1.accept_failed(error);
    }

    fn warning(&mut self, text: &str) {
        self.1.warning(text);
    }
}

impl<T: Transport> Transport for Secure<T> {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    #[inline]
    fn now(&self) -> Time {
        self.below.now()
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        self.below.entropy()
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        self.below.dial(from, locator).inspect(|&id| _ = self.table.links.insert(id, Link::new(None)))
    }

    #[inline]
    fn send(&mut self, id: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        let sent = self.with(id, |link, terms, below| link.send(parts, terms, below));
        sent.unwrap_or_else(|is_plain| if is_plain { self.below.send(id, parts) } else { Ok(()) })
    }

    fn send_bulk(&mut self, id: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        if self.table.is_plain(id) {
            return self.below.send_bulk(id, label, payload);
        }
        let queued = self.with(id, |link, _, _| {
            link.owes_writable |= !link.outbox.takes_bulk();
            link.outbox.takes_bulk().then(|| link.outbox.push_bulk(label, payload)).ok_or(Full)
        });
        self.table.stirred.insert(id);
        queued.unwrap_or(Ok(()))
    }

    #[inline]
    fn flush(&mut self, id: LinkId) -> bool {
        let flushed = self.with(id, |link, terms, below| (link.owes_writable, link.flush(terms, below)));
        // What was owed from before may be due now, with no word from below.
        self.table.stirred.extend(matches!(flushed, Ok((true, true))).then_some(id));
        flushed.map_or_else(|is_plain| is_plain && self.below.flush(id), |flushed| flushed.1)
    }

    fn close(&mut self, id: LinkId) {
        match self.with(id, |link, terms, below| link.flush(terms, below)) {
            Ok(_) if self.table.is_plain(id) => {
                self.table.links.remove(&id);
                self.below.close(id);
            }
            Ok(_) => {
                let lent = self.table.disown(id);
                self.table.returns.extend(lent.map(|(label, buffer)| (id, label, buffer)));
                self.finish_closing(id);
            }
            Err(true) => self.below.close(id),
            Err(false) => {}
        }
    }

    fn abort(&mut self, id: LinkId) {
        // One that has failed may still have its alert to deliver.
        if self.table.links.get(&id).is_none_or(|link| !link.is_closing) {
            let lent = self.table.disown(id);
            self.table.returns.extend(lent.map(|(label, buffer)| (id, label, buffer)));
            self.table.links.remove(&id);
            self.below.abort(id);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.below.poll(&mut Relay(&mut self.table, sink));
        self.after_poll(sink);
    }

    #[inline]
    fn poll_link(&mut self, id: LinkId, sink: &mut dyn Sink) {
        self.below.poll_link(id, &mut Relay(&mut self.table, sink));
        self.after_poll(sink);
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        if !self.table.stirred.is_empty() || !self.table.returns.is_empty() {
            return Some(Duration::ZERO);
        }
        let lingering = self.table.lingering.front().map(|first| first.0 - self.below.now());
        lingering.into_iter().chain(self.below.prepare_wait()).min()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.below.descriptor()
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        if self.table.stirred.is_empty() && self.table.returns.is_empty() {
            let lingering = self.table.lingering.front().map(|first| first.0 - self.below.now());
            self.below.wait(lingering.into_iter().chain(timeout).min());
        }
    }

    fn proven(&mut self, id: LinkId) {
        self.below.proven(id);
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.below.set_accepting(accepting);
    }

    fn describe(&self, locator: &[u8]) -> String {
        self.below.describe(locator)
    }

    fn link_detail(&self, id: LinkId) -> Option<String> {
        let cipher = self.table.links.get(&id).filter(|link| link.is_open()).map(|_| "encrypted".to_owned());
        self.below.link_detail(id).into_iter().chain(cipher).reduce(|below, cipher| format!("{below}; {cipher}"))
    }

    fn advice(&self, from: usize) -> Option<String> {
        self.below.advice(from)
    }

    fn host_answers(&self, id: LinkId) -> Option<bool> {
        self.below.host_answers(id)
    }

    #[inline]
    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        self.below.poll_nics()
    }

    fn seen_at(&mut self, id: Option<LinkId>, locator: &[u8]) {
        self.below.seen_at(id, locator);
    }
}

impl<T: fmt::Debug> fmt::Debug for Secure<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Secure").field(&self.below).finish_non_exhaustive()
    }
}
