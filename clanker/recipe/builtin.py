"""The built-in recipes."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from clanker.recipe.schema import Optimizer, RecipeName, Schedule, Stage

NAMES = get_args(RecipeName)
MID_RANGE = (0.15, 0.70)

Start = Literal["scratch", "own", "pretrained"]  # where the weights come from
LORA_RECIPES = ("blocks", "causal", "adapt")
LOW_RANK_SEQ_LEN = 2048
_LORA_LR, _LORA_TUNED_RANK = 1e-3, 8
_TUNED_WIDTH = 128
_LONG_STAGE_FROM = 0.95
_MOST_ROWS_JOINED = 4

_CAUSAL = Stage(until=1.0, objective="causal")
_BLOCK = Stage(until=1.0, objective="block", block_len=8, causal_weight=0.5, draft_share=0.1)

# For weights from elsewhere. They were trained with AdamW, and at another scale than ours.
_PRETRAINED_OPTIMIZER = Optimizer(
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
    adapter_rank: int | None = None


def builtin(name: str, size: str, d_model: int, start: Start = "scratch") -> Method:
    if name == "plain":
        return _plain(d_model)
    if name == "convert":
        return _convert()
    if name == "draft":
        return _draft(size == "tiny")
    default = _tiny(d_model) if size == "tiny" else _default(d_model)
    if name == "adapt":
        return _adapt(default, start)
    if name == "default":
        return default
    if start == "scratch":
        return _blocks(default) if name == "blocks" else _causal(default)
    return _continued(default, _BLOCK if name == "blocks" else _CAUSAL, start)


def with_lora(method: Method, rank: int) -> Method:
    """The update is not scaled, so its learning rate falls as rsLoRA's scale does."""
    matrix_lr = float(f"{_LORA_LR * (_LORA_TUNED_RANK / rank) ** 0.5:.2g}")
    betas = (0.6, 0.95)  # a fine-tune has so few steps that the usual momentum lags behind
    optimizer = replace(_PRETRAINED_OPTIMIZER, matrix_lr=matrix_lr, norm_lr=0.01, betas=betas)
    return replace(method, optimizer=optimizer, schedule=replace(method.schedule, decay_from=0.3))


def with_context_extension(
    stages: tuple[Stage, ...], seq_len: int, scale: float
) -> tuple[Stage, ...]:
    """`stages`, ending so that the model works at `scale` times `seq_len`.

    Position skips train on long distances, and joined rows on many keys. Sharper attention makes up
    for the keys that it still never sees, by the temperature of YaRN (Peng et al., 2023).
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


def _adapt(default: Method, start: Start) -> Method:
    """No causal stage, and low learning rates."""
    stages = (Stage(until=0.80, mask_rates=MID_RANGE, weighting="flat"), default.stages[-1])
    optimizer = _PRETRAINED_OPTIMIZER if start == "pretrained" else _lowered(default.optimizer, 5)
    return Method(optimizer, replace(default.schedule, warmup=0.05), stages)


def _blocks(default: Method) -> Method:
    """The next-token loss alone comes first, since its steps cost half as much."""
    block = replace(_BLOCK, weighting="flat", draft_share=0.03)
    return replace(default, stages=(default.stages[0], block))


def _causal(default: Method) -> Method:
    return replace(default, stages=(default.stages[0], _CAUSAL))


def _continued(default: Method, stage: Stage, start: Start) -> Method:
    """A parent needs no first stage, and keeps more of what it knows at low learning rates."""
    optimizer = _lowered(default.optimizer, 5)
    if start == "pretrained":
        optimizer = replace(_lowered(_PRETRAINED_OPTIMIZER, 2), norm_lr=5e-4)
    return Method(optimizer, replace(default.schedule, warmup=0.05), (stage,))


def _convert() -> Method:
    optimizer = replace(_PRETRAINED_OPTIMIZER, matrix_lr=1e-3, norm_lr=0.01)
    stage = Stage(
        until=1.0,
        objective="block",
        block_len=8,
        causal_weight=0.0,
        draft_share=0.4,
        distill=(0.9, 0.5),
    )
    schedule = Schedule(0.03, decay_from=0.4, decay="linear", floor=0.0)
    return Method(optimizer, schedule, (stage,), adapter_rank=32)


def _draft(on_cpu: bool) -> Method:
    """On a CPU, Muon's products and a softmax over every token would each take most of a step."""
    optimizer = replace(_PRETRAINED_OPTIMIZER, init="scaled", matrix_lr=1e-3, norm_lr=0.01)
    stage = Stage(until=1.0, objective="draft", block_len=8, anchor_share=0.25, place_decay=4.0)
    if on_cpu:
        stage = replace(stage, block_len=5, place_decay=3.0, head_tokens=2048)
    else:
        optimizer = replace(optimizer, kind="muon", matrix_lr=0.004, momentum=0.95, norm_lr=3e-3)
    return Method(optimizer, Schedule(0.02, decay_from=0.4, decay="linear", floor=0.0), (stage,))


def _lowered(optimizer: Optimizer, factor: float) -> Optimizer:
    rates = ("matrix_lr", "embedding_lr", "head_lr", "norm_lr")
    return replace(optimizer, **{rate: getattr(optimizer, rate) / factor for rate in rates})
