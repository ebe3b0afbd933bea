"""generation_config.json: a model's stop ids and sampling settings."""

import json
import math
from pathlib import Path

from clanker.errors import DamagedError
from clanker.model_loading.hf_config import CONFIG_FILE
from clanker.serialization.tables import Table

GENERATION_FILE = "generation_config.json"
_STOPS = "eos_token_id"
# Each setting's value at which it has no effect, and the largest that it may have.
_SAMPLING = {"temperature": (1, math.inf), "top_p": (1, 1), "top_k": (0, math.inf)}
_UNSUPPORTED = {
    "repetition_penalty": (1, math.inf),
    "min_p": (0, 1),
    "typical_p": (1, 1),
    "no_repeat_ngram_size": (0, math.inf),
}
_NOT_SETTINGS = ("bos_token_id", "pad_token_id", "mask_token_id", "transformers_version")


def read_generation(folder: Path) -> Table:
    """As in `transformers`, config.json stands in for a missing file."""
    has_own_file = (folder / GENERATION_FILE).exists()
    path = folder / (GENERATION_FILE if has_own_file else CONFIG_FILE)
    try:
        table = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{path} is not a valid JSON object: {error}.") from None
    wanted = table if has_own_file else (_STOPS, "do_sample", *_SAMPLING, *_UNSUPPORTED)
    kept = {
        key: value
        for key, value in table.items()
        if key in wanted and value is not None and key not in _NOT_SETTINGS and key[:1] != "_"
    }
    if not all(type(id_) is int for id_ in stop_ids_in(kept)):
        raise DamagedError(f"In {path}, {_STOPS} must be token ids, not {kept[_STOPS]!r}.")
    for key, (_, most) in (_SAMPLING | _UNSUPPORTED).items():
        value = kept.get(key, 0)
        is_off = key == "top_k" and value == -1  # as vLLM spells it
        if not is_off and (type(value) not in (int, float) or not 0 <= value <= most):
            raise DamagedError(f"In {path}, {key} cannot be {value!r}.")
    return kept


def stop_ids_in(generation: Table) -> list[int]:
    stops = generation.get(_STOPS, [])
    return stops if isinstance(stops, list) else [stops]


def sampling_in(generation: Table) -> Table:
    """By the names of our options. Where a model has some settings, the others have no effect."""
    if not generation.keys() & {"do_sample", *_SAMPLING}:
        return {}
    own = {key: generation.get(key, neutral) for key, (neutral, _) in _SAMPLING.items()}
    if generation.get("do_sample") is False or own["top_p"] == 0:
        own |= {"temperature": 0, "top_p": own["top_p"] or 1}
    if (top_k := int(own.pop("top_k"))) > 0:
        own["top_k"] = top_k
    return own


def unsupported_in(generation: Table) -> list[str]:
    """The settings that change a sample, and that our decoder does not have."""
    return [key for key, (off, _) in _UNSUPPORTED.items() if generation.get(key, off) != off]
