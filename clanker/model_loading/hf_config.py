"""config.json, as `transformers` has it for the families that our network expresses, both ways."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from clanker.errors import DamagedError, UsageError
from clanker.model_loading.dflash import refuse_drafter
from clanker.model_loading.hf_rope import rope_config, rope_fields, rope_objection, rope_of
from clanker.model_loading.provenance import Provenance
from clanker.recipe.schema import Shape, Stage
from clanker.serialization.tables import Table, from_table, to_table

CONFIG_FILE = "config.json"
EXPORT_FORMAT = 1
SHAPE_KEYS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "d_ff": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_CLASSES = {"llama": "Llama", "qwen3": "Qwen3", "qwen2": "Qwen2", "mistral": "Mistral"}
_CLASSES["smollm3"] = "SmolLM3"
# What `transformers` assumes where a config is silent.
_IMPLIED = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_IMPLIED_BY_TYPE: dict[str, Table] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32_768, "head_dim": 128},
    "qwen2": {"max_position_embeddings": 32_768},
    "mistral": {"max_position_embeddings": 131_072, "sliding_window": 4096},
    "smollm3": {"max_position_embeddings": 32_768, "tie_word_embeddings": True, "rope_theta": 2e6},
}
_UNSUPPORTED = ("use_sliding_window", "quantization_config", "per_layer_config")
_BIASES = ("attention_bias", "mlp_bias")
_UNSUPPORTED_BY_TYPE = {"qwen2": (), "mistral": ("sliding_window",), "qwen3": _BIASES[:1]}
_ADVICE = (
    "Llama, Qwen2, Qwen3, SmolLM3 and Mistral without a window are supported, such as "
    "Qwen/Qwen3-1.7B, HuggingFaceTB/SmolLM2-1.7B-Instruct and Qwen/Qwen2.5-1.5B-Instruct. "
    "--recipe draft takes any causal model."
)


def make_config(
    shape: Shape, is_causal: bool, context: int, provenance: Provenance | None, ids: Table
) -> Table:
    config = {
        "architectures": [f"{_CLASSES[shape.model_type]}ForCausalLM"],
        "model_type": shape.model_type,
        "is_causal": is_causal,
        **{theirs: getattr(shape, ours) for ours, theirs in SHAPE_KEYS.items()},
        "hidden_act": "silu",
        **({} if shape.qkv_bias else {"attention_bias": False}),
        **rope_config(shape),
        "max_position_embeddings": context,
        "use_cache": is_causal,
        "dtype": "float32",
        **ids,
    }
    if shape.family == "mistral":
        config["sliding_window"] = None
    elif shape.family == "smollm3":  # despite its name, 1 marks a layer with RoPE
        without = shape.layers_without_rope or ()
        config["no_rope_layers"] = [int(layer not in without) for layer in range(shape.n_layers)]
    if provenance is not None:
        config |= provenance_table(provenance)
    return config


def provenance_table(provenance: Provenance) -> Table:
    return {"clanker": {"format": EXPORT_FORMAT, **to_table(provenance)}}


def read_config(path: Path, name: str) -> tuple[Shape, Stage, int, Provenance | None]:
    try:
        config = dict(json.loads(path.read_bytes()))
        provenance = _provenance(config, path, name)
        if provenance is not None and (recipe := provenance.recipe).drafter:
            return recipe.model, recipe.stages[-1], config["max_position_embeddings"], provenance
        refuse_drafter(config, name)
        implied = _IMPLIED | _IMPLIED_BY_TYPE.get(str(config.get("model_type")), {})
        config = implied | {k: v for k, v in config.items() if v is not None or "window" in k}
        shape, context = _shape(config, name), int(config["max_position_embeddings"])
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise DamagedError(f"{path} is not a valid model config: {error!r}.") from None
    is_causal = config.get("is_causal", True)
    stage = Stage(1.0, "causal" if is_causal else "diffusion")
    if provenance is not None:
        trained = provenance.recipe.model
        if math.isclose(trained.rope_theta, shape.rope_theta):
            shape = replace(shape, rope_base=trained.rope_base, rope_scale=trained.rope_scale)
        trained_in = provenance.recipe.stage_before(provenance.progress)
        stage = trained_in if trained_in.kind.has_causal_mode == is_causal else stage
    return shape, stage, context, provenance


def _provenance(config: Table, path: Path, name: str) -> Provenance | None:
    if not isinstance(ours := config.get("clanker"), dict):
        return None
    if ours.pop("format", 0) > EXPORT_FORMAT:
        raise UsageError(f"{name} was exported by a newer clanker. Upgrade clanker.")
    return from_table(Provenance, ours, str(path))


def _shape(config: dict[str, Any], name: str) -> Shape:
    if objection := _objection(config):
        raise UsageError(f"{name} cannot be used: {objection}. {_ADVICE}")
    kind, heads = config["model_type"], config["num_attention_heads"]
    known = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads} | config
    table = {
        **{ours: known[theirs] for ours, theirs in SHAPE_KEYS.items()},
        "qk_norm": kind == "qwen3",
        "family": None if kind in ("llama", "qwen3") else kind,
        **rope_fields(rope_of(config), config["max_position_embeddings"]),
    }
    if kind == "smollm3":
        layers, interval = range(table["n_layers"]), config.get("no_rope_layer_interval", 4)
        has_rope = config.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]
        if len(has_rope) < len(layers):
            raise ValueError("no_rope_layers is shorter than the layers")
        table["layers_without_rope"] = [layer for layer in layers if not has_rope[layer]] or None
    shape = from_table(Shape, table, f"The config of {name}")
    if min(shape.rope_bands or shape.rope_yarn or [1]) <= 0:
        raise ValueError("RoPE's scaling must have only values above 0")
    return shape


def _objection(config: dict[str, Any]) -> str | None:
    if (kind := config.get("model_type")) not in _CLASSES:
        return f"its architecture is {kind}"
    for key in filter(config.get, (*_UNSUPPORTED, *_UNSUPPORTED_BY_TYPE.get(kind, _BIASES))):
        return f"it has {key}"
    for layer_type in set(config.get("layer_types") or ()) - {"full_attention"}:
        return f"it has layers of {layer_type}"
    if (activation := config.get("hidden_act", "silu")) != "silu":
        return f"its activation is {activation}"
    return rope_objection(rope_of(config))
