"""The real `modal` command and Modal's real container runtime, against the loopback server."""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clanker.cloud.laptop import IMAGE_CUDA
from clanker.cloud.ledger import Ledger
from tests.support.commands import ROOT, clanker, wait_for
from tests.support.hub import TOKEN
from tests.support.modal_server import rates_at
from tests.support.runs import assert_close_weights, last_step, status


def test_a_session_preps_on_cpus_then_trains_and_resumes_on_its_name_alone(modal, flags, run, twin):
    first = modal.run(*flags, "--gpu", "h100!", "--stop-at-step", 12).ok()
    assert re.search(r"0\.1 h on h100! costs about \$0\.48 .* at most \$1\.67", first.out)
    assert "--detach" in first.out
    assert first.err.index("text in 'text'") < first.err.index("goes from the start")
    (prepare,), (train,) = modal.named("prepare"), modal.named("train")
    assert not prepare.definition.resources.gpu_config.count
    assert train.definition.resources.gpu_config.gpu_type == "H100!"
    assert train.definition.timeout_secs == 360 + 900
    assert "step-00000012" in modal.commits[-1]
    assert modal.volume_versions == {
        "clanker-diffusion-data": 2,
        "clanker-diffusion-checkpoints": 1,
    }

    modal.run("--run", "mine", "--batch", 8).refused("--batch is 8", "has 4")
    assert len(modal.calls) == 3
    last = modal.run("--run", "mine", verb=("run", "--detach")).ok()
    assert "Without" not in last.out
    assert "Try `modal run modal_app.py sample --run mine`" in last.err
    assert "clanker-diffusion-checkpoints:/mine/step-00000020" in last.err
    assert str(modal.scratch) not in last.err
    assert status(run).weights_sha256 == status(twin).weights_sha256


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--hours", 30], "chain"),
        (["--hours", 0], "--hours"),
        (["--gpu", "A1000"], "A100-80GB"),
        (["--gpu", "H100:9"], "from 1 to 8"),
        (["--gpu", "A10:8"], "from 1 to 4"),
        (["--size", "huge"], "tiny, base"),
        (["--run", "../x"], "cannot name a run"),
        (["--source", "missing.txt"], "missing.txt"),
        (["chain", "--cron", "at night"], "--cron"),
        (["stauts"], "status"),
        (["--size", "tiny", "--detach"], "modal run --detach modal_app.py"),
    ],
)
def test_bad_options_are_refused_before_anything_is_built(modal, arguments, words):
    modal.laptop_extras = ["cronsim"]
    modal.run(*arguments).refused(words)
    assert modal.requests == []


@pytest.mark.parametrize("verb", ["status", "stop", "download"])
def test_a_run_that_is_not_there_is_answered_with_how_to_list_them(modal, verb):
    modal.run(verb).refused("no run 08b", "modal run modal_app.py list")


def test_help_is_ours(modal):
    result = modal.run("--help").ok()
    assert "--max-dollars" in result.out
    assert "--rope-scale" in result.out


def test_the_laptop_of_these_tests_lacks_what_modal_does_not_bring(modal, tmp_path):
    modal.app_file = tmp_path / "app.py"
    modal.app_file.write_text("import click, filelock")
    with pytest.raises(AssertionError, match=r"only `modal`.*No module named 'filelock'"):
        modal.run()


@pytest.mark.slow
def test_preemptions_and_kills_end_with_the_twins_weights(modal, flags, run, twin, slow_steps):
    client = modal.start(*flags, "--ckpt-every", 3, verb=("run", "--detach"))
    harms = [
        modal.preempt,
        lambda _: modal.kill(modal.named("coordinate")[0]),
        modal.preempt,
        modal.kill,
    ]
    for step, harm in zip((2, 6, 8, 14), harms, strict=True):
        wait_for(lambda step=step: last_step(run) >= step or client.poll() is not None, 200)
        assert client.poll() is None, modal.finish(client).err
        harm(modal.named("train")[-1])
    modal.finish(client).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert [call.starts for call in modal.named("train")] == [3, 1]
    assert (modal.named("coordinate")[0].starts, len(modal.named("prepare"))) == (2, 1)
    sessions = [json.loads(line) for line in (run / "metrics.jsonl").open() if '"session"' in line]
    (deadline,) = {float(re.search(r"--deadline=(\S+)", s["command"])[1]) for s in sessions}
    began = modal.named("train")[0].spans[0][0]
    assert began + 350 < deadline < began + 390
    assert sessions[-1]["time"] < deadline
    trainers = [pid for pid, _ in itertools.groupby(slow_steps.read_text().split())]
    assert len(trainers) == len(set(trainers)) == 4  # none took a step after the next had begun
    assert any("step-00000003" in saved or "step-00000006" in saved for saved in modal.commits[:-8])


