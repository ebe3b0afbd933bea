"""Loading a model with its insides showing, and making parents with stock `transformers`."""

import json

from clanker.data.chat_format import CHATML
from clanker.inference.loaded_model import LoadedModel
from clanker.model_loading.files import open_model
from tests.support.commands import clanker

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
NO_PADDING = {"pad_token_id": None}
FAMILIES = {
    "llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, **NO_PADDING}),
}
START = "<|start|>"
STOPS = ("<|endoftext|>", "<|im_end|>", "<|pause|>")


def load(name):
    return LoadedModel(open_model(str(name)), "cpu")


def make_parent(folder, data, kind="llama", **settings):
    """A random stock model with the data's tokenizer, less its mask token."""
    import torch
    import transformers

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=298,
        **{"initializer_range": 0.3, "vocab_size": 299} | shape | heads | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):
            weight.data.normal_(0, 0.5)
    model.save_pretrained(folder)
    table = json.loads((data / "tokenizer.json").read_text())
    table["added_tokens"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(table))
    return model


def make_parent_with_start_token(folder, data, has_template=True, **generation):
    """As Llama 3 is: its tokenizer adds a start token, and it stops at three ids."""
    import tokenizers
    import transformers

    model = make_parent(folder, data, vocab_size=303)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([START, "<|im_start|>", *STOPS[1:]])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, backend.token_to_id(START))]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=START, eos_token=STOPS[1]
    )
    tokenizer.chat_template = "{{ bos_token }}" + CHATML.template if has_template else None
    tokenizer.save_pretrained(folder)
    stop_ids = tokenizer.convert_tokens_to_ids(list(STOPS))
    model.generation_config = transformers.GenerationConfig(eos_token_id=stop_ids, **generation)
    model.generation_config.save_pretrained(folder)
    return model, tokenizer


def train_from(parent, recipe, data, run, *flags):
    """Two steps."""
    places = ["--data-dir", data, "--ckpt-dir", run, "--init-from", parent]
    quick = ["--size", "tiny", "--batch", 2, "--steps", 2, "--val-every", 0]
    return clanker("train", *places, "--recipe", recipe, *quick, *flags)


def edit_json(path, *without, **changes):
    table = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in without
    }
    path.write_text(json.dumps(table | changes))
