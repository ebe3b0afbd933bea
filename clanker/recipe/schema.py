"""The recipe: everything that decides what a run learns. docs/recipes.md explains each field."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from clanker.data.stored_options import StoredOptions
from clanker.recipe.objectives import KINDS, Kind, ObjectiveName

RecipeName = Literal["default", "plain", "adapt", "blocks", "convert", "causal", "draft"]

_END_PADDING = 64  # the most that the diffusion objective adds to a document
_SHORT_DOCUMENT = 128
_EARLIEST_BRANCH = 0.5
_WARMUP_START = 0.02  # of the peak, so that the very first step learns something


@dataclass(frozen=True)
class Shape:
    d_model: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    d_ff: int
    qk_norm: bool
    tie_embeddings: bool
    norm_eps: float
    rope_base: float
    rope_scale: float
    rope_bands: tuple[float, float, float, float] | None = None  # of a Llama 3 model
    # YaRN's factor, its original length, its many and few turns, and the gain of its rotations.
    rope_yarn: tuple[float, float, float, float, float] | None = None
    family: Literal["qwen2", "mistral", "smollm3"] | None = None  # None is Llama or Qwen3
    layers_without_rope: tuple[int, ...] | None = None

    @property
    def model_type(self) -> str:
        return self.family or ("qwen3" if self.qk_norm else "llama")

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def rope_theta(self) -> float:
        """NTK scaling: the slowest rotation takes `rope_scale` times as long, the fastest stays."""
        return self.rope_base * self.rope_scale ** (self.head_dim / (self.head_dim - 2))

    def block_matrix_parameters(self) -> int:
        attention = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim
        return self.n_layers * self.d_model * (attention + 3 * self.d_ff)

    def adapter_parameters(self, rank: int) -> int:
        attention = 2 * (self.n_heads + self.n_kv_heads) * self.head_dim
        return self.n_layers * rank * (7 * self.d_model + attention + 3 * self.d_ff) + self.d_model

    def parameters(self, vocab_size: int) -> int:
        embeddings = (1 if self.tie_embeddings else 2) * vocab_size * self.d_model
        norms = self.n_layers * 2 * (self.d_model + self.qk_norm * self.head_dim) + self.d_model
        biases = (
            self.qkv_bias * self.n_layers * (self.n_heads + 2 * self.n_kv_heads) * self.head_dim
        )
        return self.block_matrix_parameters() + embeddings + norms + biases


@dataclass(frozen=True)
class Optimizer:
    kind: Literal["muon", "adamw"]  # for the blocks' matrices; the rest always takes AdamW
    init: Literal["local", "scaled", "normal"]
    matrix_lr: float
    embedding_lr: float
    head_lr: float
    norm_lr: float
    weight_decay: float  # on the blocks' matrices
    momentum: float
    betas: tuple[float, float]
    clip_norm: float
    lr_scale: float | None = None  # multiplies all four learning rates


@dataclass(frozen=True)
class Schedule:
    """The learning rate's shape, in shares of the budget."""

    warmup: float
    decay_from: float
    decay: Literal["linear", "cosine"]
    floor: float

    @property
    def branch_point(self) -> float:
        """Where the checkpoint is kept that a raised budget goes on from.

        A schedule that decays from the start has no plateau to return to, and would lose the run.
        """
        return max(self.decay_from, _EARLIEST_BRANCH)

    def scale(self, progress: float) -> float:
        if progress < self.warmup:
            return _WARMUP_START + (1 - _WARMUP_START) * progress / self.warmup
        if progress <= self.decay_from:
            return 1.0
        share = (progress - self.decay_from) / (1 - self.decay_from)
        height = 1 - share if self.decay == "linear" else (1 + math.cos(math.pi * share)) / 2
        return self.floor + (1 - self.floor) * height


@dataclass(frozen=True)
class Stage:
    """A row of the stage table. What is None follows the recipe's `seq_len` and `batch`."""

    until: float
    objective: ObjectiveName = "diffusion"
    mask_rates: tuple[float, float] = (0.0, 1.0)
    weighting: Literal["bound", "flat"] = "bound"
    span: int | None = None
    row_len: int | None = None
    batch: int | None = None
    lr_scale: float = 1.0
    stretch: float = 1.0  # positions skip, so that a span covers up to this many times its length
    sharpen: float = 1.0  # attention logits are multiplied by this, a little at each step
    # The block objective's own, which `BlockDiffusion` explains.
    block_len: int | None = None
    causal_weight: float | None = None
    draft_share: float | None = None
    distill: tuple[float, float] | None = None
    # A drafter's own, beside `block_len`.
    anchor_share: float | None = None
    place_decay: float | None = None
    head_tokens: int | None = None  # the loss covers only about so many of the commonest tokens

    @property
    def kind(self) -> Kind:
        return KINDS[self.objective]


@dataclass(frozen=True)
class StepShape:
    """What one optimizer step of a stage reads."""

    rows: int
    row_len: int
    span: int

    @property
    def tokens(self) -> int:
        return self.rows * self.row_len


