"""PyTorch's handle of an operation, and the threads that complete its future."""

import contextlib
import heapq
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from .. import _native
from .._errors import Error, make_error, restate
from .._process import MIN_SWEEP, log, wait_for
from ._errors import BackendError, translate

# A callback of a future may wait for another future, which the next thread then completes.
MAX_COMPLETERS = 4


class Control:
    """What the works of one backend share."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.is_aborted = False
        self.waited_for: set[Work] = set()
        # The collectives whose results have yet to be copied to their tensors, oldest first.
        self.unfinished: dict[Work, None] = {}

    def keep(self, work: "Work") -> None:
        """Keeps a collective for the next barrier to finish, even if the program drops it."""
        for earlier in list(self.unfinished):
            if not earlier.is_completed():
                break
        self.unfinished[work] = None

    def finisher(self) -> Callable[[], None] | None:
        """What finishes the collectives that have been posted so far, once a barrier has passed."""
        earlier = list(self.unfinished)

        def finish() -> None:
            for work in earlier:
                # Its failure is for those who wait for it.
                with contextlib.suppress(BackendError):
                    work.wait()

        return finish if earlier else None

    def abort(self) -> None:
        self.is_aborted = True
        for work in list(self.waited_for):
            work.fail(aborted())


def aborted() -> Error:
    return make_error("aborted", "the process group has been aborted")


class Work(dist.Work):
    """Some posted requests, and what is left to do once all have succeeded.

    Its timeout runs from the first wait, or from `get_future`. When that passes, the requests are cancelled.
    """

    _error: BackendError | None = None
    _future: Any = None
    _is_over = False
    _last: Any = None

    def __init__(
        self,
        control: Control,
        requests: Sequence[_native.Request],
        outputs: list[torch.Tensor],
        finish: Callable[[], None] | None = None,
        timeout: float | None = None,
    ) -> None:
        dist.Work.__init__(self)
        self._control, self._requests, self._outputs, self._finish = control, requests, outputs, finish
        self._timeout = timeout or control.timeout
        self._finishing = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` is the first to pass, the operation goes on."""
        if not self._is_over:
            seconds = timeout.total_seconds() if timeout else 0.0
            self._wait(seconds if seconds > 0 else self._timeout, is_final=seconds <= 0)
        if self._error is not None:
            raise self._error
        return True

    def _wait(self, seconds: float, is_final: bool) -> None:
        control = self._control
        control.waited_for.add(self)
        try:
            if control.is_aborted and not all(request.done() for request in self._requests):
                raise aborted()
            for request in self._requests:
                self._last = request.wait(seconds)
        except Error as error:
            if error.code == "timed-out" and not is_final and not all(request.done() for request in self._requests):
                raise translate(error, BackendError) from None
            return self.fail(error)
        finally:
            if self._future is None:
                control.waited_for.discard(self)
        with self._finishing:
            if not self._is_over:
                try:
                    if self._finish is not None:
                        self._finish()
                except Exception as error:  # noqa: BLE001
                    self._error = translate(error, BackendError)
                self._finish, self._is_over = None, True
                control.unfinished.pop(self, None)

    def fail(self, error: Error) -> None:
        """Ends it with `error`, unless it has ended, and gets its tensors back."""
        with self._finishing:
            if not self._is_over:
                self._error, self._finish, self._is_over = translate(error, BackendError), None, True
                self._control.unfinished.pop(self, None)
        for request in self._requests:
            request.cancel()

    def is_completed(self) -> bool:
        if not self._is_over and (self._control.is_aborted or all(request.done() for request in self._requests)):
            self._wait(0, is_final=True)
        return self._is_over

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        """There is no stream to wait for."""

    def _source_rank(self) -> int:
        self.wait()
        if not isinstance(self._last, _native.Envelope):
            raise BackendError("wireup: only a receive has a source rank")
        return self._last.source

    source_rank = _source_rank

    def get_future(self) -> Any:
        with self._finishing:
            if self._future is not None:
                return self._future
            # To C++, and so to DDP, a future has failed only if a callback has raised.
            self._ended = torch.futures.Future()
            self._future = future = self._ended.then(_unwrap)
        self._control.waited_for.add(self)
        self._completer = Completer.next()
        if not self.look():
            self._completer.expire(self, time.monotonic() + self._timeout)
        return future

    def look(self) -> bool:
        """Completes the future and says so, or else has the completer call this again."""
        is_ending = self._is_over or self._control.is_aborted
        if not (is_ending or all(request.watch(self._completer.bell, self.look) for request in self._requests)):
            return False
        self._wait(0, is_final=True)
        self._control.waited_for.discard(self)
        if (ended := self.__dict__.pop("_ended", None)) is not None:
            ended.set_result(self._error or self._outputs)
        return True

    def time_out(self) -> None:
        """The requests that this cancels bring `look` back."""
        try:
            for request in self._requests:
                request.wait(0)
        except Error as error:
            if error.code == "timed-out":
                restate(error, self._timeout)
            self.fail(error)


def _unwrap(ended: Any) -> Any:
    if isinstance(value := ended.value(), Exception):
        raise value
    return value


class Completer(threading.Thread):
    """Completes futures, and so runs their callbacks."""

    _all: ClassVar[dict[int, "Completer"]] = {}

    def __init__(self, depth: int) -> None:
        super().__init__(name=f"wireup-futures-{depth}", daemon=True)
        self.bell, self._depth = _native.Bell(), depth
        self._deadlines: list[tuple[float, int, weakref.ref[Work]]] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._sweep_at, self._awake_at = MIN_SWEEP, float("inf")

    @classmethod
    def next(cls) -> "Completer":
        """The one for a future that this thread asks for."""
        current = threading.current_thread()
        depth = (current._depth + 1) % MAX_COMPLETERS if isinstance(current, Completer) else 0
        if depth not in cls._all and cls._all.setdefault(depth, new := Completer(depth)) is new:
            new.start()
        return cls._all[depth]

    def expire(self, work: Work, deadline: float) -> None:
        entry = (deadline, next(self._numbers), weakref.ref(work))
        with self._lock:
            if len(self._deadlines) >= self._sweep_at:
                self._deadlines = sorted(kept for kept in self._deadlines if _is_pending(kept[2]()))
                self._sweep_at = max(MIN_SWEEP, 2 * len(self._deadlines))
            heapq.heappush(self._deadlines, entry)
            is_first = deadline < self._awake_at
        if is_first:
            self.bell.ring(lambda: None)

    def run(self) -> None:
        while True:
            self._turn()

    def _turn(self) -> None:
        due: list[Callable[[], object]] = []
        with self._lock:
            now = time.monotonic()
            while self._deadlines and self._deadlines[0][0] <= now:
                if (work := heapq.heappop(self._deadlines)[2]()) is not None:
                    due.append(work.time_out)
            self._awake_at = self._deadlines[0][0] if self._deadlines else float("inf")
        if not due:
            wait_for(self.bell, self._awake_at - now)
        for callback in due + self.bell.take():
            try:
                callback()
            except Exception:  # noqa: BLE001
                log.exception("a future could not be completed")


def _is_pending(work: Work | None) -> bool:
    return work is not None and not work._is_over


os.register_at_fork(after_in_child=Completer._all.clear)
