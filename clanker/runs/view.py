"""All that is known of a run without its weights: what reports, lists and comparisons show."""

from collections.abc import Sequence
from dataclasses import dataclass

from clanker.recipe.budget import Budget
from clanker.recipe.files import read_recipe
from clanker.recipe.schema import Recipe
from clanker.runs.status import Status, read_status
from clanker.storage.checkpoint import RECIPE_FILE, Checkpoint
from clanker.storage.costs import dollars_spent, read_events
from clanker.storage.metrics import Event, of_kind
from clanker.storage.records import RunRecord
from clanker.storage.run import RunFolder
from clanker.tables import Table, flattened, to_table


@dataclass(frozen=True)
class RunView:
    status: Status
    events: Sequence[Event]
    recipe: Recipe
    dollars: float | None  # None if no session had a price
    record: RunRecord

    @classmethod
    def of_folder(cls, folder: RunFolder) -> "RunView":
        status, events, record = read_status(folder), read_events(folder), folder.record()
        record = record or Checkpoint.open(folder.path).record.run
        recipe = read_recipe(folder.path / RECIPE_FILE)
        return cls(status, events, recipe, dollars_spent(events), record)

    @property
    def final_validation(self) -> Event | None:
        """That of a finished run's last step."""
        scored = [event for event in of_kind(self.events, "validation") if event.get("val_nelbo")]
        is_final = scored and scored[-1]["step"] == self.status.step
        return scored[-1] if is_final and self.status.state == "finished" else None

    @property
    def state(self) -> str:
        """One that was rolled back went on at a lower learning rate than its recipe gives."""
        state = self.status.state
        return f"{state}, after diverging" if self.status.divergences else state

    @property
    def is_priced(self) -> bool:
        """Whether `dollars` covers every session."""
        sessions = of_kind(self.events, "session")
        return self.dollars is not None and all(each["dollars_per_hour"] for each in sessions)

    @property
    def cost(self) -> str:
        if self.dollars is None:
            return "no price"
        return f"${self.dollars:,.2f}" + ("" if self.is_priced else ", and sessions with no price")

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
