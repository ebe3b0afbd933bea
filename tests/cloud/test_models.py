"""Each kind of model trains through the Modal launcher, and a run is served there."""

import json
import shutil

import pytest

from clanker.cloud.ledger import Ledger
from tests.support.commands import clanker
from tests.support.drafters import DRAFT, make_stock_parent, write_prompts
from tests.support.models import make_parent
from tests.support.runs import status
from tests.support.tasks import write_homes_task

APP = "clanker-diffusion-serve-mine"


@pytest.mark.slow
def test_blocks_and_convert_train_and_each_session_finds_the_parent(
    modal, flags, corpus, data, hub, run, tmp_path
):
    modal.run(*flags, "--recipe", "blocks", "--steps", 4).ok()
    assert (status(run).state, status(run).objective) == ("finished", "block")

    make_parent(parent := tmp_path / "parent", data)
    repo = hub.add_repo("org/parent", {path.name: path.read_bytes() for path in parent.iterdir()})
    convert = ["--recipe", "convert", "--source", corpus, "--device", "cpu", "--val-every", 0]
    convert += ["--seq-len", 32, "--batch", 4, "--steps", 4]
    clanker("launch", *convert, "--init-from", parent, "--run", "twin", cwd=tmp_path).ok()
    origins = {"folder": parent, "hub": "org/parent"}
    modal.extra_env |= hub.env()
    for name, origin in origins.items():
        modal.run(*convert, "--init-from", origin, "--run", name, "--stop-at-step", 2).ok()

    shutil.rmtree(parent)
    repo.commit("retrain", {"model.safetensors": b"other weights"})
    modal.extra_env |= hub.env()  # with an empty cache, as a new container has
    expected = status(tmp_path / "checkpoints/twin").weights_sha256
    for name in origins:
        modal.run("--run", name, "--device", "cpu").ok()
        assert status(run.with_name(name)).weights_sha256 == expected


@pytest.mark.slow
def test_a_drafter_trains_is_timed_and_is_exported_there(modal, data, tmp_path):
    make_stock_parent(parent := tmp_path / "parent", data, "gemma3_text")
    prompts, name = write_prompts(tmp_path / "prompts.jsonl"), ["--run", "mine"]
    flags = [*DRAFT, *name, "--init-from", parent, "--source", prompts, "--steps", 4]
    modal.run(*flags, "--stop-at-step", 1).ok()
    assert "--speed" in modal.run(*flags).ok().err
    said = modal.run("eval", *name, "--speed", "--prompt-file", prompts, "--limit", 1).ok().out
    assert "times the speed" in said
    modal.run("export", *name, "--out", tmp_path / "out").ok()
    assert "times the speed" in (tmp_path / "out/README.md").read_text()
    modal.run("serve", *name).refused("engine")


@pytest.mark.slow
def test_a_lora_is_scored_on_tasks_there_and_the_scores_stay_with_it(
    modal, chat_run, run, tmp_path
):
    shutil.copytree(chat_run, run.with_name("homes"))
    tuning = ["--init-from", "homes", "--recipe", "blocks", "--lora-rank", 4, "--epochs", 0.1]
    modal.run(*tuning, "--source", chat_run.parents[1] / "talks.jsonl", "--run", "mine").ok()
    modal.extra_env["HF_HOME"] = str(tmp_path / "home")
    tasks = ["--tasks", "homes", "--task-dir", write_homes_task(tmp_path), "--chat"]
    said = modal.run("eval", "--run", "mine", *tasks, "--against", "homes").ok().out
    assert "80.0 ± 20.0 (chance 25.0)" in said and "First minus second" in said
    modal.run("download", "--run", "mine", "--whole", "--out", tmp_path / "runs/mine").ok()
    assert "80.0 ± 20.0" in clanker("runs", "--runs-root", tmp_path / "runs").ok().out
    modal.run("export", "--run", "mine", "--format", "peft", "--out", tmp_path / "out").ok()
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_a_run_is_served_behind_a_token_on_a_gpu_that_stops_when_idle(modal, run, twin):
    modal.run("serve", "--run", "mine").refused("no run mine")
    shutil.copytree(twin, run)
    said = modal.run("serve", "--run", "mine", "--gpu", "A10", "--seed", 3).ok().out
    assert ".invalid/v1" in said
    assert f"modal app stop {APP}" in said
    _, definition = modal.web_function(APP)
    scaling = definition.autoscaler_settings
    assert definition.webhook_config.requires_proxy_auth
    assert definition.resources.gpu_config.gpu_type == "A10"
    assert (scaling.min_containers, scaling.max_containers, scaling.scaledown_window) == (0, 1, 60)
    assert not modal.calls

    request = json.dumps({"model": "run", "prompt": "The cat", "max_tokens": 8}).encode()
    code, body = modal.post(APP, "/v1/completions", request)
    sample = ["--prompt", "The cat", "--max-new-tokens", 8, "--seed", 3, "--json"]
    assert code == 200, body
    text = json.loads(body)["choices"][0]["text"]
    assert text and clanker("sample", run, *sample).json()["text"].endswith(text)
    assert Ledger(run.parent, "mine").account().spent > 0

    for weights in run.glob("step-*/weights*"):
        weights.write_bytes(b"")
    code, body = modal.post(APP, "/v1/completions", request)
    assert (code, b"no checkpoint that is whole" in body) == (500, True)
    assert [call.starts for call in modal.calls.values()] == [1, 1]