@pytest.mark.slow
def test_a_second_session_is_refused_and_stop_saves(modal, flags, run, slow_steps, hub):
    modal.extra_env |= hub.env()
    client = modal.start(*flags, "--steps", 10_000, "--hf-repo", "you/name")
    wait_for(lambda: last_step(run), 200)
    modal.run("--run", "mine").refused("A session of mine is running")
    assert (
        json.loads(re.search("^{.*", modal.run("status", "--run", "mine", "--json").out, re.M)[0])[
            "state"
        ]
        == "running"
    )
    modal.run("push", "--run", "mine").refused("modal run modal_app.py stop --run mine")
    said = modal.run("stop", "--run", "mine").ok().out
    assert f"mine has stopped.\nStep {last_step(run)} is saved" in said
    assert "modal run modal_app.py push --run mine" in said
    modal.finish(client).ok()
    assert status(run).step == last_step(run)
    assert len(modal.named("train")) == 1


@pytest.mark.slow
def test_a_run_moves_to_a_box_and_back_through_the_mirror(modal, flags, run, twin, hub, tmp_path):
    settings = hub.env()
    modal.extra_env |= {name: value for name, value in settings.items() if name != "HF_TOKEN"}
    modal.run(*flags, "--hf-repo", "you/name").refused("403")
    assert not modal.named("train")
    mirror = ["--hf-repo", "you/name", "--mirror-data"]
    modal.run(*flags, *mirror, "--stop-at-step", 5, env={"HF_TOKEN": TOKEN}).ok()
    (box := tmp_path / "box").mkdir()
    assert (
        "from step 5"
        in clanker("launch", *mirror, "--stop-at-step", 13, env=settings, cwd=box).ok().err
    )
    modal.run(*mirror, "--secret", "hub").refused("modal secret create")
    modal.secrets["st-hub"] = {"HF_TOKEN": TOKEN}
    result = modal.run(*mirror, "--secret", "hub").ok()
    assert "from step 13" in result.err
    assert TOKEN not in result.err
    assert status(run).weights_sha256 == status(twin).weights_sha256


def use_every_verb(modal, flags, run, hub, tmp_path):
    (recipe := tmp_path / "my recipe.toml").write_text("seed = 7\n")
    flags = [*flags, "--recipe", recipe]
    modal.extra_env |= hub.env()
    modal.run("prep", *flags).ok()
    assert (status(run).step, modal.named("train")) == (0, [])
    assert "smoke run passed" in modal.run("smoke", *flags).ok().err
    assert status(run).last_step == 0
    modal.run(*flags).ok()
    assert "seed = 7" in (run / "recipe.toml").read_text()

    modal.requests.clear()
    shown = modal.run("status", "--run", "mine").ok().out
    assert "mine: finished" in shown
    assert "Try `modal run modal_app.py sample --run mine`" in shown
    assert re.search(r"^mine +finished +20 +100\.0% +\$0\.\d\d$", modal.run("list").ok().out, re.M)
    assert "No session" in modal.run("stop", "--run", "mine").ok().out
    modal.run("download", "--run", "mine", "--out", tmp_path / "weights").ok()
    modal.run("download", "--run", "mine", "--out", tmp_path / "whole", "--whole").ok()
    assert "AppCreate" not in modal.requests  # so no image is built, and no container started
    assert status(tmp_path / "whole").weights_sha256 == status(run).weights_sha256

    (prompts := tmp_path / "prompts.csv").write_text("id,opening\n1,A bird\n")
    sample = ["--prompt", "The cat's $HOME", "--prompt-file", prompts, "--text-field", "opening"]
    sample += ["--max-new-tokens", 8, "--json"]
    first, second = clanker("sample", tmp_path / "weights", *sample).ok().json_lines()
    shown = modal.run("sample", "--run", "mine", *sample).ok().out
    assert json.dumps(first["text"]) in shown and json.dumps(second["text"]) in shown
    assert '"nelbo"' in modal.run("eval", "--run", "mine", "--json").ok().out
    modal.run("export", "--run", "mine", "--out", tmp_path / "export").ok()
    assert clanker("sample", tmp_path / "export", *sample).ok().out

    assert "is served at" in modal.run("serve", "--run", "mine").ok().out
    modal.run("push", "--run", "mine").refused("mine has no mirror")
    modal.run("push", "--run", "mine", "--hf-repo", "you/name").ok()
    assert hub.steps("you/name")[-1] == 20
    sent_bytes = Ledger(run.parent, "mine").account().egress_bytes
    assert 0.5 < sent_bytes / sum(map(len, hub.files("you/name").values())) < 1.5
    modal.run(verb=("deploy",)).ok()
    nightly = ["chain", "--hf-repo", "you/name", "--cron", "0 22 29 2 *"]
    assert "Chain of mine: " in modal.run(*nightly).ok().out  # the mirror names the run
    assert "mine: paused" in modal.run("chain", "--hf-repo", "you/name", "--pause").ok().out
    modal.run("chain", "--cron", "at night").refused("--cron")


