//! Turning a link's records into packets and bulks. Every record is untrusted.

use std::time::Instant;

use rustix::process::Pid;
use wireup_core::Buffer;
use wireup_core::transport::{LinkId, Sink};

use crate::gauge::Gauge;
use crate::loan::{self, Loan};
use crate::outbox::Answer;
use crate::record::{self, Body};
use crate::ring::Corrupt;

/// Loans are copied together up to this size.
const BATCH_BYTES: usize = 256 << 10;

/// What a record leaves for the link to do.
pub(crate) enum Found {
    Nothing,
    /// The peer has lent a bulk, which is to be [borrowed](Inbox::borrow).
    Loan(Loan),
    Answer(Answer),
    /// The ring is slow, and the peer is to be asked for so many loans.
    Slow(u64),
    Switch,
}

pub(crate) struct Inbox {
    link: LinkId,
    /// The start of a packet.
    parts: Vec<u8>,
    /// The bulk that is arriving, and how much of it has.
    bulk: Option<(u64, Buffer, usize)>,
    begun_at: Instant,
    /// Those that are about to be copied. If they could not be, their places wait here for the chunks.
    loans: Vec<(Loan, Buffer)>,
    /// Why no loan is taken any more.
    pub refusal: Option<String>,
    gauge: Gauge,
}

impl Inbox {
    pub fn new(link: LinkId) -> Inbox {
        Inbox {
            link,
            parts: Vec::new(),
            bulk: None,
            begun_at: Instant::now(),
            loans: Vec::new(),
            refusal: None,
            gauge: Gauge::default(),
        }
    }

    #[inline]
    pub fn is_between_packets(&self) -> bool {
        self.parts.is_empty()
    }

    /// `scratch` is as long as the longest packet.
    #[inline]
    pub fn handle<B: Body + ?Sized>(
        &mut self,
        kind: u8,
        body: &B,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
    ) -> Result<Found, Corrupt> {
        match scratch.get_mut(..body.len()) {
            Some(packet) if kind == record::PACKET && self.parts.is_empty() && !packet.is_empty() => {
                body.copy_to(packet);
                sink.packet(self.link, packet);
                Ok(Found::Nothing)
            }
            _ => self.handle_other(kind, body, scratch.len(), sink),
        }
    }

    #[inline(never)]
    fn handle_other<B: Body + ?Sized>(
        &mut self,
        kind: u8,
        body: &B,
        max_packet_bytes: usize,
        sink: &mut dyn Sink,
    ) -> Result<Found, Corrupt> {
        match kind {
            record::PACKET | record::PART => {
                let at = self.parts.len();
                if body.len() == 0 || at + body.len() > max_packet_bytes {
                    return Err(Corrupt("a packet is empty or too long"));
                }
                self.parts.resize(at + body.len(), 0);
                body.copy_to(&mut self.parts[at..]);
                if kind == record::PACKET {
                    sink.packet(self.link, &std::mem::take(&mut self.parts));
                }
            }
            record::BULK => {
                let [label, len] = body.numbers()?;
                if self.bulk.is_some() {
                    return Err(Corrupt("a bulk begins within another"));
                }
                let is_refused =
                    |(loan, _): &(Loan, _)| self.refusal.is_some() && (loan.label, loan.len) == (label, len);
                let kept = self.loans.iter().position(is_refused).map(|at| self.loans.remove(at).1);
                let place = kept.map_or_else(|| self.place(label, len, sink), Ok)?;
                (self.bulk, self.begun_at) = (Some((label, place, 0)), Instant::now());
            }
            record::CHUNK => {
                let (_, place, filled) = self.bulk.as_mut().ok_or(Corrupt("a chunk belongs to no bulk"))?;
                body.copy_to(place[*filled..].get_mut(..body.len()).ok_or(Corrupt("a bulk is longer than it said"))?);
                *filled += body.len();
                if let Some((label, place, _)) = self.bulk.take_if(|(_, place, filled)| *filled == place.len()) {
                    let wanted = self.gauge.handle_chunked(place.len(), self.begun_at.elapsed());
                    sink.filled(self.link, label, place);
                    return Ok(if wanted > 0 { Found::Slow(wanted) } else { Found::Nothing });
                }
            }
            record::LOAN => return Ok(Found::Loan(Loan::from_numbers(body.numbers()?))),
            record::ANSWER => {
                let [taken, refuses, wanted] = body.numbers()?;
                return Ok(Found::Answer(Answer { taken, refuses: refuses != 0, wanted }));
            }
            record::SWITCH => return body.numbers::<0>().map(|_| Found::Switch),
            _ => return Err(Corrupt("a record is of no known kind")),
        }
        Ok(Found::Nothing)
    }

    fn place(&mut self, label: u64, len: u64, sink: &mut dyn Sink) -> Result<Buffer, Corrupt> {
        let len = usize::try_from(len).ok().filter(|&len| len > 0).ok_or(Corrupt("a bulk is empty or too long"))?;
        sink.place(self.link, label, len).ok_or(Corrupt("nobody asked for a bulk"))
    }

    /// Whether the loans that it has [borrowed](Inbox::borrow) have to be copied before `next` is.
    pub fn is_full_for(&self, next: &Loan) -> bool {
        let bytes: usize = self.loans.iter().map(|(_, place)| place.len()).sum();
        let is_other = self.loans.first().is_some_and(|(first, _)| !first.shares_pledge_with(next));
        self.loans.len() >= loan::MAX_BATCH || bytes >= BATCH_BYTES || is_other
    }

    /// Finds the place of a loan. After one failure the lender sends them all again as chunks.
    pub fn borrow(&mut self, loan: Loan, sink: &mut dyn Sink) -> Result<(), Corrupt> {
        if self.refusal.is_none() {
            let place = self.place(loan.label, loan.len, sink)?;
            self.loans.push((loan, place));
        }
        Ok(())
    }

    #[inline]
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty() && self.refusal.is_none()
    }

    /// Copies the loans, and notes what the lender is to be told.
    pub fn copy_loans(&mut self, lender: Result<Pid, &str>, answer: &mut Answer, sink: &mut dyn Sink) {
        let start = Instant::now();
        let copy = |lender| loan::copy(lender, &mut self.loans).map_err(|error| format!("process_vm_readv: {error}"));
        if let Err(why) = lender.map_err(str::to_owned).and_then(copy) {
            (self.refusal, answer.refuses) = (Some(why), true);
            return;
        }
        self.gauge.handle_loan(self.loans.iter().map(|(_, place)| place.len()).sum(), start.elapsed());
        answer.taken += self.loans.len() as u64;
        self.loans.drain(..).for_each(|(loan, place)| sink.filled(self.link, loan.label, place));
    }

    /// The buffers that it holds, when its link ends.
    pub fn take_places(&mut self) -> impl Iterator<Item = (u64, Buffer)> + use<> {
        let of_loans = std::mem::take(&mut self.loans).into_iter().map(|(loan, place)| (loan.label, place));
        self.bulk.take().map(|(label, place, _)| (label, place)).into_iter().chain(of_loans)
    }
}
