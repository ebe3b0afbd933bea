"""A step's batch: a pure function of the recipe, the stage and the counters.

Every rank draws the whole step and takes its own rows, so their number changes nothing.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from clanker.data.long_documents import LongDocuments
from clanker.data.row_order import read_row
from clanker.data.rows import Rows
from clanker.data.shards import TokenStream
from clanker.model import Batch, stretch_positions
from clanker.recipe.schema import Recipe, Stage
from clanker.serialization.hashes import derive_seed


class Batches:
    def __init__(
        self,
        recipe: Recipe,
        stream: TokenStream,
        mask_id: int,
        eot_id: int,
        start_id: int | None = None,
    ) -> None:
        self._recipe, self._stream = recipe, stream
        edges = bool(recipe.learns_edges)
        self._shared = {
            "mask_id": mask_id,
            "eot_id": eot_id,
            "learns_edges": edges,
            "start_id": start_id,
        }
        lengths = {stage.row_len or 0 for stage in recipe.stages}
        self._long = {n: LongDocuments(stream, n) for n in lengths if n > recipe.seq_len}
        self._pool = ThreadPoolExecutor(1, "prefetch")
        self._ahead: tuple[tuple[Stage, int, int], Future[Batch]] | None = None

    def get(self, stage: Stage, step: int, first_row: int) -> Batch:
        """Also starts on the next step's, which is of use unless the stage changes."""
        key = (stage, step, first_row)
        batch = (
            self._ahead[1].result() if self._ahead and self._ahead[0] == key else self.draw(*key)
        )
        key = (stage, step + 1, first_row + self._recipe.step_shape(stage).rows)
        self._ahead = key, self._pool.submit(self.draw, *key)
        return batch

    def read_from(self, stream: TokenStream) -> None:
        """For a drafter, whose text exists only once its parent has answered."""
        self._stream, self._long, self._ahead = stream, {}, None

    def close(self) -> None:
        self._pool.shutdown()

    def draw(self, stage: Stage, step: int, first_row: int) -> Batch:
        shape, seed = self._recipe.step_shape(stage), self._recipe.seed
        numbers = range(first_row, first_row + shape.rows)
        # Every other step keeps to the ordinary mix, which long documents alone would make the
        # model forget (Gao et al., ProLong).
        stream = self._stream if step % 2 else self._long.get(shape.row_len, self._stream)
        rows = Rows.join(read_row(stream, row, shape.row_len, seed) for row in numbers)
        generator = torch.Generator().manual_seed(derive_seed("masks", seed, step))
        objective = stage.kind.training(stage, **self._shared)
        span = shape.span if rows.scored.all() else shape.row_len  # an answer needs its prompt
        batch = objective.training_batch(rows, shape.row_len, span, generator)
        if stage.stretch > 1:
            shortest = self._recipe.shortest_stretched(stage)
            spans = stretch_positions(batch.spans, stage.stretch, generator, shortest)
            batch = replace(batch, spans=spans)
        return batch
