"""Each family of parents, against stock `transformers`."""

import json

import pytest
import torch
import transformers

import clanker as api
from clanker.export.hf import write_hf
from clanker.model_loading.files import open_model
from tests.support.models import FAMILIES, load, make_parent, train_from

IDS = list(range(40, 100))
STOCK = transformers.AutoModelForCausalLM


def assert_same_logits(ours, stock):
    expected = stock(torch.tensor([IDS])).logits[0, :, :299]
    torch.testing.assert_close(ours.logits(IDS)[:, :299], expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_parent_has_its_logits_before_a_conversion_after_it_and_in_its_export(
    family, data, run, tmp_path
):
    kind, settings = FAMILIES[family]
    stock = make_parent(parent := tmp_path / "parent", data, kind, **settings)
    assert_same_logits(load(parent), stock)
    assert open_model(str(parent)).shape.parameters(299) == stock.num_parameters()

    train_from(parent, "convert", data, run).ok()
    converted, greedy = api.load(run), {"temperature": 0, "max_new_tokens": 12}
    assert_same_logits(converted, stock)
    tokenizer = load(run).tokenizer
    ids = stock.generate(torch.tensor([tokenizer.encode("A dog")]), max_new_tokens=12)[0]
    for strategy in ("causal", "speculative"):
        (text,) = converted.generate("A dog", strategy=strategy, **greedy)
        assert "A dog" + text == tokenizer.decode(ids).removesuffix("<|endoftext|>")

    write_hf(open_model(str(run)), out := tmp_path / "out")
    exported = STOCK.from_pretrained(out)
    assert type(exported) is type(stock)
    assert exported.config.rope_parameters == stock.config.rope_parameters
    assert_same_logits(converted, exported)
    assert_same_logits(load(out), stock)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen2 with yarn", "adapt"),
        ("qwen2", "blocks"),
        ("mistral", "adapt"),
        ("smollm3", "adapt"),
        ("smollm3", "causal"),
    ],
)
def test_every_weight_trains_and_is_exported_in_its_family(family, recipe, data, run, tmp_path):
    kind, settings = FAMILIES[family]
    before = make_parent(tmp_path / "parent", data, kind, **settings).state_dict()
    train_from(tmp_path / "parent", recipe, data, run).ok()
    write_hf(open_model(str(run)), out := tmp_path / "out")
    exported = STOCK.from_pretrained(out)
    assert json.loads((out / "config.json").read_text())["model_type"] == kind
    assert_same_logits(load(run), exported)
    for name, weight in exported.state_dict().items():
        assert not torch.equal(weight[:299], before[name][:299]), name
