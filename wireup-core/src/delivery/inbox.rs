//! The receiving half of a connection: messages are charged to the sender's credit, and matched or kept.

use std::collections::BTreeMap;

use super::budget::{Ledger, cost};
use super::mailbox::Size;
use super::mailbox::flows::Flow;
use super::mailbox::mail::{Body, Claim, Envelope, Mail, Moving};
use super::mailbox::tray::TRAY_BYTES;
use super::store::Store;
use super::stream::{RecvStream, SendStream};
use super::transfers::Transfers;
use crate::ConnectionId;
use crate::transport::LinkId;
use crate::types::ids::{Lane, Source, Topic};
use crate::types::message::Header;
use crate::wire::codec::{Decoded, Malformed};
use crate::wire::frame::Record;

/// What becomes of a message that no receive waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Intake {
    Keep,
    /// It is thrown away, so that a peer that is closing too does not wait for this end.
    Decline,
    /// It is thrown away without a word. The peer has been sent the cause of a failure, and its sends fail with that.
    Ignore,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Inbox {
    id: ConnectionId,
    pub source: Source,
    pub stream: RecvStream,
    pub transfers: Transfers,
    ledgers: [Ledger; 2],
    offers_seen: u64,
    /// The topic and order of each offer that is kept in the mailbox.
    unmatched: BTreeMap<u64, (Topic, u64)>,
    intake: Intake,
}

impl Inbox {
    pub fn new(id: ConnectionId, source: Source, store: &mut Store) -> Inbox {
        let (stream, transfers, unmatched) = Default::default();
        let ledgers = store.pools.each_mut().map(Ledger::open);
        Inbox { id, source, stream, transfers, ledgers, offers_seen: 0, unmatched, intake: Intake::Keep }
    }

    #[inline]
    pub fn handle_eager(&mut self, topic: Topic, header: &[u8], payload: &[u8], store: &mut Store) -> Decoded<()> {
        let (cost, lane) = (cost(header, payload.len()), topic.lane as usize);
        if store.mailbox.is_for_tray(Flow { topic, source: self.source }, payload.len()) && self.keeps(topic, store) {
            self.ledgers[lane].check(cost)?;
            self.ledgers[lane].charge(&mut store.pools[lane], cost, true);
            store.mailbox.put_in_tray(topic.tag, header, payload);
            return Ok(());
        }
        match self.arrive(topic, header, Size { len: payload.len() as u64, is_offer: false }, cost, store)? {
            (envelope, Some(claim)) => store.mailbox.deliver(claim, envelope, payload),
            _ if !self.keeps(topic, store) => {}
            (envelope, None) => self.keep(envelope, Body::Eager(payload.into()), cost, store),
        }
        Ok(())
    }

    /// Takes in the next records of the stream, for as long as they are messages that belong in the tray. Says whether
    /// they all were.
    #[inline(always)]
    pub fn fill_tray(&mut self, records: &[u8], store: &mut Store) -> bool {
        let Some((lane, context)) = store.mailbox.open_tray(self.source).filter(|_| self.is_keeping()) else {
            return false;
        };
        let (ledger, mut left, mut charge) = (&mut self.ledgers[lane as usize], records, 0);
        while let Some(((topic, header, payload), rest)) = Record::split_eager(left)
            && (topic.lane, topic.context) == (lane, context)
            && payload.len() <= TRAY_BYTES
            && charge + cost(header, payload.len()) <= ledger.unused()
        {
            store.mailbox.put_in_tray(topic.tag, header, payload);
            (left, charge) = (rest, charge + cost(header, payload.len()));
        }
        ledger.charge(&mut store.pools[lane as usize], charge, true);
        self.stream.pass(records.len() - left.len());
        left.is_empty()
    }

    pub fn handle_offer(
        &mut self,
        topic: Topic,
        header: &[u8],
        len: u64,
        out: &mut SendStream,
        store: &mut Store,
    ) -> Decoded<()> {
        if len == 0 {
            return Err(Malformed("it announced an empty message"));
        }
        let (offer, cost) = (self.offers_seen, cost(header, 0));
        self.offers_seen += 1;
        match self.arrive(topic, header, Size { len, is_offer: true }, cost, store)? {
            (envelope, Some(claim)) => self.fetch(offer, claim, envelope, store),
            _ if !self.keeps(topic, store) => self.decline(offer, out),
            (envelope, None) => {
                self.unmatched.insert(offer, (topic, envelope.order));
                self.keep(envelope, Body::Offer(offer), cost, store);
            }
        }
        Ok(())
    }

