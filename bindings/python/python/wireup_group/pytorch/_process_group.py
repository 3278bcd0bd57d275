"""The process group round a backend.

PyTorch's own wraps a Python backend's work in one that can only be waited for: it never says that it has completed, nor
whom it has received from. This one makes the same calls, and hands out the work itself.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._errors import Error
from ._backend import REDUCTIONS, Backend, posted, seconds
from ._errors import BackendError, refuse_device, translate
from ._work import Work

_is_profiling = torch.autograd._profiler_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def _dispatched(name: str) -> Callable[..., Any]:
    """Goes through PyTorch's dispatcher, which serves profilers, hooks and subclasses of Tensor."""
    call = getattr(dist.ProcessGroup, name)

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        first = arguments[0] if arguments else None
        while isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, Tensor) and not (first.is_cpu or first.is_meta):
            raise refuse_device(first.device)
        works: list[Work] = []
        outer, posted.works = posted.works, works
        try:
            wrapped = call(self, *arguments, **keywords)
        finally:
            posted.works = outer
        if outer is not None:
            outer += works
        return works[0] if len(works) == 1 else wrapped

    # By this name pybind11 knows that the override is calling its base, and does not call it again.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


_dispatch_allreduce = _dispatched("allreduce")


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        self._has_observers = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return "wireup"

    def register_pre_hook(self, hook_id: int, hook: Callable[..., None]) -> None:
        self._has_observers = True
        super().register_pre_hook(hook_id, hook)

    def register_post_hook(self, hook_id: int, hook: Callable[..., None]) -> None:
        self._has_observers = True
        super().register_post_hook(hook_id, hook)

    def allreduce(self, tensors: Any = None, opts: Any = None, *rest: Any, **keywords: Any) -> Any:
        """The dispatcher takes longer than a small all-reduce, so it is left out while it would do nothing."""
        if (
            type(opts) is c10d.AllreduceOptions
            and type(tensors) is list
            and len(tensors) == 1
            and type(tensor := tensors[0]) is Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not (tensor.is_complex() or tensor.is_neg())
            and not (self._has_observers or _is_profiling() or _count_dispatch_modes())
            and (reduction := REDUCTIONS.get(hash(opts.reduceOp))) is not None
        ):
            backend = self._backend
            try:
                request = backend.group.collective("allreduce", tensor, None, reduction, 0, None, None, True, None)
            except (Error, TypeError, ValueError, BufferError) as error:
                raise translate(error, BackendError) from None
            return Work(backend.control, [request], tensors, None, seconds(opts))
        given = [argument for argument in (tensors, opts) if argument is not None]
        return _dispatch_allreduce(self, *given, *rest, **keywords)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        """PyTorch has no way from here to a Python backend."""
        return self._backend.gather_single(output, input, opts or c10d.GatherOptions())

    gather_into_tensor = gather_single

    all_gather_single = _dispatched("all_gather_single")
    all_gather_single_coalesced = _dispatched("all_gather_single_coalesced")
    all_to_all_single = _dispatched("all_to_all_single")
    allgather = _dispatched("allgather")
    allgather_coalesced = _dispatched("allgather_coalesced")
    allreduce_coalesced = _dispatched("allreduce_coalesced")
    alltoall = _dispatched("alltoall")
    barrier = _dispatched("barrier")
    broadcast = _dispatched("broadcast")
    gather = _dispatched("gather")
    recv = _dispatched("recv")
    recv_anysource = _dispatched("recv_anysource")
    reduce = _dispatched("reduce")
    reduce_scatter = _dispatched("reduce_scatter")
    reduce_scatter_single = _dispatched("reduce_scatter_single")
    reduce_scatter_single_coalesced = _dispatched("reduce_scatter_single_coalesced")
    scatter = _dispatched("scatter")
    send = _dispatched("send")
