"""The recipes blocks, convert and causal as runs, and what every recipe must get right."""

import math
import random
import shutil
import signal

import pytest
import torch

import clanker as api
from tests.support.commands import (
    KILL,
    QUICK,
    SHAPE,
    STEP,
    WAIT_FOR_SAVES,
    before_call,
    clanker,
    start_ranks,
)
from tests.support.models import load, make_parent
from tests.support.runs import HOMES, logged, status, tensors, write_jsonl


@pytest.fixture
def parent(tmp_path, data):
    return make_parent(tmp_path / "parent", data, tie_word_embeddings=True), tmp_path / "parent"


def flags_of(recipe, parent):
    if recipe == "convert":
        shape = ["--init-from", parent[1], "--size", "tiny", "--seq-len", 32, "--batch", 4]
        return ["--recipe", recipe, *shape, "--val-every", 0, "--device", "cpu", "--steps", 12]
    return ["--recipe", recipe, *QUICK, "--steps", 12]


@pytest.mark.parametrize("recipe", ["blocks", "convert"])
def test_a_killed_run_resumes_bit_for_bit_and_other_ranks_draw_the_same(
    recipe, parent, data, tmp_path
):
    def train(name):
        return [
            "train",
            "--data-dir",
            data,
            "--ckpt-dir",
            tmp_path / name,
            *flags_of(recipe, parent),
        ]

    clanker(*train("twin")).ok()
    hook = WAIT_FOR_SAVES + before_call(STEP, f"if calls == 6: {KILL}")
    assert clanker(*train("killed"), "--ckpt-every", 3, hook=hook).code == -signal.SIGKILL
    assert status(tmp_path / "killed").step == 3
    shutil.copytree(tmp_path / "killed", tmp_path / "ranks")
    clanker(*train("killed")).ok()
    assert status(tmp_path / "killed").weights_sha256 == status(tmp_path / "twin").weights_sha256
    for rank in start_ranks(3, *train("ranks"), "--micro-batch", 1):
        rank.wait().ok()
    expected = dict(logged(tmp_path / "twin"))
    assert dict(logged(tmp_path / "ranks")) == pytest.approx(expected, rel=1e-3)


def test_convert_keeps_its_parent_exactly_and_saves_the_adapter_alone(parent, corpus, tmp_path):
    stock, folder = parent
    flags = ["--run", "new", "--source", corpus, *flags_of("convert", parent), "--val-every", 12]
    assert "validation bound" in clanker("launch", *flags, cwd=tmp_path).ok().err
    run, ids = tmp_path / "checkpoints/new", list(range(40, 90))
    saved = tensors(run)
    assert all("adapter_" in name for name in saved)
    assert all(tensor.any() for tensor in saved.values())
    assert torch.equal(load(run).logits(ids), load(folder).logits(ids))
    torch.testing.assert_close(
        api.load(run).logits(ids)[:, :299],
        stock(torch.tensor([ids])).logits[0],
        atol=1e-4,
        rtol=1e-4,
    )
    table = clanker("eval", run, "--against", folder, "--max-tokens", 2048, "--json").json()
    assert table["causal_nll"] == pytest.approx(table["against"]["nelbo"])
    assert table["nelbo"] > table["causal_nll"]
    assert load(run).files.context == 64


def test_a_parent_may_move_and_may_not_change(parent, data, run, tmp_path):
    train = ["train", "--data-dir", data, "--ckpt-dir", run, *flags_of("convert", parent)]
    clanker(*train, "--stop-at-step", 2).ok()
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(parent[1], tmp_path / "elsewhere/parent")
    clanker("sample", run).refused("parent", "--init-from")
    clanker(*train, "--init-from", moved, "--stop-at-step", 4).ok()
    clanker("sample", run, "--max-new-tokens", 2).ok()
    make_parent(moved, data, tie_word_embeddings=True, initializer_range=0.1)
    clanker("train", "--ckpt-dir", run).refused("no longer has the weights")


def test_a_parent_on_the_hub_outlives_a_squash_of_its_history(parent, data, run, hub):
    repo = hub.add_repo("them/parent", {p.name: p.read_bytes() for p in parent[1].iterdir()})
    flags = flags_of("convert", (None, "them/parent"))
    train = ["train", "--data-dir", data, "--ckpt-dir", run, *flags]
    clanker(*train, "--stop-at-step", 2, env=hub.env()).ok()
    repo.squash("squash the history")
    clanker(*train, "--stop-at-step", 4, env=hub.env()).ok()
    make_parent(parent[1], data, tie_word_embeddings=True, initializer_range=0.1)
    repo.commit("retrain", {p.name: p.read_bytes() for p in parent[1].iterdir()})
    clanker(*train, env=hub.env()).refused("no longer has the weights")


