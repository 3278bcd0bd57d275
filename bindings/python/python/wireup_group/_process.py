"""What a process has once: its warnings, and what becomes of its groups when it raises, exits or forks."""

import atexit
import contextlib
import logging
import os
import select
import sys
import threading
from collections.abc import Callable
from types import TracebackType

from . import _native
from ._errors import Error

log = logging.getLogger("wireup")

# A rank that is on its way out does not wait for the whole of WIREUP_TIMEOUT.
EXIT_SECONDS = 30.0
# The least length at which a table is cleared of what has ended.
MIN_SWEEP = 16


def wait_for(bell: _native.Bell, timeout: float | None = None) -> None:
    """Returns once `bell` has items, or after `timeout`."""
    poll = select.poll()
    poll.register(bell, select.POLLIN)
    poll.poll(None if timeout is None else min(max(timeout, 0), 3600) * 1000)


def abort(group: _native.Group, exception: BaseException) -> None:
    """Makes `exception` the failure of the whole job, unless it is an ordinary exit."""
    if not (isinstance(exception, SystemExit) and exception.code in (None, 0)):
        try:
            text = str(exception)[:500]
        except Exception:  # noqa: BLE001
            text = ""
        reason = f"{type(exception).__name__}: {text}".removesuffix(": ")
        group.abort(reason.encode(errors="replace").decode())


def close_quietly(group: _native.Group, timeout: float | None) -> None:
    """Closes it. A failure is logged, unless it is only that of the whole group, which its operations have raised."""
    has_failed = group.is_closed() or group.failure(None) is not None
    try:
        group.post_close(timeout).wait()
    except Error as error:
        if not has_failed:
            log.warning("rank %d did not close cleanly: %s", group.rank, error)


def discard(group: _native.Group) -> None:
    """Closes a group whose generation has ended, and which has nothing left to report."""
    with contextlib.suppress(Error):
        group.post_close(0).wait()


class Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.warnings = _native.Bell()
        self.before_exit: list[Callable[[], None]] = []
        self._groups: dict[_native.Group, None] = {}
        self._sweep_at = MIN_SWEEP
        self._logging = threading.Lock()
        threading.Thread(target=self._log_for_ever, name="wireup-warnings", daemon=True).start()
        self._excepthook, sys.excepthook = sys.excepthook, self._handle_uncaught
        atexit.register(self._exit)
        if (workers := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
            # Before Python 3.12.4, a forked worker runs these but no exit handlers.
            workers.Finalize(None, lambda: self._exit(sys.exception()), exitpriority=0)

    def adopt(self, group: _native.Group) -> None:
        """Has `group` closed at exit, if it is still open then."""
        if len(self._groups) >= self._sweep_at:
            for closed in [other for other in list(self._groups) if other.is_closed()]:
                self._groups.pop(closed, None)
            self._sweep_at = max(MIN_SWEEP, 2 * len(self._groups))
        self._groups[group] = None

    def _log_for_ever(self) -> None:
        while True:
            wait_for(self.warnings)
            self._log()

    def _log(self) -> None:
        with self._logging:
            for text in self.warnings.take():
                log.warning("%s", text)

    def _abort(self, exception: BaseException | None) -> None:
        # At a prompt, the session goes on.
        if exception is not None and not hasattr(sys, "ps1") and not sys.flags.inspect:
            for group in list(self._groups):
                abort(group, exception)

    def _handle_uncaught(self, kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        # The traceback comes first, because a launcher may end this rank as soon as another has failed.
        try:
            self._excepthook(kind, error, stack)
        finally:
            self._abort(error)

    def _exit(self, exception: BaseException | None = None) -> None:
        if self.pid != os.getpid():
            return
        # The interpreter records an uncaught exception also when the program has replaced the hook.
        self._abort(exception or getattr(sys, "last_value", None))
        while self.before_exit:
            self.before_exit.pop()()
        while self._groups:
            close_quietly(self._groups.popitem()[0], EXIT_SECONDS)
        self._log()


_process: Process | None = None
_starting = threading.Lock()


def process() -> Process:
    """It is made by the first join, so that importing the package changes nothing."""
    global _process
    with _starting:
        _process = _process or Process()
        return _process


def _forget() -> None:
    global _process, _starting
    _process, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
