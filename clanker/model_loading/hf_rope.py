"""RoPE's part of config.json, in both directions. It is read as `transformers` 5 reads it."""

import math

from clanker.recipe.schema import Shape
from clanker.serialization.tables import Table

USUAL_YARN_TURNS = (32, 1)
_ORIGINAL = "original_max_position_embeddings"
_BANDS = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)


def usual_yarn_gain(factor: float, scale: float = 1.0) -> float:
    return 1 + 0.1 * scale * math.log(max(factor, 1))


def rope_of(config: Table) -> Table:
    """All its parameters. The older `rope_scaling` replaces `rope_parameters`, theta and all."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
        _ORIGINAL: config["max_position_embeddings"],
    }
    rope |= {key: value for key, value in given.items() if value is not None}
    rope[_ORIGINAL] = config.get(_ORIGINAL) or rope[_ORIGINAL]
    return rope


def rope_objection(rope: Table) -> str | None:
    if any(isinstance(value, dict) for value in rope.values()):
        return "its RoPE depends on the kind of layer"
    if rope["rope_type"] not in ("default", "llama3", "yarn"):
        return f"its RoPE is of type {rope['rope_type']}"
    if rope["partial_rotary_factor"] != 1:
        return "its RoPE is partial"
    if rope["rope_type"] == "yarn" and not rope.get("truncate", True):
        return "its YaRN has truncate off"
    return None


def rope_fields(rope: Table, context: int) -> Table:
    """Those of a `Shape`."""
    fields = {"rope_base": rope["rope_theta"], "rope_scale": 1.0}
    if rope["rope_type"] == "llama3":
        fields["rope_bands"] = [rope[key] for key in _BANDS]
    elif rope["rope_type"] == "yarn":
        factor = rope.get("factor", context / rope[_ORIGINAL])
        gain = usual_yarn_gain(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = usual_yarn_gain(factor, rope["mscale"])
            gain /= usual_yarn_gain(factor, rope["mscale_all_dim"])
        many, few = USUAL_YARN_TURNS
        turns = (rope.get("beta_fast") or many, rope.get("beta_slow") or few)
        fields["rope_yarn"] = [factor, rope[_ORIGINAL], *turns, rope.get("attention_factor", gain)]
    return fields


def rope_config(shape: Shape) -> Table:
    """In both spellings, since `transformers` 4 ignores `rope_parameters` without a word."""
    scaling: Table = {}
    if shape.rope_bands is not None:
        scaling = {"rope_type": "llama3", **dict(zip(_BANDS, shape.rope_bands, strict=True))}
    elif shape.rope_yarn is not None:
        factor, original_len, many, few, gain = shape.rope_yarn
        scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original_len}
        if (many, few) != USUAL_YARN_TURNS:
            scaling |= {"beta_fast": many, "beta_slow": few}
        if not math.isclose(gain, usual_yarn_gain(factor)):
            scaling["attention_factor"] = gain
    theta = {"rope_theta": shape.rope_theta}
    if not scaling:
        return {**theta, "rope_parameters": {"rope_type": "default", **theta}}
    scaling[_ORIGINAL] = int(scaling[_ORIGINAL])
    return {**theta, "rope_parameters": scaling | theta, "rope_scaling": scaling}
