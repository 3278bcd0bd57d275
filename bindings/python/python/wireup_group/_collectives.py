"""The collectives of a group."""

from collections.abc import Sequence

from . import _native
from ._errors import Error
from ._native import Group as NativeGroup
from ._request import Request
from ._types import Array, Reduction


class Collectives:
    """All ranks call the same collectives in the same order. If they differ, they get the code "conflict".

    `broadcast_bytes` can return before a mismatch is known, and that rank then gets it from a later collective.

    Blocks lie one after the other in order of rank, and `counts` are their lengths in items. If one rank gives counts,
    all must. A collective on arrays that times out or is interrupted fails the group's further collectives.
    """

    _barrier: _native.Request | None
    _native: _native.Group

    def _move_on(self) -> NativeGroup:
        """The group, for any other collective than `barrier`, which then no longer takes up an interrupted one."""
        self._barrier = None
        return self._native

    def barrier(self, *, timeout: float | None = None) -> None:
        """Waits until every rank has called it.

        After a `Timeout` or Ctrl-C the next call waits for the same one, unless another collective comes between.
        """
        request, self._barrier = self._barrier or self._native.post_barrier(), None
        try:
            request.wait(timeout)
        except BaseException as error:
            if not isinstance(error, Error) or error.code == "timed-out":
                self._barrier = request
            raise

    def post_barrier(self) -> Request[None]:
        """The posted form of `barrier`."""
        return Request(self._move_on().post_barrier())

    def allreduce(
        self, data: Array, op: Reduction = "sum", *, out: Array | None = None, timeout: float | None = None
    ) -> None:
        """Gives every rank the reduction of all ranks' `data`, with the same bits: in `out`, or else in `data`."""
        self._move_on().collective("allreduce", data, out, op, 0, None, None, False, timeout)

    def post_allreduce(self, data: Array, op: Reduction = "sum", *, out: Array | None = None) -> Request[None]:
        """The posted form of `allreduce`."""
        return Request(self._move_on().collective("allreduce", data, out, op, 0, None, None, True, None))

    def reduce(
        self, data: Array, root: int, op: Reduction = "sum", *, out: Array | None = None, timeout: float | None = None
    ) -> None:
        """Like `allreduce`, but only `root` gets the result."""
        self._move_on().collective("reduce", data, out, op, root, None, None, False, timeout)

    def post_reduce(self, data: Array, root: int, op: Reduction = "sum", *, out: Array | None = None) -> Request[None]:
        """The posted form of `reduce`."""
        return Request(self._move_on().collective("reduce", data, out, op, root, None, None, True, None))

    def reduce_scatter(
        self,
        data: Array,
        out: Array,
        op: Reduction = "sum",
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Reduces all ranks' `data`, and puts this rank's block of the result in `out`."""
        self._move_on().collective("reduce_scatter", data, out, op, 0, counts, None, False, timeout)

    def post_reduce_scatter(
        self, data: Array, out: Array, op: Reduction = "sum", *, counts: Sequence[int] | None = None
    ) -> Request[None]:
        """The posted form of `reduce_scatter`."""
        return Request(self._move_on().collective("reduce_scatter", data, out, op, 0, counts, None, True, None))

    def allgather(
        self, data: Array, out: Array, *, counts: Sequence[int] | None = None, timeout: float | None = None
    ) -> None:
        """Fills `out` with every rank's `data`."""
        self._move_on().collective("allgather", data, out, None, 0, counts, None, False, timeout)

    def post_allgather(self, data: Array, out: Array, *, counts: Sequence[int] | None = None) -> Request[None]:
        """The posted form of `allgather`."""
        return Request(self._move_on().collective("allgather", data, out, None, 0, counts, None, True, None))

    def broadcast(self, data: Array, root: int, *, timeout: float | None = None) -> None:
        """Fills every rank's `data` with that of `root`."""
        self._move_on().collective("broadcast", data, None, None, root, None, None, False, timeout)

    def post_broadcast(self, data: Array, root: int) -> Request[None]:
        """The posted form of `broadcast`."""
        return Request(self._move_on().collective("broadcast", data, None, None, root, None, None, True, None))

    def gather(
        self,
        data: Array,
        out: Array | None,
        root: int,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fills the root's `out` with every rank's `data`. The others give None for it."""
        self._move_on().collective("gather", data, out, None, root, counts, None, False, timeout)

    def post_gather(
        self, data: Array, out: Array | None, root: int, *, counts: Sequence[int] | None = None
    ) -> Request[None]:
        """The posted form of `gather`."""
        return Request(self._move_on().collective("gather", data, out, None, root, counts, None, True, None))

    def scatter(
        self,
        data: Array | None,
        out: Array,
        root: int,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fills every rank's `out` with its block of the root's `data`. The others give None for that."""
        self._move_on().collective("scatter", data, out, None, root, counts, None, False, timeout)

    def post_scatter(
        self, data: Array | None, out: Array, root: int, *, counts: Sequence[int] | None = None
    ) -> Request[None]:
        """The posted form of `scatter`."""
        return Request(self._move_on().collective("scatter", data, out, None, root, counts, None, True, None))

    def alltoall(
        self,
        data: Array,
        out: Array,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends each rank its block of `data`, and fills `out` with a block from each."""
        self._move_on().collective("alltoall", data, out, None, 0, send_counts, recv_counts, False, timeout)

    def post_alltoall(
        self,
        data: Array,
        out: Array,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> Request[None]:
        """The posted form of `alltoall`."""
        return Request(self._move_on().collective("alltoall", data, out, None, 0, send_counts, recv_counts, True, None))

    def broadcast_bytes(self, data: Array, root: int, *, timeout: float | None = None) -> bytes:
        """Gives every rank a copy of the root's `data`, whose length the others need not know. Theirs is ignored."""
        result: bytes = self._move_on().broadcast_bytes(data, root, False, timeout)
        return result

    def post_broadcast_bytes(self, data: Array, root: int) -> Request[bytes]:
        """The posted form of `broadcast_bytes`."""
        return Request(self._move_on().broadcast_bytes(data, root, True, None))

    def allgather_bytes(self, data: Array, *, timeout: float | None = None) -> list[bytes]:
        """Gives a copy of every rank's `data`. The lengths may differ, and need not be known."""
        result: list[bytes] = self._move_on().allgather_bytes(data, False, timeout)
        return result

    def post_allgather_bytes(self, data: Array) -> Request[list[bytes]]:
        """The posted form of `allgather_bytes`."""
        return Request(self._move_on().allgather_bytes(data, True, None))
