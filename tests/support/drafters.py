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
# A parent that follows its last token most, as real ones do, so that a few steps can learn it.
LEARNING = {"initializer_range": 0.02, "tie_word_embeddings": False}
DRAFT = ["--recipe", "draft", "--size", "tiny", "--seq-len", 64, "--answer-tokens", 16]
DRAFT += ["--batch", 4, "--set", "drafter.answer_batch=16", "--val-every", 0, "--device", "cpu"]
DRAFT += ["--precision", "fp32"]


def make_stock_parent(folder, data, kind="llama", **settings):
    return make_parent(folder, data, kind, **LAYERS | ARCHITECTURES[kind] | settings)


def write_prompts(path, count=64):
    words = ["the cat", "a dog sees", "one bird", "the fox sees a", "two"]
    lines = (json.dumps({"prompt": f"{words[n % 5]} {n} {words[n % 3]}"}) for n in range(count))
    path.write_text("\n".join(lines))
    return path
