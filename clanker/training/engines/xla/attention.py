"""A pack's attention by Pallas' splash kernel, and the dense reference that it is checked against.

No mask is stored. Within a tile the kernel works it out from two numbers a token, and a table
made for each pack has it skip the tiles in which no query sees a key, such as those between
documents.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from clanker.training.engines.xla.packs import Pack, PackShape

# The kernel gives its mask one int32 for each query: where its clean keys stop, and its block.
_BLOCK_BITS = 15
_NO_BLOCK = (1 << _BLOCK_BITS) - 1


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, pack: Pack, shape: PackShape, interpret: bool
) -> jax.Array:
    """On [length, heads, head_dim]. With `interpret`, the kernel runs as plain JAX."""
    blocks, needed = _blocks(shape), needed_tiles(pack, shape)
    codes = pack.key_stop << _BLOCK_BITS | blocks if shape.block_len else pack.key_stop

    def tiles(axis: int) -> MaskInfo:
        """A skipped tile names the one before it, so that nothing new is fetched for it."""
        numbers = jax.lax.broadcasted_iota(jnp.int32, needed.shape, axis)
        first = jnp.argmax(needed, axis, keepdims=True).astype(jnp.int32)
        fetched = jax.lax.cummax(jnp.where(needed, numbers, first), axis)
        return MaskInfo(fetched[None], None, needed[None].astype(jnp.int8), None, codes)

    sizes: Any = [shape.tile] * 8  # of queries and of keys, in each of the three kernels
    kernel: Any = splash.SplashAttentionKernel(
        *(tiles(1), tiles(1), tiles(0)),  # forward, for the queries' gradient, and for the keys'
        block_sizes=splash.BlockSizes(*sizes),
        is_mqa=False,
        save_residuals=False,
        mask_value=-1e30,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=_Sees(shape),
        interpret=interpret,
    )
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)
    spans = splash.SegmentIds(pack.first_key, pack.first_key)
    return kernel(*(x.swapaxes(0, 1) for x in (scaled, k, v)), spans).swapaxes(0, 1)


@dataclass(frozen=True)
class _Sees:
    """The mask within a span. It compares equal to its like, so the kernel is traced once."""

    shape: PackShape

    def __call__(self, codes: jax.Array, keys: jax.Array) -> jax.Array:
        if (block_len := self.shape.block_len) is None:
            return keys < codes
        own = self.shape.width + (codes & _NO_BLOCK) * block_len
        return (keys < codes >> _BLOCK_BITS) | ((own <= keys) & (keys < own + block_len))


def _blocks(shape: PackShape) -> jax.Array:
    """The number of each position's noisy block."""
    places = jnp.arange(shape.length) - shape.width
    return jnp.where(places < 0, _NO_BLOCK, places // (shape.block_len or 1))


def needed_tiles(pack: Pack, shape: PackShape) -> jax.Array:
    """Bool [tiles of queries, tiles of keys]."""
    starts = jnp.arange(0, shape.length, shape.tile)

    def overlaps(first: jax.Array, stop: jax.Array) -> jax.Array:
        seen = (first[:, None] < starts + shape.tile) & (starts < stop[:, None])
        return (seen & (first < stop)[:, None]).reshape(-1, shape.tile, len(starts)).any(axis=1)

    needed = overlaps(jnp.asarray(pack.first_key), jnp.asarray(pack.key_stop))
    if shape.block_len:
        own = shape.width + _blocks(shape) * shape.block_len
        needed |= overlaps(own, own + shape.block_len)
    return needed


def dense_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, pack: Pack, shape: PackShape
) -> jax.Array:
    """In fp32, with each tile of queries held against all keys."""
    keys, blocks, group = jnp.arange(shape.length), _blocks(shape), q.shape[1] // k.shape[1]
    k, v = (x.astype(jnp.float32).repeat(group, axis=1) for x in (k, v))
    product = partial(jnp.einsum, precision="highest")

    @jax.checkpoint
    def attend(tile: tuple[jax.Array, ...]) -> jax.Array:
        queries, first, stop, block = tile
        sees = (first[:, None] <= keys) & (keys < stop[:, None])
        sees |= (block[:, None] == blocks) & (blocks != _NO_BLOCK)
        scores = product("qhd,khd->hqk", queries, k) * q.shape[-1] ** -0.5
        return product("hqk,khd->qhd", jax.nn.softmax(scores, where=sees), v)

    by_query = (q.astype(jnp.float32), pack.first_key, pack.key_stop, blocks)
    tiles = tuple(each.reshape(-1, shape.tile, *each.shape[1:]) for each in by_query)
    return jax.lax.map(attend, tiles).reshape(q.shape)


@partial(jax.jit, static_argnames=("shape", "heads", "head_dim", "dtype", "interpret"))
def splash_error(
    pack: Pack, shape: PackShape, heads: int, head_dim: int, dtype: jnp.dtype, interpret: bool
) -> jax.Array:
    """The largest relative error of its output and gradients, for that many heads on one key's."""
    sizes = [(shape.length, count, head_dim) for count in (heads, 1, 1, heads)]
    keys = jax.random.split(jax.random.key(0), len(sizes))
    *inputs, grad = (jax.random.normal(*each, dtype) for each in zip(keys, sizes, strict=True))
    results = []
    for attend in (partial(splash_attention, interpret=interpret), dense_attention):
        out, backward = jax.vjp(partial(attend, pack=pack, shape=shape), *inputs)
        results.append(
            [each.astype(jnp.float32) for each in (out, *backward(grad.astype(out.dtype)))]
        )
    pairs = zip(*results, strict=True)
    return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()
