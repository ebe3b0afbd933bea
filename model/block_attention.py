"""The noisy stream's attention in block diffusion (Arriola et al., BD3-LM).

A noisy token sees its own block both ways, and the clean tokens of its span that lie before the
block. The flash kernel has no such mask, so for blocks of B the keys are taken in two parts:

- far: the clean tokens at least B places before the query, which is a causal mask moved by B;
- near: the other clean tokens before the block, at most B - 1 of them, and the block itself.

The two parts are joined by their log-sum-exps. Nothing in that is quadratic in memory.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import Spans, dense_attention, repeat_heads, span_attention
from .flash import flash_backward, flash_forward, sdpa
from .kernels import Kernels
from .near_attention import Windows, near_backward, near_forward

_FEWEST_CHUNK_TOKENS = 128
_CHUNKS_PER_RUN = 4

# The noisy stream's q, k and v, and then the clean stream's k and v.
BlockAttend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class BlockLayout:
    """Where the noisy blocks lie among the clean tokens. A run is a row of adjacent blocks."""

    block_len: int
    runs: tuple[tuple[int, int, int], ...]  # each one's span's start, own start, and noisy tokens
    starts: Tensor  # [blocks], rising: the clean token that each block begins at
    span_starts: Tensor  # [blocks]
    # Copies of the far keys, run after run, are needed only where a span has several runs.
    far_keys: Tensor | None  # the indices of those copies among the clean tokens
    # The flash kernel's spans, in int32. One without queries passes over keys that no run sees.
    far_query_offsets: Tensor
    far_key_offsets: Tensor
    longest_far: tuple[int, int]  # queries and keys

    @classmethod
    def of(cls, starts: Tensor, block_len: int, spans: Spans) -> "BlockLayout":
        """On the host."""
        offsets = spans.offsets.long()
        span_starts = offsets[torch.bucketize(starts, offsets, right=True) - 1]
        begins_run = torch.ones(len(starts), dtype=torch.bool)
        begins_run[1:] = (starts.diff() != block_len) | (span_starts.diff() != 0)
        firsts = begins_run.nonzero()[:, 0]
        sizes = firsts.diff(append=torch.tensor([len(starts)])) * block_len
        runs = torch.stack([span_starts[firsts], starts[firsts], sizes], dim=1).tolist()

        first_keys = span_starts[firsts]
        key_counts = starts[firsts] - first_keys + sizes - block_len
        if first_keys.diff().all():
            edges = torch.stack([first_keys, first_keys + key_counts], dim=1).flatten()
            keys = Spans.of(edges.diff(prepend=offsets[:1], append=offsets[-1:]))
            queries = Spans.of(F.pad(F.pad(sizes[:, None], (1, 0)).flatten(), (0, 1)))
            far_keys = None
        else:
            queries, keys = Spans.of(sizes), Spans.of(key_counts)
            far_keys = first_keys.repeat_interleave(key_counts) + keys.positions
        return cls(
            block_len,
            tuple(map(tuple, runs)),
            starts,
            span_starts,
            far_keys,
            queries.offsets,
            keys.offsets,
            (max(queries.lengths, default=0), max(keys.lengths, default=0)),
        )

    def map(self, move: Callable[[Tensor], Tensor]) -> "BlockLayout":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {n: move(v) for n, v in values.items() if isinstance(v, Tensor)}
        return replace(self, **moved)

    def places(self) -> Tensor:
        """For each noisy token, the index of the clean one that it stands for.

        A block may run on past its span, and so past the last clean token.
        """
        within = torch.arange(self.block_len, device=self.starts.device)
        return (self.starts[:, None] + within).flatten()

    def positions(self, spans: Spans) -> Tensor:
        within = torch.arange(self.block_len, device=self.starts.device)
        return (spans.positions[self.starts][:, None] + within).flatten()

    def pairs(self) -> float:
        """How many pairs of a query and a key attend."""
        return sum(
            size * (start - span_start + (size + self.block_len) / 2)
            for span_start, start, size in self.runs
        )


def block_attention(
    layout: BlockLayout, clean_count: int, padding: int, kernels: Kernels
) -> BlockAttend:
    """The form that goes with the clean stream's attention. All layers share it.

    The noisy stream ends with `padding` tokens, in whole blocks, which no other token sees.
    """
    attend: BlockAttend
    if not layout.runs:  # nothing but padding, with a gradient
        return lambda q, k, v, *_: q + repeat_heads(k + v, q.shape[1])
    if kernels.attention is dense_attention:
        attend = functools.partial(_dense, layout)
    elif kernels.attention is span_attention:
        attend = _MaskedAttention(layout, clean_count, kernels.dtype)
    else:
        return functools.partial(_FlashAttention.apply, _Parts.of(layout, padding, kernels))

    def attend_unpadded(q: Tensor, k: Tensor, v: Tensor, *clean: Tensor) -> Tensor:
        out = attend(q[:-padding], k[:-padding], v[:-padding], *clean)
        return F.pad(out, (0, 0, 0, 0, 0, padding))

    return attend_unpadded if padding else attend


def _dense(
    layout: BlockLayout, q: Tensor, k: Tensor, v: Tensor, clean_k: Tensor, clean_v: Tensor
) -> Tensor:
    """The reference that the others are checked against. Its memory is quadratic."""
    block = torch.arange(len(q), device=q.device) // layout.block_len
    clean = torch.arange(len(clean_k), device=q.device)
    earlier = (layout.span_starts[block, None] <= clean) & (clean < layout.starts[block, None])
    allowed = torch.cat([earlier, block[:, None] == block], dim=1)
    k, v = (repeat_heads(torch.cat(pair), q.shape[1]) for pair in ((clean_k, k), (clean_v, v)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), v)


class _MaskedAttention:
    """SDPA with a mask, a chunk of a run at a time, for devices without the flash kernel."""

    def __init__(self, layout: BlockLayout, clean_count: int, dtype: torch.dtype) -> None:
        device, block_len = layout.starts.device, layout.block_len
        masks: dict[tuple[int, int], Tensor] = {}
        self._masks, keys, done = [], [], 0
        for span_start, start, size in layout.runs:
            chunk = max(size // _CHUNKS_PER_RUN, _FEWEST_CHUNK_TOKENS, block_len)
            edges = [*range(0, size, chunk - chunk % block_len), size]
            for first, last in itertools.pairwise(edges):
                count, before = last - first, start + first - span_start
                if (count, before) not in masks:
                    masks[count, before] = _mask(count, before, block_len, dtype, device)
                self._masks.append(masks[count, before])
                keys.append(torch.arange(span_start, start + last - block_len))
                keys.append(torch.arange(first, last) + clean_count + done)
            done += size
        self._keys = torch.cat(keys).to(device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, clean_k: Tensor, clean_v: Tensor) -> Tensor:
        query_counts, key_counts = zip(*(mask.shape for mask in self._masks), strict=True)
        keys, values = (
            repeat_heads(torch.cat(pair).index_select(0, self._keys), q.shape[1]).split(key_counts)
            for pair in ((clean_k, k), (clean_v, v))
        )
        outputs = []
        for mask, *qkv in zip(self._masks, q.split(query_counts), keys, values, strict=True):
            q_1hld, k_1hld, v_1hld = (x.transpose(0, 1)[None] for x in qkv)
            out = sdpa(q_1hld, k_1hld, v_1hld, attn_mask=mask)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)


def _mask(
    count: int, before: int, block_len: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """For `count` noisy tokens, the first of which has `before` clean ones ahead of it."""
    block = torch.arange(count, device=device) // block_len
    clean = torch.arange(before + count - block_len, device=device)
    earlier = clean < before + block[:, None] * block_len
    allowed = torch.cat([earlier, block[:, None] == block], dim=1)
    return torch.zeros(allowed.shape, dtype=dtype, device=device).masked_fill_(~allowed, -torch.inf)


@dataclass(frozen=True)
class _Parts:
    """What the two parts need of a layout. A block of padding sees only itself."""

    layout: BlockLayout
    kernels: Kernels
    windows: Windows
    far_spans: dict[str, Any]

    @classmethod
    def of(cls, layout: BlockLayout, padding: int, kernels: Kernels) -> "_Parts":
        block_len, key_offsets = layout.block_len, layout.far_key_offsets
        starts, span_starts = (
            F.pad(x, (0, padding // block_len)) for x in (layout.starts, layout.span_starts)
        )
        far_spans = {
            "q_offsets": F.pad(layout.far_query_offsets, (0, 1), value=len(starts) * block_len),
            "k_offsets": torch.cat([key_offsets, key_offsets[-1:]]),
            "longest_q": max(layout.longest_far[0], padding),
            "longest_k": layout.longest_far[1],
            "causal": True,
        }
        return cls(layout, kernels, Windows.of(starts, span_starts, block_len), far_spans)

    def far(self, clean: Tensor) -> Tensor:
        return clean if self.layout.far_keys is None else clean[self.layout.far_keys]

    def clean_gradient(self, clean: Tensor, far_grad: Tensor, near_grad: Tensor) -> Tensor:
        if self.layout.far_keys is not None:
            far_grad = torch.zeros_like(clean).index_add_(0, self.layout.far_keys, far_grad)
        earlier = self.windows.earlier[: len(self.layout.starts)].flatten()
        return far_grad.index_add_(0, earlier, near_grad[: len(earlier)])


class _FlashAttention(torch.autograd.Function):
    """The kernel's backward pass drops the log-sum-exp's gradient, so the join is differentiated
    here: each part is handed the joined output and log-sum-exp, as if it were the whole.
    """

    @staticmethod
    def forward(ctx: Any, parts: _Parts, *tensors: Tensor) -> Tensor:
        q, k, v, clean_k, clean_v = (x.detach() for x in tensors)
        far = flash_forward(q, parts.far(clean_k), parts.far(clean_v), **parts.far_spans)
        out, lse, weights = parts.kernels.fuse(near_forward)(
            parts.windows, q, (k, clean_k), (v, clean_v), *far
        )
        ctx.parts = parts
        ctx.save_for_backward(*tensors, out, lse, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, with_clean = ctx.parts, any(ctx.needs_input_grad[-2:])
        q, k, v, clean_k, clean_v, out, lse, *weights = (x.detach() for x in ctx.saved_tensors)
        far_q, far_k, far_v = flash_backward(
            grad, q, parts.far(clean_k), parts.far(clean_v), out, lse, **parts.far_spans
        )
        grad_q, grads_k, grads_v = parts.kernels.fuse(near_backward)(
            parts.windows, grad, q, (k, clean_k), (v, clean_v), out, weights, far_q, with_clean
        )
        grad_clean_k = grad_clean_v = None
        if with_clean:
            grad_clean_k = parts.clean_gradient(clean_k, far_k, grads_k[1])
            grad_clean_v = parts.clean_gradient(clean_v, far_v, grads_v[1])
        return None, grad_q, grads_k[0], grads_v[0], grad_clean_k, grad_clean_v
