"""The group. Each operation has a blocking form, and a posted one that can also be awaited."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

from . import _native
from ._collectives import Collectives
from ._errors import Error
from ._messages import Messages
from ._process import EXIT_SECONDS, abort, close_quietly, discard, process
from ._request import Request
from ._types import Event, Member


class Group(Messages, Collectives):
    """One rank's view of a job, or of a part of one. Any number of threads may use it at once.

    Every blocking call releases the GIL, answers Ctrl-C, and takes a `timeout` in seconds. When it returns or raises,
    nothing refers to its arrays any more.

    Leaving a `with` block closes the group. If an exception leaves the block of the group that `join` gave, it first
    aborts the job with that exception, so that the other ranks name this one.
    """

    __module__ = "wireup_group"

    def __init__(self, native: _native.Group, *, is_first: bool = False) -> None:
        self._native, self._is_first, self._barrier = native, is_first, None
        process().adopt(native)

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._native.rank

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._native.size

    @property
    def local_rank(self) -> int:
        """This rank's place among those on its host."""
        return self._native.facts()[0]

    @property
    def local_size(self) -> int:
        """How many ranks are on this host."""
        return self._native.facts()[1]

    @property
    def launcher(self) -> str | None:
        """The launcher that the settings came from, for people."""
        return self._native.facts()[2]

    @property
    def transport(self) -> str:
        """What carries messages over the network: "tcp", "verbs" or "ucx"."""
        return self._native.facts()[3]

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or belongs to the process that this one was forked from."""
        return self._native.is_closed()

    def member(self, rank: int) -> Member:
        """Where `rank` runs."""
        if (member := self._native.member(rank)) is None:
            raise IndexError(f"there is no rank {rank} in a group of {self.size}")
        return Member(*member)

    def failure(self) -> Error | None:
        """Why the whole group has failed, if it has."""
        return self._native.failure(None)

    def peer_error(self, rank: int) -> Error | None:
        """Why `rank` can no longer be reached, if it has failed or left."""
        return self._native.failure(rank)

    def wait_event(self, timeout: float | None = None) -> Event | None:
        """The next event, if there is one within `timeout`. The latest 1,024 are kept."""
        fields = self._native.wait_event(timeout)
        return None if fields is None else Event(**fields)

    def connect(self, to: int | None = None, *, timeout: float | None = None) -> None:
        """Proves the links to one rank, or to all. Without this, they are made when first needed."""
        self._native.connect(to, False, timeout)

    def post_connect(self, to: int | None = None) -> Request[None]:
        """The posted form of `connect`."""
        return Request(self._native.connect(to, True, None))

    def split(self, colour: int | None, key: int = 0, *, timeout: float | None = None) -> "Group | None":
        """A collective: the ranks that give one `colour` get a group, in order of key and then rank. None gets none."""
        native = self._move_on().split(colour, key, timeout)
        return None if native is None else Group(native)

    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """The group of `ranks`, in that order. Only those call it, and it waits for nobody."""
        return Group(self._native.subgroup(ranks))

    @property
    def generation(self) -> int:
        """How many generations came before this group's."""
        return self._native.generation

    @property
    def waiting(self) -> int:
        """How many processes wait to be admitted. Members hear of them at different moments, so `agree` on it."""
        return self._native.waiting()

    def agree(self, ok: bool, *, timeout: float | None = None) -> bool:
        """Whether every member says `ok`. All that survive get the same answer, whoever dies meanwhile.

        Like `shrink` and `grow`, it needs the job's whole group, and the policy "recover".
        """
        return self._native.agree(bool(ok), timeout)

    def shrink(self, without: Sequence[int] = (), *, timeout: float | None = None) -> "Group":
        """The next generation, of the members that remain, in their order. This group is closed, and its parts end."""
        return self._succeed(self._native.shrink(without, timeout))

    def grow(self, *, timeout: float | None = None) -> "Group":
        """Like `shrink`, and admits those who are `waiting`. They get the highest ranks, and their `join` returns."""
        return self._succeed(self._native.grow(timeout))

    def _succeed(self, native: _native.Group) -> "Group":
        successor = Group(native, is_first=True)
        discard(self._native)
        return successor

    def previous_rank(self, rank: int) -> int | None:
        """The rank that a member had in the generation before. A newcomer had none."""
        return self._native.previous_rank(rank)

    def rank_of_previous(self, previous: int) -> int | None:
        """What has become of a rank of the generation before: its rank here, unless it is gone."""
        return self._native.rank_of_previous(previous)

    def abort(self, reason: str) -> None:
        """Fails the whole job, on every rank, with the code "aborted" and this reason."""
        self._native.abort(reason)

    def close(self, *, timeout: float | None = None) -> None:
        """Delivers what has been sent, and leaves. The job closes with the last of its groups."""
        self.post_close(timeout=timeout).wait()

    def post_close(self, *, timeout: float | None = None) -> Request[None]:
        """The posted form of `close`."""
        return Request(self._native.post_close(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        if error is None:
            return self.close()
        if self._is_first:
            abort(self._native, error)
        close_quietly(self._native, EXIT_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        import asyncio

        if error is None:
            await self.post_close()
        else:
            await asyncio.to_thread(self.__exit__, kind, error, stack)

    def __repr__(self) -> str:
        return f"<Group rank={self.rank} size={self.size}{' closed' if self.closed else ''}>"
