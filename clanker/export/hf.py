"""A model as stock `transformers` loads it. The weights are the checkpoint's own files.

A converted model is its parent's own files, with the adapter beside them where `transformers` does
not look. A LoRA is merged into its parent's weights.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from clanker.data.chat_format import CHAT_FILE, ChatFormat
from clanker.data.folder import TOKENIZER_FILE
from clanker.errors import UsageError
from clanker.export.card import drafter_card, model_card
from clanker.model_loading.dflash import engine_config, engine_tensors
from clanker.model_loading.files import (
    CARD_FILE,
    INDEX_FILE,
    ModelFiles,
    tensor_shapes,
    vocabulary_sha256,
)
from clanker.model_loading.generation_config import stop_ids_in
from clanker.model_loading.hf_config import CONFIG_FILE, make_config, provenance_table
from clanker.model_loading.provenance import Provenance
from clanker.prep.specs import is_local
from clanker.serialization.manifest import write_file
from clanker.serialization.tables import Table

if TYPE_CHECKING:
    from clanker.data.tokenizer import Tokenizer


def hf_files(model: ModelFiles, *, with_parent: bool = False) -> dict[str, Path | bytes]:
    """Each file's name, and its content or the file that has it. config.json comes last."""
    if model.provenance is None:
        raise UsageError(f"{model.name} was not trained here, and is in that format already.")
    tokenizer, chat = model.load_tokenizer(), ChatFormat.beside(model.tokenizer_file)
    if model.is_drafter:
        return _drafter_files(model, tokenizer, chat)
    base = model.base() if with_parent else model
    vocab_size = base.vocabulary_rows() if base.weight_files else tokenizer.vocab_size
    # A parent's tokenizer stays without the tokens that its table has no rows for.
    has_our_tokens = vocab_size >= tokenizer.vocab_size
    tokenizer_config, ids = _special_tokens(tokenizer, chat, model.start_id(), has_our_tokens)
    provenance = _for_others(model.provenance, tokenizer)
    exported = replace(model, provenance=provenance, weight_files=base.weight_files)
    is_causal = model.stage.kind.has_causal_mode

    files = _weight_files(base)
    files |= {f"adapter-{n:05d}.safetensors": path for n, path in enumerate(model.adapter_files)}
    files[TOKENIZER_FILE] = (model if has_our_tokens else base).tokenizer_file
    files["tokenizer_config.json"] = json_bytes(tokenizer_config)
    if chat is not None:
        files |= {"chat_template.jinja": chat.template.encode(), CHAT_FILE: chat.to_bytes()}
    if is_causal:
        from clanker.data.chat_encoder import stop_ids_of  # a laptop lacks its libraries

        stop_ids = stop_ids_of(chat, tokenizer)
        own = model.generation()
        stop_ids = stop_ids.union(stop_ids_in(own))
        generation = {
            **own,
            **ids,
            "eos_token_id": sorted(stop_ids),
            "pad_token_id": tokenizer.eot_id,
        }
        if generation.pop("mask_token_id", None) is not None:  # training never lowers its logit
            generation["suppress_tokens"] = [tokenizer.mask_id]
        files["generation_config.json"] = json_bytes(generation)
    files[CARD_FILE] = model_card(
        exported, tokenizer.vocab_size, has_chat=chat is not None
    ).encode()
    ids["vocab_size"] = vocab_size
    files[CONFIG_FILE] = json_bytes(
        make_config(model.shape, is_causal, model.context, provenance, ids)
    )
    return files


def _drafter_files(
    model: ModelFiles, tokenizer: "Tokenizer", chat: ChatFormat | None
) -> dict[str, Path | bytes]:
    """Engines use the parent's tokenizer. This one is for our own commands, and for a GGUF."""
    from safetensors.numpy import save

    assert model.provenance is not None
    provenance = _for_others(model.provenance, tokenizer)
    return {
        "model.safetensors": save(engine_tensors(model.adapter_files), {"format": "pt"}),
        TOKENIZER_FILE: model.tokenizer_file,
        **({CHAT_FILE: chat.to_bytes()} if chat else {}),
        CARD_FILE: drafter_card(replace(model, provenance=provenance, parent_place=None)).encode(),
        CONFIG_FILE: json_bytes(engine_config(model) | provenance_table(provenance)),
    }


