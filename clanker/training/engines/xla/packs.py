"""A batch as arrays of one shape. A pack is what one chip takes at once.

Every position is scored, most with no weight. A noisy stream follows the clean one, and is as wide.
What a token sees is data, so causal and bidirectional stages are the same program.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clanker.model import Batch

LANES = 128  # a TPU's tiles are multiples of this
_LARGEST_TILE = 512

Edges = Sequence[tuple[int, int]]  # where each pack starts and stops among a batch's tokens


class Pack(NamedTuple):
    """Each array has an entry for each position. They are NumPy's on the host, and JAX's after."""

    tokens: Any
    positions: Any
    first_key: Any  # the clean tokens that it sees start here, with its span,
    key_stop: Any  # and stop here. A noisy token also sees its own block
    targets: Any
    weights: Any


@dataclass(frozen=True)
class PackShape:
    width: int  # of one stream
    block_len: int | None  # None if there is no noisy stream

    @classmethod
    def holding(cls, tokens: int, block_len: int | None) -> "PackShape":
        whole_blocks = math.ceil(tokens / (block_len or 1)) * (block_len or 1)
        unit = _LARGEST_TILE if whole_blocks > _LARGEST_TILE else LANES
        return cls(math.ceil(whole_blocks / unit) * unit, block_len)

    @property
    def length(self) -> int:
        return self.width * (2 if self.block_len else 1)

    @property
    def tile(self) -> int:
        return min(self.width, _LARGEST_TILE)

    def edges_of(self, batch: Batch) -> Edges:
        """As many whole spans in each pack as both of its streams hold."""
        offsets = batch.spans.offsets.numpy()
        noisy = np.zeros_like(offsets)
        if batch.noisy is not None and self.block_len:
            noisy = self.block_len * np.searchsorted(batch.noisy.layout.starts.numpy(), offsets)
        firsts = [0]
        for stop in range(2, len(offsets)):
            if max(each[stop] - each[firsts[-1]] for each in (offsets, noisy)) > self.width:
                firsts.append(stop - 1)
        return list(itertools.pairwise(offsets[[*firsts, -1]].tolist()))

    def packs_of(self, batch: Batch, edges: Edges, chips: int, mask_id: int) -> Pack:
        """Each array is [micro-batches, chips, length]. Chips that are left over get padding."""
        count = math.ceil(len(edges) / chips) * chips
        packs = [self._padding(mask_id) for _ in range(count)]
        for pack, edge in zip(packs, edges, strict=False):
            self._fill(pack, batch.part(*edge))
        return Pack(
            *(np.stack(each).reshape(-1, chips, self.length) for each in zip(*packs, strict=True))
        )

    def scored_in(self, values: np.ndarray, batch: Batch, edges: Edges) -> np.ndarray:
        """From a value for each position of each pack, those of the batch's scored positions."""
        clean, noisy = [], []
        for pack, edge in zip(values.reshape(-1, self.length), edges, strict=False):
            part = batch.part(*edge)
            clean.append(pack[part.scored.numpy()])
            if part.noisy is not None:
                noisy.append(pack[self.width + part.noisy.scored.numpy()])
        return np.concatenate(clean + noisy)

    def _padding(self, mask_id: int) -> Pack:
        """A clean token of it sees itself, and a noisy one its block."""
        places = np.arange(self.length, dtype=np.int32)
        is_clean = places < self.width
        return Pack(
            tokens=np.zeros_like(places),
            positions=np.zeros_like(places),
            first_key=places * is_clean,
            key_stop=(places + 1) * is_clean,
            targets=np.full_like(places, mask_id == 0),
            weights=np.zeros(self.length, np.float32),
        )

    def _fill(self, pack: Pack, part: Batch) -> None:
        spans, clean = part.spans, slice(len(part.tokens))
        offsets = spans.offsets.numpy()
        pack.tokens[clean], pack.positions[clean] = part.tokens.numpy(), spans.positions.numpy()
        pack.first_key[clean] = offsets[:-1].repeat(spans.lengths)
        if not spans.causal:
            pack.key_stop[clean] = offsets[1:].repeat(spans.lengths)
        scored = part.scored.numpy()
        pack.targets[scored], pack.weights[scored] = part.targets.numpy(), part.weights.numpy()
        if (stream := part.noisy) is None:
            return
        layout, noisy = stream.layout, slice(self.width, self.width + stream.tokens.numel())
        pack.tokens[noisy] = stream.tokens.flatten().numpy()
        pack.positions[noisy] = layout.positions(spans).numpy()
        pack.first_key[noisy] = layout.span_starts.numpy().repeat(layout.block_len)
        pack.key_stop[noisy] = layout.starts.numpy().repeat(layout.block_len)
        scored = self.width + stream.scored.numpy()
        pack.targets[scored], pack.weights[scored] = stream.targets.numpy(), stream.weights.numpy()
