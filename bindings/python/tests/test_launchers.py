"""Training under real launchers, and on two hosts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import training
from ranks import WIREUP, fork, free_port

SLURM = str(Path(__file__).parents[3] / "xtask/scripts/slurm")
TRAIN = [sys.executable, training.__file__]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
LAUNCHES = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python", *TRAIN],
    "srun": [SLURM, "srun", "-N2", "-n2", "--mpi=none", *TRAIN, "wireup://"],
    "mpirun": [*MPIRUN, "-n", "2", *TRAIN, "wireup://"],
    "wireup-run": [WIREUP, "run", "-n", "2", "--", *TRAIN, "wireup://"],
}


@pytest.mark.parametrize("launcher", LAUNCHES)
def test_ddp_and_fsdp_reach_the_weights_of_one_process(launcher: str) -> None:
    ended = subprocess.run(LAUNCHES[launcher], stdout=subprocess.PIPE, text=True, timeout=180, check=True)
    assert sorted(ended.stdout.splitlines()) == [f"rank {rank} of 2 has the weights of one process" for rank in (0, 1)]


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("rail", [0, 1])
def test_training_carries_on_when_a_rail_is_cut(rail: int) -> None:
    port = free_port()
    # This process stays outside the hosts, where the other end of each cable is.
    cut = ["nsenter", f"--net=/proc/{os.getpid()}/ns/net", "ip", "link", "set", f"h1r{rail}", "down"]

    def rank(rank: int) -> None:
        os.setns(os.open(f"/run/netns/h{rank // 2}", os.O_RDONLY))
        dist.init_process_group("wireup", f"tcp://10.77.0.1:{port}", rank=rank, world_size=4)
        training.check_ddp(300, 12, lambda step: (step, rank) == (4, 3) and subprocess.run(cut, check=True))
        dist.barrier()

    try:
        fork(4, rank)
        assert "state DOWN" in ip("link", "show", f"h1r{rail}")
    finally:
        ip("link", "set", f"h1r{rail}", "up")
