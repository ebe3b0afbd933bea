"""Which of several plans to take, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from clanker.planning.estimate import Plan
from clanker.recipe.budget import Budget

_CONVERT_TOKENS = 1e9  # as many as Orthrus trained its drafter on
MIN_STEPS = 100


@dataclass(frozen=True)
class Advice:
    from_scratch: Plan | None  # the best that fits
    converted: Plan | None
    drafted: Plan | None
    is_short_of_data: bool

    @property
    def chosen(self) -> Plan | None:
        if self.is_short_of_data:
            return self.drafted or self.from_scratch
        return self.from_scratch or self.drafted


def best_of(plans: Sequence[Plan]) -> Plan:
    fitting = [plan for plan in plans if plan.fits]
    return min(fitting or plans, key=lambda plan: plan.predicted_loss or 0)


def worthwhile(plan: Plan) -> Plan:
    """The plan, cut short where more training would overfit, or would add little to an adapter."""
    most = plan.useful_passes * plan.data_tokens
    if plan.recipe.trains_noisy_only:
        most = min(most, _CONVERT_TOKENS)
    is_tuning = plan.parent is not None and not plan.recipe.trains_noisy_only
    fewest = MIN_STEPS * plan.recipe.batch * plan.recipe.seq_len
    if (
        plan.overfits
        and not plan.recipe.drafter
        and not plan.budget.epochs
        and (most < fewest or is_tuning)
    ):
        # Counted in epochs, a step shrinks to suit the data.
        return replace(plan, budget=Budget.of_epochs(round(plan.useful_passes)))
    return plan if plan.budget.epochs else plan.cut_to(max(most, fewest))


def advise(sizes: Sequence[Plan], conversions: Sequence[Plan], drafters: Sequence[Plan]) -> Advice:
    def first_that_fits(plans: Sequence[Plan]) -> Plan | None:
        return next((worthwhile(plan) for plan in plans if plan.fits), None)

    best = best_of(sizes)
    return Advice(
        from_scratch=best if best.fits else None,
        converted=first_that_fits(conversions),
        drafted=first_that_fits(drafters),
        is_short_of_data=best.train_tokens < best.parameters,
    )
