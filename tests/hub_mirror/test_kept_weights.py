"""Finished weights are never removed unasked, and they and the best weights are mirrored."""

import shutil

import pytest

from clanker.run_folder.run import RunFolder
from tests.support.commands import clanker
from tests.support.runs import status

REPO = "you/name"


@pytest.mark.parametrize("store", ["repo", "bucket"])
@pytest.mark.slow
def test_finished_weights_outlive_a_budget_raised_elsewhere(train, run, hub, tmp_path, store):
    train, env = [*train, "--hf-repo", REPO, "--hf-store", store], hub.env()
    clanker(*train, env=env).ok()
    finished, published = status(run).weights_sha256, hub.files(REPO)["model.safetensors"]
    for stop in (14, 16):
        clanker(
            *train,
            "--ckpt-dir",
            tmp_path / "second",
            "--steps",
            40,
            "--stop-at-step",
            stop,
            env=env,
        ).ok()
    shutil.rmtree(tmp_path / "second")
    assert hub.steps(REPO) == [10, 14, 16]
    assert hub.files(REPO)["model.safetensors"] == published
    clanker("pull", REPO, "--step", 20, "--weights-only", "--out", tmp_path / "out", env=env).ok()
    assert (tmp_path / "out/weights-00000.safetensors").read_bytes() == published
    clanker(*train, "--steps", 40, env=env).ok()  # the first machine follows the mirror
    assert status(run / "finished-00000020").weights_sha256 == finished
    assert hub.files(REPO)["model.safetensors"] != published
    clanker("pull", REPO, "--out", tmp_path / "whole", env=env).ok()
    assert status(tmp_path / "whole/finished-00000020").weights_sha256 == finished


def test_other_finished_weights_of_the_same_step_replace_none(train, run, twin):
    shutil.copytree(twin, run)
    clanker(*train, "--steps", 22, "--stop-at-step", 20).ok()
    clanker(*train, "--steps", 30).ok()
    kept = {each.record.weights_sha256 for each in RunFolder(run).checkpoints("finished")}
    assert len(kept) == 2 and status(twin).weights_sha256 in kept


@pytest.mark.slow
def test_the_best_weights_follow_the_run_to_another_machine(train, run, hub):
    train, env = [*train, "--hf-repo", REPO], hub.env()
    for stop in (12, 14):
        clanker(*train, "--val-every", stop, "--stop-at-step", stop, env=env).ok()
    (best,) = RunFolder(run).checkpoints("best")
    clanker(*train, "--stop-at-step", 16, env=env).ok()
    shutil.rmtree(run)
    clanker(*train, env=env).ok()
    (fetched,) = RunFolder(run).checkpoints("best")
    fetched.verify()
    assert fetched.record == best.record
    assert sum("kept/best" in path and "weights" in path for path in hub.files(REPO)) == 1
    assert (
        hub.stored_bytes(REPO)
        < 4.5 * RunFolder(run).checkpoints()[0].size_bytes + 2 * best.size_bytes
    )
