import dataclasses
import typing

import numpy as np
import pytest
import torch

from clanker.data.rows import Rows
from clanker.errors import UsageError
from clanker.recipe.objectives import KINDS, ObjectiveName, objective_of
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Stage
from clanker.recipe.validate import validate

IDS = (49, 48)  # the mask, and end-of-text


def test_every_objective_that_a_recipe_can_name_has_a_kind():
    assert set(typing.get_args(ObjectiveName)) == KINDS.keys()


def test_an_unknown_objective_is_not_taken_for_a_causal_one():
    with pytest.raises(KeyError):
        _ = Stage(1.0, "flow").kind


@pytest.mark.parametrize("name", sorted(KINDS.keys() - {"draft"}))  # which writes no text
def test_a_kind_says_what_its_objective_does(name):
    stage, kind = Stage(1.0, name), KINDS[name]
    rows, generator = Rows.of_documents([np.arange(32)]), torch.Generator().manual_seed(0)
    batch = objective_of(stage, *IDS).training_batch(rows, 32, 32, generator)
    assert batch.spans.causal == kind.has_causal_mode
    assert (batch.noisy and batch.noisy.layout.block_len) == kind.block_len(stage)
    assert (batch.noisy is not None) == (kind.work(stage, 32)[1].tokens > 0)
    shown = batch.noisy.tokens if batch.noisy else batch.tokens
    assert bool((shown == IDS[0]).any()) == kind.denoises
    assert set(kind.default_strategies) <= set(kind.strategies)


@pytest.mark.parametrize(
    ("stage", "rank", "complaint"),
    [
        (Stage(1.0, "causal"), 4, "--lora-rank 4"),
        (Stage(1.0, "block", causal_weight=0, sharpen=1.1), 4, "would change the parent"),
        (Stage(1.0, "causal", block_len=4), None, "belongs to stages whose objective is block"),
    ],
)
def test_a_setting_that_the_kind_cannot_use_is_refused(stage, rank, complaint):
    recipe = new_recipe(RecipeOptions("tiny"))
    with pytest.raises(UsageError, match=complaint):
        validate(dataclasses.replace(recipe, stages=(stage,), adapter_rank=rank))
