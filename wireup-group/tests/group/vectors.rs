//! Collectives on vectors. `wireup-collective` holds the algorithms to a reference; this is about the group round them.

use std::sync::mpsc::channel;
use std::time::Duration;

use wireup_group::{Buffer, ElementType, Error, ErrorKind, Group, Operation, Payload, Rank, Reduction, bf16, f16};

use crate::support::*;

/// In `u32`: nothing, what rides on the signals, pieces that are copied, and pieces that are pulled.
const COUNTS: [usize; 4] = [0, 3, 9001, 200_003];
const LARGE: usize = 1 << 20;

fn numbers(rank: usize, count: usize) -> Vec<u32> {
    (0..count as u32).map(|at| (at + 1).wrapping_mul(rank as u32 * 7919 + 3) % 1_000_003).collect()
}

fn sums(size: usize, count: usize) -> Vec<u32> {
    let add = |sums: Vec<u32>, rank| sums.into_iter().zip(numbers(rank, count)).map(|(a, b)| a + b).collect();
    (0..size).fold(vec![0; count], add)
}

fn sum() -> Operation {
    Operation::allreduce(Reduction::Sum)
}

/// Every shorthand, on vectors of about `count` elements.
fn check_each_collective(group: &Group, count: usize) {
    let (me, size, timed) = (group.rank().index(), group.size() as usize, group.within(PATIENCE));
    let (block, root) = (count.div_ceil(size), Rank(group.size() / 2));
    let (whole, is_root) = (block * size, me == root.index());
    let (mine, total, own) = (numbers(me, whole), sums(size, whole), me * block..(me + 1) * block);
    let firsts: Vec<_> = (0..size).flat_map(|rank| numbers(rank, block)).collect();
    let output_of = |len, call: &dyn Fn(&mut [u32]) -> Result<(), Error>| {
        let mut output = mine[..len].to_vec();
        call(&mut output).unwrap();
        output
    };
    assert!(output_of(whole, &|output| timed.allreduce(&mine, output, Reduction::Sum)) == total);
    assert!(output_of(whole, &|data| timed.allreduce_in_place(data, Reduction::Sum)) == total);
    let reduced = output_of(whole, &|output| timed.reduce(root, &mine, output, Reduction::Sum));
    assert!(reduced == *if is_root { &total } else { &mine });
    assert!(output_of(block, &|output| timed.reduce_scatter(&mine, output, Reduction::Sum)) == total[own.clone()]);
    assert!(output_of(whole, &|output| timed.allgather_into(&mine[..block], output)) == firsts);
    assert!(output_of(whole, &|data| timed.broadcast_in_place(root, data)) == numbers(root.index(), whole));
    let gathered = output_of(whole, &|output| timed.gather(root, &mine[..block], output));
    assert!(gathered == *if is_root { &firsts } else { &mine });
    assert!(
        output_of(block, &|output| timed.scatter(root, &mine, output)) == numbers(root.index(), whole)[own.clone()]
    );
    let dealt: Vec<_> = (0..size).flat_map(|rank| numbers(rank, whole)[own.clone()].to_vec()).collect();
    assert!(output_of(whole, &|output| timed.alltoall(&mine, output)) == dealt);
    assert!(output_of(whole, &|data| timed.collective_in_place(&Operation::alltoall(), data)) == dealt);
}

#[test]
fn every_collective_is_right_at_every_size() {
    for size in [1, 2, 5] {
        ranks(size, |group| COUNTS.into_iter().for_each(|count| check_each_collective(group, count)));
    }
}

#[test]
fn they_work_in_sub_groups_beside_each_other() {
    ranks(5, |group| {
        let part = group.split(group.rank().0 % 2, -i64::from(group.rank().0)).unwrap().unwrap();
        let mut of_all = group.post_collective_in_place(&sum(), numbers(group.rank().index(), LARGE));
        check_each_collective(&part, 50_000);
        assert!(of_all.wait().unwrap().output == sums(5, LARGE));
    });
}

