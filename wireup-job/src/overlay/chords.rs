//! Which edges of the hypercube are control links.

/// A hypercube of up to this many dimensions is kept whole.
const WHOLE_DIMENSIONS: u32 = 6;

/// The ranks that differ from `me` in one bit, and to which it keeps a link. Both ends of an edge agree on it.
///
/// They are the edges of the binomial tree that barriers run on, and a scattering of the others: about six for each
/// rank, or half if that is more. News then takes hardly more hops than in the whole cube, whose links cost more to make
/// than all the rest of a start-up.
pub(super) fn chords(me: u32, size: u32) -> impl Iterator<Item = u32> {
    let dimensions = u32::BITS - (size - 1).leading_zeros();
    let kept = WHOLE_DIMENSIONS.max(dimensions.div_ceil(2));
    let is_kept = move |&shift: &u32| {
        let lower_end = me & !(1 << shift);
        me.trailing_zeros() >= shift || scatter(lower_end, shift) % dimensions < kept
    };
    (0..dimensions).filter(is_kept).map(move |shift| me ^ 1 << shift).filter(move |&rank| rank < size)
}

/// It is part of the protocol: ranks that computed it differently would wait for each other's dials.
fn scatter(rank: u32, shift: u32) -> u32 {
    let mixed = (u64::from(rank) << 8 | u64::from(shift)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_agree_and_every_rank_keeps_its_parent() {
        for size in [1, 2, 3, 64, 65, 1000, 2048] {
            for me in 0..size {
                assert!(chords(me, size).all(|rank| chords(rank, size).any(|back| back == me)));
                assert!(me == 0 || chords(me, size).any(|rank| rank == me & (me - 1)));
            }
        }
    }

    #[test]
    fn news_needs_few_hops_over_few_links() {
        for (size, most_links, most_hops) in [(64, 6, 6), (2048, 7, 12), (100_000, 10, 18)] {
            let links: usize = (0..size).map(|me| chords(me, size).count()).sum();
            assert!(links <= most_links * size as usize, "{links} among {size}");
            let (mut told, mut latest) = (vec![false; size as usize], vec![size - 1]);
            told[size as usize - 1] = true;
            for _ in 0..most_hops {
                let next = latest.iter().flat_map(|&me| chords(me, size));
                latest = next.filter(|&rank| !std::mem::replace(&mut told[rank as usize], true)).collect();
            }
            assert!(told.iter().all(|&told| told), "{size}");
        }
    }

    #[test]
    fn the_choice_is_pinned() {
        assert_eq!(chords(1235, 2048).collect::<Vec<_>>(), [1234, 1239, 1171, 1107, 1491]);
    }
}
