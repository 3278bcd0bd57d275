"""`wireup://` and its store."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import FORK, PATIENCE, fails, fork


def meet() -> dist.Store:
    return next(dist.rendezvous("wireup://", timeout=timedelta(seconds=PATIENCE)))[0]


def use(store: dist.Store) -> list[object]:
    """What a client sees of the calls that C++ can make."""
    store.set("a", "1")
    store.append("a", b"\xff\0")
    store.append("new", "x")
    store.multi_set(["m", "n"], ["", "large" * 99_999])
    store.wait(["a", "m"])
    seen = [store.get("a"), store.multi_get(["n", "m", "new"]), store.add("sum", 5), store.add("sum", -7)]
    seen += [store.compare_set(*words) for words in (("c", "x", "y"), ("c", "", "y"), ("c", "x", "z"), ("c", "y", "z"))]
    seen += [store.check(["a", "c"]), store.check(["a", "absent"]), store.delete_key("c"), store.delete_key("c")]
    with pytest.raises(dist.DistStoreError):
        store.wait(["a", "absent"], timedelta(seconds=0.05))
    return [*seen, store.get("sum"), store.clone().get("a"), store.has_extended_api()]


def use_queues(store: dist.Store) -> list[object]:
    for value in "ab":
        store.queue_push("q", value)
    seen = [store.queue_len("q"), store.check(["q"]), store.queue_pop("q"), store.queue_pop("q", False)]
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop("q", False)
    return [*seen, store.queue_len("q"), store.check(["q"]), sorted(store.list_keys()), store.num_keys()]


def test_the_store_answers_as_pytorchs_does() -> None:
    def rank(rank: int) -> None:
        ours = meet()
        if rank == 3:
            theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            assert use(dist.PrefixStore("p", ours)) == use(dist.PrefixStore("p", theirs))
            assert use_queues(ours) == use_queues(theirs)
            with fails("usage"):
                ours.add("p/a", 1)
            ours.set("done", "")
        ours.wait(["done"])
        ours.barrier("end", 4)

    fork(4, rank)


def test_waiters_are_served_once_each_and_rank_0_has_few_links() -> None:
    size, counted = 32, FORK.Barrier(32)

    def rank(rank: int) -> tuple[int, bytes, int]:
        store = meet()
        with ThreadPoolExecutor() as pool:
            popped = pool.submit(store.queue_pop, "q")
            store.queue_push("q", str(rank))
            result = store.add("n", 1), popped.result()
        store.barrier("end", size)
        with open("/proc/self/maps") as maps:
            segments = {line.split()[4] for line in maps if "memfd:wireup" in line}
        counted.wait(PATIENCE)
        return *result, len(segments)

    numbers, values, links = zip(*fork(size, rank), strict=True)
    assert sorted(numbers) == list(range(1, size + 1)) and sorted(map(int, values)) == list(range(size))
    assert 0 < links[0] < size // 2


def test_the_store_outlives_a_rank_that_passes_questions_on() -> None:
    def rank(rank: int) -> None:
        store = meet()
        store.barrier("start", 4)
        if rank == 3:
            with ThreadPoolExecutor() as pool:
                waiting, count = pool.submit(store.get, "late"), 0
                while store.group.failure(2) is None:
                    assert store.add("n", 1) == (count := count + 1)
                store.set("late", "value")
                assert waiting.result() == b"value"
            store.set("done", "")
        elif rank != 2:
            store.wait(["done"])

    fork(4, rank)


def test_gloo_starts_on_it_and_so_does_a_second_group() -> None:
    def rank(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        for backend in ("gloo", "wireup", "wireup", "gloo"):
            dist.init_process_group(backend, "wireup://")
            assert (dist.get_rank(), dist.get_world_size()) == (rank, 3)
            for group in (None, dist.new_group(backend="gloo"), dist.new_group(backend="wireup")):
                dist.all_reduce(values := torch.tensor([rank]), group=group)
                assert values == 3
            dist.destroy_process_group()

    fork(3, rank)
