"""A step that suits little data, since a few passes over it must still make enough updates.

It applies to a run from a parent and to a budget in epochs, and never changes what was asked for.
"""

from dataclasses import dataclass, replace

from clanker.data.folder import DataMeta
from clanker.errors import UsageError
from clanker.recipe.budget import Budget
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import asked_fields
from clanker.recipe.schema import Recipe

_STEPS_PER_EPOCH = 32
_SHORTEST_ROW = 128
_TEXT_ROW = 1024  # plain text may be cut anywhere, and this much context is enough to learn it


@dataclass(frozen=True)
class DataSize:
    tokens: float
    longest_document: int
    has_conversations: bool

    @classmethod
    def of(cls, meta: DataMeta) -> "DataSize":
        longest = meta.summary["document_tokens"]["longest"]
        return cls(meta.train_tokens, longest, bool(meta.conversations))


def check_epochs(recipe: Recipe, budget: Budget | None) -> None:
    if recipe.drafter and budget and budget.epochs:
        raise UsageError(
            "A drafter's text is written by its parent during the run, so --epochs cannot count "
            "it. Give --budget-hours, --steps or --tokens."
        )


def follows_data(options: RecipeOptions, recipe: Recipe, budget: Budget) -> bool:
    """Whether a new run's step or its budget depends on its data."""
    return bool(options.init_from or budget.epochs) and recipe.drafter is None


def suited_to(data: DataSize, options: RecipeOptions, recipe: Recipe, ranks: int) -> RecipeOptions:
    """`options`, with fewer rows and then shorter ones if an epoch would have too few steps."""
    asked, wanted = asked_fields(options), data.tokens / _STEPS_PER_EPOCH
    if {"batch", "stages"} & asked or recipe.batch * recipe.seq_len <= wanted:
        return options
    seq_len = recipe.seq_len
    # Only a causal parent keeps the context that it has, however short the rows are.
    if options.init_from and recipe.stages[-1].kind.has_causal_mode and "seq_len" not in asked:
        whole = data.longest_document
        least = max(whole if data.has_conversations else min(whole, _TEXT_ROW), _SHORTEST_ROW)
        while seq_len * ranks > wanted and seq_len // 2 >= least:
            seq_len //= 2
    batch = max(round(wanted / seq_len / ranks), 1) * ranks
    if batch * seq_len >= recipe.batch * recipe.seq_len:
        return options
    return replace(options, batch=batch, seq_len=seq_len)
