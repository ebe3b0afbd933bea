"""What a step reports: to metrics.jsonl, the display, trackers, and a user's callback."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    step: int  # steps done, this one included
    tokens: int
    progress: float  # the share of the budget spent
    stage: int  # from 1
    objective: str
    loss: float  # under the stage's own objective, so not comparable across stages
    grad_norm: float  # before clipping
    lr: float  # of the blocks' matrices
    seconds: float
    tokens_per_second: float
    skipped: bool


OnStep = Callable[[StepReport], bool | None]  # False stops the session