@pytest.mark.slow
def test_the_verbs_on_existing_volumes_of_the_other_versions(modal, flags, run, hub, tmp_path):
    modal.volume_versions |= {"clanker-diffusion-data": 1, "clanker-diffusion-checkpoints": 2}
    use_every_verb(modal, flags, run, hub, tmp_path)


@pytest.mark.network
def test_the_verbs_from_python_3_10_with_modal_1_6_4_and_click_8_1(
    modal, flags, run, hub, tmp_path
):
    """If this fails and the test above passes, the laptop imports something newer than these."""
    found = [*Path.home().glob(".pyenv/versions/3.10*/bin/python"), shutil.which("python3.10")]
    if not found[0]:
        pytest.skip("needs Python 3.10")
    subprocess.run([found[0], "-m", "venv", venv := tmp_path / "laptop"], check=True)
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", "modal==1.6.4", "click<8.2"], check=True
    )
    modal.laptop_python = venv / "bin/python"
    (client := tmp_path / "client").mkdir()  # Modal gives containers the laptop's version
    for package in ("modal", "modal_proto", "modal_version"):
        (client / package).symlink_to(venv / "lib/python3.10/site-packages" / package)
    modal.extra_env["PYTHONPATH"] = str(client)
    modal.has_payment_method = False
    modal.run(*flags).refused("without a payment method")
    modal.has_payment_method, modal.is_past_spend_limit = True, True
    modal.run(*flags).refused("reached its spend limit")
    modal.is_past_spend_limit, modal.rates = False, rates_at(gpu=4, core=0.1, gib=0.01)
    modal.run("--gpu", "A1000").refused("Unknown GPU")
    modal.run("--no-such-flag").refused("--no-such-flag")
    use_every_verb(modal, flags, run, hub, tmp_path)
    assert "--dollars-per-hour=4.750" in (run / "metrics.jsonl").read_text()
    subprocess.run([venv / "bin/pip", "install", "--quiet", "modal<1.6.4"], check=True)
    modal.run("list").refused("too old", "pip install --upgrade modal")


@pytest.mark.slow
def test_a_chain_of_three_sessions_finishes_and_then_starts_nothing(modal, flags, run, twin, hook):
    modal.run("chain", *flags).refused("modal deploy")
    modal.run(verb=("deploy",)).ok()
    # Each session is stopped after eight steps, as its time box would on a slower machine.
    hook(
        "if any(a.startswith('--deadline=1') for a in sys.orig_argv):\n"
        "    import itertools; from clanker.training.timebox import TimeBox\n"
        "    steps = itertools.count(1); note = TimeBox.note_step\n"
        "    end = lambda box: setattr(box, 'deadline', 0)\n"
        "    TimeBox.note_step = lambda b, *s: end(b) if next(steps) > 8 else note(b, *s)\n"
    )
    modal.run("chain", *flags).ok()
    for sessions in (1, 2, 3, 3, 3):
        wait_for(modal.is_idle, 200)
        assert len(modal.named("coordinate")) == sessions, modal.logs()
        modal.tick(), modal.tick()
    wait_for(modal.is_idle)
    assert (len(modal.named("coordinate")), len(modal.named("train"))) == (3, 3)
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert "ended, since the run is finished. 3 sessions" in modal.run("chain", "--list").ok().out


