"""Speed, MFU and memory of each stage on a TPU, or on whatever devices JAX finds.

With `--lower CHIPS` it needs no device: each stage is lowered for that many v5e chips, kernels
included, and its memory is given as arithmetic. MFU counts only the attention that is needed.
"""

import json
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import torch
from jax.sharding import AbstractDevice, AbstractMesh

from benchmarks.reporting import parser
from benchmarks.workload import Workload
from clanker.devices.gpu_specs import TPU_V5E, card_named
from clanker.model import Kernels, Network
from clanker.recipe.flops import batch_flops
from clanker.recipe.memory import ChipMemory
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.sizes import SIZES
from clanker.training.engines.pytorch.optimizer import Optimizer
from clanker.training.engines.xla.engine import XlaEngine
from clanker.training.engines.xla.programs import Programs, StepPlan
from clanker.training.engines.xla.state import AXIS
from clanker.training.ranks import Ranks

Figures = dict[str, Any]

_TIMED_STEPS = 4


def workload(size: str, recipe: str, chips: int) -> Workload:
    return Workload(new_recipe(RecipeOptions(size, recipe), ranks=chips), SIZES[size].vocab_size)


def timed(work: Workload) -> Iterator[Figures]:
    """A step's time includes packing its batch, and sending that to the chips."""
    devices, recipe = jax.local_devices(), work.recipe
    engine = XlaEngine(work.config, recipe, Kernels(torch.bfloat16), devices)
    engine.load(None, None)
    card = card_named(engine.hardware)
    for stage in recipe.stages:
        shape, batches = recipe.step_shape(stage), work.batches(stage, _TIMED_STEPS)
        began = time.perf_counter()
        fit = engine.rehearse(batches[0], shape)
        engine.step(batches[0], shape, 0.01, 0)
        ready = time.perf_counter()
        losses = [engine.step(batch, shape, 0.01, 0).loss for batch in batches]
        seconds = (time.perf_counter() - ready) / len(batches)
        flops = statistics.fmean(batch_flops(recipe, work.vocab_size, each) for each in batches)
        yield {
            "device": f"{len(devices)} x {engine.hardware}",
            "tokens_per_second": round(shape.tokens / seconds),
            "mfu": card and round(flops / seconds / len(devices) / (card.peak_tflops * 1e12), 3),
            "peak_gb": round(engine.peak_memory_bytes() / 1e9, 1),
            "start_seconds": round(ready - began, 1),
            "recompute": fit.recompute,
            "loss": round(losses[-1], 3),
        }


def lowered(work: Workload, chips: int) -> Iterator[Figures]:
    recipe, kernels = work.recipe, Kernels(torch.bfloat16, residual=torch.bfloat16)
    network = Network.empty(work.config, torch.device("meta"))
    optimizer = Optimizer(network, recipe.optimizer, Ranks(), kernels.dtype)
    mesh = AbstractMesh((chips,), (AXIS,), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    programs = Programs(network, optimizer, recipe, kernels, mesh, "tpu")
    memory, texts = ChipMemory(recipe, work.vocab_size, chips=chips), dict[StepPlan, str]()
    for stage in recipe.stages:
        shape = recipe.step_shape(stage)
        fit = memory.fit(math.ceil(shape.rows / chips), shape.row_len, TPU_V5E.memory_gib * 2**30)
        if fit is None:
            yield {"fits": False}
            continue
        plan = StepPlan.of(shape, stage.kind.block_len(stage), fit, chips)
        if plan not in texts:
            with jax.sharding.use_abstract_mesh(mesh):
                texts[plan] = programs.step(plan).as_text()
                programs.scoring(plan.shape)
        yield {
            "fits": True,
            "rows": shape.rows,
            "recompute": fit.recompute,
            "gib_by_arithmetic": round(
                memory.peak_bytes(plan.shape.width, fit.recompute) / 2**30, 1
            ),
            "tpu_kernels": texts[plan].count("@tpu_custom_call"),
        }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--sizes", nargs="+", choices=list(SIZES), default=["base", "08b"])
    options.add_argument("--recipes", nargs="+", default=["default", "blocks"])
    options.add_argument("--lower", type=int, metavar="CHIPS")
    asked = options.parse_args()
    for size in asked.sizes:
        for name in asked.recipes:
            work = workload(size, name, asked.lower or jax.local_device_count())
            stages = lowered(work, asked.lower) if asked.lower else timed(work)
            for number, figures in enumerate(stages, start=1):
                line = {"size": size, "recipe": name, "stage": number, **figures}
                words = "  ".join(f"{key}={value}" for key, value in line.items())
                print(json.dumps(line) if asked.json else words, flush=True)


if __name__ == "__main__":
    main()
