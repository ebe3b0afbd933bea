"""A pass's queries as one array of numbers for the device, and its results as answers again.

One array goes up and one comes back, so a pass waits for the device once. Both are in float64,
which holds every id and index exactly.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cache import bucket, column_bucket
from .draw import CANDIDATES, Bans, Method, Shapings, method_for, settings_of
from .queries import Answer, Query

Queries = Mapping[int, Query]  # by their rows of the cache


class Inputs(NamedTuple):
    """Views of the packed array."""

    tokens: Tensor  # [6, rows, width]: id, position, column, seen from, seen until, is noisy
    cached: Tensor  # [rows]
    wanted: Tensor  # [4, draws + drafts]: token's index, row of bans, of shapings, forced token
    settings: Tensor  # [draws, 5], as `draw` takes them


@dataclass(frozen=True)
class Shape:
    """All that a pass's kernels depend on. Passes of one shape can replay one CUDA graph."""

    rows: int
    width: int
    columns: int
    draws: int
    drafts: int
    method: Method
    has_noise: bool
    is_shaped: bool = False

    @classmethod
    def of(cls, queries: Queries) -> "Shape":
        each = queries.values()
        return cls(
            rows=max(queries) + 1,
            width=max(len(query.tokens) for query in each),
            columns=1 + max(extent(query) for query in each),
            draws=sum(len(query.draws) for query in each),
            drafts=sum(len(query.drafts) for query in each),
            method=method_for(query.sampling for query in each),
            has_noise=any(query.layout.is_noisy.any() for query in each),
            is_shaped=any(draw.shaping for query in each for draw in query.draws),
        )

    def padded(self) -> "Shape":
        """One of a few shapes that holds this one."""
        rows, width = bucket(self.rows), bucket(self.width)

        def wanted(count: int) -> int:
            """The head's cost is in reading its weights, until it has many rows."""
            return min(max(1 << (count - 1).bit_length(), rows), rows * width) if count else 0

        columns = column_bucket(self.columns)
        return replace(
            self,
            rows=rows,
            width=width,
            columns=columns,
            draws=wanted(self.draws),
            drafts=wanted(self.drafts),
        )

    @property
    def input_sizes(self) -> list[tuple[int, ...]]:
        wanted = self.draws + self.drafts
        return [(6, self.rows, self.width), (self.rows,), (4, wanted), (self.draws, 5)]

    def inputs(self, packed: Tensor) -> Inputs:
        parts = packed.split([int(np.prod(size)) for size in self.input_sizes])
        return Inputs(*map(Tensor.view, parts, self.input_sizes))


def extent(query: Query) -> int:
    """How many places of its row a query reads or writes."""
    return max(query.cached, query.start + len(query.tokens))


def pack(queries: Queries, shape: Shape, bans: Bans, shapings: Shapings) -> Tensor:
    tokens, cached, wanted, settings = arrays = [np.zeros(size) for size in shape.input_sizes]
    tokens[4] = shape.width  # padding is written to column 0, and is seen by padding
    settings[:, 2:4], wanted[3] = 1, -1
    shaping_rows = shapings.load(draw.shaping for each in queries.values() for draw in each.draws)
    draws, drafts = itertools.count(), itertools.count(shape.draws)
    for row, query in queries.items():
        count, layout, first = len(query.tokens), query.layout, row * shape.width
        tokens[3, row] = count
        tokens[:, row, :count] = (
            query.tokens,
            query.start + layout.offsets,
            query.start + 1 + np.arange(count),
            layout.seen_from,
            layout.seen_until,
            layout.is_noisy,
        )
        cached[row] = query.cached
        own_settings = settings_of(query.sampling, bans.table.shape[1])
        for draw, at in zip(query.draws, draws, strict=False):
            tables = bans.row_of(draw.banned), shaping_rows[draw.shaping]
            wanted[:, at] = first + draw.index, *tables, draw.forced
            settings[at] = draw.uniform, *own_settings
        for index, at in zip(query.drafts, drafts, strict=False):
            wanted[:2, at] = first + index, bans.row_of(query.banned_in_drafts)
    return torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))


def unpack(results: Tensor, queries: Queries, shape: Shape) -> list[Answer]:
    """`results` holds the drawn ids and the drafts' ids, and then the chances of both."""
    ids, chances = results.cpu().numpy()
    ids = ids.astype(np.int64)
    answers, draw, draft = [], 0, shape.draws
    for query in queries.values():
        drawn = slice(draw, draw := draw + len(query.draws))
        drafted = slice(draft, draft := draft + len(query.drafts) * CANDIDATES)
        if not np.isfinite(chances[drawn]).all():
            raise FloatingPointError("The model's logits are not finite.")
        candidates = (each[drafted].reshape(-1, CANDIDATES).tolist() for each in (ids, chances))
        answers.append(Answer(ids[drawn].tolist(), chances[drawn].tolist(), *candidates))
    return answers
