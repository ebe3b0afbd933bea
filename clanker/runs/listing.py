"""Several runs, in a line each."""

from collections.abc import Mapping

from clanker.log import format_duration, format_table
from clanker.recipe.budget import in_words
from clanker.runs.view import RunView


def describe_runs(runs: Mapping[str, RunView]) -> str:
    rows = [("Run", "Recipe", "State", "Progress", "Budget", "Time", "Bound", "Cost")]
    for name, run in runs.items():
        status = run.status
        rows.append(
            (
                name,
                f"{run.recipe.size}, {run.recipe.base}",
                run.state,
                f"{status.progress:.0%}",
                in_words(status.budget),
                format_duration(status.hours_charged * 3600),
                "" if status.val_nelbo is None else f"{status.val_nelbo:.3f}",
                run.cost,
            )
        )
    return format_table(rows)
