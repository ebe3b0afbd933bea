"""How many tokens a --source holds, judged by the sizes of its files."""

import math
from collections.abc import Sequence
from pathlib import Path

from clanker.data.options import PrepOptions
from clanker.prep import specs
from clanker.prep.formats import COMPRESSED_SUFFIXES, TOKEN_FILE_SUFFIX

_TEXT_BYTES = 4.0  # a token, as assumed
_BYTES_BY_SUFFIX = {
    **dict.fromkeys(COMPRESSED_SUFFIXES, 1.5),
    **dict.fromkeys((".parquet", ".pq"), 2.5),
    TOKEN_FILE_SUFFIX: 2.0,
}


def estimate_tokens(sources: Sequence[str], suffixes: tuple[str, ...] | None) -> float:
    """Infinite for a dataset on the Hub, which is not asked. A missing source is refused."""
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