def test_what_cannot_be_converted_is_refused_and_adapt_names_draft(parent, trained, data, run):
    train = ["train", "--data-dir", data, "--ckpt-dir", run, "--device", "cpu", "--size", "tiny"]
    clanker(*train, "--recipe", "convert").refused("--init-from")
    clanker(*train, "--recipe", "convert", "--init-from", trained).refused("bidirectional")
    short = ["--steps", 1, "--batch", 1, "--val-every", 0]
    assert "--recipe draft" in clanker(*train, "--init-from", parent[1], *short).ok().err


@pytest.mark.parametrize("recipe", ["default", "blocks", "causal"])
def test_no_objective_scores_below_the_entropy_of_random_text(recipe, tmp_path):
    """Each token is one of eight letters or, one time in nine, the end."""
    rng = random.Random(0)
    texts = "".join(rng.choices("abcdefgh ", k=120_000)).split(" ")
    for name, some in (("train", texts[:10_000]), ("val", texts[10_000:])):
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{text}z" for text in some if len(text) > 3])
    sources = ["--source", tmp_path / "train.jsonl", "--val-source", tmp_path / "val.jsonl"]
    flags = [
        *QUICK,
        *sources,
        "--vocab-size",
        258,
        "--recipe",
        recipe,
        "--steps",
        150,
        "--run",
        "r",
    ]
    clanker("launch", *flags, "--batch", 8, cwd=tmp_path).ok()
    table = clanker("eval", "r", "--json", cwd=tmp_path).json()
    lengths = [len(text) for text in texts[10_000:] if len(text) > 3]
    nats = sum(4 * math.log(8) + (length - 3) * math.log(9) for length in lengths)
    entropy = nats / sum(length + 2 for length in lengths)
    assert entropy - 3 * table["stderr"] < table["nelbo"] < 1.5 * entropy
    assert ("causal_nll" in table) == (recipe != "default")
    if recipe == "causal":
        assert table["nelbo"] == pytest.approx(table["causal_nll"])
        assert table["bits_per_byte"] == pytest.approx(table["causal_bits_per_byte"])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["default", "blocks"])
def test_samples_end_where_documents_do_and_a_closing_space_changes_nothing(recipe, tmp_path):
    rng = random.Random(0)
    texts = [
        f"{rng.randrange(1000)}. The {animal} lives in {home}."
        for animal, home in rng.choices(list(HOMES.items()), k=2000)
    ]
    shape = [*SHAPE, "--d-model", 64, "--n-layers", 2, "--seq-len", 64, "--batch", 12]
    flags = ["--source", write_jsonl(tmp_path / "homes.jsonl", texts), "--vocab-size", 300]
    clanker(
        "launch", *shape, *flags, "--recipe", recipe, "--steps", 400, "--run", "r", cwd=tmp_path
    ).ok()
    prompts = [f"--prompt=41. The {animal} lives in{end}" for animal in HOMES for end in ("", " ")]
    samples = clanker("sample", "r", *prompts, "--samples", 4, "--json", cwd=tmp_path).json_lines()
    right = {f"41. The {animal} lives in {home}." for animal, home in HOMES.items()}
    assert sum(each["text"] in right and each["finish_reason"] == "stop" for each in samples) >= 29
    # No document is near as long as a row, and the model does not claim to have met one that is.
    assert load(tmp_path / "checkpoints/r").files.context < (30 if recipe == "blocks" else 1025)


def test_a_block_model_decodes_three_ways_and_refuses_to_infill(train, run):
    clanker(*train, "--recipe", "blocks", "--steps", 120, "--batch", 8).ok()
    sample = [
        "sample",
        run,
        "--prompt",
        "7. The cat",
        "--prompt",
        "",
        "--max-new-tokens",
        24,
        "--json",
    ]
    causal, drafted, denoised = (
        clanker(*sample, *flags).json_lines()
        for flags in (
            ["--strategy=causal"],
            ["--strategy=speculative"],
            ["--strategy=ancestral", "--steps=1"],
        )
    )
    assert [each["text"] for each in drafted] == [each["text"] for each in causal]
    for each in causal:
        assert each["passes"] == each["new_tokens"] + (each["finish_reason"] == "stop")
    for others in (drafted, denoised):
        assert sum(each["passes"] for each in others) < 0.8 * sum(x["new_tokens"] for x in others)
    clanker("sample", run, "--infill", "--prompt", "A <|mask:2|> b").refused(
        "cannot fill gaps", "causal"
    )


def test_a_diffusion_model_refuses_the_causal_strategies_and_stops_at_a_text(trained):
    clanker("sample", trained, "--strategy", "speculative").refused("blocks or convert")
    sample = ["sample", trained, "--prompt", "7. The cat ", "--temperature", 0, "--json"]
    whole = clanker(*sample).json()
    new = whole["text"].removeprefix("7. The cat ")
    assert new[0] != " " and " " in new
    cut = clanker(*sample, "--stop", "never", "--stop", " ").json()
    assert (cut["text"], cut["finish_reason"]) == ("7. The cat " + new.split(" ")[0], "stop")
