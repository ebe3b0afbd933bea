"""Host memory that a GPU can copy into directly, several times as fast as into pageable memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clanker.console.log import log
from clanker.errors import summary_of

# Torch rounds each pinned allocation up to a power of two, so tensors share slabs of such a size.
_SLAB_BYTES = 1 << 30
_ALIGNMENT = 256


def empty_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A buffer for a copy of each tensor. It is pinned if they lie on a GPU."""
    if any(tensor.is_cuda for tensor in tensors):
        try:
            return empty_pinned(tensors)
        except RuntimeError as error:
            log.warning("Memory could not be pinned (%s). Saves take longer.", summary_of(error))
    return [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]


def empty_pinned(tensors: Sequence[Tensor]) -> list[Tensor]:
    used_bytes: list[int] = []  # of each slab
    places = {}
    for index in sorted(range(len(tensors)), key=lambda index: -tensors[index].nbytes):
        size_bytes = -(-tensors[index].nbytes // _ALIGNMENT) * _ALIGNMENT
        with_space = (n for n, used in enumerate(used_bytes) if used + size_bytes <= _SLAB_BYTES)
        if (slab := next(with_space, len(used_bytes))) == len(used_bytes):
            used_bytes.append(0)
        places[index] = (slab, used_bytes[slab])
        used_bytes[slab] += size_bytes
    slabs = [_pinned_bytes(used) for used in used_bytes]
    copies = []
    for index, tensor in enumerate(tensors):
        slab, start = places[index]
        buffer = slabs[slab][start : start + tensor.nbytes]
        copies.append(buffer.view(tensor.dtype).view(tensor.shape))
    return copies


def _pinned_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, pin_memory=True)
