"""A model for llama.cpp.

One with a causal mode is a stock model of its family, without its adapter. A bidirectional one is
for `llama-diffusion-cli`: with QK-norm it is written as `rnd1`, a mixture of experts of which it is
the only one, and without as `llada`, the Llama block, or `dream`, which is Qwen2's.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError, import_extra
from clanker.export.gguf_tokenizer import describe_tokenizer
from clanker.model import frequencies
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.hf_rope import USUAL_YARN_TURNS, usual_yarn_gain
from clanker.model_loading.loading import base_tensors
from clanker.recipe.schema import Shape
from clanker.serialization.manifest import PARTIAL_SUFFIX

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROTATE_NEIGHBOURS = ("llama", "llada", "smollm3")  # where we pair the two halves of a head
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
    if model.provenance is None:
        raise UsageError(f"{model.name} was not trained here. llama.cpp's own script converts it.")
    tokenizer = model.load_tokenizer()
    with gguf_file(out, _architecture(model)) as writer:
        describe_tokenizer(writer, model, tokenizer.vocab_size)
        writer.add_mask_token_id(tokenizer.mask_id)
        write_network(writer, model, _tensors(model, tokenizer))


@contextmanager
def gguf_file(out: Path, architecture: str) -> Iterator[Any]:
    """Yields a writer. The file exists only once it is whole."""
    gguf = import_extra("gguf", "gguf", "--format gguf")
    if out.exists():
        raise UsageError(f"{out} exists already. Give a new file.")
    partial = out.with_name(out.name + PARTIAL_SUFFIX)
    writer = gguf.GGUFWriter(partial, architecture)
    yield writer
    out.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)


def write_network(writer: Any, model: ModelFiles, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shape = model.shape
    describe_network(writer, model)
    for name, tensor in tensors:
        for new_name, converted in _convert(name, tensor, shape, writer.arch).items():
            writer.add_tensor(new_name, converted.contiguous().numpy())
    if shape.rope_bands:  # as what each rotation's speed is divided by
        rope = (shape.head_dim, shape.rope_theta)
        plain, scaled = (
            frequencies(*rope, b, torch.device("cpu")) for b in (None, shape.rope_bands)
        )
        writer.add_tensor("rope_freqs.weight", (plain / scaled).float().numpy())


def _architecture(model: ModelFiles) -> str:
    """Refuses a model that llama.cpp would compute otherwise."""
    shape, kind = model.shape, model.stage.kind
    architecture = kind.gguf_architectures.get(shape.model_type)
    has_plain_heads = shape.n_heads * shape.head_dim == shape.d_model
    yarn = shape.rope_yarn
    faults = {
        f"has no diffusion model of the family {shape.model_type}": architecture is None,
        "has no such head size for this family": (
            architecture in ("llada", "dream", "qwen2") and not has_plain_heads
        ),
        "has Llama 3's RoPE only for a causal Llama": shape.rope_bands and architecture != "llama",
        "leaves RoPE out of every fourth layer of a SmolLM3, and of no other": (
            architecture == "smollm3"
            and list(shape.layers_without_rope or ()) != list(range(3, shape.n_layers, 4))
        ),
        "reads no beta_fast, beta_slow or attention_factor of YaRN": yarn
        and (yarn[2:4] != USUAL_YARN_TURNS or not math.isclose(yarn[4], usual_yarn_gain(yarn[0]))),
    }
    for fault in filter(faults.get, faults):
        raise UsageError(f"llama.cpp {fault}, so this model has no GGUF. Export it as hf.")
    return str(architecture)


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


def describe_network(writer: Any, model: ModelFiles) -> None:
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
    if shape.rope_yarn is not None:
        writer.add_string(f"{writer.arch}.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(shape.rope_yarn[0])
        writer.add_rope_scaling_orig_ctx_len(int(shape.rope_yarn[1]))
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    if not model.stage.kind.has_causal_mode:
        writer.add_causal_attention(False)
        writer.add_diffusion_shift_logits(False)
    if writer.arch == "rnd1":
        writer.add_expert_count(1)
        writer.add_expert_used_count(1)
        writer.add_expert_feed_forward_length(shape.d_ff)


def gguf_name(name: str) -> str:
    *start, module, suffix = name.split(".")
    prefix = f"blk.{start[2]}." if "layers" in start else ""
    return f"{prefix}{_NAMES[module]}.{suffix}"


def _convert(name: str, tensor: Tensor, shape: Shape, architecture: str) -> dict[str, Tensor]:
    name = gguf_name(name)
    if architecture == "rnd1" and name.split(".")[-2] in ("ffn_gate", "ffn_up", "ffn_down"):
        router = {name.replace("ffn_up", "ffn_gate_inp"): torch.zeros(1, shape.d_model)}
        expert = {name.replace(".weight", "_exps.weight"): tensor[None]}
        return expert | (router if "ffn_up" in name else {})
    if architecture in _ROTATE_NEIGHBOURS and name.endswith(("attn_q.weight", "attn_k.weight")):
        halves = tensor.view(-1, 2, shape.head_dim // 2, shape.d_model)
        tensor = halves.transpose(1, 2).flatten(0, 2)
    return {name: tensor}
