"""DFlash's drafter (arXiv 2602.06036): a few Qwen3 blocks that denoise one block in one pass.

A block is an anchor, the newest token, and then masks. It attends to itself both ways, and to the
parent's hidden states strictly before the anchor. Each mask predicts the token at its own place.
The embedding and the head are the parent's, and are not part of this network.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import NetworkConfig
from ..kernels import Kernels
from ..layer import Block, normalize, normalize_and_rotate
from ..projection import Projection
from ..rope import frequencies, rotations

Context = Sequence[tuple[Tensor, Tensor]]  # a layer's keys and values, [tokens, heads, head_dim]

_QK_GAIN = 1.5


class Drafter(nn.Module):
    def __init__(self, config: NetworkConfig, target_layers: int) -> None:
        super().__init__()
        self.config = config
        self.fc = Projection(target_layers * config.d_model, config.d_model)
        # A parent's channels differ in size a thousandfold, so `fc` trains on scaled ones.
        self.feature_scale = nn.Parameter(torch.ones(self.fc.in_features), requires_grad=False)
        self.hidden_norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = nn.RMSNorm(config.d_model, eps=config.norm_eps)

    def context(self, features: Tensor, kernels: Kernels) -> Context:
        """`features` is [tokens, target_layers * d_model], from a text's first token on."""
        scaled = (features * self.feature_scale).to(kernels.dtype)
        x = normalize(self.hidden_norm, self.fc(scaled)).to(kernels.dtype)
        cos, sin = self._rotations(torch.arange(len(x), device=x.device))
        context = []
        for block in self.layers:
            layer = block.get_submodule("self_attn")
            k, v = (
                layer.get_submodule(name)(x).unflatten(1, (-1, self.config.head_dim))
                for name in ("k_proj", "v_proj")
            )
            context.append((normalize_and_rotate(layer.get_submodule("k_norm"), k, cos, sin), v))
        return context

    def forward(
        self, blocks: Tensor, anchors: Tensor, context: Context, kernels: Kernels
    ) -> Tensor:
        """From embeddings [anchors, block_len, d_model] to the masks' states for the head."""
        count, block_len, _ = blocks.shape
        places = anchors[:, None] + torch.arange(block_len, device=anchors.device)
        cos, sin = self._rotations(places.flatten())
        before = torch.arange(len(context[0][0]), device=anchors.device) < anchors[:, None]
        own = torch.eye(count, dtype=torch.bool, device=anchors.device)
        visible = torch.cat([before, own.repeat_interleave(block_len, dim=1)], dim=1)
        visible = visible.repeat_interleave(block_len, dim=0)
        x = blocks.flatten(0, 1).to(self.norm.weight.dtype)
        for block, (keys, values) in zip(self.layers, context, strict=True):
            x = block(x, cos, sin, partial(_attend, keys, values, visible), kernels)
        return normalize(self.norm, x.unflatten(0, (count, block_len))[:, 1:]).to(kernels.dtype)

    def _rotations(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        speeds = frequencies(self.config.head_dim, self.config.rope_theta, None, positions.device)
        return rotations(positions, speeds, self.norm.weight.dtype)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Drawn on the CPU, as a run's weights are. Each block starts as the identity."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.ndim == 1:
                weight.fill_(_QK_GAIN if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)
            elif name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.zero_()
            else:
                weight.copy_(
                    torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5
                )

    @torch.no_grad()
    def calibrate(self, features: Tensor) -> None:
        """Scale each channel to a typical size of 1. The median ignores attention sinks."""
        sizes = features.float().abs().cpu().median(dim=0).values
        self.feature_scale.copy_(1 / sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-12))


def _attend(
    keys: Tensor, values: Tensor, visible: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Heads are repeated, since the fused kernel that takes a mask has no grouped queries."""
    groups = q.shape[1] // k.shape[1]
    k, v = (torch.cat(pair).repeat_interleave(groups, dim=1) for pair in ((keys, k), (values, v)))
    heads_first = (each.transpose(0, 1)[None] for each in (q, k, v))
    q, k, v = heads_first
    return F.scaled_dot_product_attention(q, k, v, visible)[0].transpose(0, 1)
