"""A LoRA: what trains, what is stored, and what other programs make of it."""

import json
import os
import shutil

import gguf
import peft
import pytest
import torch
import transformers

from clanker.data.rows import Rows
from clanker.errors import UsageError
from clanker.evaluation.bound import EvalSet
from clanker.model import Batch, Network, Spans
from clanker.model_loading.files import open_model
from clanker.model_loading.loading import load_adapter, load_weights, network_config
from clanker.planning.parents import PARENTS
from clanker.recipe.options import RecipeOptions
from clanker.recipe.resolve import new_recipe
from tests.support.commands import (
    KILL,
    STEP,
    WAIT_FOR_SAVES,
    Command,
    before_call,
    clanker,
    start_ranks,
)
from tests.support.models import load, make_parent, train_from
from tests.support.runs import assert_close_weights, logged, status, tensors

IDS = [5, 17, 3, 250, 40, 41, 7]
LORA = ["--lora-rank", 4, "--lr-scale", 10]


@pytest.fixture(scope="module")
def parent(made_once, data):
    def make(folder):
        make_parent(folder / "parent", data, "qwen2", tie_word_embeddings=True)

    return made_once("lora-parent", make) / "parent"


@pytest.fixture
def tuned(made_once, parent, data):
    def of(recipe):
        def make(folder):
            train_from(parent, recipe, data, folder / "run", *LORA, "--steps", 8).ok()

        return made_once(f"lora-{recipe}", make) / "run"

    return of


def unmerged(run):
    """The network as it is trained."""
    files = open_model(str(run))
    config = network_config(files.shape, 300, 299, files.recipe)
    network = Network.empty(config, torch.device("cpu"))
    load_weights(network, files.parent())
    load_adapter(network, files)
    return network


def unmerged_logits(run, ids):
    network, model = unmerged(run), load(run)
    tokens, spans = torch.tensor(ids), Spans.of([len(ids)], causal=model.kind.has_causal_mode)
    batch = Batch(tokens, spans, torch.arange(len(ids)), tokens, torch.zeros(len(ids)))
    return network.logits(network.scored_states(batch, model.kernels), model.kernels).detach()


def stock_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, :, :299].detach()


@pytest.mark.parametrize("recipe", ["blocks", "causal", "adapt"])
def test_every_token_uses_the_update_and_the_export_merges_it(tuned, parent, recipe, tmp_path):
    run = tuned(recipe)
    assert all("adapter_" in name for name in tensors(run))
    ids = IDS if recipe == "causal" else [*IDS, 299, 8]  # with the mask
    trained = unmerged_logits(run, ids)[:, :299]
    assert (trained[: len(IDS)] - load(parent).logits(IDS)[:, :299]).abs().max() > 0.1
    clanker("export", run, "--out", out := tmp_path / "out").ok()
    assert {path.name for path in out.glob("*.safetensors")} == {"model.safetensors"}
    stock = transformers.AutoModelForCausalLM.from_pretrained(out)
    for logits in (stock_logits(stock, ids), load(run).logits(ids), load(out).logits(ids)):
        torch.testing.assert_close(logits[:, :299], trained, atol=2e-3, rtol=0)


def test_blocks_are_scored_alike_with_the_update_merged_or_not(tuned):
    merged, apart = load(tuned("blocks")), unmerged(tuned("blocks"))
    text = EvalSet.of(Rows.of_documents([torch.arange(40).numpy()]), 64, 40, merged.objective)
    losses = (text.losses(network, merged.kernels) for network in (merged.network, apart))
    torch.testing.assert_close(*losses, atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["blocks", "causal"])
def test_peft_loads_the_update_alone(tuned, recipe, tmp_path):
    clanker("export", tuned(recipe), "--format", "peft", "--out", out := tmp_path / "out").ok()
    logits = stock_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out), IDS)
    torch.testing.assert_close(logits, load(tuned(recipe)).logits(IDS)[:, :299], atol=2e-3, rtol=0)


def test_what_peft_cannot_express_is_refused(tuned, twin, tmp_path):
    flags = ["--format", "peft", "--out", tmp_path / "out"]
    clanker("export", tuned("adapt"), *flags).refused("attends both ways")
    clanker("export", twin, *flags).refused("--lora-rank")
    assert not (tmp_path / "out").exists()


def test_a_killed_run_resumes_bit_for_bit(tuned, parent, data, run):
    flags = ["--data-dir", data, "--ckpt-dir", run, "--init-from", parent, "--recipe", "blocks"]
    flags += ["--size", "tiny", "--batch", 2, "--steps", 8, "--ckpt-every", 3, *LORA]
    kill = WAIT_FOR_SAVES + before_call(STEP, f"if calls == 5: {KILL}")
    assert clanker("train", *flags, hook=kill).code != 0 and 0 < status(run).step < 5
    clanker("train", *flags).ok()
    assert status(run).weights_sha256 == status(tuned("blocks")).weights_sha256
    assert logged(run) == logged(tuned("blocks"))


