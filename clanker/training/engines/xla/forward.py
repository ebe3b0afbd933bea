"""One pack through the network on one chip, which gathers each layer's weights as it gets there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from clanker.model import Block, Kernels, NetworkConfig
from clanker.training.engines.xla.attention import splash_attention
from clanker.training.engines.xla.operators import JAX_TYPES, attend_in_jax, in_jax
from clanker.training.engines.xla.packs import Pack, PackShape
from clanker.training.engines.xla.state import LAYERS, Arrays, gathered

_HEAD_TILES = 4  # of positions, whose logits exist at once

Rotations = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines, by position


@dataclass(frozen=True)
class Forward:
    config: NetworkConfig
    kernels: Kernels
    shape: PackShape
    rows: Mapping[str, int]  # of each weight, without padding
    interpret: bool

    def losses(self, weights: Arrays, rotations: Rotations, pack: Pack) -> jax.Array:
        """The cross-entropy at each position. `weights` are this chip's shards."""
        embedding = self._whole("embed_tokens.weight", weights["embed_tokens.weight"])
        x = embedding[pack.tokens].astype(JAX_TYPES[self.kernels.residual or torch.float32])
        x = self._layers(weights, x, tuple(each[pack.positions] for each in rotations), pack)
        gain, epsilon = self._whole("norm.weight", weights["norm.weight"]), self.config.norm_eps
        x = in_jax(lambda x, gain: F.rms_norm(x.float(), gain.shape, gain, epsilon), x, gain)
        head = embedding
        if not self.config.tie_embeddings:
            head = self._whole("lm_head.weight", weights["lm_head.weight"])
        return self._cross_entropy(x, head, pack.targets)

    def _whole(self, name: str, shard: jax.Array) -> jax.Array:
        """Only a layer's matrices are downcast, since the tables' gradients are sums of parts."""
        is_matrix = name.startswith(LAYERS) and shard.ndim == 2
        dtype = JAX_TYPES[self.kernels.dtype] if is_matrix else jnp.float32
        return gathered(shard, dtype)[: self.rows[name]]

    def _layers(self, weights: Arrays, x: jax.Array, angles: tuple, pack: Pack) -> jax.Array:
        with torch.device("meta"):
            block = Block(replace(self.config, layers_without_rope=None))
        kernels = replace(self.kernels, recompute=False)
        attend = partial(splash_attention, pack=pack, shape=self.shape, interpret=self.interpret)

        def in_torch(own: dict[str, torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
            return torch.func.functional_call(block, own, (*inputs, attend_in_jax, kernels))

        def layer(x: jax.Array, own: tuple[Arrays, jax.Array]) -> tuple[jax.Array, None]:
            shards, has_rope = own
            whole = {n.removeprefix(LAYERS): self._whole(n, each) for n, each in shards.items()}
            cos, sin = jnp.where(has_rope, angles[0], 1), jnp.where(has_rope, angles[1], 0)
            return in_jax(in_torch, whole, x, cos, sin, attend=attend), None

        without_rope = self.config.layers_without_rope or ()
        has_rope = jnp.array([number not in without_rope for number in range(self.config.n_layers)])
        shards = {name: each for name, each in weights.items() if name.startswith(LAYERS)}
        body = jax.checkpoint(layer, prevent_cse=False) if self.kernels.recompute else layer
        return jax.lax.scan(body, x, (shards, has_rope))[0]

    def _cross_entropy(self, x: jax.Array, head: jax.Array, targets: jax.Array) -> jax.Array:
        dtype, is_mask = JAX_TYPES[self.kernels.dtype], jnp.arange(len(head)) == self.config.mask_id

        @partial(jax.checkpoint, prevent_cse=False)
        def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
            states, wanted = chunk
            logits = jnp.matmul(states, head.astype(dtype).T, preferred_element_type=jnp.float32)
            logits = jnp.where(is_mask, -jnp.inf, logits)
            is_wanted = jnp.arange(len(head)) == wanted[:, None]
            return jax.nn.logsumexp(logits, axis=1) - jnp.where(is_wanted, logits, 0).sum(axis=1)

        tiles = self.shape.length // self.shape.tile
        count = tiles // math.gcd(tiles, _HEAD_TILES)
        chunks = (x.astype(dtype).reshape(count, -1, x.shape[1]), targets.reshape(count, -1))
        return jax.lax.map(of_chunk, chunks).reshape(-1)
