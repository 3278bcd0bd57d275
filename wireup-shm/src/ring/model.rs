//! The ring that ships, under loom, which tries every order that the memory model allows.
//!
//! Payloads lie in cells, so loom reports any access to one that is not ordered after the last. The bell is a `Notify`,
//! so a lost wake-up is a deadlock. Each ordering is then weakened in turn, to show that the model needs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::*;

const LINES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Weakness {
    None,
    /// Of a record's header.
    HeaderStore,
    HeaderLoad,
    /// Of the reader's index.
    TailStore,
    TailLoad,
    /// Of the writer's.
    HeadStore,
    WritersFence,
    ReadersFence,
}

struct Cells {
    /// The first word of each line.
    words: Vec<AtomicU64>,
    /// The byte after it.
    bytes: Vec<UnsafeCell<u8>>,
}

struct End {
    cells: Arc<Cells>,
    weakness: Weakness,
    /// The weakness that takes this end's fences away.
    fenceless: Weakness,
}

#[allow(unsafe_code)]
impl Memory for End {
    fn len(&self) -> usize {
        RECORDS + LINES * LINE_BYTES
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        let is_weak = matches!((self.weakness, at), (Weakness::HeaderLoad, RECORDS..) | (Weakness::TailLoad, TAIL));
        self.cells.words[at / LINE_BYTES].load(if is_weak { Relaxed } else { order })
    }

    fn store(&self, at: usize, word: u64, order: Ordering) {
        use Weakness::*;
        let is_weak = matches!((self.weakness, at), (HeaderStore, RECORDS..) | (TailStore, TAIL) | (HeadStore, HEAD));
        self.cells.words[at / LINE_BYTES].store(word, if is_weak { Relaxed } else { order });
    }

    fn read(&self, at: usize, into: &mut [u8]) {
        // SAFETY: loom runs one thread at a time, and panics on an access that could race.
        into[0] = self.cells.bytes[at / LINE_BYTES].with(|byte| unsafe { *byte });
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: as above.
        self.cells.bytes[at / LINE_BYTES].with_mut(|byte| unsafe { *byte = bytes[0] });
    }

    fn fence(&self) {
        if self.weakness != self.fenceless {
            fence(SeqCst);
        }
    }
}

/// Passes `count` records through a ring that is full of the first few, and each end sleeps whenever it has to wait.
fn pass(head_start: u8, count: u8, weakness: Weakness) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let lines = RECORDS / LINE_BYTES + LINES;
        let (words, bytes) = (0..lines).map(|_| (AtomicU64::new(0), UnsafeCell::new(0))).unzip();
        #[allow(clippy::arc_with_non_send_sync)]
        let (cells, bells) = (Arc::new(Cells { words, bytes }), Arc::new([Notify::new(), Notify::new()]));
        let mut reader = Reader::new(End { cells: cells.clone(), weakness, fenceless: Weakness::ReadersFence });
        let mut writer = Writer::new(End { cells, weakness, fenceless: Weakness::WritersFence });
        (0..head_start).for_each(|number| assert_eq!(writer.put(1, &[&[number]], 1), Ok(true)));
        let theirs = bells.clone();
        loom::thread::spawn(move || {
            for number in head_start..count {
                while !writer.put(1, &[&[number]], 1).unwrap() {
                    // A sleeper may be armed twice with no try in between.
                    if writer.arm().and_then(|_| writer.arm()).unwrap() {
                        theirs[0].wait();
                    }
                    writer.disarm();
                }
                if writer.take_bell() {
                    theirs[1].notify();
                }
            }
        });
        for number in 0..count {
            while reader.peek().unwrap().is_none() {
                if reader.arm().unwrap() {
                    bells[1].wait();
                }
                reader.disarm();
            }
            let mut byte = [u8::MAX];
            reader.read(&mut byte);
            assert_eq!(byte, [number]);
            if reader.advance(1) {
                bells[0].notify();
            }
        }
    });
}

fn check(weakness: Weakness) {
    pass(0, 2, weakness);
    pass(LINES as u8, LINES as u8 + 1, weakness);
}

#[test]
fn every_record_arrives_and_no_wake_up_is_lost() {
    check(Weakness::None);
}

macro_rules! weakened {
    ($($name:ident: $weakness:ident => $finding:literal,)*) => {$(
        #[test]
        #[should_panic = $finding]
        fn $name() {
            check(Weakness::$weakness);
        }
    )*};
}

weakened! {
    a_relaxed_store_of_the_header_races: HeaderStore => "Causality violation",
    a_relaxed_load_of_the_header_races: HeaderLoad => "Causality violation",
    a_relaxed_store_of_the_tail_races: TailStore => "Causality violation",
    a_relaxed_load_of_the_tail_races: TailLoad => "Causality violation",
    a_relaxed_store_of_the_head_looks_like_corruption: HeadStore => "header is missing",
    a_writer_without_fences_loses_a_wake_up: WritersFence => "deadlock",
    a_reader_without_fences_loses_a_wake_up: ReadersFence => "deadlock",
}
