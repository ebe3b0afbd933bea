"""The training state on the chips: torch's tensors, with the layers stacked and the rows sharded.

Rows are padded with zeros to a multiple of the chips, and no update changes those.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

AXIS = "chips"
LAYERS = "layers."
_NUMBERED = re.compile(r"^layers\.\d+\.")

Arrays = dict[str, Any]


class State(NamedTuple):
    """By the network's names, less the layers' numbers. A matrix of Muon's has no variance."""

    weights: Arrays
    momentum: Arrays
    variance: Arrays


def stacked_name(name: str) -> str:
    return _NUMBERED.sub(LAYERS, name)


def spec_of(name: str) -> PartitionSpec:
    return PartitionSpec(None, AXIS) if name.startswith(LAYERS) else PartitionSpec(AXIS)


class Placement:
    """Moves the state between the chips and torch's tensors on the host."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor], optimizer: Mapping[str, torch.Tensor], mesh: Any
    ) -> None:
        self._mesh = mesh
        self._host = State(*(defaultdict(list) for _ in State._fields))
        for name, weight in weights.items():
            tensors = (weight, optimizer[f"{name}.momentum"], optimizer.get(f"{name}.variance"))
            for part, tensor in zip(self._host, tensors, strict=True):
                if tensor is not None:
                    part[stacked_name(name)].append(tensor.detach())
        self.rows = {name: len(tensors[0]) for name, tensors in self._host.weights.items()}

    def outline(self) -> State:
        """Shapes, types and shardings, to compile for."""
        return State(*({name: self._outline(name) for name in part} for part in self._host))

    def send(self) -> State:
        def on_chips(name: str, tensors: list[torch.Tensor]) -> jax.Array:
            outline = self._outline(name)
            padded = np.zeros(outline.shape, np.float32)
            for layer, tensor in zip(_layers(name, padded), tensors, strict=True):
                layer[: len(tensor)] = tensor.numpy()
            return jax.device_put(padded, outline.sharding)

        return State(*({n: on_chips(n, each) for n, each in part.items()} for part in self._host))

    def fetch(self, state: State) -> None:
        for part, arrays in zip(self._host, state, strict=True):
            for name, tensors in part.items():
                # Of a copy, since an array keeps what was fetched of it for as long as it lives.
                fetched = np.asarray(arrays[name].copy())
                for layer, tensor in zip(_layers(name, fetched), tensors, strict=True):
                    tensor.numpy()[:] = layer[: len(tensor)]

    def _outline(self, name: str) -> jax.ShapeDtypeStruct:
        tensors, chips = self._host.weights[name], self._mesh.size
        shape = (math.ceil(self.rows[name] / chips) * chips, *tensors[0].shape[1:])
        shape = (len(tensors), *shape) if name.startswith(LAYERS) else shape
        return jax.ShapeDtypeStruct(
            shape, jnp.float32, sharding=NamedSharding(self._mesh, spec_of(name))
        )


def _layers(name: str, array: np.ndarray) -> np.ndarray:
    return array if name.startswith(LAYERS) else array[None]


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def gathered(shard: jax.Array, dtype: Any) -> jax.Array:
    """All chips' rows. They travel in `dtype`, and their gradients are summed in fp32."""
    return jax.lax.all_gather(shard.astype(dtype), AXIS, tiled=True)


gathered.defvjp(
    lambda shard, dtype: (gathered(shard, dtype), None),
    lambda _, __, grad: (jax.lax.psum_scatter(grad.astype(jnp.float32), AXIS, tiled=True),),
)
