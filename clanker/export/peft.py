"""A LoRA as `peft` and vLLM load it: the update alone, for a model's left-to-right mode."""

from pathlib import Path

from safetensors.numpy import load_file, save

from clanker.console.log import log
from clanker.errors import UsageError
from clanker.export.card import peft_card
from clanker.export.hf import check_folder_is_new, for_others, json_bytes, write_folder
from clanker.model_loading.files import CARD_FILE, ModelFiles
from clanker.model_loading.hf_config import CONFIG_FILE

_FACTORS = {"adapter_in": "lora_A", "adapter_out": "lora_B"}


def write_peft(model: ModelFiles, out: Path) -> None:
    _check(model)
    check_folder_is_new(out)
    made = model.provenance
    assert made is not None and made.parent is not None
    tensors, modules = {}, set()
    for path in model.adapter_files:
        for name, tensor in load_file(path).items():
            module, _, factor = name.rpartition(".")
            if factor in _FACTORS:
                tensors[f"base_model.model.{module}.{_FACTORS[factor]}.weight"] = tensor
                modules.add(module.rpartition(".")[2])
    parent = model.parent()
    is_stock = (parent.folder / CONFIG_FILE).exists() and bool(parent.weight_files)
    if not is_stock:
        log.warning(
            "peft cannot load %s itself. Export that too, and give the export as the base model.",
            parent.name,
        )
    # `peft` loads the base model from here, so a folder keeps its whole path.
    base = parent.name if parent.revision else str(parent.folder.absolute())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base if is_stock else None,
        "revision": parent.revision,
        "r": made.recipe.lora_rank,
        "lora_alpha": made.recipe.lora_rank,  # for a scale of 1
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules),
        "inference_mode": True,
    }
    files: dict[str, Path | bytes] = {
        "adapter_model.safetensors": save(tensors, {"format": "pt"}),
        CARD_FILE: peft_card(for_others(model)).encode(),
        "adapter_config.json": json_bytes(config),
    }
    write_folder(files, out)


def _check(model: ModelFiles) -> None:
    recipe = model.recipe
    if recipe is None or not recipe.lora_rank:
        reason = "it was not trained with --lora-rank"
        if recipe and recipe.trains_noisy_only:
            reason = "its adapter applies only to masked blocks, which peft cannot express"
    elif not model.has_lora:
        raise UsageError(f"The LoRA of {model.name} is merged already. Export its run instead.")
    elif not model.stage.kind.has_causal_mode:
        reason = "it attends both ways, which peft cannot make its parent do"
    else:
        return
    raise UsageError(f"{model.name} has no peft form, since {reason}. Export it as hf.")
