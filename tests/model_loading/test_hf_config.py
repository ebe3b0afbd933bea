"""A parent's config means what it means to `transformers`, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from clanker.errors import UsageError
from clanker.model_loading.files import open_model
from clanker.model_loading.hf_config import make_config
from tests.support.commands import clanker
from tests.support.models import FAMILIES, LLAMA_3, NO_PADDING, YARN, edit_json, load, make_parent

ORIGINAL = "original_max_position_embeddings"


def less(table, *keys):
    return {key: value for key, value in table.items() if key not in keys}


def old_style(rope):
    return {"rope_scaling": less(rope, "rope_theta"), "rope_theta": rope["rope_theta"]}


@pytest.mark.parametrize(
    ("kind", "without", "changes"),
    [
        ("llama", (), {"rope_scaling": less(LLAMA_3, "rope_theta")}),
        ("llama", (), {"rope_parameters": YARN, **old_style(LLAMA_3)}),
        ("llama", (), {"rope_parameters": LLAMA_3, "rope_scaling": {"rope_type": "default"}}),
        ("llama", (), {"rope_parameters": LLAMA_3, "rope_scaling": None, "rope_theta": 70.0}),
        ("llama", (), {"rope_parameters": LLAMA_3, ORIGINAL: 12}),
        ("llama", (), {"rope_parameters": less(LLAMA_3, ORIGINAL)}),
        ("qwen2", ["rope_parameters"], {"rope_scaling": {"type": "yarn", "factor": 3.0}}),
        ("qwen2", (), {"rope_parameters": YARN | {"factor": None}}),
        ("qwen2", (), {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.1}}),
        ("qwen2", (), {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
        ("qwen2", (), {"rope_parameters": YARN | {ORIGINAL: 4096, "rope_theta": 20.0}}),
        ("qwen2", (), {"rope_parameters": YARN | {ORIGINAL: 4}}),
        ("qwen2", (), {"sliding_window": 4, "attention_bias": True}),  # it obeys neither
        ("smollm3", ["rope_parameters", "tie_word_embeddings", "rms_norm_eps"], {}),
        ("smollm3", ["no_rope_layers"], {"no_rope_layer_interval": 2}),
        ("smollm3", (), {"no_rope_layers": [0, 1]}),
    ],
)
def test_a_config_gives_the_logits_that_transformers_gets_from_it(
    kind, without, changes, data, tmp_path
):
    make_parent(tmp_path, data, kind, **NO_PADDING)
    edit_json(tmp_path / "config.json", *without, **changes)
    ids, ours = list(range(40, 100)), load(tmp_path)
    for _ in ("as it is", "as we write it"):
        stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = stock(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(ours.logits(ids)[:, :299], expected, atol=2e-4, rtol=1e-4)
        config = make_config(ours.files.shape, True, 64, None, {"vocab_size": 299, **NO_PADDING})
        (tmp_path / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("without", "changes", "cause"),
    [
        ((), {"model_type": "gemma3"}, "its architecture is gemma3"),
        ((), {"mlp_bias": True}, "mlp_bias"),
        ((), {"model_type": "smollm3", "attention_bias": True}, "attention_bias"),
        ((), {"model_type": "mistral", "sliding_window": 8}, "sliding_window"),
        ((), {"model_type": "mistral"}, "sliding_window"),  # by default it has one
        ((), {"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ((), {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ((), {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ((), {"quantization_config": {"bits": 4}}, "quantization_config"),
        ((), {"hidden_act": "gelu"}, "gelu"),
        ((), {"rope_scaling": {"type": "linear", "factor": 2.0}}, "of type linear"),
        ((), {"rope_parameters": {"full_attention": YARN}}, "depends on the kind of layer"),
        ((), {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ((), {"partial_rotary_factor": 0.5}, "partial"),
        ((), {"rope_parameters": YARN | {"factor": -1.0}}, "above 0"),
        ((), {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ((), {"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        (["hidden_size"], {}, "hidden_size"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(without, changes, cause, data, tmp_path):
    make_parent(tmp_path, data)
    edit_json(tmp_path / "config.json", *without, **changes)
    with pytest.raises(UsageError) as refusal:
        open_model(str(tmp_path))
    assert cause in str(refusal.value).replace(str(tmp_path), "")


def test_a_refusal_names_models_that_work_and_the_recipe_that_takes_any(data, tmp_path):
    make_parent(tmp_path / "parent", data, "gemma", head_dim=8)
    result = clanker("launch", "--init-from", "parent", "--recipe", "convert", cwd=tmp_path)
    result.refused("gemma", "Qwen/Qwen3-1.7B", "--recipe draft")


def test_a_tied_head_may_be_stored_and_may_not_differ(data, tmp_path):
    make_parent(tmp_path, data, tie_word_embeddings=True)
    logits, weights = load(tmp_path).logits([5]), load_file(file := tmp_path / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    save_file(weights | {"lm_head.weight": table.clone()}, file)
    assert torch.equal(load(tmp_path).logits([5]), logits)
    save_file(weights | {"lm_head.weight": 2 * table}, file)
    with pytest.raises(UsageError, match="tie_word_embeddings"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["llama 3", "qwen3 with yarn"])
def test_scaled_rope_is_also_written_as_transformers_4_reads_it(family, data, tmp_path):
    kind, settings = FAMILIES[family]
    make_parent(tmp_path, data, kind, **settings)
    config = make_config(open_model(str(tmp_path)).shape, True, 64, None, {})
    assert config.items() >= old_style(settings["rope_parameters"]).items()
