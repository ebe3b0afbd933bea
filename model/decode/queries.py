"""What a decoder may ask of the network, and what it is told.

Each sequence has a row of the key-value cache. A query's tokens are written there from `start` on,
and replace whatever stood in those places.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .sequence import Ids, Sampling, Shaping


@dataclass(frozen=True)
class Prefill:
    """Asks only that tokens be cached. They see the places before `start`, and each other."""

    tokens: Ids
    start: int
    is_causal: bool


@dataclass(frozen=True)
class Draw:
    """Asks for a token from the logits at the query's token `index`."""

    index: int
    uniform: float  # the random number, from [0, 1), that picks it
    banned: frozenset[int]
    shaping: Shaping | None = None
    forced: int = -1  # a token to take in place of a drawn one, to learn its chance


@dataclass(frozen=True)
class Layout:
    """How a query's tokens stand to each other. Each array has an entry for each token.

    Token i is seen by those from `seen_from[i]` up to `seen_until[i]`. That describes a causal run,
    a block, and a tree in depth-first order.
    """

    offsets: Ids  # RoPE's positions, less the query's `start`
    seen_from: Ids
    seen_until: Ids
    is_noisy: NDArray[np.bool_]

    @classmethod
    def causal(cls, count: int) -> "Layout":
        return cls(np.arange(count), np.arange(count), np.full(count, count), np.zeros(count, bool))

    @classmethod
    def block(cls, count: int, *, is_noisy: bool) -> "Layout":
        everyone = np.zeros(count, np.int64), np.full(count, count)
        return cls(np.arange(count), *everyone, np.full(count, is_noisy))


@dataclass(frozen=True)
class Query:
    """Asks for tokens. All of its own see the first `cached` places of the row."""

    tokens: Ids
    start: int
    cached: int
    layout: Layout
    sampling: Sampling
    draws: Sequence[Draw]
    drafts: Sequence[int] = ()  # indexes of the tokens whose likeliest successors are wanted
    banned_in_drafts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Answer:
    """A prefill's answer is empty."""

    tokens: Sequence[int] = ()  # for each draw
    chances: Sequence[float] = ()  # that the model itself gives those tokens
    draft_tokens: Sequence[Sequence[int]] = ()  # for each draft, the likeliest first
    draft_chances: Sequence[Sequence[float]] = ()


Speculation = Callable[[int], Query]  # makes a query that suits the width which a batch can spare
Question = Prefill | Query | Speculation
Decoder = Generator[Question, Answer, None]
