"""The key-value cache of all sequences: for each layer one tensor, with a row for each sequence.

The rows in use are the first ones, so a batch attends to one slice of it. Column 0 is where a
pass's padding is written, and a sequence's place p is column p + 1. Unused entries are zeros.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..config import NetworkConfig

SPARE_COLUMNS = 272  # beyond a sequence's own: column 0, and a tree of guesses at its widest
_LEAST_COLUMNS = 128
_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for passes, and for a layer's copy when the cache grows
_CPU_BYTES = 4 * 2**30


def bucket(count: int) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is at least `count`."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= count else power


def column_bucket(columns: int) -> int:
    """A context that is a power of two fills one exactly, with its spare columns."""
    return SPARE_COLUMNS + bucket(max(columns - SPARE_COLUMNS, _LEAST_COLUMNS))


def cache_limit_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BYTES
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((torch.cuda.mem_get_info(device)[0] + unused) * _SHARE_OF_FREE_MEMORY)


class Cache:
    """It grows as it is needed. `version` counts the times that its tensors were replaced."""

    def __init__(self, config: NetworkConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.limit_bytes = cache_limit_bytes(device)
        # Each is [2, rows, kv_heads, columns, head_dim]: the keys, and the values.
        self.layers: list[Tensor] = [
            torch.zeros(2, 0, config.n_kv_heads, 0, config.head_dim, dtype=dtype, device=device)
            for _ in range(config.n_layers)
        ]
        self.version = 0
        self.owners: list[Hashable] = []  # of the rows in use
        self._columns_used: dict[Hashable, int] = {}
        per_layer = 2 * config.n_kv_heads * config.head_dim * dtype.itemsize
        self._column_bytes = config.n_layers * per_layer

    def fits(self, rows: int, tokens: int) -> bool:
        """Whether so many sequences may be cached, if the longest has so many tokens."""
        return self._is_within_limit(bucket(rows), column_bucket(tokens + SPARE_COLUMNS))

    def claim(self, owner: Hashable, tokens: int) -> int:
        """The owner's row, in which it may write its first `tokens` places after `grow`."""
        if owner not in self._columns_used:
            self.owners.append(owner)
        self._columns_used[owner] = max(self._columns_used.get(owner, 0), 1 + tokens)
        return self.owners.index(owner)

    def grow(self) -> None:
        """Make room for all claims, and for the padding that a pass adds to them."""
        rows, columns = bucket(len(self.owners)), column_bucket(max(self._columns_used.values()))
        # Of all layers, since memory may have run out halfway through the last resizing.
        has_rows, has_columns = (min(layer.shape[at] for layer in self.layers) for at in (1, 3))
        if rows > has_rows or columns > has_columns:
            larger = max(rows, has_rows), max(columns, has_columns)
            self._resize(*(larger if self._is_within_limit(*larger) else (rows, columns)))

    def release(self, is_done: Callable[[Hashable], bool]) -> None:
        """Free the rows of the owners that are done. The last row moves into each gap."""
        for owner in [each for each in self.owners if is_done(each)]:
            row, mover = self.owners.index(owner), self.owners[-1]
            last, used = len(self.owners) - 1, self._columns_used
            written = slice(max(used[owner], used[mover]))
            for layer in (each for each in self.layers if last < each.shape[1]):
                layer[:, row, :, written] = layer[:, last, :, written]
                layer[:, last, :, written] = 0
            self.owners[row] = mover
            del self.owners[-1], used[owner]

    def clear(self) -> None:
        """Forget every sequence, and give the memory back."""
        self.owners, self._columns_used = [], {}
        self._resize(0, 0)

    def _is_within_limit(self, rows: int, columns: int) -> bool:
        return rows * columns * self._column_bytes <= self.limit_bytes

    def _resize(self, rows: int, columns: int) -> None:
        self.version += 1
        for index, old in enumerate(self.layers):  # one at a time, so that little is held twice
            new = old.new_zeros(2, rows, old.shape[2], columns, old.shape[4])
            kept = old[:, :rows, :, :columns]
            new[:, : kept.shape[1], :, : kept.shape[3]] = kept
            self.layers[index] = new
