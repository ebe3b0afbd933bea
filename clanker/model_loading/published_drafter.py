"""A drafter that a new run goes on from: one of ours, or anyone's in DFlash's plain form."""

import json
from dataclasses import dataclass
from pathlib import Path

from clanker.data.chat_format import CHAT_FILE, ChatFormat
from clanker.data.folder import TOKENIZER_FILE
from clanker.data.template_arguments import as_flags
from clanker.errors import DamagedError, UsageError
from clanker.hub_client.downloads import download_model
from clanker.model_loading.dflash import FC, FEATURE_SCALE, engine_config, engine_name, is_drafter
from clanker.model_loading.files import open_model, pin_model_name, tensor_shapes
from clanker.model_loading.hf_config import CONFIG_FILE, SHAPE_KEYS
from clanker.recipe.drafter import PublishedTable
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import asks_for_drafter
from clanker.run_folder.lookup import find_path, is_hub_id
from clanker.serialization.tables import Table

_PLAIN_TENSORS = ("encoder", "norm", "layers", FEATURE_SCALE)
_PLAIN_PARTS = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
_SHAPE = {ours: theirs for ours, theirs in SHAPE_KEYS.items() if ours != "tie_embeddings"}
_LR_SCALE = 0.3  # of a drafter's from scratch, so that the first steps do not undo what it knows


@dataclass(frozen=True)
class PublishedDrafter:
    name: str
    folder: Path
    config: Table
    weight_files: tuple[Path, ...]

    def table(self) -> PublishedTable:
        config = self.config | (self.config.get("dflash_config") or {})
        rope = config.get("rope_parameters") or config
        try:
            shape = {ours: config[theirs] for ours, theirs in _SHAPE.items()}
            fields: Table = {
                "model": shape | {"rope_base": float(rope["rope_theta"])},
                "optimizer": {"lr_scale": _LR_SCALE},
                "drafter": {
                    "init_from": pin_model_name(self.name),
                    "target_layers": config["target_layer_ids"],
                    "mask_token_id": config["mask_token_id"],
                },
            }
            if (chat := ChatFormat.beside(self.folder / TOKENIZER_FILE)) and chat.arguments:
                fields["data"] = {"template_arg": list(as_flags(chat.arguments))}
            made_for = config.get("num_target_layers"), config.get("vocab_size")
            return PublishedTable(fields, config["block_size"], *made_for)
        except KeyError as error:
            raise DamagedError(f"The config of {self.name} lacks {error}.") from None


def published_table(options: RecipeOptions) -> PublishedTable | None:
    is_asked = options.parent and options.init_from and asks_for_drafter(options)
    return open_drafter(str(options.init_from)).table() if is_asked else None


def open_drafter(name: str) -> PublishedDrafter:
    """Refuses one that our network would compute otherwise."""
    folder = find_path(name)
    if is_hub_id(name):
        folder = Path(download_model(name, [CONFIG_FILE, CHAT_FILE, "model*.safetensors"]))
    if not (folder / CONFIG_FILE).exists():
        ours = open_model(name)
        if not (ours.recipe and ours.recipe.drafter):
            raise _no_drafter(name)
        return PublishedDrafter(name, ours.folder, engine_config(ours), ours.adapter_files)
    try:
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedError(f"{folder / CONFIG_FILE} is not a valid config: {error}.") from None
    if not is_drafter(config):
        raise _no_drafter(name)
    files = tuple(sorted(folder.glob("model*.safetensors")))
    tensors = [engine_name(tensor) for path in files for tensor in tensor_shapes(path)]
    if FC not in tensors:
        raise DamagedError(f"{name} lacks a drafter's weights, in model.safetensors.")
    if objection := _objection(config, tensors):
        raise UsageError(f"{name} is not plain DFlash, so it cannot be trained on: {objection}.")
    return PublishedDrafter(name, folder, config, files)


def _no_drafter(name: str) -> UsageError:
    return UsageError(f"With --parent, --init-from must name a drafter, and {name} is none.")


def _objection(config: Table, tensors: list[str]) -> str | None:
    for name in tensors:
        first, *rest = name.split(".")
        is_known = first in _PLAIN_TENSORS and (first != "layers" or rest[1] in _PLAIN_PARTS)
        if not is_known or name.endswith("bias"):
            return f"it has the tensor {name}"
    own = config.get("dflash_config") or {}
    if "sliding_attention" in (config.get("layer_types") or ()) or own.get("use_swa"):
        return "it has a sliding window"
    if own.get("causal"):
        return "its blocks are causal"
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return None if rope.get("rope_type", "default") == "default" else "its RoPE is scaled"
