//! Every collective against a serial reference, what the schedules cost, and what a mismatch gives.

mod cases;
mod kernels;
mod reference;
mod world;

use proptest::prelude::*;
use proptest::sample::select;
use wireup_collective::{ElementType, Error, Executor, Operation, Reduction, Seat};

use crate::cases::{Case, KINDS, Kind};
use crate::world::{Entry, Report, run};

const NO_LIMIT: usize = usize::MAX;

fn passed(case: &Case, hosts: &[usize], limit: usize, order: u64) -> (Vec<Entry>, Report) {
    let mut entries = case.entries();
    let report = run(hosts, limit, &mut entries, order);
    assert!(report.ends.iter().all(|end| *end == Some(Ok(()))), "{case:?}: {:?}", report.ends);
    case.check(&entries);
    (entries, report)
}

fn hosts(size: usize) -> impl Strategy<Value = Vec<usize>> {
    (1..=size).prop_flat_map(move |hosts| proptest::collection::vec(0..hosts, size))
}

fn cases(size: usize) -> impl Strategy<Value = Case> {
    let types =
        (select(ElementType::ALL), select(Reduction::ALL)).prop_filter("", |(element, how)| how.applies_to(*element));
    let (count, in_place) = (prop_oneof![0..3usize, 0..90usize], prop_oneof![Just(0), Just(!0), any::<u64>()]);
    (select(&KINDS[..]), 0..size, types, count, any::<bool>(), in_place, any::<u64>()).prop_map(
        move |(kind, root, (element, reduction), count, is_uneven, in_place, seed)| Case {
            kind,
            size,
            root,
            element,
            reduction,
            count,
            is_uneven,
            in_place,
            seed,
        },
    )
}

fn limits() -> impl Strategy<Value = usize> {
    select(&[8, 50, 256, NO_LIMIT][..])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_collective_matches_the_reference_with_the_same_bits_in_any_order(
        (case, hosts) in (1..=17usize).prop_flat_map(|size| (cases(size), hosts(size))),
        limit in limits(),
    ) {
        let [first, second] = [1, 2].map(|order| passed(&case, &hosts, limit, case.seed ^ order).0);
        prop_assert!(first.iter().zip(&second).all(|(first, second)| first.output == second.output));
    }

    #[test]
    fn ranks_that_differ_get_a_conflict_and_no_data(
        (ours, theirs, hosts, odd) in (2..=17usize).prop_flat_map(|size| (cases(size), cases(size), hosts(size), 0..size)),
        field in 0..6,
        limit in limits(),
    ) {
        let mut changed = ours.clone();
        match field {
            0 => changed.root = theirs.root,
            1 => changed.count = theirs.count,
            2 => changed.seed = theirs.seed,
            3 if ours.reduction.applies_to(theirs.element) => changed.element = theirs.element,
            4 if theirs.reduction.applies_to(ours.element) => changed.reduction = theirs.reduction,
            _ => changed = theirs,
        }
        let mut entries = ours.entries();
        entries[odd] = changed.entries().swap_remove(odd);
        let before = entries.clone();
        let report = run(&hosts, limit, &mut entries, ours.seed);
        if report.ends.iter().all(|end| *end == Some(Ok(()))) {
            // Only what the collective does not use may have changed.
            let uses_root = matches!(ours.kind, Kind::Reduce | Kind::Broadcast | Kind::Gather | Kind::Scatter);
            let reduces = matches!(ours.kind, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter);
            prop_assert!(ours.kind == changed.kind && ours.element == changed.element);
            prop_assert!((!uses_root || ours.root == changed.root) && (!reduces || ours.reduction == changed.reduction));
            prop_assert!(ours.count == changed.count || ours.is_uneven || changed.is_uneven);
        } else {
            prop_assert!(!report.ends.contains(&Some(Ok(()))));
            prop_assert!(entries.iter().zip(&before).all(|(after, before)| after.output == before.output));
            let names_it = |(rank, end): (usize, &Option<_>)| match end {
                Some(Err(Error::Conflict { peer, theirs, ours, .. })) => {
                    [rank, *peer as usize].contains(&odd) && theirs.is_some_and(|theirs| theirs.to_string() != ours.to_string())
                }
                Some(Err(Error::Counts { peer, .. })) => [rank, *peer as usize].contains(&odd),
                _ => false,
            };
            prop_assert!(report.ends.iter().enumerate().any(names_it), "{:?}", report.ends);
        }
    }
}

