"""A CPU stand-in for the flash kernel, registered under torch's own two operators.

It refuses what the real kernel refuses or would get silently wrong. Like the real one, its backward
pass trusts the output and the log-sum-exp that it is handed.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def flash_on_cpu(
    forward: Callable[..., Any] | None = None, backward: Callable[..., Any] | None = None
) -> Iterator[None]:
    """A test can pass a faulty kernel for either pass."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward or strict_forward, "CPU")
        library.impl("_flash_attention_backward", backward or strict_backward, "CPU")
        yield


def strict_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    longest_q: int,
    longest_k: int,
    dropout: float,
    causal: bool,
    debug: bool,
) -> tuple[Tensor, ...]:
    assert dropout == 0 and not debug
    out, lse = torch.zeros_like(q), torch.full((q.shape[1], len(q)), torch.nan)
    for rows, keys in checked_spans(q, k, v, q_offsets, k_offsets, longest_q, longest_k, causal):
        scores = scores_of(q[rows], k[keys], causal)
        lse[:, rows] = scores.logsumexp(-1)
        out[rows] = (scores.softmax(-1) @ by_head(v[keys], q)).transpose(0, 1)
    rng_state = torch.empty(2, dtype=torch.uint64)
    return out, lse, rng_state, rng_state.clone(), q.new_empty(0)


def strict_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    longest_q: int,
    longest_k: int,
    dropout: float,
    causal: bool,
    *rng: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    assert dropout == 0 and grad_out.dtype == out.dtype == q.dtype
    assert grad_out.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    grad_q, grad_k, grad_v = (torch.zeros_like(x) for x in (q, k, v))

    def by_token(grad: Tensor) -> Tensor:
        return grad.transpose(0, 1).unflatten(1, (k.shape[1], -1)).sum(2)

    for rows, keys in checked_spans(q, k, v, q_offsets, k_offsets, longest_q, longest_k, causal):
        weights = (scores_of(q[rows], k[keys], causal) - lse[:, rows, None]).exp()
        incoming = by_head(grad_out[rows], q)
        mean = (incoming * by_head(out[rows], q)).sum(-1, keepdim=True)
        grad_scores = weights * (incoming @ by_head(v[keys], q).mT - mean) * q.shape[2] ** -0.5
        grad_q[rows] = (grad_scores @ by_head(k[keys], q)).transpose(0, 1)
        grad_k[keys] = by_token(grad_scores.mT @ by_head(q[rows], q))
        grad_v[keys] = by_token(weights.mT @ incoming)
    return grad_q, grad_k, grad_v


def checked_spans(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    longest_q: int,
    longest_k: int,
    causal: bool,
) -> Iterator[tuple[slice, slice]]:
    """Each span's keys, with those of its queries that see any."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert all(x.stride(2) == 1 for x in (q, k, v))
    assert len(q_offsets) == len(k_offsets) > 1
    for x, offsets, longest in ((q, q_offsets, longest_q), (k, k_offsets, longest_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] == len(x) > 0
        assert offsets.diff().min() >= 0 and offsets.diff().max() <= longest
    edges = (itertools.pairwise(offsets.tolist()) for offsets in (q_offsets, k_offsets))
    for (q_start, q_stop), (k_start, k_stop) in zip(*edges, strict=True):
        if causal:
            q_start = max(q_start, q_stop - (k_stop - k_start))
        if q_stop > q_start and k_stop > k_start:
            yield slice(q_start, q_stop), slice(k_start, k_stop)


def by_head(x: Tensor, q: Tensor) -> Tensor:
    """[heads of q, tokens, head_dim], in fp32."""
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1).transpose(0, 1)


def scores_of(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores = by_head(q, q) @ by_head(k, q).mT * q.shape[2] ** -0.5
    if not causal:
        return scores
    visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return scores.masked_fill(~visible, -torch.inf)
