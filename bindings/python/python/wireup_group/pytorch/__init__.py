"""The PyTorch backend "wireup", and the rendezvous "wireup://".

PyTorch calls `register` by itself, through the package's entry points. That happens at every `import torch`, so this
module imports the rest only when it is used.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

__all__ = ["register"]

OLDEST_PYTORCH = (2, 14)

_is_registered = False


def register() -> None:
    """Makes the backend and the rendezvous known. PyTorch calls it, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    global _is_registered
    import torch.distributed as dist

    if not _is_registered and dist.is_available():
        _is_registered = True
        dist.register_rendezvous_handler("wireup", _meet)
        dist.Backend.register_backend("wireup", _create_backend, extended_api=True, devices=["cpu"])


def _check_version() -> None:
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_PYTORCH:
        needed = ".".join(map(str, OLDEST_PYTORCH))
        raise RuntimeError(
            f"wireup needs PyTorch {needed} or later, and this is {torch.__version__}. After an upgrade, use the "
            'backend "wireup" for CPU tensors, or "cpu:wireup,cuda:nccl" if there are CUDA tensors too'
        )


def _create_backend(options: Any, _backend_options: object) -> Any:
    _check_version()
    from ._create import create

    return create(options)


def _meet(url: str, timeout: timedelta | None = None, **_: object) -> Iterator[tuple[Any, int, int]]:
    _check_version()
    from ._rendezvous import rendezvous

    yield rendezvous(url, timeout)
    raise RuntimeError("wireup:// meets once for each call of init_process_group")
