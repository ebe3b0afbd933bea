"""Choosing gaps with attention both ways: how long an open one is, and which words to redo.

A gap's length is the one at which the text after it is likeliest to follow the text before it. The
gap stays masked meanwhile, so the chance is a sum over all that it could hold, and lengths compare.
The prior on a length falls as its inverse, so of two that fit alike the shorter is taken.
"""

import math
from collections.abc import Generator, Sequence

import numpy as np

from .queries import Answer, Decoder, Draw, Layout, Prefill, Query, Question
from .sequence import Decoding, Ids, OpenGap, Sampling

_TOKENS_AFTER = 6  # of the text after a gap, whose chance decides its length
_TRAILING_MASKS = 4  # a span's last token is otherwise taken for end-of-text
_FED_BEFORE = 32  # tokens before a gap that are computed anew for each length
_WORD_CONTEXT = 64  # tokens on each side
_GROWTH = 3  # tokens by which a word may grow when it is written again
_LEAST_CHANCE = 1e-30

Scoring = Generator[Question, Answer, float]


def lengths_for_rewriting(tokens: int) -> tuple[int, int]:
    """The shortest and the longest text that may replace one of so many tokens."""
    return 1, tokens + max(_GROWTH, tokens // 2)


def choose_lengths(state: Decoding, mask_id: int, eot_id: int) -> Decoder:
    """From left to right. A gap at the very end is followed by end-of-text."""
    while state.open_gaps:
        gap = state.open_gaps[0]
        stop = gap.start + gap.longest
        following = state.tokens[stop : stop + _TOKENS_AFTER]
        after = following[np.cumsum(state.masked[stop : stop + _TOKENS_AFTER]) == 0]
        if not len(following):
            after = np.array([eot_id])
        length = yield from _best_length(state, gap, after, mask_id)
        state.open_gaps.pop(0)
        state.make_gap(gap.start, stop, length, mask_id)


def _best_length(
    state: Decoding, gap: OpenGap, after: Ids, mask_id: int
) -> Generator[Question, Answer, int]:
    longest = max(min(gap.longest, state.context // 2), gap.shortest)  # the rest is for the text
    room = max(state.context - longest - len(after) - _TRAILING_MASKS, 0)
    before = state.tokens[max(gap.start - room, 0) : gap.start]
    cached = max(len(before) - _FED_BEFORE, 0)
    if cached:
        yield Prefill(np.append(before, [mask_id] * _TRAILING_MASKS), 0, is_causal=False)
    best, best_score = gap.shortest, -math.inf
    for length in range(gap.shortest, longest + 1):
        fed = np.append(before[cached:], [mask_id] * (length + len(after) + _TRAILING_MASKS))
        score = -math.log(1 + length)
        for index, token in enumerate(after.tolist(), start=len(before) - cached + length):
            score += yield from _least_log_chance(fed, cached, {index: token})
            fed[index] = token
            if score <= best_score:
                break
        if length and score > best_score and state.banned_at(gap.start) != state.banned:
            first = Draw(len(before) - cached, 0.0, state.banned_at(gap.start))
            score += yield from _log_chance_of_allowed(fed, cached, first)
        if score > best_score:
            best, best_score = length, score
    return best


def open_least_likely(
    state: Decoding, words: Sequence[tuple[int, int]], count: int, mask_id: int
) -> Decoder:
    """Make open gaps of the `count` words that are hardest to guess from the rest of the text."""
    scores, side = [], min(_WORD_CONTEXT, state.context // 3)
    for start, stop in words:
        first = max(start - side, 0)
        fed = np.append(state.tokens[first : stop + side], [mask_id] * _TRAILING_MASKS)
        hidden = {place - first: int(state.tokens[place]) for place in range(start, stop)}
        fed[list(hidden)] = mask_id
        scores.append((yield from _least_log_chance(fed, 0, hidden)))
    for number in sorted(np.argsort(scores, stable=True)[:count], reverse=True):
        start, stop = words[number]
        shortest, longest = lengths_for_rewriting(stop - start)
        state.make_gap(start, stop, longest, mask_id)
        state.open_gaps.insert(0, OpenGap(start, shortest, longest))


def _least_log_chance(fed: Ids, cached: int, hidden: dict[int, int]) -> Scoring:
    """Among the tokens that `hidden` gives for some of the masked places."""
    draws = [Draw(index, 0.0, frozenset(), forced=token) for index, token in hidden.items()]
    answer = yield _query(fed, cached, draws)
    return math.log(max(min(answer.chances), _LEAST_CHANCE))


def _log_chance_of_allowed(fed: Ids, cached: int, draw: Draw) -> Scoring:
    """Of all the tokens that `draw` does not ban: by how much its bans raise the chance of one."""
    answer = yield _query(fed, cached, [draw])
    unbanned = yield from _least_log_chance(fed, cached, {draw.index: answer.tokens[0]})
    return unbanned - math.log(answer.chances[0])


def _query(fed: Ids, cached: int, draws: Sequence[Draw]) -> Query:
    layout = Layout.block(len(fed), is_noisy=False)
    return Query(fed, cached, cached, layout, Sampling(temperature=0), draws)