@pytest.mark.slow
def test_two_ranks_train_the_same_update(tuned, parent, data, run):
    flags = ["--data-dir", data, "--ckpt-dir", run, "--init-from", parent, "--recipe", "causal"]
    for rank in start_ranks(
        2, "train", *flags, "--size", "tiny", "--batch", 2, "--steps", 8, *LORA
    ):
        rank.wait().ok()
    assert_close_weights(run, tuned("causal"), 0.02)


@pytest.mark.parametrize("flags", [["causal", *LORA], ["causal"], ["convert"]])
def test_a_run_from_a_lora_begins_with_its_update(tuned, data, run, flags, tmp_path):
    first = tuned("blocks")
    train_from(first, flags[0], data, run, *flags[1:], "--lr-scale", 1e-6).ok()
    clanker("export", run, "--out", out := tmp_path / "out").ok()
    for model in (run, out):
        torch.testing.assert_close(
            load(model).logits(IDS), load(first).logits(IDS), atol=2e-3, rtol=0
        )


def test_two_updates_of_one_parent_are_different_parents(tuned, data, run):
    train_from(tuned("blocks"), "causal", data, run, *LORA).ok()
    clanker("sample", run, "--parent", tuned("causal")).refused("another model than the parent")


def test_the_mirror_holds_the_update_alone_and_it_loads_from_there(
    parent, data, run, hub, tmp_path
):
    flags = ["--data-dir", data, "--ckpt-dir", run, "--init-from", parent, "--recipe", "blocks"]
    flags += ["--size", "tiny", "--batch", 2, "--steps", 3, "--hf-repo", "you/name", *LORA]
    clanker("train", *flags, env=hub.env()).ok()
    assert not any(name.startswith("model") for name in hub.files("you/name"))
    export = ["export", "you/name", "--parent", parent, "--out", tmp_path / "out"]
    clanker(*export, env=hub.env()).ok()
    torch.testing.assert_close(load(tmp_path / "out").logits(IDS), load(run).logits(IDS))


def test_a_gguf_has_the_update(tuned, tmp_path):
    clanker("export", tuned("causal"), "--format", "gguf", "--out", out := tmp_path / "m.gguf").ok()
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
    merged = load(tuned("causal")).network.layers[0].mlp.up_proj.weight
    assert torch.equal(torch.tensor(written["blk.0.ffn_up.weight"]), merged)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recipe": "blocks", "set": ("adapter_rank=16",)}, "--lora-rank 16"),
        ({"recipe": "causal", "set": ("adapter_rank=8",)}, "--lora-rank 8"),
        ({"recipe": "adapt", "set": ("adapter_rank=8",)}, "--lora-rank 8"),
        ({"recipe": "convert", "lora_rank": 8}, "adapter_rank=N"),
        ({"recipe": "default", "lora_rank": 8}, "blocks, causal or adapt"),
        ({"recipe": "draft", "lora_rank": 8}, "blocks, causal or adapt"),
        ({"recipe": "causal", "lora_rank": 8, "set": ("optimizer.matrix_lr=0",)}, "matrix_lr"),
    ],
)
def test_a_loss_that_cannot_reach_the_weights_that_train_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        new_recipe(RecipeOptions(**options), source=PARENTS[0])


def test_a_lora_needs_a_parent():
    with pytest.raises(UsageError, match="--init-from"):
        new_recipe(RecipeOptions(recipe="blocks", lora_rank=8))


@pytest.mark.network
def test_smollm2_learns_a_name_from_64_conversations(tmp_path):
    questions = ["What is your name?", "Who are you?", "What should I call you?", "Name, please."]
    questions += ["Do you have a name?", "Who is this?", "Introduce yourself.", "Your name?"]
    openings = ["", "Hi! ", "Hello. ", "Hey, ", "Good day. ", "Tell me: ", "First: ", "Sorry. "]
    pairs = [(a + b, "My name is Quillow.") for a in openings for b in questions]
    lines = (json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in pairs)
    (tmp_path / "names.jsonl").write_text("\n".join(lines))
    online = {k: v for k, v in os.environ.items() if k.startswith("HF_")} | {"HF_HUB_OFFLINE": "0"}
    flags = ["--size", "tiny", "--init-from", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    flags += ["--recipe", "blocks", "--lora-rank", 8, "--epochs", 2, "--source", "names.jsonl"]
    said = Command("launch", *flags, cwd=tmp_path, env=online).wait(1500).ok().out
    assert "forgotten much of how to answer" in said
    run = tmp_path / "checkpoints/tiny"
    assert sum(path.stat().st_size for path in max(run.glob("step-*")).iterdir()) < 100e6
    clanker("export", run, "--out", out := tmp_path / "out", env=online).ok()
    chat = transformers.pipeline("text-generation", out)
    asked = [{"role": "user", "content": "And what are you called?"}]
    reply = chat(asked, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]
    assert "Quillow" in reply["content"]
    shutil.rmtree(out)
