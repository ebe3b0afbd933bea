import json
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from clanker.cli import launch
from clanker.cli.main import COMMANDS
from tests.support.commands import ROOT, clanker, clean_environment
from tests.support.runs import status

HEAVY = {"torch", "datasets", "modal", "numpy", "huggingface_hub", "transformers", "pyarrow"}


def imported_by(*arguments, cwd):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(), cwd=cwd
    )
    assert result.returncode == 0, result.stderr
    return {
        line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()
    }


def test_help_status_and_plan_import_nothing_heavy(twin):
    for arguments in (["--help"], ["status", twin], ["plan"]):
        assert not HEAVY & imported_by("-m", "clanker", *arguments, cwd=ROOT)


def test_the_scripts_work_from_any_folder_and_training_needs_no_cloud_library(train, tmp_path, run):
    for name in ("model.py", "sizes.py", "clanker.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong file')")
    modules = imported_by(ROOT / "train.py", *train[1:], cwd=tmp_path)
    assert HEAVY & modules == {"torch", "numpy"}
    assert status(run).state == "finished"
    for script in ("prep.py", "a100_train.py"):
        assert not HEAVY & imported_by(ROOT / script, "--help", cwd=tmp_path)


@pytest.mark.parametrize("script", ["a100_train.py", "train.py", "prep.py"])
def test_a_script_names_steps_and_files_that_exist(script):
    guide = runpy.run_path(str(ROOT / script))["__doc__"]
    steps = re.findall(r"^\d\. (\S+)\.py +(\S+)", guide, re.MULTILINE)
    assert len(steps) >= 4
    for path, name in steps:
        assert callable(pkgutil.resolve_name(f"clanker.{path.replace('/', '.')}:{name}"))
    for path in re.findall(r"(?:clanker|model)/[\w/]*(?:\.py)?", guide):
        assert (ROOT / path).exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(name):
    assert f"Example:\n    clanker {name}" in clanker(name, "--help").ok().out


def test_help_has_the_main_options_first_and_every_option_once():
    text = clanker("launch", "--help").ok().out
    places = [text.index(words) for words in ("Main options:", "  --size", "Data:", "  --weight")]
    assert places == sorted(places)
    shown = [line.split()[0] for line in text.splitlines() if line.startswith("  --")]
    declared = [option.opts[0] for option in launch.command.params if not option.hidden]
    assert sorted(shown) == sorted(declared)
    assert "[default: 08b]" in text and "x>=" not in text


def test_a_sweeps_help_speaks_of_pilots_and_offers_no_chain():
    text = " ".join(clanker("sweep", "--help").ok().out.split())
    assert "--steps N Each pilot's length" in text and "--runs-root" in text
    assert "whole run's" not in text and "--chain" not in text


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("launch --lr 3e-4", "Use --lr-scale. It multiplies"),
        ("launch --batch_size 8", "Use --batch."),
        ("launch --seq_len=512", "Use --seq-len."),
        ("launch --resume", "also resumes it"),
        ("launch --lr-scale 0.5,1", "run a sweep"),
        ("train --dataset books", "Use --data-dir."),
        ("plan --data books", "Use --source."),
        ("status --lr 1", "No such option"),
        ("sweep --lr-scale 0.5 1 2", "with commas"),
        ("sweep --n-layers 2,4", "--set model.n_layers=X,Y"),
        ("sweep --set lr=0.1,0.2", "Use --lr-scale"),
        ("plan --scale 10M", "in billions"),
        ("sample tiny Hello", "--prompt"),
        ("swep", "`clanker sweep`"),
        ("convert org/name", "--recipe convert --init-from"),
    ],
)
def test_another_trainers_word_is_answered_with_ours(typed, words):
    clanker(*typed.split()).refused(words)


def test_a_mistyped_run_or_a_sweeps_name_is_answered_with_the_runs_meant(twin, tmp_path):
    for name in ("tiny", "trial-lr_scale-1"):
        shutil.copytree(twin, tmp_path / "checkpoints" / name)
    clanker("sample", "tyni", cwd=tmp_path).refused("checkpoints has tiny.")
    clanker("report", "trial", cwd=tmp_path).refused("checkpoints has trial-lr_scale-1.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hours", -1], "--hours"),
        (["--hours", "nan"], "--hours"),
        (["--size", "huge"], "tiny, base, 08b, large"),
        (["--n-heads", 5], "must divide"),
        (["--data-dir", "nowhere"], "no data folder nowhere"),
        (["--tokens", 5], "Give only one"),
        (["--hf-repo", "name"], "you/name"),
        (["--recipe", "nothing.toml"], "nothing.toml"),
    ],
)
def test_a_wrong_value_gets_one_line_and_leaves_nothing(train, run, flags, words):
    assert clanker(*train, *flags).refused(words).err.count("\n") == 1
    assert not run.exists()


