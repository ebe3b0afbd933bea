"""config.json, as `transformers` has it for Qwen3 and Llama, in both directions."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clanker.errors import DamagedError, UsageError
from clanker.recipe.schema import Recipe, Shape, Stage
from clanker.run_folder.measured_speed import Speed
from clanker.run_folder.records import Parent
from clanker.serialization.tables import Table, from_table, to_table

CONFIG_FILE = "config.json"
EXPORT_FORMAT = 1
_FIELDS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "d_ff": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_BANDS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_UNSUPPORTED = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")


@dataclass(frozen=True)
class Provenance:
    """Where a model of ours came from. An export keeps it in its config."""

    name: str
    recipe: Recipe
    step: int
    tokens: int
    progress: float
    weights_sha256: str
    init_from: str | None = None
    val_nelbo: float | None = None
    val_bits_per_byte: float | None = None
    reach: int | None = None
    parent: Parent | None = None
    vocabulary_sha256: str | None = None
    start_id: int | None = None
    speed: Speed | None = None


def make_config(
    shape: Shape, is_causal: bool, context: int, provenance: Provenance | None, ids: Table
) -> Table:
    rope: Table = {"rope_type": "default", "rope_theta": shape.rope_theta}
    if shape.rope_bands is not None:
        rope |= {"rope_type": "llama3", **dict(zip(_BANDS, shape.rope_bands, strict=True))}
        rope[_BANDS[-1]] = int(rope[_BANDS[-1]])
    config = {
        "architectures": ["Qwen3ForCausalLM" if shape.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "is_causal": is_causal,
        **{theirs: getattr(shape, ours) for ours, theirs in _FIELDS.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "rope_theta": shape.rope_theta,
        "rope_parameters": rope,
        "max_position_embeddings": context,
        "use_cache": is_causal,
        "dtype": "float32",
        **ids,
    }
    if provenance is not None:
        config["clanker"] = {"format": EXPORT_FORMAT, **to_table(provenance)}
    return config


def read_config(path: Path, name: str) -> tuple[Shape, Stage, int, Provenance | None]:
    try:
        config = dict(json.loads(path.read_bytes()))
        shape = _shape(config, name)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is not a valid model config: {error!r}.") from None
    provenance = None
    if isinstance(ours := config.get("clanker"), dict):
        if ours.pop("format", 0) > EXPORT_FORMAT:
            raise UsageError(f"{name} was exported by a newer clanker. Upgrade clanker.")
        provenance = from_table(Provenance, ours, str(path))
        trained = provenance.recipe.model
        if math.isclose(trained.rope_theta, shape.rope_theta):
            shape = replace(shape, rope_base=trained.rope_base, rope_scale=trained.rope_scale)
    is_causal = config.get("is_causal", True)
    stage = Stage(1.0, "causal" if is_causal else "diffusion")
    if provenance is not None:
        trained_in = provenance.recipe.stage_before(provenance.progress)
        stage = trained_in if trained_in.kind.has_causal_mode == is_causal else stage
    return shape, stage, int(config.get("max_position_embeddings", 2048)), provenance


def _shape(config: dict[str, Any], name: str) -> Shape:
    kind = config.get("model_type")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if objection := _objection(config, rope, rope_type):
        raise UsageError(
            f"{name} cannot be used: {objection}. Only plain Llama and Qwen3 models are supported."
        )
    heads = config["num_attention_heads"]
    implied = {
        "num_key_value_heads": heads,
        "head_dim": 128 if kind == "qwen3" else config["hidden_size"] // heads,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
    }
    known = implied | {key: value for key, value in config.items() if value is not None}
    table = {
        **{ours: known[theirs] for ours, theirs in _FIELDS.items()},
        "qk_norm": kind == "qwen3",
        "rope_base": rope.get("rope_theta") or known.get("rope_theta", 1e4),
        "rope_scale": 1.0,
        "rope_bands": [rope[key] for key in _BANDS] if rope_type == "llama3" else None,
    }
    return from_table(Shape, table, f"The config of {name}")


def _objection(config: dict[str, Any], rope: dict[str, Any], rope_type: str) -> str | None:
    if (kind := config.get("model_type")) not in ("llama", "qwen3"):
        return f"its architecture is {kind}"
    for key in filter(config.get, _UNSUPPORTED):
        return f"it has {key}"
    if rope_type not in ("default", "llama3"):
        return f"its RoPE is of type {rope_type}"
    if (activation := config.get("hidden_act", "silu")) != "silu":
        return f"its activation is {activation}"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        return "its RoPE is partial"
    return None
