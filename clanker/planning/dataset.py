"""What a plan knows of its data: how many tokens a source holds, and its long documents."""

import math
from collections.abc import Sequence
from pathlib import Path

from clanker.data.folder import DataMeta
from clanker.data.options import MIN_LONG_SHARE, PrepOptions
from clanker.prep import specs
from clanker.prep.formats import COMPRESSED_SUFFIXES, TOKEN_FILE_SUFFIX
from clanker.recipe.schema import Recipe

_TEXT_BYTES = 4.0  # a token, as assumed
_BYTES_BY_SUFFIX = {
    **dict.fromkeys(COMPRESSED_SUFFIXES, 1.5),
    **dict.fromkeys((".parquet", ".pq"), 2.5),
    TOKEN_FILE_SUFFIX: 2.0,
}


def estimate_tokens(sources: Sequence[str], suffixes: tuple[str, ...] | None) -> float:
    """From file sizes. Infinite for a dataset on the Hub. A missing source is refused."""
    tokens = 0.0
    for spec in specs.absolute(PrepOptions(source=tuple(sources))).source or ():
        if specs.is_hub(spec):
            specs.parse_hub(spec)
            tokens = math.inf
        else:
            tokens += sum(map(_tokens_in, specs.list_files(spec, suffixes).files))
    return tokens


def _tokens_in(path: Path) -> float:
    return path.stat().st_size / _BYTES_BY_SUFFIX.get(path.suffix.lower(), _TEXT_BYTES)


def long_document_warning(recipe: Recipe, meta: DataMeta) -> str | None:
    """If the data lacks the long documents that the recipe's long stages draw on."""
    row_len = max(recipe.step_shape(stage).row_len for stage in recipe.stages)
    counted = {
        int(n): count for n, count in meta.summary["tokens_in_documents_of_at_least"].items()
    }
    length = max((n for n in counted if n <= row_len), default=min(counted))
    share = counted[length] / meta.train_tokens
    if row_len == recipe.seq_len or share >= MIN_LONG_SHARE:
        return None
    return (
        f"Documents of {length:,} tokens or more are {share:.1%} of this data: too few for the "
        f"long stage, which takes the longest {MIN_LONG_SHARE:.0%} instead. The model may not "
        f"reach {recipe.trained_context(1):,} tokens. That matters only if you need a long "
        "context: then add a --source of books."
    )
