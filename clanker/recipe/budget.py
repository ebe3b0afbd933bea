"""A run's counters, its budget, and the progress that follows from the two.

Progress is the share of the budget spent, from 0 to 1. When the budget changes, what is left of
the schedule is fitted to what is left of the budget, so progress never jumps.
"""

import math
from dataclasses import dataclass
from typing import Literal

Unit = Literal["hours", "tokens", "steps"]


@dataclass(frozen=True)
class Counters:
    """Beside weights and optimizer, all the state that a run has."""

    step: int = 0
    rows: int = 0
    tokens: int = 0
    seconds: float = 0.0  # wall time in training steps
    skipped_steps: int = 0
    answer_steps: int | None = None  # a drafter's first steps, in which its parent answers prompts

    @property
    def training_steps(self) -> int:
        return self.step - (self.answer_steps or 0)

    def spent(self, unit: Unit) -> float:
        spent = {"hours": self.seconds / 3600, "tokens": self.tokens, "steps": self.training_steps}
        return spent[unit]


@dataclass(frozen=True)
class Budget:
    unit: Unit
    total: float
    epochs: float | None = None  # if it was given in those. `total` then has their tokens

    @classmethod
    def of_epochs(cls, epochs: float, epoch_tokens: float = math.inf) -> "Budget":
        """Until the data is known, it has no end."""
        return cls("tokens", epochs * epoch_tokens, epochs)

    @property
    def awaits_data(self) -> bool:
        return math.isinf(self.total)

    def over(self, epoch_tokens: float) -> "Budget":
        """The same budget, for data of which one pass takes so many tokens."""
        return self.of_epochs(self.epochs, epoch_tokens) if self.epochs else self

    def part(self, amount: float) -> "Budget":
        """So much of it, in the terms that it was given in."""
        return Budget(
            self.unit, amount, self.epochs and round(self.epochs * amount / self.total, 2)
        )

    @property
    def label(self) -> str:
        """As `status --json` gives it, where the unit is always plural."""
        if self.epochs:
            return f"{self.epochs:g} epochs"
        amount = f"{self.total:g}" if self.unit == "hours" else f"{self.total:,.0f}"
        return f"{amount} {self.unit}"

    def __str__(self) -> str:
        return in_words(self.label)


def in_words(label: str) -> str:
    return label.removesuffix("s") if label.startswith("1 ") else label


@dataclass(frozen=True)
class BudgetSchedule:
    """A budget, and where the run stood when that budget was set."""

    budget: Budget
    from_spent: float = 0.0
    from_progress: float = 0.0

    def progress(self, counters: Counters) -> float:
        spent = counters.spent(self.budget.unit)
        if spent >= self.budget.total:
            return 1.0
        share = (spent - self.from_spent) / (self.budget.total - self.from_spent)
        return self.from_progress + share * (1 - self.from_progress)

    def is_finished(self, counters: Counters, budget: Budget | None = None) -> bool:
        """Whether the schedule has ended, and `budget`, if it is a new one, asks for no more."""
        budgets = (self.budget, budget or self.budget)
        return all(counters.spent(each.unit) >= each.total for each in budgets)

    def refit(self, budget: Budget, counters: Counters) -> "BudgetSchedule":
        if budget == self.budget:
            return self
        return BudgetSchedule(budget, counters.spent(budget.unit), self.progress(counters))

    def is_raised_by(self, budget: Budget, counters: Counters) -> bool:
        """Whether `budget` is longer than this one. Units convert at the run's rate so far."""
        old_share = counters.spent(self.budget.unit) / self.budget.total
        return counters.spent(budget.unit) / budget.total < old_share
