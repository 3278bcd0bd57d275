"""Joining a job."""

import functools
from typing import Unpack

from . import _native
from ._group import Group
from ._process import process
from ._request import Request
from ._types import Settings


def join(**settings: Unpack[Settings]) -> Group:
    """Joins the job that the launcher, the `WIREUP_` variables and `settings` describe, and waits until all have.

    At the timeout, the error names the ranks that did not come. The group is closed when the interpreter exits, and an
    uncaught exception aborts it.
    """
    request = post_join(**settings)
    try:
        return request.wait()
    except BaseException:
        request.cancel()
        raise


def post_join(**settings: Unpack[Settings]) -> Request[Group]:
    """The posted form of `join`. Cancelling or dropping the request withdraws this rank."""
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"there is no setting {min(unknown)!r}; there are: {', '.join(Settings.__annotations__)}")
    native = _native.join(dict(settings), process().warnings, None)
    return Request(native, functools.cache(lambda joined: Group(joined, is_first=True)))
