import itertools
import json
import shutil
import signal
import time

import pytest

from tests.support.commands import (
    STEP,
    WAIT_FOR_SAVES,
    Command,
    before_call,
    clanker,
    gate_at,
    twin_flags,
)
from tests.support.hub import READ_TOKEN, TOKEN
from tests.support.runs import last_step, logged, status, steps_on_disk

REPO = "you/name"
WRITES = ("put", "commit", "bucket_batch")


@pytest.fixture(params=["repo", "bucket"])
def store(request):
    return request.param


@pytest.fixture
def mirrored(train, hub, store):
    def start(*flags, env=None, **settings):
        arguments = [*train, "--hf-repo", REPO, "--hf-store", store, *flags]
        return Command(*arguments, env=env or hub.env(), **settings)

    return start


def test_a_run_goes_on_from_the_mirror_on_an_empty_disk(mirrored, hub, run, data, twin, store):
    mirrored("--stop-at-step", 14).wait().ok()
    assert hub.steps(REPO) == [10, 14]
    assert bool(hub.buckets) == (store == "bucket")
    shutil.rmtree(run)
    clanker("train", "--data-dir", data, "--ckpt-dir", run, "--hf-repo", REPO, env=hub.env()).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert logged(run) == logged(twin)
    assert hub.steps(REPO) == [10, 14, 20]
    files = hub.files(REPO)
    assert (
        files["model.safetensors"] == (run / "step-00000020/weights-00000.safetensors").read_bytes()
    )
    assert json.loads(files["config.json"])["is_causal"] is False
    on_disk = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*files.values(), *on_disk])
    assert clanker("status", REPO, "--json", env=hub.env()).json()["state"] == "finished"

    shutil.rmtree(run)  # a raised budget needs the pre-decay checkpoint, which only the mirror has
    assert "from step 10" in mirrored("--steps", 24).wait().ok().err
    assert hub.steps(REPO) == [10, 20, 24]


