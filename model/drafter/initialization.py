"""The weights that a drafter starts from: random ones, and then some that suit its parent."""

import math

import torch
from torch import Tensor

from ..layer import normalize
from ..rope import frequencies
from .network import Drafter

_QK_GAIN = 1.5
_HEAD_GAIN = 0.6  # the parent's head expects states that are sure of something
_AIM = 2.0  # how far the aimed part of a query or key outweighs its random part
_AIMED_SHARE = 2 / 3  # of the first layer's heads
_SLOWEST_USEFUL_SPEED = 0.02  # radians per position


@torch.no_grad()
def initialize_drafter(drafter: Drafter, seed: int) -> None:
    """Drawn on the CPU, as a run's weights are.

    No block starts as the identity, since a tied head would then predict the mask for certain.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, weight in drafter.named_parameters():
        if weight.ndim == 1:
            weight.fill_(_QK_GAIN if name.endswith(("q_norm.weight", "k_norm.weight")) else 1)
        else:
            weight.copy_(torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5)
    drafter.norm.weight.fill_(_HEAD_GAIN)


@torch.no_grad()
def scale_features(drafter: Drafter, features: Tensor, *, keep_outputs: bool) -> None:
    """Give each channel a typical size of 1. The median ignores attention sinks."""
    sizes = features.float().abs().cpu().median(dim=0).values
    sizes = sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-12).to(features.device)
    if keep_outputs:
        drafter.fc.weight.mul_(drafter.feature_scale * sizes)
    drafter.feature_scale.copy_(1 / sizes)


@torch.no_grad()
def aim_heads(drafter: Drafter, features: Tensor, embeddings: Tensor, block_len: int) -> None:
    """Start most of the first layer's heads looking a few places back, which is slow to learn.

    `embeddings` are those of some text, and last the mask's. Text, mask and context share no
    constant coordinate, so a direction is found along which the mean of each is 1. Queries and
    keys turn that into vectors which RoPE lines up at the head's own offset.
    """
    config, norm = drafter.config, drafter.hidden_norm
    context = normalize(norm, drafter.fc(features.float() * drafter.feature_scale))
    tokens = normalize(norm, embeddings)
    means = torch.stack([tokens[:-1].mean(dim=0), tokens[-1], context.mean(dim=0)]).cpu()
    direction = torch.linalg.pinv(means, rtol=0.01) @ torch.ones(len(means))
    speeds = frequencies(config.head_dim, config.rope_theta, None, direction.device).float()
    heights = speeds**0.25 * (speeds > _SLOWEST_USEFUL_SPEED)
    heights *= _AIM * config.head_dim**0.5 / heights.norm()
    groups = math.ceil(_AIMED_SHARE * config.n_kv_heads)
    heads = torch.arange(groups * config.n_heads // config.n_kv_heads)
    angles = -(heads[:, None] % block_len + 1) * speeds
    aims = {
        "q_proj": torch.cat([heights * angles.cos(), heights * angles.sin()], dim=1).flatten(),
        "k_proj": torch.cat([heights, torch.zeros_like(heights)]).repeat(groups),
    }
    for name, aim in aims.items():
        weight = drafter.get_parameter(f"layers.0.self_attn.{name}.weight")
        weight[: len(aim)] += (aim[:, None] * direction).to(weight.device)
