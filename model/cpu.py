"""The same operations for a CPU, where nothing fuses them: fewer passes, and less kept in memory.

Each backward pass is written out, and is checked against the plain form's.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .operations import Operations


def cpu_operations(onednn: bool) -> Operations:
    """`onednn` takes fp32 matrix products away from MKL, which leaves AMD's AVX-512 unused."""
    lean = Operations(norm=_Norm.apply, rotate=_Rotate.apply, swiglu=_SwiGLU.apply)
    if not onednn:
        return lean
    return replace(
        lean,
        linear=_Linear.apply,
        linear_reusing=lambda _, x, weight: _product(x, weight),
        add_weight_gradient=lambda total, grad, x: total.add_(_weight_gradient(grad, x)),
    )


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` may be a transposed view. `x` is copied if it is one."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return _product(x.T, grad.T).T if x.shape[1] < grad.shape[1] else _product(grad.T, x.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return _product(grad, weight.T), _weight_gradient(grad.contiguous(), x.contiguous())


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        scale = (x.norm(dim=-1, keepdim=True).square() / len(gain) + eps).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        """LayerNorm's fused backward at a mean of zero, with its centring added back."""
        (x, gain, scale), grad = ctx.saved_tensors, grad.contiguous()
        grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, [True, True, False]
        )
        return grad_x.add_((grad @ gain)[..., None] * scale / len(gain)), grad_gain, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = x * torch.cat([cos, cos], dim=-1)
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), turned.chunk(2, dim=-1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        both = torch.empty_like(gate_and_up)
        (gate, up), (grad_gate, grad_up) = gate_and_up.chunk(2, dim=1), both.chunk(2, dim=1)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        torch.mul(grad, up, out=grad_gate)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return both
