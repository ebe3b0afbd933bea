"""The commands that carry a plan out. Each has a limit on what it can spend."""

import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.console.suggestions import MODAL_RUN
from clanker.data.options import PrepOptions
from clanker.options import to_arguments
from clanker.planning.estimate import Plan
from clanker.planning.quote import LR_SCALES, PILOT_STEPS, Quote, pilot_of
from clanker.recipe.options import DEFAULT_HOURS, RecipeOptions

_DEFAULT_SOURCE_BILLIONS = 10
_LARGE_SOURCE = "hf:HuggingFaceFW/fineweb-edu:sample-350BT"
_BUDGET_FLAGS = {"hours": "--budget-hours", "tokens": "--tokens", "steps": "--steps"}


@dataclass(frozen=True)
class Commands:
    quote: Quote
    run: str
    smoke: str | None = None
    sweep: str | None = None


@dataclass(frozen=True)
class Launcher:
    """Where the plan would run, and on which text."""

    modal_gpu: str | None  # None on a rented box
    data: PrepOptions
    data_dir: Path | None  # prepared already, for a model that has no tokenizer of its own

    def commands(self, quote: Quote, recipe: RecipeOptions) -> Commands:
        if quote.plan.is_prepared:
            return Commands(quote, self._train(quote, recipe))
        return Commands(
            quote,
            self._launch(quote, recipe),
            self._smoke(quote, recipe) if quote.smoke_limit else None,
            self._sweep(quote, recipe) if quote.sweep_limit else None,
        )

    def free_flags(self, plan: Plan, recipe: RecipeOptions) -> list[str]:
        """A launcher's, on a machine that has no price."""
        data = spaced_arguments(self._data_for(plan))
        return [*_model_flags(plan, recipe), *_budget_flags(plan), *data]

    def _train(self, quote: Quote, recipe: RecipeOptions) -> str:
        """train.py runs one session and has no --max-dollars, so its time box is the limit."""
        plan, machine = quote.plan, quote.plan.machine
        ranks = ["torchrun", "--nproc-per-node", str(machine.count)]
        hours = math.floor(100 * quote.run_limit / machine.dollars_per_hour) / 100
        return shlex.join(
            [
                *(ranks if machine.count > 1 else ["python"]),
                *("train.py", "--data-dir", str(self.data_dir)),
                *("--ckpt-dir", f"checkpoints/{recipe.size or plan.recipe.base}"),
                *spaced_arguments(recipe),
                *_budget_flags(plan),
                *("--hours", f"{hours:g}", "--dollars-per-hour", f"{machine.dollars_per_hour:g}"),
            ]
        )

    def _launch(self, quote: Quote, recipe: RecipeOptions) -> str:
        plan, hours = quote.plan, quote.venue.session_hours
        flags = [*_model_flags(plan, recipe), *_budget_flags(plan)]
        if hours != DEFAULT_HOURS:
            flags += ["--hours", f"{hours:g}"]
        rest = self._line(flags, self._data_for(plan), plan, quote.run_limit)
        is_chain = quote.venue.sessions(plan) > 1
        if self.modal_gpu is None:
            return f"python a100_train.py {rest}{' --chain' if is_chain else ''}"
        if is_chain:
            return f"modal deploy modal_app.py && modal run modal_app.py chain {rest}"
        return f"modal run --detach modal_app.py {rest}"

    def _smoke(self, quote: Quote, recipe: RecipeOptions) -> str:
        plan = quote.plan
        flags, data = ["--smoke", *_model_flags(plan, recipe)], self._data_for(plan)
        program = MODAL_RUN if self.modal_gpu else "python a100_train.py"
        return f"{program} {self._line(flags, data, plan, quote.smoke_limit)}"

    def _sweep(self, quote: Quote, recipe: RecipeOptions) -> str:
        plan = quote.plan
        flags = _model_flags(plan, recipe, name_suffix="-sweep")
        flags += ["--lr-scale", ",".join(LR_SCALES), "--steps", str(PILOT_STEPS)]
        data = replace(self._data_for(plan), scale=self._data_for(pilot_of(plan)).scale)
        program = MODAL_RUN if self.modal_gpu else "clanker"
        return f"{program} sweep {self._line(flags, data, plan, quote.sweep_limit)}"

    def _line(self, flags: list[str], data: PrepOptions, plan: Plan, limit: float) -> str:
        machine = ["--dollars-per-hour", f"{plan.machine.dollars_per_hour:g}"]
        if self.modal_gpu:
            machine = ["--gpu", self.modal_gpu]
        cap = ["--max-dollars", f"{limit:.2f}"]
        return shlex.join([*flags, *spaced_arguments(data), *machine, *cap])

    def _data_for(self, plan: Plan) -> PrepOptions:
        data = self.data
        if plan.tokens_to_prepare < plan.train_tokens:
            data = replace(data, scale=plan.tokens_to_prepare / 1e9)
        has_source = data.source or plan.recipe.data.source
        if not has_source and (data.scale or 0) > _DEFAULT_SOURCE_BILLIONS:
            data = replace(data, source=(_LARGE_SOURCE,))
        return data


def _model_flags(plan: Plan, recipe: RecipeOptions, name_suffix: str = "") -> list[str]:
    name = [] if recipe.size else ["--run", f"{plan.recipe.base}{name_suffix}"]
    return [*name, *spaced_arguments(recipe)]


def _budget_flags(plan: Plan) -> list[str]:
    budget = plan.budget
    if budget.epochs:
        return ["--epochs", f"{budget.epochs:g}"]
    total = f"{budget.total:g}" if budget.unit == "hours" else f"{budget.total:.0f}"
    return [_BUDGET_FLAGS[budget.unit], total]


def spaced_arguments(options: object) -> list[str]:
    return [word for argument in to_arguments(options) for word in argument.split("=", 1)]
