//! The memory of a collective on vectors, while its pieces go to and from the job.

use std::collections::BTreeMap;

use wireup_collective::{Area, Compute, Span};
use wireup_core::{Buffer, Error, Payload};

/// The most scratch buffers that are kept from one collective to the next.
const KEPT_SCRATCH: usize = 32;

/// A stretch of writable memory that no receive has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stretch {
    Free(Buffer),
    /// With the number of its sends.
    Sent(Payload, usize),
}

impl Stretch {
    fn bytes(&self) -> &[u8] {
        match self {
            Stretch::Free(buffer) => buffer,
            Stretch::Sent(payload, _) => payload,
        }
    }
}

/// The input, the output and the scratch memory. Only memory that [is lent](Buffer::is_lent) is never copied.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operands {
    input: Payload,
    /// By area and offset. Free neighbours are joined, so there are about as many as there are transfers.
    stretches: BTreeMap<(Area, usize), Stretch>,
}

impl Operands {
    pub fn new(input: Payload, output: Buffer) -> Operands {
        Operands { input, stretches: [((Area::Output, 0), Stretch::Free(output))].into() }
    }

    /// Takes a span out to be written. All of a scratch buffer is given, from `spare` if its slot has none so large.
    pub fn take(&mut self, span: Span, spare: &mut Vec<Buffer>) -> Result<Buffer, Error> {
        let found = self.stretches.range((span.area, 0)..=(span.area, span.offset)).next_back().map(|found| *found.0);
        let (start, held) = match found.and_then(|key| self.stretches.remove_entry(&key)) {
            Some(((_, start), Stretch::Free(buffer))) => (start, Some(buffer)),
            _ => (0, None),
        };
        if let Area::Scratch(_) = span.area {
            let fitting = held.or_else(|| spare.pop()).filter(|buffer| buffer.len() >= span.len);
            return fitting.map_or_else(|| Buffer::try_zeroed(span.len), Ok);
        }
        let mut rest = held.unwrap_or_default();
        if start < span.offset {
            self.stretches.insert((span.area, start), Stretch::Free(rest.split_to(span.offset - start)));
        }
        if rest.len() == span.len {
            return Ok(rest);
        }
        let taken = rest.split_to(span.len);
        self.stretches.insert((span.area, span.range().end), Stretch::Free(rest));
        Ok(taken)
    }

    /// Undoes [`take`](Operands::take).
    pub fn put(&mut self, span: Span, mut buffer: Buffer) {
        buffer.set_len(usize::MAX);
        let (area, end) = (span.area, span.offset + buffer.len());
        if let Some(Stretch::Free(next)) = self.stretches.get_mut(&(area, end)) {
            buffer.unsplit(std::mem::take(next));
            self.stretches.remove(&(area, end));
        }
        match self.stretches.range_mut((area, 0)..(area, span.offset)).next_back() {
            Some((&(_, start), Stretch::Free(before))) if start + before.len() == span.offset => before.unsplit(buffer),
            _ => drop(self.stretches.insert((area, span.offset), Stretch::Free(buffer))),
        }
    }

    /// A span to send.
    pub fn share(&mut self, span: Span) -> Result<Payload, Error> {
        if span.area == Area::Input {
            return Ok(self.input.slice(span.range()));
        }
        if let Some(Stretch::Sent(payload, sends)) = self.stretches.get_mut(&(span.area, span.offset)) {
            *sends += 1;
            return Ok(payload.slice(..span.len));
        }
        let payload = Payload::from(self.take(span, &mut Vec::new())?);
        let shared = payload.slice(..span.len);
        self.stretches.insert((span.area, span.offset), Stretch::Sent(payload, 1));
        Ok(shared)
    }

    /// A send of `span` has ended, and its payload has been dropped.
    pub fn unshare(&mut self, span: Span) {
        let key = (span.area, span.offset);
        if let Some(Stretch::Sent(_, sends @ 2..)) = self.stretches.get_mut(&key) {
            *sends -= 1;
        } else if let Some(Stretch::Sent(payload, _)) = self.stretches.remove(&key) {
            self.put(span, payload.into());
        }
    }

    fn read(&self, span: Span) -> &[u8] {
        match self.stretches.range((span.area, 0)..=(span.area, span.offset)).next_back() {
            Some((&(_, start), stretch)) => &stretch.bytes()[span.offset - start..][..span.len],
            None => &self.input[span.range()],
        }
    }

    pub fn compute(&mut self, compute: &Compute, spare: &mut Vec<Buffer>) -> Result<(), Error> {
        let mut into = self.take(compute.into, spare)?;
        compute.apply(&mut into[..compute.into.len], compute.from.map_or(&[], |from| self.read(from)));
        self.put(compute.into, into);
        Ok(())
    }

    /// The whole output, once no transfer is left.
    pub fn output(&mut self) -> &mut [u8] {
        if let Some(Stretch::Free(output)) = self.stretches.get_mut(&(Area::Output, 0)) { output } else { &mut [] }
    }

    /// Gives up the scratch memory, once no transfer is left.
    pub fn release_scratch(&mut self, spare: &mut Vec<Buffer>) {
        while let Some(last) = self.stretches.last_entry().filter(|last| last.key().0 != Area::Output) {
            if let (Stretch::Free(buffer), ..KEPT_SCRATCH) = (last.remove(), spare.len()) {
                spare.push(buffer);
            }
        }
    }

    /// The input and the output, once no transfer is left.
    pub fn into_parts(mut self) -> (Payload, Buffer) {
        match self.stretches.remove(&(Area::Output, 0)) {
            Some(Stretch::Free(output)) => (self.input, output),
            _ => (self.input, Buffer::default()),
        }
    }
}
