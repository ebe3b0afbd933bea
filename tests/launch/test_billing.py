"""Nothing bills for nothing: the chain, --on-exit, --max-dollars, and what a run has cost."""

import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest

from clanker.run_control.stop_rules import Streak
from clanker.run_folder.costs import dollars_spent, read_events
from clanker.run_folder.run import RunFolder
from tests.support.commands import (
    KILL,
    OWN_CLOCK,
    STEP,
    Command,
    before_call,
    clanker,
    twin_flags,
    wait_for,
)
from tests.support.faults import Terminal, pid_of_rank
from tests.support.runs import last_step, status, steps_on_disk

REPO = "you/name"
A_DOLLAR_A_SECOND = ["--dollars-per-hour", 3600]
ENDLESS = ["--steps", 10**6]


@pytest.fixture
def flags(corpus):
    return ["launch", *twin_flags(corpus), "--run", "mine"]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "checkpoints/mine"


@pytest.fixture
def note(tmp_path):
    return tmp_path / "note"


@pytest.fixture
def on_exit(note):
    variables = "$CLANKER_OUTCOME $CLANKER_EXIT_CODE $CLANKER_SAVED_STEP $CLANKER_RUN_DIR"
    return ["--on-exit", f'set -e; echo starting; echo "{variables}" >> {shlex.quote(str(note))}']


def spent(run):
    return dollars_spent(read_events(RunFolder(run)))


@pytest.mark.slow
def test_the_cost_counts_killed_sessions_and_reaches_the_mirror(flags, run, hub, tmp_path):
    flags = [*flags, *A_DOLLAR_A_SECOND]
    clanker(*flags, "--stop-at-step", 2, cwd=tmp_path).ok()
    first, began = spent(run), time.time()
    clanker(*flags, cwd=tmp_path, hook=before_call(STEP, f"if calls == 3: time.sleep(4); {KILL}"))
    assert 2 < spent(run) - first < time.time() - began
    second = spent(run)
    clanker(*flags, "--hf-repo", REPO, cwd=tmp_path, env=hub.env()).ok()
    for name, out in ((run, "disk.html"), (REPO, "mirror.html")):
        clanker("report", name, "--out", tmp_path / out, env=hub.env()).ok()
        dollars = float(re.search(r"\$([\d.]+)", (tmp_path / out).read_text())[1])
        assert second < dollars <= spent(run) + 0.01


def test_a_released_runs_sessions_count_from_their_metrics():
    session = {"event": "session", "step": 0, "time": 100.0, "dollars_per_hour": 3600}
    events = [session, {"event": "step", "step": 1, "time": 107.0}]
    assert dollars_spent(events) == 7
    cost = {"event": "cost", "step": 0, "started": 90.0, "time": 110.0, "dollars_per_hour": 3600}
    assert dollars_spent([cost, *events]) == 20


def test_a_session_that_uploads_before_its_next_total_is_charged_up_to_its_last_step():
    cost = {"event": "cost", "step": 0, "dollars_per_hour": 3600}
    costs = [cost | {"started": 90.0, "time": 95.0}, cost | {"started": 96.0, "time": 96.0}]
    session = {"event": "session", "step": 0, "time": 96.25, "dollars_per_hour": 3600}
    assert dollars_spent([*costs, session, {"event": "step", "step": 1, "time": 96.5}]) == 5.5


@pytest.mark.slow
def test_max_dollars_ends_the_session_and_is_remembered_on_another_machine(
    flags, run, hub, tmp_path
):
    flags = [*flags, *ENDLESS, "--hf-repo", REPO]
    place = {"cwd": tmp_path, "env": hub.env(), "hook": before_call(STEP, "time.sleep(0.2)")}
    clanker(*flags, "--max-dollars", 40, **place).refused("--dollars-per-hour")
    clanker(*flags, *A_DOLLAR_A_SECOND, "--max-dollars", 60, "--ckpt-every", 5, **place).ok()
    assert 35 < spent(run) < 60 + 15
    assert "limit on a rented machine: $60.00" in clanker("status", run).ok().out
    step = status(run).step
    shutil.rmtree(run)
    clanker(*flags, **place).refused("spending limit of $60.00", "--dollars-per-hour")
    # A busy machine keeps more time in reserve, which may leave enough for another session.
    sessions = (clanker(*flags, *A_DOLLAR_A_SECOND, **place) for _ in range(4))
    next(each for each in sessions if each.code).refused("spending limit is reached")
    assert 35 < spent(run) < 60 + 15
    step = max(step, status(run).step)
    raised = ["--max-dollars", 1000, "--stop-at-step", step + 1]
    clanker(*flags, *A_DOLLAR_A_SECOND, *raised, **place).ok()
    assert status(run).step == step + 1


def test_the_text_of_on_exit_is_written_nowhere(flags, run, tmp_path):
    secret = {"CLANKER_ON_EXIT": "true --api-key sesame"}
    for given in ([], ["--on-exit", *secret.values()]):
        result = clanker(*flags, "--steps", 2, *given, cwd=tmp_path, env=secret).ok()
        assert "Running --on-exit" in result.err and "sesame" not in result.out + result.err
    assert not any(b"sesame" in path.read_bytes() for path in run.glob("*.*"))


