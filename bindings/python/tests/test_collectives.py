"""Collectives and sub-groups, and the arrays that they take or refuse."""

import ctypes
from array import array

import numpy as np
import pytest
import torch
from ranks import fails, on_ranks
from wireup_group import Group


class OnlyDLPack:
    def __init__(self, values: np.ndarray) -> None:
        self.__dlpack__ = values.__dlpack__


class OldDLPack:
    def __init__(self, values: np.ndarray) -> None:
        self.__dlpack__ = lambda: values.__dlpack__()


@on_ranks(3)
def test_every_type_and_reduction(group: Group) -> None:
    numbers = {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max}
    bits = {"and": np.bitwise_and.reduce, "or": np.bitwise_or.reduce, "xor": np.bitwise_xor.reduce}
    for code in "bBhHiIqQefd":
        everyone = (np.arange(15).reshape(3, 5) % 4 + 1).astype(code)
        for op, reference in (numbers | ({} if code in "efd" else bits)).items():
            group.allreduce(values := everyone[group.rank].copy(), op)
            assert (values == reference(everyone, axis=0)).all(), (code, op)
    group.allreduce(flags := np.array([group.rank == 1, False]), "or")
    assert flags.tolist() == [True, False]
    group.allreduce(values := np.array([1j * group.rank + 1]), "average")
    assert values[0] == 1 + 1j


@on_ranks(2)
def test_every_kind_of_array_is_reduced_where_it_lies(group: Group) -> None:
    kinds = [array("d", [1, 1]), (ctypes.c_int32 * 2)(1, 1), bytearray([1, 1]), torch.ones(5, dtype=torch.bfloat16)[3:]]
    kinds += [torch.nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.complex64), np.ones((2, 1, 3))]
    for values in kinds:
        group.allreduce(values)
        assert np.all(values[1] == 2) if isinstance(values, np.ndarray) else values[1] == 2
    for wrap in (OnlyDLPack, OldDLPack):
        group.allreduce(wrap(values := np.ones((2, 3), "f")))
        assert (values == 2).all()
    unaligned = np.frombuffer(bytearray(17), "d", offset=1)
    unaligned[:] = 1
    for values in (unaligned, np.ones(()), np.ones(0), torch.ones(0, 3), torch.ones(())):
        group.allreduce(values)
        assert (values == 2).all()


@on_ranks(3)
def test_collectives_that_move_blocks(group: Group) -> None:
    rank, counts = group.rank, [1, 0, 2]
    group.broadcast(values := np.full(3, rank), 2)
    assert values.tolist() == [2] * 3
    group.broadcast(b"abc" if rank == 1 else (text := bytearray(3)), 1)
    assert rank == 1 or text == b"abc"
    group.reduce(values := np.full(2, rank), 1, "max")
    assert values[0] == (2 if rank == 1 else rank)
    group.allreduce(b"\x01", out=(total := bytearray(1)))
    assert total == b"\x03"
    group.allgather(np.array([rank]), out := np.zeros(3, int))
    assert out.tolist() == [0, 1, 2]
    group.allgather(np.full(counts[rank], rank * 1j), out := np.zeros(3, complex), counts=counts)
    assert out.tolist() == [0, 2j, 2j]
    group.gather(np.array([f"r{rank}"]), out := np.zeros(3, "U2") if rank == 1 else None, 1)
    assert rank != 1 or out.tolist() == ["r0", "r1", "r2"]
    group.scatter(np.arange(3) if rank == 0 else None, out := np.zeros(counts[rank], int), 0, counts=counts)
    assert out.tolist() == [[0], [], [1, 2]][rank]
    group.reduce_scatter(np.arange(6), out := np.zeros(2, int))
    assert out.tolist() == [6 * rank, 6 * rank + 3]
    group.alltoall(np.arange(3) + 10 * rank, out := np.zeros(3, int))
    assert out.tolist() == [rank, 10 + rank, 20 + rank]
    out = np.zeros(3 * counts[rank], int)
    group.alltoall(np.full(3, rank), out, send_counts=counts, recv_counts=[counts[rank]] * 3)
    assert out.tolist() == sorted([0, 1, 2] * counts[rank])
    assert group.broadcast_bytes(b"x" * rank, 2) == b"xx"
    assert group.post_allgather_bytes(b"x" * rank).wait() == [b"", b"x", b"xx"]


