from dataclasses import replace

import numpy as np
import pytest
import torch

from clanker.data.long_documents import LongDocuments
from clanker.data.shards import TokenStream, write_shard
from clanker.model import Kernels, Spans, dense_attention, stretch_positions
from clanker.model_loading.files import open_model
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.training.batches import Batches
from tests.support.commands import clanker
from tests.support.networks import random_batch, small_network
from tests.support.runs import tensors


def numbered_stream(folder, *shards):
    """Each token is its document's length."""
    for index, lengths in enumerate(map(np.array, shards)):
        write_shard(folder / str(index), lengths.repeat(lengths), lengths, 60_000)
    return TokenStream([folder / str(n) for n in range(len(shards))], list(map(sum, shards)))


def test_positions_rise_keep_most_neighbours_and_show_every_distance():
    spans = Spans.of([1, 2, *[64] * 500])
    stretched = stretch_positions(spans, 4, torch.Generator().manual_seed(0))
    assert stretched.lengths == spans.lengths
    one, two, *rows = stretched.positions.split(spans.lengths)
    rows = torch.stack(rows)
    assert (one[0], two[0], rows[:, 0].max()) == (0, 0, 0) and two[1] < 8
    assert rows.diff().min() == 1 and (rows.diff() > 1).sum(dim=1).max() <= 3
    distances = (rows[:, :, None] - rows[:, None, :]).unique()
    assert set(range(250)) <= set(distances.tolist()) and distances.max() < 256


def test_the_long_documents_are_read_whole_and_alone(tmp_path):
    long = LongDocuments(numbered_stream(tmp_path, [3, 20, 5], [4], [16, 2, 30]), 16)
    rows = long.read(15, len(long))
    tokens, lengths = rows.tokens, rows.lengths
    assert lengths.tolist() == [5, 16, 30, 15]
    assert tokens.tolist() == [20] * 5 + [16] * 16 + [30] * 30 + [20] * 15


def test_too_few_long_documents_are_made_up_for_by_the_next_longest(tmp_path):
    long = LongDocuments(numbered_stream(tmp_path, [10] * 200 + [40, 50, 70, 30]), 64)
    assert long.read(0, len(long)).lengths.tolist() == [50, 70]


def test_the_last_stage_alternates_long_documents_with_the_ordinary_mix(tmp_path):
    recipe = new_recipe(RecipeOptions(size="tiny", seq_len=8, batch=64))
    stage = replace(recipe.stages[-1], objective="causal")
    batches = Batches(recipe, numbered_stream(tmp_path, [5] * 2000 + [1000] * 3), 9, 8)
    long, ordinary = (batches.draw(stage, step, 0) for step in (0, 1))
    assert set(long.tokens.tolist()) == {1000} and 5 in ordinary.tokens
    assert len(long.tokens) == len(ordinary.tokens) == 512
    assert 100 < long.spans.positions.max() < 128


@pytest.mark.parametrize("size", ["tiny", "base", "08b", "large"])
@pytest.mark.parametrize("scale", [1, 1.5, 3, 16, 64])
def test_the_default_recipe_ends_at_seq_len_times_rope_scale(size, scale):
    recipe = new_recipe(RecipeOptions(size=size, rope_scale=scale))
    assert recipe.trained_context(0.5) == recipe.seq_len
    assert recipe.trained_context(1) == recipe.seq_len * scale


@pytest.mark.parametrize("qk_norm", [True, False])
def test_sharpening_multiplies_the_attention_logits(qk_norm):
    network, batch = small_network(qk_norm=qk_norm), random_batch([40, 9])
    sharper = Kernels(attention=lambda q, *rest: dense_attention(1.7 * q, *rest))
    expected = network.losses(batch, sharper)
    network.sharpen(1.7)
    torch.testing.assert_close(network.losses(batch, Kernels()), expected)


def test_a_run_sharpens_by_its_stages_factor_across_a_stop(train, run, tmp_path):
    stages = "[[stages]]\nuntil = 0.52\n[[stages]]\nuntil = 1\nsharpen = 3\n"
    (path := tmp_path / "r.toml").write_text(f"[optimizer]\ninit = 'scaled'\nnorm_lr = 0\n{stages}")
    for stop in (15, 20):
        clanker(*train, "--recipe", path, "--stop-at-step", stop).ok()
    gains = tensors(run, "weights")["model.layers.0.self_attn.q_norm.weight"]
    torch.testing.assert_close(gains, torch.full_like(gains, 3))


def test_a_model_that_reaches_its_length_is_not_sharpened_twice(trained):
    source = open_model(str(trained))
    recipe = new_recipe(RecipeOptions(), source=source)
    assert source.recipe.sharpening(0, 1) == pytest.approx(1.63)
    assert (recipe.sharpening(0, 1), recipe.trained_context(1)) == (1, source.context)


def test_every_gpu_has_a_row_in_the_last_stage():
    recipe = new_recipe(RecipeOptions(), ranks=8)
    assert recipe.step_shape(recipe.stages[-1]).rows == 8


def test_the_plan_says_when_the_data_has_too_few_long_documents(data):
    plan = ["plan", "--size", "base", "--data-dir", data]
    assert "too few" in clanker(*plan).ok().out
    assert "too few" not in clanker(*plan, "--seq-len", 16).ok().out
