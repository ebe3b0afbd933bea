"""The operations that a block is made of, in their plain form: the one that a compiler fuses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from . import rope


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    return F.silu(gate) * up


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.T @ x


@dataclass(frozen=True)
class Operations:
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear
    weight_gradient: Callable[[Tensor, Tensor], Tensor] = weight_gradient  # of `linear`
    norm: Callable[[Tensor, Tensor, float], Tensor] = rms_norm
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] = rope.rotate
    swiglu: Callable[[Tensor], Tensor] = swiglu
