"""`init_method="wireup://"`: the rank and the size from any launcher, and a store on wireup's own links."""

import os
import time
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from .. import _native
from .._errors import Error, make_error
from .._process import process
from ._errors import StoreError, translate
from ._store import Store

# A rank that comes back for a second group may find rank 0 still closing the first.
RETRY_SECONDS, RETRY_PAUSE = 10.0, 0.05

# C++ holds a store without holding its Python half. It may do so for as long as the process lives.
_stores: list[Store] = []


def rendezvous(url: str, timeout: timedelta | None) -> tuple[Store, int, int]:
    try:
        group = _join(_read_url(url) | {"timeout_at_most": timeout and timeout.total_seconds()})
    except Error as error:
        raise translate(error, StoreError) from None
    _stores.append(store := Store.serve(group))
    if timeout:
        store.set_timeout(timeout)
    return store, group.rank, group.size


def _read_url(url: str) -> dict[str, object]:
    """`wireup://HOST:PORT` names the root. PyTorch adds the `rank` and `world_size` that it was given."""
    parts = urlparse(url)
    settings: dict[str, object] = {"root": parts.netloc or None}
    for name, value in parse_qsl(parts.query):
        if name not in ("rank", "world_size") or not (value == "-1" or value.isdecimal()):
            raise make_error(
                "settings", f"{url} has {name}={value}, and takes only a rank and a world_size", phase="setup"
            )
        if value != "-1":
            settings["rank" if name == "rank" else "size"] = int(value)
    return settings


def _join(settings: dict[str, object]) -> _native.Group:
    is_again = bool(_stores)
    # Only wireup's own backend closes the store when the default group is destroyed.
    if is_again and not dist.is_initialized():
        _stores[-1].close()
    settings["policy"] = "recover"
    if is_again:
        # The last group would take this rank for a newcomer, and keep it waiting.
        settings["attempt"] = f"{os.environ.get('WIREUP_ATTEMPT', '')}+{len(_stores)}"
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        request = _native.join(settings, process().warnings, None)
        try:
            group: _native.Group = request.wait()
        except Error as error:
            if not (is_again and error.code == "refused" and time.monotonic() < deadline):
                raise
            time.sleep(RETRY_PAUSE)
        else:
            return group
        finally:
            request.cancel()
