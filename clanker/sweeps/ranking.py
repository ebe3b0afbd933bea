"""Which of several finished runs is the best, and whether its lead is more than noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from clanker.run_control.view import RunView, differing_settings
from clanker.run_folder.metrics import Event

_CLEAR_LEAD = 2  # times the noise


@dataclass(frozen=True)
class Ranking:
    winner: str
    runner_up: str
    score: str  # the winner's, in words
    lead: float
    text_noise: float  # the lead's standard error, from the sample of validation text
    seed_noise: float | None  # how far another seed moved the winner's score

    @property
    def noise(self) -> float:
        return math.hypot(self.text_noise, self.seed_noise or 0)

    @property
    def is_clear(self) -> bool:
        return self.lead > _CLEAR_LEAD * self.noise

    def __str__(self) -> str:
        seed = "No other seed was tried, and that would add to it"
        if self.seed_noise is not None:
            seed = f"Another seed moved the winner by {_figure(self.seed_noise)}"
        verdict = "more than twice the noise" if self.is_clear else "too small to tell from noise"
        return (
            f"{self.winner} is the best, with {self.score}. It leads "
            f"{self.runner_up} by {_figure(self.lead)} ± {_figure(self.noise)}, which is "
            f"{verdict}. The choice of validation text accounts for ± {_figure(self.text_noise)}. "
            f"{seed}."
        )


def _figure(value: float) -> str:
    """A difference that is small keeps a digit."""
    return f"{value:.3f}" if value == 0 or value >= 0.001 else f"{value:.5f}"


def _why_incomparable(runs: Sequence[RunView]) -> str | None:
    """Why their bounds cannot be set side by side, if they cannot."""
    if len({run.record.data.fingerprint for run in runs}) > 1:
        return "These runs' bounds do not compare, since their text or their tokenizers differ."
    if len({run.status.objective for run in runs}) > 1:
        return "These runs' bounds do not compare, since their objectives differ."
    return None


def is_scored(run: RunView) -> bool:
    """A run that was rolled back did not keep its learning rate, so its score does not count."""
    return run.final_validation is not None and not run.status.divergences


def rank(runs: Sequence[RunView]) -> Ranking | None:
    """None unless two or more have final scores that compare: one text, and one kind of bound.

    Of runs that differ only in their seeds, the first competes and the second measures the noise.
    """
    scored = list(filter(is_scored, runs))
    rivals = [run for run in scored if _same_but_for_seed(run, scored)[0] is run]
    if len(rivals) < 2 or _why_incomparable(scored):
        return None
    winner, runner_up, *_ = sorted(rivals, key=_score)
    repeats = _same_but_for_seed(winner, scored)[1:]
    return Ranking(
        winner=winner.status.name,
        runner_up=runner_up.status.name,
        score=_in_words(winner),
        lead=_score(runner_up) - _score(winner),
        text_noise=_paired_stderr(_final(winner), _final(runner_up)),
        seed_noise=abs(_score(repeats[0]) - _score(winner)) if repeats else None,
    )


def verdict(runs: Sequence[RunView]) -> str:
    """For a report: which is the best, or why that cannot be told. Empty for a single run."""
    return str(rank(runs) or _why_incomparable(list(filter(is_scored, runs))) or "")


def _final(run: RunView) -> Event:
    assert run.final_validation is not None
    return run.final_validation


def _score(run: RunView) -> float:
    """The lower, the better."""
    return _final(run)[run.score_key] * (-1 if run.recipe.drafter else 1)


def _in_words(run: RunView) -> str:
    value = _final(run)[run.score_key]
    return (
        f"{value:.3f} tokens a pass" if run.recipe.drafter else f"a validation bound of {value:.3f}"
    )


def _same_but_for_seed(run: RunView, runs: Sequence[RunView]) -> list[RunView]:
    return [
        other
        for other in runs
        if other is run or differing_settings([run.settings, other.settings]).keys() == {"seed"}
    ]


def _paired_stderr(first: Event, second: Event) -> float:
    """Both met the same text and masks, so most of each one's own error cancels."""
    ours, theirs = first.get("val_groups", []), second.get("val_groups", [])
    if len(ours) != len(theirs) or len(ours) < 2:
        return math.hypot(first["val_stderr"] or 0, second["val_stderr"] or 0)
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    return statistics.stdev(differences) / math.sqrt(len(differences))
