"""What a drafter's recipe needs to know of a parent of any architecture, read without torch."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clanker.errors import DamagedError, UsageError
from clanker.model_loading.dflash import refuse_drafter
from clanker.recipe.schema import ParentOutline, Shape

# Our name for each number, and the names that configs give it.
_NAMES = {
    "d_model": ("hidden_size", "n_embd", "d_model"),
    "n_layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "n_heads": ("num_attention_heads", "n_head", "n_heads"),
    "context": ("max_position_embeddings", "n_positions", "max_seq_len"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
}
_ASSUMED_CONTEXT = 8192  # of a model without positions


def read_any_config(path: Path, name: str) -> tuple[Shape, int]:
    """The nearest shape of ours, which is good for estimates only, and the model's context."""
    config = _text_config(path)
    refuse_drafter(config, name)
    if config.get("quantization_config"):
        raise UsageError(
            f"{name} is quantized. Train on its 16-bit weights: the drafter then serves the "
            "quantized model too."
        )
    if config.get("is_encoder_decoder") or config.get("is_causal") is False:
        raise UsageError(f"{name} is no causal language model, so nothing can draft for it.")
    width, layers = _number(config, "d_model"), _number(config, "n_layers")
    if not (width and layers and config.get("vocab_size")):
        raise UsageError(f"{path} gives no hidden size, number of layers or vocabulary.")
    heads, d_ff = _number(config, "n_heads") or 1, config.get("intermediate_size")
    shape = Shape(
        d_model=width,
        n_layers=layers,
        n_heads=heads,
        n_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or width // heads,
        d_ff=d_ff if isinstance(d_ff, int) else 4 * width,
        qk_norm=False,
        tie_embeddings=bool(config.get("tie_word_embeddings")),
        norm_eps=1e-6,
        rope_base=1e4,
        rope_scale=1.0,
    )
    return shape, _number(config, "context") or _ASSUMED_CONTEXT


def outline_of_config(path: Path, shape: Shape, tensors: Sequence[list[int]]) -> ParentOutline:
    """`tensors` are the weights' shapes. Without them, the parameters are an estimate."""
    config = _text_config(path)
    rows, ids = config["vocab_size"], config.get("eos_token_id")
    stop_ids = [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if id_ in range(rows)]
    active = estimate = shape.parameters(rows)
    if experts := _number(config, "experts"):
        per_width = 3 * shape.n_layers * shape.d_model
        expert = per_width * (config.get("moe_intermediate_size") or shape.d_ff)
        others = estimate - per_width * shape.d_ff
        estimate = others + experts * expert
        active = others + (config.get("num_experts_per_tok") or experts) * expert
    parameters = sum(map(math.prod, tensors)) or estimate
    return ParentOutline.of(
        shape,
        rows,
        model_type=config["model_type"],
        eos_id=stop_ids[0] if stop_ids else 0,
        parameters=parameters,
        active_parameters=min(active, parameters) if experts else parameters,
    )


def _text_config(path: Path) -> dict[str, Any]:
    """A model that also sees images keeps its language model's numbers in a table of their own."""
    try:
        config = dict(json.loads(path.read_bytes()))
        inner = {k: v for k, v in (config.get("text_config") or {}).items() if v is not None}
        return config | inner | {"model_type": config["model_type"]}
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is not a valid model config: {error!r}.") from None


def _number(config: dict[str, Any], ours: str) -> int:
    return next((config[key] for key in _NAMES[ours] if isinstance(config.get(key), int)), 0)
