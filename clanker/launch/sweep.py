"""A sweep: its pilots run one after another under one spending cap, and the best is named.

It stores nothing of its own. Each pilot is an ordinary run, so the same command resumes it.
"""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from clanker.errors import ClankerError, UsageError
from clanker.launch.options import LaunchOptions
from clanker.launch.pilots import Pilot
from clanker.log import log
from clanker.recipe.resolve import check_agrees
from clanker.runs.listing import describe_runs
from clanker.runs.ranking import Ranking, is_scored, rank
from clanker.runs.view import RunView
from clanker.storage.records import MOST_RETRIES
from clanker.tables import Table
from clanker.watching.report import write_report


class Trainer(Protocol):
    """Where the pilots run: this machine, or Modal."""

    def view(self, name: str) -> RunView | None:
        """None if there is no such run yet."""

    def train(self, options: LaunchOptions, max_dollars: float | None) -> None:
        """One session. Raises ClankerError if it fails or is refused."""


@dataclass(frozen=True)
class Outcome:
    pilots: Sequence[Pilot]
    views: dict[str, RunView]
    stopped_by: ClankerError | None
    is_complete: bool
    report: Path

    @cached_property
    def ranking(self) -> Ranking | None:
        return rank(list(self.views.values()))

    @property
    def winner(self) -> Pilot | None:
        """The only pilot that did not diverge wins too."""
        sound = [name for name, view in self.views.items() if is_scored(view)]
        alone = sound[0] if self.is_complete and len(sound) == 1 else None
        name = ranking.winner if (ranking := self.ranking) else alone
        return next((pilot for pilot in self.pilots if pilot.name == name), None)

    @property
    def recommended(self) -> Pilot | None:
        """The winner, unless it ties with a lower learning rate, which is safer in a long run."""
        ranking, winner = self.ranking, self.winner
        if ranking is None or winner is None or ranking.is_clear:
            return winner
        second = next(pilot for pilot in self.pilots if pilot.name == ranking.runner_up)
        return second if second.is_slower_than(winner) else winner

    def as_table(self) -> Table:
        ranking, winner, recommended = self.ranking, self.winner, self.recommended
        return {
            "complete": self.is_complete,
            "winner": winner and winner.name,
            "flags": recommended and recommended.flags,
            "lead": ranking and ranking.lead,
            "noise": ranking and ranking.noise,
            "clear": ranking and ranking.is_clear,
            "pilots": [{**asdict(v.status), "dollars": v.dollars} for v in self.views.values()],
            "report": str(self.report),
        }

    def __str__(self) -> str:
        lines = [describe_runs(self.views), self._verdict()]
        if self.is_complete and (chosen := self.recommended):
            if chosen is not self.winner:
                lines.append("Of two learning rates that tie, the lower is safer in a long run.")
            elif self.ranking is None or self.ranking.is_clear:
                lines += self._edges(chosen)
            lines.append(f"For the full run, add: {shlex.join(chosen.flags)}")
        if not self.is_complete:
            lines.append("The sweep is not finished. The same command goes on with it.")
        return "\n".join([*filter(None, lines), f"The report is in {self.report}."])

    def _verdict(self) -> str:
        if ranking := self.ranking:
            return str(ranking)
        if winner := self.winner:
            return f"{winner.name} is the best: every other pilot diverged."
        if not self.is_complete:
            return ""
        if not any(map(is_scored, self.views.values())):
            return "Every pilot diverged. Try lower learning rates."
        return "No winner is named, since these pilots' bounds are of different kinds."

    def _edges(self, winner: Pilot) -> list[str]:
        notes = []
        for path, value in winner.varied.items():
            try:
                tried = {float(pilot.varied[path]) for pilot in self.pilots}
            except ValueError:  # not numbers
                continue
            if float(value) == max(tried) or float(value) == min(tried) > 0:
                notes.append(f"The best {path} is at the edge of those tried. Try one beyond it.")
        return notes


class Sweep:
    def __init__(
        self, pilots: Sequence[Pilot], trainer: Trainer, max_dollars: float | None
    ) -> None:
        self._pilots, self._trainer, self._max_dollars = pilots, trainer, max_dollars
        names = [name for pilot in pilots for name in (pilot.name, pilot.with_seed(0).name)]
        self._views = {name: view for name in names if (view := trainer.view(name))}

    def run(self, report: Path) -> Outcome:
        """The winner runs once more with another seed, which shows the noise of the comparison."""
        is_complete, stopped_by = False, None
        try:
            is_complete = all(map(self._finish, self._pilots)) and self._repeat_winner()
        except ClankerError as error:
            stopped_by = error
        order = [pilot.name for pilot in self._pilots]
        views = {name: self._views[name] for name in [*order, *self._views] if name in self._views}
        if views:
            write_report(list(views.values()), report)
        return Outcome(self._pilots, views, stopped_by, is_complete, report)

    def _repeat_winner(self) -> bool:
        ranking = rank([self._views[pilot.name] for pilot in self._pilots])
        if ranking is None:
            return True
        winner = next(pilot for pilot in self._pilots if pilot.name == ranking.winner)
        return self._finish(winner.with_seed(self._views[winner.name].recipe.seed + 1))

    def _finish(self, pilot: Pilot) -> bool:
        """Whether it is over, which one that kept diverging is too."""
        name, view = pilot.name, self._views.get(pilot.name)
        if view and (view.status.divergences > MOST_RETRIES or _is_done(view, pilot)):
            return True
        log.info("Pilot %s.", name)
        try:
            self._trainer.train(pilot.options, self._limit_for(name))
        except ClankerError:
            if (view := self._look_at(name)) is None or view.status.divergences <= MOST_RETRIES:
                raise
            return True
        return (view := self._look_at(name)) is not None and view.status.state == "finished"

    def _look_at(self, name: str) -> RunView | None:
        if view := self._trainer.view(name):
            self._views[name] = view
        return view

    def _limit_for(self, name: str) -> float | None:
        """A pilot's own limit is whatever the others have left."""
        if self._max_dollars is None:
            return None
        spent = sum(view.dollars or 0 for other, view in self._views.items() if other != name)
        if spent >= self._max_dollars:
            raise UsageError(
                f"The spending limit is reached: ${spent:,.2f} of ${self._max_dollars:,.2f} is "
                "spent. Raise --max-dollars to go on."
            )
        return self._max_dollars - spent


def _is_done(view: RunView, pilot: Pilot) -> bool:
    """Refuses a pilot of this name that was run with other options."""
    check_agrees(view.recipe, pilot.options.train.recipe)
    same_budget = view.status.budget == str(pilot.options.train.budget.chosen())
    return view.final_validation is not None and same_budget
