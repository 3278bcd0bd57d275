"""The contents of a store, which rank 0 holds. It has no thread and sends nothing.

A question is a verb and its arguments, and an answer a status and its values. All are lists of bytes.
"""

from collections import deque
from collections.abc import Callable, Iterator

Ticket = tuple[int, int]
"""The rank that asks, and its number for the question."""

OK, TIMED_OUT, EMPTY, INVALID = b"ok", b"timed-out", b"empty", b"invalid"


class Table:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._queues: dict[bytes, deque[bytes]] = {}
        self._waiting: dict[Ticket, tuple[bytes, list[bytes]]] = {}
        # Each waiting question is under one key that it lacks, in the order of arrival.
        self._by_key: dict[bytes, dict[Ticket, None]] = {}

    def copy(self) -> "Table":
        """Its contents, without those who wait."""
        table = Table()
        table._values, table._queues = self._values.copy(), self._queues.copy()
        return table

    def ask(self, ticket: Ticket, question: list[bytes]) -> Iterator[tuple[Ticket, list[bytes]]]:
        """The answers that follow, to this question and to those that were waiting."""
        try:
            if question[0] == b"cancel":
                cancelled = (ticket[0], int(question[1]))
                if (lacking := self._stop_waiting(cancelled)) is not None:
                    yield cancelled, [TIMED_OUT, lacking]
                yield ticket, [OK]
                return
            answer = self._attempt(ticket, question)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            answer = [INVALID, str(error)[:200].encode(errors="replace")]
        if answer is None:
            return
        yield ticket, answer
        for key in question[1::2] if question[0] in WRITES else ():
            while self._has(key) and (waiter := self._next_served(key)) is not None:
                waiting = self._waiting[waiter][1]
                self._stop_waiting(waiter)
                if (answer := self._attempt(waiter, waiting)) is not None:
                    yield waiter, answer

    def _next_served(self, key: bytes) -> Ticket | None:
        served = (it for it in self._by_key.get(key, ()) if not self._lacks(self._waiting[it][1][0], key))
        return next(served, None)

    def _lacks(self, verb: bytes, key: bytes) -> bool:
        if verb == b"wait":
            return not self._has(key)
        return key not in (self._values if verb == b"get" else self._queues)

    def _has(self, key: bytes) -> bool:
        return key in self._values or key in self._queues

    def _attempt(self, ticket: Ticket, question: list[bytes]) -> list[bytes] | None:
        verb, *arguments = question
        for key in arguments if verb in (b"get", b"wait", b"pop") else ():
            if self._lacks(verb, key):
                self._waiting[ticket] = (key, question)
                self._by_key.setdefault(key, {})[ticket] = None
                return None
        if verb == b"try_pop" and arguments[0] not in self._queues:
            return [EMPTY]
        return [OK, *VERBS[verb](self, *arguments)]

    def _stop_waiting(self, ticket: Ticket) -> bytes | None:
        if ticket not in self._waiting:
            return None
        key, _ = self._waiting.pop(ticket)
        del self._by_key[key][ticket]
        if not self._by_key[key]:
            del self._by_key[key]
        return key

    def _set(self, *pairs: bytes) -> list[bytes]:
        self._values.update(zip(pairs[::2], pairs[1::2], strict=True))
        return []

    def _append(self, key: bytes, value: bytes) -> list[bytes]:
        return self._set(key, self._values.get(key, b"") + value)

    def _add(self, key: bytes, amount: bytes) -> list[bytes]:
        self._values[key] = b"%d" % (int(self._values.get(key, b"0")) + int(amount))
        return [self._values[key]]

    def _compare_set(self, key: bytes, expected: bytes, desired: bytes) -> list[bytes]:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return [self._values.get(key, expected)]

    def _push(self, key: bytes, value: bytes) -> list[bytes]:
        self._queues.setdefault(key, deque()).append(value)
        return []

    def _pop(self, key: bytes) -> list[bytes]:
        value = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return [value]


WRITES = {b"set", b"append", b"add", b"compare_set", b"push"}
"""The verbs that can end a wait for their first argument, and each second one after it."""

VERBS: dict[bytes, Callable[..., list[bytes]]] = {
    b"set": Table._set,
    b"append": Table._append,
    b"add": Table._add,
    b"compare_set": Table._compare_set,
    b"push": Table._push,
    b"pop": Table._pop,
    b"try_pop": Table._pop,
    b"get": lambda table, *keys: [table._values[key] for key in keys],
    b"wait": lambda table, *keys: [],
    b"check": lambda table, *keys: [b"%d" % all(map(table._has, keys))],
    b"delete": lambda table, key: [b"%d" % (table._values.pop(key, None) is not None)],
    b"count": lambda table: [b"%d" % len(table._values)],
    b"keys": lambda table: list(table._values),
    b"length": lambda table, key: [b"%d" % len(table._queues.get(key, ()))],
}
