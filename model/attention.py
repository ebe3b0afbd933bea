"""Attention over packed spans. A token attends within its own span, and to nothing else.

All three functions compute the same thing, on q, k and v of shape [tokens, heads, head_dim].
With grouped queries, k and v have fewer heads than q.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .flash import flash_forward, sdpa


@dataclass(frozen=True)
class Spans:
    """How a flat run of tokens divides. `lengths` stays on the host, so using it needs no sync."""

    lengths: tuple[int, ...]
    offsets: Tensor  # [spans + 1], int32
    positions: Tensor  # [tokens], from 0 in each span
    causal: bool

    @classmethod
    def of(cls, lengths: Sequence[int] | Tensor, *, causal: bool = False) -> "Spans":
        counts = torch.as_tensor(lengths, dtype=torch.int64)
        offsets = F.pad(counts.cumsum(0), (1, 0))
        positions = torch.arange(int(offsets[-1])) - offsets[:-1].repeat_interleave(counts)
        return cls(tuple(counts.tolist()), offsets.int(), positions, causal)

    def pairs(self) -> float:
        """How many pairs of a query and a key attend."""
        return sum(n * (n + 1) / 2 if self.causal else n**2 for n in self.lengths)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Spans":
        return replace(self, offsets=move(self.offsets), positions=move(self.positions))


Attention = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # one layer's attention, with its pattern


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with one head for each of the queries'."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    """One variable-length flash kernel for all spans. Needs CUDA, and bf16 or fp16."""
    longest = max(spans.lengths)
    return flash_forward(q, k, v, spans.offsets, spans.offsets, longest, longest, spans.causal)[0]


def span_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    """SDPA span by span, on any device, with no mask. Neighbours of one length share a call."""
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    groups = [(length, len(list(run))) for length, run in itertools.groupby(spans.lengths)]
    sizes = [length * count for length, count in groups]
    outputs = []
    for (length, count), *qkv in zip(groups, *(x.split(sizes) for x in (q, k, v)), strict=True):
        q_bhld, k_bhld, v_bhld = (x.unflatten(0, (count, length)).transpose(1, 2) for x in qkv)
        out = sdpa(q_bhld, k_bhld, v_bhld, is_causal=spans.causal)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def dense_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    """The reference that the others are checked against. Its memory is quadratic."""
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    index = torch.arange(len(q), device=q.device)
    span = torch.bucketize(index, spans.offsets.long(), right=True)
    allowed = span[:, None] == span[None, :]
    if spans.causal:
        allowed &= index[:, None] >= index[None, :]
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), v)
