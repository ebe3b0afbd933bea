"""A drafter's training: blocks at random anchors, within the answers of whole documents."""

import itertools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import Spans
from ..batch import Batch, cut_spans
from .base import Rows, Training


@dataclass(frozen=True)
class Example:
    """One document, up to its last scored token, with the blocks that are drafted in it."""

    tokens: Tensor  # [tokens]
    first_scored: int
    anchors: Tensor  # [anchors], rising indices into `tokens`
    weights: Tensor  # [anchors, block_len - 1], and 0 past an answer's end
    seed: int = 0  # of the tokens that its loss draws as rivals


@dataclass(frozen=True)
class DraftBatch(Batch):
    """The parent reads the tokens, and nothing of them is scored but the examples' blocks."""

    examples: tuple[Example, ...] = ()

    def scaled(self, factor: float) -> "DraftBatch":
        examples = (replace(each, weights=each.weights * factor) for each in self.examples)
        return replace(self, examples=tuple(examples))


@dataclass(frozen=True, kw_only=True)
class Draft(Training):
    block_len: int  # the anchor, and its drafts
    anchor_share: float = 0.25  # of the scored tokens
    place_decay: float = 4.0  # a draft counts less by a factor of e for so many places

    def training_batch(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> DraftBatch:
        tokens, documents, scored = map(torch.as_tensor, (rows.tokens, rows.lengths, rows.scored))
        edges = itertools.pairwise(F.pad(cut_spans(documents, span).cumsum(0), (1, 0)).tolist())
        found = (self.example(tokens[a:b], scored[a:b], generator) for a, b in edges)
        examples = [example for example in found if example is not None]
        total = sum(float(example.weights.sum()) for example in examples)
        for example in examples:
            example.weights.div_(total)
        read = [example.tokens for example in examples]
        spans, nothing = Spans.of([len(each) for each in read], causal=True), tokens[:0]
        return DraftBatch(
            torch.cat([nothing, *read]), spans, nothing, nothing, nothing, None, tuple(examples)
        )

    def example(
        self, tokens: Tensor, scored: Tensor, generator: torch.Generator | None = None
    ) -> Example | None:
        """With every anchor, unless a `generator` draws them. None if nothing can be drafted."""
        follows = F.pad(scored, (0, self.block_len - 1)).unfold(0, self.block_len, 1).cumprod(dim=1)
        anchors = (
            follows[1:, 1].nonzero()[:, 0] + 1
        )  # the first token has no hidden state before it
        if not len(anchors):
            return None
        first, stop, seed = int(anchors[0]), int(anchors[-1]) + 2, 0
        if generator is not None:
            order = torch.randperm(len(anchors), generator=generator)
            anchors = anchors[order[: math.ceil(self.anchor_share * len(anchors))]].sort().values
            seed = int(torch.randint(2**62, (), generator=generator))
        by_place = torch.exp(-torch.arange(self.block_len - 1) / self.place_decay)
        return Example(tokens[:stop], first, anchors, follows[anchors, 1:] * by_place, seed)
