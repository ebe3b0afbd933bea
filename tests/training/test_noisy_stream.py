"""Compiled, a noisy stream has one of a few lengths, and all are tried before the first step."""

from dataclasses import replace

import pytest
import torch

from benchmarks.flash_stand_in import flash_on_cpu
from clanker.model import BlockDiffusion, Kernels, flash_attention
from clanker.model import kernels as kernels_module
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import StepShape
from clanker.training.engines.pytorch.engine import TorchEngine, noisy_capacities
from clanker.training.engines.pytorch.kernel_check import KernelCheck
from tests.model.test_blocks import IDS, batch_of, rows_of
from tests.support.networks import CPU, relative_error, small_network

RECIPE = new_recipe(RecipeOptions("tiny", recipe="blocks", seq_len=256, batch=2))
SHAPE = StepShape(2, 256, 256)
COMPILED = Kernels(torch.float16, flash_attention, "inductor")


def answers_of(length):
    """Two rows, each one conversation that ends with an answer of that length."""
    rows = rows_of([256, 256], seed=length)
    rows.scored.reshape(2, 256)[:, : 256 - length] = False
    return batch_of(BlockDiffusion(**IDS), rows, 256, seed=length)


@pytest.fixture
def calls(monkeypatch):
    """Each call of a compiled function: its name, and what its graph depends on."""
    seen = []

    def noting(function, *_):
        def call(*arguments):
            tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(arguments))
            seen.append((function.__name__, *((x.shape, x.stride(), x.dtype) for x in tensors)))
            return function(*arguments)

        return call

    monkeypatch.setattr(kernels_module, "_compile", noting)
    with flash_on_cpu():
        yield seen


def test_short_answers_are_not_padded_to_the_row_and_no_step_meets_a_new_shape(calls):
    network = small_network()
    check = KernelCheck(network.config, CPU)
    TorchEngine(network, RECIPE, COMPILED, check=check).rehearse(answers_of(32), SHAPE)
    calls.clear()
    engine = TorchEngine(network, RECIPE, COMPILED, check=check)  # whose shapes are checked already
    engine.rehearse(answers_of(32), SHAPE)
    rehearsed, lengths = set(calls), []
    for answer in (20, 32, 60, 250):
        calls.clear()
        engine.loss(answers_of(answer), SHAPE)
        assert set(calls) <= rehearsed
        lengths += {call[3][0][0] for call in calls if call[0] == "near_forward"}
    assert lengths[0] == lengths[1] < 128 and lengths[1] < lengths[2] < lengths[3] == 512
    assert engine.fallbacks == {}


def test_each_length_goes_through_the_start_up_check(calls, monkeypatch):
    def wrong_when_short(function, *_):
        def call(*arguments):
            out = function(*arguments)
            is_wrong = function.__name__ == "near_forward" and len(out[0]) < 128
            return (2 * out[0], *out[1:]) if is_wrong else out

        return call

    monkeypatch.setattr(kernels_module, "_compile", wrong_when_short)
    network = small_network()
    engine = TorchEngine(network, RECIPE, COMPILED, check=KernelCheck(network.config, CPU))
    engine.rehearse(answers_of(32), SHAPE)
    assert list(engine.fallbacks) == ["uncompiled"]


@pytest.mark.parametrize("answer", [20, 60, 250])
def test_the_length_changes_no_gradient(calls, answer):
    results = []
    for kernels in (COMPILED, replace(COMPILED, compiler=None)):
        engine = TorchEngine(small_network(), RECIPE, kernels)
        engine.rehearse(answers_of(32), SHAPE)
        engine.loss(answers_of(answer).scaled(256), SHAPE)
        results.append([weight.grad for weight in engine.network.parameters()])
    assert relative_error(*results) < 0.005


def test_plain_text_and_one_stream_compile_one_length():
    assert noisy_capacities(0.99) == noisy_capacities(0.7) == noisy_capacities(0) == [1.0]
