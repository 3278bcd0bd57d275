"""The messages of a group."""

import math
import time

from . import _native
from ._errors import Timeout, restate
from ._native import Envelope, Message
from ._request import Request
from ._types import Array

# How often `send_recv` looks at its send while no message comes.
_LOOK_SECONDS = 0.04


class Messages:
    """Messages from one rank with one tag arrive exactly once and in order. A `source` of None is any rank."""

    _native: _native.Group

    def send(self, data: Array, to: int, tag: int = 0, *, header: bytes = b"", timeout: float | None = None) -> None:
        """Sends `data`, and a header of up to 256 bytes. Above 32 KiB it waits until they have been received."""
        self._native.send(data, to, tag, header, False, timeout)

    def post_send(self, data: Array, to: int, tag: int = 0, *, header: bytes = b"") -> Request[None]:
        """The posted form of `send`."""
        return Request(self._native.send(data, to, tag, header, True, None))

    def recv(self, source: int | None = None, tag: int = 0, *, timeout: float | None = None) -> Message:
        """Receives the next message with `tag` into new memory."""
        result: Message = self._native.recv(source, tag, False, timeout)
        return result

    def post_recv(self, source: int | None = None, tag: int = 0) -> Request[Message]:
        """The posted form of `recv`."""
        return Request(self._native.recv(source, tag, True, None))

    def recv_into(
        self, out: Array, source: int | None = None, tag: int = 0, *, timeout: float | None = None
    ) -> Envelope:
        """Receives into the start of `out`. A message that does not fit raises, and stays for a larger array."""
        result: Envelope = self._native.recv_into(out, source, tag, False, timeout)
        return result

    def post_recv_into(self, out: Array, source: int | None = None, tag: int = 0) -> Request[Envelope]:
        """The posted form of `recv_into`."""
        return Request(self._native.recv_into(out, source, tag, True, None))

    def probe(self, source: int | None = None, tag: int | None = None, *, timeout: float | None = None) -> Envelope:
        """Waits for a message, and leaves it for a receive. A `tag` of None is any tag."""
        result: Envelope = self._native.probe(source, tag, False, timeout)
        return result

    def post_probe(self, source: int | None = None, tag: int | None = None) -> Request[Envelope]:
        """The posted form of `probe`."""
        return Request(self._native.probe(source, tag, True, None))

    def send_recv(
        self, data: Array, to: int, out: Array, source: int | None, tag: int = 0, *, timeout: float | None = None
    ) -> Envelope:
        """Sends and receives at once, so that ranks which all do so cannot wait for each other.

        The arrays may overlap. After an error the incoming message is left for the next receive, and the outgoing one
        may have been sent.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"a timeout is a number of seconds from 0 up, not {timeout}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def left() -> float:
            return max(deadline - time.monotonic(), 0)

        data, room = _native.apart(data, out)
        sending, receiving = self.post_send(data, to, tag), None
        try:
            # A message that has been taken cannot be put back, so the receive is not looked at until the send is over.
            # The probe shows what would fail it, since the peer may then never receive.
            while receiving is None and not sending.done():
                try:
                    found = self.probe(source, tag, timeout=min(left(), _LOOK_SECONDS))
                except Timeout:
                    if not left() or self._native.failure(None):
                        raise
                else:
                    receiving = self.post_recv_into(out, source, tag)
                    if found.nbytes > room:
                        receiving.wait(left())
            sending.wait(left())
            return self.recv_into(out, source, tag, timeout=left()) if receiving is None else receiving.wait(left())
        except BaseException as error:
            sending.cancel()
            if receiving is not None:
                receiving.cancel()
            if isinstance(error, Timeout) and timeout is not None and not left():
                restate(error, timeout)
            raise
