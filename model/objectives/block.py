"""Block diffusion on a causal context (Arriola et al., BD3-LM), beside the next-token loss.

The clean stream is a causal model, and gives each block's first token. The rest of the block is
denoised in the noisy stream, where a position predicts the token after it, as a causal parent has
learned to. So the bound is a sum over blocks, and the same weights decode left to right.

Some training blocks are drafts instead: all masked, the first token too, since speculative decoding
drafts in the very pass that settles that token (Liu et al., TiDAR).
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..attention import Spans
from ..batch import Batch, NoisyStream
from ..block_attention import BlockLayout
from ..decode.causal import block_decoder, causal_decoder, speculative_decoder
from ..decode.queries import Decoder
from ..decode.sequence import Decoding, Sampling
from ..masking import Masking, draw_masks, uniform
from .base import Rows, Scoring
from .causal import Causal

_DRAFT_DECAY = 0.7  # a drafted token counts only if all before it were right


@dataclass(frozen=True)
class _Blocks:
    """Blocks that tile the scored tokens. Each has one token more, for its last place to predict.

    Past the end of a document or an answer, a block repeats the token that ends it, so its length
    gives nothing away. Past a cut in the text, its tokens are not `known`.
    """

    starts: Tensor  # [blocks]
    tokens: Tensor  # [blocks, block_len + 1]
    known: Tensor
    real: Tensor  # whether the token is the text's own
    given: Tensor  # whether it lies before the scored tokens

    def __getitem__(self, chosen: Tensor) -> "_Blocks":
        return _Blocks(*(tensor[chosen] for tensor in vars(self).values()))


@dataclass(frozen=True, kw_only=True)
class BlockDiffusion(Causal):
    block_len: int = 8
    masking: Masking = Masking()
    causal_weight: float = 0.5  # the next-token loss's share of the whole
    draft_share: float = 0.0  # of the blocks
    # The clean stream's share of a target: with nothing visible to its right, and with something.
    distill: tuple[float, float] = (0.0, 0.0)

    fewest_spans = 32

    def training_batch(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> Batch:
        clean = super().training_batch(rows, row_len, span, generator)
        tokens, lengths, scored = self.tensors_of(rows)
        blocks = self._tile(tokens, scored, lengths, clean.spans, generator)
        # A row has no more noisy tokens than clean ones, so that a compiled shape holds them.
        in_row = Spans.of((blocks.starts // row_len).bincount()).positions
        blocks = blocks[in_row < row_len // self.block_len]
        drafts = uniform(len(blocks.starts), generator) < self.draft_share
        noisy = self._noised(blocks, drafts, clean.spans, self.masking, generator)

        is_draft, weights = drafts[noisy.scored // self.block_len], noisy.weights
        for group, share in ((is_draft, self.draft_share), (~is_draft, 1 - self.draft_share)):
            weights[group] *= share / weights[group].sum()
        weights *= (1 - self.causal_weight) / weights.sum()
        kept = slice(None if self.causal_weight else 0)
        scoring = clean.scored[kept], clean.targets[kept], clean.weights[kept] * self.causal_weight
        return Batch(tokens, clean.spans, *scoring, noisy)

    def scoring(self, spans: Rows, previous: Tensor, generator: torch.Generator) -> Scoring:
        clean, scored, span_of = self._after_previous(spans, previous)
        blocks = self._tile(clean.tokens, scored, torch.as_tensor(spans.lengths) + 1, clean.spans)
        no_drafts = torch.zeros(len(blocks.starts), dtype=torch.bool)
        noisy = self._noised(blocks, no_drafts, clean.spans, Masking(), generator)
        in_a_block = torch.zeros(len(clean.tokens), dtype=torch.bool)
        places = noisy.layout.places().view(-1, self.block_len)
        in_a_block[places[:, 1:][blocks.real[:, 1:-1]]] = True
        from_clean = ~in_a_block[clean.scored + 1]
        return Scoring(
            replace(clean, noisy=replace(noisy, distilled=None)),
            span_of[torch.cat([clean.scored, blocks.starts[noisy.scored // self.block_len]])],
            torch.cat([from_clean.double(), noisy.weights]),
            torch.cat([torch.ones(len(clean.scored)), torch.zeros(len(noisy.scored))]).double(),
        )

    def _tile(
        self,
        tokens: Tensor,
        scored: Tensor,
        documents: Tensor,
        spans: Spans,
        generator: torch.Generator | None = None,
    ) -> _Blocks:
        """With a generator the grid is moved at random, since decoding can start anywhere."""
        size, index = self.block_len, torch.arange(len(tokens))
        ends_document = torch.zeros_like(scored).index_fill(0, documents.cumsum(0) - 1, True)
        # A closing end-of-text may stand in a span of its own, and still belongs to its text.
        closes = ends_document & (tokens == self.eot_id)
        begins_span = spans.positions == 0
        goes_on = scored & scored.roll(1) & ~ends_document.roll(1) & (~begins_span | closes)
        firsts = index[scored & ~goes_on]
        lasts = index[scored & ~goes_on.roll(-1)]
        is_ending = closes[lasts] | (~ends_document[lasts] & ~scored.roll(-1)[lasts])

        origins = firsts
        if generator is not None:
            shifts = (uniform(len(firsts), generator) * size).long()
            origins = firsts - shifts + size * (shifts > spans.positions[firsts])
            earlier_lasts = torch.cat([torch.tensor([-1]), lasts[:-1]])[: len(firsts)]
            origins = torch.where(origins <= earlier_lasts, firsts, origins)
        counts = ((lasts - origins + size - 1) // size).clamp(min=0)
        run = torch.arange(len(firsts)).repeat_interleave(counts)
        starts = origins[run] + size * Spans.of(counts).positions
        places = starts[:, None] + torch.arange(size + 1)
        real = places <= lasts[run, None]
        filled = tokens[places.minimum(lasts[run, None])]
        return _Blocks(
            starts, filled, real | is_ending[run, None], real, places < firsts[run, None]
        )

    def _noised(
        self,
        blocks: _Blocks,
        drafts: Tensor,
        spans: Spans,
        masking: Masking,
        generator: torch.Generator,
    ) -> NoisyStream:
        size = self.block_len
        wanted = (blocks.known & ~blocks.given)[:, 1:]  # by the position that predicts it
        maskable = wanted & ~drafts[:, None]
        maskable[:, -1] = False  # that is the next block's first token
        lengths = torch.full((len(drafts),), size)
        drawn, drawn_weights = draw_masks(maskable.flatten(), lengths, masking, generator)
        weights = (wanted & drafts[:, None]) * _DRAFT_DECAY ** torch.arange(size).double()
        weights.view(-1)[drawn] = drawn_weights

        masked = ~blocks.known[:, :-1] | drafts[:, None] | (weights > 0).roll(1, dims=1)
        scored = weights.flatten().nonzero()[:, 0]
        distilled = None
        if any(self.distill):
            visible_after = (~masked).flip(1).cumsum(1).flip(1) - (~masked).long()
            shares = torch.where(visible_after > 0, self.distill[1], self.distill[0])
            distilled = (shares * blocks.real[:, 1:]).flatten()[scored]
        return NoisyStream(
            blocks.tokens[:, :-1].masked_fill(masked, self.mask_id),
            BlockLayout.of(blocks.starts, size, spans),
            scored,
            blocks.tokens[:, 1:].flatten()[scored],
            weights.flatten()[scored],
            distilled,
        )

    def decoder(self, state: Decoding, sampling: Sampling) -> Decoder:
        if sampling.strategy == "causal":
            return causal_decoder(state, sampling, self.eot_id)
        block = np.full(min(sampling.block_len or self.block_len, state.context), self.mask_id)
        decoder = speculative_decoder if sampling.strategy == "speculative" else block_decoder
        return decoder(state, sampling, self.eot_id, block)
