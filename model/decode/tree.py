"""A draft's tree of guesses, and its layout in one pass (tree attention, as in SpecInfer)."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .queries import Layout
from .sequence import Ids

_GUESSES_PER_DRAFT_TOKEN = 2
_LEAST_CHANCE = 0.03  # that a guess is reached and is right, for it to be worth its place


@dataclass(frozen=True)
class Guess:
    """A node of the tree. The root is the last settled token, and has the number 0."""

    token: int
    parent: int


@dataclass(frozen=True)
class Tree:
    """Settled tokens, and then depth first each node's token, its noisy block and its children."""

    tokens: Ids
    layout: Layout
    indexes: list[int]  # of each node's token, by the node's number


def likeliest_guesses(
    tokens: Sequence[Sequence[int]], chances: Sequence[Sequence[float]]
) -> list[Guess]:
    """The likeliest paths through the candidates for the places ahead.

    The guesses are numbered from 1, the likeliest first, so any first few of them are a tree too.
    """
    guesses: list[Guess] = []
    candidates: list[tuple[float, int, int, int]] = []  # minus the chance, depth, token, parent

    def offer_children(node: int, chance: float, depth: int) -> None:
        if depth < len(tokens):
            for share, token in zip(chances[depth], tokens[depth], strict=True):
                if chance * share >= _LEAST_CHANCE:
                    heapq.heappush(candidates, (-chance * share, depth, token, node))

    offer_children(0, 1.0, 0)
    while candidates and len(guesses) < _GUESSES_PER_DRAFT_TOKEN * len(tokens):
        minus_chance, depth, token, parent = heapq.heappop(candidates)
        guesses.append(Guess(token, parent))
        offer_children(len(guesses), -minus_chance, depth + 1)
    return guesses


def lay_out(settled: Ids, guesses: Sequence[Guess], block: Ids) -> Tree:
    count = len(settled) + len(guesses) + (1 + len(guesses)) * len(block)
    tokens, layout = np.zeros(count, np.int64), Layout.causal(count)
    tokens[: len(settled)] = settled
    indexes = [0] * (1 + len(guesses))

    def place(node: int, index: int, offset: int) -> int:
        """Put a node's block and descendants after its token. Returns the index past them."""
        indexes[node], layout.offsets[index] = index, offset
        own = slice(index + 1, end := index + 1 + len(block))
        tokens[own], layout.is_noisy[own] = block, True
        layout.offsets[own] = offset + 1 + np.arange(len(block))
        layout.seen_from[own], layout.seen_until[own] = own.start, own.stop
        for child, guess in enumerate(guesses, start=1):
            if guess.parent == node:
                tokens[end] = guess.token
                end = place(child, end, offset + 1)
        layout.seen_until[index] = end
        return end

    place(0, len(settled) - 1, len(settled) - 1)
    return Tree(tokens, layout, indexes)
