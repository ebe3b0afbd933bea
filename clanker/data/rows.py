"""Tokens on their way from a shard to a batch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Documents, or parts of them, end to end. Only a whole one ends in end-of-text."""

    tokens: np.ndarray  # [tokens], int64 (narrower within prep)
    lengths: np.ndarray  # [documents], int64
    scored: np.ndarray  # [tokens], bool: false for what is only context, such as a prompt

    @classmethod
    def of_documents(cls, documents: Iterable[np.ndarray]) -> "Rows":
        """Text in which every token is scored."""
        arrays = list(documents)
        tokens, lengths = np.concatenate(arrays).astype(np.int64), list(map(len, arrays))
        return cls(tokens, np.array(lengths, np.int64), np.ones(len(tokens), bool))

    @classmethod
    def join(cls, parts: Iterable["Rows"]) -> "Rows":
        columns = zip(*((part.tokens, part.lengths, part.scored) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))
