"""The exceptions."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Any failure of wireup. Its text is for people, and its attributes are for programs."""

    __module__ = "wireup_group"

    code: str = "usage"
    """What went wrong, such as "missing", "peer-failed" or "conflict". No release changes a code."""
    blamed: tuple[int, ...] = ()
    """The ranks that are missing, dead or in conflict; never those that only waited for them."""
    phase: str = "transfer"
    """What was being done: "setup", "join", "connect", "transfer", "collective" or "close"."""
    needed_bytes: int | None = None
    """With "buffer-too-small", the length of the message."""


class Timeout(Error, TimeoutError):
    """A call's own timeout has passed. `blamed` are the ranks that it is known to have been waiting for."""

    __module__ = "wireup_group"


def make_error(
    code: str, message: str, blamed: Iterable[int] = (), phase: str = "transfer", needed_bytes: int | None = None
) -> Error:
    error = (Timeout if code == "timed-out" else Error)(message)
    error.code, error.blamed, error.phase, error.needed_bytes = code, tuple(blamed), phase, needed_bytes
    return error


def restate(late: Error, seconds: float) -> None:
    """Makes the timeout of the last part of a wait that of the whole."""
    if what := str(late).partition(" waiting for ")[2]:
        late.args = (f"timed out after {seconds:g}s waiting for {what}",)
