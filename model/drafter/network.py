"""DFlash's drafter (arXiv 2602.06036): a few Qwen3 blocks that denoise one block in one pass.

A block is an anchor, the newest token, and then masks. It attends to itself both ways, and to the
parent's hidden states strictly before the anchor. Each mask predicts the token at its own place.
The embedding and the head are the parent's, and are not part of this network.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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
        """`features` is [tokens, target_layers * d_model], of documents end to end."""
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
        self, blocks: Tensor, anchors: Tensor, starts: Tensor, context: Context, kernels: Kernels
    ) -> Tensor:
        """From embeddings [anchors, block_len, d_model] to the masks' states for the head.

        `anchors` rise within the context, and `starts` holds where the document of each begins.
        Both are on the host.
        """
        count, block_len, _ = blocks.shape
        places = (anchors[:, None] + torch.arange(block_len)).flatten().to(blocks.device)
        cos, sin = self._rotations(places)
        firsts, counts = starts.unique_consecutive(return_counts=True)
        sights = [
            _Sight.of(first, own, block_len, blocks.device)
            for first, own in zip(firsts.tolist(), anchors.split(counts.tolist()), strict=True)
        ]
        x = blocks.flatten(0, 1).to(self.norm.weight.dtype)
        for block, (keys, values) in zip(self.layers, context, strict=True):
            x = block(x, cos, sin, partial(_attend, keys, values, sights), kernels)
        return normalize(self.norm, x.unflatten(0, (count, block_len))[:, 1:]).to(kernels.dtype)

    def _rotations(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        speeds = frequencies(self.config.head_dim, self.config.rope_theta, None, positions.device)
        return rotations(positions, speeds, self.norm.weight.dtype)


@dataclass(frozen=True)
class _Sight:
    """What the blocks of one document attend to."""

    context: slice
    visible: Tensor  # [block tokens, context tokens + block tokens]

    @classmethod
    def of(cls, start: int, anchors: Tensor, block_len: int, device: torch.device) -> "_Sight":
        stop = int(anchors[-1])
        before = torch.arange(start, stop, device=device) < anchors.to(device)[:, None]
        own = torch.eye(len(anchors), dtype=torch.bool, device=device)
        visible = torch.cat([before, own.repeat_interleave(block_len, dim=1)], dim=1)
        return cls(slice(start, stop), visible.repeat_interleave(block_len, dim=0))


def _attend(
    keys: Tensor, values: Tensor, sights: Sequence[_Sight], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Heads are repeated, since the fused kernel that takes a mask has no grouped queries."""
    groups, sizes = q.shape[1] // k.shape[1], [len(sight.visible) for sight in sights]
    attended = []
    for sight, queries, *own in zip(
        sights, *(each.split(sizes) for each in (q, k, v)), strict=True
    ):
        seen = (
            torch.cat([whole[sight.context], part]).repeat_interleave(groups, dim=1)
            for whole, part in zip((keys, values), own, strict=True)
        )
        q, k, v = (each.transpose(0, 1)[None] for each in (queries, *seen))
        attended.append(F.scaled_dot_product_attention(q, k, v, sight.visible)[0].transpose(0, 1))
    return torch.cat(attended)
