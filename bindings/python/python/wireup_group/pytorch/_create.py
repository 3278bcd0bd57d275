"""Finding the group for a new process group."""

from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from ._backend import Backend
from ._errors import BackendError, translate
from ._meeting import join_through
from ._process_group import ProcessGroup
from ._store import Store


def create(options: Any) -> Backend | ProcessGroup:
    try:
        backend = _make_backend(options)
    except Error as error:
        raise translate(error, BackendError) from None
    # Beside another device's backend, the process group has to be PyTorch's own.
    is_alone = options.process_group._get_backend_name() == "custom"
    return ProcessGroup(options.store, backend) if is_alone else backend


def _make_backend(options: Any) -> Backend:
    ranks, timeout = options.global_ranks_in_group, options.timeout
    if ranks and isinstance(world := _default_backend(), Backend):
        return Backend(world.group.subgroup(ranks), timeout)
    store = options.store._underlying_non_prefix_store
    if isinstance(store, Store) and (ranks or store.group.size == options.group_size):
        group = store.group.subgroup(ranks or range(options.group_size))
        backend = Backend(group, timeout, None if ranks else store)
    else:
        group = join_through(options.store, options.group_rank, options.group_size, timeout.total_seconds())
        backend = Backend(group, timeout)
    backend.is_default = not ranks
    return backend


def _default_backend() -> object:
    world, cpu = dist.group.WORLD, torch.device("cpu")
    return world._get_backend(cpu) if cpu in world._device_types else None
