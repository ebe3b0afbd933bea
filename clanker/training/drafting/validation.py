"""A drafter's validation: tokens a pass on held-out prompts, as an engine would count them.

With greedy decoding an engine writes the parent's own answer, whatever is drafted. So the drafts at
each place of that answer tell exactly which passes it would make.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clanker.console.log import log
from clanker.data.answers import Answers, Prompts
from clanker.data.folder import DataFolder
from clanker.errors import summary_of
from clanker.model import Draft, Example, count_passes
from clanker.recipe.schema import Recipe, Stage
from clanker.run_control.opening import OpenRun
from clanker.training.drafting.engine import DraftEngine
from clanker.training.ranks import Ranks

PROMPTS = 32
_MOST_ROWS = 4  # that one of them may fill, which bounds the memory
_GROUPS = 8  # of prompts, whose spread gives the standard error


def held_out_prompts(data: DataFolder, run: OpenRun) -> list[list[int]]:
    """As an engine will meet them, even if they are longer than those of training."""
    assert run.recipe.drafter is not None and run.record.parent is not None
    longest = min(
        _MOST_ROWS * run.recipe.seq_len, max(run.record.parent.context, run.recipe.seq_len)
    )
    return Prompts(data.stream("val"), longest - run.recipe.drafter.answer_tokens).spread(PROMPTS)


def held_out_examples(answers: Answers, objective: Draft) -> list[Example]:
    """With every anchor. An answer of one token has none."""
    documents = (answers[number] for number in range(answers.held_out))
    found = (objective.example(torch.tensor(d.tokens), torch.tensor(d.scored)) for d in documents)
    return [example for example in found if example is not None]


class DraftValidator:
    def __init__(self, engine: DraftEngine, recipe: Recipe, ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        self.tokens = PROMPTS * recipe.seq_len
        self.seconds: float | None = None

    def measure(self, stage: Stage) -> dict[str, Any] | None:
        began, objective = time.monotonic(), stage.kind.training(stage)
        assert isinstance(objective, Draft)
        answers, places = self._engine.answers, objective.block_len - 1
        examples = held_out_examples(answers, objective)
        table = np.zeros((len(examples), 4 + 2 * places))
        try:
            for number in self._ranks.share_of(len(examples)):
                table[number] = _figures(examples[number], *self._engine.score(examples[number]))
        except Exception as error:
            log.warning("Validation failed (%s). Training goes on.", summary_of(error))
            table[:] = np.nan
        table = self._ranks.gather(table.flatten()).sum(axis=0).reshape(table.shape)
        self.seconds = time.monotonic() - began
        if not examples or not np.isfinite(table).all():
            return None
        sums, single = table.sum(axis=0), answers.held_out - len(examples)
        (tokens, passes, loss, weight), (hits, drafts) = sums[:4], sums[4:].reshape(2, places)
        parts = np.array_split(table, min(_GROUPS, len(table)))
        groups = [part[:, 0].sum() / part[:, 1].sum() for part in parts]
        return {
            "val_tokens_per_pass": float((tokens + single) / (passes + single)),
            "val_stderr": float(np.std(groups) / max(len(groups) - 1, 1) ** 0.5),
            "val_groups": np.round(groups, 4).tolist(),
            "val_draft_loss": float(loss / weight),
            "val_right_by_place": (hits / drafts.clip(min=1)).round(4).tolist(),
        }

    def beside_parent(self, stage: Stage) -> None:
        """A drafter leaves its parent's text as it is."""

    def samples(self, stage: Stage) -> list[dict[str, str]]:
        """None, since the text is the parent's."""
        return []


def _figures(example: Example, hits: Tensor, losses: Tensor) -> Sequence[float]:
    """An answer's tokens, passes, loss and weight, and then its hits and its drafts by place."""
    weights = example.weights
    totals = (
        len(hits) + 1,
        count_passes(hits),
        float((losses * weights).sum()),
        float(weights.sum()),
    )
    return [*totals, *hits.sum(dim=0).tolist(), *(weights > 0).sum(dim=0).tolist()]
