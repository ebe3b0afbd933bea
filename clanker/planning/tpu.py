"""Plans for the free TPUs of Kaggle and Colab, whose price is a quota of hours."""

import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from clanker.console.log import format_bytes, format_table
from clanker.devices.gpu_specs import TPU_V5E
from clanker.errors import UsageError
from clanker.planning.estimate import ASSUMED_MFU, Machine, Plan, training_hours
from clanker.planning.render import as_table, format_count, format_ratio
from clanker.recipe.memory import USABLE_SHARE, ChipMemory, Memory
from clanker.serialization.tables import Table

TPU_NAMES = "TPU-v5e-8 and TPU-v5e-1"
KAGGLE_HOURS_A_WEEK = 20  # as its users report it
SESSION_HOURS = {8: 8.5, 1: 1.25}  # time boxes within the 9 and the 1.5 hours that users report


def tpu_named(text: str) -> Machine | None:
    """None if the text names no TPU at all."""
    bare = re.sub(r"[\s_:-]", "", text.upper()).removeprefix("TPU")
    if bare in ("V5E8", "V5E1"):
        return Machine(TPU_V5E, int(bare[-1]))
    if "TPU" in text.upper():
        raise UsageError(f"Unknown TPU {text!r}. There are plans for {TPU_NAMES}.")
    return None


@dataclass(frozen=True)
class TpuPlan(Plan):
    @property
    def _memory(self) -> Memory:
        return ChipMemory(self.recipe, self.vocab_size, chips=self.machine.count)

    def weeks(self, session_hours: float) -> float | None:
        """Of Kaggle's quota. Colab states none."""
        overhead = self.sessions(session_hours) * (session_hours - training_hours(session_hours))
        return (self.hours + overhead) / KAGGLE_HOURS_A_WEEK if self.machine.count > 1 else None

    def table(self, session_hours: float) -> Table:
        weeks = self.weeks(session_hours)
        return as_table(self, session_hours) | {"quota_weeks": weeks and round(weeks, 2)}


def describe_tpu(plans: Sequence[TpuPlan], hours: float) -> str:
    first, on_kaggle = plans[0], plans[0].machine.count > 1
    rows = [("Model", "Parameters", "GiB a chip", "Tokens", "Passes", "Sessions", "Weeks", "")]
    for plan in plans:
        table, notes = plan.table(hours), []
        if not plan.fits:
            notes.append("does not fit")
        elif any(fit and fit.recompute for fit in map(plan.fit, plan.recipe.stages)):
            notes.append("recomputes")
        if plan.overfits:
            notes.append(f"overfits after about {plan.useful_passes:.0f} passes")
        size = (format_count(plan.parameters), f"{table['memory_bytes'] / 2**30:.1f}")
        length = (format_count(plan.tokens), format_ratio(plan.passes), str(table["sessions"]))
        weeks = f"{math.ceil(10 * table['quota_weeks']) / 10:g}" if on_kaggle else ""
        rows.append((plan.recipe.size, *size, *length, weeks, "; ".join(notes)))
    quota = f"Weeks are of Kaggle's free {KAGGLE_HOURS_A_WEEK} hours."
    return "\n".join(
        [
            f"{first.budget} on {first.machine}. Estimated, at {ASSUMED_MFU:.0%} of its peak "
            "speed. Nothing has run on a TPU, and the memory is arithmetic.",
            format_table(rows, indent=2),
            f"A chip has {USABLE_SHARE * TPU_V5E.memory_gib:.1f} GiB to use, and a session "
            f"{hours:g} h. {quota if on_kaggle else 'Colab states no quota.'}",
        ]
    )


def describe_command(plan: Plan, cut: Plan, flags: Sequence[str], hours: float) -> str:
    """`flags` are those of `cut`, which is `plan` with no more budget than is of use."""
    if not plan.fits:
        return "Nothing fits. Take a smaller --size or --seq-len."
    table, options = as_table(cut, hours), ["--device", "tpu", *flags]
    command = ["python", "a100_train.py", *options, "--hours", f"{hours:g}", "--mirror-data"]
    lines = [
        f"Its sessions keep no disk, so it needs a mirror: {format_bytes(table['mirror_bytes'])} "
        f"at most, and {format_bytes(table['data_bytes'])} for the tokens.",
        f"  {shlex.join(command)} --hf-repo YOU/NAME",
        f"In docs/free_tpu.ipynb, that is OPTIONS = {json.dumps(options)}",
    ]
    if cut.budget != plan.budget:
        lines.insert(0, f"More would overfit, so the command is cut to {cut.budget}.")
    return "\n".join(lines)
