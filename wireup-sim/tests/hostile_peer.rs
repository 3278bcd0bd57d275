//! Seeded runs of what the `peer` fuzz target explores.

#![cfg(feature = "tools")]

use wireup_sim::simulate::hostile_peer;

#[test]
fn a_rank_survives_whatever_a_peer_sends() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut input = Vec::new();
        for _ in 0..rng.usize(..8) {
            // A known kind and mostly small numbers, so that most pieces mean something.
            let len = rng.u8(10..40);
            input.extend([rng.u8(..), len, rng.u8(1..8)]);
            input.extend((1..len).map(|_| if rng.u8(..6) == 0 { rng.u8(..2) << rng.u8(..8) } else { 0 }));
        }
        hostile_peer(&input);
    }
}
