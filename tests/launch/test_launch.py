import shutil
import signal

import pytest

from clanker.recipe.files import read_recipe
from tests.support.commands import WAIT_FOR_SAVES, Command, clanker, twin_flags
from tests.support.runs import assert_close_weights, documents, last_step, status, write_jsonl

AN_A100 = (
    "import clanker.launch.launcher as launcher\n"
    "launcher.probe = lambda _: launcher.Gpus(1, 'NVIDIA A100-SXM4-80GB')"
)


@pytest.fixture
def flags(corpus):
    return ["launch", *twin_flags(corpus), "--run", "mine"]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "checkpoints/mine"


def test_a_run_with_its_own_options_resumes_on_its_name_alone(flags, run, twin, tmp_path):
    clanker(*flags, "--stop-at-step", 5, cwd=tmp_path).ok()
    clanker("launch", env={"CLANKER_RUN": "mine", "CLANKER_STOP_AT_STEP": "9"}, cwd=tmp_path).ok()
    assert status(run).step == 9
    shutil.rmtree(tmp_path / "data")
    assert "Rebuilding" in clanker("launch", "--run", "mine", cwd=tmp_path).ok().err
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert clanker("status", "mine", "--json", cwd=tmp_path).json()["state"] == "finished"


def test_other_data_options_are_refused_and_another_run_gets_its_own_folder(
    flags, corpus, tmp_path
):
    clanker(*flags, "--prepare-only", cwd=tmp_path).ok()
    clanker(*flags, "--vocab-size", 310, cwd=tmp_path).refused("--vocab-size is 310", "has 300")
    other = write_jsonl(tmp_path / "other.jsonl", documents(seed=1))
    clanker("launch", "--run", "mine", "--source", other, cwd=tmp_path).refused(other, corpus)
    moved = shutil.copy(corpus, tmp_path)
    clanker("launch", "--run", "mine", "--source", moved, "--prepare-only", cwd=tmp_path).ok()
    clanker(*flags, "--run", "same", "--prepare-only", cwd=tmp_path).ok()
    assert len(list((tmp_path / "data").iterdir())) == 1
    clanker(*flags, "--run", "new", "--vocab-size", 310, "--prepare-only", cwd=tmp_path).ok()
    assert len(list((tmp_path / "data").iterdir())) == 2


def test_a_recipe_file_can_name_the_data(corpus, tmp_path):
    (tmp_path / "r.toml").write_text(
        f"size = 'tiny'\n[data]\nsource = ['{corpus}']\nvocab_size = 280\n"
    )
    clanker("launch", "--recipe", "r.toml", "--prepare-only", cwd=tmp_path).ok()
    assert read_recipe(tmp_path / "checkpoints/tiny/recipe.toml").data.vocab_size == 280


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("p._has_driver = lambda: False", "no NVIDIA driver"),
        (
            "torch.version.cuda = '13.0'; torch.cuda.is_available = lambda: False\n"
            "import clanker.launch.launcher as launcher; launcher.probe = lambda _: p.try_gpus()",
            "older than its CUDA 13.0",
        ),
    ],
)
def test_a_gpu_size_without_a_gpu_is_refused_before_prep(tmp_path, hook, cause):
    result = clanker("launch", cwd=tmp_path, hook=f"import clanker.devices.probe as p\n{hook}")
    result.refused("08b needs a GPU", cause, "--device cpu")
    assert not list(tmp_path.glob("*/*"))


def test_the_plan_comes_first_and_many_passes_need_a_budget(corpus, tmp_path):
    result = clanker("launch", "--source", corpus, "--vocab-size", 300, cwd=tmp_path, hook=AN_A100)
    result.refused("the whole run costs $", "would finish in this one", "--budget-hours", "times")
    assert not (tmp_path / "checkpoints/08b").exists()


def test_two_ranks_from_the_launcher(flags, run, twin, tmp_path):
    assert "2 x cpu" in clanker(*flags, "--ranks", 2, cwd=tmp_path).ok().err
    assert_close_weights(run, twin)


def test_smoke_measures_and_leaves_the_run_untouched(flags, hub, tmp_path):
    result = clanker(*flags, "--smoke", "--hf-repo", "you/name", cwd=tmp_path, env=hub.env()).ok()
    assert "tokens/s" in result.out and "you/name can be written" in result.out
    files = (path for path in (tmp_path / "checkpoints").rglob("*") if path.is_file())
    assert {path.parent.parent.name for path in files} == {".smoke-results"}
    assert list(hub.files("you/name")) == [".gitattributes"]


@pytest.mark.slow
def test_a_chain_restarts_after_crashes_until_the_budget_is_spent(flags, run, twin, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nsteps = []\n"
        "def audit(event, args):\n"
        "    if event == 'open' and str(args[0]).endswith('metrics.jsonl') and args[1] == 'a':\n"
        f"        if not steps: exec({WAIT_FOR_SAVES!r}, {{}})\n"
        "        steps.append(event)\n"
        "        if len(steps) > 10: os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(audit)\n"
    )
    result = clanker(
        *flags, "--chain", "--ckpt-every", 4, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}
    ).ok()
    assert result.err.count("exit code 137") == 2
    assert status(run).weights_sha256 == status(twin).weights_sha256


@pytest.mark.slow
def test_a_chain_stops_at_the_failure_limit_at_bad_usage_and_on_a_signal(flags, run, tmp_path):
    result = clanker(*flags, "--chain", "--hours", 1e-6, cwd=tmp_path)
    assert (result.code, result.out.count("No step was taken")) == (1, 3)
    clanker(*flags, "--chain", "--batch", 5, cwd=tmp_path).refused("--batch is 5")
    command = Command(*flags, "--chain", "--steps", 10**6, cwd=tmp_path).until(
        lambda: last_step(run)
    )
    command.send(signal.SIGTERM)
    assert (command.wait().code, status(run).step) == (143, last_step(run))