@dataclass(frozen=True)
class ParentOutline:
    """What a drafter's shape and its estimates follow from."""

    model_type: str
    d_model: int
    n_layers: int
    vocab_size: int
    eos_id: int
    parameters: int
    active_parameters: int  # for one token, in a mixture of experts
    cache_numbers: int  # keys and values for one token, if every layer had full attention

    @classmethod
    def of(cls, shape: Shape, vocab_size: int, **known: Any) -> "ParentOutline":
        """Of a model that our own network expresses, but for what is `known` to differ."""
        parameters = shape.parameters(vocab_size)
        implied: dict[str, Any] = {
            "model_type": shape.model_type,
            "eos_id": 0,
            "parameters": parameters,
            "active_parameters": parameters,
            "cache_numbers": 2 * shape.n_layers * shape.n_kv_heads * shape.head_dim,
        }
        implied |= {"d_model": shape.d_model, "n_layers": shape.n_layers, "vocab_size": vocab_size}
        return cls(**implied | known)


@dataclass(frozen=True)
class DrafterSettings:
    target_layers: tuple[int, ...]  # the parent's, counted from 0, whose outputs the drafter reads
    mask_token_id: int  # a row of the parent's embedding
    answer_tokens: int  # the most in one of the parent's answers
    answer_batch: int  # prompts in one step of answering, over all GPUs
    answer_share: float  # the most of a budget in hours that answering takes
    answer_passes: float  # a budget in steps or tokens reads the answers about so often
    parent: ParentOutline
    init_from: str | None = None  # a published drafter that it goes on from


@dataclass(frozen=True)
class Recipe:
    size: str
    base: RecipeName
    seed: int
    seq_len: int
    batch: int
    model: Shape
    optimizer: Optimizer
    schedule: Schedule
    data: StoredOptions
    stages: tuple[Stage, ...]
    learns_edges: bool | None = None  # whether training shows where documents begin and end
    adapter_rank: int | None = None  # of the low-rank weights that only noisy blocks use
    lora_rank: int | None = None  # of the low-rank weights that every token uses
    narrow_residual: bool | None = None  # whether steps in bf16 keep the residual stream in bf16
    drafter: DrafterSettings | None = None  # if given, `model` is the drafter's shape

    @property
    def low_rank(self) -> int:
        """The rank of the adapter or of the LoRA, or 0."""
        return self.adapter_rank or self.lora_rank or 0

    @property
    def freezes_parent(self) -> bool:
        """Whether the parent's weights get no gradient, and no optimizer state."""
        return bool(self.low_rank or self.drafter)

    @property
    def trains_noisy_only(self) -> bool:
        """Whether only noisy tokens use what trains, so that the causal mode stays the parent's."""
        return bool(self.adapter_rank)

    @property
    def stores_parent_elsewhere(self) -> bool:
        """Whether a checkpoint lacks the parent's weights, which are then read from the parent."""
        return bool(self.low_rank or self.drafter)

    def adapter_parameters(self) -> int:
        return self.model.adapter_parameters(self.low_rank) if self.low_rank else 0

    def trainable_parameters(self, vocab_size: int) -> int:
        if self.drafter:  # `fc` and its norm stand in for the embedding
            return self.model.parameters(len(self.drafter.target_layers) * self.model.d_model + 1)
        base = 0 if self.freezes_parent else self.model.parameters(vocab_size)
        return base + self.adapter_parameters()

    def is_interim(self, objective: ObjectiveName) -> bool:
        """Whether that is only a step on the way to the objective that the run ends with."""
        return objective != self.stages[-1].objective

    def stage_before(self, progress: float) -> Stage:
        """The stage of the step that brought the run to `progress`."""
        return next((stage for stage in self.stages if progress <= stage.until), self.stages[-1])

    def stage_at(self, progress: float) -> Stage:
        return next((stage for stage in self.stages if progress < stage.until), self.stages[-1])

    def step_shape(self, stage: Stage) -> StepShape:
        row_len = stage.row_len or self.seq_len
        rows = stage.batch or max(1, self.batch * self.seq_len // row_len)
        return StepShape(rows, row_len, min(stage.span or row_len, row_len))

    def trained_context(self, progress: float) -> int:
        """The longest distance that the stages up to `progress` are meant to show the model."""
        return max(self.seq_len, self.context_seen(progress, math.inf))

    def context_seen(self, progress: float, longest_document: float) -> int:
        """The longest distance that they did show it, since no span is longer than its document."""
        distances = [1.0]
        for stage, share in self._shares_done(progress):
            is_padded = self.learns_edges and not stage.kind.has_causal_mode
            longest = longest_document + (_END_PADDING if is_padded else 0)
            span = min(self.step_shape(stage).span, longest)
            if share:
                distances.append(
                    span * stage.stretch if span >= self.shortest_stretched(stage) else span
                )
        return round(max(distances))

    def shortest_stretched(self, stage: Stage) -> int:
        """Skips in a short document reach no far distance, and would teach a false length."""
        return min(_SHORT_DOCUMENT, self.step_shape(stage).span) if self.learns_edges else 0

    def sharpening(self, start: float, stop: float) -> float:
        """What attention logits are multiplied by, as progress goes from `start` to `stop`."""
        pairs = zip(self._shares_done(start), self._shares_done(stop), strict=True)
        return math.prod(stage.sharpen ** (after - before) for (stage, before), (_, after) in pairs)

    def _shares_done(self, progress: float) -> Iterator[tuple[Stage, float]]:
        start = 0.0
        for stage in self.stages:
            yield stage, min(max((progress - start) / (stage.until - start), 0), 1)
            start = stage.until

    def lr_scale(self, progress: float) -> float:
        scheduled = self.schedule.scale(progress) * self.stage_at(progress).lr_scale
        return scheduled * (self.optimizer.lr_scale or 1)
