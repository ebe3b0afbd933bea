"""Filling in one block by diffusion: which places each step asks for, and which it reveals."""

import math
from collections.abc import Callable, Generator, Sequence

import numpy as np

from .queries import Answer, Decoder, Draw, Question
from .sequence import Decoding, Ids, Sampling

Ask = Callable[[Sequence[Draw]], Generator[Question, Answer, Answer]]


def fill_block(state: Decoding, sampling: Sampling, block: slice, ask: Ask) -> Decoder:
    """Denoise the open places of `block`. `ask` gets draws that are indexed from its start."""
    steps_left = sampling.steps
    while len(places := block.start + np.flatnonzero(state.masked[block])):
        if sampling.strategy == "ancestral":
            places = _ancestral_choice(places[: sampling.front], steps_left, state)
        if len(places):
            may_stop = not (sampling.starts_with_text and state.masked.all())
            also_banned = frozenset() if may_stop else state.stop_ids
            uniforms, shaping = state.uniforms_for_draws(len(places), sampling), state.shaping()
            draws = [
                Draw(place - block.start, uniform, state.banned_at(place) | also_banned, shaping)
                for place, uniform in zip(places, uniforms, strict=True)
            ]
            answer = yield from ask(draws)
            for chosen in _surest(np.array(answer.chances), sampling, steps_left):
                state.reveal(int(places[chosen]), answer.tokens[chosen])
        steps_left = steps_left and max(steps_left - 1, 1)


def _ancestral_choice(places: Ids, steps_left: int | None, state: Decoding) -> Ids:
    """From rate t to s, each token is revealed with probability (t - s) / t.

    One at a time in a random order is the limit of that, with no error from discrete steps.
    """
    uniforms = state.uniforms(len(places))
    return places[[uniforms.argmin()]] if steps_left is None else places[uniforms * steps_left < 1]


def _surest(chances: np.ndarray, sampling: Sampling, steps_left: int | None) -> Ids:
    if sampling.strategy == "ancestral":
        return np.arange(len(chances))
    count = math.ceil(len(chances) / steps_left) if steps_left else 1
    if sampling.strategy == "threshold":
        count = max(count, int((chances >= sampling.threshold).sum()))
    return np.argsort(-chances, stable=True)[:count]
