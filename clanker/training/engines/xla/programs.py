"""The two programs that run on all chips: a whole step, and scoring. Each compiles once a shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

from clanker.model import Kernels, Network, rotations_of
from clanker.recipe.memory import MicroBatching
from clanker.recipe.schema import Recipe, StepShape
from clanker.training.engines.pytorch.optimizer import Optimizer
from clanker.training.engines.xla.forward import Forward, Rotations
from clanker.training.engines.xla.packs import Pack, PackShape
from clanker.training.engines.xla.state import AXIS, Arrays, Placement, State, spec_of, stacked_name
from clanker.training.engines.xla.update import Update

EVERYWHERE = PartitionSpec()
BY_CHIP = PartitionSpec(None, AXIS)


@dataclass(frozen=True)
class StepPlan:
    """All that a step's program depends on."""

    shape: PackShape
    micro_batches: int
    recompute: bool

    @classmethod
    def of(
        cls, shape: StepShape, block_len: int | None, fit: MicroBatching, chips: int
    ) -> "StepPlan":
        packs = PackShape.holding(fit.rows * shape.row_len, block_len)
        return cls(packs, math.ceil(shape.rows / fit.rows / chips), fit.recompute)


class Programs:
    """The mesh may be an abstract one, and the network on the meta device, to lower for a TPU."""

    def __init__(
        self,
        network: Network,
        optimizer: Optimizer,
        recipe: Recipe,
        kernels: Kernels,
        mesh: Any,
        platform: str,
    ) -> None:
        self._config, self._kernels, self._mesh = network.config, kernels, mesh
        self._platform = platform
        self.placement = Placement(dict(network.named_parameters()), optimizer.state, mesh)
        rates = {stacked_name(name): rate for name, rate in optimizer.rates.items()}
        self._update = Update(recipe.optimizer, rates, self.placement.rows, kernels.dtype)
        self._positions = 1 + max(
            int(recipe.step_shape(stage).row_len * stage.stretch)
            + (stage.kind.block_len(stage) or 0)
            for stage in recipe.stages
        )

    def rotations(self) -> Rotations:
        """Made on the host, since the angles need float64."""
        cos, sin = rotations_of(self._config, torch.arange(self._positions), torch.float32)
        return self.put((cos.numpy(), sin.numpy()), EVERYWHERE)

    def put(self, arrays: Any, spec: PartitionSpec) -> Any:
        return jax.device_put(arrays, NamedSharding(self._mesh, spec))

    def step(self, plan: StepPlan) -> Any:
        """Lowered. From the state, rotations, packs, LR scale and the update's number, it gives
        the next state, the loss and the gradient's norm. The state that it is given is used up.
        """
        forward = self._forward(plan.shape, plan.recompute)

        def step(
            state: State, rotations: Rotations, packs: Pack, lr_scale: jax.Array, count: jax.Array
        ) -> tuple[State, jax.Array, jax.Array]:
            def loss_of(weights: Arrays, pack: Pack) -> jax.Array:
                return (forward.losses(weights, rotations, pack) * pack.weights).sum()

            def add(total: Any, pack: Pack) -> tuple[Any, None]:
                part = jax.value_and_grad(loss_of)(state.weights, Pack(*(x[0] for x in pack)))
                return jax.tree.map(jnp.add, total, part), None

            zeros = (jnp.float32(0), jax.tree.map(jnp.zeros_like, state.weights))
            (loss, grads), _ = jax.lax.scan(add, zeros, packs)
            state, norm = self._update(state, grads, lr_scale, count)
            return state, jax.lax.psum(loss, AXIS), norm

        state, number = self.placement.outline(), self._outline((), np.float32, EVERYWHERE)
        inputs = (state, *self._inputs(plan.shape, plan.micro_batches), number, number)
        specs = State(*({name: spec_of(name) for name in part} for part in state))
        return self._lowered(step, inputs, (specs, EVERYWHERE, EVERYWHERE), donated=(0,))

    def scoring(self, shape: PackShape) -> Any:
        """Lowered. From weights, rotations and one micro-batch, it gives each position's loss."""
        forward = self._forward(shape, recompute=False)

        def score(weights: Arrays, rotations: Rotations, pack: Pack) -> jax.Array:
            return forward.losses(weights, rotations, Pack(*(x[0, 0] for x in pack)))[None, None]

        inputs = (self.placement.outline().weights, *self._inputs(shape, 1))
        return self._lowered(score, inputs, BY_CHIP)

    def _forward(self, shape: PackShape, recompute: bool) -> Forward:
        kernels, rows = replace(self._kernels, recompute=recompute), self.placement.rows
        return Forward(self._config, kernels, shape, rows, interpret=self._platform != "tpu")

    def _inputs(self, shape: PackShape, micro_batches: int) -> tuple[Any, Pack]:
        angles = (self._positions, 1, self._config.head_dim // 2)
        rotations = (self._outline(angles, np.float32, EVERYWHERE),) * 2
        size = (micro_batches, self._mesh.size, shape.length)
        types = (np.float32 if name == "weights" else np.int32 for name in Pack._fields)
        return rotations, Pack(*(self._outline(size, dtype, BY_CHIP) for dtype in types))

    def _outline(self, size: tuple[int, ...], dtype: Any, spec: PartitionSpec) -> Any:
        return jax.ShapeDtypeStruct(size, dtype, sharding=NamedSharding(self._mesh, spec))

    def _lowered(
        self,
        function: Callable[..., Any],
        inputs: Any,
        out_specs: Any,
        donated: tuple[int, ...] = (),
    ) -> Any:
        in_specs = jax.tree.map(lambda outline: outline.sharding.spec, inputs)
        on_each_chip = jax.shard_map(
            function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        # Unless told otherwise, a TPU takes fp32 products in bf16.
        precision = "highest" if self._kernels.dtype == torch.float32 else "default"
        with jax.default_matmul_precision(precision):
            traced = jax.jit(on_each_chip, donate_argnums=donated).trace(*inputs)
            return traced.lower(lowering_platforms=(self._platform,))
