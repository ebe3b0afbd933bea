"""Every ending saves and uploads, and every wait ends."""

import os
import signal
import subprocess
import sys
import time

import pytest

from clanker.run_folder.metrics import of_kind, read_metrics
from clanker.run_folder.run import RunFolder
from clanker.system.processes import Overrun
from tests.support.commands import (
    KILL,
    OWN_CLOCK,
    ROOT,
    STEP,
    WAIT_FOR_SAVES,
    WRITE,
    Command,
    before_call,
    clanker,
    clean_environment,
    gate_at,
    start_ranks,
)
from tests.support.faults import SmallDisk, Terminal, output_to
from tests.support.runs import last_step, logged, status, steps_on_disk

REPO = "you/name"
VALIDATION = "clanker.training.validation:Validator.measure"
PAUSE = "os.kill(os.getpid(), signal.SIGSTOP)"
HANG = "time.sleep(1000)"
BOX_SECONDS = 20
BOX = ["--hours", BOX_SECONDS / 3600]


def test_no_thread_of_a_session_is_left_to_free_its_tensors_at_exit(train, hub):
    slow_to_end = (
        "from clanker.training.supervisor import Supervisor\n"
        "watch = Supervisor._watch\n"
        "Supervisor._watch = lambda self: (watch(self), time.sleep(0.5))\n"
        "import sys, threading\n"
        "leave = sys.exit\n"
        "sys.exit = lambda code: (print([t.name for t in threading.enumerate()]), leave(code))\n"
    )
    result = clanker(*train, "--hf-repo", REPO, env=hub.env(), hook=slow_to_end).ok()
    threads = result.out.splitlines()[-1]
    assert "MainThread" in threads and "supervisor" not in threads and "mirror" not in threads


def test_a_closed_terminal_ends_the_session_with_its_upload(train, run, hub):
    terminal, flags = Terminal(), ["--steps", 10**6, "--ckpt-every", 10**6, "--hf-repo", REPO]
    command = Command(*train, *flags, hook=terminal.hook, env=hub.env())
    command.until(lambda: last_step(run) > 2)
    terminal.close()
    assert command.wait().code == 128 + signal.SIGHUP
    assert hub.steps(REPO) == steps_on_disk(run) == [last_step(run)]
    assert (status(run).state, status(run).failure) == ("paused", None)


BROKEN_OUTPUT = {
    "no reader": "r, w = os.pipe(); os.close(r)",
    "a frozen reader": "import fcntl; r, w = os.pipe(); "
    "os.write(w, bytes(fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 4096)))",
    "a full disk": "w = os.open('/dev/full', os.O_WRONLY)",
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and F_SETPIPE_SZ")
@pytest.mark.parametrize("fault", BROKEN_OUTPUT)
def test_broken_output_changes_nothing(train, run, twin, fault):
    hook = f"{BROKEN_OUTPUT[fault]}\n{output_to('w')}"
    assert clanker(*train, "--log-every", 1, hook=hook).code == 0
    assert status(run).weights_sha256 == status(twin).weights_sha256
    assert "The run is finished" in (run / "train.log").read_text()


@pytest.mark.slow
def test_output_that_is_closed_from_the_start_changes_nothing(train, run, twin, hub):
    arguments = [sys.executable, "-m", "clanker", *map(str, train), "--hf-repo", REPO]
    command = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *arguments]
    assert subprocess.call(command, cwd=ROOT, env=clean_environment() | hub.env()) == 0
    assert (status(run).weights_sha256, max(hub.steps(REPO))) == (status(twin).weights_sha256, 20)


@pytest.fixture
def disk(tmp_path):
    try:
        small = SmallDisk(tmp_path / "disk")
    except OSError as error:
        pytest.skip(str(error))
    yield small
    small.close()


