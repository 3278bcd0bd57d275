"""Tensors as the contiguous memory that wireup takes. One that is already so is not copied."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._errors import refuse_device


def is_plain(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        raise refuse_device(tensor.device)
    if tensor.layout is not torch.strided:
        raise TypeError(f"only all_reduce takes a sparse tensor, in the COO layout; this one has {tensor.layout}")
    return bool(tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj())


def readable(tensor: Tensor) -> Tensor:
    if is_plain(tensor):
        # DLPack refuses a complex tensor that has a gradient.
        return tensor.detach() if tensor.requires_grad else tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def joined(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """A copy of them all, one after the other."""
    _check_types(tensors, like)
    return torch.cat([readable(tensor).view(-1) for tensor in tensors])


def _check_types(tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise TypeError(f"the tensors must have one type, and have {like.dtype} and {tensor.dtype}")


class Copies(list[tuple[Tensor, Tensor]]):
    """Gives out memory for results. Calling it puts those that need it into the caller's tensors."""

    def updated(self, tensor: Tensor) -> Tensor:
        """For a tensor that is read, and then written."""
        memory = readable(tensor)
        if memory is not tensor and not is_plain(tensor):
            self.append((tensor, memory))
        return memory

    def written(self, tensor: Tensor) -> Tensor:
        return readable(tensor) if is_plain(tensor) else self.blocks([tensor], tensor)

    def blocks(self, tensors: Sequence[Tensor], like: Tensor) -> Tensor:
        """One stretch for all of `tensors`."""
        _check_types(tensors, like)
        for tensor in tensors:
            is_plain(tensor)
        counts = [tensor.numel() for tensor in tensors]
        memory = torch.empty(sum(counts), dtype=like.dtype, device="cpu")
        self.extend(zip(tensors, memory.split(counts), strict=True))
        return memory

    def __call__(self) -> None:
        # This allows writing to parameters and to inference tensors alike, on any thread.
        with torch.inference_mode():
            for tensor, memory in self:
                tensor.copy_(memory.view(tensor.shape))
