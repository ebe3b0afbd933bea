from dataclasses import replace

import pytest
import torch

from clanker.errors import ClankerError
from clanker.model import Kernels, Network
from clanker.recipe.memory import MicroBatching
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import StepShape
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.optimizer import orthogonalize
from tests.support.networks import gradients, random_batch, relative_error, small_network

RECIPE = new_recipe(RecipeOptions(size="tiny", seq_len=16, batch=8))
SHAPE = StepShape(8, 16, 16)


def after_steps(engine, count=2):
    before = [weight.detach().clone() for weight in engine.network.parameters()]
    for step in range(count):
        outcome = engine.step(random_batch([16] * 8, step), SHAPE, 0.1, step)
    moves = [
        new.detach() - old for new, old in zip(engine.network.parameters(), before, strict=True)
    ]
    return outcome, moves


def fail_if(monkeypatch, too_much):
    forward = Network.forward

    def limited(network, batch, kernels):
        loss = forward(network, batch, kernels)
        if too_much(len(batch.tokens), kernels):
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(Network, "forward", limited)


def test_running_out_of_memory_halves_then_recomputes_and_learns_the_same(monkeypatch, caplog):
    kernels = Kernels(torch.float64)
    _, expected = after_steps(TorchEngine(small_network().double(), RECIPE, kernels))
    fail_if(monkeypatch, lambda tokens, kernels: tokens > 16 or not kernels.recompute)
    engine = TorchEngine(small_network().double(), RECIPE, kernels)
    assert relative_error(after_steps(engine)[1], expected) < 1e-8
    assert engine.micro_batching(SHAPE) == MicroBatching(1, recompute=True)
    assert [record.args for record in caplog.records] == [(4,), (2,), (1,), ()]


def test_a_row_that_never_fits_is_refused_in_the_rehearsal(monkeypatch):
    fail_if(monkeypatch, lambda *_: True)
    with pytest.raises(ClankerError, match="does not fit"):
        TorchEngine(small_network(), RECIPE, Kernels()).rehearse(random_batch([16] * 8), SHAPE)


def test_fp16_finds_its_loss_scale_without_skipping_a_step():
    expected, _ = after_steps(TorchEngine(small_network(), RECIPE, Kernels()), 1)
    engine = TorchEngine(small_network(), RECIPE, Kernels(torch.float16))
    engine._loss_scale = 2.0**30
    outcome, _ = after_steps(engine, 1)
    assert (outcome.loss, outcome.grad_norm) == pytest.approx(
        (expected.loss, expected.grad_norm), rel=0.01
    )
    assert engine._loss_scale < 2**30


def test_a_step_that_is_not_finite_changes_no_state():
    engine = TorchEngine(small_network(), RECIPE, Kernels())
    after_steps(engine)
    before = [tensor.clone() for _, tensor in engine.state()]
    batch = random_batch([16] * 8)
    assert engine.step(replace(batch, weights=batch.weights * torch.inf), SHAPE, 1, 2).skipped
    assert all(map(torch.equal, before, (t for _, t in engine.state())))


def test_adamw_and_clipping_equal_torchs():
    rates = dict.fromkeys(("matrix_lr", "embedding_lr", "head_lr", "norm_lr"), 0.1)
    settings = replace(RECIPE.optimizer, kind="adamw", weight_decay=0, clip_norm=0.01, **rates)
    engine = TorchEngine(small_network(), replace(RECIPE, optimizer=settings), Kernels())
    after_steps(engine, 3)
    plain = small_network()
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01, settings.betas, 1e-10, weight_decay=0)
    for step in range(3):
        _, *grads = gradients(plain, random_batch([16] * 8, step), Kernels())
        for weight, grad in zip(plain.parameters(), grads, strict=True):
            weight.grad = grad
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
        optimizer.step()
    assert relative_error(engine.state().weights.values(), plain.state_dict().values()) < 1e-4


@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_muons_update_is_near_the_orthogonal_factor(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert (
        torch.linalg.matrix_norm(orthogonalize(matrices, torch.float32) - left @ right, 2).max()
        < 0.35
    )
