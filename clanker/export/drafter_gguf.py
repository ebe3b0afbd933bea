"""A drafter for llama.cpp, as the architecture `dflash`. Embedding and head are the parent's."""

from pathlib import Path

from clanker.console.log import log
from clanker.export.engines import engine_warning
from clanker.export.gguf import describe_network, gguf_file, gguf_name
from clanker.export.gguf_tokenizer import describe_tokenizer
from clanker.model_loading.dflash import FC, engine_tensors
from clanker.model_loading.files import ModelFiles

_OWN_NAMES = {FC: "fc.weight", "encoder.output_norm_enc.weight": "enc.output_norm.weight"}


def write_drafter_gguf(model: ModelFiles, out: Path) -> None:
    """Its blocks are in fp16. `fc` is not, since it reads a residual stream that may overflow."""
    assert model.recipe is not None and model.recipe.drafter is not None
    settings = model.recipe.drafter
    if warning := engine_warning(settings.parent.model_type):
        log.warning("%s", warning)
    with gguf_file(out, "dflash") as writer:
        describe_network(writer, model)
        writer.add_uint32("dflash.block_size", model.stage.kind.block_len(model.stage))
        writer.add_array("dflash.target_layers", [layer + 1 for layer in settings.target_layers])
        describe_tokenizer(writer, model, settings.parent.vocab_size)
        writer.add_mask_token_id(settings.mask_token_id)
        for name, tensor in engine_tensors(model.adapter_files).items():
            stored = tensor.astype("float16") if tensor.ndim == 2 and name != FC else tensor
            writer.add_tensor(_OWN_NAMES.get(name) or gguf_name(f"model.{name}"), stored)
