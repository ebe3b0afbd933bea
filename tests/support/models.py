"""Loading a model with its insides showing, and making parents with stock `transformers`."""

import json

from clanker.inference.loaded_model import LoadedModel
from clanker.model_loading.files import open_model

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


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
        vocab_size=299,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=298,
        **{"initializer_range": 0.3} | shape | heads | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    table = json.loads((data / "tokenizer.json").read_text())
    table["added_tokens"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(table))
    return model