def test_a_full_disk_uploads_the_newest_checkpoint_and_says_what_to_do(
    train, twin, hub, disk, tmp_path
):
    train, run = [*train, "--ckpt-dir", disk.path / "run"], disk.outside / "run"
    clanker(*train, "--stop-at-step", 3, hook=disk.hook).ok()
    writes = ("put", "commit")
    hub.fault = lambda route, _: 503 if route in writes and "from step 3" in command.err else None
    hook = disk.hook + gate_at(2, tmp_path / "gate")
    command = Command(*train, "--hf-repo", REPO, hook=hook, env=hub.env())
    command.until(lambda: last_step(run) == 4)
    disk.fill()
    hub.fault = lambda *_: None
    (tmp_path / "gate").touch()
    result = command.wait()
    assert (result.code, steps_on_disk(run), hub.steps(REPO)) == (1, [3], [3])
    assert "the disk is full. Free" in result.err and "go on from step 3" in result.err
    assert "Traceback" not in result.err
    disk.fill()
    clanker("push", disk.path / "run", "--hf-repo", "you/other", hook=disk.hook, env=hub.env()).ok()
    assert hub.steps("you/other") == [3]
    disk.free()
    clanker(*train, "--hf-repo", "none", hook=disk.hook).ok()
    assert RunFolder(run).newest_good().record.weights_sha256 == status(twin).weights_sha256


def test_a_full_disk_gives_up_an_older_checkpoint_and_trains_on(train, disk, tmp_path):
    train, run = [*train, "--steps", 100, "--ckpt-dir", disk.path / "run"], disk.outside / "run"
    for stop in (2, 4):
        clanker(*train, "--stop-at-step", stop, hook=disk.hook).ok()
    command = Command(*train, "--stop-at-step", 8, hook=disk.hook + gate_at(2, tmp_path / "gate"))
    command.until(lambda: last_step(run) == 5)
    disk.fill(spare_bytes=2**15)  # for the logs to grow, and for a longer manifest
    (tmp_path / "gate").touch()
    assert "The disk is full" in command.wait().ok().err
    assert steps_on_disk(run) == [4, 8]


def test_an_error_between_steps_saves_and_uploads_first(train, run, hub):
    hook = before_call("clanker.monitoring.reporter:Reporter.step", "if calls == 5: 1 / 0")
    result = clanker(*train, "--hf-repo", REPO, hook=hook, env=hub.env())
    assert "ZeroDivisionError" in result.err
    assert (result.code, steps_on_disk(run), hub.steps(REPO)) == (1, [5], [5])


def validations(run):
    events = of_kind(read_metrics(run / "metrics.jsonl"), "validation")
    return [(event["step"], event.get("val_nelbo")) for event in events]


INTERRUPTIONS = {
    "a signal before it": before_call(STEP, "if calls == 14: os.kill(os.getpid(), 15)"),
    "a signal in it": before_call(VALIDATION, "if calls == 1: os.kill(os.getpid(), 15)"),
    "a kill in it": before_call(VALIDATION, f"if calls == 1: wait_for_save(14); {KILL}"),
    "a signal before the last": before_call(STEP, "if calls == 20: os.kill(os.getpid(), 15)"),
    "a kill in the last": before_call(VALIDATION, f"if calls == 2: wait_for_save(20); {KILL}"),
}


@pytest.mark.parametrize("when", INTERRUPTIONS)
def test_an_interrupted_validation_is_made_up_for(train, run, when):
    wait = (
        "def wait_for_save(step):\n"
        f"    while not Path('{run}/step-%08d/manifest.json' % step).exists(): time.sleep(0.01)\n"
    )
    hook = wait + WAIT_FOR_SAVES + INTERRUPTIONS[when]
    assert clanker(*train, "--val-every", 14, hook=hook).code != 0
    clanker(*train, "--val-every", 14).ok()
    scores = validations(run)
    assert [step for step, _ in scores] == [14, 20]
    (best,) = RunFolder(run).checkpoints("best")
    assert (best.step, best.record.val_nelbo) == min(scores, key=lambda pair: pair[1])
    assert "Run run goes" not in clanker(*train, "--val-every", 14).ok().err