#[test]
fn they_work_with_a_spent_budget_small_messages_or_no_thread() {
    run(groups_with(4, |builder| builder.budget_bytes(1)), |group| check_each_collective(group, LARGE));
    run(groups_with(4, |builder| builder.budget_bytes(1).max_message_bytes(1000)), |group| {
        check_each_collective(group, 30_000)
    });
    run(groups_with(3, |builder| builder.manual(true)), |group| {
        COUNTS.into_iter().for_each(|count| check_each_collective(group, count))
    });
}

#[test]
fn counts_may_be_uneven() {
    ranks(3, |group| {
        for unit in [1, 40_000] {
            let (me, count) = (group.rank().index(), |from: usize, to: usize| (from * 2 + to) % 4 * unit);
            let share = |from: usize, to: usize| vec![(from * 3 + to) as u16; count(from, to)];
            let (sent, expected) = ([0, 1, 2].map(|to| count(me, to)), [0, 1, 2].map(|from| count(from, me)));
            let (input, mut output) = ([0, 1, 2].map(|to| share(me, to)).concat(), vec![99; expected.iter().sum()]);
            group.collective(&Operation::alltoall_uneven(&sent, &expected), &input, &mut output).unwrap();
            assert!(output == [0, 1, 2].map(|from| share(from, me)).concat());
        }
    });
}

#[test]
fn halves_and_booleans_reduce() {
    ranks(3, |group| {
        let me = group.rank().0 as f32;
        let (mut half, mut brain) = ([f16::from_f32(me)], vec![bf16::from_f32(me); 40_000]);
        group.allreduce_in_place(&mut half, Reduction::Average).unwrap();
        group.allreduce_in_place(&mut brain, Reduction::Max).unwrap();
        assert!(half == [f16::ONE] && brain.iter().all(|most| most.to_f32() == 2.0));
        for len in [1, 40_000] {
            let mut all = vec![false; 2 * len];
            group.allreduce(&[true, me == 1.0].repeat(len), &mut all, Reduction::And).unwrap();
            assert!(all == [true, false].repeat(len));
        }
    });
}

#[test]
fn posted_ones_give_the_same_memory_back_and_take_their_turn_with_barriers() {
    ranks(3, |group| {
        let post = |count| {
            let (input, output) = (numbers(group.rank().index(), count), vec![0; count]);
            ((input.as_ptr(), output.as_ptr()), group.post_collective(&sum(), input, output), group.post_barrier())
        };
        for (addresses, mut request, mut barrier) in COUNTS.map(post).into_iter().rev() {
            barrier.wait().unwrap();
            let done = request.test().unwrap().unwrap();
            assert_eq!((done.input.as_ptr(), done.output.as_ptr()), addresses);
            assert!(done.output == sums(3, done.input.len()) && request.recall().is_none());
        }
        for len in [8, LARGE] {
            let input = Payload::from(vec![1 << group.rank().0; len + 1]).slice(1..);
            let or = Operation::allreduce(Reduction::Or);
            let done =
                group.post_collective_bytes(&or, ElementType::U64, Some(input), Buffer::zeroed(len)).wait().unwrap();
            assert!(done.input.unwrap().len() == len && *done.output == vec![7; len]);
        }
    });
}

#[test]
fn a_refused_call_has_not_entered_and_gives_its_memory_back() {
    ranks(2, |group| {
        if group.rank() == Rank::ROOT {
            let error = group.allreduce(&[1f32], &mut [0.0; 2], Reduction::Sum).unwrap_err();
            assert!(error.kind() == ErrorKind::Usage && error.message().contains("has to have 1"), "{error}");
            let mut refused = group.post_collective_in_place(&Operation::broadcast(Rank(2)), vec![5u8]);
            assert_eq!(refused.wait().unwrap_err().kind(), ErrorKind::Usage);
            assert_eq!(refused.recall().unwrap().output, [5]);
            let parts = Buffer::vectored([Buffer::zeroed(4), Buffer::zeroed(4)]);
            let mut vectored = group.post_collective_bytes(&sum(), ElementType::U8, None, parts);
            assert_eq!(vectored.wait().unwrap_err().kind(), ErrorKind::Usage);
        }
        check_each_collective(group, 2);
    });
}

