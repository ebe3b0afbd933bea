"""Block attention and adapters in training, on a card."""

from dataclasses import replace

import pytest
import torch

from clanker.model import BlockDiffusion, Network, is_adapter_weight
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import StepShape
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.kernel_check import KernelCheck
from tests.model.test_blocks import DENSE, IDS, batch_of, rows_of
from tests.model.test_gpu import CUDA, fastest
from tests.support.networks import gradients, relative_error, small_network

pytestmark = pytest.mark.gpu
SHAPE = StepShape(2, 1024, 1024)
# What is not scored. With one answer a span the far keys are read in place, and else from a copy.
PROMPTS = {
    "text": [],
    "one answer": [(0, 800), (1024, 1900)],
    "several answers": [(0, 300), (400, 403), (500, 900), (1024, 1800)],
}


def blocks_batch(prompts="text", adapter_rank=0, seed=0):
    rows = rows_of([1000, 1, 23, 1024], seed=seed)
    for start, stop in PROMPTS[prompts]:
        rows.scored[start:stop] = False
    distilling = {"causal_weight": 0, "distill": (0.9, 0.5)} if adapter_rank else {}
    objective = BlockDiffusion(**IDS, draft_share=0.3, **distilling)
    return batch_of(objective, rows, SHAPE.row_len, seed=seed)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "changes", [{"head_dim": 96, "n_kv_heads": 4}, {"head_dim": 64, "adapter_rank": 8}]
)
@pytest.mark.parametrize("prompts", PROMPTS)
def test_block_attention_matches_the_dense_mask_gradients_included(compiled, changes, prompts):
    network = small_network(device=CUDA, **changes)
    batch = blocks_batch(prompts, network.config.adapter_rank).scaled(1024).to(CUDA)
    expected = gradients(network, batch, DENSE)
    for kernels in (fastest(compiled), replace(fastest(compiled), recompute=True)):
        assert relative_error(gradients(network, batch, kernels), expected) < 0.05


@pytest.mark.parametrize("adapter_rank", [0, 8])
@pytest.mark.parametrize("prompts", PROMPTS)
def test_a_micro_step_on_two_streams_never_waits_for_the_device(adapter_rank, prompts):
    network = small_network(device=CUDA, adapter_rank=adapter_rank)
    batch = blocks_batch(prompts, adapter_rank)
    network(batch.to(CUDA), fastest(compiled=True)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = network(batch.to(CUDA), fastest(compiled=True))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_an_adapter_learns_on_a_narrow_frozen_parent_and_no_step_compiles():
    kernels, wide = fastest(compiled=True), small_network(device=CUDA, adapter_rank=8)
    network = Network.to_train(wide.config, CUDA, kernels.dtype)
    network.load_state_dict(wide.state_dict())
    assert network.layers[0].mlp.up_proj.weight.dtype == kernels.dtype
    before = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    recipe = new_recipe(RecipeOptions("tiny", recipe="blocks", seq_len=SHAPE.row_len, batch=2))
    check = KernelCheck(network.config, CUDA)
    engine = TorchEngine(network, recipe, kernels, micro_batch=2, check=check)
    batch = blocks_batch("several answers", 8)
    engine.rehearse(batch, SHAPE)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses = [engine.step(batch, SHAPE, 0.2, step).loss for step in range(8)]
        for prompts in PROMPTS:
            assert not engine.step(blocks_batch(prompts, 8, seed=1), SHAPE, 0.2, 8).skipped
    assert losses[-1] < losses[0] and engine.fallbacks == {}
    for name, weight in network.named_parameters():
        assert torch.equal(weight, before[name]) != is_adapter_weight(name)