def test_a_hung_rank_ends_the_session_with_the_last_checkpoint_uploaded(train, run, hub):
    flags = ["--steps", 100, "--ckpt-every", 2, "--stall-minutes", 0.05, "--hf-repo", REPO]
    hooks = {
        0: OWN_CLOCK + before_call(STEP, "if calls == 9: spend(4)"),
        1: OWN_CLOCK + before_call(STEP, f"if calls == 9: {PAUSE}"),
    }
    leader, other = start_ranks(2, *train, *flags, hooks=hooks, env=hub.env())
    result = leader.wait()
    other.send(signal.SIGKILL)
    assert result.code == 1 and "Step 9 has stalled" in result.err
    assert max(hub.steps(REPO)) == max(steps_on_disk(run)) >= 2
    assert status(run).state == "failed" and "stalled" in status(run).failure


def test_a_step_that_outlasts_the_box_is_abandoned(train, run, hub):
    late = BOX_SECONDS + Overrun.ABANDON + 1
    hook = OWN_CLOCK + before_call(STEP, f"if calls == 5: spend({late}); {HANG}")
    result = clanker(*train, *BOX, "--ckpt-every", 4, "--hf-repo", REPO, hook=hook, env=hub.env())
    assert (result.code, hub.steps(REPO)) == (1, [4])
    assert "past the end of the time box" in result.err


def test_a_last_save_that_hangs_does_not_outlive_the_box(train, run):
    hook = OWN_CLOCK + before_call(STEP, f"if calls == 3: spend({BOX_SECONDS})")
    hook += before_call(WRITE, f"spend({Overrun.EXIT + 1}); {HANG}")
    result = clanker(*train, *BOX, hook=hook)
    assert result.code == 1 and "did not finish within --hours" in result.err


def test_a_start_up_that_outlasts_the_box_ends_well(train):
    late = BOX_SECONDS + Overrun.ABANDON + 1
    hook = OWN_CLOCK + before_call("clanker.training.assembly:rehearse", f"spend({late}); {HANG}")
    assert "ended in start-up" in clanker(*train, *BOX, hook=hook).ok().err


def is_stopped(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip().startswith("T")


@pytest.mark.parametrize("count", [1, 2])
def test_a_pause_is_not_charged_to_the_budget(train, run, count):
    flags = [*train[:-2], "--budget-hours", 1, "--stop-at-step", 6]
    if count == 1:  # nor is it a stall
        flags += ["--stall-minutes", 0.05]
    ranks = start_ranks(
        count, *flags, hooks={count - 1: before_call(STEP, f"if calls == 3: {PAUSE}")}
    )
    paused = ranks[-1].until(lambda: last_step(run) == 2)
    paused.until(lambda: is_stopped(paused.process.pid))
    time.sleep(4)
    os.kill(paused.process.pid, signal.SIGCONT)
    assert [rank.wait().code for rank in ranks] == [0] * count
    (_, before), (_, after) = logged(run, "time")[1:3]
    assert status(run).step == 6
    assert dict(logged(run, "seconds"))[3] < after - before - 3.5


@pytest.mark.slow
def test_the_side_of_a_fork_that_is_refused_stops_at_once(train, run, hub, tmp_path):
    flags = [*train, "--steps", 10**6, "--hf-repo", REPO, "--mirror-minutes", 0, "--ckpt-every", 5]
    clanker(*flags, "--stop-at-step", 2, env=hub.env()).ok()
    hook = gate_at(2, tmp_path / "gate") + before_call(STEP, "time.sleep(0.02)")
    ours = Command(*flags, hook=hook, env=hub.env()).until(lambda: last_step(run) == 3)
    clanker(*flags, "--ckpt-dir", tmp_path / "other", "--stop-at-step", 4, env=hub.env()).ok()
    (tmp_path / "gate").touch()
    ours.wait().refused("has forked", "--prefer disk")
    assert (hub.steps(REPO), status(run).step) == ([2, 4], last_step(run))
    assert "forked" in status(run).failure
