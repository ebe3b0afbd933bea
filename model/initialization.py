"""The weights that a run starts from, and those that kernels are checked with.

A run's are drawn on the CPU, so that every device and rank starts from the same ones.
"""

import math

import torch

from .config import NetworkConfig
from .network import Network, is_adapter_weight
from .rope import frequencies

_USUAL_STD = 0.02
_QK_GAIN = 2.0  # at 1, QK-norm leaves a small head too flat to single out one position
_AIM = 5.0  # how far the aimed part of a query or key outweighs its random part
_SLOWEST_USEFUL_SPEED = 0.02  # radians per position
_FARTHEST_NEIGHBOUR = 4
_AIMED_SHARE = 0.5  # of the layers. With all of them aimed, a model is slow to learn retrieval


@torch.no_grad()
def initialize(network: Network, scheme: str, seed: int) -> Network:
    """`normal` is the usual way. `scaled` starts near the identity, and `local` aims it too."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        else:
            std = _USUAL_STD if scheme == "normal" else _scaled_std(name, network.config)
            weight.copy_(torch.randn(weight.shape, generator=generator) * std)
    if scheme == "local":
        _aim_heads_at_neighbours(network)
    return network


@torch.no_grad()
def initialize_adapter(network: Network, seed: int, knows_mask: bool = False) -> Network:
    """An adapter starts with no effect. Its mask is the parent's, or else the mean embedding."""
    generator, table = torch.Generator().manual_seed(seed), network.embed_tokens.weight
    for name, weight in network.named_parameters():
        if name.endswith("adapter_in"):
            weight.copy_(torch.randn(weight.shape, generator=generator) * weight.shape[1] ** -0.5)
        elif name.endswith("adapter_mask"):
            weight.copy_(table[network.config.mask_id] if knows_mask else table.mean(dim=0))
        elif is_adapter_weight(name):
            weight.zero_()
    return network


def random_network(
    config: NetworkConfig, device: torch.device, dtype: torch.dtype = torch.float32
) -> Network:
    """Weights of a working scale everywhere. A run's own start has zeros, which hide errors."""
    network = Network.to_train(config, device, dtype)
    generator = torch.Generator(device).manual_seed(0)
    with torch.no_grad():
        for weight in network.parameters():
            mean, std = (1.0, 0.2) if weight.ndim == 1 else (0.0, weight.shape[1] ** -0.5)
            weight.copy_(weight.float().normal_(mean, std, generator=generator))
    return network


def _scaled_std(name: str, config: NetworkConfig) -> float:
    """Each block starts as the identity, and the prediction as nearly uniform."""
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return 0.0
    if name == "lm_head.weight":
        return 0.001
    if name == "embed_tokens.weight":
        return _USUAL_STD if config.tie_embeddings else 1.0
    return config.d_model**-0.5


def _aim_heads_at_neighbours(network: Network) -> None:
    """Start the first layers' heads looking at one neighbour each, which is slow to learn.

    All embeddings get one constant coordinate. Queries and keys turn it into vectors that RoPE
    lines up at the head's own offset, and nothing else reads it.
    """
    config = network.config
    width_factor = (config.d_model / 4) ** 0.5
    network.embed_tokens.weight[:, 0] = _scaled_std("embed_tokens.weight", config) * width_factor
    speeds = frequencies(config.head_dim, config.rope_theta, None, torch.device("cpu"))
    heights = speeds**0.25 * (speeds > _SLOWEST_USEFUL_SPEED)
    heights *= _AIM * config.head_dim**0.5 / width_factor / heights.norm()
    numbers = torch.arange(config.n_heads)
    offsets = (numbers // 2 % _FARTHEST_NEIGHBOUR + 1) * (2 * (numbers % 2) - 1)  # -1, 1, -2, ...
    angles = offsets[:, None] * speeds
    queries = torch.cat([heights * angles.cos(), heights * angles.sin()], dim=1).flatten()
    keys = torch.cat([heights, torch.zeros_like(heights)]).repeat(config.n_kv_heads)
    aimed = tuple(f"layers.{index}." for index in range(math.ceil(config.n_layers * _AIMED_SHARE)))
    for name, weight in network.named_parameters():
        if name.startswith(aimed) and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight[:, 0] = queries if "q_proj" in name else keys
        elif name.startswith(aimed) and name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.fill_(_QK_GAIN)
        elif name.endswith("proj.weight"):
            weight[:, 0] = 0
