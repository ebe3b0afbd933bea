import json
import shutil
import signal

import pytest

from clanker.run_folder.run import RunFolder
from clanker.serialization.hashes import sha256_of_table
from tests.formats import releases
from tests.support.commands import OWN_CLOCK, ROOT, STEP, WRITE, Command, before_call, clanker
from tests.support.runs import flip_a_byte, last_step, status, steps_on_disk, tensors

FILES = [
    "manifest.json",
    "recipe.toml",
    "tokenizer.json",
    "weights-00000.safetensors",
    "optimizer-00000.safetensors",
]
HARMS = {
    "flip": flip_a_byte,
    "truncate": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "delete": lambda path: path.unlink(),
}
# Dies at the n-th time that the writer opens a file to write, renames, or deletes.
KILL_AT = """
import sys, threading, clanker.training.saver as saver
seen = []
def count(*_):
    if threading.current_thread().name.startswith("checkpoint") or "pool" in threading.current_thread().name.lower():
        seen.append(1)
        if len(seen) == {n}: os.kill(os.getpid(), signal.SIGKILL)
def audit(event, args):
    if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (event == "open" and args[2] & 3): count()
sys.addaudithook(audit)
import clanker.run_folder.tensors as tensors
save = tensors.save_file
def torn(group, path, **kwargs):
    Path(path).write_bytes(b"half"); count(); save(group, path, **kwargs)
tensors.save_file = torn
"""  # noqa: E501


def test_a_kill_at_every_operation_of_a_save_leaves_the_old_or_the_new(train, run, tmp_path):
    clanker(*train, "--ckpt-dir", twin := tmp_path / "twin", "--stop-at-step", 7).ok()
    for stop in (2, 4):
        clanker(*train, "--stop-at-step", stop).ok()
    start, seen = shutil.copytree(run, tmp_path / "start"), set()
    for n in range(1, 100):
        shutil.rmtree(run)
        shutil.copytree(start, run)
        if (code := clanker(*train, "--stop-at-step", 6, hook=KILL_AT.format(n=n)).code) == 0:
            break
        assert code == -signal.SIGKILL
        seen.add(survivor := RunFolder(run).newest_good().step)
        result = clanker(*train, "--stop-at-step", 7).ok()
        assert f"from step {survivor}" in result.err
        assert "warning" not in result.err
        assert status(run).weights_sha256 == status(twin).weights_sha256
        assert len(RunFolder(run).folders()) == 2
    assert seen == {4, 6}
    assert 15 < n < 99


