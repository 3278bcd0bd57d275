"""Shrinking and growing, in the module and through PyTorch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import wireup_group
from ranks import PATIENCE, WIREUP, fails, fork


def test_survivors_agree_and_shrink() -> None:
    def rank(rank: int) -> None:
        old = wireup_group.join(policy="recover")
        assert old.agree(True) and not old.agree(rank != 1)
        old.agree(True)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with fails("peer-failed", (0,)):
            old.barrier()
        with old.shrink() as group:
            assert old.closed and (group.generation, group.rank, group.size) == (1, rank - 1, 3)
            assert (group.previous_rank(0), group.rank_of_previous(0), group.rank_of_previous(3)) == (1, None, 2)
            assert group.allgather_bytes(bytes([rank])) == [b"\1", b"\2", b"\3"]

    fork(4, rank, dying=(0,))


def test_the_example_takes_a_replacement_back() -> None:
    example = Path(__file__).parents[1] / "examples/elastic.py"
    command = [WIREUP, "run", "-n", "4", "--restart", "1", "--", sys.executable, example]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=2 * PATIENCE, check=True)
    assert sorted(ended.stdout.splitlines()) == [f"rank {rank} of 4: y = 3.00 x + 2.00" for rank in range(4)]


@pytest.mark.parametrize(("method", "victim"), [("file", 0), ("wireup", 0), ("wireup", 2)])
def test_shrink_group_goes_on_after_a_kill(method: str, victim: int, tmp_path: Path) -> None:
    def rank(rank: int) -> None:
        dist.init_process_group(
            "wireup", f"file://{tmp_path}/store" if method == "file" else "wireup://", None, 4, rank
        )
        store = dist.distributed_c10d._get_default_store()
        store.set("kept", "yes")
        dist.new_group([0, 1, 2])
        with pytest.raises(dist.DistBackendError) as caught:
            for step in range(5):
                if (step, rank) == (3, victim):
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.all_reduce(torch.ones(9999))
        dist.shrink_group(list(caught.value.blamed))
        assert (dist.get_rank(), dist.get_world_size()) == (rank - (rank > victim), 3)
        for group in (None, dist.new_group()):
            dist.all_reduce(values := torch.tensor([rank]), group=group)
            assert values == 6 - victim
        assert store.check(["kept"]) == ((method, victim) != ("wireup", 0))
        dist.barrier()
        dist.destroy_process_group()

    fork(4, rank, dying=(victim,))
