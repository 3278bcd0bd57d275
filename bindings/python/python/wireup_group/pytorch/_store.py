"""PyTorch's `Store`, held by rank 0 of a group."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from .. import _native
from .._errors import Error, make_error
from .._process import discard, process
from ._errors import StoreError, translate
from ._relay import Relay
from ._table import EMPTY, OK, TIMED_OUT, Table

Text = str | bytes


def _bytes(text: Text) -> bytes:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"the store takes str or bytes, not {type(text).__name__}")
    return text.encode() if isinstance(text, str) else bytes(text)


class Store(dist.Store):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay, self.group = relay, relay.group

    @classmethod
    def serve(cls, group: _native.Group) -> "Store":
        """Starts this rank's part of a new store, which takes the messages of `group` for itself."""
        store = cls(Relay(group, Table()))
        process().adopt(group)
        process().before_exit.append(store.close)
        return store

    def move_to(self, group: _native.Group) -> None:
        """Goes on in the next generation. If that has another rank 0, it starts empty."""
        discard(self.group)
        process().adopt(group)
        self._relay, self.group = Relay(group, self._relay.table.copy()), group

    def close(self) -> None:
        self._relay.close()

    def _ask(self, verb: bytes, *arguments: Text, timeout: timedelta | None = None) -> list[bytes]:
        seconds = (self.timeout if timeout is None else timeout).total_seconds()
        try:
            status, *values = self._relay.ask([verb, *map(_bytes, arguments)], seconds if seconds > 0 else None) or [
                b""
            ]
            if status == OK:
                return values
            if status == EMPTY:
                raise dist.QueueEmptyError("wireup: the queue is empty")
            detail = b"".join(values).decode(errors="replace")
            if status == TIMED_OUT:
                raise make_error("timed-out", f"timed out after {seconds:g}s waiting for the store's key {detail!r}")
            raise make_error("usage", f"the store cannot {verb.decode()} that: {detail!r}")
        except Error as error:
            raise translate(error, StoreError) from None

    def set(self, key: str, value: Text) -> None:
        self._ask(b"set", key, value)

    def get(self, key: str) -> bytes:
        return self._ask(b"get", key)[0]

    def add(self, key: str, value: int) -> int:
        return int(self._ask(b"add", key, f"{value:d}")[0])

    def append(self, key: str, value: Text) -> None:
        self._ask(b"append", key, value)

    def compare_set(self, key: str, expected_value: Text, desired_value: Text) -> bytes:
        return self._ask(b"compare_set", key, expected_value, desired_value)[0]

    def delete_key(self, key: str) -> bool:
        return self._ask(b"delete", key) == [b"1"]

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask(b"check", *keys) == [b"1"]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._ask(b"wait", *keys, timeout=timeout)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._ask(b"get", *keys)

    def multi_set(self, keys: Sequence[str], values: Sequence[Text]) -> None:
        self._ask(b"set", *(text for pair in zip(keys, values, strict=True) for text in pair))

    def num_keys(self) -> int:
        return int(self._ask(b"count")[0])

    def list_keys(self) -> list[str]:
        return [key.decode(errors="replace") for key in self._ask(b"keys")]

    def queue_push(self, key: str, value: Text) -> None:
        self._ask(b"push", key, value)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        return self._ask(b"pop" if block else b"try_pop", key)[0]

    def queue_len(self, key: str) -> int:
        return int(self._ask(b"length", key)[0])

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        """Any number of threads can wait in one store, so it is its own clone."""
        return self

    # The names by which C++ looks for them.
    deleteKey = delete_key
    getNumKeys = num_keys
