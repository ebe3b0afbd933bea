"""Outages, crashes, cancellations and interrupts, with Modal's real client and runtime."""

import itertools
import json
import signal
import time

import pytest

from tests.support.commands import wait_for
from tests.support.runs import status
from tests.training.test_divergence import wreck

DETACHED = ("run", "--detach")


def until(modal, client, condition):
    wait_for(lambda: condition() or client.poll() is not None, 200)
    assert condition(), modal.finish(client).err


@pytest.mark.slow
def test_a_short_outage_changes_nothing(modal, flags, trainer):
    modal.extra_env["CLANKER_LEASE_SECONDS"] = "24"
    trainer.does("pass")
    client = modal.start(*flags)
    until(modal, client, lambda: trainer.starts)
    modal.go_down(3)
    time.sleep(3.5)
    trainer.end()
    assert "Modal does not answer" in modal.finish(client).ok().out
    assert [call.starts for call in modal.calls.values()] == [1, 1, 1]
    assert len(trainer.starts) == 1


@pytest.mark.slow
def test_a_connection_that_drops_during_a_poll_is_not_taken_for_the_calls_end(
    modal, flags, trainer, hook, tmp_path
):
    """Only a race makes grpclib fail in this way, so the error is raised in its place."""
    dropped = tmp_path / "dropped"
    hook(
        "if 'modal._container_entrypoint' in sys.orig_argv:\n"
        "  from grpclib.client import UnaryUnaryMethod; send = UnaryUnaryMethod.__call__\n"
        "  async def failing(method, *args, **kwargs):\n"
        f"    if method.name.endswith('GetOutputs') and os.path.exists({str(dropped)!r}):\n"
        "      None._write_appdata\n"
        "    return await send(method, *args, **kwargs)\n"
        "  UnaryUnaryMethod.__call__ = failing"
    )
    trainer.does("pass")
    client = modal.start(*flags)
    until(modal, client, lambda: trainer.starts)
    dropped.touch()
    until(modal, client, lambda: "_write_appdata" in modal.logs())
    dropped.unlink()
    trainer.end()
    modal.finish(client).ok()
    assert len(modal.named("train")) == 1


@pytest.mark.slow
def test_an_outage_longer_than_the_lease_stops_the_trainer_and_the_session_goes_on(
    modal, flags, trainer
):
    trainer.does("pass")
    client = modal.start(*flags)
    until(modal, client, lambda: trainer.starts)
    modal.go_down(10)
    until(modal, client, lambda: len(trainer.starts) == 2)
    modal.run(*flags).refused("A session of mine is running")
    trainer.end()
    assert "lease on the run cannot be renewed" in modal.finish(client).ok().err
    assert (len(modal.named("train")), modal.most_gpu_calls_at_once()) == (2, 1)
    assert [call.starts for call in modal.named("coordinate")] == [1]


@pytest.mark.slow
def test_a_call_whose_id_was_lost_is_found_and_not_started_twice(modal, flags, trainer):
    modal.extra_env["CLANKER_LEASE_SECONDS"] = "24"
    trainer.does("pass")
    trainer.end()
    modal.loses_reply = lambda name, _: name == "FunctionMap" and modal.named("train")
    assert "may or may not have started" in modal.run(*flags).ok().err
    assert len(modal.named("train")) == 1


@pytest.mark.slow
def test_a_trainer_that_aborts_or_meets_a_gpu_fault_goes_on_in_a_new_container(
    modal, flags, run, twin, on_each_step, tmp_path
):
    on_each_step(
        f"with open({str(tmp_path / 'events')!r}, 'ab') as f: f.write(b'.'); n = f.tell()\n"
        "if n == 8: os.abort()\n"
        "if n == 16: raise RuntimeError('CUDA error: unspecified launch failure')"
    )
    result = modal.run(*flags, "--ckpt-every", 3).ok()
    assert "SIGABRT" in result.err
    assert [call.failed for call in modal.named("train")] == [True, True, False]
    assert status(run).weights_sha256 == status(twin).weights_sha256


@pytest.mark.slow
def test_a_trainer_that_always_crashes_is_tried_with_a_back_off_and_then_fails_for_real(
    modal, flags, trainer
):
    trainer.does("os.abort()")
    result = modal.run(*flags)
    assert result.code == 1
    assert "4 times in a row with nothing saved. The process ended with SIGABRT" in result.out
    calls = modal.named("train")
    assert [call.failed for call in (*calls, *modal.named("coordinate"))] == [True] * 5
    pauses = [after.created_at - before.ended_at for before, after in itertools.pairwise(calls)]
    assert all(pause >= least for pause, least in zip(pauses, (2, 4, 8), strict=True))
    assert "mine: failed" in modal.run("status", "--run", "mine").ok().out


