"""A narrow model's real optimizer steps on real text, interpreted, beside the same steps in fp32.

It goes through every stage of `tiny`'s recipes, and through the rehearsals and the start-up check.
Then it samples as a GPU does.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda_code.decoding import gpu_runner, recorded, task_of
from benchmarks.cuda_code.emitting import emit_cuda_code
from benchmarks.cuda_code.fake_card import FakeCard, pretend
from benchmarks.cuda_code.interpreter import Interpreter
from benchmarks.flash_stand_in import flash_on_cpu
from benchmarks.graph_stand_in import graphs_on_cpu
from benchmarks.rounding import ProductsInFp32
from clanker.data.folder import DataFolder
from clanker.devices.kernel_choice import fastest_kernels
from clanker.model import Kernels, Network, Objective, Runner, Sampling, initialize
from clanker.model_loading.loading import network_config
from clanker.recipe.objectives import objective_of
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Recipe
from clanker.training.batches import Batches
from clanker.training.engines.pytorch.engine import TorchEngine
from clanker.training.engines.pytorch.kernel_check import KernelCheck

CPU = torch.device("cpu")
RECIPES = ("default", "blocks")
_STEPS = 40
_PROMPT_TOKENS, _NEW_TOKENS = 16, 16
_NARROW = RecipeOptions("tiny", d_model=96, n_heads=2, n_layers=2, d_ff=256, batch=4)


@dataclass(frozen=True)
class Trained:
    """What sampling token ids needs, and the loss of each step."""

    network: Network
    objective: Objective  # of its last stage
    recipe: Recipe
    losses: list[float]


def train(card: FakeCard, data_dir: Path, scratch: Path) -> dict[str, Any]:
    interpreter = Interpreter()
    pretend(card, scratch)
    emit_cuda_code(CPU, recorded(interpreter.launch))
    # So small a model would otherwise not get the fused reductions that a real size gets.
    torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True
    data, results = DataFolder.open(data_dir), {}
    for name in RECIPES:
        launched_before = interpreter.launches
        with ProductsInFp32(), flash_on_cpu():
            trained = train_narrow(name, data, fastest_kernels(card.major, "bf16", compiled=True))
        expected = train_narrow(name, data, Kernels()).losses
        gaps = torch.tensor(trained.losses) - torch.tensor(expected)
        results[name] = {
            "losses": [round(loss, 4) for loss in trained.losses],
            "reference_losses": [round(loss, 4) for loss in expected],
            "largest_loss_gap": float(gaps.abs().max()),
            "kernels_launched": interpreter.launches - launched_before,
            "samples": _samples(trained, next(data.stream("val").documents()).tolist()),
        }
    return {**results, "mix_order_kernels_run": interpreter.mix_order_kernels}


def _samples(trained: Trained, document: list[int]) -> dict[str, Any]:
    """Each strategy's new ids through the compiled and replayed pass, beside the plain one's."""

    def new_ids(runner: Runner, strategy: str) -> list[int]:
        prompt, sampling = document[:_PROMPT_TOKENS], Sampling(strategy, top_k=4)
        task, state = task_of(trained.objective, prompt, _NEW_TOKENS, sampling)
        runner.run([task])
        return state.tokens[len(prompt) :].tolist()

    with graphs_on_cpu():
        runners = {"ids": gpu_runner(trained.network), "fp32": Runner(trained.network, Kernels())}
        return {
            strategy: {name: new_ids(runner, strategy) for name, runner in runners.items()}
            for strategy in trained.recipe.stages[-1].kind.strategies
        }


def train_narrow(recipe_name: str, data: DataFolder, kernels: Kernels) -> Trained:
    recipe, meta = new_recipe(replace(_NARROW, recipe=recipe_name)), data.meta
    config = network_config(recipe.model, meta.vocab_size, meta.mask_id)
    network = initialize(Network.empty(config, CPU), recipe.optimizer.init, recipe.seed)
    engine = TorchEngine(network, recipe, kernels, check=KernelCheck(config, CPU))
    batches = Batches(recipe, data.stream("train"), meta.mask_id, meta.eot_id)
    for shape, stage in {recipe.step_shape(stage): stage for stage in recipe.stages}.items():
        engine.rehearse(batches.draw(stage, 0, 0), shape)
    losses, rows = [], 0
    for step in range(_STEPS):
        stage, lr_scale = recipe.stage_at(step / _STEPS), recipe.lr_scale(step / _STEPS)
        shape = recipe.step_shape(stage)
        losses.append(engine.step(batches.draw(stage, step, rows), shape, lr_scale, step).loss)
        rows += shape.rows
    if engine.fallbacks:
        raise RuntimeError(f"The emitted kernels failed the start-up check: {engine.fallbacks}")
    objective = objective_of(recipe.stages[-1], meta.mask_id, meta.eot_id)
    return Trained(network, objective, recipe, losses)