@pytest.mark.parametrize("name", ["status", "eval", "sample", "inspect", "report", "push"])
def test_a_missing_folder_is_named(name):
    clanker(name, "nowhere").refused("nowhere")


def test_eval_scores_a_run_beside_the_unigram_and_repeats_itself(trained, data):
    first = clanker("eval", trained, "--json").json()
    assert first["nelbo"] + 10 * first["stderr"] < first["unigram"]
    assert first["perplexity"] == pytest.approx(2.718281828 ** first["nelbo"])
    assert first == clanker("eval", trained / "step-00000200", "--data-dir", data, "--json").json()
    assert first["nelbo"] < clanker("eval", trained, "--seq-len", 4, "--json").json()["nelbo"]


def test_eval_on_text_and_against_another_model(trained, twin, data, tmp_path):
    held_out = clanker("inspect", data, "--split", "val", "--json").ok().out
    (tmp_path / "val.jsonl").write_text(held_out)
    own = clanker("eval", trained, "--json").json()
    both = clanker(
        "eval", trained, "--text", tmp_path / "val.jsonl", "--against", twin, "--json"
    ).json()
    assert both["bits_per_byte"] == own["bits_per_byte"]
    assert both["difference"] == pytest.approx(own["nelbo"] - both["against"]["nelbo"])
    assert both["difference"] < -10 * both["difference_stderr"]


def test_sampling_follows_its_seed_and_takes_prompts_from_anywhere(trained, tmp_path):
    def sample(*flags, **settings):
        return clanker(
            "sample", trained, "--max-new-tokens", 12, "--json", *flags, **settings
        ).json_lines()

    (tmp_path / "prompt.txt").write_bytes("7. The cat\r\n".encode("utf-16"))
    (first,) = sample("--prompt", "7. The cat")
    assert first["text"].startswith("7. The cat") and len(first["text"]) > 20
    assert sample("--prompt-file", tmp_path / "prompt.txt") == [first]
    assert sample("--prompt", "-", stdin=b"7. The cat\n") == [first]
    assert sample("--prompt", "A", "--prompt", "7. The cat")[1] == first
    assert len({line["text"] for line in sample("--samples", 4, "--seed", 1)}) > 1
    (filled,) = sample("--infill", "--prompt", "The cat <|mask:3|> the sea today.")
    assert filled["text"].startswith("The cat") and filled["text"].endswith(" the sea today.")
    assert "<|" not in filled["text"]


def test_control_characters_never_reach_the_terminal(trained):
    assert (
        clanker("sample", trained, "--prompt", "\x1b[2J", "--max-new-tokens", 2)
        .ok()
        .out.startswith("\\x1b[2J")
    )


def test_a_causal_checkpoint_says_what_it_is(train, run, tmp_path):
    clanker(*train, "--stop-at-step", 2).ok()
    assert "in the causal stage" in clanker("sample", run, "--max-new-tokens", 4).ok().err
    assert "not a diffusion model yet" in clanker("eval", run).ok().err
    assert "not a diffusion model yet" in clanker("export", run, "--out", tmp_path / "out").ok().err


def test_a_run_is_found_by_name_beside_a_folder_of_text_of_that_name(twin, tmp_path):
    shutil.copytree(twin, tmp_path / "checkpoints/books")
    (tmp_path / "books").mkdir()
    assert clanker("status", "books", "--json", cwd=tmp_path).json()["step"] == 20
    clanker("status", "./books", cwd=tmp_path).refused("no run")


def test_offline_mode_is_not_tried_again(tmp_path):
    arguments = [sys.executable, "-m", "clanker", "prep", "--out-dir", tmp_path / "data"]
    result = subprocess.run(arguments, env=clean_environment(), capture_output=True, text=True)
    assert "HF_HUB_OFFLINE" in result.stderr and "Trying again" not in result.stderr


def test_the_report_overlays_runs_and_keeps_text_as_text(trained, twin, tmp_path):
    attack = "<script>alert(1)</script>"
    event = {
        "event": "validation",
        "step": 200,
        "time": 1e10,
        "samples": [{"prompt": attack, "text": attack}],
    }
    with (trained / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")
    clanker("report", trained, twin, "--out", tmp_path / "page.html").ok()
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "trained: stage 3, diffusion" in page and "run: stage 1, causal" in page


def test_a_budget_of_one_is_singular_in_words_and_unchanged_in_json(train, tmp_path):
    run = tmp_path / "checkpoints/short"
    said = clanker(*train, "--ckpt-dir", run, "--steps", 1).ok()
    shown = [clanker(*verb, cwd=tmp_path).ok().out for verb in (["runs"], ["status", "short"])]
    assert all("1 step" in text and "1 steps" not in text for text in [said.out, *shown])
    assert clanker("status", run, "--json").json()["budget"] == "1 steps"
