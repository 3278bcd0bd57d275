"""The sum of sparse tensors, which DDP needs for sparse gradients: every rank gathers them all, and adds them up."""

import math

import torch
from torch import Tensor

from .._errors import make_error


def _describe(tensor: Tensor) -> bytes:
    return f"{tensor.dtype} of shape {list(tensor.shape)}, sparse in {tensor.sparse_dim()}\n".encode()


def pack(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().coalesce()
    head = torch.frombuffer(bytearray(_describe(tensor)), dtype=torch.uint8)
    parts = [
        part.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for part in (tensor.indices(), tensor.values())
    ]
    return torch.cat([head, *parts])


def add_up(shares: list[bytes], tensor: Tensor, divisor: int) -> None:
    """Makes `tensor` the sum of what `pack` gave on each rank."""
    head, dimensions = _describe(tensor), tensor.sparse_dim()
    dense = tensor.shape[dimensions:]
    entry_bytes = 8 * dimensions + tensor.element_size() * math.prod(dense)
    indices, values = [], []
    for rank, share in enumerate(shares):
        if not share.startswith(head):
            problem = f"rank {rank} gave all_reduce another tensor than this rank's {head.decode().strip()}"
            raise make_error("conflict", problem, [rank], "collective")
        count = (len(share) - len(head)) // max(entry_bytes, 1)
        middle = len(head) + 8 * dimensions * count
        indices.append(_read(share[len(head) : middle], torch.int64).view(dimensions, count))
        values.append(_read(share[middle:], tensor.dtype).view(count, *dense))
    total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=True)
    total = total.coalesce()
    with torch.no_grad():
        tensor.copy_(total if divisor == 1 else total / divisor)


def _read(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
