//! A collective's memory as plain slices, for a caller whose messaging copies.

use crate::action::{Area, Compute, Span};

/// Finds the bytes of [`Span`]s in plain slices, and keeps the scratch memory.
#[derive(Debug)]
pub struct Slices<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
    scratch: Vec<Vec<u8>>,
}

impl<'a> Slices<'a> {
    /// The same memory as the executor was made with.
    pub fn new(input: Option<&'a [u8]>, output: &'a mut [u8]) -> Slices<'a> {
        Slices { input: input.unwrap_or_default(), output, scratch: Vec::new() }
    }

    /// The bytes to send.
    pub fn get(&self, span: Span) -> &[u8] {
        match span.area {
            Area::Input => &self.input[span.range()],
            Area::Output => &self.output[span.range()],
            Area::Scratch(slot) => &self.scratch[usize::from(slot)][span.range()],
        }
    }

    /// The room to receive into.
    ///
    /// # Panics
    /// If `span` is of the input, which no executor asks for.
    pub fn get_mut(&mut self, span: Span) -> &mut [u8] {
        match span.area {
            Area::Input => panic!("the input is only read"),
            Area::Output => &mut self.output[span.range()],
            Area::Scratch(slot) => &mut self.slot(slot, span.len)[span.range()],
        }
    }

    fn slot(&mut self, slot: u16, len: usize) -> &mut Vec<u8> {
        self.scratch.resize_with(self.scratch.len().max(usize::from(slot) + 1), Vec::new);
        let buffer = &mut self.scratch[usize::from(slot)];
        buffer.resize(buffer.len().max(len), 0);
        buffer
    }

    /// Does what an [`Action::Compute`](crate::Action::Compute) asks for.
    pub fn compute(&mut self, compute: &Compute) {
        let Compute { into, from, .. } = *compute;
        if let Area::Scratch(slot) = into.area {
            let mut buffer = std::mem::take(self.slot(slot, into.len));
            compute.apply(&mut buffer[into.range()], from.map_or(&[], |from| self.get(from)));
            *self.slot(slot, 0) = buffer;
        } else {
            let output = std::mem::take(&mut self.output);
            compute.apply(&mut output[into.range()], from.map_or(&[], |from| self.get(from)));
            self.output = output;
        }
    }

    /// The whole output, for [`Executor::finish`](crate::Executor::finish).
    pub fn output(&mut self) -> &mut [u8] {
        self.output
    }

    /// How much scratch memory has been needed.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(Vec::len).sum()
    }
}
