"""Next-token prediction, which gives the exact likelihood.

A document's first token is predicted from a span that holds end-of-text alone. That is the last
token of the document before, which has nothing else to predict, so it costs no extra position.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention import Spans
from ..batch import Batch, cut_spans
from ..decode.causal import causal_decoder
from ..decode.queries import Decoder
from ..decode.sequence import Decoding, Sampling
from .base import Objective, Rows, Scoring


def causal_batch(
    tokens: Tensor, lengths: Tensor, document_lengths: Tensor, scored: Tensor | None = None
) -> Batch:
    """A span's last token predicts too, unless it ends its document."""
    predicts = torch.ones(len(tokens), dtype=torch.bool) if scored is None else scored.roll(-1)
    predicts[document_lengths.cumsum(0) - 1] = False
    places = predicts.nonzero()[:, 0]
    weights = torch.full((len(places),), 1 / max(len(places), 1), dtype=torch.float64)
    return Batch(tokens, Spans.of(lengths, causal=True), places, tokens[places + 1], weights)


@dataclass(frozen=True, kw_only=True)
class Causal(Objective):
    fewest_spans = 1

    def training_batch(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> Batch:
        tokens, documents, scored = self.tensors_of(rows)
        if not self.learns_edges:
            return causal_batch(tokens, cut_spans(documents, span), documents, scored)
        ends = documents.cumsum(0)
        opens_next = (tokens[ends - 1] == self.eot_id) & (ends % row_len != 0)
        lengths = torch.stack([documents - opens_next.long(), opens_next.long()], dim=1).flatten()
        joined = ends[~opens_next].diff(prepend=ends.new_zeros(1))
        return causal_batch(tokens, cut_spans(lengths[lengths > 0], span), joined, scored)

    def scoring(self, spans: Rows, previous: Tensor, generator: torch.Generator) -> Scoring:
        batch, _, span_of = self._after_previous(spans, previous)
        ones = torch.ones(len(batch.scored), dtype=torch.float64)
        return Scoring(batch, span_of[batch.scored], ones, ones)

    def _after_previous(self, spans: Rows, previous: Tensor) -> tuple[Batch, Tensor, Tensor]:
        """Each span follows one that holds its previous token, which predicts its first.

        Returns the batch and, for each of its tokens, whether it is scored and its span's number.
        """
        tokens, lengths, scored = self.tensors_of(spans)
        in_span = Spans.of(lengths + 1).positions > 0
        joined = previous.repeat_interleave(lengths + 1).masked_scatter(in_span, tokens)
        scored = torch.zeros_like(in_span).masked_scatter(in_span, scored)
        pairs = torch.stack([torch.ones_like(lengths), lengths], dim=1).flatten()
        span_of = torch.arange(len(lengths)).repeat_interleave(lengths + 1)
        return causal_batch(joined, pairs, lengths + 1, scored), scored, span_of

    def probe(self, tokens: Tensor, start: int, stop: int) -> Batch:
        first = max(start, 1)
        shown = tokens[:stop] if start else torch.cat([torch.tensor([self.eot_id]), tokens[:stop]])
        lengths = torch.tensor([len(shown)] if start else [1, stop])
        scored = torch.arange(len(shown)) >= first
        return causal_batch(shown, lengths, lengths.sum()[None], scored)

    def answer_batch(self, context: Tensor, answer: Tensor, generator: torch.Generator) -> Batch:
        tokens = torch.cat([context, answer])
        return self.probe(tokens, len(context), len(tokens))

    def decoder(self, state: Decoding, sampling: Sampling) -> Decoder:
        return causal_decoder(state, sampling, self.eot_id)
