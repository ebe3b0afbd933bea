import signal

import pytest

from clanker.recipe.schema import StepShape
from clanker.training.timebox import TimeBox
from tests.support.commands import (
    EPOCH,
    OWN_CLOCK,
    STEP,
    WAIT_FOR_SAVES,
    WRITE,
    Command,
    before_call,
    clanker,
)
from tests.support.runs import logged, status, steps_on_disk

PHASES = {
    "start-up": ("clanker.training.assembly:rehearse", 1),
    "step": (STEP, 4),
    "evaluation": ("clanker.training.engines.pytorch.engine:token_losses", 1),
    "save": (WRITE, 1),
}

SHORT = StepShape(rows=4, row_len=256, span=256)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("phase", PHASES)
def test_a_signal_ends_with_a_run_that_resumes(train, run, twin, phase, number):
    target, call = PHASES[phase]
    hook = before_call(
        target, f"if calls == {call}: os.kill(os.getpid(), {int(number)}); time.sleep(0.2)"
    )
    result = clanker(*train, "--val-every", 8, "--ckpt-every", 5, hook=hook)
    assert result.code == 128 + number
    assert "Traceback" not in result.err
    assert status(run).step == len(logged(run))  # every step that was taken is kept
    assert (status(run).step == 0) == (phase == "start-up")
    clanker(*train).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256


def test_a_second_ctrl_c_exits_at_once(train, run):
    command = Command(*train, "--steps", 10**6, hook=before_call(WRITE, "time.sleep(100)"))
    command.until_said("step 1 ").send(signal.SIGINT)
    command.until_said("Saving and stopping").send(signal.SIGINT)
    assert command.wait(20).code == 130
    assert steps_on_disk(run) == []


def test_the_time_box_leaves_room_for_a_slow_last_save(train, run):
    slow = OWN_CLOCK + WAIT_FOR_SAVES
    slow += before_call(WRITE, "spend(1)") + before_call(STEP, "spend(0.05)")
    flags = ["--steps", 10**6, "--hours", 14 / 3600, "--ckpt-every", 2]
    assert "The time box is over" in clanker(*train, *flags, hook=slow).ok().out
    assert status(run).step == len(logged(run)) > 2
    assert logged(run, "time")[-1][1] < EPOCH + 14 - 2


def test_the_box_reserves_two_steps_and_what_it_is_told():
    now = [0.0]
    box = TimeBox(100, lambda: now[0])
    box.note_step(10, SHORT)
    now[0] = 48
    assert box.has_time(SHORT, 30)
    now[0] = 49
    assert not box.has_time(SHORT, 30)
    assert 99 < box.upload_deadline(saved_at=70) < 100
    box.on_signal(signal.SIGTERM)
    assert box.upload_deadline(saved_at=50) == 75


def test_the_box_reserves_more_for_a_step_with_longer_spans():
    box, long = TimeBox(35, lambda: 0), StepShape(rows=1, row_len=1024, span=1024)
    box.note_step(10, SHORT)
    assert box.has_time(SHORT, 0) and not box.has_time(long, 0)


def test_a_box_too_short_for_a_step_says_so(train, run):
    assert "No step was taken" in clanker(*train, "--hours", 1e-6).ok().out
    assert status(run).step == 0


POISON = "if {}: args[1].weights[0] = float('nan')"


def test_a_step_that_is_not_finite_is_skipped_and_still_consumes_its_rows(train, run, twin):
    result = clanker(*train, hook=before_call(STEP, POISON.format("calls == 5"))).ok()
    assert "Step 5 is skipped" in result.err
    assert status(run).tokens == status(twin).tokens
    assert [step for step, skipped in logged(run, "skipped") if skipped] == [5]
    assert "not finite: 1 step." in status(run).warnings[0]


def test_a_streak_of_them_stops_the_run_with_its_checkpoint_intact(train, run, twin):
    clanker(*train, "--stop-at-step", 4).ok()
    result = clanker(*train, "--ckpt-every", 2, hook=before_call(STEP, POISON.format("True")))
    assert (result.code, status(run).state, status(run).step) == (1, "failed", 4)
    assert "not finite for 10 steps" in status(run).failure
    clanker(*train).ok()
    assert status(run).weights_sha256 == status(twin).weights_sha256
