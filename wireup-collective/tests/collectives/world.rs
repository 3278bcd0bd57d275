//! A whole group in one thread, whose ranks and messages move in a random order.

use std::collections::{BTreeMap, VecDeque};

use wireup_collective::{Action, Area, ElementType, Error, Executor, Operation, Seat, Slices, Span, Transfer};

/// Numbers from a seed.
pub struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 ^ self.0 >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 8
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.roll() >> 16) as usize % bound
    }
}

/// One rank's arguments.
#[derive(Clone, Debug)]
pub struct Entry {
    pub operation: Operation,
    pub element: ElementType,
    pub input: Option<Vec<u8>>,
    pub output: Vec<u8>,
}

#[derive(Default)]
pub struct Report {
    /// `None` for a rank that still waits.
    pub ends: Vec<Option<Result<(), Error>>>,
    pub signals: usize,
    /// By sender and receiver, apart from signals.
    pub bytes: BTreeMap<(u32, u32), usize>,
    /// How many messages those were.
    pub transfers: usize,
    pub most_scratch_bytes: usize,
}

struct Rank<'a> {
    executor: Executor,
    memory: Slices<'a>,
    sends: Vec<Transfer>,
    receives: Vec<Transfer>,
}

impl Rank<'_> {
    /// Nothing may be read while it is received into, or written while it is sent.
    fn check_free(&self, span: Span, is_written: bool) {
        assert!(span.len > 0 && !(is_written && span.area == Area::Input));
        for Transfer { span: other, .. } in self.receives.iter().chain(self.sends.iter().filter(|_| is_written)) {
            let is_apart = other.range().end <= span.offset || span.range().end <= other.offset;
            assert!(other.area != span.area || is_apart, "{span:?} is in use");
        }
    }
}

/// Runs until no rank can move. A send ends only when it is received, which is the harshest messaging.
pub fn run(hosts: &[usize], max_message_bytes: usize, entries: &mut [Entry], seed: u64) -> Report {
    let (mut dice, size) = (Dice(seed), hosts.len());
    let mut ranks = Vec::new();
    for (rank, Entry { operation, element, input, output }) in (0..).zip(entries) {
        let seat = Seat::new(rank, hosts).unwrap().with_max_message_bytes(max_message_bytes).unwrap();
        let executor = Executor::new(&seat, operation, *element, input.as_deref(), output).unwrap();
        ranks.push(Rank { executor, memory: Slices::new(input.as_deref(), output), sends: vec![], receives: vec![] });
    }
    let mut signals = BTreeMap::<(u32, u32), VecDeque<(Vec<u8>, Vec<u8>)>>::new();
    let mut report = Report { ends: vec![None; size], ..Report::default() };
    let mut awake: Vec<usize> = (0..size).collect();
    while !awake.is_empty() {
        let at = awake.swap_remove(dice.below(awake.len()));
        if report.ends[at].is_some() {
            continue;
        }
        let mut wake = |rank: u32| awake.extend((!awake.contains(&(rank as usize))).then_some(rank as usize));
        let me = at as u32;
        let matched = |receive: &Transfer| {
            ranks[receive.peer as usize].sends.iter().position(|send| (send.peer, send.tag) == (me, receive.tag))
        };
        let (count, first) = (ranks[at].receives.len(), dice.below(1 << 10));
        let found = (0..count)
            .map(|step| (first + step) % count)
            .find_map(|own| Some((own, matched(&ranks[at].receives[own])?)));
        if let Some((own, theirs)) = found {
            let receive = ranks[at].receives.remove(own);
            let sender = &mut ranks[receive.peer as usize];
            let send = sender.sends.remove(theirs);
            let payload = sender.memory.get(send.span).to_vec();
            sender.executor.handle_sent(send.ticket);
            ranks[at].executor.handle_received(receive.ticket, payload.len()).unwrap();
            ranks[at].memory.get_mut(receive.span).copy_from_slice(&payload);
            *report.bytes.entry((receive.peer, me)).or_default() += payload.len();
            report.transfers += 1;
            [receive.peer, me].into_iter().for_each(&mut wake);
        }
        let rank = &mut ranks[at];
        let mut step = || -> Result<(), Error> {
            while let Some(action) = rank.executor.poll_action()? {
                match action {
                    Action::Signal { to } => {
                        assert!(rank.executor.signal().len() <= max_message_bytes);
                        let signal = (rank.executor.header().to_vec(), rank.executor.signal().to_vec());
                        signals.entry((me, to)).or_default().push_back(signal);
                        report.signals += 1;
                        wake(to);
                    }
                    Action::Send(send) => {
                        assert!(send.span.len <= max_message_bytes);
                        rank.check_free(send.span, false);
                        rank.sends.push(send);
                        wake(send.peer);
                    }
                    Action::Receive(receive) => {
                        rank.check_free(receive.span, true);
                        rank.receives.push(receive);
                        wake(me);
                    }
                    Action::Compute(compute) => {
                        rank.check_free(compute.into, true);
                        compute.from.into_iter().for_each(|from| rank.check_free(from, false));
                        rank.memory.compute(&compute);
                    }
                }
            }
            if let Some(from) = rank.executor.awaited()
                && let Some((header, payload)) = signals.entry((from, me)).or_default().pop_front()
            {
                wake(me);
                rank.executor.handle_signal(from, &header, &payload)?;
            }
            Ok(())
        };
        if let Err(error) = step() {
            report.ends[at] = Some(Err(error));
        } else if rank.executor.is_done() {
            assert!(rank.sends.is_empty() && rank.receives.is_empty());
            rank.executor.finish(rank.memory.output());
            report.ends[at] = Some(Ok(()));
        }
    }
    report.most_scratch_bytes = ranks.iter().map(|rank| rank.memory.scratch_bytes()).max().unwrap();
    report
}
