"""All that is known of a run without its weights: what reports, lists and comparisons show."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from clanker.recipe.budget import Budget
from clanker.recipe.schema import Recipe
from clanker.run_control.status import Status
from clanker.run_folder.beside_parent import BesideParent, beside_parent_in
from clanker.run_folder.measured_speed import Speed
from clanker.run_folder.metrics import Event, of_kind
from clanker.run_folder.records import RunRecord
from clanker.run_folder.task_scores import TaskScore, scores_in
from clanker.serialization.tables import Table, flattened, to_table


@dataclass(frozen=True)
class RunView:
    status: Status
    events: Sequence[Event]
    recipe: Recipe
    dollars: float | None  # None if no session had a price
    record: RunRecord
    speed: Speed | None = None  # of its newest weights

    @property
    def score_key(self) -> str:
        """The field of a validation that says how good the run is."""
        return "val_tokens_per_pass" if self.recipe.drafter else "val_nelbo"

    @property
    def final_validation(self) -> Event | None:
        """That of a finished run's last step."""
        scored = [each for each in of_kind(self.events, "validation") if each.get(self.score_key)]
        is_final = scored and scored[-1]["step"] == self.status.step
        return scored[-1] if is_final and self.status.state == "finished" else None

    @property
    def task_scores(self) -> tuple[TaskScore, ...]:
        """Of its newest weights."""
        return scores_in(self.events, self.status.weights_sha256)

    @property
    def beside_parent(self) -> BesideParent | None:
        return beside_parent_in(self.events, self.status.step)

    @property
    def is_priced(self) -> bool:
        """Whether `dollars` covers every session."""
        sessions = of_kind(self.events, "session")
        return self.dollars is not None and all(each["dollars_per_hour"] for each in sessions)

    def as_table(self) -> Table:
        """For --json."""
        measured = {"scores": self.task_scores, "beside_parent": self.beside_parent}
        return {**asdict(self.status), "dollars": self.dollars, **to_table(measured)}

    @property
    def settings(self) -> Table:
        return settings_of(self.recipe, self.record.budget)


def settings_of(recipe: Recipe, budget: Budget | None) -> Table:
    """The budget and every field of the recipe, by the names that --set takes."""
    return {"budget": budget, "optimizer.lr_scale": 1.0, **flattened(to_table(recipe))}


def differing_settings(tables: Sequence[Table]) -> dict[str, list[object]]:
    """Each setting in which they differ, with its value in every table."""
    names = dict.fromkeys(name for table in tables for name in table)
    values = {name: [table.get(name) for table in tables] for name in names}
    return {name: row for name, row in values.items() if any(each != row[0] for each in row)}
