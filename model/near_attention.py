"""The near part of block attention, and its join with the far part, as functions to compile.

A query meets its own block and at most B - 1 clean tokens before it. That is too little for a
matrix product's tiles, so compiled code multiplies and sums in place, and copies no operand.

The letters of the shapes: n blocks, w a query's place in its block, j a key's place, h heads of
keys, g queries to such a head, and d the head's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Windows(NamedTuple):
    """The B clean tokens before each block.

    The first is near no query. It gives both sets of keys one shape, so kernels take both at once.
    """

    earlier: Tensor  # [n, B]: their indices
    depths: Tensor  # [n]: how many tokens of its span lie before each block

    @classmethod
    def of(cls, starts: Tensor, span_starts: Tensor, block_len: int) -> "Windows":
        back = torch.arange(-block_len, 0, device=starts.device)
        return cls((starts[:, None] + back).clamp(min=0), starts - span_starts)

    def queries(self, x: Tensor, kv_heads: int) -> Tensor:
        """[tokens, heads, ...] as [n, w, h, g, ...]."""
        return x.unflatten(1, (kv_heads, -1)).unflatten(0, (len(self.depths), -1))

    def keys(self, noisy: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        """A block's own, and those before it, each [n, j, h, d]."""
        return noisy.unflatten(0, (len(self.depths), -1)), clean[self.earlier]

    def masks(self) -> tuple[Tensor, Tensor]:
        """Whether an earlier key is near a query and in its span, and whether any key is far."""
        block_len, depths = self.earlier.shape[1], self.depths.view(-1, 1, 1, 1, 1)
        w = torch.arange(block_len, device=depths.device).view(-1, 1, 1, 1)
        j = torch.arange(block_len, device=depths.device)
        return (j > w) & (depths + j >= block_len), depths + w >= block_len


def near_forward(
    windows: Windows,
    q: Tensor,
    keys: tuple[Tensor, Tensor],
    values: tuple[Tensor, Tensor],
    far_out: Tensor,
    far_lse: Tensor,
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """The whole attention's output and log-sum-exp, and the near keys' weights [n, w, h, g, j].

    Each pair has the noisy stream's tensor first, and then the clean one's.
    """
    kv_heads, (is_near, has_far) = keys[0].shape[1], windows.masks()
    own, earlier = (
        dots * q.shape[-1] ** -0.5
        for dots in _dots(windows.queries(q, kv_heads), windows.keys(*keys))
    )
    earlier = earlier.where(is_near, -torch.inf)
    far = windows.queries(far_lse.T[..., None], kv_heads).where(has_far, -torch.inf)
    top = own.amax(-1, keepdim=True).maximum(earlier.amax(-1, keepdim=True)).maximum(far)
    own, earlier, far = ((scores - top).exp() for scores in (own, earlier, far))
    total = own.sum(-1, keepdim=True) + earlier.sum(-1, keepdim=True) + far
    weights = (own / total).to(q.dtype), (earlier / total).to(q.dtype)
    out = windows.queries(far_out, kv_heads) * (far / total)
    for part, v in zip(weights, windows.keys(*values), strict=True):
        out = out + _product("nwhgj,njhd->nwhgd", part, v)
    lse = (top + total.log()).reshape(q.shape[:2]).T.contiguous()
    return out.to(q.dtype).reshape(q.shape), lse, weights


def near_backward(
    windows: Windows,
    grad: Tensor,
    q: Tensor,
    keys: tuple[Tensor, Tensor],
    values: tuple[Tensor, Tensor],
    out: Tensor,
    weights: tuple[Tensor, Tensor],
    far_grad_q: Tensor,
    with_clean: bool,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The whole gradient of q, and the near part's of the keys and of the values.

    The clean stream's come second, if at all, with a row for each index in `windows.earlier`.
    """
    kv_heads, shape = keys[0].shape[1], q.shape
    grad, q, out, grad_q = (windows.queries(x, kv_heads) for x in (grad, q, out, far_grad_q))
    mean = (grad.float() * out).sum(-1, keepdim=True)
    grads_k: list[Tensor] = []
    grads_v: list[Tensor] = []
    grad_weights = _dots(grad, windows.keys(*values))
    for part, grad_part, k in zip(weights, grad_weights, windows.keys(*keys), strict=True):
        grad_scores = part * (grad_part - mean) * shape[-1] ** -0.5
        grad_q = grad_q + _product("nwhgj,njhd->nwhgd", grad_scores, k)
        if with_clean or not grads_k:
            grads_k.append(_product("nwhgj,nwhgd->njhd", grad_scores, q, q.dtype).flatten(0, 1))
            grads_v.append(_product("nwhgj,nwhgd->njhd", part, grad, q.dtype).flatten(0, 1))
    return grad_q.to(q.dtype).reshape(shape), grads_k, grads_v


def _dots(queries: Tensor, keys: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """[n, w, h, g, j] for each set of keys. As one product, they read the queries once."""
    return _product("nwhgd,njhd->nwhgj", queries, torch.cat(keys, dim=1)).chunk(2, dim=-1)


def _product(
    equation: str, left: Tensor, right: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`einsum` in fp32. It would hand a compiler a batched matrix product, which fuses nothing.

    The sum itself gives `dtype`, since a cast after it can become a kernel of its own.
    """
    left, right = left.float(), right.float()
    if not torch.compiler.is_compiling():
        return torch.einsum(equation, left, right).to(dtype)
    left_dims, right_dims, kept = equation.replace("->", ",").split(",")
    order = [*kept, *(dim for dim in left_dims if dim not in kept)]

    def aligned(x: Tensor, dims: str) -> Tensor:
        x = x.permute([dims.index(dim) for dim in order if dim in dims])
        return x[tuple(slice(None) if dim in dims else None for dim in order)]

    terms = aligned(left, left_dims) * aligned(right, right_dims)
    return terms.sum(list(range(len(kept), len(order))), dtype=dtype)
