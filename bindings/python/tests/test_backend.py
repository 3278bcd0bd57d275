"""What PyTorch's own tests leave out for a new backend."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP imports it, and the forks should not each do so.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import training
from ranks import FORK, PATIENCE, WIREUP, eventually, fails, fork, free_port
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

BRIEF = timedelta(seconds=0.2)


def on_ranks(size: int, backend: str = "wireup", **options: object) -> Callable[..., Callable[[], None]]:
    """Makes a test of a function of a rank, in a default group."""

    def decorate(work: Callable[[int], object]) -> Callable[[], None]:
        def test() -> None:
            port = free_port()

            def rank(rank: int) -> None:
                dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
                work(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()

            fork(size, rank, **options)

        return test

    return decorate


def strided(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, values], -1)[..., 0]


@on_ranks(3)
def test_every_call_agrees_with_gloo(rank: int) -> None:
    def calls(group: dist.ProcessGroup, shape: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype) -> list:
        def new(*sizes: int) -> torch.Tensor:
            results.append(shape((torch.arange(torch.Size(sizes).numel()).view(sizes) % 5 + rank).to(dtype)))
            return results[-1]

        def blocks(*sizes: int, at: int = rank) -> list[torch.Tensor] | None:
            return [new(*sizes) for _ in range(3)] if at == rank else None

        results: list[torch.Tensor] = []
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
            dist.all_reduce(new(2, 3), op, group)
        dist.all_reduce_coalesced([new(2), new(3, 2)], group=group)
        dist.reduce(new(4) if rank == 1 else new(4).clone(), 1, group=group)
        dist.broadcast(new(2, 2), 2, group)
        dist.all_gather(blocks(2, 2), new(2, 2), group)
        dist.all_gather_single(new(6, 2), new(2, 2), group)
        dist.all_gather_coalesced([[new(2), new(3)] for _ in range(3)], [new(2), new(3)], group)
        dist.gather(new(2), blocks(2, at=1), 1, group)
        dist.scatter(new(2), blocks(2, at=2), 2, group)
        dist.reduce_scatter(new(2), blocks(2), group=group)
        dist.reduce_scatter_single(new(2), new(6), group=group)
        dist.all_to_all_single(new(3, 2), new(3, 2), group=group)
        dist.all_to_all_single(new(3 * rank, 2), new(3, 2), [rank] * 3, [0, 1, 2], group)
        sends = (
            dist.P2POp(dist.isend, new(5), (rank + 1) % 3, group),
            dist.P2POp(dist.irecv, new(5), (rank - 1) % 3, group),
        )
        for work in dist.batch_isend_irecv(list(sends)):
            work.wait()
        return results

    gloo = dist.new_group(backend="gloo")
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        expected = calls(gloo, torch.clone, dtype)
        for shape in (torch.clone, strided):
            torch.testing.assert_close(calls(dist.group.WORLD, shape, dtype), expected, check_stride=False)


@on_ranks(2)
def test_unusual_tensors_and_calls(rank: int) -> None:
    world = dist.group.WORLD
    dist.all_reduce(weight := torch.nn.Parameter(torch.ones(2, 3).T))
    dist.all_reduce(average := torch.tensor(4.0 * rank), dist.ReduceOp.AVG)
    dist.all_reduce(scaled := torch.ones(1), dist.ReduceOp.PREMUL_SUM(2.0))
    dist.all_reduce(flags := torch.tensor([rank == 0, False]))
    assert (weight == 2).all() and (average, scaled, flags.tolist()) == (2, 4, [True, False])
    with torch.inference_mode():
        dist.all_reduce(values := strided(torch.ones(2)), async_op=True).get_future().wait()
    assert values.tolist() == [2, 2]
    world.allreduce([values := torch.tensor([-1j])]).wait()
    world.allreduce(values).wait()
    assert values.item() == -4j
    dist.broadcast(small := torch.tensor([rank + 1.0]).to(torch.float8_e4m3fn), 1)
    assert small.item() == 2
    dist.all_gather(uneven := [torch.zeros(1), torch.zeros(2)], torch.ones(rank + 1))
    dist.all_to_all(swapped := [torch.zeros(rank + 1), torch.zeros(rank + 1)], uneven)
    assert torch.cat(swapped).tolist() == [1] * (2 * rank + 2)
    dist.all_to_all_single(values := torch.zeros(2), torch.full([2], rank + 0.0), *([[1, 1]] * 2 * rank))
    assert values.tolist() == [0, 1]
    dist.gather_single(torch.tensor([rank + 5.0]), values if rank == 0 else None)
    assert rank or values.tolist() == [5, 6]
    dist.all_reduce(sparse := torch.tensor([[0, 0], [rank, 0], [0, 3.0 * rank]]).to_sparse(1))
    assert sparse.to_dense().tolist() == [[0, 0], [1, 0], [0, 3]]
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    assert functional.all_reduce(torch.ones(2), "sum", world).tolist() == [2, 2]
    with torch.profiler.profile() as profile:
        dist.all_reduce(values)
    assert "c10d::allreduce_" in [event.name for event in profile.events()]
    for wrong in (
        lambda: dist.all_reduce(values, dist.ReduceOp.BAND),
        lambda: dist.all_reduce(small),
        lambda: dist.all_gather_single(torch.zeros(3), values),
        lambda: dist.all_to_all_single(torch.zeros(3), torch.zeros(3)),
    ):
        with pytest.raises(RuntimeError, match="wireup: "):
            wrong()
    with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match='"cpu:wireup,cuda:nccl"'):
        dist.all_reduce(torch.empty(2, device="cuda"))
    dist.barrier()


def test_operations_move_on_by_themselves() -> None:
    posted, finished = FORK.Event(), FORK.Event()

    @on_ranks(2)
    def work(rank: int) -> None:
        values = torch.ones(1 << 21)
        if rank == 1:
            assert posted.wait(PATIENCE)
            dist.all_reduce(values)
            dist.send(values, 0)
            return finished.set()
        reducing, receiving = dist.all_reduce(values, async_op=True), dist.irecv(torch.zeros(1 << 21))
        with fails("timed-out"):
            reducing.wait(BRIEF)
        assert not reducing.is_completed() and not receiving.is_completed()
        posted.set()
        assert finished.wait(PATIENCE)
        eventually(reducing.is_completed)
        assert reducing.is_success() and (reducing.result()[0] == 2).all() and receiving._source_rank() == 1

    work()


@on_ranks(2)
def test_a_callback_can_wait_for_another_future(rank: int) -> None:
    def again(future: torch.Future) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    for _ in range(50):
        assert dist.all_reduce(torch.ones(9999), async_op=True).get_future().then(again).wait()[0] == 4


@on_ranks(2)
def test_ddp_with_hooks_sparse_gradients_and_workers(rank: int) -> None:
    compressed = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    for state, hook in ((None, default_hooks.bf16_compress_hook), (compressed, powerSGD_hook.powerSGD_hook)):
        model = DistributedDataParallel(training.make_model(65))
        model.register_comm_hook(state, lambda state, bucket, hook=hook: hook(state, bucket))
        training.train(model, 4, rank, 2)
        dist.all_gather_object(sums := [None, None], sum(weight.sum().item() for weight in model.parameters()))
        assert sums[0] == sums[1]
    model = DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
    for batch in torch.utils.data.DataLoader([rank], num_workers=2, multiprocessing_context="fork"):
        model(batch).sum().backward()
    assert model.module.weight.grad.to_dense().view(-1).tolist() == [0.5, 0.5, 0, 0]


@on_ranks(4)
def test_new_groups_need_no_store_and_no_socket(rank: int) -> None:
    store = dist.distributed_c10d._get_default_store()
    dist.all_to_all_single(torch.zeros(4), torch.zeros(4))
    dist.barrier()
    for _ in range(100):
        group = dist.new_group([3, 1], sort_ranks=False)
        if rank % 2:
            dist.broadcast(values := torch.tensor([rank]), group_src=0, group=group)
            assert values == 3
    assert len(os.listdir("/proc/self/fd")) < 100 and store.num_keys() < 5
    dist.barrier()
    mesh = dist.init_device_mesh("cpu", (2, 2))
    dist.all_reduce(values := torch.tensor([rank]), group=mesh.get_group(1))
    assert values == 1 + rank // 2 * 4


@on_ranks(3, "cpu:wireup,cuda:gloo")
def test_beside_another_backend(rank: int) -> None:
    assert {device.type for device in dist.group.WORLD._device_types} == {"cpu", "cuda"}
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "wireup"
    training.check_ddp()
    dist.monitored_barrier()


@on_ranks(3, "gloo")
def test_inside_another_backend(rank: int) -> None:
    group = dist.new_group([1, 2], backend="wireup")
    if rank:
        dist.all_reduce(values := torch.tensor([rank]), group=group)
        assert values == 3
    dist.barrier()


def test_a_store_may_hold_what_an_earlier_attempt_left() -> None:
    late = FORK.Event()

    def rank(rank: int) -> None:
        store = dist.FileStore(f"{folder}/store")
        if rank == 1:
            store.set("0//cpu//wireup/root", '{"job": "a", "attempt": "b", "root_addresses": ["127.0.0.1:1"]}')
            threading.Timer(0.3, late.set).start()
        else:
            assert late.wait(PATIENCE)
        for _ in range(5):
            dist.init_process_group("wireup", store=store, rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()
        assert rank or not store.check(["0//cpu//wireup/root"])

    with tempfile.TemporaryDirectory() as folder:
        fork(2, rank)


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("method", ["file", "wireup"])
def test_a_rank_that_never_starts_is_named(method: str, absent: int) -> None:
    def rank(rank: int) -> None:
        url = f"file://{folder}/store" if method == "file" else "wireup://"
        with fails("missing", (absent,), f"rank {absent}"):
            dist.init_process_group("wireup", url, timedelta(seconds=2), 3, rank)

    with tempfile.TemporaryDirectory() as folder:
        fork(3, rank, absent=(absent,))


@on_ranks(3, dying=(1,))
def test_a_rank_that_is_killed_is_named_by_ddp(rank: int) -> None:
    with pytest.raises(RuntimeError, match=r"rank 1\b"):
        training.check_ddp(before=lambda step: (step, rank) == (3, 1) and os.kill(os.getpid(), signal.SIGKILL))
    with fails("peer-failed", (1,)):
        dist.barrier()


@on_ranks(4)
def test_a_rank_that_calls_another_collective_is_named(rank: int) -> None:
    with pytest.raises(dist.DistBackendError, match=r"rank 2\b") as caught:
        dist.all_gather_single(torch.zeros(4), torch.ones(1)) if rank == 2 else dist.all_reduce(torch.ones(4))
    assert caught.value.code == "conflict" and 2 in caught.value.blamed


@pytest.mark.parametrize("how", ["wait", "future", "monitored"])
def test_a_timeout_names_the_late_rank(how: str) -> None:
    ended = FORK.Barrier(3)

    @on_ranks(3)
    def work(rank: int) -> None:
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank != 1:
            with pytest.raises(RuntimeError, match=r"rank 1\b"):
                if how == "monitored":
                    dist.monitored_barrier(group, timedelta(seconds=1))
                work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
                work.wait() if how == "wait" else work.get_future().wait()
        ended.wait(PATIENCE)

    work()


@on_ranks(2)
def test_abort_ends_waits(rank: int) -> None:
    group = dist.new_group()
    if rank == 0:
        future = dist.irecv(torch.zeros(1), 1, group).get_future()
        threading.Timer(0.1, group.abort).start()
        with fails("aborted"):
            dist.recv(torch.zeros(1), 1, group)
        with pytest.raises(RuntimeError, match="aborted"):
            future.wait()
    dist.barrier()
    if rank == 0:
        dist.recv(torch.zeros(1), 1)
        dist.distributed_c10d._abort_process_group()
    else:
        dist.isend(torch.zeros(1), 0)
        with fails("aborted", (0,)):
            dist.barrier()


@on_ranks(3)
def test_shrink_group_leaves_a_rank_out(rank: int) -> None:
    if rank != 1:
        dist.shrink_group([1])
        dist.all_reduce(values := torch.tensor([rank]))
        assert (values, dist.get_rank(), dist.get_world_size()) == (2, rank // 2, 2)


def test_an_old_pytorch_is_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(RuntimeError, match=r'needs PyTorch 2\.14 .* 2\.9\.1.*"cpu:wireup,cuda:nccl"'):
        dist.init_process_group("wireup", store=dist.HashStore(), rank=0, world_size=1)


@on_ranks(2)
def test_a_barrier_finishes_earlier_collectives(rank: int) -> None:
    for barrier in (dist.barrier, dist.monitored_barrier, lambda: dist.barrier(async_op=True).get_future().wait()):
        blocks, values = [torch.zeros(1), torch.zeros(1)], strided(torch.ones(2))
        dist.all_gather(blocks, torch.ones(1) + rank, async_op=True)
        dist.all_reduce(values, async_op=True)
        barrier()
        assert torch.cat([*blocks, values]).tolist() == [1, 2, 2, 2]


@on_ranks(2)
def test_a_barrier_after_a_monitored_one_that_timed_out_is_new(rank: int) -> None:
    if rank == 0:
        with fails("timed-out"):
            dist.monitored_barrier(timeout=BRIEF)
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)
        dist.monitored_barrier()
    dist.barrier()
    dist.all_reduce(values := torch.ones(1))
    assert values == 2


@pytest.mark.parametrize(
    ("hang", "found"),
    [
        ("late", {"culprits": [2], "cycle": [], "waits": [([0, 1], [2], None)]}),
        ("unserved", {"culprits": [2], "cycle": [], "waits": [([0], [1], 5), ([1], [2], 5)]}),
        ("deadlock", {"culprits": [], "cycle": [0, 1, 2], "waits": [([0], [1], 5), ([1], [2], 5), ([2], [0], 5)]}),
    ],
)
def test_status_explains_a_hang(hang: str, found: dict, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WIREUP_RUNTIME_DIR", str(tmp_path / "jobs"))

    def is_explained() -> bool:
        status = json.loads(subprocess.run([WIREUP, "status", "--json"], capture_output=True, check=True).stdout)
        status["waits"] = [(wait["ranks"], wait["awaited"], wait["tag"]) for wait in status["waits"]]
        print(status)
        return {field: status[field] for field in found} == found

    @on_ranks(3)
    def work(rank: int) -> None:
        def hang_there() -> None:
            with pytest.raises(RuntimeError, match="aborted"):
                dist.all_reduce(torch.ones(1)) if hang == "late" else dist.recv(torch.ones(1), (rank + 1) % 3, tag=5)

        dist.barrier()
        thread = threading.Thread(target=hang_there if rank < 2 or hang == "deadlock" else None)
        thread.start()
        if rank == 2:
            eventually(is_explained)
            dist.group.WORLD.abort()
        thread.join()

    work()
