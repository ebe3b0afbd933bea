import json
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.commands import KILL, STEP, before_call, clanker, clean_environment
from tests.support.runs import logged, status
from tests.support.wandb_server import WandbServer

pytestmark = pytest.mark.slow

PATIENT = "import clanker.monitoring.trackers as trackers; trackers.CLOSING_SECONDS = 120\n"


def test_tensorboard_continues_one_chart_across_a_kill(train, run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def charted():
        events = EventAccumulator(str(run / "tensorboard")).Reload()
        return events.Scalars("loss/causal") + events.Scalars("loss/diffusion")

    once_charted = (
        "while calls == 15:\n"
        f"    files = Path({str(run)!r}).glob('tensorboard/*')\n"
        f"    if any(f.read_bytes().count(b'grad_norm') == 14 for f in files): {KILL}\n"
        "    time.sleep(0.1)"
    )
    clanker(*train, "--tracker", "tensorboard", hook=before_call(STEP, once_charted))
    assert len(charted()) == 14
    clanker(*train, "--tracker", "tensorboard", hook=PATIENT).ok()
    assert [event.step for event in charted()] == list(range(1, 21))
    assert [event.value for event in charted()] == pytest.approx([loss for _, loss in logged(run)])


@pytest.fixture
def wandb():
    with closing(WandbServer()) as server:
        yield server


def test_wandb_continues_one_chart_across_sessions(train, run, wandb, tmp_path):
    for stop in (5, 20):
        flags = ["--tracker", "wandb", "--stop-at-step", stop]
        result = clanker(*train, *flags, env=wandb.environment(tmp_path), hook=PATIENT).ok()
        assert "--tracker" not in result.err
    (history,) = wandb.histories.values()
    rows = map(json.loads, history)
    charted = [(r["train_step"], r.get("loss/causal") or r["loss/diffusion"]) for r in rows]
    assert charted == logged(run)


def test_a_silent_wandb_neither_stops_a_session_nor_keeps_it_alive(
    train, run, twin, wandb, tmp_path
):
    wandb.is_down = True
    never = {"WANDB_INIT_TIMEOUT": "100000"}
    result = subprocess.run(  # not forked, so that exit hooks run
        [sys.executable, "-m", "clanker", *map(str, train), "--tracker", "wandb"],
        env=clean_environment() | wandb.environment(tmp_path) | never,
        capture_output=True,
        text=True,
        timeout=240,
        check=True,
    )
    assert "--tracker wandb did not end in time" in result.stderr
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_a_tracker_that_is_not_installed_is_named(train, tmp_path):
    (tmp_path / "wandb.py").write_text("raise ImportError")
    result = clanker(*train, "--tracker", "wandb", env={"PYTHONPATH": str(tmp_path)}, hook=PATIENT)
    assert "`pip install wandb`" in result.ok().err
