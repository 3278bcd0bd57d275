"""One-sided transfers, with no ranks and no root."""

import asyncio
import weakref
from collections.abc import Generator, Iterable
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack

from . import _native
from ._errors import Error
from ._native import Region, RemoteRegion
from ._process import EXIT_SECONDS, log, process
from ._types import Array

# An `await` looks after these pauses, and then keeps to the last.
FIRST_PAUSE, LAST_PAUSE = 50e-6, 2e-3


class AgentSettings(TypedDict, total=False):
    """What overrides the `WIREUP_` variables. Times are in seconds, and None leaves a setting alone."""

    name: str | None
    job: str | None
    secret: str | bytes | None
    encryption: bool | None
    transport: str | None
    interfaces: str | None
    listen_ports: str | None
    advertise: str | None
    shared_memory: bool | None
    timeout: float | None
    peer_timeout: float | None


class Block(NamedTuple):
    """One stretch of this agent's memory, and one of a remote agent's. A plain tuple will do. All are in bytes."""

    local: Region
    local_offset: int
    remote: RemoteRegion
    remote_offset: int
    size: int


class Notification(NamedTuple):
    """Word from another agent, which comes once its transfer has landed here, or has left this agent's memory."""

    sender: str
    data: bytes


class Transfer:
    """A posted transfer, which can be awaited. If it is dropped it goes on."""

    def __init__(self, native: _native.Transfer) -> None:
        self._native = native

    def wait(self, timeout: float | None = None) -> None:
        """Waits until every byte is in place. After a `Timeout` it goes on, and can be waited for again."""
        self._native.wait(timeout)

    def test(self) -> bool:
        """Whether it has succeeded yet. It raises if it has failed."""
        return self._native.test()

    def __await__(self) -> Generator[Any, None, None]:
        pause = FIRST_PAUSE
        while not self.test():
            yield from asyncio.sleep(pause).__await__()
            pause = min(2 * pause, LAST_PAUSE)


class Prepared:
    """A list of blocks that can be posted any number of times."""

    def __init__(self, native: _native.Prepared) -> None:
        self._native = native

    def post(self, notify: bytes | None = None) -> Transfer:
        """Starts the transfer, which waits for its connection. The remote agent gets `notify` once it has ended there.

        If a block is out of bounds or a key is revoked, it fails with the code "denied", and no byte is touched.
        """
        return Transfer(self._native.post(notify))


class Remote:
    """A connection to another agent. `regions` are those of its blobs, in order."""

    def __init__(self, native: _native.Remote, blob: bytes) -> None:
        self._native = native
        self.name, self.regions = _native.read_blob(blob)

    def add_regions(self, blob: bytes) -> list[RemoteRegion]:
        """Adds the regions of a later blob of the same agent's, and gives them."""
        name, regions = _native.read_blob(bytes(blob))
        if name != self.name:
            raise ValueError(f"the blob is of the agent {name!r}, and not of {self.name!r}")
        self.regions += regions
        return regions

    def prepare_read(self, blocks: Iterable[Block | tuple[Region, int, RemoteRegion, int, int]]) -> Prepared:
        """A transfer from the remote agent's memory into this one's."""
        return Prepared(self._native.prepare(False, blocks))

    def prepare_write(self, blocks: Iterable[Block | tuple[Region, int, RemoteRegion, int, int]]) -> Prepared:
        """A transfer from this agent's memory into the remote one's."""
        return Prepared(self._native.prepare(True, blocks))

    def notify(self, data: bytes) -> Transfer:
        """Posts a notification alone. It arrives after all that was posted before has ended there."""
        return self.prepare_write(()).post(data)

    def remove(self) -> None:
        """Ends the connection. Its transfers that have not ended fail with the code "cancelled"."""
        self._native.remove()


def _close_quietly(native: _native.Agent) -> None:
    try:
        native.close(EXIT_SECONDS)
    except Error as error:
        if error.code != "usage":  # as in a forked child
            log.warning("an agent did not close cleanly: %s", error)


class Agent:
    """One party to one-sided transfers. Its thread serves the others' reads and writes.

    It is closed when it is dropped, or when the interpreter exits.
    """

    def __init__(self, **settings: Unpack[AgentSettings]) -> None:
        self._native = _native.Agent(dict(settings), process().warnings)
        self.name = self._native.name()
        weakref.finalize(self, _close_quietly, self._native)

    def register(self, array: Array, access: Literal["local", "read", "write", "read-write"] = "local") -> Region:
        """Registers a writable, contiguous array for as long as the result lives. `access` is what others may do."""
        return self._native.register(array, access)

    def export(self, *regions: Region) -> bytes:
        """The blob with which another agent reaches this one and these regions. Keep it as you would a password."""
        return self._native.export(regions)

    def add_remote(self, blob: bytes) -> Remote:
        """Begins to connect to the agent that exported `blob`, and waits for nothing."""
        return Remote(self._native.add_remote(blob := bytes(blob)), blob)

    def notification(self, timeout: float | None = None) -> Notification | None:
        """The next notification, or None once the timeout has passed."""
        got = self._native.notification(timeout)
        return None if got is None else Notification(*got)

    def close(self, timeout: float | None = None) -> None:
        """Waits for the transfers that it has posted, fails those of others, and takes leave."""
        self._native.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None
    ) -> None:
        try:
            self.close(None if error is None else 0)
        except Error:
            if error is None:
                raise
