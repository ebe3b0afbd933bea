"""The pilots of a sweep: one short run for each combination of the given values."""

import itertools
import math
import re
from dataclasses import dataclass, replace

from clanker.errors import UsageError
from clanker.launch.checks import check_values
from clanker.launch.options import LaunchOptions
from clanker.options import Lines, option
from clanker.recipe.options import BudgetOptions
from clanker.recipe.overrides import parse_override, split_assignment
from clanker.recipe.resolve import chosen_size, new_recipe
from clanker.run_folder.run import check_run_name, shortened

DEFAULT_STEPS = 200
MOST_PILOTS = 64
_LONGEST_NAME = 56  # which leaves room for a repeat's suffix
_LR_SCALE = "optimizer.lr_scale"
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
SWEEP_HELP = {  # of the options that mean something else in a sweep
    "run": "The sweep's name, with which its pilots' names begin. [default: SIZE-sweep]",
    "steps": f"Each pilot's length, in optimizer steps. [default: {DEFAULT_STEPS}]",
    "tokens": "Each pilot's length, in tokens.",
    "epochs": "Each pilot's length, in passes over the data.",
    "budget_hours": "Each pilot's length, in hours of training steps.",
    "max_dollars": "The spending limit of all the pilots together. Give it each time.",
}


@dataclass(frozen=True)
class SweepOptions:
    """These stand in for a launcher's options of the same names."""

    lr_scale: tuple[str, ...] | None = option(
        "The multiples of the learning rates to try, such as 0.5,1,2.",
        Lines(),
        metavar="X,Y,...",
        multiple=True,
    )
    set: tuple[str, ...] | None = option(
        "A field of the recipe, and the values to try, as in batch=8,16. Repeatable.",
        Lines(),
        metavar="TABLE.FIELD=X,Y,...",
        multiple=True,
    )


@dataclass(frozen=True)
class Pilot:
    options: LaunchOptions
    varied: dict[str, str]  # each field's value, as --set takes it

    @property
    def name(self) -> str:
        return str(self.options.run)

    @property
    def flags(self) -> list[str]:
        """What gives a full run this pilot's values."""
        pairs = (
            ("--lr-scale", value) if path == _LR_SCALE else ("--set", f"{path}={value}")
            for path, value in self.varied.items()
        )
        return [word for pair in pairs for word in pair]

    def is_slower_than(self, other: "Pilot") -> bool:
        """Whether it differs from `other` only by a lower --lr-scale."""
        differing = [path for path, value in self.varied.items() if value != other.varied[path]]
        if differing != [_LR_SCALE]:
            return False
        return float(self.varied[_LR_SCALE]) < float(other.varied[_LR_SCALE])

    def with_seed(self, seed: int) -> "Pilot":
        recipe = self.options.train.recipe
        kept = tuple(text for text in recipe.set or () if split_assignment(text)[0] != "seed")
        train = replace(self.options.train, recipe=replace(recipe, seed=seed, set=kept))
        return replace(self, options=replace(self.options, run=f"{self.name}-again", train=train))


def sweep_name(options: LaunchOptions) -> str:
    size = chosen_size(replace(options.train.recipe, lr_scale=None, set=None))
    return check_run_name(options.run or f"{size}-sweep")


def plan_pilots(options: LaunchOptions, asked: SweepOptions) -> list[Pilot]:
    """Every value is checked here, before anything is spent."""
    choices = _choices(asked)
    varied = [path for path, values in choices.items() if len(values) > 1]
    _check_sweep(options, varied, math.prod(map(len, choices.values())))
    train, pilots = options.train, []
    budget = train.budget if train.budget.chosen() else BudgetOptions(steps=DEFAULT_STEPS)
    for values in itertools.product(*choices.values()):
        chosen = dict(zip(choices, values, strict=True))
        assignments = tuple(f"{path}={chosen[path]}" for path in chosen if path != _LR_SCALE)
        lr_scale = float(chosen[_LR_SCALE]) if _LR_SCALE in chosen else None
        recipe = replace(train.recipe, lr_scale=lr_scale, set=assignments)
        own = {path: chosen[path] for path in varied}
        name = _pilot_name(sweep_name(options), own)
        each = replace(options, run=name, train=replace(train, recipe=recipe, budget=budget))
        check_values(each)
        if recipe.init_from is None:  # a parent's shape is not known yet
            new_recipe(recipe)
        pilots.append(Pilot(each, own))
    return pilots


def _choices(asked: SweepOptions) -> dict[str, list[str]]:
    """Each field's values. A number has one spelling, so that 1 and 1.0 name the same pilot."""
    found: dict[str, dict[object, str]] = {}
    assignments = [*(f"{_LR_SCALE}={text}" for text in asked.lr_scale or ()), *(asked.set or ())]
    for path, listed in map(split_assignment, assignments):
        values = [each.strip() for each in _COMMA_OUTSIDE_BRACKETS.split(listed) if each.strip()]
        for value in values or [listed]:
            override = parse_override(f"{path}={value}")
            is_number = isinstance(override.value, float)
            spelled = repr(override.value).removesuffix(".0") if is_number else value
            found.setdefault(override.path, {}).setdefault(override.value, spelled)
    return {path: list(values.values()) for path, values in found.items()}


def _check_sweep(options: LaunchOptions, varied: list[str], count: int) -> None:
    if not varied:
        raise UsageError(
            "A sweep needs two or more values to try, such as --lr-scale 0.5,1,2 or "
            "--set optimizer.weight_decay=0,0.1."
        )
    if count > MOST_PILOTS:
        raise UsageError(f"That is {count:,} pilots, and a sweep has {MOST_PILOTS} at most.")
    for path in varied:
        if path.startswith("data.") or path == "seed":
            raise UsageError(
                f"A sweep cannot vary {path}. Its pilots share their data and their seed, so that "
                "their scores compare."
            )
    if options.train.mirror.repo:
        raise UsageError("A mirror holds one run, and a sweep has several. Leave --hf-repo out.")
    if options.train.session.val_every == 0:
        raise UsageError("A sweep compares validation scores. Leave --val-every 0 out.")


def _pilot_name(sweep: str, varied: dict[str, str]) -> str:
    """It depends only on the pilot's own values, so a sweep can be given more of them later."""
    parts = (f"{path.removeprefix('optimizer.')}-{value}" for path, value in varied.items())
    name = re.sub(r"[^A-Za-z0-9._]+", "-", "-".join([sweep, *parts])).rstrip("-")
    return shortened(name, _LONGEST_NAME)