@pytest.mark.slow
def test_a_run_that_has_diverged_for_good_gets_no_second_gpu_and_ends_its_chain(modal, flags, hook):
    wrecking = wreck("step == 3")
    hook(
        "if any(word.startswith('--deadline=1') for word in sys.orig_argv):\n"
        f"  import torch; exec({wrecking!r})"
    )
    modal.run(verb=("deploy",)).ok()
    modal.run("chain", *flags, "--steps", 60).ok()
    wait_for(modal.is_idle, 200)
    modal.tick()
    wait_for(modal.is_idle)
    assert [call.failed for call in (*modal.named("train"), *modal.named("coordinate"))] == [
        True
    ] * 2
    assert modal.chain("mine")["ended"] == "the run has diverged for good"


@pytest.mark.slow
def test_ctrl_c_says_what_goes_on_and_stop_ends_a_deaf_trainer_by_force(modal, flags, trainer):
    trainer.does("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    client = modal.start(*flags, verb=DETACHED)
    until(modal, client, lambda: trainer.starts)
    client.send_signal(signal.SIGINT)
    said = modal.finish(client).out
    assert "still running on Modal" in said
    assert "$2.97 an hour on A100-80GB for up to 0.1 h" in said
    assert "modal run modal_app.py stop --run mine" in said
    listed = json.loads(modal.run("list", "--json").ok().out)
    assert (listed["name"], listed["state"], listed["dollars"] > 0) == ("mine", "running", True)

    modal.requests.clear()
    assert "by force" in modal.run("stop", "--run", "mine", "--wait", 1).ok().out
    assert not {"AppCreate", "ImageGetOrCreate"} & set(modal.requests)
    wait_for(modal.is_idle)
    assert len(modal.named("train")) == 1


@pytest.mark.slow
def test_a_call_that_waits_for_a_gpu_keeps_its_run_even_without_a_coordinator(modal, flags):
    modal.has_gpus = False
    client = modal.start(*flags, verb=DETACHED)
    until(modal, client, lambda: modal.named("train"))
    time.sleep(1)
    modal.cancel(modal.named("coordinate")[0], terminate=True)
    assert "was cancelled" in modal.finish(client).out
    time.sleep(8)  # every lease has lapsed
    modal.run(*flags).refused("A session of mine is running")
    assert "its calls were ended" in modal.run("stop", "--run", "mine").ok().out
    assert [(call.cancelled, call.starts) for call in modal.named("train")] == [(True, 0)]


@pytest.mark.slow
def test_a_call_that_is_ended_by_hand_stays_ended_and_pauses_its_chain(modal, flags, trainer):
    trainer.does("pass")
    modal.run(verb=("deploy",)).ok()
    endings = [("train", False), ("coordinate", False), ("coordinate", True)]
    for sessions, (function, terminate) in enumerate(endings, start=1):
        modal.run("chain", *flags, *["--resume"][: sessions - 1]).ok()
        wait_for(lambda sessions=sessions: len(trainer.starts) == sessions, 200)
        modal.cancel(modal.named(function)[-1], terminate)
        if terminate:  # that coordinator could tell nobody, and its trainer goes on to its end
            trainer.end()
            time.sleep(8)
        wait_for(modal.is_idle)
        modal.tick()
        wait_for(modal.is_idle)
        assert (len(modal.named("coordinate")), len(modal.named("train"))) == (sessions, sessions)
    assert "mine: paused" in modal.run("chain", "--list").ok().out


@pytest.mark.slow
def test_smoke_and_the_run_share_compiled_kernels_and_download_to_the_local_disk(
    modal, flags, trainer, tmp_path
):
    names = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "_CLANKER_DOWNLOADS"]
    seen = tmp_path / "seen"
    trainer.does(
        f"print(*map(os.environ.get, {names}), file=open({str(seen)!r}, 'a'), flush=True)\n"
        "os.makedirs(os.environ['TRITON_CACHE_DIR'] + f'/{os.getpid()}')"
    )
    trainer.end()
    modal.run("smoke", *flags).ok()
    modal.run(*flags).ok()
    smoke, real = (line.split() for line in seen.read_text().splitlines())
    assert smoke[:2] == real[:2]
    assert len(list(modal.root.glob("checkpoints/.cache/A100-80GB-torch-*/triton/*"))) == 2
    assert not real[2].startswith(str(modal.root))
