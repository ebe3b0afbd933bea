import itertools
import json
import shutil
import signal

import pytest
import torch

from clanker.recipe.files import read_recipe
from clanker.run_folder.run import RunFolder
from tests.support.commands import (
    KILL,
    OWN_CLOCK,
    STEP,
    WAIT_FOR_SAVES,
    Command,
    before_call,
    clanker,
)
from tests.support.runs import (
    assert_close_weights,
    documents,
    flip_a_byte,
    logged,
    status,
    steps_on_disk,
    tensors,
    write_jsonl,
)


def test_stops_at_stage_edges_resume_bit_for_bit(train, run, twin):
    stages = logged(twin, "stage")
    edges = [step for (step, one), (_, other) in itertools.pairwise(stages) if one != other]
    assert len(edges) >= 2
    for stop in sorted({1, 10, *edges, edges[0] + 1}):
        clanker(*train, "--stop-at-step", stop).ok()
        assert (status(run).state, status(run).step) == ("paused", stop)
    clanker(*train).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256
    ours, theirs = tensors(run), tensors(twin)
    assert any("momentum" in name for name in ours)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert logged(run) == logged(twin)


def test_one_command_starts_continues_then_says_finished(train, run):
    assert "Run the same command" in clanker(*train, "--stop-at-step", 5).ok().out
    assert "from step 5" in clanker("train", "--ckpt-dir", run).ok().err
    before = status(run)
    assert "finished" in clanker(*train).ok().out
    assert status(run) == before
    assert (before.state, before.step, before.tokens, before.progress) == ("finished", 20, 2560, 1)


def test_steps_past_a_kill_are_read_back_once(train, run, twin):
    hook = WAIT_FOR_SAVES + before_call(STEP, f"if calls == 15: {KILL}")
    assert clanker(*train, "--ckpt-every", 10, hook=hook).code == -signal.SIGKILL
    assert (status(run).state, status(run).step, status(run).last_step) == ("paused", 10, 14)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"event": "step", "st')
    clanker(*train).ok()
    assert logged(run) == logged(twin)
    assert all(json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines())


def test_validation_never_changes_the_weights(train, run, twin):
    assert "validation bound" in clanker(*train, "--val-every", 7).ok().err
    assert status(run).weights_sha256 == status(twin).weights_sha256
    (best,) = RunFolder(run).checkpoints("best")
    assert not list(best.path.glob("optimizer*"))
    assert best.record.val_nelbo >= status(run).val_nelbo or best.step < 20


def test_a_failing_validation_loses_nothing(train, run, twin):
    hook = before_call(
        "clanker.training.engines.pytorch.engine:token_losses", "raise torch.OutOfMemoryError('no')"
    )
    assert "Validation failed" in clanker(*train, "--val-every", 7, hook=hook).ok().err
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_the_save_comes_before_the_validation(train, run):
    hook = before_call(
        "clanker.training.session:Session._validate", f"args[0].leader.saver.wait(); {KILL}"
    )
    clanker(*train, "--val-every", 7, hook=hook)
    assert status(run).step == 7


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--batch", 8], ["--batch is 8", "has 4"]),
        (["--recipe", "plain"], ["plain", "default"]),
        (["--size", "base"], ["base", "tiny"]),
    ],
)
def test_a_conflict_is_refused_with_both_values(train, twin, run, flags, words):
    shutil.copytree(twin, run)
    clanker(*train, *flags).refused(*words)


def test_the_stored_recipe_starts_an_equal_run(data, run, twin):
    flags = ["--recipe", twin / "recipe.toml", "--steps", 20, "--val-every", 0]
    clanker("train", "--data-dir", data, "--ckpt-dir", run, *flags).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_a_recipe_file_gives_a_batch_ramp_and_longer_rows(train, run, tmp_path):
    (tmp_path / "ramp.toml").write_text(
        "[optimizer]\nkind = 'adamw'\nmatrix_lr = 0.001\n"
        "[[stages]]\nuntil = 0.5\nbatch = 2\n[[stages]]\nuntil = 1\nrow_len = 64\nbatch = 3\n"
    )
    clanker(*train, "--recipe", tmp_path / "ramp.toml").ok()
    assert status(run).tokens == 10 * 2 * 32 + 10 * 3 * 64


def test_other_data_is_refused_by_name_and_moved_data_accepted(train, run, data, tmp_path):
    clanker(*train, "--stop-at-step", 3).ok()
    text = write_jsonl(tmp_path / "other.jsonl", [d.upper() for d in documents()])
    clanker("prep", "--out-dir", tmp_path / "other", "--source", text, "--vocab-size", 300).ok()
    clanker(*train, "--data-dir", tmp_path / "other").refused("tokenizer.json")
    moved = shutil.copytree(data, tmp_path / "moved")
    clanker(*train, "--data-dir", moved, "--stop-at-step", 4).ok()
    shutil.copy(tmp_path / "other/tokenizer.json", moved)
    clanker(*train, "--data-dir", moved).refused("tokenizer.json")
    shutil.copy(data / "tokenizer.json", moved)
    flip_a_byte(moved / "train-00000.safetensors")
    clanker(*train, "--data-dir", moved).refused("train-00000.safetensors")


