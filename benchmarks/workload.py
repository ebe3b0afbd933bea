"""A recipe's own batches, of random tokens in documents of web-like lengths."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clanker.data.shards import TokenStream, write_shard
from clanker.model import Batch, NetworkConfig
from clanker.model_loading.loading import network_config
from clanker.planning.parents import PARENTS
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Recipe, Stage
from clanker.sizes import SIZES
from clanker.training.batches import Batches

NAMES = (*SIZES, "blocks", "convert")
_WEB_MEDIAN, _WEB_SIGMA = 630, 1.0  # log-normal, for a mean of about a thousand tokens
_DOCUMENTS = 5000


def web_lengths(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.ceil(rng.lognormal(np.log(_WEB_MEDIAN), _WEB_SIGMA, count)).astype(int)


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    vocab_size: int

    @classmethod
    def named(cls, name: str) -> "Workload":
        """A size's default recipe, `08b` with `blocks`, or `convert` of a 1.7B parent at 2k."""
        if name == "convert":
            options, parent = RecipeOptions(recipe=name, seq_len=2048), PARENTS[0]
            return cls(new_recipe(options, source=parent), parent.vocab_size)
        options = RecipeOptions("08b", recipe=name) if name == "blocks" else RecipeOptions(name)
        recipe = new_recipe(options)
        return cls(recipe, SIZES[recipe.size].vocab_size)

    @property
    def config(self) -> NetworkConfig:
        recipe, mask_id = self.recipe, self.vocab_size - 1
        return network_config(recipe.model, self.vocab_size, mask_id, recipe)

    @property
    def main_stage(self) -> Stage:
        """The one that takes the largest share of the budget."""
        stages = self.recipe.stages
        starts = [0.0, *(stage.until for stage in stages)]
        return max(zip(stages, starts, strict=False), key=lambda pair: pair[0].until - pair[1])[0]

    def with_layers(self, count: int) -> "Workload":
        shape = replace(self.recipe.model, n_layers=count)
        return replace(self, recipe=replace(self.recipe, model=shape))

    def batches(self, stage: Stage, steps: int) -> list[Batch]:
        rng, eot_id, mask_id = np.random.default_rng(0), self.vocab_size - 2, self.vocab_size - 1
        lengths = web_lengths(rng, _DOCUMENTS)
        tokens = rng.integers(eot_id, size=lengths.sum())
        tokens[lengths.cumsum() - 1] = eot_id
        rows = self.recipe.step_shape(stage).rows
        with tempfile.TemporaryDirectory() as scratch:
            write_shard(path := Path(scratch, "shard"), tokens, lengths, self.vocab_size)
            batches = Batches(self.recipe, TokenStream([path], [len(tokens)]), mask_id, eot_id)
            return [batches.draw(stage, step, step * rows) for step in range(steps)]
