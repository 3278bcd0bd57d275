//! One link, from its first packet to its keys, and its end.

use wireup_core::Transport;
use wireup_core::internal::{Grounds, REFUSAL, Refusal, is_demand, refuse_unsealed, sealed_opening};
use wireup_core::transport::{Capabilities, Full, LinkError, LinkErrorKind, LinkId, Sink};

use crate::handshake::{Handshake, Keys, Psk};
use crate::inbox::{Breach, Inbox};
use crate::outbox::{Below, Outbox};
use crate::record::ALERT;

const OTHER_SECRET: &str = "the secrets differ (WIREUP_SECRET)";

/// What all links share.
pub(crate) struct Terms {
    pub psk: Psk,
    /// If not, a link is plain unless the other end insists.
    pub insists: bool,
    pub limits: Capabilities,
}

enum Stage {
    Dialling,
    /// Its plain hello has gone, and the listener may yet demand encryption.
    Trying,
    /// The first message is due.
    Starting,
    Started(Handshake),
    /// With where it came from, and whether it has been told that encryption is needed.
    Listening(String, bool),
    /// The answer to this first message is due.
    Asked(String, Vec<u8>),
    Open(Keys),
    /// It only delivers what is held.
    Failed,
}

/// What the owner is to do about a packet.
pub(crate) enum Verdict {
    Nothing,
    /// See that the link is [served](Link::serve).
    Serve,
    /// Leave the link, and this packet, to the transport below.
    Plain,
    /// Report the link's end, and close it.
    End(LinkError),
}

pub(crate) struct Link {
    stage: Stage,
    /// The owner's first packet, which waits for the keys.
    early: Option<Vec<u8>>,
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub owes_writable: bool,
    /// The owner is told nothing more.
    pub is_closing: bool,
}

fn malformed(why: &'static str) -> LinkError {
    LinkError::new(LinkErrorKind::Malformed, why)
}

