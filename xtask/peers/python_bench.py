"""Measures the PyTorch backend beside Gloo, and the Python module beside Rust: `python_bench.py [WORD]...`.

Every run forks its ranks from this process, so importing PyTorch is never counted. The two sides of a row take turns,
and each figure is the median of its runs.
"""

import functools
import gc
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import wireup_group

FORK = multiprocessing.get_context("fork")
RUNS = 5
MODULE_STEPS = 50_000

Work = Callable[[int, int], float]
"""Of a rank and the size. Rank 0's result is the figure, in seconds."""


def fork(size: int, work: Callable[[int, int], float]) -> float:
    """`work` gets its rank and a free port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    result = FORK.RawValue("d")

    def main(rank: int) -> None:
        figure = work(rank, port)
        if rank == 0:
            result.value = figure

    ranks = [FORK.Process(target=main, args=(rank,)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")
    return float(result.value)


def per_step(step: Callable[[], object], steps: int) -> float:
    for _ in range(max(3, steps // 10)):
        step()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - began) / steps


def in_pytorch(backend: str, size: int, work: Work) -> float:
    def rank(rank: int, port: int) -> float:
        dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
        figure = work(rank, size)
        dist.barrier()
        dist.destroy_process_group()
        return figure

    began = time.perf_counter()
    return fork(size, rank) or time.perf_counter() - began


def all_reduce(nbytes: int, steps: int, rank: int, size: int) -> float:
    values = torch.zeros(nbytes // 4)
    figure = per_step(lambda: dist.all_reduce(values), steps)
    dist.all_reduce(values.fill_(rank))
    assert (values == sum(range(size))).all()
    return figure


def mesh(rank: int, size: int) -> float:
    """Its figure is the time from the first fork to the last exit."""
    got = torch.zeros(size, dtype=torch.int32)
    dist.all_to_all_single(got, torch.full_like(got, rank))
    assert got.tolist() == list(range(size))
    return 0


def ddp_step(rank: int, size: int) -> float:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(4, 32, 256)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return per_step(step, 20)


def in_module(workload: str) -> float:
    def rank(rank: int, port: int) -> float:
        with wireup_group.join(rank=rank, size=2, root=f"127.0.0.1:{port}") as group:
            values, peer = array("f", [0, 0]), 1 - rank

            def ping() -> None:
                group.send(values, peer)
                group.recv_into(values, peer)

            def pong() -> None:
                group.recv_into(values, peer)
                group.send(values, peer)

            if workload == "latency":
                return per_step(pong if rank else ping, MODULE_STEPS) / 2
            return per_step(group.barrier if workload == "barrier" else lambda: group.allreduce(values), MODULE_STEPS)

    return fork(2, rank)


def in_rust(workload: str) -> float:
    command = [str(Path(sys.executable).with_name("wireup")), "bench", workload, "-n", "2", f"--steps={MODULE_STEPS}"]
    command += [] if workload == "barrier" else ["--bytes=8"]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[1]) / 1e6


def is_wanted(name: str) -> bool:
    return not sys.argv[1:] or any(word in name for word in sys.argv[1:])


def compare(measure: Callable[[], tuple[float, float]], runs: int) -> tuple[float, float]:
    ours, theirs = zip(*(measure() for _ in range(runs)), strict=True)
    return statistics.median(ours), statistics.median(theirs)


def show(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 0.01 else f"{seconds * 1e6:.2f} µs"


def against_gloo(name: str, size: int, work: Work, target: float, runs: int = RUNS) -> None:
    if is_wanted(name := f"{name}, {size} ranks"):
        ours, gloo = compare(lambda: (in_pytorch("wireup", size, work), in_pytorch("gloo", size, work)), runs)
        verdict = "holds" if gloo / ours >= target else "MISSED"
        print(f"| {name} | {show(ours)} | {show(gloo)} | {gloo / ours:.2f} | {target:g} | {verdict} |", flush=True)


def against_rust(name: str, workload: str, calls: int) -> None:
    if is_wanted(name):
        python, rust = compare(lambda: (in_module(workload), in_rust(workload)), RUNS)
        added = (python - rust) / calls
        verdict = "holds" if added < 2e-6 else "MISSED"
        print(f"| {name} | {show(python)} | {show(rust)} | {show(added)} | 2 µs | {verdict} |", flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    print("| through PyTorch | wireup | Gloo | times faster | target | |\n| --- | --- | --- | --- | --- | --- |")
    gc.freeze()
    against_gloo("all-reduce of 25 MiB", 2, functools.partial(all_reduce, 25 << 20, 20), 2)
    against_gloo("all-reduce of 25 MiB", 8, functools.partial(all_reduce, 25 << 20, 5), 2)
    against_gloo("all-reduce of 4 KiB", 2, functools.partial(all_reduce, 4 << 10, 2000), 5)
    against_gloo("all-reduce of 4 KiB", 8, functools.partial(all_reduce, 4 << 10, 200), 5)
    against_gloo("mesh", 64, mesh, 2, runs=3)
    if is_wanted("DDP step, 2 ranks"):
        # DDP imports it, which takes seconds.
        __import__("torch._dynamo")
    against_gloo("DDP step", 2, ddp_step, 1)
    print("\n| 2 ranks, 8 bytes | Python | Rust | added to a call | target | |\n| --- | --- | --- | --- | --- | --- |")
    against_rust("module: allreduce", "allreduce", 1)
    against_rust("module: barrier", "barrier", 1)
    against_rust("module: send and recv_into", "latency", 2)
