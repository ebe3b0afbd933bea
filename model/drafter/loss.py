"""A drafter's gradients and drafts for one document, a bounded number of blocks at a time.

The target is the parent's own distribution over its likeliest tokens, sharpened, since a draft is
accepted only where it is the parent's choice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import Kernels
from ..objectives.draft import Example
from .network import Context, Drafter

CHUNK_TOKENS = 1024  # of blocks, in one pass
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

    def accumulate(self, example: Example, reading: Reading, common: Tensor | None) -> Tensor:
        """Add to the gradients, and return the weighted loss.

        With `common` tokens, the softmax covers only those, the targets and some random rivals.
        """
        device, context = (
            reading.features.device,
            self.drafter.context(reading.features, self.kernels),
        )
        leaves = [(k.detach().requires_grad_(), v.detach().requires_grad_()) for k, v in context]
        weight: Tensor = self.head.weight
        bias, targets = self.head.bias, reading.likeliest
        if common is not None:
            ids = self._rivals(example, reading, common)
            weight, targets = weight[ids], torch.searchsorted(ids, targets)
            bias = None if bias is None else bias[ids]
        wanted = (reading.logits.float() * _SHARPENING).softmax(dim=1)
        total = torch.zeros((), device=device)
        for part, states in self._states(example, leaves):
            before = example.anchors[part, None] + torch.arange(states.shape[1])  # each draft
            rows = (before - example.first_scored).clamp(max=len(targets) - 1).to(device)
            predicted = F.linear(states, weight, bias).log_softmax(dim=2, dtype=torch.float32)
            losses = -(predicted.gather(2, targets[rows]) * wanted[rows]).sum(dim=2)
            loss = (losses * example.weights[part].to(device)).sum()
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
        for part, states in self._states(example, context):
            places = example.anchors[part, None] + 1 + torch.arange(states.shape[1])
            true = example.tokens[places.clamp(max=len(example.tokens) - 1)].to(states.device)
            logits = self.head(states).float()
            hits.append(logits.argmax(dim=2) == true)
            losses.append(logits.logsumexp(dim=2) - logits.gather(2, true[..., None])[..., 0])
        return torch.cat(hits).cpu() & (example.weights > 0), torch.cat(losses).cpu()

    def _states(self, example: Example, context: Context) -> Iterator[tuple[slice, Tensor]]:
        block_len, device = example.weights.shape[1] + 1, self.head.weight.device
        step = max(CHUNK_TOKENS // block_len, 1)
        for start in range(0, len(example.anchors), step):
            anchors = example.anchors[part := slice(start, start + step)]
            mask_id = self.drafter.config.mask_id
            ids = F.pad(example.tokens[anchors, None], (0, block_len - 1), value=mask_id)
            blocks = self.embed(ids.to(device))
            yield part, self.drafter(blocks, anchors.to(device), context, self.kernels)

    def _rivals(self, example: Example, reading: Reading, common: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(example.seed)
        count = int(_DRAWN_SHARE * len(common))
        drawn = torch.randint(len(self.head.weight), (count,), generator=generator)
        on_host = torch.cat([common, drawn, example.tokens]).to(reading.likeliest.device)
        return torch.cat([on_host, reading.likeliest.flatten()]).unique()


def count_passes(hits: Tensor) -> int:
    """The parent's passes for an answer, as an engine counts them, from the hits at each anchor.

    The prompt's pass gives the first token. Each later one gives its accepted drafts, and one more.
    """
    accepted, anchor, passes = hits.cumprod(dim=1).sum(dim=1).tolist(), 0, 1
    while anchor < len(accepted):
        anchor, passes = anchor + accepted[anchor] + 1, passes + 1
    return passes
