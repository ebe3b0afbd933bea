"""Running our own torch functions on JAX arrays, so that the network is written once.

A function is traced to torch's operators, on tensors that have no values, and each operator is then
replayed from a table. JAX differentiates and compiles the replay.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from clanker.errors import ClankerError

JAX_TYPES: dict[torch.dtype, Any] = {
    torch.float32: jnp.float32,
    torch.bfloat16: jnp.bfloat16,
    torch.int64: jnp.int32,
}
_TORCH_TYPES = {jnp.dtype(theirs): ours for ours, theirs in JAX_TYPES.items()}

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _scaled_sum(base: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> jax.Array:
    return beta * base.astype(jnp.float32) + alpha * _product(left, right)


def _norm(x: jax.Array, order: int, axes: Any, keepdim: bool = False) -> jax.Array:
    return jnp.linalg.vector_norm(x, ord=order, axis=tuple(axes), keepdims=keepdim)


def _same(x: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return x


# Each result is then given the shape and the type that torch gave it, which is all that some do.
_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "_to_copy", "clone", "detach"), _same),
    **dict.fromkeys(("add", "add_"), operator.add),
    **dict.fromkeys(("mm", "bmm"), _product),
    "alias": _same,
    "arange": lambda *limits, **_: jnp.arange(*limits),
    "baddbmm": _scaled_sum,
    "clamp": lambda x, min: jnp.maximum(x, min),
    "div": operator.truediv,
    "expand": lambda x, shape: jnp.broadcast_to(x, tuple(shape)),
    "linalg_vector_norm": _norm,
    "mean": lambda x, axes, keepdim=False: x.mean(tuple(axes), keepdims=keepdim),
    "mul": operator.mul,
    "pow": operator.pow,
    "roll": lambda x, shifts, axes: jnp.roll(x, tuple(shifts), tuple(axes)),
    "rsqrt": jax.lax.rsqrt,
    # Recomputed, since its backward pass would otherwise keep three arrays in fp32.
    "silu": jax.checkpoint(lambda x: jax.nn.silu(x.astype(jnp.float32)), prevent_cse=False),
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
}


@torch.library.custom_op("clanker::attend", mutates_args=())
def attend_in_jax(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Marks where a traced function attends."""
    raise ClankerError("This attention exists only within a traced function.")


attend_in_jax.register_fake(lambda q, k, v: q.new_empty(q.shape))


def in_jax(
    function: Callable[..., torch.Tensor], *arguments: Any, attend: Attend | None = None
) -> jax.Array:
    """`function(*arguments)`, whose arguments may be arrays or tables of them."""
    arrays, structure = jax.tree.flatten(arguments)
    with FakeTensorMode(), torch.no_grad():
        outlines = [torch.empty(each.shape, dtype=_TORCH_TYPES[each.dtype]) for each in arrays]
        nested = partial(jax.tree.unflatten, structure)
        trace = make_fx(lambda *flat: function(*nested(flat)), tracing_mode="fake")
        *nodes, output = trace(*outlines).graph.nodes
    values, table = dict(zip(nodes, arrays, strict=False)), {**_OPERATORS, "attend": attend}
    for node in nodes[len(arrays) :]:
        name, outline = node.target.overloadpacket.__name__, node.meta["val"]
        if (replay := table.get(name)) is None:
            raise ClankerError(
                f"With torch {torch.__version__} the network uses the operator {name}, which the "
                "engine on JAX lacks. Install the torch of requirements.txt."
            )
        given, named = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        result = replay(*given, **named)
        values[node] = result.reshape(outline.shape).astype(JAX_TYPES[outline.dtype])
    return values[output.args[0]]
