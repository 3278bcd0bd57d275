"""Joining through one of PyTorch's stores: rank 0 leaves its addresses there, for as long as it is joining."""

import json
import os
import time

import torch.distributed as dist

from .. import _native
from .._errors import Error, make_error
from .._process import log, process, wait_for

KEY = "wireup/root"
# Neither waiting in a store nor its timeout can be interrupted or silenced, so it is polled, less and less often.
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.05
# How often a rank that is joining looks whether the offer was that of an earlier attempt.
REVIEW_SECONDS = 1.0
FIRST_WARNING_SECONDS = 10.0

# This rank may come back before rank 0 has withdrawn the last one.
_used_offer: bytes | None = None


def join_through(store: dist.Store, rank: int, size: int, timeout: float) -> _native.Group:
    settings: dict[str, object] = {"rank": rank, "size": size, "timeout_at_most": timeout, "policy": "recover"}
    return _host(store, settings) if rank == 0 else _visit(store, settings, timeout)


def _host(store: dist.Store, settings: dict[str, object]) -> _native.Group:
    attempt, listening = os.urandom(8).hex(), _native.Bell()
    names = {"job": os.environ.get("WIREUP_JOB") or "pytorch", "attempt": attempt}
    request = _native.join(settings | names | {"root_addresses": []}, process().warnings, listening)
    try:
        while not request.watch(listening, None):
            wait_for(listening)
            if addresses := next(filter(None, listening.take()), None):
                store.set(KEY, json.dumps(names | {"root_addresses": addresses}))
                try:
                    request.wait()
                finally:
                    store.delete_key(KEY)
        group: _native.Group = request.wait()
    finally:
        request.cancel()
    return group


def _visit(store: dist.Store, settings: dict[str, object], timeout: float) -> _native.Group:
    global _used_offer
    began, pause, warn_after = time.monotonic(), FIRST_PAUSE, FIRST_WARNING_SECONDS
    problem = make_error("missing", f"rank 0 did not put its address in the store within {timeout:g}s", [0], "join")
    while (waited := time.monotonic() - began) < timeout:
        offer = _read(store)
        if offer and offer != _used_offer:
            _used_offer = offer
            try:
                if (group := _follow(store, offer, settings | {"timeout_at_most": timeout - waited})) is not None:
                    return group
            except Error as error:
                # Whoever has the port of an earlier attempt's rank 0 turns this rank away.
                if error.code != "refused" or _read(store) == offer:
                    raise
        elif waited > warn_after:
            log.warning("rank %s has waited %.0fs for rank 0 to put its address in the store", settings["rank"], waited)
            warn_after *= 2
        time.sleep(pause)
        pause = min(1.5 * pause, LONGEST_PAUSE)
    raise problem


def _follow(store: dist.Store, offer: bytes, settings: dict[str, object]) -> _native.Group | None:
    """None if the offer has been replaced. A store outlives a restart, and the offer of a rank 0 that was killed."""
    try:
        fields = json.loads(offer)
        offered = {name: fields[name] for name in ("job", "attempt", "root_addresses")}
        request = _native.join(settings | offered, process().warnings, None)
    except (ValueError, KeyError, TypeError) as error:
        raise make_error("launcher", f"the store's key {KEY} is not wireup's: {error!r}", phase="setup") from None
    try:
        ended = _native.Bell()
        while not request.watch(ended, None):
            wait_for(ended, REVIEW_SECONDS)
            if not ended.take() and _is_replaced(store, offer):
                return None
        group: _native.Group = request.wait()
    finally:
        request.cancel()
    return group


def _read(store: dist.Store) -> bytes:
    """Empty if there is no offer. Unlike `get`, this cannot be kept waiting by one that is just being withdrawn."""
    return bytes(store.compare_set(KEY, "none", "none")).removeprefix(b"none")


def _is_replaced(store: dist.Store, offer: bytes) -> bool:
    try:
        return _read(store) not in (offer, b"")
    except dist.DistError:
        # It may have gone with rank 0, of which the join has more to say.
        return False
