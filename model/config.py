"""The numbers that define a network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NetworkConfig:
    vocab_size: int
    mask_id: int
    d_model: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    d_ff: int
    qk_norm: bool = True
    tie_embeddings: bool = False
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0  # the base, NTK scaling included
    rope_bands: tuple[float, float, float, float] | None = None
    rope_yarn: tuple[float, float, float, float, float] | None = None
    layers_without_rope: tuple[int, ...] | None = None
    qkv_bias: bool = False
    adapter_rank: int = 0  # above 0, every projection has an adapter, which noisy tokens use
    lora: bool = False  # whether clean tokens use the adapter too
    frozen: bool = False  # whether the weights outside the adapter get no gradient
