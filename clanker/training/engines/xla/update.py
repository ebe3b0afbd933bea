"""Muon and AdamW on one chip's shards, by the rules of torch's `Optimizer`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import torch

from clanker.recipe.schema import Optimizer as Settings
from clanker.training.engines.pytorch.optimizer import ADAM_EPSILON, muon_scale, orthogonalize
from clanker.training.engines.xla.operators import in_jax
from clanker.training.engines.xla.state import AXIS, Arrays, State


@dataclass(frozen=True)
class Update:
    settings: Settings
    rates: Mapping[str, tuple[float, float]]  # each weight's learning rate and decay
    rows: Mapping[str, int]
    dtype: torch.dtype  # of Muon's products

    def __call__(
        self, state: State, grads: Arrays, lr_scale: jax.Array, count: jax.Array
    ) -> tuple[State, jax.Array]:
        """The state after update number `count`, and the gradient's norm.

        If that is not finite, the state stays as it is.
        """
        norm = jnp.sqrt(jax.lax.psum(sum(jnp.square(g).sum() for g in grads.values()), AXIS))
        clipping = jnp.minimum(1, self.settings.clip_norm / (norm + 1e-12))
        new = State({}, {}, {})
        for name, weight in state.weights.items():
            rule = self._adamw if name in state.variance else self._muon
            direction = rule(name, grads[name] * clipping, state, new, count)
            lr, decay = self.rates[name]
            new.weights[name] = weight * (1 - lr * lr_scale * decay) - lr * lr_scale * direction
        return jax.tree.map(partial(jnp.where, jnp.isfinite(norm)), new, state), norm

    def _adamw(
        self, name: str, grad: jax.Array, old: State, new: State, count: jax.Array
    ) -> jax.Array:
        first, second = self.settings.betas
        mean = new.momentum[name] = first * old.momentum[name] + (1 - first) * grad
        square = new.variance[name] = second * old.variance[name] + (1 - second) * grad * grad
        return mean / (1 - first**count) / (jnp.sqrt(square / (1 - second**count)) + ADAM_EPSILON)

    def _muon(self, name: str, grad: jax.Array, old: State, new: State, _: jax.Array) -> jax.Array:
        """Each chip takes whole matrices of some layers, and hands the others their rows."""
        share, rows, layers = self.settings.momentum, self.rows[name], len(grad)
        mean = new.momentum[name] = share * old.momentum[name] + (1 - share) * grad
        ahead = grad + share * (mean - grad)  # Nesterov
        ahead = jnp.pad(ahead, ((0, -layers % jax.lax.axis_size(AXIS)), (0, 0), (0, 0)))
        mine = jax.lax.all_to_all(ahead, AXIS, 0, 1, tiled=True)
        turned = in_jax(partial(orthogonalize, dtype=self.dtype), mine[:, :rows])
        turned = jnp.pad(turned, ((0, 0), (0, mine.shape[1] - rows), (0, 0)))
        shards = jax.lax.all_to_all(turned, AXIS, 1, 0, tiled=True)[:layers]
        return shards.astype(jnp.float32) * muon_scale(rows, grad.shape[2])
