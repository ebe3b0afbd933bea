"""A sweep: its pilots run one after another under one spending cap, and the best is named.

It stores nothing of its own. Each pilot is an ordinary run, so the same command resumes it.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from clanker.console.log import log
from clanker.errors import ClankerError, UsageError
from clanker.launch.options import LaunchOptions
from clanker.monitoring.report import write_report
from clanker.run_control.listing import describe_runs
from clanker.run_control.spending import Balance
from clanker.run_control.view import RunView
from clanker.run_folder.records import MOST_RETRIES
from clanker.serialization.tables import Table
from clanker.sweeps.comparability import (
    Begun,
    check_alike,
    check_command,
    check_text,
    unvaried_settings,
)
from clanker.sweeps.pilots import Pilot
from clanker.sweeps.ranking import Ranking, is_scored, rank, verdict


class Trainer(Protocol):
    """Where the pilots run: this machine, or Modal."""

    def view(self, name: str) -> RunView | None:
        """None if there is no such run yet."""

    def has_limit(self, name: str) -> bool:
        """Whether that run remembers a --max-dollars."""

    def can_afford(self, options: LaunchOptions, balance: Balance) -> bool:
        """Whether what the sweep has left pays for a session of this pilot."""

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

    @property
    def other_differences(self) -> list[str]:
        """The settings that differ and were not varied, such as those derived from a width."""
        begun = [(each, self.views[each.name]) for each in self.pilots if each.name in self.views]
        return unvaried_settings(begun)

    def as_table(self) -> Table:
        ranking, winner, recommended = self.ranking, self.winner, self.recommended
        return {
            "complete": self.is_complete,
            "winner": winner and winner.name,
            "flags": recommended and recommended.flags,
            "lead": ranking and ranking.lead,
            "noise": ranking and ranking.noise,
            "clear": ranking and ranking.is_clear,
            "other_differences": self.other_differences,
            "pilots": [view.as_table() for view in self.views.values()],
            "report": str(self.report),
        }

    def __str__(self) -> str:
        ending = self._advice() if self.is_complete else [self._progress()]
        result = [self._verdict(), self._caveat(), self._unequal_tokens()]
        lines = [describe_runs(self.views), self._total(), *result, *ending]
        return "\n".join([*filter(None, lines), f"The report is in {self.report}."])

    def _total(self) -> str:
        costs = [view.dollars for view in self.views.values() if view.dollars is not None]
        is_whole = all(view.is_priced for view in self.views.values())
        rest = "" if is_whole else ", not counting the sessions that had no price"
        return f"Together they have cost ${sum(costs):,.2f}{rest}." if costs else ""

    def _progress(self) -> str:
        views = (self.views.get(pilot.name) for pilot in self.pilots)
        done = sum(view is not None and view.status.state == "finished" for view in views)
        is_refused = isinstance(self.stopped_by, UsageError)
        advice = "" if is_refused else " The same command goes on with it."
        state = f"{done} of its {len(self.pilots)} pilots are"
        if done == len(self.pilots):
            state = "the winner has yet to run with another seed"
        return f"The sweep is not finished: {state}.{advice}"

    def _advice(self) -> list[str]:
        if (chosen := self.recommended) is None:
            return []
        notes = []
        if chosen is not self.winner:
            notes = ["Of two learning rates that tie, the lower is safer in a long run."]
        elif self.ranking is None:
            notes = ["A better value may lie between it and those that diverged."]
        elif self.ranking.is_clear:
            notes = self._edges(chosen)
        return [*notes, f"For the full run, add: {shlex.join(chosen.flags)}"]

    def _verdict(self) -> str:
        if ranking := self.ranking:
            return str(ranking) if self.is_complete else f"So far, {ranking}"
        if winner := self.winner:
            return f"{winner.name} is the best: every other pilot diverged."
        if not self.is_complete:
            return ""
        if not any(map(is_scored, self.views.values())):
            return "Every pilot diverged. Try lower learning rates."
        return "No winner is named, since these pilots' bounds are of different kinds."

    def _caveat(self) -> str:
        if not (paths := self.other_differences):
            return ""
        return f"These pilots also differ in {', '.join(paths)}, which may account for the result."

    def _unequal_tokens(self) -> str:
        """Equal steps are unequal work if the batch is varied. Equal hours need no such note."""
        scored = list(filter(is_scored, self.views.values()))
        tokens = [view.status.tokens for view in scored if view.record.budget.unit == "steps"]
        if len(set(tokens)) < 2:
            return ""
        return (
            f"In the same steps these pilots saw {min(tokens):,} to {max(tokens):,} tokens. To "
            "compare them at equal cost, give a sweep --tokens or --budget-hours."
        )

    def _edges(self, winner: Pilot) -> list[str]:
        notes = []
        for path, value in winner.varied.items():
            try:
                tried = {float(pilot.varied[path]) for pilot in self.pilots}
            except ValueError:  # not numbers
                continue
            if float(value) == max(tried) or float(value) == min(tried) > 0:
                side = "higher" if float(value) == max(tried) else "lower"
                notes.append(f"The best {path} is at the edge of those tried. Try a {side} one.")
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
        check_alike(self._begun())
        check_command(self._begun(), with_defaults=False)
        for pilot, view in self._begun()[:1]:  # the others have the same data
            check_text(pilot, view)
        is_complete, stopped_by = False, None
        try:
            is_complete = all(map(self._finish, self._pilots)) and self._repeat_winner()
        except ClankerError as error:
            stopped_by = error
        check_alike(self._begun())
        order = [pilot.name for pilot in self._pilots]
        views = {name: self._views[name] for name in [*order, *self._views] if name in self._views}
        if views:
            runs = list(views.values())
            write_report(runs, verdict(runs), report)
        return Outcome(self._pilots, views, stopped_by, is_complete, report)

    def _begun(self) -> Begun:
        """The pilots that have a run, and then their repeats with another seed."""
        repeats = ((pilot, self._views.get(pilot.with_seed(0).name)) for pilot in self._pilots)
        again = [pilot.with_seed(view.recipe.seed) for pilot, view in repeats if view]
        pilots = [pilot for pilot in (*self._pilots, *again) if pilot.name in self._views]
        return [(pilot, self._views[pilot.name]) for pilot in pilots]

    def _repeat_winner(self) -> bool:
        ranking = rank([self._views[pilot.name] for pilot in self._pilots])
        if ranking is None:
            return True
        winner = next(pilot for pilot in self._pilots if pilot.name == ranking.winner)
        return self._finish(winner.with_seed(self._views[winner.name].recipe.seed + 1))

    def _finish(self, pilot: Pilot) -> bool:
        """Whether it is over, which one that kept diverging is too."""
        name, view = pilot.name, self._views.get(pilot.name)
        if view and (view.status.divergences > MOST_RETRIES or view.final_validation):
            return True
        check_alike(self._begun())
        if view is None:
            check_command(self._begun(), with_defaults=True)
        limit = self._limit_for(pilot)
        log.info("Pilot %s.", name)
        try:
            self._trainer.train(pilot.options, limit)
        except ClankerError:
            if (view := self._look_at(name)) is None or view.status.divergences <= MOST_RETRIES:
                raise
            return True
        if (view := self._look_at(name)) and view.status.state == "finished":
            return True
        self._limit_for(pilot)  # to name the cause, if it was the money and not the time box
        return False

    def _look_at(self, name: str) -> RunView | None:
        if view := self._trainer.view(name):
            self._views[name] = view
        return view

    @cached_property
    def _had_limit(self) -> bool:
        """Asked once, since on Modal it reads every pilot's ledger."""
        return any(map(self._trainer.has_limit, self._views))

    def _limit_for(self, pilot: Pilot) -> float | None:
        """A pilot's own limit is whatever the others have left. Too little for it is refused."""
        if self._max_dollars is None:
            if self._had_limit:
                raise UsageError(
                    "This sweep has run under a spending limit. Give --max-dollars again, as the "
                    "most that all its pilots together may cost."
                )
            return None
        costs = {name: view.dollars or 0 for name, view in self._views.items()}
        spent = sum(costs.values())
        balance = Balance(spent, self._max_dollars)
        if spent >= self._max_dollars or not self._trainer.can_afford(pilot.options, balance):
            raise UsageError(f"The sweep stops, since {balance.limit_reached}.")
        return self._max_dollars - spent + costs.get(pilot.name, 0)
