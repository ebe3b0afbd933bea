"""A drafter as the engines have it: the config and the tensors of `MuseGlimmerAssistantModel`.

That is plain DFlash, under the one name that `transformers`, vLLM and SGLang all load. Only
`load_assistant` needs torch.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clanker.errors import DamagedError, UsageError, summary_of
from clanker.recipe.schema import Recipe
from clanker.serialization.tables import Table

if TYPE_CHECKING:
    import numpy as np
    import torch

    from clanker.model_loading.files import ModelFiles

MODEL_TYPE = "muse_glimmer_assistant"
FC, FEATURE_SCALE = "encoder.fc.weight", "feature_scale"
_ENGINE_NAMES = {"fc.weight": FC, "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_TRIAL_TOKENS = 4
GOING_ON = "To train it on with --recipe draft, name with --parent the model that it is to serve."


def is_drafter(config: Table) -> bool:
    return "dflash_config" in config or config.get("model_type") == MODEL_TYPE


def refuse_drafter(config: Table, name: str) -> None:
    if is_drafter(config):
        raise UsageError(f"{name} is a drafter, and no language model. {GOING_ON}")


def engine_name(name: str) -> str:
    """Of a tensor of a checkpoint, of an export, or of z-lab's `DFlashDraftModel`."""
    name = name.removeprefix("model.")
    return _ENGINE_NAMES.get(name, name)


def engine_config(files: "ModelFiles", block_len: int | None = None) -> Table:
    assert files.recipe is not None
    return drafter_config(files.recipe, files.context, block_len)


def drafter_config(recipe: Recipe, context: int, block_len: int | None = None) -> Table:
    """vLLM and SGLang read `dflash_config`, and `transformers` the same keys at the top."""
    shape, settings, stage = recipe.model, recipe.drafter, recipe.stages[-1]
    assert settings is not None
    drafting = {
        "block_size": block_len or stage.kind.block_len(stage),
        "mask_token_id": settings.mask_token_id,
        "target_layer_ids": list(settings.target_layers),
    }
    return {
        "architectures": ["MuseGlimmerAssistantModel"],
        "model_type": MODEL_TYPE,
        "hidden_size": shape.d_model,
        "intermediate_size": shape.d_ff,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.n_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
        "max_position_embeddings": context,
        "layer_types": ["full_attention"] * shape.n_layers,  # the default is sliding
        "vocab_size": settings.parent.vocab_size,  # each default is that of Muse's own parent
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        "num_target_layers": settings.parent.n_layers,
        **drafting,
        "dflash_config": {**drafting, "causal": False},
    }


def engine_tensors(paths: Iterable[Path]) -> dict[str, "np.ndarray"]:
    """From a checkpoint's or an export's fp32 files. The features' scale is folded into `fc`."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    tensors: dict[str, np.ndarray] = {}
    for path in paths:
        try:
            tensors |= {engine_name(name): tensor for name, tensor in load_file(path).items()}
        except (SafetensorError, TypeError) as error:
            raise DamagedError(f"{path} is not a drafter's fp32 weights: {error}.") from None
    if FEATURE_SCALE in tensors:
        tensors[FC] = tensors[FC] * tensors.pop(FEATURE_SCALE)
    return tensors


def load_assistant(
    files: "ModelFiles", device: "torch.device", dtype: "torch.dtype", block_len: int | None = None
) -> Any:
    """For `parent.generate(assistant_model=..., speculation_type="dflash")`."""
    import torch

    from clanker.model_loading.stock import import_transformers

    tensors = engine_tensors(files.adapter_files)
    weights = {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}
    transformers = import_transformers()
    model, report = transformers.MuseGlimmerAssistantModel.from_pretrained(
        None,
        config=transformers.AutoConfig.for_model(**engine_config(files, block_len)),
        state_dict=weights,
        dtype=dtype,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise DamagedError(f"{files.name} lacks {min(report['missing_keys'])}.")
    return model.to(device).eval().requires_grad_(False)


def transformers_objection(parent: Any) -> str | None:
    """Why stock `transformers` cannot use a drafter with this loaded parent. None if it can.

    It is tried for a few tokens, with a drafter of almost no weights, whose drafts are rejected.
    """
    import torch

    from clanker.model_loading.stock import import_transformers

    transformers, embedding = import_transformers(), parent.get_input_embeddings().weight
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=parent.config.get_text_config().hidden_size,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=8,
        layer_types=["full_attention"],
        block_size=_TRIAL_TOKENS,
        mask_token_id=0,
        target_layer_ids=[0],
    )
    with torch.random.fork_rng(devices=[]):
        assistant = transformers.MuseGlimmerAssistantModel(config).to(embedding).eval()
    ids = torch.arange(1, 1 + _TRIAL_TOKENS, device=embedding.device)[None]
    try:
        parent.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            assistant_model=assistant,
            speculation_type="dflash",
            do_sample=False,
            max_new_tokens=_TRIAL_TOKENS,
            eos_token_id=None,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return (
            f"version {transformers.__version__} fails to check drafts with "
            f"{type(parent).__name__} ({summary_of(error)})"
        )
    return None
