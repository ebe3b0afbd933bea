"""Micro parents of architectures that our own network lacks, and prompts for them."""

import json

from tests.support.models import make_parent

LAYERS = {"num_hidden_layers": 4}
ARCHITECTURES = {
    "llama": {},
    "gemma3_text": {"head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "qwen3_5_text": {  # three of its four layers are recurrent
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
OTHER_LAYOUTS = {
    "gpt2": "llama",
    "mamba": "llama",
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
}
# A parent that follows its last token most, as real ones do, so that a few steps can learn it.
LEARNING = {"initializer_range": 0.02, "tie_word_embeddings": False}
DRAFT = ["--recipe", "draft", "--size", "tiny", "--seq-len", 64, "--answer-tokens", 16]
DRAFT += ["--batch", 4, "--set", "drafter.answer_batch=16", "--val-every", 0, "--device", "cpu"]
DRAFT += ["--precision", "fp32"]


def make_stock_parent(folder, data, kind="llama", **settings):
    return make_parent(folder, data, kind, **LAYERS | ARCHITECTURES[kind] | settings)


def make_parent_of_another_layout(folder, data, kind):
    """GPT-2 and Mamba name everything otherwise, and the others also see images."""
    import transformers

    text = make_stock_parent(folder, data, OTHER_LAYOUTS[kind]).config.to_dict()
    loader, ids = transformers.AutoModelForCausalLM, {"vocab_size": 299, "eos_token_id": 298}
    vision = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "depth": 1}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_heads": 2, "image_size": 32}
    settings = {
        "gpt2": {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 128, **ids},
        "mamba": {"hidden_size": 32, "num_hidden_layers": 4, **ids},
    }.get(kind)
    config = transformers.AutoConfig.for_model(
        kind, **settings or {"text_config": text, "vision_config": vision}
    )
    whole = loader if settings else transformers.AutoModelForImageTextToText
    whole.from_config(config).save_pretrained(folder)
    return loader.from_pretrained(folder).eval()


def write_prompts(path, count=64):
    words = ["the cat", "a dog sees", "one bird", "the fox sees a", "two"]
    lines = (json.dumps({"prompt": f"{words[n % 5]} {n} {words[n % 3]}"}) for n in range(count))
    path.write_text("\n".join(lines))
    return path
