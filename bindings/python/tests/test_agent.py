"""One-sided transfers."""

import asyncio
import os
import signal
import time

import numpy as np
import pytest
import torch
import wireup_group
from ranks import PATIENCE, fails, fork
from wireup_group import Agent, Block


@pytest.mark.parametrize("settings", [{}, {"shared_memory": False, "encryption": True, "secret": "s" * 16}])
def test_pages_of_a_tensor_are_read_and_written_between_processes(settings: dict) -> None:
    def rank(rank: int) -> None:
        with wireup_group.join() as group, Agent(name=f"agent {rank}", **settings) as agent:
            cache = torch.arange(64.0).repeat_interleave(4096).view(64, 4096) * (1 - rank)
            region, page = agent.register(cache, "read-write"), 4096 * 4
            remote = agent.add_remote(group.allgather_bytes(agent.export(region))[1 - rank])
            (far,) = remote.regions
            assert (remote.name, far.size, far.access) == (f"agent {1 - rank}", 64 * page, "read-write")
            if rank == 1:
                pages = [Block(region, at * page, far, theirs * page, page) for at, theirs in enumerate([9, 3, 40])]
                remote.prepare_read(pages).post().wait(PATIENCE)
                assert cache[:4, -1].tolist() == [9, 3, 40, 0]

                async def write() -> None:
                    await remote.prepare_write([(region, 2 * page, far, 0, page)]).post(b"landed")

                asyncio.run(write())
            else:
                assert agent.notification(PATIENCE) == ("agent 1", b"landed") and (cache[0] == 40).all()
                assert agent.notification(0) is None
            group.barrier()

    fork(2, rank)


def test_refusals_and_mistakes_are_clear() -> None:
    def rank(_: int) -> None:
        with Agent() as ours, Agent() as theirs:
            mine, cache = ours.register(np.ones(8, np.uint8)), bytearray(8)
            remote = ours.add_remote(theirs.export())
            region = theirs.register(cache, "write")
            (far,) = remote.add_regions(theirs.export(region))
            for prepared in (remote.prepare_read([(mine, 0, far, 0, 8)]), remote.prepare_write([(mine, 0, far, 1, 8)])):
                with fails("denied"):
                    prepared.post().wait()
            region.deregister()
            with fails("denied"):
                remote.prepare_write([(mine, 0, far, 0, 8)]).post().wait()
            assert cache == bytes(8)
            for call in (lambda: theirs.export(region), lambda: ours.export(mine), lambda: ours.add_remote(b"junk")):
                with fails("usage"):
                    call()
            with pytest.raises(TypeError, match="read-only"):
                ours.register(b"bytes")
            with pytest.raises(TypeError):
                remote.prepare_read([(far, 0, mine, 0, 8)])
            with pytest.raises(TypeError, match="no such setting"):
                Agent(rank=1)
            if (child := os.fork()) == 0:
                with fails("usage"):
                    remote.notify(b"")
                del ours, mine, remote
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            remote.notify(b"").wait()

    fork(1, rank)


def test_a_wait_hears_ctrl_c() -> None:
    def rank(_: int) -> None:
        with Agent() as agent:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            began = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                agent.notification(PATIENCE)
            assert time.monotonic() - began < PATIENCE / 2

    fork(1, rank)