def test_the_learning_rate_follows_progress_alone(train, run):
    clanker(*train, "--stop-at-step", 4).ok()
    clanker(*train, "--steps", 40, "--stop-at-step", 12).ok()
    clanker(*train, "--steps", 18).ok()
    recipe, progress = (
        read_recipe(run / "recipe.toml"),
        [0, *(p for _, p in logged(run, "progress"))],
    )
    expected = [recipe.lr_scale(p) * recipe.optimizer.matrix_lr for p in progress[:-1]]
    assert [lr for _, lr in logged(run, "lr")] == pytest.approx(expected)
    gains = [after - before for before, after in itertools.pairwise(progress)]
    assert gains == pytest.approx([1 / 20] * 4 + [0.8 / 36] * 8 + [(0.8 - 6.4 / 36) / 6] * 6)
    assert status(run).state == "finished"


def test_a_budget_already_spent_is_refused(train):
    clanker(*train, "--stop-at-step", 8).ok()
    clanker(*train, "--steps", 8).refused("already spent 8 steps")


def test_a_finished_run_goes_on_from_before_its_decay(train, run, twin):
    shutil.copytree(twin, run)
    (branch,) = (c.step for c in RunFolder(run).checkpoints() if c.record.pre_decay)
    assert f"Going on from step {branch}" in clanker(*train, "--steps", 40).ok().err
    assert [step for step, _ in logged(run)] == list(range(1, 41))
    assert logged(run, "lr")[branch] == logged(twin, "lr")[branch]
    assert sorted(stages := [s for _, s in logged(run, "stage")]) == stages
    assert steps_on_disk(run)[0] == branch
    assert status(run / "finished-00000020").weights_sha256 == status(twin).weights_sha256


def test_an_hours_budget_anneals_to_its_end_across_time_boxes(train, run):
    hours = [*train[:-2], "--budget-hours", 3 / 3600]
    hook = OWN_CLOCK + before_call(STEP, "spend(0.11)")
    clanker(*hours, "--stop-at-step", 3, hook=hook).ok()
    assert 0 < status(run).progress < 1
    clanker(*hours, hook=hook).ok()
    assert status(run).state == "finished"
    assert sum(seconds for _, seconds in logged(run, "seconds")) == pytest.approx(3, abs=0.11)


def test_a_second_trainer_is_refused_and_a_dead_one_blocks_nobody(train, run):
    first = Command(*train, hook=before_call(STEP, "if calls == 3: time.sleep(100)")).until_said(
        "step 1 "
    )
    assert status(run).state == "running"
    clanker(*train).refused("Another process")
    first.send(signal.SIGKILL)
    first.wait()
    assert status(run).state == "paused"
    clanker(*train).ok()


def test_compiled_and_eager_runs_load_one_anothers_checkpoints(train, run, twin):
    traced = (  # the real tracing, without the minutes that generating C++ takes
        "import dataclasses, clanker.devices.kernel_choice as h\nfastest = h.fastest_kernels\n"
        "h.fastest_kernels = lambda *a: dataclasses.replace(fastest(*a), compiler='aot_eager')"
    )
    clanker(*train, "--stop-at-step", 5).ok()
    assert (
        ", compiled"
        in clanker(*train, "--stop-at-step", 12, "--compile", "on", hook=traced).ok().err
    )
    clanker(*train, "--recompute", "--micro-batch", 3).ok()
    assert_close_weights(run, twin)


def test_init_from_takes_weights_and_tokenizer_to_other_data(trained, tmp_path, run):
    text = write_jsonl(tmp_path / "other.jsonl", documents(seed=1))
    flags = ["--run", "next", "--init-from", trained, "--source", text, "--steps", 3]
    clanker("launch", *flags, cwd=tmp_path).ok()
    new = tmp_path / "checkpoints/next"
    recipe = read_recipe(new / "recipe.toml")
    assert (recipe.base, recipe.model) == ("adapt", read_recipe(trained / "recipe.toml").model)
    assert all(stage.objective == "diffusion" for stage in recipe.stages)
    assert logged(new)[0][1] < logged(trained)[0][1] / 2
    clanker("launch", *flags, cwd=tmp_path).ok()
    clanker("prep", "--out-dir", tmp_path / "own", "--source", text, "--vocab-size", 290).ok()
    arguments = ["--data-dir", tmp_path / "own", "--ckpt-dir", run, "--init-from", trained]
    clanker("train", *arguments).refused("--tokenizer")