type Call = (fn(&Group) -> Result<(), Error>, &'static str);

fn reduce<const COUNT: usize, T: wireup_group::Element + From<u8> + PartialEq>(
    group: &Group,
    how: Reduction,
) -> Result<(), Error> {
    let mut data = vec![T::from(1); COUNT];
    let result = group.within(PATIENCE).allreduce_in_place(&mut data, how);
    assert!(data.iter().all(|element| *element == T::from(1)));
    result
}

const CALLS: [Call; 10] = [
    (|group| reduce::<2, f32>(group, Reduction::Sum), "an allreduce (sum) of 2 f32 on"),
    (|group| reduce::<2, u32>(group, Reduction::Sum), "an allreduce (sum) of 2 u32 on"),
    (|group| reduce::<2, f32>(group, Reduction::Max), "an allreduce (maximum) of 2 f32 on"),
    (|group| reduce::<8000, f32>(group, Reduction::Sum), "an allreduce (sum) of 8000 f32 on"),
    (|group| reduce::<90_000, f32>(group, Reduction::Sum), "an allreduce (sum) of 90000 f32 on"),
    (|group| group.broadcast_in_place(Rank(0), &mut [0u8; 9]), "a broadcast from rank 0 of 9 u8 on"),
    (|group| group.broadcast_in_place(Rank(1), &mut [0u8; 9]), "a broadcast from rank 1 of 9 u8 on"),
    (|group| group.within(PATIENCE).barrier(), "a barrier on"),
    (|group| group.within(PATIENCE).allgather(&[0; 90_000]).map(drop), "an allgather on"),
    (|group| group.broadcast(Rank(0), b"x").and_then(|_| group.barrier()), "a broadcast from rank 0 on"),
];

#[test]
fn any_two_calls_that_differ_fail_every_rank_with_both_named() {
    for (first, second) in (0..7).flat_map(|first| (first + 1..CALLS.len()).map(move |second| (first, second))) {
        let (size, odd) = (2 + first as u32 % 2, Rank(second as u32 % 2));
        each(groups_with(size, |builder| builder), |group| {
            let error = CALLS[if group.rank() == odd { second } else { first }].0(&group).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Conflict && error.blamed().len() == 2 && error.blamed().contains(odd),
                "{error}"
            );
            assert!([first, second].iter().all(|&call| error.message().contains(CALLS[call].1)), "{error}");
        });
    }
}

#[test]
fn counts_that_differ_fail_every_rank_with_the_pair_named() {
    each(groups::<3>(), |group| {
        let share = vec![1u8; 5 + group.rank().index() / 2];
        let error = group.collective(&Operation::gather_uneven(Rank(1), &[5; 3]), &share, &mut [0; 15]).unwrap_err();
        assert_blames(&error, ErrorKind::Conflict, "1-2");
        assert!(
            ["sends 6 to rank 1", "expects 5 from rank 2"].iter().all(|words| error.message().contains(words)),
            "{error}"
        );
    });
    each(groups::<2>(), |group| {
        let counts = if group.rank() == Rank::ROOT { [1, 2] } else { [2, 1] };
        let error = group.collective(&Operation::allgather_uneven(&counts), &[1u8], &mut [0; 3]).unwrap_err();
        assert!(error.kind() == ErrorKind::Conflict && error.message().contains("uneven counts"), "{error}");
    });
}

