"""The command that carries a plan out."""

import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from clanker.data.options import PrepOptions
from clanker.options import to_arguments
from clanker.planning.estimate import Plan
from clanker.recipe.options import DEFAULT_HOURS, RecipeOptions

_DEFAULT_SOURCE_BILLIONS = 10
_LARGE_SOURCE = "hf:HuggingFaceFW/fineweb-edu:sample-350BT"
_BUDGET_FLAGS = {"hours": "--budget-hours", "tokens": "--tokens", "steps": "--steps"}


@dataclass(frozen=True)
class Launcher:
    """Where the plan would run, and on which text."""

    session_hours: float
    modal_gpu: str | None  # None on a rented box
    own_price: float | None
    data: PrepOptions
    data_dir: Path | None  # prepared already, for a model that has no tokenizer of its own

    def command(self, plan: Plan, recipe: RecipeOptions) -> str:
        run = recipe.size or plan.recipe.base
        budget = plan.budget
        total = f"{budget.total:g}" if budget.unit == "hours" else f"{budget.total:.0f}"
        flags = [*spaced_arguments(recipe), _BUDGET_FLAGS[budget.unit], total]
        data_dir, hours = None if plan.parent else self.data_dir, self.session_hours
        if data_dir and plan.sessions(hours) > 1:  # train.py has no chain, so it gets one session
            hours = math.ceil(1.1 * plan.hours)
        if hours != DEFAULT_HOURS:
            flags += ["--hours", f"{hours:g}"]
        if self.own_price:
            flags += ["--dollars-per-hour", f"{self.own_price:g}"]
        if data_dir:
            count = plan.machine.count
            program = ["torchrun", "--nproc-per-node", str(count)] if count > 1 else ["python"]
            folders = ["--data-dir", str(data_dir), "--ckpt-dir", f"checkpoints/{run}"]
            return shlex.join([*program, "train.py", *folders, *flags])
        flags = [
            *([] if recipe.size else ["--run", run]),
            *flags,
            *spaced_arguments(self._data_for(plan)),
        ]
        is_chain = plan.sessions(self.session_hours) > 1
        if self.modal_gpu is None:
            return shlex.join(
                ["python", "a100_train.py", *flags, *(["--chain"] if is_chain else [])]
            )
        rest = shlex.join([*flags, "--gpu", self.modal_gpu])
        if is_chain:
            return f"modal deploy modal_app.py && modal run modal_app.py chain {rest}"
        return f"modal run --detach modal_app.py {rest}"

    def _data_for(self, plan: Plan) -> PrepOptions:
        data = self.data
        if plan.tokens_to_prepare < plan.train_tokens:
            data = replace(data, scale=plan.tokens_to_prepare / 1e9)
        if data.source is None and (data.scale or 0) > _DEFAULT_SOURCE_BILLIONS:
            data = replace(data, source=(_LARGE_SOURCE,))
        return data


def spaced_arguments(options: object) -> list[str]:
    return [word for argument in to_arguments(options) for word in argument.split("=", 1)]
