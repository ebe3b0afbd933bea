"""The three built-in recipes: `default`, `plain` and `adapt`."""

import math
from dataclasses import dataclass, replace

from clanker.recipe.schema import Optimizer, Schedule, Stage

NAMES = ("default", "plain", "adapt")
MID_RANGE = (0.15, 0.70)

_TUNED_WIDTH = 128
_LONG_STAGE_FROM = 0.95
_MOST_ROWS_JOINED = 4

# For weights from elsewhere. They were trained with AdamW, and at another scale than ours.
PRETRAINED_OPTIMIZER = Optimizer(
    kind="adamw",
    init="normal",
    matrix_lr=1.2e-4,
    embedding_lr=1e-4,
    head_lr=1e-4,
    norm_lr=3e-3,
    weight_decay=0.0,
    momentum=0.9,
    betas=(0.9, 0.95),
    clip_norm=1.0,
)


@dataclass(frozen=True)
class Method:
    """The part of a recipe that says how to train."""

    optimizer: Optimizer
    schedule: Schedule
    stages: tuple[Stage, ...]


def builtin(name: str, size: str, d_model: int) -> Method:
    if name == "plain":
        return _plain(d_model)
    default = _tiny(d_model) if size == "tiny" else _default(d_model)
    return _adapt(default) if name == "adapt" else default


def reaching(stages: tuple[Stage, ...], seq_len: int, scale: float) -> tuple[Stage, ...]:
    """`stages`, ending so that the model works at `scale` times `seq_len`.

    Skips show it the far distances, and joined rows many keys. Sharper attention makes up for the
    keys that it is still not shown, by the temperature of YaRN (Peng et al., 2023).
    """
    if scale <= 1:
        return stages
    *earlier, last = stages
    joined = min(math.isqrt(int(scale)), _MOST_ROWS_JOINED)
    sharpen = round((1 + 0.1 * math.log(scale)) ** 2, 2)
    return (
        *earlier,
        replace(last, until=_LONG_STAGE_FROM, stretch=scale),
        replace(last, row_len=joined * seq_len, stretch=scale / joined, sharpen=sharpen),
    )


def _default(d_model: int) -> Method:
    optimizer = Optimizer(
        kind="muon",
        init="scaled",
        matrix_lr=0.008,
        embedding_lr=0.05,
        head_lr=0.006 * _TUNED_WIDTH / d_model,  # the logits then move alike at every width
        norm_lr=0.002,
        weight_decay=0.025,
        momentum=0.95,
        betas=(0.9, 0.95),
        clip_norm=1.0,
    )
    stages = (
        Stage(until=0.10, objective="causal", span=1024),
        Stage(until=0.30, mask_rates=MID_RANGE, weighting="flat", span=2048),
        Stage(until=0.80, mask_rates=MID_RANGE, weighting="flat"),
        Stage(until=1.0),
    )
    return Method(optimizer, Schedule(0.01, decay_from=0.6, decay="linear", floor=0.0), stages)


def _tiny(d_model: int) -> Method:
    optimizer = replace(
        _default(d_model).optimizer,
        init="local",
        matrix_lr=0.02,
        embedding_lr=0.1,
        head_lr=0.02 * _TUNED_WIDTH / d_model,
        norm_lr=0.02,
        weight_decay=0.0,
        momentum=0.85,
        betas=(0.8, 0.99),
    )
    stages = (
        Stage(until=0.10, objective="causal", span=16),
        Stage(until=0.75, mask_rates=MID_RANGE, weighting="flat", span=32),
        Stage(until=1.0, weighting="flat"),
    )
    return Method(optimizer, Schedule(0.05, decay_from=0.5, decay="linear", floor=0.0), stages)


def _plain(d_model: int) -> Method:
    lr = min(0.003, 0.4 / d_model)
    optimizer = Optimizer(
        kind="adamw",
        init="normal",
        matrix_lr=lr,
        embedding_lr=lr,
        head_lr=lr,
        norm_lr=lr,
        weight_decay=0.1,
        momentum=0.9,
        betas=(0.9, 0.95),
        clip_norm=1.0,
    )
    schedule = Schedule(0.02, decay_from=0.02, decay="cosine", floor=0.1)
    return Method(optimizer, schedule, (Stage(until=1.0),))


def _adapt(default: Method) -> Method:
    """No causal stage, and a fifth of the learning rates."""
    rates = ("matrix_lr", "embedding_lr", "head_lr", "norm_lr")
    lowered = {rate: getattr(default.optimizer, rate) / 5 for rate in rates}
    stages = (Stage(until=0.80, mask_rates=MID_RANGE, weighting="flat"), default.stages[-1])
    schedule = replace(default.schedule, warmup=0.05)
    return Method(replace(default.optimizer, **lowered), schedule, stages)
