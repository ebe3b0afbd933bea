"""Noticing a loss that has blown up and stays finite.

Each loss is held against a limit that follows from the earlier losses of its own stage, so it suits
any objective: the margin grows with their spread, and is never below one nat. One loss above the
limit makes the weights suspect. Only a streak of them is a divergence.

A stage's first losses are too few to give a limit, and small batches differ by several nats. So
there a high loss has an earlier batch scored again, which differs from itself only by the weights.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from clanker.run_folder.records import MOST_RETRIES, CheckpointRecord, LossHistory, ScoredBatch

_STRIKES = 10
_FORGIVEN_STRIKES = 2  # by each loss within the limit
_LEAST_MARGIN_NATS = 1.0
_FEWEST_LOSSES = 8
_RECENT_LOSSES = 32
_KEPT_LOSSES = 128


def observe(
    history: LossHistory | None,
    stage: int,
    batch: ScoredBatch,
    vocab_size: int,
    score_again: Callable[[ScoredBatch], float],
    step: int | None = None,
) -> LossHistory | None:
    """The history after one more loss. A loss of zero scored no token, and NaN was skipped.

    `score_again` gives a batch's loss under the present weights. `step` is the one that the loss
    counts for, if that is not the batch's own.
    """
    if history is not None and history.stage != stage:
        history = None
    if history is not None and history.strikes and not math.isfinite(batch.loss):
        return replace(history, strikes=history.strikes + 1)  # the blow-up has overflowed
    if batch.loss == 0 or not math.isfinite(batch.loss):
        return history
    loss = round(batch.loss, 4)
    batch = replace(batch, loss=loss)
    if history is None:  # well above both a uniform guess, and where this stage began
        ceiling = max(1.5 * math.log(vocab_size) + _LEAST_MARGIN_NATS, 2 * loss)
        return LossHistory(stage, ceiling, (loss,), anchor=batch)
    if loss > _limit(history) or _is_worse_than_at_first(history, loss, score_again):
        strikes = history.strikes + 1
    else:
        strikes = max(history.strikes - _FORGIVEN_STRIKES, 0)
    suspects = (*history.suspects, loss)
    if strikes:
        since = history.suspect_since or step or batch.step + 1
        return replace(history, strikes=strikes, suspects=suspects, suspect_since=since)
    losses, ceiling = (*history.losses, *suspects)[-_KEPT_LOSSES:], history.ceiling
    anchor = history.anchor
    if len(losses) == _KEPT_LOSSES:  # it never rises again, so a slow climb is caught too
        ceiling, anchor = min(ceiling, _limit_after(losses)), None
    elif anchor and len(losses) <= _FEWEST_LOSSES and loss < anchor.loss:
        anchor = batch
    return LossHistory(stage, ceiling, losses, anchor=anchor)


def _is_worse_than_at_first(
    history: LossHistory, loss: float, score_again: Callable[[ScoredBatch], float]
) -> bool:
    """Scoring again takes as long as a step, so after the first few only a new high asks for it."""
    first = history.losses[:_FEWEST_LOSSES]
    if history.anchor is None or loss <= statistics.median_low(first) + _LEAST_MARGIN_NATS:
        return False
    if len(first) == _FEWEST_LOSSES and not history.strikes and loss <= max(history.losses):
        return False
    return not score_again(history.anchor) <= history.anchor.loss + _LEAST_MARGIN_NATS


def has_diverged(history: LossHistory | None) -> bool:
    return history is not None and history.strikes >= _STRIKES


def usual_loss(history: LossHistory) -> float:
    return statistics.median(history.losses[-_RECENT_LOSSES:])


def given_up_message(record: CheckpointRecord, path: Path | None = None) -> str:
    step, where = record.counters.step, f" in {path}" if path else ""
    advice = "Check the data, and start another --run with a lower --lr-scale."
    if step:
        advice += f" --init-from can take the last good weights, those of step {step}{where}."
    return (
        f"The loss diverged again after {MOST_RETRIES} rollbacks, so the run has stopped for good. "
        f"{advice}"
    )


def _limit(history: LossHistory) -> float:
    if len(history.losses) < _FEWEST_LOSSES:
        return history.ceiling
    return min(history.ceiling, _limit_after(history.losses[-_RECENT_LOSSES:]))


def _limit_after(losses: Sequence[float]) -> float:
    ordered = sorted(losses)
    median, high = ordered[len(ordered) // 2], ordered[len(ordered) * 9 // 10]
    return high + max(high - median, _LEAST_MARGIN_NATS)