def test_a_blocked_writer_saves_the_step_asked_for_and_nothing_is_pruned(train, run, tmp_path):
    longer = [*train, "--steps", 100]
    clanker(*longer, "--ckpt-dir", tmp_path / "six", "--stop-at-step", 6).ok()
    for stop in (2, 4):
        clanker(*longer, "--stop-at-step", stop).ok()
    gate = tmp_path / "gate"
    hook = before_call(WRITE, f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    command = Command(*longer, "--ckpt-every", 2, "--stop-at-step", 30, hook=hook)
    command.until(lambda: last_step(run) == 30)
    assert (steps_on_disk(run), status(run).step) == ([2, 4], 4)
    gate.touch()
    command.wait().ok()
    assert steps_on_disk(run) == [6, 30]  # those that fell due meanwhile were skipped
    assert (
        RunFolder(run).checkpoints()[1].record.files
        == RunFolder(tmp_path / "six").checkpoints()[0].record.files
    )


def test_the_two_newest_and_the_pre_decay_one_stay(train, run):
    for stop in (3, 12, 15, 18):
        clanker(*train, "--stop-at-step", stop).ok()
    assert steps_on_disk(run) == [10, 15, 18]


def test_saves_also_follow_the_clock(train, run):
    slow = OWN_CLOCK + before_call(STEP, "spend(0.3)")
    clanker(*train, "--ckpt-minutes", 0.004, "--stop-at-step", 4, hook=slow).ok()
    assert len(steps_on_disk(run)) == 2


def test_a_damaged_checkpoint_never_counts_as_good(train, run):
    for stop in (2, 4):
        clanker(*train, "--stop-at-step", stop).ok()
    flip_a_byte(run / "step-00000004/optimizer-00000.safetensors")
    clanker(*train, "--stop-at-step", 6).ok()
    assert steps_on_disk(run) == [2, 6]


def test_weights_that_are_not_finite_are_never_saved(train, run):
    clanker(*train, "--stop-at-step", 2).ok()
    hook = before_call(
        "clanker.training.saver:Saver.save",
        "next(iter(args[0]._engine.state().weights.values()))[0] = 1e39 * torch.ones(())",
    )
    result = clanker(*train, "--stop-at-step", 4, hook=hook)
    assert (result.code, steps_on_disk(run)) == (1, [2])
    assert "is not finite" in result.err


@pytest.mark.parametrize("harm", HARMS)
def test_each_damaged_file_is_named_and_the_checkpoint_before_is_used(train, run, twin, harm):
    for name in FILES:
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(twin, run)
        HARMS[harm](run / "step-00000020" / name)
        result = clanker(*train).ok()
        assert f"step-00000020/{name}" in result.err
        assert "from step 10" in result.err
        assert status(run).weights_sha256 == status(twin).weights_sha256


@pytest.mark.parametrize("name", FILES)
def test_with_no_good_checkpoint_the_run_stops(train, run, twin, name):
    shutil.copytree(twin, run)
    for folder in RunFolder(run).folders():
        (folder / name).unlink()
    before = sorted(run.glob("step-*/*"))
    clanker(*train).refused(name)
    assert sorted(run.glob("step-*/*")) == before


def test_a_checkpoint_is_complete_in_itself(train, run, twin):
    shutil.copytree(twin / "step-00000010", run / "step-00000010")
    clanker(*train).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_too_little_room_is_refused_before_prep(corpus, tmp_path):
    result = clanker(
        "launch",
        "--size",
        "tiny",
        "--source",
        corpus,
        env={"CLANKER_FREE_GB": "0.03"},
        cwd=tmp_path,
    )
    result.refused("of disk", "30.0 MB is free", "--hf-repo")
    assert not (tmp_path / "data").exists()


def test_a_full_disk_keeps_the_earlier_checkpoint_and_removes_the_partial_one(train, run, twin):
    clanker(*train, "--stop-at-step", 4).ok()
    hook = before_call(WRITE, "if calls == 2: raise OSError(28, 'No space left on device')")
    result = clanker(*train, "--stop-at-step", 8, hook=hook)
    assert (result.code, status(run).state) == (1, "failed")
    assert "the disk is full" in result.err
    assert [path.name for path in RunFolder(run).folders()] == ["step-00000004"]


def test_a_write_that_the_system_cuts_short_is_a_plain_failure(train, run):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    result = clanker(*train, "--stop-at-step", 2, hook=limit)
    assert (result.code, RunFolder(run).folders()) == (1, [])
    assert "could not be saved" in result.err
    assert "Traceback" not in result.err


def test_a_resumed_run_holds_no_more_memory_than_a_new_one(train, run, tmp_path):
    """No copy that was made for loading outlives it, and no file of the checkpoint stays mapped."""
    hook = "profile = torch.autograd.profiler.profile(profile_memory=True).__enter__()\n"
    hook += before_call(
        "clanker.training.assembly:rehearse",
        "profile.__exit__(None, None, None)\n"
        "held = sum(event.self_cpu_memory_usage for event in profile.function_events)\n"
        "maps = open('/proc/self/maps').read().count('step-') if os.path.exists('/proc') else 0\n"
        "print(held, maps, flush=True); os._exit(0)",
    )
    fresh = clanker(*train, "--ckpt-dir", tmp_path / "fresh", hook=hook).ok().out
    clanker(*train, "--stop-at-step", 2).ok()
    assert clanker(*train, hook=hook).ok().out == fresh
    assert int(fresh.split()[0]) >= sum(tensor.nbytes for tensor in tensors(run).values())


def test_runs_and_data_of_format_1_keep_resuming(tmp_path):
    newer = shutil.ignore_patterns(*releases.NAMES)  # which the tests beside them open
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True, ignore=newer)
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {
        ".json",
        ".jsonl",
        ".toml",
        ".safetensors",
    }
    assert clanker("sample", "run", "--max-new-tokens", 4, cwd=tmp_path).ok().out
    result = clanker("train", "--ckpt-dir", "run", "--data-dir", "data", cwd=tmp_path).ok()
    assert "from step 16" in result.err
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert status(tmp_path / "run").loss == pytest.approx(expected["loss"], rel=1e-3)


def test_a_run_of_a_newer_format_is_refused(train, run, twin):
    shutil.copytree(twin, run)
    table = json.loads((run / "run.json").read_text()) | {"format": 99}
    del table["checksum"]
    (run / "run.json").write_text(json.dumps(table | {"checksum": sha256_of_table(table)}))
    clanker(*train).refused("format 99", "Upgrade")
    clanker("status", run).refused("format 99")
