"""Drawing tokens where the logits are, with no branch on their values and no wait for the device.

A token is picked by one random number, from cumulative weights in float64. Noise in float32, as in
Gumbel sampling, has truncated tails, which acts as a lower temperature.
"""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..batch import to_device
from .sequence import Sampling, Shaping

CANDIDATES = 4  # that a draft gives for each place

# The most that a batch asks for. A row's token is the same whichever of them it is drawn by.
Method = Literal["greedy", "sampled", "truncated"]


def method_for(samplings: Iterable[Sampling]) -> Method:
    sampled = [each for each in samplings if not each.is_greedy]
    if any(each.is_truncated for each in sampled):
        return "truncated"
    return "sampled" if sampled else "greedy"


def settings_of(sampling: Sampling, vocab_size: int) -> tuple[float, int, float, float]:
    """The temperature, which is 0 for greedy decoding, top-k, top-p and min-p."""
    top_k = min(sampling.top_k or vocab_size, vocab_size)
    return (
        0.0 if sampling.is_greedy else sampling.temperature,
        top_k,
        sampling.top_p,
        sampling.min_p,
    )


def draw(
    logits: Tensor, settings: Tensor, method: Method, forced: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token for each row of `logits`, and the probability that the model itself gives it.

    `settings` is [rows, 5] in float64: the random number, and then those of `settings_of`. A row
    whose entry of `forced` is a token takes that.
    """
    uniform, temperature, top_k, top_p, min_p = settings.split(1, dim=1)
    highest, tokens = logits.max(dim=1, keepdim=True)
    logits = logits - highest
    if method != "greedy":
        is_greedy = temperature == 0
        weights = (logits / temperature.masked_fill(is_greedy, 1).to(logits.dtype)).exp()
        weights = weights.nan_to_num(0)  # a banned token, at a temperature that overflows
        if method == "truncated":
            least = _least_kept(weights, top_k.long(), top_p)
            weights = weights * (weights >= least.maximum(min_p.to(least.dtype)))
        totals = weights.cumsum(dim=1, dtype=torch.float64)
        drawn = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
        tokens = tokens.where(is_greedy, drawn.clamp(max=logits.shape[1] - 1))
    if forced is not None:
        tokens = tokens.where(forced[:, None] < 0, forced[:, None])
    return tokens[:, 0], logits.gather(1, tokens)[:, 0].exp() / logits.exp().sum(dim=1)


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the weight of the last token within top-k, and then within top-p of those."""
    ordered = _descending(weights)
    totals = ordered.cumsum(dim=1, dtype=torch.float64)
    last = torch.searchsorted(totals, top_p * totals.gather(1, top_k - 1))
    return ordered.gather(1, last.where(top_p < 1, top_k).minimum(top_k - 1))


def _descending(rows: Tensor) -> Tensor:
    if rows.is_cpu:  # where NumPy sorts several times as fast
        return torch.from_numpy(np.sort(rows.numpy())).flip(1)
    return rows.sort(descending=True).values


class Bans:
    """Every set of banned tokens that has been met, as a row of one bool table on the device."""

    def __init__(self, vocab_size: int, mask_id: int, device: torch.device) -> None:
        self.table = torch.zeros(8, vocab_size, dtype=torch.bool, device=device)
        self._mask_id = mask_id
        self._rows: dict[frozenset[int], int] = {}

    def row_of(self, banned: frozenset[int]) -> int:
        if banned not in self._rows:
            if (row := len(self._rows)) == len(self.table):
                self.table = torch.cat([self.table, torch.zeros_like(self.table)])
            ids = to_device(torch.tensor([self._mask_id, *banned]), self.table.device)
            self.table[row].index_fill_(0, ids, True)
            self._rows[banned] = row
        return self._rows[banned]


class Shapings:
    """One pass's shapings, as rows of a table on the device. Row 0 changes nothing."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.table = torch.zeros(1, 2, vocab_size, device=device)  # the biases, and the penalties
        self.table[0, 1] = 1

    def load(self, shapings: Iterable[Shaping | None]) -> dict[Shaping | None, int]:
        """Returns each one's row. The table stays where it is, unless it has to grow."""
        distinct = list(dict.fromkeys(filter(None, shapings)))
        if distinct:
            if len(distinct) >= len(self.table):
                self.table = self.table[:1].repeat(2 * len(distinct), 1, 1)
            rows = torch.from_numpy(np.array([(each.bias, each.penalty) for each in distinct]))
            self.table[1 : 1 + len(rows)] = to_device(rows, self.table.device)
        return {None: 0} | {each: row for row, each in enumerate(distinct, start=1)}

    def apply(self, logits: Tensor, rows: Tensor) -> Tensor:
        bias, penalty = self.table[rows].to(logits.dtype).unbind(1)
        return torch.where(logits > 0, logits / penalty, logits * penalty) + bias
