"""The likelihood bound, on fixed text and fixed masks.

The text depends only on the context length and the number of tokens asked for, and the masks on the
objective too. So any two models of one kind and one tokenizer meet the very same masks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from clanker.data.rows import Rows
from clanker.errors import UsageError
from clanker.model import Batch, Kernels, Network, Objective, Scoring, cut_spans

if TYPE_CHECKING:  # the engine imports this module, and the GPU benchmarks have no tokenizers
    from clanker.inference.loaded_model import LoadedModel

_MASK_SEED = 0
_CURVE_TERMS = 4
_GROUPS = 16
_PART_TOKENS = {"cpu": 4096, "cuda": 65_536}


@dataclass(frozen=True)
class Bound:
    nelbo: float  # nats per token
    stderr: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    seq_len: int
    causal_nll: float | None = None  # exact, for a model that has a causal mode
    causal_bits_per_byte: float | None = None


@dataclass(frozen=True)
class EvalSet:
    spans: Rows
    scoring: Scoring
    seq_len: int
    repeats: int  # a short text is masked several times over

    @classmethod
    def of(
        cls,
        documents: Rows,
        seq_len: int,
        most_tokens: int,
        objective: Objective,
        seed: int = _MASK_SEED,
    ) -> "EvalSet":
        """Documents are cut into spans. If there are too many, evenly spaced ones are taken."""
        documents = replace(documents, scored=objective.tensors_of(documents)[2].numpy())
        lengths = cut_spans(torch.from_numpy(documents.lengths), seq_len).numpy()
        starts = lengths.cumsum() - lengths
        if not (has_scored := np.logical_or.reduceat(documents.scored, starts)).any():
            raise UsageError("There is no text to score.")
        starts, lengths = starts[has_scored], lengths[has_scored]
        total = int(lengths.sum())
        count = min(max(len(starts) * most_tokens // total, 1), len(starts))
        repeats = max(min(math.ceil(objective.fewest_spans / count), most_tokens // total), 1)
        chosen = np.tile((2 * np.arange(count) + 1) * len(starts) // (2 * count), repeats)
        starts, lengths = starts[chosen], lengths[chosen]
        places = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(
            lengths.sum()
        )
        spans = Rows(documents.tokens[places], lengths, documents.scored[places])
        opens_document = np.isin(starts, documents.lengths.cumsum() - documents.lengths)
        previous = np.where(opens_document, objective.eot_id, documents.tokens[starts - 1])
        generator = torch.Generator().manual_seed(seed)
        return cls(
            spans, objective.scoring(spans, torch.from_numpy(previous), generator), seq_len, repeats
        )

    @property
    def text(self) -> np.ndarray:
        """The tokens that are scored."""
        return self.spans.tokens[self.spans.scored]

    def losses(self, network: Network, kernels: Kernels, longest: int | None = None) -> Tensor:
        """At each scored position. `longest` shortens the spans, and keeps the masks."""
        batch = self.scoring.batch
        return token_losses(network, kernels, batch.within(longest) if longest else batch)

    def span_bounds(self, losses: Tensor) -> Tensor:
        """Each span's bound per token."""
        sums = torch.zeros(len(self.spans.lengths), dtype=torch.float64)
        weighted = losses.double() * self.scoring.bound_weights
        return sums.index_add_(0, self.scoring.span_of, weighted) / self._scored_counts()

    def group_bounds(self, losses: Tensor) -> list[float]:
        """The bound on each of a few fixed parts of the text, so that runs compare part by part."""
        counts = self._scored_counts()
        sums, groups = self.span_bounds(losses) * counts, min(_GROUPS, len(counts))
        return [float(sums[n::groups].sum() / counts[n::groups].sum()) for n in range(groups)]

    def bound(self, losses: Tensor, byte_lengths: np.ndarray) -> Bound:
        nelbo, stderr = self.mean_and_stderr(self.span_bounds(losses))
        text = self.text
        to_bits_per_byte = len(text) / max(float(byte_lengths[text].sum()), 1) / math.log(2)
        exact = self.scoring.causal_weights
        causal_nll = None if exact is None else float(losses.double() @ exact) / len(text)
        return Bound(
            nelbo=nelbo,
            stderr=stderr,
            perplexity=float(torch.tensor(nelbo, dtype=torch.float64).exp()),
            bits_per_byte=nelbo * to_bits_per_byte,
            tokens=len(text) // self.repeats,
            seq_len=self.seq_len,
            causal_nll=causal_nll,
            causal_bits_per_byte=None if causal_nll is None else causal_nll * to_bits_per_byte,
        )

    def mean_and_stderr(self, span_values: Tensor) -> tuple[float, float]:
        """Where mask rates are stratified, the noise is what a smooth curve in the rate leaves."""
        counts, rates = self._scored_counts(), self.scoring.mask_rates
        shares, count = counts / counts.sum(), len(counts)
        if count == 1 and self.scoring.bound_weights is self.scoring.causal_weights:
            return float(span_values), 0.0  # exact, and there is no other span to differ from
        powers = torch.ones(count, 1, dtype=torch.float64)
        if rates is not None:
            powers = rates[:, None] ** torch.arange(min(_CURVE_TERMS, max(count // 4, 1)))
        curve = powers @ (torch.linalg.pinv(powers * shares[:, None]) @ (span_values * shares))
        squares = (shares * (span_values - curve)).square().sum()
        variance = squares * count / torch.tensor(count - powers.shape[1])
        return float(shares @ span_values), float(variance.sqrt())

    def _scored_counts(self) -> Tensor:
        starts = self.spans.lengths.cumsum() - self.spans.lengths
        return torch.from_numpy(np.add.reduceat(self.spans.scored, starts, dtype=np.float64))


def token_losses(
    network: Network,
    kernels: Kernels,
    batch: Batch,
    share_of: Callable[[int], range] = range,
    part_tokens: int | None = None,
) -> Tensor:
    """The cross-entropy at each scored position, the clean stream's before the noisy one's.

    Parts that are not in our share give zeros.
    """
    device = network.head.device
    edges = batch.parts(part_tokens or _PART_TOKENS[device.type])
    mine, clean, noisy = share_of(len(edges)), [], []
    for index, part in enumerate(batch.part(*edge) for edge in edges):
        count = len(part.scored) + (len(part.noisy.scored) if part.noisy else 0)
        losses = torch.zeros(count, dtype=torch.float64)
        if index in mine and count:
            losses = network.losses(part.to(device), kernels).double().cpu()
        clean.append(losses[: len(part.scored)])
        noisy.append(losses[len(part.scored) :])
    return torch.cat(clean + noisy)


def unigram_loss(train_tokens: np.ndarray, text: np.ndarray, vocab_size: int) -> float:
    """What token frequencies alone score, with one added to every count."""
    counts = np.bincount(train_tokens, minlength=vocab_size) + 1.0
    return float(-np.log(counts / counts.sum())[text].mean())


def eval_set_for(
    model: "LoadedModel", documents: Rows, seq_len: int | None, max_tokens: int
) -> EvalSet:
    """By default the context is the one that the model was trained at."""
    recipe = model.files.recipe
    seq_len = seq_len or (recipe.seq_len if recipe else min(model.files.context, 2048))
    if min(seq_len, max_tokens) < 1:
        raise UsageError("There is no text to score.")
    model.warn_if_beyond(min(seq_len, int(documents.lengths.max())))
    return EvalSet.of(documents, seq_len, max_tokens, model.objective)