@pytest.mark.slow
def test_the_spending_limit_and_the_failure_limit_each_stop_a_chain(modal, flags, run):
    modal.run(verb=("deploy",)).ok()
    modal.run("chain", *flags, "--run", "broken", "--device", "cuda").ok()
    for _ in range(4):
        wait_for(modal.is_idle, 200)
        modal.tick()
    assert len(modal.named("train")) == 3

    endless = [*flags, "--steps", 10**6, "--hours", 0.007, "--gpu", "B200", "--max-dollars", 0.065]
    modal.run("chain", *endless).ok()
    for _ in range(3):
        wait_for(modal.is_idle, 200)
        modal.tick()
    wait_for(modal.is_idle, 200)
    listing = modal.run("chain", "--list").ok().out
    assert "broken: ended, since 3 sessions in a row made no progress" in listing
    assert "mine: ended, since the spending limit is reached" in listing
    bills = modal.root.glob("checkpoints/.bills/mine/*.json")
    assert 0.03 < sum(json.loads(path.read_text()).get("dollars", 0) for path in bills) < 0.075
    manual = modal.run("--run", "mine")
    assert manual.code == 2 and "spending limit" in manual.out and "Traceback" not in manual.out


@pytest.mark.network
def test_the_images_install_commands_are_enough_to_prep_and_train(modal, flags, run, tmp_path):
    modal.run(verb=("deploy",)).ok()
    venv = tmp_path / "clean"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (image,) = [i for i in modal.images if "/.requirements.txt" in str(i.dockerfile_commands)]
    for file in image.context_files:
        (tmp_path / file.filename.lstrip("/")).write_bytes(file.data)
    ours = modal.images[modal.images.index(image) :]
    commands = [line for i in ours for line in i.dockerfile_commands if line.startswith("RUN")]
    assert len(commands) == 2
    for command in commands:
        arguments = shlex.split(command.replace(" /.", f" {tmp_path}/."))[2:]
        subprocess.run([venv / "bin/python", *arguments, "--quiet"], check=True)
    import modal as client  # which Modal itself puts into every container

    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", f"modal=={client.__version__}"], check=True
    )
    modal.python = str(venv / "bin/python")
    offline = {"WANDB_MODE": "offline"}
    modal.run(*flags, "--tracker", "tensorboard", "--tracker", "wandb", env=offline).ok()
    assert status(run).state == "finished"
    assert list(run.glob("tensorboard/events*")) and list(run.glob("wandb/offline-run-*"))


@pytest.mark.network
def test_the_images_torch_has_the_cuda_that_the_warning_for_a_b300_names():
    (version,) = re.findall(r"^torch==(.+)$", (ROOT / "requirements.txt").read_text(), re.M)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    exactly = f"torch==={version}"  # and no local build, such as +cpu
    report = json.loads(subprocess.check_output([*pip, "--no-deps", "--report=-", exactly]))
    needs = "\n".join(report["install"][0]["metadata"]["requires_dist"])
    assert re.findall(r"^cuda-toolkit.*?==(\d+\.\d+)", needs, re.M) == [IMAGE_CUDA]


@pytest.mark.slow
def test_a_run_starts_from_a_model_on_the_laptop(modal, corpus, run, twin, tmp_path):
    clanker("export", twin, "--out", source := tmp_path / "source").ok()
    flags = ["--run", "mine", "--init-from", source, "--source", corpus, "--device", "cpu"]
    modal.run(*flags, "--batch", 4, "--steps", 2, "--val-every", 0).ok()
    assert 'base = "adapt"' in (run / "recipe.toml").read_text()
    assert_close_weights(run, twin, tolerance=0.1)


def test_a_machine_without_a_modal_token_is_told_what_to_run(modal):
    modal.run("list", env={"MODAL_TOKEN_ID": "", "MODAL_TOKEN_SECRET": ""}).refused("modal setup")