def test_max_dollars_shortens_the_time_box(flags, run, tmp_path):
    flags = [*flags, *ENDLESS, *A_DOLLAR_A_SECOND, "--max-dollars", 12]
    hook = OWN_CLOCK + before_call(STEP, "spend(0.2)")
    assert "The time box is over" in clanker(*flags, cwd=tmp_path, hook=hook).ok().out
    assert 5 < spent(run) < 12
    clanker(*flags, "--max-dollars", 5, cwd=tmp_path).refused("spending limit is reached")


@pytest.mark.slow
def test_on_exit_runs_once_after_the_last_session(flags, run, on_exit, note, tmp_path):
    limit = [*A_DOLLAR_A_SECOND, "--max-dollars", 10**4]
    clanker(*flags, *on_exit, *limit, "--chain", cwd=tmp_path).ok()
    assert note.read_text() == f"finished 0 20 {run}\n"
    failing = clanker(*flags, *limit, "--on-exit", "exit 7", cwd=tmp_path)
    assert failing.code == 1 and "may still be billing" in failing.err
    clanker(*flags, *on_exit, "--batch", 5, cwd=tmp_path).refused("--on-exit is not run")
    assert len(note.read_text().splitlines()) == 1


@pytest.mark.slow
def test_on_exit_is_not_run_while_the_disk_holds_the_only_copy(
    flags, run, on_exit, note, hub, tmp_path
):
    hub.fault = lambda *_: 503 if last_step(run) else None
    result = clanker(*flags, *on_exit, "--hf-repo", REPO, cwd=tmp_path, env=hub.env(timeout=5))
    assert (result.code, note.exists()) == (1, False)
    assert "--on-exit is not run: the last upload failed" in result.err


@pytest.mark.slow
def test_a_closed_terminal_ends_a_chain_with_its_upload_and_on_exit(
    flags, run, on_exit, note, hub, tmp_path
):
    terminal, more = Terminal(), [*ENDLESS, "--chain", "--hf-repo", REPO, *on_exit]
    chain = Command(*flags, *more, cwd=tmp_path, env=hub.env(), hook=terminal.hook)
    chain.until(lambda: last_step(run) > 2)
    terminal.close()
    assert chain.wait().code == 129
    assert max(hub.steps(REPO)) == last_step(run)
    assert note.read_text() == f"paused 129 {last_step(run)} {run}\n"


@pytest.mark.slow
def test_ctrl_c_leaves_the_machine_on(flags, run, on_exit, note, tmp_path):
    command = Command(*flags, *ENDLESS, *on_exit, cwd=tmp_path).until(lambda: last_step(run))
    command.send(signal.SIGINT)
    result = command.wait()
    assert (result.code, note.exists()) == (130, False) and "keyboard" in result.err


@pytest.mark.slow
def test_a_chain_goes_on_after_rank_zero_hangs_and_uploads_for_it(flags, run, hub, tmp_path):
    more = ["--chain", "--ranks", 2, "--stall-minutes", 0.05, "--ckpt-every", 5, "--hf-repo", REPO]
    chain = Command(*flags, *ENDLESS, *more, cwd=tmp_path, env=hub.env())
    chain.until(lambda: steps_on_disk(run) and max(steps_on_disk(run)) >= 15, seconds=240)
    os.kill(pid := pid_of_rank(chain.process.pid, 0), signal.SIGSTOP)
    chain.until_said("Starting the next")
    saved = max(steps_on_disk(run))
    assert max(hub.steps(REPO)) == saved and not Path(f"/proc/{pid}").exists()
    wait_for(lambda: max(steps_on_disk(run)) > saved, 240)
    chain.send(signal.SIGTERM)
    assert chain.wait().code == 143


def test_a_session_that_prepared_more_data_is_progress(run):
    streak = Streak()
    for prepared_bytes in (10, 20, 30, 40):
        streak = streak.after_session(RunFolder(run), prepared_bytes)
    assert streak.failures == 0
    for prepared_bytes in (0, 40, 40):  # a prep that starts over and gets no further
        streak = streak.after_session(RunFolder(run), prepared_bytes)
    assert streak.reason_to_give_up


@pytest.mark.slow
def test_a_chain_outlasts_a_prep_of_many_sessions(flags, run, tmp_path):
    """Each session's box ends with the first shard that it writes."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'launch' in sys.orig_argv:\n"
        "    import clanker.prep.shard_writer as sharding\n"
        "    sharding.BATCH_CHARS, sharding.SHARD_TOKENS, pack = 10_000, 1, sharding.write_shards\n"
        "    sharding.write_shards = lambda *arguments: pack(*arguments[:-1], 0.0)\n"
    )
    result = clanker(*flags, "--chain", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}).ok()
    assert result.err.count("The time box ended with") > 3
    assert status(run).state == "finished"
