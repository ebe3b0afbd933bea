"""Qwen3's transformer block, with the parameter names that `transformers` gives it.

The work before and after attention is compiled as graphs that every layer shares. Attention stays
between them, so their shapes depend on the token count alone, never on the documents. They are cut
so as to move the fewest bytes, which `python -m benchmarks.cuda_code` counts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attend
from .config import NetworkConfig
from .kernels import Kernels
from .projection import Gate, Projection
from .rope import rotate


class SelfAttention(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_width, kv_width = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.q_proj = Projection(config.d_model, q_width, config.adapter_rank, config.qkv_bias)
        self.k_proj = Projection(config.d_model, kv_width, config.adapter_rank, config.qkv_bias)
        self.v_proj = Projection(config.d_model, kv_width, config.adapter_rank, config.qkv_bias)
        self.o_proj = Projection(q_width, config.d_model, config.adapter_rank)
        head_norm = nn.RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(config.head_dim, eps=config.norm_eps)
        self.k_norm = head_norm(config.head_dim, eps=config.norm_eps)


class FeedForward(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.gate_proj = Projection(config.d_model, config.d_ff, config.adapter_rank)
        self.up_proj = Projection(config.d_model, config.d_ff, config.adapter_rank)
        self.down_proj = Projection(config.d_ff, config.d_model, config.adapter_rank)


class Block(nn.Module):
    def __init__(self, config: NetworkConfig, number: int = 0) -> None:
        super().__init__()
        self.has_rope = number not in (config.layers_without_rope or ())
        self.input_layernorm = nn.RMSNorm(config.d_model, eps=config.norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.d_model, eps=config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: Attend,
        kernels: Kernels,
        gate: Gate = False,
    ) -> Tensor:
        """`x` is [tokens, d_model]. `gate` says which tokens go through the adapter."""
        x, layer = x.to(kernels.residual or x.dtype), self.self_attn
        if not self.has_rope:  # a turn by no angle, so that all layers share their graphs
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        x, q, k, v = kernels.fuse(_before_attention)(self, x, kernels.dtype, gate)
        q = kernels.fuse(normalize_and_rotate)(layer.q_norm, q, cos, sin)
        k = kernels.fuse(normalize_and_rotate)(layer.k_norm, k, cos, sin)
        attended = attend(q, k, v).flatten(1).contiguous()
        return kernels.fuse(_after_attention)(self, x, attended, kernels.dtype, gate)


def _before_attention(
    block: Block, x: Tensor, dtype: torch.dtype, gate: Gate
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The residual, and the queries, keys and values as [tokens, heads, head_dim]."""
    layer, normed = block.self_attn, normalize(block.input_layernorm, x).to(dtype)
    q, k, v = (
        projection(normed, gate).unflatten(1, (-1, layer.head_dim))
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    return _PassThrough.apply(x) if x.requires_grad else x, q, k, v


def normalize_and_rotate(norm: nn.Module, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Norm and RoPE. Compiled apart for q and k, since one graph would read both twice."""
    return rotate(normalize(norm, x), cos, sin).to(x.dtype)


def _after_attention(
    block: Block, x: Tensor, attended: Tensor, dtype: torch.dtype, gate: Gate
) -> Tensor:
    x = x + block.self_attn.o_proj(attended.to(dtype), gate)
    mlp, normed = block.mlp, normalize(block.post_attention_layernorm, x).to(dtype)
    gated = F.silu(mlp.gate_proj(normed, gate)) * mlp.up_proj(normed, gate)
    return x + mlp.down_proj(gated, gate)


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """Apply a norm in fp32 at least, whatever the types of `x` and of its gain."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if not isinstance(norm, nn.RMSNorm):
        return wide
    return F.rms_norm(wide, norm.normalized_shape, norm.weight.to(wide.dtype), norm.eps)


class _PassThrough(torch.autograd.Function):
    """The identity, which routes the residual's gradient through a compiled graph.

    There it is added to the norm's gradient in the same kernel. An input that is simply returned
    bypasses the graph, and autograd adds the two gradients in a pass of its own.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
