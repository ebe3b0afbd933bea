"""The options that say what a run learns, and for how long."""

from dataclasses import dataclass

from clanker.errors import UsageError
from clanker.options import (
    COUNT,
    POSITIVE,
    FiniteRange,
    Lines,
    WholeNumber,
    flag_name,
    given,
    option,
)
from clanker.recipe.budget import Budget
from clanker.sizes import DEFAULT_SIZE, SIZES

DEFAULT_HOURS = 12.0  # of a session
_BY_SIZE = "by size"
_USUAL, _TINY = SIZES[DEFAULT_SIZE], SIZES["tiny"]


@dataclass(frozen=True)
class RecipeOptions:
    """Fixed when a run starts. On resume they may be repeated, but not changed."""

    HEADING = "What is learned (fixed when a run starts)"

    size: str | None = option(f"The model: {', '.join(SIZES)}.", if_unset=DEFAULT_SIZE)
    recipe: str | None = option(
        "default, blocks, causal or plain; with --init-from also draft, convert or adapt. Or a "
        "TOML file that changes any field.",
        if_unset="default; adapt with --init-from",
        metavar="NAME_OR_TOML",
    )
    init_from: str | None = option(
        "Start from this model's weights and tokenizer.", metavar="MODEL"
    )
    parent: str | None = option(
        "If --init-from names a drafter, the model that it is now to serve.", metavar="MODEL"
    )
    lora_rank: int | None = option(
        "With blocks, causal or adapt, freeze the parent and train a low-rank update of this rank.",
        COUNT,
        if_unset="all weights train",
    )
    answer_tokens: int | None = option(
        "With --recipe draft, the most tokens in each of the parent's answers.",
        COUNT,
        if_unset="1024; 128 for tiny",
    )
    batch: int | None = option(
        "Rows per optimizer step, over all GPUs. A stage with longer rows takes fewer.",
        COUNT,
        if_unset=f"{_BY_SIZE}; fewer to tune on little data",
    )
    seq_len: int | None = option(
        "Tokens per row.", COUNT, if_unset=f"{_USUAL.seq_len}; {_TINY.seq_len} for tiny"
    )
    rope_scale: float | None = option(
        "NTK scale of RoPE.", FiniteRange(min=1), if_unset=f"{_USUAL.rope_scale:g}"
    )
    d_model: int | None = option("Width of the network.", COUNT, if_unset=_BY_SIZE)
    n_layers: int | None = option("Number of transformer layers.", COUNT, if_unset=_BY_SIZE)
    n_heads: int | None = option("Attention heads.", COUNT, if_unset=_BY_SIZE)
    n_kv_heads: int | None = option("Key and value heads.", COUNT, if_unset="as many as heads")
    d_ff: int | None = option("Width of the feed-forward layer.", COUNT, if_unset=_BY_SIZE)
    seed: int | None = option(
        "Seed of the weights, the order of rows and the masks.",
        WholeNumber(0, 2**63 - 1),
        if_unset="0",
    )
    lr_scale: float | None = option("Multiply every learning rate by this.", POSITIVE, if_unset="1")
    set: tuple[str, ...] | None = option(
        "Change any field of the recipe, as in optimizer.weight_decay=0.1. Repeatable.",
        Lines(),
        metavar="TABLE.FIELD=VALUE",
        multiple=True,
    )

    @property
    def parent_model(self) -> str | None:
        """The language model that the run begins from, or drafts for."""
        return self.parent or self.init_from


@dataclass(frozen=True)
class BudgetOptions:
    """The whole run's length. It may be raised or lowered on resume."""

    HEADING = "The run's length"

    budget_hours: float | None = option(
        "The whole run's length, in hours of training steps.",
        POSITIVE,
        if_unset=f"{_USUAL.budget_hours:g}; {_TINY.budget_hours:g} for tiny",
    )
    tokens: int | None = option("The whole run's length, in tokens.", COUNT)
    steps: int | None = option("The whole run's length, in optimizer steps.", COUNT)
    epochs: float | None = option("The whole run's length, in passes over the data.", POSITIVE)

    def chosen(self) -> Budget | None:
        flags = [flag_name(name) for name, _ in given(self)]
        if len(flags) > 1:
            raise UsageError(f"{' and '.join(flags)} each set the run's length. Give only one.")
        if self.budget_hours:
            return Budget("hours", self.budget_hours)
        if self.epochs:
            return Budget.of_epochs(self.epochs)
        if self.tokens:
            return Budget("tokens", float(self.tokens))
        return Budget("steps", float(self.steps)) if self.steps else None
