"""A causal model as stock `transformers` runs it, with no remote code. Drafters need that."""

from typing import Any

import torch

from clanker.errors import UsageError, import_extra, summary_of
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.hf_config import CONFIG_FILE, make_config
from clanker.model_loading.loading import base_tensors


def import_transformers() -> Any:
    transformers = import_extra("transformers", "draft", "A drafter")
    transformers.logging.disable_progress_bar()
    return transformers


def load_stock(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    """Frozen. The weights go to the host first, as maps of their files where the type allows."""
    transformers, files = import_transformers(), files.base()
    settings = {"dtype": dtype, "output_loading_info": True}
    try:
        if (files.folder / CONFIG_FILE).exists() and not files.has_lora:
            loader = transformers.AutoModelForCausalLM
            model, report = loader.from_pretrained(
                files.folder, trust_remote_code=False, **settings
            )
        else:
            config, weights = _of_checkpoint(files)
            loader = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            model, report = loader.from_pretrained(
                None, config=config, state_dict=weights, **settings
            )
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        raise UsageError(
            f"transformers {transformers.__version__} cannot load {files.name} as a causal model "
            f"without remote code ({summary_of(error)})."
        ) from None
    if report["missing_keys"]:
        raise UsageError(f"{files.name} lacks {min(report['missing_keys'])}.")
    return model.to(device).eval().requires_grad_(False)


def stop_ids_of_stock(model: Any) -> frozenset[int]:
    ids = model.generation_config.eos_token_id
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)


def _of_checkpoint(files: ModelFiles) -> tuple[Any, dict[str, torch.Tensor]]:
    rows, eot_id = files.vocabulary_rows(), files.load_tokenizer().eot_id
    ids = {"vocab_size": rows, "eos_token_id": eot_id, "bos_token_id": None}
    table = make_config(files.shape, True, files.context, None, ids)
    config = import_transformers().AutoConfig.for_model(**table)
    return config, dict(base_tensors(files, rows))