#[test]
fn every_type_and_reduction_is_right_for_every_size_both_small_and_in_pieces() {
    for (size, &element) in (1..=17).flat_map(|size| ElementType::ALL.iter().map(move |element| (size, element))) {
        for &reduction in Reduction::ALL.iter().filter(|reduction| reduction.applies_to(element)) {
            let case = Case { element, reduction, in_place: 0b1010, ..Case::new(Kind::Allreduce, size, 37) };
            let hosts: Vec<_> = (0..size).map(|rank| rank / 3).collect();
            [NO_LIMIT, 16].into_iter().for_each(|limit| drop(passed(&case, &hosts, limit, 0)));
        }
    }
}

#[test]
fn trees_of_several_levels_and_pieces_of_full_size_are_right() {
    for kind in KINDS {
        for (size, per_host, count, limit) in [(70, 70, 9, 8), (70, 1, 9, 8), (70, 9, 9, 64), (3, 2, 300_001, NO_LIMIT)]
        {
            let hosts: Vec<_> = (0..size).map(|rank| rank / per_host).collect();
            passed(
                &Case { is_uneven: per_host == 9, in_place: 0b110, ..Case::new(kind, size, count) },
                &hosts,
                limit,
                0,
            );
        }
    }
}

#[test]
fn a_small_collective_sends_as_many_messages_as_a_barrier() {
    for (kind, size) in KINDS.into_iter().flat_map(|kind| (1..=17).map(move |size| (kind, size))) {
        let report = passed(&Case::new(kind, size, 3), &vec![0; size], NO_LIMIT, 0).1;
        assert_eq!((report.signals, report.bytes.len()), (2 * (size - 1), 0), "{kind:?}");
    }
}

#[test]
fn no_byte_crosses_the_network_more_often_than_it_must_and_the_load_is_even() {
    const LEN: usize = 480 * 64;
    for (hosts, per_host) in [(1, 8), (2, 2), (4, 2), (5, 3), (6, 1)] {
        let size = hosts * per_host;
        // Dealt round the hosts, so that neighbouring ranks are far apart.
        let placement: Vec<_> = (0..size).map(|rank| rank % hosts).collect();
        for (kind, count, passes, busiest) in [
            (Kind::Allreduce, LEN / 4, 2, 2 * LEN * (hosts - 1) / hosts),
            (Kind::ReduceScatter, LEN / 4 / size, 1, LEN * (hosts - 1) / hosts),
            (Kind::Allgather, LEN / 4 / size, 1, LEN * (hosts - 1) / hosts),
            (Kind::Reduce, LEN / 4, 1, LEN),
            (Kind::Broadcast, LEN / 4, 1, LEN),
        ] {
            let bytes = passed(&Case::new(kind, size, count), &placement, 64, 0).1.bytes;
            let (mut sent, mut received, mut by_rank) = (vec![0; hosts], vec![0; hosts], vec![0; size]);
            for (&(from, to), &len) in &bytes {
                by_rank[to as usize] += len;
                if from as usize % hosts != to as usize % hosts {
                    sent[from as usize % hosts] += len;
                    received[to as usize % hosts] += len;
                }
            }
            assert_eq!(sent.iter().sum::<usize>(), passes * (hosts - 1) * LEN, "{kind:?} on {hosts} hosts");
            assert!(sent.iter().chain(&received).all(|&len| len <= busiest), "{kind:?}: {sent:?} {received:?}");
            if kind == Kind::Allreduce {
                assert!(by_rank.iter().all(|&len| len == 2 * LEN * (size - 1) / size), "{by_rank:?}");
            }
        }
    }
}

