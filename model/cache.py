"""Passes of the network on a causal context, whose key-value cache is exact."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .flash import sdpa
from .kernels import Kernels
from .network import Network


class Cache:
    """One sequence's keys and values. A pass writes past `length`, and `keep` keeps some."""

    def __init__(self) -> None:
        self.length = 0
        self.store = torch.empty(0, 2, 0, 0, 0)  # [layers, 2, kv_heads, capacity, head_dim]

    def reserve(self, count: int, network: Network, dtype: torch.dtype) -> None:
        if (needed := self.length + count) > self.store.shape[3]:
            config = network.config
            shape = (config.n_layers, 2, config.n_kv_heads, needed * 3 // 2, config.head_dim)
            larger = network.head.new_empty(shape, dtype=dtype)
            if self.length:
                larger[:, :, :, : self.length] = self.store[:, :, :, : self.length]
            self.store = larger

    def keep(self, count: int, then: Sequence[int] = ()) -> None:
        """Keep the last pass's first `count` tokens, and after them those that `then` indexes."""
        if then:
            chosen = self.store[:, :, :, [self.length + index for index in then]]
            self.store[:, :, :, self.length + count : self.length + count + len(then)] = chosen
        self.length += count + len(then)


@dataclass(frozen=True)
class CachedQuery:
    """Asks for the logits at `wanted`. Every token sees all that is in the cache."""

    cache: Cache
    tokens: Tensor  # [tokens]: `clean_count` clean ones, and then those of noisy blocks
    positions: Tensor  # [tokens]
    sees: Tensor  # [tokens, tokens], bool
    clean_count: int
    wanted: Tensor


@dataclass(frozen=True)
class CachedPredictor:
    network: Network
    kernels: Kernels

    @torch.no_grad()
    def __call__(self, queries: Sequence[CachedQuery]) -> Sequence[Tensor]:
        network, device = self.network, self.network.head.device
        lengths = [len(query.tokens) for query in queries]
        offsets = itertools.accumulate(lengths, initial=0)
        wanted = torch.cat([q.wanted + offset for q, offset in zip(queries, offsets, strict=False)])
        # An adapter takes the tokens from some place on, so all the clean ones go first.
        is_noisy = torch.cat([torch.arange(len(q.tokens)) >= q.clean_count for q in queries])
        order = is_noisy.argsort(stable=True)
        tokens = torch.cat([query.tokens for query in queries])[order].to(device)
        positions = torch.cat([query.positions for query in queries])[order].to(device)
        order, undo = order.to(device), order.argsort().to(device)
        noisy_from = int((~is_noisy).sum()) if is_noisy.any() else None
        is_reordered = noisy_from is not None and len(queries) > 1

        masks = [self._mask(query) for query in queries]
        for query, length in zip(queries, lengths, strict=True):
            query.cache.reserve(length, network, self.kernels.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            kv = torch.stack([k, v])
            if is_reordered:
                q, kv = q[undo], kv[:, undo]
            by_head = q.transpose(0, 1).split(lengths, 1), kv.transpose(1, 2).split(lengths, 2)
            parts = zip(queries, masks, *by_head, strict=True)
            out = torch.cat([_attend(layer, *part) for part in parts], dim=1).transpose(0, 1)
            return out[order] if is_reordered else out

        noisy = None if noisy_from is None else is_noisy.to(device)[order, None]
        attends = [partial(attend, layer) for layer in range(len(network.layers))]
        places = undo[wanted.to(device)]
        hidden = network.hidden(tokens, positions, attends, places, self.kernels, noisy)
        return network.logits(hidden, self.kernels).split([len(query.wanted) for query in queries])

    def _mask(self, query: CachedQuery) -> Tensor | None:
        if query.sees.all():
            return None
        config, device = self.network.config, self.network.head.device
        blocked = torch.zeros(query.sees.shape).masked_fill_(~query.sees, -torch.inf)
        mask = F.pad(blocked.to(device, self.kernels.dtype), (query.cache.length, 0))
        return mask.repeat(config.n_heads // config.n_kv_heads, 1)


def _attend(layer: int, query: CachedQuery, mask: Tensor | None, q: Tensor, kv: Tensor) -> Tensor:
    """`q` is [heads, tokens, head_dim], and `kv` is [2, kv_heads, tokens, head_dim]."""
    cache = query.cache
    seen = cache.store[layer, :, None, :, : cache.length + q.shape[1]]
    seen[:, 0, :, cache.length :] = kv
    # The queries that share a key head stand as one longer head, so no key is repeated.
    grouped = q.reshape(1, kv.shape[1], -1, q.shape[2])
    return sdpa(grouped, seen[0], seen[1], attn_mask=mask).reshape(q.shape)
