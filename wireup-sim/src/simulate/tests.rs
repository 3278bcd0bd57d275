//! The first seeds, as tests.

use super::group::run_seed;
use super::judge::Summary;

fn passes(seeds: std::ops::Range<u64>) {
    let (count, mut summary) = (seeds.end - seeds.start, Summary::default());
    for seed in seeds {
        summary.add(run_seed(seed, false).unwrap_or_else(|breach| panic!("seed {seed}: {breach}")));
    }
    assert!(summary.faults > count && summary.ordeals > count / 4 && summary.conflicts > 0, "too easy: {summary}");
    assert!(summary.lost_goodbyes < count / 25, "the excuse for lost last words is used too often: {summary}");
}

#[test]
fn the_first_seeds_have_no_wrong_result() {
    passes(0..300);
}

#[test]
fn the_next_seeds_have_no_wrong_result() {
    passes(300..600);
}

/// In one a joiner loses its parent just before its deadline. In the other a rail dies while it is the only one.
#[test]
fn seeds_with_rare_timings_have_no_wrong_result() {
    for seed in [9221, 9540] {
        run_seed(seed, false).unwrap_or_else(|breach| panic!("seed {seed}: {breach}"));
    }
}
