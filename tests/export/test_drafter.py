"""A drafter in the engines, beside its parent, and as the start of another."""

import json
import re
import shlex
import shutil
import textwrap
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import clanker as api
from benchmarks.llama_cpp import LlamaServer, write_f16
from clanker.data.answers import Answers
from clanker.errors import UsageError
from clanker.evaluation.speed import tokens_per_pass
from clanker.export.drafter_gguf import write_drafter_gguf
from clanker.export.engines import engine_guide
from clanker.export.hf import write_hf
from clanker.inference.stock_decoding import decode_with_stock
from clanker.model_loading.files import open_model
from clanker.run_folder.run import RunFolder
from tests.support.commands import clanker
from tests.support.drafters import (
    ARCHITECTURES,
    DRAFT,
    LEARNING,
    OTHER_LAYOUTS,
    make_parent_of_another_layout,
    make_stock_parent,
    write_prompts,
)
from tests.support.models import edit_json, train_from
from tests.support.runs import status

PROMPT = "the cat 5 a dog sees"


def launch(folder, *flags):
    places = ["--runs-root", folder, "--data-root", folder / "data", "--run", "run"]
    source = ["--source", write_prompts(folder / "prompts.jsonl", 200)]
    return clanker("launch", *DRAFT, *places, *source, *flags)


def train_and_export(folder, data, kind):
    make_stock_parent(folder / "parent", data, kind, **LEARNING)
    flags = ["--init-from", folder / "parent", "--steps", 250, "--lr-scale", 4, "--val-every", 999]
    flags += ["--set", "stages.head_tokens=200"]
    said = launch(folder, *flags).ok().err
    write_hf(open_model(str(folder / "run")), folder / "export")
    return said


@pytest.fixture(scope="module")
def made(made_once, data):
    return made_once("exported-drafter", lambda folder: train_and_export(folder, data, "llama"))


def held_out_prompts(folder):
    answers = Answers.read(*RunFolder(folder / "run").checkpoints()[0].tensor_files("answers"))
    documents = (answers[number] for number in range(answers.held_out))
    return [each.tokens[~each.scored].tolist() for each in documents]


def assert_saves_the_passes_that_validation_counts(folder):
    parent = transformers.AutoModelForCausalLM.from_pretrained(folder / "parent")
    assistant = transformers.AutoModel.from_pretrained(folder / "export")
    plain, drafted = (
        [decode_with_stock(parent, ids, 16, [298], each) for ids in held_out_prompts(folder)]
        for each in (None, assistant)
    )
    assert [each.ids for each in drafted] == [each.ids for each in plain]
    assert tokens_per_pass(plain) == 1 and tokens_per_pass(drafted) > 1.05
    validated = status(folder / "run").val_tokens_per_pass
    assert tokens_per_pass(drafted) == pytest.approx(validated, rel=0.03)


def test_transformers_saves_the_passes_that_validation_counts(made):
    assert_saves_the_passes_that_validation_counts(made)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"llama"}))
def test_parents_that_our_network_lacks_train_export_and_save_passes(kind, data, tmp_path):
    said = train_and_export(tmp_path, data, kind)
    assert "transformers cannot use" not in said
    assert ("no hidden states to a drafter in llama.cpp" in said) == (kind == "gemma3_text")
    assert_saves_the_passes_that_validation_counts(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_LAYOUTS)
def test_a_parent_whose_tensors_have_other_names_trains_and_writes_its_text(kind, data, tmp_path):
    parent = make_parent_of_another_layout(tmp_path / "parent", data, kind)
    said = launch(tmp_path, "--init-from", tmp_path / "parent", "--steps", 2, "--val-every", 9).ok()
    assert status(tmp_path / "run").val_tokens_per_pass >= 1
    model = api.load(tmp_path / "run")
    tokenizer = open_model(str(tmp_path / "run")).load_tokenizer()
    expected = decode_with_stock(parent, tokenizer.encode(PROMPT), 6, [298]).ids
    assert model.generate(PROMPT, temperature=0, max_new_tokens=6) == [tokenizer.decode(expected)]
    assert ("transformers cannot use" in said.err) == (kind == "mamba")


