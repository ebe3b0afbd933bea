"""What each part of `tiny`'s recipe buys: the bound with one part changed, on equal tokens."""

import math
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.optim.swa_utils import AveragedModel

from benchmarks.reporting import parser, show
from benchmarks.trial import Trial, add_options, bound, prepare_corpus, validation_set
from clanker.model import Network
from clanker.recipe.builtin import builtin, with_context_extension
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Recipe

_SCORED_TOKENS = 2**16
_AVERAGED_FROM = 0.8


def _optimizer(recipe: Recipe, **changes: Any) -> Recipe:
    return replace(recipe, optimizer=replace(recipe.optimizer, **changes))


def _stages(recipe: Recipe, **changes: Any) -> Recipe:
    return replace(recipe, stages=tuple(replace(stage, **changes) for stage in recipe.stages))


def _causal_until(recipe: Recipe, share: float) -> Recipe:
    causal, *others = recipe.stages
    return replace(recipe, stages=(replace(causal, until=share), *others))


def _method(recipe: Recipe, name: str, size: str, scale: float) -> Recipe:
    """Spans keep their share of the row."""
    method, rows_to_one = builtin(name, size, recipe.model.d_model), 8192 // recipe.seq_len
    stages = tuple(replace(s, span=s.span and s.span // rows_to_one) for s in method.stages)
    stages = with_context_extension(stages, recipe.seq_len, scale)
    return replace(recipe, optimizer=method.optimizer, schedule=method.schedule, stages=stages)


VARIANTS: dict[str, Callable[[Recipe], Recipe]] = {
    "default": lambda r: r,
    "plain": lambda r: _method(r, "plain", "tiny", 1),
    "gpu_recipe": lambda r: _method(r, "default", "08b", r.model.rope_scale),
    "adamw": lambda r: _optimizer(r, kind="adamw", matrix_lr=0.003),
    "init_scaled": lambda r: _optimizer(r, init="scaled"),
    "no_causal": lambda r: replace(r, stages=r.stages[1:]),
    "more_causal": lambda r: _causal_until(r, 0.3),
    "all_rates": lambda r: _stages(r, mask_rates=(0, 1), weighting="bound"),
    "full_span": lambda r: _stages(r, span=None),
    "half_lr": lambda r: _stages(r, lr_scale=0.5),
    "double_lr": lambda r: _stages(r, lr_scale=2),
    "double_batch": lambda r: replace(r, batch=2 * r.batch),
    "averaged": lambda r: r,  # the mean of the weights over the last steps
}


def train_averaged(trial: Trial) -> Network:
    average = AveragedModel(trial.train(_AVERAGED_FROM))
    while trial.progress < 1:
        average.update_parameters(trial.train(math.nextafter(trial.progress, 2)))
    assert isinstance(average.module, Network)
    return average.module


def main() -> None:
    options = parser(__doc__)
    add_options(options)
    options.add_argument("--only", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    options.add_argument("--seeds", nargs="+", type=int, default=[0])
    options.add_argument("--width", type=int, default=128, help="a multiple of 32")
    options.add_argument("--batch", type=int, default=8)
    options.add_argument("--tokens", type=int, default=409_600)
    asked = options.parse_args()
    shape = {"d_model": asked.width, "n_heads": asked.width // 32, "d_ff": asked.width * 11 // 4}
    results: dict[str, list[float]] = {name: [] for name in asked.only}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        data = prepare_corpus(asked.corpus, Path(scratch, "data"), 2048)
        ids, stream = (
            (data.meta.vocab_size, data.meta.mask_id, data.meta.eot_id),
            data.stream("train"),
        )
        default = new_recipe(RecipeOptions("tiny", batch=asked.batch, **shape))
        eval_set = validation_set(data, default, _SCORED_TOKENS)
        for name, bounds in results.items():
            for seed in asked.seeds:
                recipe = VARIANTS[name](replace(default, seed=seed))
                steps = asked.tokens // (recipe.batch * recipe.seq_len)
                trial = Trial.begin(recipe, stream, ids, asked.kernels, steps)
                network = train_averaged(trial) if name == "averaged" else trial.train()
                bounds.append(round(bound(network, eval_set), 4))
                print(name, seed, bounds[-1], flush=True)
    show(results, asked.json)


if __name__ == "__main__":
    main()