def _weight_files(model: ModelFiles) -> dict[str, Path | bytes]:
    if (count := len(model.weight_files)) <= 1:
        return {"model.safetensors": model.weight_files[0]} if count else {}
    numbered = enumerate(model.weight_files, start=1)
    weights = {f"model-{n:05d}-of-{count:05d}.safetensors": path for n, path in numbered}
    places = {key: name for name, path in weights.items() for key in tensor_shapes(path)}
    size = {"total_size": sum(path.stat().st_size for path in model.weight_files)}
    return {**weights, INDEX_FILE: json_bytes({"metadata": size, "weight_map": places})}


def _special_tokens(
    tokenizer: "Tokenizer", chat: ChatFormat | None, start_id: int | None, has_mask: bool
) -> tuple[Table, Table]:
    """tokenizer_config.json, and the ids for config.json."""
    eot = tokenizer.decode([tokenizer.eot_id])
    named = {"eos_token": eot, "pad_token": eot}
    if chat is not None:
        own = {"eos_token": chat.eos_token, "bos_token": chat.bos_token, **chat.other_tokens}
        named |= {name: token for name, token in own.items() if token}
    if start_id is not None:
        named["bos_token"] = tokenizer.decode([start_id])
    if has_mask:
        named["mask_token"] = tokenizer.decode([tokenizer.mask_id])
    id_of = {tokenizer.decode([id_]): id_ for id_ in tokenizer.added_tokens}
    kinds = ("bos_token", "eos_token", "mask_token")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **named,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    ids = {f"{kind}_id": id_of.get(named.get(kind, "")) for kind in kinds}
    return config, {**ids, "pad_token_id": None}


def write_hf(model: ModelFiles, out: Path) -> None:
    check_folder_is_new(out)
    if model.provenance is None or model.is_drafter or not model.base().has_lora:
        write_folder(hf_files(model, with_parent=True), out)
        return
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        files = hf_files(_merged_in(model, Path(scratch)), with_parent=True)
        for name, source in list(files.items()):
            if isinstance(source, Path) and source.parent == Path(scratch):
                source.replace(out / name)
                del files[name]
    write_folder(files, out)


def _merged_in(model: ModelFiles, folder: Path) -> ModelFiles:
    """The same model, with weight files in that folder. In bf16, a small update would be lost."""
    from clanker.model_loading.loading import base_tensors
    from clanker.run_folder.tensors import write_tensors

    tensors = base_tensors(model, model.load_tokenizer().vocab_size)
    names = write_tensors(folder, "model", ((name, each.float()) for name, each in tensors))
    adapter = () if model.has_lora else model.adapter_files
    return replace(model, weight_files=tuple(folder / n for n in names), adapter_files=adapter)


def check_folder_is_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists already. Give a new or empty folder.")


def write_folder(files: Mapping[str, Path | bytes], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, source in files.items():
        if isinstance(source, bytes):
            write_file(out / name, source)
        else:  # never a link: an edit of the export must not reach the checkpoint
            shutil.copyfile(source, out / name)


def for_others(model: ModelFiles) -> ModelFiles:
    assert model.provenance is not None
    return replace(model, provenance=_for_others(model.provenance, model.load_tokenizer()))


def _for_others(provenance: Provenance, tokenizer: "Tokenizer") -> Provenance:
    """An export is for other people, who need not learn the layout of the user's disk."""

    def short(name: str | None) -> str | None:
        return Path(name).name if name and is_local(name) and Path(name).is_absolute() else name

    data = provenance.recipe.data
    data = replace(
        data,
        source=tuple(short(spec) or spec for spec in data.source or ()),
        val_source=short(data.val_source),
        tokenizer=short(data.tokenizer),
    )
    drafter = provenance.recipe.drafter
    drafter = drafter and replace(drafter, init_from=short(drafter.init_from))
    return replace(
        provenance,
        recipe=replace(provenance.recipe, data=data, drafter=drafter),
        init_from=short(provenance.init_from),
        vocabulary_sha256=vocabulary_sha256(tokenizer),
    )


def json_bytes(table: object) -> bytes:
    return json.dumps(table, indent=1).encode() + b"\n"
