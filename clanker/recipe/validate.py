"""Refusing a recipe that cannot be trained, before anything is paid for."""

from clanker.errors import UsageError
from clanker.recipe.builtin import LORA_RECIPES
from clanker.recipe.objectives import KINDS
from clanker.recipe.schema import Optimizer, Recipe, Schedule, Shape, Stage


def validate(recipe: Recipe) -> None:
    _require_positive(recipe, "seq_len", "batch", "adapter_rank", "lora_rank")
    _require(0 <= recipe.seed < 2**63, f"seed must be from 0 to 2^63 - 1, not {recipe.seed}")
    _validate_shape(recipe.model)
    _validate_optimizer(recipe.optimizer)
    _validate_schedule(recipe.schedule)
    ends = [stage.until for stage in recipe.stages]
    rising = all(before < after for before, after in zip([0, *ends], ends, strict=False))
    _require(rising and ends[-1:] == [1], f"the stages' `until` must rise to 1, and is {ends}")
    _validate_drafter(recipe)
    _validate_what_trains(recipe)
    for stage in recipe.stages:
        _validate_stage(stage, recipe.seq_len)
        _validate_own_settings(stage, recipe.step_shape(stage).span)
        _require(
            not recipe.freezes_parent or stage.sharpen == 1,
            "`sharpen` would change the parent, which is frozen in this recipe",
        )


def _validate_what_trains(recipe: Recipe) -> None:
    """Refuse a loss that cannot reach the weights that train."""
    if recipe.lora_rank and (recipe.base not in LORA_RECIPES or recipe.adapter_rank):
        raise UsageError(
            "--lora-rank goes with --recipe blocks, causal or adapt, and with no adapter_rank. "
            "The recipe convert has an adapter of its own, whose rank is --set adapter_rank=N."
        )
    if recipe.trains_noisy_only:
        has_blocks = all(stage.kind.block_len(stage) for stage in recipe.stages)
        learns_next_token = any(stage.causal_weight != 0 for stage in recipe.stages)
        if not has_blocks or (learns_next_token and recipe.base != "convert"):
            raise UsageError(
                "Only masked blocks use the weights of adapter_rank, so this recipe's loss on "
                "other tokens would train nothing, and its answers would not change. To teach "
                f"the parent something, give --lora-rank {recipe.adapter_rank} instead. To leave "
                "its answers as they are, use --recipe convert."
            )
    _require(
        not recipe.low_rank or recipe.optimizer.matrix_lr > 0,
        "the low-rank weights train at optimizer.matrix_lr, which must be above 0",
    )


def _validate_drafter(recipe: Recipe) -> None:
    drafter, shape = recipe.drafter, recipe.model
    _require(
        all((stage.objective == "draft") == bool(drafter) for stage in recipe.stages),
        "the draft objective belongs to every stage of --recipe draft, and to no other recipe",
    )
    if drafter is None:
        return
    parent, layers = drafter.parent, drafter.target_layers
    _require_positive(drafter, "answer_tokens", "answer_batch", "answer_passes")
    _require(0 < drafter.answer_share < 1, "answer_share must be above 0 and below 1")
    _require(
        drafter.answer_tokens <= recipe.seq_len * 7 // 8,
        f"answers of {drafter.answer_tokens} tokens leave too little of a row of {recipe.seq_len} "
        "for their prompts. Raise --seq-len, or lower --answer-tokens",
    )
    _require(shape.d_model == parent.d_model, f"a drafter has its parent's width, {parent.d_model}")
    _require(
        shape.qk_norm and shape.tie_embeddings and not recipe.adapter_rank,
        "a drafter has qk_norm, its parent's embeddings and no adapter, as engines expect",
    )
    _require(
        not (shape.rope_bands or shape.rope_yarn), "a drafter's RoPE has a base and no scaling"
    )
    _require(
        bool(layers) and list(layers) == sorted(set(layers) & set(range(parent.n_layers - 1))),
        f"target_layers must rise within 0 to {parent.n_layers - 2}, not be {list(layers)}",
    )
    _require(
        0 <= drafter.mask_token_id < parent.vocab_size,
        f"mask_token_id must be from 0 to {parent.vocab_size - 1}",
    )
    for stage in recipe.stages:
        _require_positive(stage, "anchor_share", "place_decay", "head_tokens")
        _require((stage.anchor_share or 0) <= 1, "anchor_share must be 1 at most")
        _require(stage.stretch == 1, "a drafter keeps its parent's positions, so stretch must be 1")


