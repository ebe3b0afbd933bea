"""Which of several plans to take, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from clanker.planning.estimate import Plan

_CONVERT_TOKENS = 1e9  # as many as Orthrus trained its drafter on
MIN_STEPS = 100


@dataclass(frozen=True)
class Advice:
    from_scratch: Plan | None  # the best that fits
    converted: Plan | None
    is_short_of_data: bool

    @property
    def chosen(self) -> Plan | None:
        if self.is_short_of_data:
            return self.converted or self.from_scratch
        return self.from_scratch or self.converted


def best_of(plans: Sequence[Plan]) -> Plan:
    fitting = [plan for plan in plans if plan.fits]
    return min(fitting or plans, key=lambda plan: plan.predicted_loss or 0)


def worthwhile(plan: Plan) -> Plan:
    """The plan, cut short where more training would overfit, or would add little to an adapter."""
    most = plan.useful_passes * plan.train_tokens
    if plan.recipe.trains_noisy_only:
        most = min(most, _CONVERT_TOKENS)
    return plan.cut_to(max(most, MIN_STEPS * plan.recipe.batch * plan.recipe.seq_len))


def advise(sizes: Sequence[Plan], conversions: Sequence[Plan]) -> Advice:
    best, converted = best_of(sizes), next((plan for plan in conversions if plan.fits), None)
    return Advice(
        from_scratch=best if best.fits else None,
        converted=converted and worthwhile(converted),
        is_short_of_data=best.train_tokens < best.parameters,
    )