#[test]
fn one_that_times_out_names_the_late_rank_and_fails_only_this_groups_collectives() {
    for count in [2, LARGE] {
        let [a, b, late] = groups();
        let sibling = each([&a, &b, &late], |group| group.subgroup(&[Rank(0), Rank(1), Rank(2)]).unwrap());
        let mut patient = b.post_collective_in_place(&sum(), vec![1u32; count]);
        let error =
            a.within(Duration::from_secs(2)).allreduce_in_place(&mut vec![1u32; count], Reduction::Sum).unwrap_err();
        assert_blames(&error, ErrorKind::TimedOut, "2");
        assert_blames(&patient.wait_timeout(PATIENCE).unwrap_err(), ErrorKind::Missing, "2");
        assert_eq!(patient.recall().unwrap().output.len(), count);
        let error = late.within(PATIENCE).allreduce_in_place(&mut vec![1u32; count], Reduction::Sum).unwrap_err();
        assert!(error.message().contains("gave up waiting for rank 2"), "{error}");
        assert_eq!(a.barrier().unwrap_err().kind(), ErrorKind::Missing);
        run(sibling, |group| check_each_collective(group, 9001));
        each([a, b, late], |group| group.close().unwrap());
    }
}

#[test]
fn memory_comes_back_in_mid_transfer_from_a_rank_that_does_not_poll() {
    for polls in [0, 3, 6, 12] {
        let [a, frozen] = groups_with(2, |builder| builder.manual(true)).try_into().unwrap();
        let [mut ours, mut theirs] =
            [&a, &frozen].map(|group| group.post_collective_in_place(&sum(), vec![1u32; 16 * LARGE]));
        let mut queued = a.post_collective_in_place(&sum(), vec![2u32; 9]);
        for _ in 0..polls {
            assert!(ours.test().unwrap().is_none() && theirs.test().unwrap().is_none());
        }
        assert_eq!(queued.recall().unwrap().output, [2; 9]);
        let mut back = ours.recall().unwrap().output;
        assert_eq!(back.len(), 16 * LARGE);
        back.fill(7);
        eventually(|| {
            a.progress(Duration::ZERO);
            theirs.test().is_err()
        });
        assert!(
            back.iter().all(|&element| element == 7)
                && !theirs.recall().unwrap().output.iter().any(|&element| element > 2)
        );
        each([a, frozen], |group| group.close().unwrap());
    }
}

#[test]
fn a_rank_that_leaves_or_aborts_ends_the_collective_and_the_memory_comes_back() {
    for aborts in [false, true] {
        let [a, b, gone] = groups();
        let requests = [&a, &b].map(|group| group.post_collective(&sum(), vec![1u32; LARGE], vec![0; LARGE]));
        if aborts {
            gone.abort("no")
        } else {
            gone.close().unwrap()
        }
        for mut request in requests {
            let kind = if aborts { ErrorKind::Aborted } else { ErrorKind::PeerLeft };
            assert_blames(&request.wait_timeout(PATIENCE).unwrap_err(), kind, "2");
            assert_eq!(request.recall().unwrap().input.len(), LARGE);
        }
    }
}

struct Owner<F: FnOnce()>(Vec<u32>, Option<F>);

impl<F: FnOnce()> AsMut<[u32]> for Owner<F> {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl<F: FnOnce()> Drop for Owner<F> {
    fn drop(&mut self) {
        self.1.take().unwrap()();
    }
}

#[test]
fn a_dropped_request_goes_on_and_its_owner_is_dropped_without_the_lock() {
    ends(|| {
        let [a, b] = groups();
        for (count, waits) in [(2, false), (LARGE, false), (2, true)] {
            let (mut other, (done, dropped)) = (a.post_recv(Rank(1), TAG, None), channel());
            let owner = Owner(vec![1; count], Some(move || done.send(other.test().is_ok()).unwrap()));
            let kept = Some(a.post_collective_in_place(&sum(), owner)).filter(|_| waits);
            assert!(b.post_collective_in_place(&sum(), vec![2u32; count]).wait().unwrap().output == vec![3; count]);
            each([&a, &b], |group| group.barrier().unwrap());
            drop(kept);
            assert!(dropped.recv().unwrap());
        }
    });
}