impl Link {
    /// A dial, or else a link that has come from there.
    pub fn new(from: Option<String>) -> Link {
        let stage = from.map_or(Stage::Dialling, |from| Stage::Listening(from, false));
        let (inbox, outbox) = Default::default();
        Link { stage, early: None, inbox, outbox, owes_writable: false, is_closing: false }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// Whether what this end sends now goes as it is.
    pub fn is_plain(&self, terms: &Terms) -> bool {
        !terms.insists && matches!(self.stage, Stage::Dialling | Stage::Trying | Stage::Listening(..))
    }

    /// Whether the transport has every packet.
    pub fn is_drained(&self) -> bool {
        self.outbox.takes_packet() && (self.early.is_none() || matches!(self.stage, Stage::Trying | Stage::Failed))
    }

    pub fn handle_connected(&mut self, terms: &Terms) {
        self.stage = if terms.insists { Stage::Starting } else { Stage::Trying };
    }

    pub fn send(&mut self, parts: &[&[u8]], terms: &Terms, below: &mut Below<'_>) -> Result<(), Full> {
        let (is_plain, is_open) = (self.is_plain(terms), self.is_open());
        self.outbox.release(below);
        match &mut self.stage {
            Stage::Open(keys) if self.outbox.takes_packet() && self.early.is_none() => {
                self.outbox.push_packet(parts, &mut keys.0, below)
            }
            _ if is_plain => {
                below.transport.send(below.link, parts)?;
                self.early.get_or_insert_with(|| parts.concat());
            }
            Stage::Failed => {}
            _ if self.early.is_none() && !is_open => self.early = Some(parts.concat()),
            _ => {
                self.owes_writable = true;
                return Err(Full);
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, terms: &Terms, below: &mut Below<'_>) -> bool {
        if self.is_plain(terms) {
            return below.transport.flush(below.link);
        }
        let mut cipher = if let Stage::Open(keys) = &mut self.stage { Some(&mut keys.0) } else { None };
        if let Some(cipher) = &mut cipher
            && let Some(early) = self.early.take()
        {
            self.outbox.push_packet(&[&early], cipher, below);
        }
        let is_flushed = self.outbox.flush(cipher, below) && self.early.is_none();
        self.owes_writable |= !is_flushed;
        is_flushed
    }

    pub fn handle_packet(
        &mut self,
        (id, packet): (LinkId, &[u8]),
        terms: &Terms,
        scratch: &mut Vec<u8>,
        sink: &mut dyn Sink,
    ) -> Verdict {
        match &mut self.stage {
            Stage::Open(_) if self.is_closing => Verdict::Nothing,
            Stage::Open(keys) => {
                match self.inbox.handle_record((id, packet), &mut keys.1, scratch, &terms.limits, sink) {
                    Ok(()) => Verdict::Nothing,
                    Err(breach) => self.handle_breach(breach),
                }
            }
            Stage::Trying if is_demand(packet) => {
                self.stage = Stage::Starting;
                Verdict::Serve
            }
            Stage::Listening(from, _) if packet.starts_with(&sealed_opening()) => {
                self.stage = Stage::Asked(std::mem::take(from), packet.to_vec());
                Verdict::Serve
            }
            Stage::Trying | Stage::Listening(..) if !terms.insists => Verdict::Plain,
            Stage::Listening(from, was_told) => {
                let refusal = refuse_unsealed(packet);
                let may_go_on = is_demand(&refusal.encode()) && !std::mem::replace(was_told, true);
                if !may_go_on {
                    sink.warning(&format!("refused a link from {from}: {}", refusal.reason));
                }
                self.outbox.hold(refusal.encode());
                if may_go_on { Verdict::Serve } else { self.fail(malformed("it does not encrypt")) }
            }
            Stage::Started(handshake) => match handshake.finish(packet) {
                Some(keys) => {
                    self.stage = Stage::Open(keys);
                    Verdict::Serve
                }
                None => {
                    // It proves nothing, and the protocol takes it for no more than a reason to show people.
                    if packet.first() == Some(&REFUSAL) && !self.is_closing {
                        sink.packet(id, packet);
                    }
                    self.fail(malformed("the listener did not prove that it knows the secret"))
                }
            },
            Stage::Dialling | Stage::Trying | Stage::Starting | Stage::Asked(..) => {
                self.fail(malformed("it speaks out of turn"))
            }
            Stage::Failed => Verdict::Nothing,
        }
    }

    /// The other end is told, so that both count it against the rail.
    pub fn handle_breach(&mut self, breach: Breach) -> Verdict {
        if let (Stage::Open(keys), Breach::Here) = (&mut self.stage, breach) {
            let mut alert = Vec::new();
            keys.0.seal(ALERT, &[], &mut alert);
            self.outbox.hold(alert);
        }
        let tampered = |text| LinkError::new(LinkErrorKind::Corrupt, text);
        self.fail(match breach {
            Breach::Here => tampered("a record that arrived had been damaged or tampered with"),
            Breach::There => tampered("a record that this end sent was damaged or tampered with on its way"),
            Breach::Rules => malformed("the other end sent a record that is not allowed"),
        })
    }

    fn fail(&mut self, error: LinkError) -> Verdict {
        self.stage = Stage::Failed;
        Verdict::End(error)
    }

    /// Takes the step of the handshake that is due, which needs entropy, and so cannot be taken during a poll.
    pub fn serve(&mut self, terms: &Terms, transport: &mut dyn Transport, sink: &mut dyn Sink) -> Verdict {
        if !matches!(self.stage, Stage::Starting | Stage::Asked(..)) {
            return Verdict::Nothing;
        }
        let private = match transport.entropy() {
            Ok(private) => private,
            Err(error) => return self.fail(LinkError::new(LinkErrorKind::Exhausted, error.to_string())),
        };
        let (stage, packet) = match &self.stage {
            Stage::Asked(from, first) => match Handshake::accept(&terms.psk, private, first) {
                Some((keys, answer)) => (Stage::Open(keys), answer),
                None => {
                    sink.warning(&format!("refused a link from {from}: {OTHER_SECRET}"));
                    self.outbox.hold(Refusal::new(Grounds::Foreign, OTHER_SECRET).encode());
                    return self.fail(malformed(OTHER_SECRET));
                }
            },
            _ => match Handshake::dial(&terms.psk, private) {
                Some((handshake, first)) => (Stage::Started(handshake), first),
                None => return self.fail(malformed("the handshake cannot be started")),
            },
        };
        self.stage = stage;
        self.outbox.hold(packet);
        Verdict::Nothing
    }
}
