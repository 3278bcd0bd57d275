"""Operations that are waited for later, by a thread or by asyncio."""

import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_bells: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _native.Bell]" = weakref.WeakKeyDictionary()


class Request(Generic[T]):
    """An operation under way. It moves on by itself, and has its arrays until it has ended.

    If the request is dropped, a send or a collective still goes on, and a receive is withdrawn. Awaiting it is the
    asyncio form of the operation. Cancelling that await cancels the operation, unless it is shielded.
    """

    __module__ = "wireup_group"
    __slots__ = ("_convert", "_native")

    def __init__(self, native: _native.Request, convert: Callable[[Any], T] | None = None) -> None:
        self._native, self._convert = native, convert

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result, or raises the failure. After a `Timeout` or Ctrl-C the operation is still posted."""
        result: T = self._native.wait(timeout)
        return result if self._convert is None else self._convert(result)

    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._native.done()

    def cancel(self) -> bool:
        """Ends it now, even if a peer is frozen, and lets go of its arrays. False if it had ended, as `wait` says how.

        A cancelled send is never received, and the message of a cancelled receive is left for the next. A cancelled
        collective on arrays fails the group's further collectives, on every rank. Other collectives go on.
        """
        return self._native.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        loop = asyncio.get_running_loop()
        if (bell := _bells.get(loop)) is None:
            bell = _bells[loop] = _native.Bell()
            loop.add_reader(bell.fileno(), _wake, bell)
        try:
            while not self._native.watch(bell, woken := loop.create_future()):
                yield from woken
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.wait()


def _wake(bell: _native.Bell) -> None:
    for future in bell.take():
        if not future.done():
            future.set_result(None)