@pytest.mark.slow
def test_an_empty_box_needs_only_the_mirrors_name(hub, corpus, twin, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    for box in (first, second, third):
        box.mkdir()
    text = shutil.copy(corpus, tmp_path / "corpus.jsonl")
    flags = [*twin_flags(text), "--run", "mine"]
    clanker("launch", *flags, "--hf-repo", REPO, "--stop-at-step", 2, env=hub.env(), cwd=first).ok()
    assert "model.safetensors" not in hub.files(REPO)  # still causal
    shutil.rmtree(first)
    again = ["launch", "--hf-repo", REPO]
    clanker(*again, "--run", "other", env=hub.env(), cwd=second).refused("another run", "mine")
    moved = shutil.move(text, tmp_path / "moved")
    clanker(*again, env=hub.env(), cwd=second).refused(text, "--mirror-data")
    shutil.move(moved, text)
    result = clanker(*again, "--stop-at-step", 8, "--mirror-data", env=hub.env(), cwd=second).ok()
    assert "Rebuilding" in result.err
    text.unlink()
    shutil.rmtree(second)
    assert "Downloading the data" in clanker(*again, env=hub.env(), cwd=third).ok().err
    assert status(third / "checkpoints/mine").weights_sha256 == status(twin).weights_sha256


def test_an_empty_disk_and_an_unreachable_mirror_is_never_a_new_run(mirrored, hub, run):
    hub.fault = lambda *_: 503
    result = mirrored(env=hub.env(timeout=2)).wait()
    assert (result.code, steps_on_disk(run)) == (1, [])
    assert "not started anew" in result.err


def test_a_token_that_cannot_write_is_caught_before_training(mirrored, hub, run):
    result = mirrored(env=hub.env(token=READ_TOKEN)).wait().refused("403", "HF_TOKEN")
    assert READ_TOKEN not in result.err
    assert not run.exists()


@pytest.mark.parametrize("fault", ["hang", 429, 503, 403])
@pytest.mark.slow
def test_steps_go_on_while_the_hub_fails(mirrored, hub, run, twin, fault, store):
    hub.fault = lambda route, path: fault if last_step(run) else None
    result = mirrored("--ckpt-every", 2, "--mirror-minutes", 0, env=hub.env(timeout=1.5)).wait()
    assert result.code == 1
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert result.err.endswith(f"20 steps behind. Send it with: clanker push {run}\n")
    hub.fault = lambda *_: None
    clanker("push", run, env=hub.env()).ok()
    assert hub.steps(REPO) == [10, 20]


def test_passing_errors_and_lost_replies_are_retried(mirrored, hub, run):
    faults = iter([503, "lose the reply", None, 429])
    hub.fault = lambda route, path: (
        next(faults, None) if route in WRITES and last_step(run) else None
    )
    mirrored("--stop-at-step", 4, env=hub.env(timeout=6)).wait().ok()
    assert (hub.steps(REPO), next(faults, "used")) == ([4], "used")


@pytest.mark.parametrize("store", ["repo"])
def test_a_history_that_is_squashed_while_it_is_read_loses_nothing(mirrored, hub, run, twin):
    mirrored("--stop-at-step", 14).wait().ok()
    shutil.rmtree(run)
    hub.squash_under_readers(REPO)
    assert clanker("status", REPO, "--json", env=hub.env(timeout=6)).json()["step"] == 14
    hub.squash_under_readers(REPO)
    result = mirrored(env=hub.env(timeout=6)).wait().ok()
    assert "from step 14" in result.err and "checkpoint is skipped" not in result.err
    assert logged(run) == logged(twin)


def test_a_failing_session_still_mirrors_its_last_good_checkpoint(train, hub):
    hook = WAIT_FOR_SAVES + before_call(STEP, "if calls > 6: args[1].weights[0] = float('nan')")
    result = clanker(*train, "--hf-repo", REPO, "--ckpt-every", 3, hook=hook, env=hub.env())
    assert (result.code, max(hub.steps(REPO))) == (1, 6)


@pytest.mark.slow
def test_a_slow_hub_gets_its_time_inside_the_box(train, hub, run):
    hub.fault = lambda route, path: time.sleep(4) if route == "lfs_batch" else None
    flags = ["--hf-repo", REPO, "--steps", 10**6, "--ckpt-every", 5, "--hours", 45 / 3600]
    began = time.time()
    clanker(*train, *flags, env=hub.env(), hook=before_call(STEP, "time.sleep(0.2)")).ok()
    assert max(hub.steps(REPO)) == last_step(run) > 5
    assert logged(run, "time")[-1][1] < began + 45 - (1.5 * 4 + 5)


def test_a_full_quota_suggests_the_bucket_and_the_state_moves_there(train, hub, run):
    clanker(*train, "--hf-repo", REPO, "--stop-at-step", 2, env=hub.env()).ok()
    full = (403, "Private repository storage limit reached")
    hub.fault = lambda route, path: full if route == "lfs_batch" else None
    result = clanker(*train, "--stop-at-step", 4, env=hub.env())
    assert result.code == 1
    assert "--hf-store bucket" in result.err
    assert "not published" in clanker("push", run, "--hf-store", "bucket", env=hub.env()).ok().err
    assert hub.steps(REPO) == [4]
    assert not hub.repos["models", REPO].large
    hub.fault = lambda *_: None
    clanker("push", run, env=hub.env()).ok()
    assert "model.safetensors" in hub.files(REPO)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_an_upload_ends_with_a_run_that_resumes(mirrored, hub, run, twin, number):
    hung = []
    hub.fault = lambda route, path: (
        hung.append(1) or "hang" if route in WRITES and last_step(run) else None
    )
    soon = "import clanker.training.timebox as box; box._UPLOAD_SECONDS_AFTER_SIGNAL = 1"
    command = mirrored("--stop-at-step", 4, hook=soon, env=hub.env(timeout=100)).until(lambda: hung)
    command.send(number)
    result = command.wait(30)
    assert result.code == 128 + number
    assert "clanker push" in result.err
    hub.fault = lambda *_: None
    mirrored().wait().ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_the_checkpoint_being_uploaded_is_not_pruned(mirrored, hub, run, tmp_path):
    gate = tmp_path / "gate"  # opens once the upload of step 2 hangs
    hub.fault = lambda route, path: (
        gate.touch() or "hang" if route in WRITES and last_step(run) else None
    )
    hook = WAIT_FOR_SAVES + gate_at(3, gate) + gate_at(10, tmp_path / "never")
    command = mirrored("--steps", 100, "--ckpt-every", 2, hook=hook, env=hub.env(timeout=100))
    command.until(lambda: last_step(run) == 9)
    assert steps_on_disk(run) == [2, 6, 8]


@pytest.mark.slow
def test_fifty_mirrored_saves_stay_bounded(mirrored, hub, run):
    each = """if calls > 1:
      up = args[0].leader.uploader
      while not up._newest or up._newest.step < calls - 1 or up.is_busy: time.sleep(0.01)
      time.sleep(0.05)"""
    flags = ["--steps", 50, "--ckpt-every", 1, "--mirror-minutes", 0]
    mirrored(*flags, hook=before_call("clanker.training.session:Session._step", each)).wait().ok()
    assert sum(route in ("commit", "bucket_batch") for _, route, _ in hub.requests) >= 50
    assert hub.steps(REPO) == [25, 49, 50]
    size_bytes = sum(path.stat().st_size for path in (run / "step-00000050").iterdir())
    assert hub.stored_bytes(REPO) < 4.5 * size_bytes
    assert all(hub.files(REPO).values())


def test_nothing_that_we_did_not_write_is_deleted(mirrored, hub):
    own = {"README.md": b"Mine.", "old.safetensors": b"old", "clanker/notes.txt": b"notes"}
    repo = hub.add_repo(REPO, own)
    repo.commit("tidy up", {"old.safetensors": None})
    for number in range(25):
        repo.commit(f"edit {number}", {})
    for stop in (12, 14, 16):
        mirrored("--stop-at-step", stop).wait().ok()
    assert hub.steps(REPO) == [10, 14, 16]
    assert (repo.read("README.md"), repo.read("clanker/notes.txt")) == (b"Mine.", b"notes")
    assert b"old" in repo.blobs.values()
    assert repo.commits[1][1] == "tidy up"
    assert repo.read("model.safetensors")


@pytest.mark.slow
def test_a_fork_stops_and_either_side_can_be_chosen(mirrored, hub, run, tmp_path):
    other = ["--ckpt-dir", tmp_path / "other"]
    mirrored("--stop-at-step", 2).wait().ok()
    mirrored(*other, "--stop-at-step", 6).wait().ok()
    offline = ["train", "--ckpt-dir", run, "--hf-repo", "none", "--stop-at-step", 4]
    clanker(*offline).ok()
    mirrored().wait().refused("forked", "step 4", "step 6", "--prefer disk")
    assert "from step 4" in mirrored("--prefer", "disk", "--stop-at-step", 5).wait().ok().err
    assert max(hub.steps(REPO)) == 5
    assert (
        "from step 5" in mirrored(*other, "--prefer", "mirror", "--stop-at-step", 7).wait().ok().err
    )
    assert status(tmp_path / "other/forked-00000006").step == 6
    assert "from step 7" in mirrored("--stop-at-step", 8).wait().ok().err


def test_another_runs_mirror_is_never_overwritten(mirrored, hub, twin, tmp_path):
    mirrored("--stop-at-step", 2).wait().ok()
    other = shutil.copytree(twin, tmp_path / "other")
    mirrored("--ckpt-dir", other).wait().refused("another run")
    clanker("push", other, "--hf-repo", REPO, env=hub.env()).refused("another run")
    assert hub.steps(REPO) == [2]


def test_a_damaged_download_is_named_and_the_one_before_is_used(train, hub, run):
    flags = [*train, "--hf-repo", REPO]
    for stop in (2, 4):
        clanker(*flags, "--stop-at-step", stop, env=hub.env()).ok()
    repo, digest = hub.repos["models", REPO], None
    for path, digest in sorted(repo.at()[1].items(), reverse=True):
        if "optimizer" in path:
            repo.blobs[digest] = repo.blobs[digest][:-5]
            break
    shutil.rmtree(run)
    result = clanker(*flags, "--stop-at-step", 5, env=hub.env()).ok()
    assert "optimizer-00000.safetensors is damaged" in result.err
    assert "from step 2" in result.err


def test_a_small_disk_keeps_older_checkpoints_in_the_mirror(mirrored, hub, run):
    small = {"CLANKER_FREE_GB": "0.0209"}
    result = mirrored("--stop-at-step", 12, env=hub.env() | small).wait().ok()
    assert "disk is small" in result.err
    assert (steps_on_disk(run), hub.steps(REPO)) == ([12], [10, 12])


def test_pull_gets_the_latest_a_step_or_the_weights(mirrored, hub, run, tmp_path):
    mirrored("--stop-at-step", 14).wait().ok()
    counter = itertools.count()

    def pull(*flags):
        out = tmp_path / f"pulled-{next(counter)}"
        return out, clanker("pull", REPO, "--out", out, *flags, env=hub.env())

    out, result = pull()
    assert (result.code, steps_on_disk(out), logged(out)) == (0, [14], logged(run))
    assert steps_on_disk(pull("--step", 10)[0]) == [10]
    pull("--step", 11)[1].refused("14, 10")
    out, result = pull("--weights-only")
    assert not list(out.glob("optimizer*"))
    from_hub = clanker("sample", REPO, "--max-new-tokens", 8, env=hub.env()).ok().out
    assert from_hub == clanker("sample", out, "--max-new-tokens", 8).ok().out


@pytest.mark.parametrize("store", ["repo"])
def test_a_gitignore_in_the_repo_keeps_nothing_out_of_the_mirror(mirrored, hub, run):
    hub.add_repo(REPO, {".gitignore": b"*.safetensors\n"})
    mirrored("--stop-at-step", 5).wait().ok()
    shutil.rmtree(run)
    assert "from step 5" in mirrored("--stop-at-step", 6).wait().ok().err


@pytest.mark.parametrize("store", ["repo"])
def test_a_refusal_of_no_known_kind_is_given_in_the_hubs_words(mirrored, hub):
    hub.fault = lambda route, _: (400, "This repo is locked") if route == "commit" else None
    mirrored().wait().refused("400", "This repo is locked")
