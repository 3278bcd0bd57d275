"""Trains with DDP and with FSDP2, and compares the weights with those of one process: `training.py [INIT_METHOD]`.

It imports nothing of wireup's.
"""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def make_model(width: int, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    ).double()


def train(model: nn.Module, steps: int, rank: int = 0, size: int = 1, before: Callable[[int], object] = id) -> None:
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), torch.Generator().manual_seed(1)
    for step in range(steps):
        before(step)
        batch = torch.randn(24, 10, generator=data, dtype=torch.float64)[rank::size]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[:, :7]), batch[:, 7:]).backward()
        optimizer.step()


def compare(weights: list[torch.Tensor], width: int, steps: int) -> None:
    train(alone := make_model(width), steps)
    torch.testing.assert_close(weights, list(alone.parameters()), rtol=1e-9, atol=1e-9)


def check_ddp(width: int = 65, steps: int = 6, before: Callable[[int], object] = id) -> None:
    # Only rank 0 starts with the right weights.
    model = nn.parallel.DistributedDataParallel(make_model(width, dist.get_rank()), bucket_cap_mb=0.01)
    train(model, steps, dist.get_rank(), dist.get_world_size(), before)
    compare(list(model.parameters()), width, steps)


def check_fsdp(width: int = 65, steps: int = 6) -> None:
    model, mesh = make_model(width), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    train(model, steps, dist.get_rank(), dist.get_world_size())
    compare([weight.full_tensor() for weight in model.parameters()], width, steps)


if __name__ == "__main__":
    dist.init_process_group("wireup", *sys.argv[1:])
    check_ddp()
    check_fsdp()
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()} has the weights of one process\n")
    dist.destroy_process_group()