@on_ranks(2)
def test_arrays_may_overlap(group: Group) -> None:
    half, rank = 100_000, group.rank
    for at in (rank * half, (1 - rank) * half, 7):
        whole = np.zeros(2 * half)
        whole[at : at + half] = rank + 1
        group.allgather(whole[at : at + half], whole)
        assert (whole == np.repeat([1, 2], half)).all()
    group.alltoall(whole := np.arange(2 * half) + rank, whole)
    assert (whole[0], whole[half]) == (rank * half, rank * half + 1)


@on_ranks(2)
def test_a_wrong_call_is_refused_and_harms_nothing(group: Group) -> None:
    frozen = np.ones(2)
    frozen.flags.writeable = False
    refused = [
        (TypeError, "not list", [1.0]),
        (TypeError, "not NoneType", None),
        (TypeError, "read-only", b"ab"),
        (TypeError, "read-only", OnlyDLPack(frozen)),
        (TypeError, "Python objects", np.array([None])),
        (TypeError, "Python objects", np.zeros(1, [("a", "i"), ("b", "O")])),
        (TypeError, "cannot reduce", np.zeros(1, [("One", "i")])),
        (TypeError, "byte order", np.ones(2, np.dtype("f").newbyteorder())),
        (TypeError, "no capsule", type("Liar", (), {"__dlpack__": lambda self, **_: 5})()),
        (ValueError, "not contiguous", np.ones(4)[::2]),
        (ValueError, "not contiguous", torch.ones(2, 3).T),
        (ValueError, "not contiguous", torch.ones(1).expand(3)),
        (BufferError, "", torch.ones(2).to_sparse()),
        (BufferError, "", torch.ones(2, dtype=torch.complex64).conj()),
        (BufferError, "", torch.ones(2, device="meta")),
    ]
    for kind, text, values in refused:
        with pytest.raises(kind, match=text or None):
            group.allreduce(values)
    values = np.ones(2)
    for kind, call in [
        (ValueError, lambda: group.allreduce(values, "mean")),
        (ValueError, lambda: group.allreduce(values, timeout=float("nan"))),
        (TypeError, lambda: group.allreduce(values, out=np.ones(2, "f"))),
        (TypeError, lambda: group.allreduce(np.ones(1, complex), "max")),
        (OverflowError, lambda: group.broadcast(values, -1)),
    ]:
        with pytest.raises(kind):
            call()
    for call in [
        lambda: group.broadcast(values, 2),
        lambda: group.send(values, 2),
        lambda: group.allreduce(values, "xor"),
        lambda: group.allgather(values, np.ones(3)),
        lambda: group.allgather(values, np.ones(4), counts=[2**63, 2**63]),
    ]:
        with fails("usage"):
            call()
    group.allreduce(values, timeout=float("inf"))
    assert values.tolist() == [2, 2]


@on_ranks(4)
def test_sub_groups(group: Group) -> None:
    rank = group.rank
    with group.split(rank // 2, -rank) as row, group.subgroup([rank % 2, rank % 2 + 2]) as column:
        assert (row.rank, row.size, column.rank) == (1 - rank % 2, 2, rank // 2)
        assert row.member(row.rank).job_rank == rank
        requests = [row.post_allreduce(across := np.array([rank])), column.post_allreduce(down := np.array([rank]))]
        assert [request.wait() for request in requests] == [None, None]
        assert (across[0], down[0]) == (1 + rank // 2 * 4, 2 + rank % 2 * 2)
    assert (group.split(0 if rank else None) is None) == (rank == 0)
    group.barrier()


@on_ranks(2)
def test_a_barrier_that_timed_out_is_resumed(group: Group) -> None:
    if group.rank == 0:
        with fails("timed-out"):
            group.barrier(timeout=0.05)
        group.send(b"", 1)
    else:
        group.recv()
    group.barrier()
    assert group.allgather_bytes(b"a") == [b"a", b"a"]


@on_ranks(2)
def test_another_collective_ends_the_resuming_of_a_barrier(group: Group) -> None:
    for other in (lambda: group.allreduce(np.ones(1)), lambda: group.allgather_bytes(b""), lambda: group.split(None)):
        # Rank 1 enters each barrier only when it is told to.
        for call in (other, group.barrier):
            if group.rank == 0:
                with fails("timed-out"):
                    group.barrier(timeout=0.02)
                group.send(b"", 1)
            else:
                group.recv()
                if call is other:
                    group.barrier()
            call()
