//! Looking at a message that no receive has taken.

use std::collections::BTreeMap;

use super::Mailbox;
use super::flows::Flow;
use super::mail::Envelope;
use crate::Tag;
use crate::types::ids::{Context, Lane, Source, Topic};

/// How far the index may outgrow twice its first size before it is dropped.
const SLACK: usize = 4096;

/// The flow of each kept message by order of arrival, under its source and under any. It is made by the first probe of
/// all tags. Messages that have been taken are removed only when a probe meets them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Arrivals {
    index: BTreeMap<(Lane, Context, Source, u64), Flow>,
    limit: usize,
}

impl Arrivals {
    /// False means that it has grown too large to keep.
    pub fn insert(&mut self, flow: Flow, order: u64) -> bool {
        for source in [flow.source, Source::Any] {
            self.index.insert((flow.topic.lane, flow.topic.context, source, order), flow);
        }
        self.index.len() <= self.limit
    }
}

impl Mailbox {
    /// The message that a receive from `source` would get. With no tag it is the oldest of any.
    pub fn probe(&mut self, source: Source, lane: Lane, context: Context, tag: Option<Tag>) -> Option<crate::Envelope> {
        self.spill_tray();
        let flow = match tag {
            Some(tag) => self.find_flow(Flow { topic: Topic { lane, context, tag }, source })?,
            None => self.oldest_flow(source, lane, context)?,
        };
        let Envelope { header, len, .. } = &self.mail.front(&flow)?.1.envelope;
        Some(crate::Envelope::new(flow.source, flow.topic.tag, header.clone(), *len as usize))
    }

    fn oldest_flow(&mut self, source: Source, lane: Lane, context: Context) -> Option<Flow> {
        let arrivals = self.arrivals.get_or_insert_with(|| {
            let mut arrivals = Arrivals { index: BTreeMap::new(), limit: 0 };
            for (&flow, line) in self.mail.range(..) {
                line.iter().for_each(|(&order, _)| _ = arrivals.insert(flow, order));
            }
            Box::new(Arrivals { limit: arrivals.index.len() * 2 + SLACK, ..arrivals })
        });
        loop {
            let all = (lane, context, source, 0)..=(lane, context, source, u64::MAX);
            let (&key, &flow) = arrivals.index.range(all).next()?;
            if self.mail.front(&flow).is_some_and(|(order, _)| order == key.3) {
                return Some(flow);
            }
            arrivals.index.remove(&key);
        }
    }
}
