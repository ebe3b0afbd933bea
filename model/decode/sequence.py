"""A sequence as it fills in, and the settings that it is sampled with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

Ids = NDArray[np.int64]  # tokens, places or positions

_LEAST_TEMPERATURE = 1e-9  # below it, logits would overflow, and the likeliest token is taken


@dataclass(frozen=True)
class Sampling:
    """Threshold decoding, and the cache for attention both ways, follow Fast-dLLM (Wu et al.)."""

    strategy: str = "ancestral"
    block_len: int | None = None  # None is the objective's own
    steps: int | None = None  # for each block; None reveals one token a step
    threshold: float = 1.0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0  # of the likeliest token's chance
    cache: bool = True
    front: int | None = None  # ancestral sampling chooses among this many first open places
    # With nothing settled all places look alike to RoPE, so an end could be drawn at the start.
    starts_with_text: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _LEAST_TEMPERATURE or self.top_k == 1

    @property
    def is_truncated(self) -> bool:
        return not self.is_greedy and (self.top_k is not None or self.top_p < 1 or self.min_p > 0)


@dataclass(frozen=True, eq=False)
class Shaping:
    """A change to one place's logits. Each array has an entry for each token."""

    bias: NDArray[np.float32]  # added last. Minus infinity rules a token out
    penalty: NDArray[np.float32]  # divides a logit above 0, and multiplies one below


Shaper = Callable[[Sequence[int]], Shaping]  # from the tokens that have been written so far


@dataclass(frozen=True)
class OpenGap:
    """Masked places, from `start` on, of which only `shortest` are sure to stay."""

    start: int
    shortest: int
    longest: int


@dataclass
class Decoding:
    """A sequence as it fills in. Only the positions that are `masked` ever change."""

    tokens: Ids
    masked: NDArray[np.bool_]
    generator: torch.Generator
    context: int  # the most tokens that the network is shown at once
    banned: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()  # the sequence ends before the first of them
    restricted: tuple[int, frozenset[int]] | None = None  # a place, and the ids it may not take
    shaper: Shaper | None = None
    open_gaps: list[OpenGap] = field(default_factory=list)  # whose lengths are still to be chosen
    has_stopped: bool = False
    stopped_by: int | None = None  # the stop id that ended it

    def __post_init__(self) -> None:
        self.is_new = self.masked.copy()  # whether a place is the model's to write

    def first_open(self) -> int | None:
        return int(self.masked.argmax()) if self.masked.any() else None

    def uniforms(self, count: int) -> NDArray[np.float64]:
        return torch.rand(count, generator=self.generator, dtype=torch.float64).numpy()

    def uniforms_for_draws(self, count: int, sampling: Sampling) -> NDArray[np.float64]:
        """At temperature 0 none are used up, so the seed only decides the order of the places."""
        is_cold = sampling.temperature < _LEAST_TEMPERATURE
        return np.zeros(count) if is_cold else self.uniforms(count)

    def banned_at(self, place: int) -> frozenset[int]:
        if self.restricted is not None and self.restricted[0] == place:
            return self.banned | self.restricted[1]
        return self.banned

    def shaping(self, guessed: Sequence[int] = ()) -> Shaping | None:
        """For the next draw, if these tokens were to follow the ones that are written."""
        if self.shaper is None:
            return None
        return self.shaper([*self.tokens[self.is_new & ~self.masked].tolist(), *guessed])

    def make_gap(self, start: int, stop: int, length: int, mask_id: int) -> None:
        """Put that many masked places where those from `start` to `stop` are."""

        def spliced(array: np.ndarray, value: int) -> np.ndarray:
            return np.concatenate(
                [array[:start], np.full(length, value, array.dtype), array[stop:]]
            )

        self.tokens = spliced(self.tokens, mask_id)
        self.masked, self.is_new = spliced(self.masked, True), spliced(self.is_new, True)
        self.open_gaps = [
            replace(gap, start=gap.start + length - (stop - start)) if gap.start >= stop else gap
            for gap in self.open_gaps
        ]

    def reveal(self, place: int, token: int) -> None:
        """A place past the end, which an earlier stop id has moved, is ignored."""
        if place < len(self.tokens):
            self.tokens[place], self.masked[place] = token, False
            if token in self.stop_ids:
                self.stopped_by = token
                self.stop_at(place)

    def stop_at(self, end: int) -> None:
        self.tokens, self.masked, self.has_stopped = self.tokens[:end], self.masked[:end], True
        self.is_new = self.is_new[:end]
