"""The operations that a block is made of, in their plain form: the one that a compiler fuses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import rope


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    return F.silu(gate) * up


def linear_reusing(spare: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """With no gradient. The result may overwrite `spare`, which has its shape."""
    return torch.mm(x, weight.T, out=spare)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    """Of `linear`, in place. `total` may be of a wider type."""
    return total.addmm_(grad.T, x) if total.dtype == x.dtype else total.add_(grad.T @ x)


@dataclass(frozen=True)
class Operations:
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear
    linear_reusing: Callable[[Tensor, Tensor, Tensor], Tensor] = linear_reusing
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor], Tensor] = add_weight_gradient
    norm: Callable[[Tensor, Tensor, float], Tensor] = rms_norm
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rope.rotate
    swiglu: Callable[[Tensor], Tensor] = swiglu
