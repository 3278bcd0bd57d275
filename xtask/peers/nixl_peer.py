"""The workload `blocks` on NIXL: nixl_peer.py 2 blocks BYTES STEPS."""

import importlib
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

BLOCKS, WARM_UP = 1024, 10
numpy: Any = importlib.import_module("numpy")


def open_agent(name: str, pool: Any, serves: bool) -> Any:  # noqa: ANN401
    # UCX must not be loaded before the fork.
    nixl = importlib.import_module("nixl_cu12._api")
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["UCX"], enable_prog_thread=serves))
    agent.register_memory([(pool.ctypes.data, pool.size, 0, "")], "DRAM")
    return agent


def serve(pool: Any, pipe: Connection) -> None:  # noqa: ANN401
    agent = open_agent("owner", pool, serves=True)
    pipe.send((agent.get_agent_metadata(), pool.ctypes.data))
    agent.add_remote_agent(pipe.recv())
    pipe.recv()


def main(length: int, steps: int) -> None:
    contents = numpy.random.default_rng(0).integers(1, 256, (BLOCKS, 2, length), numpy.uint8)
    pool, (pipe, theirs) = numpy.zeros_like(contents), multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=(contents, theirs), daemon=True).start()
    agent = open_agent("reader", pool, serves=False)
    metadata, far = pipe.recv()
    pipe.send(agent.get_agent_metadata())
    owner = agent.add_remote_agent(metadata)
    offsets = [at * 619 % BLOCKS * 2 * length for at in range(BLOCKS)]
    lists = [
        agent.get_xfer_descs([(base + at, length, 0) for at in offsets], "DRAM") for base in (pool.ctypes.data, far)
    ]
    prepared = agent.initialize_xfer("READ", *lists, owner, b"done")
    times = []
    for _ in range(WARM_UP + steps):
        times.append(time.perf_counter())
        state = agent.transfer(prepared)
        while state == "PROC":
            state = agent.check_xfer_state(prepared)
    took = time.perf_counter() - times[WARM_UP]
    if state != "DONE" or (pool[:, 0] != contents[:, 0]).any():
        sys.exit("the blocks are wrong")
    print(f"blocks {took / steps * 1e6:.0f} us", flush=True)
    # NIXL can crash as the interpreter ends.
    pipe.send(None)
    os._exit(0)


main(int(sys.argv[3]), int(sys.argv[4]))
