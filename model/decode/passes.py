"""The network's two kinds of pass over the cache: one that draws tokens, and one that prefills.

A drawing pass is a rectangle of rows and tokens, with one attention call in each layer. Nothing in
it depends on a value that is on the device, so it can be captured as a CUDA graph. The design
follows gpt-fast's.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import to_device
from ..flash import sdpa
from ..kernels import Kernels
from ..network import Network
from ..projection import linear
from .cache import Cache
from .draw import CANDIDATES, Bans, Shapings, draw
from .packing import Shape
from .queries import Prefill

_LONG_COLUMNS, _FEW_QUERIES = 1024, 512


class Passes:
    def __init__(self, network: Network, kernels: Kernels) -> None:
        self._network, self._kernels = network, kernels
        config, self.device = network.config, network.head.device
        self._head = network.head.detach().to(kernels.dtype)  # once, rather than in every pass
        self._group = config.n_heads // config.n_kv_heads
        self.bans = Bans(config.vocab_size, config.mask_id, self.device)
        self.shapings = Shapings(config.vocab_size, self.device)
        self.cache = Cache(config, kernels.dtype, self.device)

    def drawing(self, shape: Shape, packed: Tensor) -> Tensor:
        """The results that `packing.unpack` reads."""
        inputs = shape.inputs(packed)
        ids, positions, columns, seen_from, seen_until, is_noisy = inputs.tokens.long()
        wanted, banned, shaped, forced = inputs.wanted.long()
        mask = self._mask(_visible(shape, inputs.cached, columns, seen_from, seen_until))
        rows = torch.arange(shape.rows, device=self.device)[:, None]
        queries = shape.rows * shape.width * self._group
        is_long_and_narrow = shape.columns > _LONG_COLUMNS and queries <= _FEW_QUERIES
        # Only with compiled kernels, which have passed the start-up check.
        kernel = _by_products if is_long_and_narrow and self._kernels.compiler else sdpa

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            layer[:, rows, :, columns] = torch.stack([k, v], 1).unflatten(0, columns.shape)
            return _attention(q, layer[:, : shape.rows, :, : shape.columns], mask, kernel)

        hidden = self._network.hidden(
            ids.flatten(),
            positions.flatten(),
            [partial(attend, layer) for layer in self.cache.layers],
            wanted,
            self._kernels,
            is_noisy.bool().view(-1, 1) if shape.has_noise else None,
        )
        logits = linear(hidden.to(self._head.dtype), self._head).to(hidden.dtype)
        logits.masked_fill_(self.bans.table[banned], -torch.inf)
        drawn = logits[: shape.draws]
        if shape.is_shaped:
            drawn = self.shapings.apply(drawn, shaped[: shape.draws])
        tokens, chances = draw(drawn, inputs.settings, shape.method, forced[: shape.draws])
        if shape.drafts:
            top = logits[shape.draws :].softmax(dim=1).topk(CANDIDATES)
            tokens = torch.cat([tokens, top.indices.flatten()])
            chances = torch.cat([chances, top.values.flatten()])
        return torch.stack([tokens.double(), chances.double()])

    def prefill(self, prefills: Mapping[int, Prefill]) -> None:
        """By their rows of the cache. Their lengths differ too much to pad, so they are joined."""
        parts = prefills.values()
        lengths = [len(part.tokens) for part in parts]
        ids = np.concatenate([part.tokens for part in parts])
        places = np.concatenate([part.start + np.arange(len(part.tokens)) for part in parts])
        masks = [self._causal_mask(part) if part.is_causal else None for part in parts]

        def attend(layer: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            outputs = []
            pieces = q.split(lengths), torch.stack([k, v]).transpose(1, 2).split(lengths, 2)
            for (row, part), mask, own_q, kv in zip(prefills.items(), masks, *pieces, strict=True):
                seen = layer[:, row : row + 1, :, 1 : 1 + part.start + len(own_q)]
                seen[:, 0, :, part.start :] = kv
                outputs.append(_attention(own_q, seen, mask, sdpa))
            return torch.cat(outputs)

        tokens, positions = (to_device(torch.from_numpy(x), self.device) for x in (ids, places))
        attends = [partial(attend, layer) for layer in self.cache.layers]
        self._network.hidden(tokens, positions, attends, positions[:0], self._kernels)

    def _causal_mask(self, part: Prefill) -> Tensor:
        places = torch.arange(part.start + len(part.tokens), device=self.device)
        return self._mask((places[part.start :, None] >= places)[None])

    def _mask(self, visible: Tensor) -> Tensor:
        """From bool [rows, tokens, columns] to the additive mask that `_attention` takes."""
        rows, tokens, columns = visible.shape
        size = (rows, tokens, self._group, columns)
        mask = torch.full(size, -torch.inf, dtype=self._kernels.dtype, device=self.device)
        return mask.masked_fill_(visible[:, :, None], 0).view(rows, 1, -1, columns)


def _visible(
    shape: Shape, cached: Tensor, columns: Tensor, seen_from: Tensor, seen_until: Tensor
) -> Tensor:
    """Bool [rows, width, columns]: which columns of its row each token sees."""
    every = torch.arange(shape.columns, device=cached.device)
    until = ((every > 0) & (every <= cached[:, None])) * shape.width
    first = torch.zeros_like(until).scatter_(1, columns, seen_from)
    until.scatter_(1, columns, seen_until)
    token = torch.arange(shape.width, device=cached.device)[:, None]
    return (first[:, None] <= token) & (token < until[:, None])


def _attention(
    q: Tensor, cached: Tensor, mask: Tensor | None, kernel: Callable[..., Tensor]
) -> Tensor:
    """`q` is [rows * tokens, heads, head_dim], and `cached` is a slice of a layer's cache.

    The queries that share a key head stand as one longer head, so no key is repeated.
    """
    _, rows, kv_heads, _, head_dim = cached.shape
    by_head = q.view(rows, len(q) // rows, kv_heads, -1).transpose(1, 2)
    out = kernel(by_head.reshape(rows, kv_heads, -1, head_dim), *cached, attn_mask=mask)
    return out.reshape(by_head.shape).transpose(1, 2).reshape(q.shape)


def _by_products(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor) -> Tensor:
    """SDPA, written out for few queries and many keys.

    With a mask, torch's fused kernel gives each head's keys to one of a GPU's multiprocessors, and
    leaves the others idle. A product spreads the keys over all of them.
    """
    in_fp32: dict[str, Any] = (
        {"out_dtype": torch.float32} if q.is_cuda and q.dtype.itemsize == 2 else {}
    )
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT, **in_fp32).unflatten(0, q.shape[:2])
    weights = torch.add(attn_mask, scores, alpha=q.shape[-1] ** -0.5).softmax(dim=-1)
    return weights.to(v.dtype) @ v
