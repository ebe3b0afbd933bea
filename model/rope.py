"""Rotary position embeddings (Su et al., RoFormer). Static NTK scaling is only a larger base."""

import math

import torch
from torch import Tensor

from .config import NetworkConfig


def frequencies(
    head_dim: int, base: float, bands: tuple[float, ...] | None, device: torch.device
) -> Tensor:
    """Radians per position. `bands` is Llama 3's scaling, which slows the slow rotations only."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64, device=device)
    speeds = base ** (-exponents / head_dim)
    if bands is None:
        return speeds
    factor, few_turns, many_turns, original_len = bands
    turns = speeds * original_len / (2 * torch.pi)
    kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return speeds * (kept + (1 - kept) / factor)


def yarn_frequencies(speeds: Tensor, base: float, yarn: tuple[float, ...]) -> Tensor:
    """YaRN (Peng et al.) also slows the slow rotations, along a ramp over whole dimensions."""
    factor, original_len, many_turns, few_turns, _ = yarn
    first, last = (
        len(speeds) * math.log(original_len / (2 * math.pi * turns)) / math.log(base)
        for turns in (many_turns, few_turns)
    )
    first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * len(speeds) - 1)
    dimensions = torch.arange(len(speeds), dtype=speeds.dtype, device=speeds.device)
    slowed = ((dimensions - first) / (last - first or 0.001)).clamp(0, 1)
    return speeds * (1 - slowed + slowed / factor)


def rotations(positions: Tensor, speeds: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, head_dim / 2].

    Angles are taken in float64: at position 131,072, float32 is off by a hundredth of a radian.
    """
    angles = positions[:, None, None].double() * speeds
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotations_of(
    config: NetworkConfig, positions: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """As `rotations`, with that network's base and scaling."""
    speeds = frequencies(config.head_dim, config.rope_theta, config.rope_bands, positions.device)
    if (yarn := config.rope_yarn) is None:
        return rotations(positions, speeds, dtype)
    cos, sin = rotations(positions, yarn_frequencies(speeds, config.rope_theta, yarn), dtype)
    return cos * yarn[-1], sin * yarn[-1]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, head_dim], pairing the two halves of a head as `transformers` does.

    Unlike a split and a join of `x`, a roll lets the compiler fuse both passes with the norm's.
    """
    halves = x.unflatten(-1, (2, -1))
    signs = torch.arange(1, -2, -2, device=x.device)[:, None]  # 1 for the first half, then -1
    kept = (halves * cos[..., None, :]).flatten(-2)
    turned = (halves * (sin[..., None, :] * signs)).flatten(-2)
    return kept + turned.roll(x.shape[-1] // 2, dims=-1)