    /// The sender has taken an offer back. Gives the links that have to be reset, as it will not answer their pulls.
    pub fn handle_withdrawn(&mut self, offer: u64, store: &mut Store) -> Vec<LinkId> {
        if let Some((topic, order)) = self.unmatched.remove(&offer)
            && let Some(Mail { charge: Some((_, cost)), .. }) =
                store.mailbox.take_offer(Flow { topic, source: self.source }, order)
        {
            self.release(topic.lane, cost, store);
        }
        self.transfers.handle_withdrawn(offer, &mut store.mailbox)
    }

    pub fn handle_blocked(&mut self, lane: Lane, wanted: u64) {
        self.ledgers[lane as usize].handle_blocked(wanted);
    }

    /// Charges for a message, and finds the receive that is waiting for it.
    #[inline]
    fn arrive(
        &mut self,
        topic: Topic,
        header: &[u8],
        size: Size,
        cost: u64,
        store: &mut Store,
    ) -> Decoded<(Envelope, Option<Claim>)> {
        let (flow, lane) = (Flow { topic, source: self.source }, topic.lane as usize);
        self.ledgers[lane].check(cost)?;
        let (order, header) = (store.mailbox.next_order(), Header::from_slice(header));
        let claim = store.mailbox.claim(flow, size);
        let is_kept = claim.is_none() && self.keeps(topic, store);
        self.ledgers[lane].charge(&mut store.pools[lane], cost, is_kept);
        Ok((Envelope { flow, order, header, len: size.len }, claim))
    }

    #[inline]
    fn keeps(&self, topic: Topic, store: &Store) -> bool {
        self.intake == Intake::Keep && !store.mailbox.retired.contains(topic.context)
    }

    fn keep(&self, envelope: Envelope, body: Body, cost: u64, store: &mut Store) {
        store.mailbox.keep(Mail { envelope, body, charge: Some((self.id, cost)) });
    }

    /// Frees the credit of a message that has been taken out of the mailbox.
    #[inline]
    pub fn release(&mut self, lane: Lane, cost: u64, store: &mut Store) {
        self.ledgers[lane as usize].release(&mut store.pools[lane as usize], cost);
    }

    /// Starts to fetch an announced message for the receive that has matched it.
    pub fn fetch(&mut self, offer: u64, claim: Claim, envelope: Envelope, store: &mut Store) {
        let Claim { op, buffer, rail, origin, was_given } = claim;
        self.unmatched.remove(&offer);
        self.transfers.start(offer, op, buffer.unwrap_or_default(), envelope.len as usize, rail);
        store.mailbox.start_moving(op, envelope, Moving { connection: self.id, offer, origin, was_given });
    }

    pub fn decline(&mut self, offer: u64, out: &mut SendStream) {
        self.unmatched.remove(&offer);
        if self.intake != Intake::Ignore {
            out.push(&Record::Settled { offer, taken: false });
        }
    }

    pub fn is_keeping(&self) -> bool {
        self.intake == Intake::Keep
    }

    /// Takes in less from now on.
    pub fn restrict(&mut self, intake: Intake) {
        self.intake = self.intake.max(intake);
    }

    /// Gives the sender the credit that is due.
    #[inline]
    pub fn grant(&mut self, out: &mut SendStream, store: &mut Store) {
        for lane in Lane::ALL {
            let (ledger, pool) = (&mut self.ledgers[lane as usize], &mut store.pools[lane as usize]);
            if let Some((limit, spent)) = ledger.poll_grant(pool, self.id, self.intake != Intake::Keep) {
                out.push(&Record::Credit { lane, limit, spent });
            }
        }
    }

    pub fn is_starved(&self, lane: Lane) -> bool {
        self.ledgers[lane as usize].is_starved()
    }

    /// Whether it neither awaits a payload nor owes the sender anything.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        self.transfers.is_empty() && !self.stream.ack_is_due() && self.ledgers.iter().all(Ledger::is_ample)
    }

    pub fn has_seen_offers(&self) -> bool {
        self.offers_seen > 0
    }

    /// Gives the budget back, apart from what untaken messages hold.
    pub fn close(&self, store: &mut Store) {
        self.ledgers.iter().zip(&mut store.pools).for_each(|(ledger, pool)| ledger.close(pool));
    }
}
