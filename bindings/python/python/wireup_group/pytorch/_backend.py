"""PyTorch's collectives and messages on a group. Every call posts, and returns at once."""

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _native
from .._errors import Error
from .._process import close_quietly, discard, log, process
from . import _sparse
from ._errors import BackendError, translate
from ._store import Store
from ._tensors import Copies, joined, readable
from ._work import Control, Work

P = ParamSpec("P")

_NAMES = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max", "AVG": "average"}
_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
# The hash of an operation is its number, and the quickest way to that.
REDUCTIONS = {hash(c10d.ReduceOp(getattr(c10d.ReduceOp, name))): ours for name, ours in _NAMES.items()}
# After an abort, so that the news of it can leave.
ABORT_SECONDS = 1.0


class _Posted(threading.local):
    works: list[Work] | None = None


posted = _Posted()
"""While `works` is a list, this thread's new works are added to it."""

# C++ holds a backend without holding its Python half.
_open: set["Backend"] = set()


def _posts(method: Callable[Concatenate["Backend", P], Work]) -> Callable[Concatenate["Backend", P], Work]:
    @functools.wraps(method)
    def post(self: "Backend", /, *arguments: P.args, **keywords: P.kwargs) -> Work:
        try:
            work = method(self, *arguments, **keywords)
        except (Error, TypeError, ValueError, OverflowError, BufferError) as error:
            raise translate(error, BackendError) from None
        if posted.works is not None:
            posted.works.append(work)
        return work

    return post


def seconds(opts: Any) -> float | None:
    """The timeout of one call, if it has one."""
    timeout: float = opts.timeout.total_seconds()
    return timeout if timeout > 0 else None


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"a call takes one tensor for each rank, not {len(items)}")
    return items[0]


def _reduction(op: Any, tensor: Tensor) -> tuple[str, Tensor]:
    """wireup's name for `op`, and what this rank brings to it."""
    if (name := REDUCTIONS.get(hash(op))) is not None:
        return name, tensor
    if op == c10d.ReduceOp.PREMUL_SUM:
        return "sum", (tensor * op.factor).to(tensor.dtype)
    raise ValueError(f"there is no reduction {op.op}")


