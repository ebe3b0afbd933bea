"""Masked diffusion with attention both ways. A masked token is predicted at its own position."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attention import Spans
from ..batch import Batch, cut_spans
from ..decode.bidirectional import diffusion_decoder
from ..decode.queries import Decoder
from ..decode.sequence import Decoding, Sampling
from ..masking import Masking, draw_masks, uniform
from .base import Objective, Rows, Scoring

_MOST_PADDING = 64  # what the sampler shows past the settled text: a block, and as much again
_DOCUMENTS_PER_OPEN_END = 2  # of long ones. A short one always gets one
_FRONT = 4  # a small model misplaces tokens that lie far from any settled text
_ANSWER_DRAWS = 32
_TRAILING_MASKS = 4  # a span's last token is otherwise taken for end-of-text


def diffusion_batch(
    tokens: Tensor,
    lengths: Tensor,
    mask_id: int,
    masking: Masking,
    generator: torch.Generator,
    maskable: Tensor | None = None,
) -> Batch:
    """Mask an exact count of each span."""
    if maskable is None:
        maskable = torch.ones(len(tokens), dtype=torch.bool)
    scored, weights = draw_masks(maskable, lengths, masking, generator)
    noised = tokens.index_fill(0, scored, mask_id)
    return Batch(noised, Spans.of(lengths), scored, tokens[scored], weights / weights.sum())


@dataclass(frozen=True, kw_only=True)
class Diffusion(Objective):
    masking: Masking = Masking()

    fewest_spans = 256

    def training_batch(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> Batch:
        tokens, lengths, maskable = self.tensors_of(rows)
        if self.learns_edges:
            tokens, lengths, maskable = self._with_open_ends(rows, row_len, span, generator)
        lengths = cut_spans(lengths, span)
        return diffusion_batch(tokens, lengths, self.mask_id, self.masking, generator, maskable)

    def _with_open_ends(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, rearranged so that the end of a span does not give away a document's end.

        A span that ends with its document shows its end-of-text, and is not scored on it. Other
        documents are shown as a sampler sees them, up to a place that is drawn without regard to
        their end. Past the end, they repeat their last token. That padding pushes as many tokens
        off the end of the row.
        """
        tokens, lengths, scored = self.tensors_of(rows)
        is_whole = tokens[lengths.cumsum(0) - 1] == self.eot_id
        if not is_whole.any():
            return tokens, lengths, scored
        whole_tokens = (scored & is_whole.repeat_interleave(lengths)).sum()
        spacing = _DOCUMENTS_PER_OPEN_END * float(whole_tokens / is_whole.sum())
        pieces, read, room = [], 0, row_len
        sizes = lengths.tolist()
        for ids, maskable, whole in zip(
            tokens.split(sizes), scored.split(sizes), is_whole.tolist(), strict=True
        ):
            parts = (
                _spans_of(ids, maskable, spacing, span, self.start_id, generator)
                if whole
                else [(ids, maskable)]
            )
            for part_ids, part_maskable in parts:
                if kept := min(len(part_ids), room):
                    pieces.append((part_ids[:kept], part_maskable[:kept]))
                    room -= kept
            read += len(ids)
            if read % row_len == 0:
                room = row_len
        all_ids, all_maskable = zip(*pieces, strict=True)
        return torch.cat(all_ids), torch.tensor([len(x) for x in all_ids]), torch.cat(all_maskable)

    def scoring(self, spans: Rows, previous: Tensor, generator: torch.Generator) -> Scoring:
        tokens, lengths, maskable = self.tensors_of(spans)
        batch = diffusion_batch(tokens, lengths, self.mask_id, Masking(), generator, maskable)
        span_of = torch.arange(len(lengths)).repeat_interleave(lengths)
        masked, counts = (span_of[x].bincount().double() for x in (batch.scored, maskable))
        weights = batch.weights * counts.sum()
        return Scoring(batch, span_of[batch.scored], weights, mask_rates=(masked - 0.5) / counts)

    def probe(self, tokens: Tensor, start: int, stop: int) -> Batch:
        trailing = _TRAILING_MASKS if stop == len(tokens) else 0
        shown = torch.cat([tokens, torch.full((trailing,), self.mask_id)])
        shown[start:stop] = self.mask_id
        weights = torch.full((stop - start,), 1 / (stop - start), dtype=torch.float64)
        places = torch.arange(start, stop)
        return Batch(shown, Spans.of([len(shown)]), places, tokens[start:stop], weights)

    def answer_batch(self, context: Tensor, answer: Tensor, generator: torch.Generator) -> Batch:
        """The masks depend on the answer's length alone. One token is exact."""
        draws = 1 if len(answer) == 1 else _ANSWER_DRAWS
        row = torch.cat([context, answer, torch.full((_TRAILING_MASKS,), self.mask_id)])
        maskable = torch.zeros(len(row), dtype=torch.bool)
        maskable[len(context) : -_TRAILING_MASKS] = True
        lengths = torch.full((draws,), len(row))
        return diffusion_batch(
            row.repeat(draws), lengths, self.mask_id, Masking(), generator, maskable.repeat(draws)
        )

    def decoder(self, state: Decoding, sampling: Sampling) -> Decoder:
        if self.learns_edges and sampling.block_len is None and sampling.steps is None:
            sampling = replace(sampling, front=_FRONT)
        return diffusion_decoder(state, replace(sampling, starts_with_text=self.learns_edges))


def _last_run(scored: Tensor) -> range:
    """All of a plain document, or a conversation's last answer."""
    stop = int(scored.nonzero()[-1]) + 1
    gaps = (~scored[:stop]).nonzero()
    return range(int(gaps[-1]) + 1 if len(gaps) else 0, stop)


def _spans_of(
    ids: Tensor,
    maskable: Tensor,
    spacing: float,
    span: int,
    start_id: int | None,
    generator: torch.Generator,
) -> list[tuple[Tensor, Tensor]]:
    """A whole document as spans. Each of its places, and of the padding's, is as likely an end."""
    spans = []
    while maskable.any():
        run = _last_run(maskable)
        reach = len(run) + _MOST_PADDING
        end = run.start + 1 + int(uniform(1, generator) * max(spacing, reach))
        if end > run.start + reach:
            break
        end = min(end, math.ceil(run.stop / span) * span)  # no span is padding alone
        cut, padding = min(end, run.stop), max(end - run.stop, 0)
        shown = torch.cat([ids[:cut], ids[run.stop - 1].repeat(padding)])
        spans.append((shown, torch.cat([maskable[:cut], maskable.new_ones(padding)])))
        if cut < run.stop and len(run) <= _MOST_PADDING:
            continue  # a short text is shown again from its start, rather than as a stub
        # The rest of an answer has lost its prompt, so it is not trained on.
        is_text = run.start == 0 or (run.start == 1 and int(ids[0]) == start_id)
        ids, maskable = ids[cut:], maskable[cut:] & is_text
    return [*spans, (ids, maskable & (torch.arange(len(ids)) < len(ids) - 1))]
