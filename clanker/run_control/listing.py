"""Several runs in a line each: for `clanker runs`, Modal's `list`, a sweep and the report."""

from collections.abc import Iterable, Mapping

from clanker.console.log import format_duration, format_table
from clanker.recipe.budget import in_words
from clanker.run_control.status import Status
from clanker.run_control.view import RunView

Row = dict[str, str]  # by column


def status_row(status: Status) -> Row:
    score = "" if status.val_nelbo is None else f"{status.val_nelbo:.3f}"
    if status.val_tokens_per_pass is not None:
        score = f"{status.val_tokens_per_pass:.2f} tokens a pass"
    return {
        "Run": status.name,
        "State": status.state,
        "Progress": f"{status.progress:.1%}",
        "Budget": in_words(status.budget),
        "Step": f"{status.step:,}",
        "Tokens": f"{status.tokens:,}",
        "Time": format_duration(status.hours_charged * 3600),
        "Bound": score,
    }


def run_row(run: RunView) -> Row:
    """A run that was rolled back went on at a lower learning rate than its recipe gives."""
    state = run.status.state + (", after diverging" if run.status.divergences else "")
    cost = "no price"
    if run.dollars is not None:
        cost = f"${run.dollars:,.2f}" + ("" if run.is_priced else ", and sessions with no price")
    recipe = f"{run.recipe.size}, {run.recipe.base}"
    if run.recipe.lora_rank:
        recipe += f", LoRA {run.recipe.lora_rank}"
    own = {"Recipe": recipe, "State": state, "Cost": cost}
    return {**status_row(run.status), **own}


def format_rows(rows: Iterable[Row], *columns: str) -> str:
    return format_table([columns, *([row.get(column, "") for column in columns] for row in rows)])


def describe_runs(runs: Mapping[str, RunView]) -> str:
    rows = ({**run_row(run), "Run": name} for name, run in runs.items())
    columns = ("Run", "Recipe", "State", "Progress", "Budget", "Time", "Bound", "Cost")
    return "\n\n".join(filter(None, [format_rows(rows, *columns), describe_scores(runs)]))


def score_rows(runs: Mapping[str, RunView]) -> list[list[str]]:
    """A header and a row for each task, with a column for each run that has any scores."""
    scores = {name: run.task_scores for name, run in runs.items() if run.task_scores}
    cells = {
        name: {f"{score.label}, {score.metric}": score.in_short for score in each}
        for name, each in scores.items()
    }
    tasks = dict.fromkeys(task for column in cells.values() for task in column)
    rows = [[task, *(column.get(task, "") for column in cells.values())] for task in tasks]
    return [["Task", *cells], *rows] if rows else []


def describe_scores(runs: Mapping[str, RunView]) -> str:
    return format_table(rows) if (rows := score_rows(runs)) else ""
