"""A drafter's gradients and drafts for some documents, a bounded number of blocks at a time.

The target is the parent's own distribution over its likeliest tokens, sharpened, since a draft is
accepted only where it is the parent's choice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernels
from ..objectives.draft import Example
from .network import Context, Drafter

CHUNK_TOKENS = 1024  # of blocks, in one pass
_CHUNK_LOGITS = 2**26
_SHARPENING = 1.5
_DRAWN_SHARE = 0.25  # random rivals, beside the common tokens


@dataclass(frozen=True)
class Reading:
    """What the parent makes of a document."""

    features: Tensor  # [tokens, target_layers * d_model]
    likeliest: Tensor  # [tokens from the first scored one, k]: ids that may follow each
    logits: Tensor  # of those ids

    @property
    def nbytes(self) -> int:
        return self.features.nbytes + self.likeliest.nbytes + self.logits.nbytes


@dataclass(frozen=True)
class Drafting:
    """A drafter between its parent's embedding and head."""

    drafter: Drafter
    embed: Callable[[Tensor], Tensor]
    head: torch.nn.Linear
    kernels: Kernels

    def accumulate(self, read: Sequence[tuple[Example, Reading]], common: Tensor | None) -> Tensor:
        """Add to the gradients, and return the weighted loss.

        With `common` tokens, the softmax covers only those, the targets and some random rivals.
        """
        examples = [example for example, _ in read]
        features = torch.cat([reading.features for _, reading in read])
        context = self.drafter.context(features, self.kernels)
        leaves = [(k.detach().requires_grad_(), v.detach().requires_grad_()) for k, v in context]
        targets, wanted = map(torch.cat, zip(*(_targets(*pair) for pair in read), strict=True))
        weights = torch.cat([example.weights for example in examples]).to(features.device)
        weight: Tensor = self.head.weight
        bias: Tensor | None = self.head.bias
        if common is not None:
            ids, offsets = self._rivals(examples, targets, common)
            weight, targets = weight[ids], torch.searchsorted(ids, targets)
            bias = offsets.to(weight.dtype) + (0 if bias is None else bias[ids])
        total = torch.zeros((), device=features.device)
        for part, states in self._states(examples, leaves):
            predicted = F.linear(states, weight, bias).log_softmax(dim=2, dtype=torch.float32)
            losses = -(predicted.gather(2, targets[part]) * wanted[part]).sum(dim=2)
            loss = (losses * weights[part]).sum()
            loss.backward()
            total += loss.detach()
            del predicted
        grads = [tensor.grad for pair in leaves for tensor in pair if tensor.grad is not None]
        torch.autograd.backward([tensor for pair in context for tensor in pair], grads)
        return total

    @torch.no_grad()
    def score(self, example: Example, reading: Reading) -> tuple[Tensor, Tensor]:
        """Whether each draft is the document's token, and that token's cross-entropy."""
        context, hits, losses = self.drafter.context(reading.features, self.kernels), [], []
        for part, states in self._states([example], context):
            places = example.anchors[part, None] + 1 + torch.arange(states.shape[1])
            true = example.tokens[places.clamp(max=len(example.tokens) - 1)].to(states.device)
            logits = self.head(states).float()
            hits.append(logits.argmax(dim=2) == true)
            losses.append(logits.logsumexp(dim=2) - logits.gather(2, true[..., None])[..., 0])
        return torch.cat(hits).cpu() & (example.weights > 0), torch.cat(losses).cpu()

    def _states(
        self, examples: Sequence[Example], context: Context
    ) -> Iterator[tuple[slice, Tensor]]:
        block_len, device = examples[0].weights.shape[1] + 1, self.head.weight.device
        lengths = torch.tensor([len(each.tokens) for each in examples])
        counts = torch.tensor([len(each.anchors) for each in examples])
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(counts)
        anchors = starts + torch.cat([each.anchors for each in examples])
        tokens = torch.cat([each.tokens for each in examples])[anchors, None]
        ids = F.pad(tokens, (0, block_len - 1), value=self.drafter.config.mask_id).to(device)
        step = max(min(CHUNK_TOKENS, _CHUNK_LOGITS // len(self.head.weight)) // block_len, 1)
        for first in range(0, len(anchors), step):
            blocks = self.embed(ids[part := slice(first, first + step)])
            yield part, self.drafter(blocks, anchors[part], starts[part], context, self.kernels)

    def _rivals(
        self, examples: Sequence[Example], targets: Tensor, common: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sorted ids, and what is added to their logits: a drawn one stands for many others."""
        generator, rows = torch.Generator().manual_seed(examples[0].seed), len(self.head.weight)
        count = math.ceil(_DRAWN_SHARE * len(common))
        drawn = torch.randint(rows, (count,), generator=generator).to(targets.device)
        on_host = torch.cat([common, *(example.tokens for example in examples)])
        chosen = torch.cat([on_host.to(targets.device), targets.flatten()])
        ids = torch.cat([chosen, drawn]).unique()
        return ids, torch.where(torch.isin(ids, chosen), 0.0, math.log(max(rows / count, 1)))


def _targets(example: Example, reading: Reading) -> tuple[Tensor, Tensor]:
    """For each draft, the parent's likeliest tokens and their shares: [anchors, drafts, k]."""
    before = example.anchors[:, None] + torch.arange(example.weights.shape[1])
    rows = (before - example.first_scored).clamp(max=len(reading.logits) - 1)
    rows = rows.to(reading.logits.device)
    return reading.likeliest[rows], (reading.logits[rows].float() * _SHARPENING).softmax(dim=2)


def count_passes(hits: Tensor) -> int:
    """The parent's passes for an answer, as an engine counts them, from the hits at each anchor.

    The prompt's pass gives the first token. Each later one gives its accepted drafts, and one more.
    """
    accepted, anchor, passes = hits.cumprod(dim=1).sum(dim=1).tolist(), 0, 1
    while anchor < len(accepted):
        anchor, passes = anchor + accepted[anchor] + 1, passes + 1
    return passes
