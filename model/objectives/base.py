"""An objective: what a stage predicts, from what, and so how its model is scored and decoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..batch import Batch
from ..decode.queries import Decoder
from ..decode.sequence import Decoding, Sampling


class Rows(Protocol):
    """Documents, or parts of them, end to end, as arrays. Only a whole one ends in end-of-text."""

    @property
    def tokens(self) -> Any: ...
    @property
    def lengths(self) -> Any: ...
    @property
    def scored(self) -> Any: ...


@dataclass(frozen=True)
class Scoring:
    """A batch for evaluation, and how its losses add up to each span's negative log-likelihood.

    The tensors have an entry for each scored position, the clean stream's before the noisy one's.
    """

    batch: Batch
    span_of: Tensor
    bound_weights: Tensor
    causal_weights: Tensor | None = None  # for the exact likelihood, left to right
    mask_rates: Tensor | None = None  # [spans], where one rate explains much of a span's loss


class Training(ABC):
    """The part of an objective that a step needs. A drafter, which writes no text, has no more."""

    @abstractmethod
    def training_batch(
        self, rows: Rows, row_len: int, span: int, generator: torch.Generator
    ) -> Batch:
        """A whole step's batch. No span is longer than `span` or crosses the end of a row."""


@dataclass(frozen=True, kw_only=True)
class Objective(Training):
    mask_id: int
    eot_id: int
    learns_edges: bool = True  # whether training shows where documents begin and end
    start_id: int | None = None  # a parent's start token, which is given and never predicted

    fewest_spans: ClassVar[int]  # that a score needs, to average the noise of its masks away

    def tensors_of(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, the documents' lengths, and which tokens are scored."""
        tokens, lengths, scored = map(torch.as_tensor, (rows.tokens, rows.lengths, rows.scored))
        if self.start_id is not None:
            firsts = lengths.cumsum(0) - lengths
            scored = scored.index_fill(0, firsts[tokens[firsts] == self.start_id], False)
        return tokens, lengths, scored

    @abstractmethod
    def scoring(self, spans: Rows, previous: Tensor, generator: torch.Generator) -> Scoring:
        """Each document of `spans` is one span, and `previous` holds the token before each."""

    @abstractmethod
    def probe(self, tokens: Tensor, start: int, stop: int) -> Batch:
        """Predicts the tokens from `start` to `stop`. The first is predicted without the others."""

    @abstractmethod
    def answer_batch(self, context: Tensor, answer: Tensor, generator: torch.Generator) -> Batch:
        """Its weighted loss is the answer's negative log-likelihood per token, or a bound on it."""

    @abstractmethod
    def decoder(self, state: Decoding, sampling: Sampling) -> Decoder: ...
