"""How much sooner our recipes reach the bound that the usual way ends on, at `tiny`'s shape.

The baseline's learning rate is swept on runs of full length, since short ones all end at the token
frequencies. Ours trains to the end of several budgets, each with its own decay, and the shortest
that reaches the baseline's best bound counts. The GPU sizes' recipe comes first, and then `tiny`'s.
"""

import math
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.ablation import VARIANTS
from benchmarks.baseline import Baseline
from benchmarks.reporting import parser, show
from benchmarks.trial import CPU, KERNELS, Trial, bound, prepare_corpus, validation_set
from clanker.data.folder import DataFolder
from clanker.data.row_order import read_row
from clanker.evaluation.bound import EvalSet
from clanker.model import Network
from clanker.model_loading.loading import network_config
from clanker.monitoring.charts import Line, line_chart
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Recipe
from clanker.run_folder.tensors import load_into, named_weights

_RECIPE = new_recipe(RecipeOptions("tiny"))
_RATES = (1e-3, 3e-3, 1e-2)
_SCORED_AT = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # shares of the baseline's time
_SPEEDUPS = (40, 20, 10, 7, 5, 3, 2, 1)
_WARMUP = 0.02


def train_baseline(
    data: DataFolder, eval_set: EvalSet, lr: float, seconds: float
) -> dict[float, float]:
    """Its bound by CPU time in steps. The clock stands still while it is scored."""
    torch.manual_seed(0)
    ids, stream = (data.meta.vocab_size, data.meta.mask_id), data.stream("train")
    baseline = Baseline(_RECIPE.model, *ids, CPU)
    network = Network.empty(network_config(_RECIPE.model, *ids), CPU)
    row, spent, bounds = 0, 0.0, {}
    for share in _SCORED_AT:
        while (progress := spent / seconds) < share:
            began = time.process_time()
            rows = [
                read_row(stream, row + n, _RECIPE.seq_len, 0).tokens for n in range(_RECIPE.batch)
            ]
            scale = min(progress / _WARMUP + 0.01, (1 + math.cos(math.pi * progress)) / 2)
            baseline.step(torch.from_numpy(np.stack(rows)), lr * scale, _RECIPE.batch)
            row, spent = row + _RECIPE.batch, spent + time.process_time() - began
        load_into(named_weights(network), baseline.model.state_dict().items(), "The baseline")
        bounds[share * seconds] = bound(network, eval_set)
    print(f"The baseline at {lr}: {row // _RECIPE.batch} steps, {bounds[seconds]:.3f}", flush=True)
    return bounds


def race(
    data: DataFolder, eval_set: EvalSet, recipe: Recipe, seconds: float, goal: float
) -> tuple[float | None, dict[float, float]]:
    """The speedup, and the bound by the seconds that a run's steps really took."""
    ids, bounds = (data.meta.vocab_size, data.meta.mask_id, data.meta.eot_id), {}
    for factor in _SPEEDUPS:
        trial = Trial.begin(recipe, data.stream("train"), ids, KERNELS)
        trial = replace(trial, cpu_seconds=seconds / factor)
        nelbo = bound(trial.train(), eval_set)
        bounds[round(trial.cpu_seconds_spent, 1)] = nelbo
        if nelbo <= goal:
            return seconds / trial.cpu_seconds_spent, bounds
    return None, bounds


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--corpus", type=Path, required=True, help="with train/ and validation/")
    options.add_argument("--minutes", type=float, default=20, help="of each baseline run")
    options.add_argument("--rates", type=float, nargs="+", default=_RATES, help="to sweep")
    options.add_argument("--max-tokens", type=int, default=2**18, help="to score")
    options.add_argument("--plot", type=Path, help="write an SVG of the bound by training time")
    asked = options.parse_args()
    seconds = 60 * asked.minutes
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        data = prepare_corpus(asked.corpus, Path(scratch, "data"), 4096)
        eval_set = validation_set(data, _RECIPE, asked.max_tokens)
        curves = {lr: train_baseline(data, eval_set, lr, seconds) for lr in asked.rates}
        usual = min(curves.values(), key=lambda curve: curve[seconds])
        ours = {"gpu_recipe": VARIANTS["gpu_recipe"](_RECIPE), "tiny": _RECIPE}
        races = {name: race(data, eval_set, r, seconds, usual[seconds]) for name, r in ours.items()}
    if asked.plot:
        lines = [Line("the usual way, during its best run", list(usual.items()))]
        for colour, (name, (_, bounds)) in enumerate(races.items(), start=1):
            lines.append(Line(f"{name}, at the end of each run", list(bounds.items()), colour))
        chart = line_chart("The bound, nats per token", lines, "seconds", log_x=True, legend=True)
        asked.plot.write_text(chart, encoding="utf-8")
    results = {
        "speedup_gpu_recipe": races["gpu_recipe"][0],
        "speedup": races["tiny"][0],
        "baseline_nelbo": usual[seconds],
        "baseline_sweep": {lr: curve[seconds] for lr, curve in curves.items()},
        "baseline_seconds": seconds,
        "nelbo_by_seconds": {name: bounds for name, (_, bounds) in races.items()},
    }
    show(results, asked.json)


if __name__ == "__main__":
    main()
