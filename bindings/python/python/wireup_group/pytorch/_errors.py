"""Failures as PyTorch's exceptions, which are also wireup's."""

from typing import TypeVar

import torch.distributed as dist

from .._errors import Error


class BackendError(dist.DistBackendError, Error):
    """A failure of the backend, with `code` and `blamed`."""


class StoreError(dist.DistStoreError, Error):
    """A failure of the store, with `code` and `blamed`."""


E = TypeVar("E", BackendError, StoreError)


def translate(error: Exception, kind: type[E]) -> E:
    """Anything but an error of wireup's is a wrong call, and gets the code "usage"."""
    if isinstance(error, kind):
        return error
    translated = kind(f"wireup: {error}")
    if isinstance(error, Error):
        translated.__dict__.update(error.__dict__)
    return translated


def refuse_device(device: object) -> BackendError:
    return BackendError(
        f'wireup: the backend "wireup" takes CPU tensors, and this one is on {device}. '
        'Call init_process_group("cpu:wireup,cuda:nccl") to leave CUDA tensors to NCCL'
    )
