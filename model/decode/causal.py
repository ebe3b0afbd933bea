"""Generating on a causal context: left to right, speculatively, or by diffusion a block at a time.

Speculative decoding draws every token from the clean stream, just as `causal_decoder` does, and a
place has one random number whichever pass reaches it. A draft only lets one pass settle several. So
the text is the causal mode's own, at any temperature, as far as rounding goes.
"""

import math
from collections.abc import Generator, Sequence
from functools import partial

import numpy as np

from .denoising import fill_block
from .queries import Answer, Decoder, Draw, Layout, Prefill, Query, Question
from .sequence import Decoding, Ids, Sampling
from .tree import Guess, lay_out, likeliest_guesses

_PREFILL_TOKENS = 512  # at once, which bounds a pass's mask, and its time
_MOVES_PER_CONTEXT = 4


class _Window:
    """The part of a sequence that is cached. Past the context, it moves on a quarter at a time."""

    def __init__(self, state: Decoding, sampling: Sampling, eot_id: int) -> None:
        self._state, self._sampling, self._eot_id = state, sampling, eot_id
        self._start = -1
        self.cached = 0  # tokens from its start
        self._uniforms: dict[int, float] = {}  # by place, drawn in the order of the places

    def uncached(self, place: int, most: int) -> Generator[Question, Answer, Ids]:
        """The tokens that the pass for `place` must be fed. More than `most` are prefilled."""
        if place == 0:
            return np.array([self._eot_id])  # alone, as in training, and then dropped
        move = max(self._state.context // _MOVES_PER_CONTEXT, 1)
        start = math.ceil(max(place - self._state.context, 0) / move) * move
        if start != self._start or not self._sampling.cache:
            self._start, self.cached = start, 0
        tokens = self._state.tokens[start + self.cached : place]
        while len(tokens) > most:
            chunk = tokens[: min(len(tokens) - 1, _PREFILL_TOKENS)]
            yield Prefill(chunk, self.cached, is_causal=True)
            self.cached += len(chunk)
            tokens = tokens[len(chunk) :]
        return tokens

    def room_after(self, place: int) -> int:
        """How many more places are predicted from this same window."""
        in_window = self._start + self._state.context - place if place else 0
        return min(in_window, len(self._state.tokens) - place - 1)

    def next_token(self, place: int, most: int = 1) -> Decoder:
        tokens = yield from self.uncached(place, most)
        answer = yield self._next_token_query(place, tokens)
        self.cached += len(tokens) if place else 0
        self._state.reveal(place, answer.tokens[0])

    def ask_block(self, block: Ids, draws: Sequence[Draw]) -> Generator[Question, Answer, Answer]:
        layout = Layout.block(len(block), is_noisy=True)
        return (yield Query(block, self.cached, self.cached, layout, self._sampling, draws))

    def speculation(
        self, place: int, tokens: Ids, guesses: Sequence[Guess], masks: Ids, width: int
    ) -> Query:
        """As many of the guesses as fit in `width` tokens, each with a block to draft from."""
        per_node = 1 + len(masks)
        if width <= 2 * per_node:  # a draft could never be checked
            return self._next_token_query(place, tokens)
        nodes = max((width - len(tokens) + 1) // per_node, 1)
        tree = lay_out(tokens, guesses[: nodes - 1], masks)
        paths: list[tuple[int, ...]] = [()]  # the guesses that lead to each node
        for guess in guesses[: nodes - 1]:
            paths.append((*paths[guess.parent], guess.token))
        pairs = zip(tree.indexes, paths, strict=True)
        draws = [self._draw(index, place + len(path), path) for index, path in pairs]
        drafts = [index + 1 + at for index in tree.indexes for at in range(len(masks))]
        start, banned = self.cached, self._state.banned
        return Query(tree.tokens, start, start, tree.layout, self._sampling, draws, drafts, banned)

    def _next_token_query(self, place: int, tokens: Ids) -> Query:
        layout, draws = Layout.causal(len(tokens)), [self._draw(len(tokens) - 1, place)]
        return Query(tokens, self.cached, self.cached, layout, self._sampling, draws)

    def _draw(self, index: int, place: int, guessed: Sequence[int] = ()) -> Draw:
        if place not in self._uniforms:
            (self._uniforms[place],) = self._state.uniforms_for_draws(1, self._sampling)
        banned, shaping = self._state.banned_at(place), self._state.shaping(guessed)
        return Draw(index, self._uniforms[place], banned, shaping)


def causal_decoder(state: Decoding, sampling: Sampling, eot_id: int) -> Decoder:
    window = _Window(state, sampling, eot_id)
    while (place := state.first_open()) is not None:
        yield from window.next_token(place)


def block_decoder(state: Decoding, sampling: Sampling, eot_id: int, masks: Ids) -> Decoder:
    """The clean stream gives a block's first token, and the noisy stream the others."""
    window = _Window(state, sampling, eot_id)
    while (place := state.first_open()) is not None:
        shown = state.tokens[place : place + len(masks)]  # a view, which sees it fill in
        yield from window.next_token(place, most=len(masks))

        def ask(draws: Sequence[Draw], shown: Ids = shown) -> Generator[Question, Answer, Answer]:
            return window.ask_block(np.concatenate([shown, masks[len(shown) :]]), draws)

        # A noisy token's logits are those of the place after it.
        yield from fill_block(state, sampling, slice(place + 1, place + len(masks)), ask)


def speculative_decoder(state: Decoding, sampling: Sampling, eot_id: int, masks: Ids) -> Decoder:
    """Each pass checks a tree of guesses, and drafts the next tree from every node of this one.

    Accepted guesses are fed again in the next pass, so nothing is ever moved within the cache.
    """
    window, answer, draft = _Window(state, sampling, eot_id), Answer(), 0
    while (place := state.first_open()) is not None:
        tokens = yield from window.uncached(place, most=1 + len(masks))
        ahead = slice(draft, draft + min(len(masks), window.room_after(place)))
        guesses = likeliest_guesses(answer.draft_tokens[ahead], answer.draft_chances[ahead])
        answer = yield partial(window.speculation, place, tokens, guesses, masks)
        window.cached += len(tokens)
        draft = len(masks) * _accept(state, place, guesses, answer.tokens)


def _accept(state: Decoding, place: int, guesses: Sequence[Guess], drawn: Sequence[int]) -> int:
    """Follow the guesses that match the tokens drawn at their parents. Returns the last node."""
    numbers = {guess: number for number, guess in enumerate(guesses[: len(drawn) - 1], start=1)}
    node = 0
    while True:
        state.reveal(place, drawn[node])
        if state.has_stopped or (right := Guess(drawn[node], node)) not in numbers:
            return node
        node, place = numbers[right], place + 1
