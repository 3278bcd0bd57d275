"""Carries a store's questions up a tree to rank 0, and its answers down.

A rank's parent is its number without the lowest set bit. Such pairs already have a link, and no rank has more than
log2(size) children. When a parent goes, its children put their open questions to the next ancestor.
"""

import contextlib
import itertools
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from .. import _native
from .._errors import Error, make_error
from .._process import EXIT_SECONDS, close_quietly, wait_for
from ._table import Table, Ticket

QUESTION, ANSWER, NEVER_SENT = range(3)
TICKET, LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")
# How long rank 0 may take to confirm a timeout.
GRACE_SECONDS = 5.0
# How long a rank that is leaving goes on serving its children, who may be only a moment behind.
LINGER_SECONDS = 2.0
# How many of a rank's answers rank 0 keeps, for questions that come again by another way.
KEPT_ANSWERS = 16


def pack(items: list[bytes]) -> bytes:
    return b"".join(part for item in items for part in (LENGTH.pack(len(item)), item))


def unpack(data: bytes | memoryview) -> list[bytes]:
    items, at = [], 0
    while at + LENGTH.size <= len(data):
        start = at + LENGTH.size
        at = start + LENGTH.unpack_from(data, at)[0]
        items.append(bytes(data[start:at]))
    return items


class Reply:
    """Where a thread of this rank waits for its answer."""

    def __init__(self) -> None:
        self.given = threading.Event()
        self.answer: list[bytes] | Error = []

    def give(self, answer: list[bytes] | Error) -> None:
        self.answer = answer
        self.given.set()


class Relay:
    """All of its state is its thread's. The others reach it through the bell."""

    def __init__(self, group: _native.Group, table: Table) -> None:
        self.group, self.table = group, table
        self._bell, self._numbers = _native.Bell(), itertools.count()
        self._parent = group.rank & (group.rank - 1)
        self._open: dict[Ticket, tuple[int | Reply, bytes | memoryview]] = {}
        self._answered: dict[int, OrderedDict[int, bytes]] = {}
        self._failure: Error | None = None
        self._ending = threading.Lock()
        self._bell.ring(self._listen)
        threading.Thread(target=self._run, name="wireup-store", daemon=True).start()

    def ask(self, question: list[bytes], timeout: float | None) -> list[bytes]:
        number, reply = self._submit(question)
        try:
            reply.given.wait(timeout)
        finally:
            if not reply.given.is_set():
                self._submit([b"cancel", b"%d" % number])
        if not reply.given.wait(GRACE_SECONDS):
            raise make_error("timed-out", f"rank 0, which holds the store, did not answer within {timeout:g}s", [0])
        if isinstance(reply.answer, Error):
            raise reply.answer
        return reply.answer

    def close(self) -> None:
        if self.group.is_closed():
            return
        rank, size, deadline = self.group.rank, self.group.size, time.monotonic() + LINGER_SECONDS
        steps = (1 << bit for bit in range(size.bit_length()))
        for child in (rank + step for step in steps if rank % (2 * step) == 0 and rank + step < size):
            with contextlib.suppress(Error):
                self.group.recv(child, NEVER_SENT, False, max(deadline - time.monotonic(), 0))
        close_quietly(self.group, EXIT_SECONDS)
        self._bell.ring(lambda: self._fail(make_error("closed", "the store has been closed")))

    def _submit(self, question: list[bytes]) -> tuple[int, Reply]:
        # This raises in a forked child, which has no thread to answer.
        self.group.failure(None)
        number, reply, data = next(self._numbers), Reply(), pack(question)
        with self._ending:
            if self._failure is not None:
                raise self._failure
            self._bell.ring(lambda: self._handle_question((self.group.rank, number), reply, data))
        return number, reply

    def _run(self) -> None:
        while self._failure is None:
            wait_for(self._bell)
            self._turn()
        # Those who asked before they could know.
        self._turn()

    def _turn(self) -> None:
        for callback in self._bell.take():
            try:
                callback()
            except Error as error:
                self._fail(error)

    def _listen(self) -> None:
        self._receive(
            None, QUESTION, lambda ticket, message: self._handle_question(ticket, message.source, message.data)
        )
        if self.group.rank != 0:
            self._receive(self._parent, ANSWER, lambda ticket, message: self._handle_answer(ticket, message.data))

    def _receive(
        self,
        source: int | None,
        tag: int,
        handle: Callable[[Ticket, _native.Message], None],
        request: _native.Request | None = None,
    ) -> None:
        """Handles the next message, now or when it comes, and then those after it."""
        waiting: _native.Request = request or self.group.recv(source, tag, True, None)
        if not waiting.watch(self._bell, lambda: self._receive(source, tag, handle, waiting)):
            return
        try:
            message = waiting.wait()
        except Error as error:
            if source is None and error.code == "peer-left":
                # There is nobody left to ask, but this rank may still have questions itself.
                return
            if source in (None, 0) or error.code != "peer-left":
                raise
            source = self._parent = self._parent & (self._parent - 1)
            for ticket, (_, data) in self._open.items():
                self._send(source, QUESTION, ticket, data)
        else:
            if len(message.header) == TICKET.size:
                handle(TICKET.unpack(message.header), message)
        self._bell.ring(lambda: self._receive(source, tag, handle))

    def _send(self, to: int, tag: int, ticket: Ticket, data: bytes | memoryview) -> None:
        # It goes on without its request. If it fails, so does the receive from that rank.
        self.group.send(data, to, tag, TICKET.pack(*ticket), True, None).done()

    def _handle_question(self, ticket: Ticket, asker: int | Reply, data: bytes | memoryview) -> None:
        is_known = ticket in self._open
        self._open[ticket] = (asker, data)
        if self._failure is not None:
            self._fail(self._failure)
        elif is_known:
            pass
        elif self.group.rank != 0:
            self._send(self._parent, QUESTION, ticket, data)
        elif (kept := self._answered.get(ticket[0], OrderedDict()).get(ticket[1])) is not None:
            self._handle_answer(ticket, kept)
        else:
            for (rank, number), answer in self.table.ask(ticket, question := unpack(data)):
                packed = pack(answer)
                # Reading again does no harm, and what is read can be large.
                if rank < self.group.size and (number != ticket[1] or question[:1] != [b"get"]):
                    answered = self._answered.setdefault(rank, OrderedDict())
                    answered[number] = packed
                    if len(answered) > KEPT_ANSWERS:
                        answered.popitem(last=False)
                self._handle_answer((rank, number), packed)

    def _handle_answer(self, ticket: Ticket, data: bytes | memoryview) -> None:
        asker, _ = self._open.pop(ticket, (None, None))
        if isinstance(asker, Reply):
            asker.give(unpack(data))
        elif asker is not None:
            self._send(asker, ANSWER, ticket, data)

    def _fail(self, error: Error) -> None:
        with self._ending:
            self._failure = self._failure or error
        for asker, _ in self._open.values():
            if isinstance(asker, Reply):
                asker.give(self._failure)
        self._open.clear()