@pytest.mark.network
def test_llama_cpp_saves_as_many_passes_and_writes_the_same_text(made, tmp_path):
    write_f16(str(made / "parent"), parent := tmp_path / "parent.gguf")
    write_drafter_gguf(open_model(str(made / "export")), drafter := tmp_path / "drafter.gguf")
    plain, drafted = (
        [server.answer(ids, 16) for ids in held_out_prompts(made)]
        for server in (LlamaServer(parent), LlamaServer(parent, drafter, 4))
    )
    assert (
        sum(a["text"] == b["text"] for a, b in zip(plain, drafted, strict=True)) >= len(plain) - 1
    )
    counted = sum(each["tokens"] for each in drafted) / sum(each["passes"] for each in drafted)
    assert counted == pytest.approx(status(made / "run").val_tokens_per_pass, rel=0.1)


def test_the_printed_commands_run_and_keep_odd_paths_whole(made, tmp_path, capsys):
    out = tmp_path / "it's $(here)"
    printed = clanker("export", made / "run", "--out", out).ok().out
    exec(textwrap.dedent(re.search(r"    import torch.*?ids\[0\]\)\)", printed, re.DOTALL)[0]))
    assert capsys.readouterr().out.startswith("Once upon a time")
    vllm, sglang = (shlex.split(re.search(f"{name} .*", printed)[0]) for name in ("vllm", "python"))
    assert json.loads(vllm[-1]) == {
        "method": "dflash",
        "model": str(out),
        "num_speculative_tokens": 4,
    }
    assert sglang[-3:] == [str(out), "--speculative-num-draft-tokens", "5"]
    assert "not run" in printed and str(made) not in (out / "README.md").read_text()


def test_a_local_parent_is_a_placeholder_on_the_card_and_its_penalty_is_named(made, tmp_path):
    assert "vllm serve THE_PARENT" in (made / "export/README.md").read_text()
    model = open_model(str(made / "run"))
    parent = replace(model.provenance.parent, generation={"repetition_penalty": 1.3})
    guide = engine_guide(
        replace(model, provenance=replace(model.provenance, parent=parent)), "d", None
    )
    assert "repetition_penalty=1.0," in guide and "own repetition_penalty" in guide


def test_the_config_has_what_vllm_and_sglang_read(made):
    config = json.loads((made / "export/config.json").read_text())
    assert config["architectures"] == ["MuseGlimmerAssistantModel"]
    assert set(config["layer_types"]) == {"full_attention"} and config["vocab_size"] == 299
    own = config["dflash_config"]
    assert own.pop("causal") is False and config.items() >= own.items()
    assert set(own) == {"block_size", "mask_token_id", "target_layer_ids"}


