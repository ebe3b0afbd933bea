"""The spending limits of a plan's commands: the run, and the trials before a long one.

A limit that is too tight ends a run before its LR decay does, so each has room for prep and a
margin. Together the limits stay within the user's --dollars, and the run's budget gives way.
"""

import bisect
import math
from dataclasses import dataclass, replace

from clanker.errors import UsageError
from clanker.planning.advice import worthwhile
from clanker.planning.estimate import Plan, training_hours
from clanker.planning.modal_hardware import PREP_HARDWARE
from clanker.recipe.budget import Budget

PILOT_STEPS = 200
LR_SCALES = ("0.5", "1", "2")
_LONG_HOURS = 4.0
_SMOKE_HOURS = 0.5
_MAX_SWEEP_SHARE = 0.2  # of the run's limit
_PREP_TOKENS_PER_HOUR = 4e9  # assumed, with the download
_MARGIN = 1.05
_SPARE_HOURS = 0.05  # a launcher keeps some of its limit back for a last save that overruns
_SLOWDOWN = 1.5  # allowed for where the budget is in tokens or steps, whose time is an estimate


@dataclass(frozen=True)
class Venue:
    """Where a plan runs, as far as that decides its cost."""

    session_hours: float
    on_modal: bool

    def sessions(self, plan: Plan) -> int:
        """At most."""
        return math.ceil(self._boxed_hours(plan) / training_hours(self.session_hours))

    def limit(self, plan: Plan, runs: int = 1) -> float:
        """The dollars that let `runs` runs of the plan finish, on data that is prepared once."""
        overhead = self.session_hours - training_hours(self.session_hours)
        hours = runs * (_step_hours(plan) + self.sessions(plan) * overhead + _SPARE_HOURS)
        price = plan.machine.dollars_per_hour
        prep = _prep_hours(plan) * (PREP_HARDWARE.dollars_per_hour if self.on_modal else price)
        return _round_up_to_cents(_MARGIN * (hours * price + prep))

    def _boxed_hours(self, plan: Plan) -> float:
        """Modal prepares on CPUs, before the first session's time box."""
        return _step_hours(plan) + (0 if self.on_modal else _prep_hours(plan))


@dataclass(frozen=True)
class Quote:
    plan: Plan  # with the budget that the command has
    venue: Venue
    is_long: bool
    smoke_limit: float = 0.0  # 0 if there is no such trial
    sweep_limit: float = 0.0

    @property
    def run_limit(self) -> float:
        """Modal charges a smoke run to the run of its name."""
        shared = self.smoke_limit if self.venue.on_modal else 0
        return round(self.venue.limit(self.plan) + shared, 2)

    @property
    def total(self) -> float:
        return round(self.venue.limit(self.plan) + self.smoke_limit + self.sweep_limit, 2)


def quote_for(plan: Plan, venue: Venue, dollars: float | None) -> Quote:
    """Prepared data goes to train.py, which has no trials."""
    plan = worthwhile(plan)
    quote = Quote(plan, venue, is_long=round(plan.hours, 2) >= _LONG_HOURS)
    if quote.is_long and not plan.is_prepared:
        quote = replace(
            quote, smoke_limit=_round_up_to_cents(_SMOKE_HOURS * plan.machine.dollars_per_hour)
        )
        if is_untuned(plan) and sweep_limit(plan, venue) <= _MAX_SWEEP_SHARE * venue.limit(plan):
            quote = replace(quote, sweep_limit=sweep_limit(plan, venue))
    return _within(quote, dollars) if dollars and quote.total > dollars else quote


def is_untuned(plan: Plan) -> bool:
    return plan.recipe.optimizer.lr_scale is None


def pilot_of(plan: Plan) -> Plan:
    return replace(plan, budget=Budget("steps", PILOT_STEPS))


def sweep_limit(plan: Plan, venue: Venue) -> float:
    """The winner runs twice."""
    return venue.limit(pilot_of(plan), runs=len(LR_SCALES) + 1)


def _within(quote: Quote, dollars: float) -> Quote:
    def lasting(hundredths: int) -> Quote:
        return replace(quote, plan=replace(quote.plan, budget=Budget("hours", hundredths / 100)))

    lengths = range(1, math.ceil(100 * quote.plan.hours) + 1)
    affordable = bisect.bisect_right(lengths, dollars, key=lambda length: lasting(length).total)
    if not affordable:
        raise UsageError(
            f"${dollars:,.2f} does not pay for starting a run on {quote.plan.machine}: with prep, "
            f"that takes ${lasting(1).total:,.2f}."
        )
    return lasting(affordable)


def _step_hours(plan: Plan) -> float:
    return plan.hours * (1 if plan.budget.unit == "hours" else _SLOWDOWN)


def _prep_hours(plan: Plan) -> float:
    return 0 if plan.is_prepared else plan.tokens_to_prepare / _PREP_TOKENS_PER_HOUR


def _round_up_to_cents(dollars: float) -> float:
    return math.ceil(100 * dollars) / 100
