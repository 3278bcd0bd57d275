//! Collectives on vectors: small ones, pieces, deaths in the middle, and ranks that differ.

use wireup_core::ErrorKind::{Conflict, PeerFailed};

use super::cast::*;
use crate::oracle::collective::Collective;
use crate::oracle::invariant::Invariant::*;
use crate::oracle::vector::Shape::{self, *};
use crate::oracle::vector::Vectors;
use crate::verify::call::Call::{self, Close, Together};
use crate::verify::scenario::Fault::*;
use crate::verify::scenario::Scenario;
use crate::verify::stack::Setup;

/// Two elements ride on the signals, and more go in pieces of two.
pub fn tiny(shape: Shape, count: usize) -> Call {
    Together(Collective::Vector(Vectors { shape, count, max_message_bytes: 8 }))
}

pub fn vectors() -> Vec<Scenario> {
    let all = |name, about, setup, size, calls: &[Call]| {
        Scenario::new(name, about, ranks(setup, &vec![&[calls, &[Close]].concat()[..]; size])).warm().within_ms(3000)
    };
    let mismatch = |name, setup, calls: &[Call]| {
        let programs: Vec<_> = calls.iter().map(|&call| [call, Close]).collect();
        let programs: Vec<_> = programs.iter().map(|program| &program[..]).collect();
        Scenario::new(name, I13, ranks(setup, &programs)).warm().reaches(Conflict).within_ms(3000)
    };
    let (small, pieces, apart) = (tiny(Allreduce, 2), tiny(Allreduce, 6), Setup { two_transports: true, ..TWO });
    let pulled = Together(Collective::Vector(Vectors { shape: Allreduce, count: 16_500, max_message_bytes: 1 << 20 }));
    let anyone = [Kill(0), Kill(1), Kill(2)];
    vec![
        all("vector/small", I13, TWO, 3, &[small, BARRIER]),
        all("vector/pieces", I13, TWO, 2, &[pieces, small]),
        all("vector/pieces-of-three", I13, TWO, 3, &[pieces, tiny(Reduce(1), 4)]).detours(2),
        all("vector/uneven", I13, TWO, 3, &[tiny(AlltoallUneven, 0), tiny(Scatter(2), 3)]).detours(2),
        all("vector/two-transports", I13, apart, 2, &[small, pieces, BARRIER]).detours(2),
        all("vector/pulled-lost-link", I13, TWO, 2, &[pulled]).faults(1, &[Reset]).detours(1).within_ms(5000),
        all("vector/pulled-death", I11, TWO, 2, &[pulled]).faults(1, &anyone[..2]).detours(1).reaches(PeerFailed),
        all("vector/death", I11, TWO, 3, &[pieces]).faults(1, &anyone).detours(1).reaches(PeerFailed),
        all("vector/isolated-death", I11, isolating(TWO), 3, &[pieces])
            .faults(1, &anyone)
            .detours(1)
            .reaches(PeerFailed),
        mismatch("vector/small-and-pieces", TWO, &[small, pieces]),
        mismatch("vector/two-roots", TWO, &[tiny(Broadcast(0), 6), tiny(Broadcast(0), 6), tiny(Broadcast(2), 6)]),
        mismatch("vector/and-barrier", TWO, &[pieces, BARRIER, pieces]),
        mismatch("vector/and-barrier-apart", apart, &[small, BARRIER]),
        mismatch("vector/counts", TWO, &[tiny(AlltoallUneven, 0), tiny(AlltoallUneven, 1), tiny(AlltoallUneven, 0)])
            .detours(3),
    ]
}
