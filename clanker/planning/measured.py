"""The speed that an earlier run of the same work reached on the same GPUs: a pilot, or --smoke."""

import itertools
import shutil
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.devices.gpu_specs import Card, card_named
from clanker.errors import ClankerError
from clanker.recipe.files import read_recipe
from clanker.recipe.schema import Recipe, Stage
from clanker.run_folder.checkpoint import RECIPE_FILE
from clanker.run_folder.metrics import Event, parse_metrics
from clanker.run_folder.run import METRICS_FILE

_SMOKE_RESULTS = ".smoke-results"
_STEPS_READ = 2000  # of a run, evenly spaced, so that `plan` still answers at once


@dataclass(frozen=True)
class MeasuredSpeed:
    source: str  # in words
    tokens_per_second: dict[Stage, float]


def keep_smoke_results(smoke_run: Path, runs_root: Path) -> None:
    kept = runs_root / _SMOKE_RESULTS / smoke_run.name
    kept.mkdir(parents=True, exist_ok=True)
    for name in (RECIPE_FILE, METRICS_FILE):
        shutil.copyfile(smoke_run / name, kept / name)


def find_speed(runs_root: Path, recipe: Recipe, card: Card, count: int) -> MeasuredSpeed | None:
    """From the newest run under `runs_root` whose steps were this recipe's, on these cards."""
    pattern = f"*/{METRICS_FILE}"
    files = [*runs_root.glob(pattern), *(runs_root / _SMOKE_RESULTS).glob(pattern)]
    for path in sorted(files, key=lambda path: -path.stat().st_mtime):
        try:
            theirs = read_recipe(path.with_name(RECIPE_FILE))
        except ClankerError:
            continue
        if _work_of(theirs) != _work_of(recipe):
            continue
        if speeds := _speeds(_sampled_events(path), card, count):
            is_smoke = path.parent.parent.name == _SMOKE_RESULTS
            source = f"the {'smoke run of' if is_smoke else 'run'} {path.parent.name}"
            return MeasuredSpeed(source, {recipe.stages[n - 1]: s for n, s in speeds.items()})
    return None


def _work_of(recipe: Recipe) -> object:
    """What decides the time of a step."""
    stages = [
        (replace(stage, until=1, lr_scale=1), recipe.step_shape(stage)) for stage in recipe.stages
    ]
    parent = recipe.drafter and (recipe.drafter.parent.model_type, recipe.drafter.parent.n_layers)
    ranks = (recipe.adapter_rank, recipe.lora_rank)
    return recipe.model, parent, ranks, recipe.optimizer.kind, stages


def _sampled_events(path: Path) -> list[Event]:
    lines = path.read_bytes().splitlines()
    stride = len(lines) // _STEPS_READ + 1
    return parse_metrics(
        line for number, line in enumerate(lines) if number % stride == 0 or b'"session"' in line
    )


def _speeds(events: list[Event], card: Card, count: int) -> dict[int, float]:
    """By stage. A session's first step is left out, since it pays for warming up."""
    speeds, on_these_cards = defaultdict(list), False
    for before, event in itertools.pairwise(events):
        if before["event"] == "session":
            named, ranks = card_named(before["hardware"]), before["ranks"]
            on_these_cards = named is not None and named.name == card.name and ranks == count
        elif on_these_cards and event["event"] == "step":
            speeds[event["stage"]].append(event["tokens_per_second"])
    return {stage: statistics.median(values) for stage, values in speeds.items()}
