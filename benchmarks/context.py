"""Ways to reach 16 times the trained length, from 256 tokens to 4,096.

Each is tried twice: on the corpus for the bound, and on a synthetic task for retrieval. All share
the first part of one training and get the same counted FLOPs, so longer rows mean fewer steps.
The headline fields are the default recipe's, as means over the seeds.
"""

import argparse
import copy
import functools
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from benchmarks import recall
from benchmarks.reporting import parser, show
from benchmarks.trial import Trial, add_options, bound, prepare_corpus
from clanker.data.rows import Rows
from clanker.evaluation.bound import EvalSet
from clanker.evaluation.lengths import DEPTHS, windows_of
from clanker.model import Diffusion, Network
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from clanker.recipe.schema import Recipe, Stage
from clanker.serialization.tables import Table

_SHORT, _SCALE = 256, 16
_LONG = _SHORT * _SCALE
_TEXT_FLOPS, _RECALL_FLOPS = 16e12, 6e12
_WINDOWS, _KEYS_PER_DEPTH = 32, 20
_RECALL_RATES = (0.2, 0.4)


WAYS = (
    "ntk_alone",
    "more_scaling_at_inference",
    "temperature_at_inference",
    "long_rows",
    "skips",
    "skips_and_temperature",
    "default",
)


def candidates(trial: Trial, ways: Sequence[str]) -> Iterator[tuple[str, Network]]:
    """The recipe's last two stages are what is varied."""
    recipe = trial.recipe
    *shared, skips, joined = recipe.stages
    plain = replace(skips, stretch=1)
    trial.train(shared[-1].until)
    ntk, skipping = (replace(plain, until=1),), (replace(skips, until=1),)
    endings = {
        "long_rows": (plain, replace(plain, until=1, row_len=_LONG)),
        "skips": skipping,
        "skips_and_temperature": skipping,
        "default": (skips, joined),
    }

    @functools.cache
    def trained(ending: tuple[Stage, ...]) -> Network:
        return trial.branch(replace(recipe, stages=(*shared, *ending))).train()

    for name in ways:
        network = copy.deepcopy(trained(endings.get(name, ntk)))
        if name == "more_scaling_at_inference":
            theta = replace(recipe.model, rope_scale=_SCALE**2).rope_theta
            network.config = replace(network.config, rope_theta=theta)
        if name in ("temperature_at_inference", "skips_and_temperature"):
            network.sharpen(joined.sharpen)
        yield name, network


def on_text(asked: argparse.Namespace, scratch: Path, seed: int) -> dict[str, Table]:
    data = prepare_corpus(asked.corpus, scratch / "data", 2048)
    ids = (data.meta.vocab_size, data.meta.mask_id, data.meta.eot_id)
    windows = windows_of(list(data.stream("val").documents()), _LONG)
    objective = Diffusion(mask_id=data.meta.mask_id, eot_id=data.meta.eot_id)
    eval_set, results = (
        EvalSet.of(Rows.of_documents(windows), _LONG, _WINDOWS * _LONG, objective),
        {},
    )
    recipe = new_recipe(RecipeOptions("tiny", seed=seed))
    trial = Trial.begin(recipe, data.stream("train"), ids, asked.kernels, flops=_TEXT_FLOPS)
    for name, network in candidates(trial, asked.only):
        short, long = bound(network, eval_set, _SHORT), bound(network, eval_set)
        results[name] = {"nelbo": short, "nelbo_long": long, "nelbo_ratio": long / short}
    return results


def recall_recipe() -> Recipe:
    """A smaller model, with `tiny`'s last stages. It learns to retrieve within short spans."""
    recipe = new_recipe(RecipeOptions("tiny", d_model=64, n_layers=2, n_heads=2, d_ff=64))
    stages = (Stage(0.3, span=32), Stage(recipe.stages[-3].until), *recipe.stages[-2:])
    masking = (replace(stage, mask_rates=_RECALL_RATES, weighting="flat") for stage in stages)
    return replace(recipe, stages=tuple(masking))


def on_recall(asked: argparse.Namespace, scratch: Path, seed: int) -> dict[str, Table]:
    stream, results = recall.training_stream(scratch / "recall", _LONG), {}
    ids = (recall.VOCAB_SIZE, recall.MASK_ID, -1)  # its documents have no end-of-text
    near, far = ([recall.questions(n, d, _KEYS_PER_DEPTH) for d in DEPTHS] for n in (_SHORT, _LONG))
    cut = [(documents[:, -_SHORT:], answers) for documents, answers in far]
    trial = Trial.begin(
        replace(recall_recipe(), seed=seed), stream, ids, asked.kernels, flops=_RECALL_FLOPS
    )
    for name, network in candidates(trial, asked.only):
        at_short, at_long, control = (
            [recall.accuracy(network, *test) for test in tests] for tests in (near, far, cut)
        )
        results[name] = {
            "retrieval_at_trained_length": statistics.fmean(at_short),
            "retrieval": statistics.fmean(at_long),
            "retrieval_by_depth": at_long,
            "control_by_depth": control,
        }
    return results


def main() -> None:
    options = parser(__doc__)
    add_options(options)
    parts = {"bound": on_text, "retrieval": on_recall}
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    options.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    asked = options.parse_args()
    ways: dict[str, Table] = {name: {} for name in asked.only}
    for seed, part in itertools.product(asked.seeds, asked.parts):
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            results = parts[part](asked, Path(scratch), seed)
            print(seed, results, flush=True)
        for name, figures in results.items():
            for field, value in figures.items():
                ways[name].setdefault(field, []).append(value)
    by_seed = ways.get("default", {}).items()
    means = {field: statistics.fmean(row) for field, row in by_seed if "by_depth" not in field}
    show({**means, "depths": DEPTHS, "chance": recall.CHANCE, **ways}, asked.json)


if __name__ == "__main__":
    main()