def _validate_shape(shape: Shape) -> None:
    _require_positive(shape, "d_model", "n_layers", "n_heads", "n_kv_heads", "d_ff", "norm_eps")
    _require(
        shape.head_dim >= 4 and shape.head_dim % 2 == 0,
        f"RoPE needs an even head size of 4 or more, not {shape.head_dim} "
        "(unless head_dim is set, it is d_model over n_heads)",
    )
    _require(
        shape.n_heads % shape.n_kv_heads == 0,
        f"n_kv_heads ({shape.n_kv_heads}) must divide n_heads ({shape.n_heads})",
    )
    scaling = shape.rope_bands or shape.rope_yarn or ()
    _require(all(value > 0 for value in scaling), "RoPE's scaling must have only values above 0")
    _require(
        not (shape.rope_bands and shape.rope_yarn), "rope_bands and rope_yarn exclude each other"
    )
    _require(not (shape.family and shape.qk_norm), f"the family {shape.family} has no qk_norm")
    _require(
        not shape.layers_without_rope or shape.family == "smollm3",
        "only the family smollm3 has layers_without_rope",
    )
    _require(shape.rope_base > 1, f"rope_base must be above 1, not {shape.rope_base}")
    _require(shape.rope_scale >= 1, f"rope_scale must be 1 or more, not {shape.rope_scale}")


def _validate_optimizer(optimizer: Optimizer) -> None:
    _require_positive(optimizer, "clip_norm", "lr_scale")
    for name in ("matrix_lr", "embedding_lr", "head_lr", "norm_lr", "weight_decay"):
        _require(getattr(optimizer, name) >= 0, f"{name} must not be negative")
    decays = (optimizer.momentum, *optimizer.betas)
    _require(all(0 <= d < 1 for d in decays), "momentum and betas must be at least 0 and below 1")


def _validate_schedule(schedule: Schedule) -> None:
    _require(
        0 <= schedule.warmup <= schedule.decay_from <= 1,
        f"warmup ({schedule.warmup}) and decay_from ({schedule.decay_from}) are shares of the "
        "budget, from 0 to 1, and warmup comes first",
    )
    _require(0 <= schedule.floor <= 1, f"floor must be from 0 to 1, not {schedule.floor}")


def _validate_stage(stage: Stage, seq_len: int) -> None:
    _require_positive(stage, "span", "row_len", "batch", "lr_scale", "sharpen")
    _require(stage.stretch >= 1, f"stretch must be 1 or more, not {stage.stretch}")
    low, high = stage.mask_rates
    _require(0 <= low <= high <= 1, f"mask_rates must rise within 0 to 1, not be [{low}, {high}]")
    _require(
        (stage.row_len or seq_len) % seq_len == 0,
        f"a stage's row_len ({stage.row_len}) must be a multiple of seq_len ({seq_len}); "
        "`span` is what shortens the context",
    )


def _validate_own_settings(stage: Stage, span: int) -> None:
    for objective, kind in KINDS.items():
        for name in kind.own_settings:
            is_allowed = getattr(stage, name) is None or name in stage.kind.own_settings
            _require(is_allowed, f"{name} belongs to stages whose objective is {objective}")
    block_len = stage.kind.block_len(stage)
    _require(
        block_len is None or 2 <= block_len <= span,
        f"block_len must be from 2 to the stage's span ({span}), not {block_len}",
    )
    _require(0 <= (stage.causal_weight or 0) < 1, "causal_weight must be at least 0 and below 1")
    shares = (stage.draft_share or 0, *(stage.distill or ()))
    _require(
        all(0 <= share <= 1 for share in shares), "draft_share and distill must be from 0 to 1"
    )


def _require_positive(record: object, *names: str) -> None:
    for name in names:
        value = getattr(record, name)
        _require(value is None or value > 0, f"{name} must be above 0, not {value}")


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise UsageError(f"In the recipe, {complaint}.")