class Backend(c10d.Backend):
    """One process group."""

    def __init__(self, group: _native.Group, timeout: timedelta, store: Store | None = None) -> None:
        """A `store` has the job's whole group, and is closed with this backend."""
        super().__init__(group.rank, group.size)
        self.group, self.control = group, Control(timeout.total_seconds())
        self.is_default = False
        self._rank, self._size, self._store = group.rank, group.size, store
        self._options = c10d.Backend.Options("wireup", timeout)
        process().adopt(group)
        _open.add(self)

    # PyTorch's own versions of these call themselves without end.
    supports_coalescing = property(lambda self: False)
    supports_reconfigure = property(lambda self: False)
    supports_shrinking = property(lambda self: True)
    supports_splitting = property(lambda self: False)
    supports_time_estimate = property(lambda self: False)
    supports_window = property(lambda self: False)
    options = property(lambda self: self._options)

    def getBackendName(self) -> str:
        return "wireup"

    def set_timeout(self, timeout: timedelta) -> None:
        self.control.timeout, self._options._timeout = timeout.total_seconds(), timeout

    def _post(
        self,
        name: str,
        data: Tensor | None,
        out: Tensor | None,
        reduction: str | None = None,
        root: int = 0,
        counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
    ) -> _native.Request:
        request: _native.Request = self.group.collective(
            name, data, out, reduction, root, counts, receive_counts, True, None
        )
        return request

    def _work(
        self, requests: list[_native.Request], outputs: list[Tensor], finish: Copies | Callable[[], None], opts: Any
    ) -> Work:
        """Of a collective. An empty `Copies` leaves nothing to finish."""
        work = Work(self.control, requests, outputs, finish or None, seconds(opts))
        if finish:
            self.control.keep(work)
        return work

    def _counts(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self._size:
            raise ValueError(f"the list has {len(tensors)} tensors, and the group has {self._size} ranks")
        return [tensor.numel() for tensor in tensors]

    def _allreduce(self, tensor: Tensor, op: Any, copies: Copies) -> _native.Request:
        memory = copies.updated(tensor)
        reduction, data = _reduction(op, memory)
        return self._post("allreduce", data, None if data is memory else memory, reduction)

    @_posts
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, copies = _only(tensors), Copies()
        if not tensor.is_sparse:
            return self._work([self._allreduce(tensor, opts.reduceOp, copies)], tensors, copies, opts)
        if (divisor := {"sum": 1, "average": self._size}.get(REDUCTIONS.get(hash(opts.reduceOp), ""))) is None:
            raise ValueError("sparse tensors can only be summed or averaged")
        request = self.group.allgather_bytes(readable(_sparse.pack(tensor)), True, None)
        return self._work([request], tensors, lambda: _sparse.add_up(request.wait(), tensor, divisor), opts)

    allreduce_sparse = allreduce

    @_posts
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        copies = Copies()
        if not tensors:
            raise ValueError("the list of tensors is empty")
        reduction, data = _reduction(opts.reduceOp, joined(tensors, tensors[0]))
        copies.extend(zip(tensors, data.split([tensor.numel() for tensor in tensors]), strict=True))
        return self._work([self._post("allreduce", data, None, reduction)], tensors, copies, opts)

    @_posts
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, copies, root = _only(tensors), Copies(), opts.rootRank
        memory = copies.updated(tensor) if root == self._rank else readable(tensor)
        reduction, data = _reduction(opts.reduceOp, memory)
        request = self._post("reduce", data, None if data is memory else memory, reduction, root)
        return self._work([request], tensors, copies, opts)

    @_posts
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        tensor, copies, root = _only(tensors), Copies(), opts.rootRank
        memory = readable(tensor) if root == self._rank else copies.written(tensor)
        return self._work([self._post("broadcast", memory, None, root=root)], tensors, copies, opts)

    def _allgather(self, outputs: Sequence[Tensor], tensor: Tensor, copies: Copies) -> _native.Request:
        counts = self._counts(outputs)
        return self._post("allgather", readable(tensor), copies.blocks(outputs, tensor), counts=counts)

    @_posts
    def allgather(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any) -> Work:
        outputs, copies = _only(output_tensors), Copies()
        return self._work([self._allgather(outputs, _only(input_tensors), copies)], outputs, copies, opts)

    @_posts
    def allgather_coalesced(self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any) -> Work:
        """There is one list of outputs for each rank."""
        if len(output_lists) != self._size or any(len(outputs) != len(input_list) for outputs in output_lists):
            raise ValueError(f"there must be {self._size} lists of outputs, each of {len(input_list)} tensors")
        outputs, copies = [tensor for of_rank in output_lists for tensor in of_rank], Copies()
        request = self._post("allgather", joined(input_list, input_list[0]), copies.blocks(outputs, input_list[0]))
        return self._work([request], outputs, copies, opts)

    @_posts
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        copies = Copies()
        pairs = [(readable(tensor), copies.written(output)) for output, tensor in zip(outputs, inputs, strict=True)]
        return self._work([self._post("allgather", *pair) for pair in pairs], outputs, copies, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_posts
    def gather(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any) -> Work:
        tensor, copies, root = _only(input_tensors), Copies(), opts.rootRank
        outputs = _only(output_tensors) if root == self._rank else []
        counts = self._counts(outputs) if root == self._rank else []
        out = copies.blocks(outputs, tensor) if outputs else None
        return self._work([self._post("gather", readable(tensor), out, None, root, counts)], outputs, copies, opts)

    @_posts
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        copies, root = Copies(), opts.rootRank
        out = copies.written(output) if root == self._rank else None
        return self._work([self._post("gather", readable(input), out, None, root)], [output], copies, opts)

    @_posts
    def scatter(self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any) -> Work:
        tensor, copies, root = _only(output_tensors), Copies(), opts.rootRank
        inputs = _only(input_tensors) if root == self._rank else []
        counts = self._counts(inputs) if root == self._rank else []
        request = self._post(
            "scatter", joined(inputs, tensor) if inputs else None, copies.written(tensor), None, root, counts
        )
        return self._work([request], output_tensors, copies, opts)

    @_posts
    def reduce_scatter(self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any) -> Work:
        tensor, inputs, copies = _only(output_tensors), _only(input_tensors), Copies()
        counts = self._counts(inputs)
        reduction, data = _reduction(opts.reduceOp, joined(inputs, tensor))
        request = self._post("reduce_scatter", data, copies.written(tensor), reduction, counts=counts)
        return self._work([request], output_tensors, copies, opts)

    @_posts
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        copies, requests = Copies(), []
        for output, tensor in zip(outputs, inputs, strict=True):
            reduction, data = _reduction(opts.reduceOp, readable(tensor))
            requests.append(self._post("reduce_scatter", data, copies.written(output), reduction))
        return self._work(requests, outputs, copies, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_posts
    def alltoall(self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any) -> Work:
        copies, counts, receive_counts = Copies(), self._counts(input_tensors), self._counts(output_tensors)
        data, out = joined(input_tensors, input_tensors[0]), copies.blocks(output_tensors, input_tensors[0])
        request = self._post("alltoall", data, out, None, 0, counts, receive_counts)
        return self._work([request], output_tensors, copies, opts)

    @_posts
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: list[int], input_split_sizes: list[int], opts: Any
    ) -> Work:
        # Always with counts, since a rank that gives no sizes may meet one that does.
        counts, receive_counts = self._split(input, input_split_sizes), self._split(output, output_split_sizes)
        copies = Copies()
        request = self._post("alltoall", readable(input), copies.written(output), None, 0, counts, receive_counts)
        return self._work([request], [output], copies, opts)

    def _split(self, tensor: Tensor, sizes: list[int]) -> list[int]:
        rows = tensor.shape[0] if tensor.dim() else 1
        shares = sizes or [rows // self._size] * self._size
        if len(shares) != self._size or sum(shares) != rows or min(shares) < 0:
            raise ValueError(
                f"{rows} rows cannot be split among {self._size} ranks {f'as {sizes}' if sizes else 'evenly'}"
            )
        row = tensor.numel() // max(rows, 1)
        return [share * row for share in shares]

    @_posts
    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        request = self.group.send(readable(_only(tensors)), dstRank, tag % 2**64, b"", True, None)
        return Work(self.control, [request], tensors)

    @_posts
    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Work:
        copies = Copies()
        # A shorter message leaves the rest as it was.
        request = self.group.recv_into(copies.updated(_only(tensors)), srcRank, tag % 2**64, True, None)
        return Work(self.control, [request], tensors, copies or None)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    @_posts
    def barrier(self, opts: Any) -> Work:
        return Work(self.control, [self.group.post_barrier()], [], self.control.finisher(), seconds(opts))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every rank that waits names all the ranks that are late."""
        finish = self.control.finisher()
        try:
            self.group.roll_call(seconds(opts) or self.control.timeout)
        except Error as error:
            raise translate(error, BackendError) from None
        if finish is not None:
            finish()

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None) -> "Backend":
        """In the default group the survivors agree on who is left. Any other gives way to a sub-group."""
        timeout, store = timedelta(seconds=self.control.timeout), self._store
        remaining = sorted(set(range(self._size)) - set(ranks_to_exclude))
        if shrink_flags & torch.distributed.distributed_c10d.SHRINK_ABORT:
            self.control.abort()
        try:
            if not self.is_default:
                return Backend(self.group.subgroup(remaining), timeout)
            group = (self.group if store is None else store.group).shrink(ranks_to_exclude, self.control.timeout)
            if lost := [rank for rank in remaining if group.rank_of_previous(rank) is None]:
                log.warning("shrink_group has also left out ranks %s, which are gone", lost)
            discard(self.group)
            if store is not None:
                store.move_to(group)
                group = group.subgroup(range(group.size))
        except Error as error:
            raise translate(error, BackendError) from None
        successor = Backend(group, timeout, store)
        successor.is_default, self._store = True, None
        return successor

    def shutdown(self) -> None:
        self._close(self.control.timeout)

    def abort(self) -> None:
        """Ends this rank's operations. If this is the default group, it fails the whole job."""
        if self.is_default:
            self.group.abort("the process group was aborted")
        self.control.abort()
        self._close(ABORT_SECONDS)

    def _close(self, timeout: float) -> None:
        close_quietly(self.group, timeout)
        _open.discard(self)
        self.control.unfinished.clear()
        if self._store is not None:
            self._store.close()
