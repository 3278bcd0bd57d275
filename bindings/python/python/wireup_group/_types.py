"""Plain values, and names for annotations."""

from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypedDict

from ._errors import Error


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = SupportsBuffer | SupportsDLPack
"""Contiguous host memory: bytes, a bytearray, an array of NumPy or PyTorch, and so on."""

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "average", "and", "or", "xor"]


class Settings(TypedDict, total=False):
    """The keywords of `join`. Each overrides the launcher and its `WIREUP_` variable. Times are in seconds."""

    rank: int | None
    size: int | None
    root: str | None
    job: str | None
    attempt: str | None
    secret: str | bytes | None
    transport: Literal["tcp", "verbs", "ucx"] | None
    interfaces: str | None
    listen_ports: str | None
    advertise: str | None
    shared_memory: bool | None
    encryption: bool | None
    timeout: float | None
    peer_timeout: float | None
    budget_bytes: int | None
    max_message_bytes: int | None
    policy: Literal["fail-group", "isolate", "recover"] | None
    quorum: int | None
    join_at: str | None


class Member(NamedTuple):
    """Where a rank runs."""

    host: str
    pid: int
    job_rank: int
    """Its rank in the group that the job began with."""


class Event(NamedTuple):
    """News of the group. The fields that its kind has no use for are None."""

    kind: Literal["peer-left", "peer-failed", "group-failed", "rail-up", "rail-down", "waiting", "other"]
    rank: int | None
    rail: int | None
    reason: str | None
    error: Error | None
