"""A model for llama.cpp.

One with a causal mode is a stock `llama` or `qwen3`, without its adapter. A bidirectional one is
for `llama-diffusion-cli`: with QK-norm it is written as `rnd1`, a mixture of experts of which it is
the only one, and without as `llada`, the Llama block.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from clanker.data.chat_format import ChatFormat
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError, import_extra
from clanker.model import frequencies
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.loading import base_tensors
from clanker.recipe.schema import Shape
from clanker.serialization.manifest import PARTIAL_SUFFIX

# The programs wrap every prompt in a chat template, by default ChatML. This one adds nothing.
_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def write_gguf(model: ModelFiles, out: Path) -> None:
    gguf, shape = import_extra("gguf", "gguf", "--format gguf"), model.shape
    if out.exists():
        raise UsageError(f"{out} exists already. Give a new file.")
    if model.provenance is None:
        raise UsageError(f"{model.name} was not trained here. llama.cpp's own script converts it.")
    tokenizer, is_causal = model.load_tokenizer(), model.stage.kind.has_causal_mode
    plain_heads = shape.qk_norm or shape.n_heads * shape.head_dim == shape.d_model
    if not is_causal and (shape.rope_bands or not plain_heads):
        raise UsageError("llama.cpp's diffusion models do not support this RoPE or head size.")
    architecture = model.stage.kind.gguf_architectures[shape.qk_norm]
    partial = out.with_name(out.name + PARTIAL_SUFFIX)
    writer = gguf.GGUFWriter(partial, architecture)
    _describe_network(writer, model, architecture)
    _describe_tokenizer(writer, model, tokenizer, gguf.TokenType)
    for name, tensor in _tensors(model, tokenizer):
        for gguf_name, converted in _convert(name, tensor, shape, architecture).items():
            writer.add_tensor(gguf_name, converted.contiguous().numpy())
    if shape.rope_bands:  # as what each rotation's speed is divided by
        rope = (shape.head_dim, shape.rope_theta)
        plain, scaled = (
            frequencies(*rope, b, torch.device("cpu")) for b in (None, shape.rope_bands)
        )
        writer.add_tensor("rope_freqs.weight", (plain / scaled).float().numpy())
    out.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)


def _tensors(model: ModelFiles, tokenizer: Tokenizer) -> Iterator[tuple[str, Tensor]]:
    """llama.cpp does not rule the mask token out, and training never lowers its logit.

    So the head gives it the mean logit. Diffusion also reads that token, so there a tied head is
    written as a tensor of its own.
    """
    is_tied = model.shape.tie_embeddings
    for name, stored in base_tensors(model, tokenizer.vocab_size):
        tensor = stored.to(torch.float32, copy=True)
        if name != (_EMBEDDING if is_tied else _HEAD):
            yield name, tensor
            continue
        head = tensor.clone()
        head[tokenizer.mask_id] = head.mean(dim=0)
        if is_tied and not model.stage.kind.has_causal_mode:
            yield from ((_EMBEDDING, tensor), (_HEAD, head))
        else:
            yield name, head


def _describe_network(writer: Any, model: ModelFiles, architecture: str) -> None:
    shape = model.shape
    writer.add_context_length(model.context)
    writer.add_embedding_length(shape.d_model)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.d_ff)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    if not model.stage.kind.has_causal_mode:
        writer.add_causal_attention(False)
        writer.add_diffusion_shift_logits(False)
    if architecture == "rnd1":
        writer.add_expert_count(1)
        writer.add_expert_used_count(1)
        writer.add_expert_feed_forward_length(shape.d_ff)


def _describe_tokenizer(writer: Any, model: ModelFiles, tokenizer: Tokenizer, kinds: Any) -> None:
    # Through the library, since older files leave their model's type out.
    table = json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())
    splitter = _splitter_name(table)
    tokens = {id_: token for token, id_ in table["model"]["vocab"].items()}
    types = dict.fromkeys(tokens, kinds.NORMAL)
    for added in table["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    ids, merges = range(tokenizer.vocab_size), table["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([tokens.get(id_, f"[PAD{id_}]") for id_ in ids])
    writer.add_token_types([types.get(id_, kinds.UNUSED) for id_ in ids])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    chat = ChatFormat.beside(model.tokenizer_file)
    id_of = {token: id_ for id_, token in tokens.items()}
    writer.add_bos_token_id(id_of.get(chat and chat.bos_token, tokenizer.eot_id))
    writer.add_eos_token_id(id_of.get(chat and chat.eos_token, tokenizer.eot_id))
    writer.add_mask_token_id(tokenizer.mask_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat.template if chat else _NO_TEMPLATE)


def _splitter_name(table: dict[str, Any]) -> str:
    """llama.cpp knows pre-tokenizers by name only."""
    whole = table.get("pre_tokenizer") or {}
    steps = whole.get("pretokenizers", [whole])
    kinds = [step.get("type") for step in steps]
    if table["model"]["type"] == "BPE" and not steps[-1].get("add_prefix_space"):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"]:
            return "smollm"
        if kinds == ["Split", "ByteLevel"]:
            pattern = steps[0]["pattern"].get("Regex", "")
            for digits, name in ((r"|\p{N}|", "qwen2"), (r"|\p{N}{1,3}|", "llama-bpe")):
                if digits in pattern:
                    return name
    raise UsageError(
        f"This model's tokenizer is a {table['model']['type']} that splits text by "
        f"{' and '.join(map(str, kinds))}. The GGUF export needs a byte-level BPE like GPT-2's."
    )


def _convert(name: str, tensor: Tensor, shape: Shape, architecture: str) -> dict[str, Tensor]:
    parts = name.split(".")
    kind, prefix = _NAMES[parts[-2]], f"blk.{parts[2]}." if parts[1] == "layers" else ""
    if architecture == "rnd1" and kind in ("ffn_gate", "ffn_up", "ffn_down"):
        router = {f"{prefix}ffn_gate_inp.weight": torch.zeros(1, shape.d_model)}
        return {f"{prefix}{kind}_exps.weight": tensor[None]} | (router if kind == "ffn_up" else {})
    if not shape.qk_norm and kind in ("attn_q", "attn_k"):  # it rotates neighbours, not halves
        tensor = (
            tensor.view(-1, 2, shape.head_dim // 2, shape.d_model).transpose(1, 2).flatten(0, 2)
        )
    return {f"{prefix}{kind}.weight": tensor}
