"""A drafter's validation: tokens a pass on held-out prompts, as an engine would count them.

With greedy decoding an engine writes the parent's own answer, whatever is drafted. So the drafts at
each place of that answer tell exactly which passes it would make.
"""

import time
from typing import Any

import numpy as np
import torch

from clanker.console.log import log
from clanker.data.answers import Answers
from clanker.errors import summary_of
from clanker.model import Draft, Example, count_passes
from clanker.recipe.schema import Recipe, Stage
from clanker.training.drafting.engine import DraftEngine
from clanker.training.ranks import Ranks

PROMPTS = 32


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
        examples, sums = held_out_examples(answers, objective), np.zeros((3, max(places, 4)))
        try:
            for example, hits, losses in self._engine.score(examples):
                weights = example.weights
                sums[0, :2] += len(hits) + 1, count_passes(hits)
                sums[0, 2:4] += float((losses * weights).sum()), float(weights.sum())
                sums[1:, :places] += hits.sum(dim=0).numpy(), (weights > 0).sum(dim=0).numpy()
        except Exception as error:
            log.warning("Validation failed (%s). Training goes on.", summary_of(error))
            sums[:] = np.nan
        sums = self._ranks.gather(sums.flatten()).sum(axis=0).reshape(sums.shape)
        self.seconds = time.monotonic() - began
        if not examples or not np.isfinite(sums).all():
            return None
        (tokens, passes, loss, weight), single = sums[0, :4], answers.held_out - len(examples)
        right = sums[1, :places] / sums[2, :places].clip(min=1)
        return {
            "val_tokens_per_pass": float((tokens + single) / (passes + single)),
            "val_draft_loss": float(loss / weight),
            "val_right_by_place": right.round(4).tolist(),
        }

    def samples(self, stage: Stage) -> list[dict[str, str]]:
        """None, since the text is the parent's."""
        return []