def test_sample_and_python_write_the_parents_text_in_fewer_passes(made):
    flags = ["--prompt", PROMPT, "--temperature", 0, "--max-new-tokens", 16, "--json"]
    drafted = clanker("sample", made / "run", *flags).json()
    parents = api.load(made / "parent").generate(PROMPT, temperature=0, max_new_tokens=16)
    assert drafted["text"] == PROMPT + parents[0] and drafted["passes"] < drafted["new_tokens"]
    model = api.load(made / "export", parent=made / "parent")
    assert model.generate(PROMPT, temperature=0, max_new_tokens=16) == parents
    stop = parents[0][4:7]
    assert model.generate(PROMPT, temperature=0, stop=stop) == [parents[0].partition(stop)[0]]
    drawn = [model.generate("", seed=seed, max_new_tokens=8) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    with pytest.raises(UsageError, match="--speed"):
        model.score(PROMPT)


def test_serve_names_the_engines_and_eval_the_flag(made):
    assert "vllm serve" in (result := clanker("serve", made / "run")).err and result.code == 2
    clanker("eval", made / "run").refused("--speed")


def test_the_speed_is_kept_and_its_length_of_draft_goes_into_the_commands(made, tmp_path):
    run = shutil.copytree(made / "run", tmp_path / "run")
    turns = [{"role": role, "content": "one bird 7"} for role in ("user", "assistant")]
    (tmp_path / "p.json").write_text(json.dumps([{"Prompt": PROMPT}, {"messages": turns}]))
    speed = clanker("eval", run, "--speed", "--prompt-file", tmp_path / "p.json", "--json").json()
    assert speed["identical"] and speed["prompts"] == 2 and speed["tokens_per_pass"] > 1
    write_hf(open_model(str(run)), tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    clanker("report", run).ok()
    for page in (card, (run / "report.html").read_text()):
        assert f"{speed['speedup']:.2f} times the speed" in page
    assert f"--spec-draft-n-max {speed['drafts']}" in card


def test_a_conversion_is_timed_too_and_a_model_without_drafts_is_refused(made, data, run, trained):
    train_from(made / "parent", "convert", data, run).ok()
    speed = clanker("eval", run, "--speed", "--limit", 1, "--json").json()
    assert speed["identical"] and speed["engine"] == "clanker" and speed["tokens_per_pass"] >= 1
    clanker("eval", trained, "--speed").refused("no drafts")


def as_z_lab_publishes(export, folder):
    folder.mkdir()
    names = {
        "encoder.fc.weight": "fc.weight",
        "encoder.output_norm_enc.weight": "hidden_norm.weight",
    }
    tensors = load_file(export / "model.safetensors")
    tensors = {names.get(name, name): tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_bytes((export / "config.json").read_bytes())
    dropped = ("clanker", "mask_token_id", "target_layer_ids", "rope_parameters")
    edit_json(folder / "config.json", *dropped, model_type="qwen3")
    return folder


@pytest.mark.parametrize("form", [pytest.param("run", marks=pytest.mark.slow), "z-lab"])
def test_a_published_drafter_goes_on_for_a_fine_tune(form, made, tmp_path):
    start = made / "run" if form == "run" else as_z_lab_publishes(made / "export", tmp_path / "z")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(made / "parent")
    with torch.no_grad():
        tuned.model.norm.weight.mul_(1.01)
    tuned.save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned/tokenizer.json").write_bytes((made / "parent/tokenizer.json").read_bytes())
    flags = ["--init-from", start, "--parent", tmp_path / "tuned", "--steps", 2, "--val-every", 99]
    launch(tmp_path, *flags, "--stop-at-step", 3).ok()
    launch(tmp_path, *flags).ok()
    before, after = (status(folder / "run").val_tokens_per_pass for folder in (made, tmp_path))
    assert after == pytest.approx(before, rel=0.1)
    assert open_model(str(tmp_path / "run")).base().folder == tmp_path / "tuned"


def test_a_drafter_that_cannot_go_on_says_why(made, data, tmp_path):
    start = as_z_lab_publishes(made / "export", tmp_path / "z")
    make_stock_parent(tmp_path / "deeper", data, num_hidden_layers=5)
    launch(tmp_path, "--init-from", start).refused("--parent")
    launch(tmp_path, "--init-from", start, "--parent", tmp_path / "deeper").refused("depth of 4")
    launch(tmp_path, "--init-from", made / "parent", "--parent", start).refused("a drafter")
    tensors = load_file(file := start / "model.safetensors")
    save_file(tensors | {"markov_head.markov_w1.weight": torch.zeros(1)}, file)
    launch(tmp_path, "--init-from", start, "--parent", made / "parent").refused("markov_head")


@pytest.mark.slow
def test_the_smoke_run_says_what_would_break_even(made, tmp_path):
    printed = launch(tmp_path, "--init-from", made / "parent", "--smoke").ok().out
    assert float(re.search(r"breaks even at ([\d.]+) tokens a pass", printed)[1]) > 0
    assert not (tmp_path / "run").exists()


def test_the_mirror_publishes_what_the_engines_load(made, hub, tmp_path):
    run = shutil.copytree(made / "run", tmp_path / "run")
    clanker("push", run, "--hf-repo", "me/drafter", env=hub.env()).ok()
    flags = ["--prompt", PROMPT, "--temperature", 0, "--parent", made / "parent", "--json"]
    published = clanker("sample", "me/drafter", *flags, env=hub.env()).json()
    assert published["passes"] < published["new_tokens"]