#[test]
fn a_crowded_host_takes_a_middling_vector_in_fewer_pieces() {
    for (hosts, kib, pieces) in [(&[0; 8][..], 256, 4), (&[0; 8], 1024, 8), (&[0, 0], 64, 2), (&[0, 0, 1, 1], 64, 4)] {
        let report = passed(&Case::new(Kind::Allreduce, hosts.len(), kib * 256), hosts, NO_LIMIT, 0).1;
        assert_eq!(report.transfers, pieces * 2 * (hosts.len() - 1), "{kib} KiB on {hosts:?}");
    }
}

#[test]
fn scratch_memory_does_not_grow_with_the_vector() {
    for kind in KINDS {
        let case = Case { in_place: !0, ..Case::new(kind, 9, 20_000) };
        assert!(passed(&case, &[0, 0, 0, 0, 0, 1, 1, 1, 2], 256, 0).1.most_scratch_bytes <= 32 * 256, "{kind:?}");
    }
}

#[test]
fn the_receiver_names_the_sender_whose_count_differs() {
    let entry = |sent: [usize; 3], expected: [usize; 3]| Entry {
        operation: Operation::alltoall_uneven(&sent, &expected),
        element: ElementType::U8,
        input: Some(vec![1; sent.iter().sum()]),
        output: vec![0; expected.iter().sum()],
    };
    let mut entries = [entry([1, 0, 2], [1; 3]), entry([1; 3], [1; 3]), entry([1; 3], [2, 1, 1])];
    let ends = run(&[0; 3], NO_LIMIT, &mut entries, 0).ends.into_iter().map(|end| end.unwrap().unwrap_err());
    let [first, second, third] = ends.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(second.to_string(), "rank 0 sends 0 elements, and this rank expects 1");
    assert_eq!([first, third], [Error::CountsElsewhere, Error::CountsElsewhere]);
}

#[test]
fn arguments_that_do_not_fit_are_refused_with_the_reason() {
    let seat = Seat::new(0, [0; 2]).unwrap();
    for (operation, input, output, reason) in [
        (Operation::allreduce(Reduction::Sum), Some(8), 4, "the output has 1 f32, and has to have 2"),
        (Operation::allreduce(Reduction::Sum), None, 7, "the input has 7 bytes, which is no whole number of f32"),
        (Operation::allreduce(Reduction::Xor), None, 4, "there is no bitwise xor of f32"),
        (Operation::broadcast(2u32), None, 4, "there is no rank 2 in a group of 2"),
        (Operation::allgather(), None, 12, "the output has 3 f32, which 2 ranks cannot share evenly"),
        (Operation::allgather_uneven(&[1]), None, 4, "there are 1 counts for 2 ranks"),
        (Operation::gather_uneven(0u32, &[1, 2]), None, 4, "the output has 1 f32, and the counts add up to 3"),
        (Operation::scatter_uneven(0u32, &[2, usize::MAX]), None, 4, "the counts add up to 18446744073709551615"),
        (Operation::alltoall_uneven(&[1, 2], &[2, 1]), None, 12, "in place has to send each rank as much"),
        (Operation::alltoall_uneven(&[1, 2], &[2, 1]), Some(12), 12, "rank 0 sends itself 1 f32, and expects 2"),
    ] {
        let input = input.map(|len| &[0; 16][..len]);
        let error = Executor::new(&seat, &operation, ElementType::F32, input, &[0; 16][..output]).unwrap_err();
        assert!(matches!(&error, Error::Invalid(problem) if problem.contains(reason)), "{error}");
    }
    assert!(Seat::new(2, [0; 2]).is_err() && seat.with_max_message_bytes(7).is_err());
}

#[test]
fn a_signal_of_the_wrong_length_or_rank_is_refused() {
    let seat = Seat::new(0, [0; 2]).unwrap();
    for operation in [Operation::allreduce(Reduction::Sum), Operation::broadcast(1u32)] {
        let mut executor = Executor::new(&seat, &operation, ElementType::U8, None, &[0; 4]).unwrap();
        while executor.poll_action().unwrap().is_some() {}
        for (peer, len) in [(1, 0), (1, 3), (1, 5), (0, 4), (9, 4)] {
            let error = executor.clone().handle_signal(peer, &executor.header(), &[0; 5][..len]).unwrap_err();
            assert!(matches!(error, Error::Malformed { .. }), "{error}");
        }
    }
}
