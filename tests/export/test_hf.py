import json
import re
import shutil

import pytest
import torch

import clanker as api
from tests.support.commands import clanker
from tests.support.models import LLAMA_3, load, make_parent
from tests.support.runs import status


@pytest.mark.parametrize("file_bytes", [1 << 30, 100_000])
def test_stock_transformers_loads_an_export_and_gives_our_logits(trained, tmp_path, file_bytes):
    import transformers

    split = f"import clanker.run_folder.tensors as t; t.FILE_BYTES = {file_bytes}"
    clanker(
        "train",
        "--ckpt-dir",
        trained,
        "--steps",
        201,
        "--stop-at-step",
        102,
        "--device",
        "cpu",
        hook=split,
    ).ok()
    clanker("export", trained, "--out", out := tmp_path / "out").ok()
    assert (out / "model.safetensors.index.json").exists() == (file_bytes == 100_000)
    model, text = load(trained), "12. The cat sees Բարեւ"
    ids = transformers.AutoTokenizer.from_pretrained(out).encode(text)
    assert ids == model.tokenizer.encode(text)
    ids[3] = mask = model.tokenizer.mask_id
    stock = transformers.AutoModelForCausalLM.from_pretrained(out)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(model.logits(ids)[:, :mask], stock[:, :mask], atol=1e-4, rtol=1e-4)
    assert torch.equal(load(out).logits(ids), model.logits(ids))
    clanker("export", trained, "--out", out).refused("exists already")


def test_the_long_context_survives_the_export(trained, tmp_path):
    import transformers

    clanker("export", trained, "--out", out := tmp_path / "out").ok()
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(out), [*range(256)] * 2
    assert stock.config.max_position_embeddings == len(ids) == 16 * 32
    ours = load(trained).logits(ids)
    expected = stock(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(ours[:, :-1], expected[:, :-1], atol=2e-3, rtol=0)


def test_the_cards_sampler_runs_and_no_path_is_given_away(trained, tmp_path, capsys):
    clanker("export", trained, "--out", out := tmp_path / "out").ok()
    card = (out / "README.md").read_text()
    assert f"{status(trained).val_nelbo:.3f} nats" in card and "corpus.jsonl" in card
    assert str(tmp_path.parent) not in card + (out / "config.json").read_text()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"THIS_MODEL": out})
    assert capsys.readouterr().out.startswith("Once upon a time")


@pytest.fixture
def pretrained(tmp_path, data):
    def make(kind, **settings):
        return make_parent(tmp_path / kind, data, kind, **settings), tmp_path / kind

    return make


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_a_pretrained_model_imports_with_its_logits_and_trains_on(
    pretrained, corpus, tmp_path, kind, settings
):
    stock, folder = pretrained(kind, **settings)
    ids = list(range(40, 90))
    ours = load(folder).logits(ids)
    torch.testing.assert_close(
        ours[:, :299], stock(torch.tensor([ids])).logits[0], atol=1e-4, rtol=1e-4
    )
    flags = [
        "--init-from",
        folder,
        "--source",
        corpus,
        "--batch",
        2,
        "--steps",
        2,
        "--device",
        "cpu",
    ]
    clanker("launch", *flags, "--run", "new", "--val-every", 0, cwd=tmp_path).ok()
    clanker("export", "new", "--out", "out", cwd=tmp_path).ok()
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["model_type"], config["is_causal"], config["vocab_size"]) == (kind, False, 300)
    assert config["rope_parameters"] == stock.config.rope_parameters


@pytest.mark.network
def test_smollm2_imports_with_its_causal_logits():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    model, text = load(name), "It was the best of times, it was the worst of"
    ids = model.tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = stock(torch.tensor([ids])).logits[0]
    ours = model.logits(ids)
    torch.testing.assert_close(ours[:, :-1], expected, atol=1e-3, rtol=0)
    assert model.tokenizer.decode([int(ours[-1].argmax())]) == " times"


def test_an_architecture_that_we_cannot_express_is_refused_by_name(pretrained, tmp_path):
    clanker("launch", "--init-from", pretrained("gemma")[1], cwd=tmp_path).refused("gemma")
    clanker("launch", "--init-from", pretrained("llama", mlp_bias=True)[1], cwd=tmp_path).refused(
        "mlp_bias"
    )


@pytest.mark.parametrize("recipe", ["blocks", "causal", "convert"])
def test_stock_generate_writes_the_causal_text_and_we_load_the_whole_model_again(
    recipe, pretrained, data, run, tmp_path
):
    import transformers

    flags = ["--recipe", recipe, "--size", "tiny", "--seq-len", 32, "--batch", 4, "--steps", 4]
    parent = pretrained("qwen3", head_dim=16)[1]
    clanker(
        "train",
        "--data-dir",
        data,
        "--ckpt-dir",
        run,
        "--init-from",
        parent,
        *flags,
        "--val-every",
        0,
    ).ok()
    clanker("export", run, "--out", out := tmp_path / "out").ok()
    expected = (
        api.load(run).score(["The cat sees a garden."]),
        api.load(run).generate("A dog", temperature=0, max_new_tokens=9),
    )
    shutil.rmtree(parent)
    assert expected[0] == api.load(out).score(["The cat sees a garden."])
    exec(
        re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1],
        {"THIS_MODEL": out},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = transformers.AutoModelForCausalLM.from_pretrained(out).generate(
        **tokenizer("A dog", return_tensors="pt"), max_new_tokens=9
    )
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "A dog" + expected[1][0]


def test_a_mirror_publishes_the_adapter_alone_and_pins_its_parent(
    pretrained, corpus, hub, tmp_path
):
    folder = pretrained("llama")[1]
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    config = json.dumps({"chat_template": template, "eos_token": "<|endoftext|>"}).encode()
    card = b"---\ntags:\n- x\nlicense: apache-2.0\n---\nlicense: other"
    hub.add_repo("them/parent", files | {"README.md": card, "tokenizer_config.json": config})
    flags = [
        "--recipe",
        "convert",
        "--size",
        "tiny",
        "--steps",
        2,
        "--val-every",
        0,
        "--source",
        corpus,
    ]
    clanker(
        "launch", "--init-from", "them/parent", *flags, "--hf-repo", "you/child", env=hub.env()
    ).ok()
    published = hub.repos["models", "you/child"]
    assert not any(name.startswith("model") for name in hub.files("you/child"))
    assert b'base_model: "them/parent"\nlicense: "apache-2.0"' in published.read("README.md")

    hub.repos["models", "them/parent"].commit("Break it", {"model.safetensors": None})
    elsewhere = hub.env() | {"HF_HOME": str(tmp_path / "home")}
    clanker("export", "you/child", "--out", out := tmp_path / "out", env=elsewhere).ok()
    assert (out / "model.safetensors").read_bytes() == files["model.safetensors"]
    assert (out / "chat_template.jinja").read_text() == template


def test_a_tokenizer_that_is_not_the_models_is_refused(trained, tmp_path):
    clanker("export", trained, "--out", out := tmp_path / "out").ok()
    table = json.loads((out / "tokenizer.json").read_text())
    vocab = table["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (out / "tokenizer.json").write_text(json.dumps(table))
    for flags in (
        ["--out", tmp_path / "again"],
        ["--out", tmp_path / "m.gguf", "--format", "gguf"],
    ):
        clanker("export", out, *flags).refused("not the tokenizer")
