import shutil
import signal
import socket
import subprocess
import sys

import pytest

from clanker.run_folder.run import RunFolder
from tests.support.commands import (
    OWN_CLOCK,
    ROOT,
    STEP,
    WRITE,
    before_call,
    clanker,
    clean_environment,
    start_ranks,
    wait_for,
)
from tests.support.runs import assert_close_weights, last_step, logged, status, steps_on_disk

ENDLESS = ["--steps", 10**6, "--ckpt-every", 10**6]


def finish(ranks):
    return [rank.wait() for rank in ranks]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_another_gpu_count_continues_the_same_run(train, run, twin, count):
    """The batch of 4 divides by 2, does not by 3, and leaves the fifth rank without a row."""
    clanker(*train, "--stop-at-step", 4).ok()
    for result in finish(start_ranks(count, *train, "--stop-at-step", 14, "--micro-batch", 1)):
        result.ok()
    clanker(*train).ok()
    assert dict(logged(run)) == pytest.approx(dict(logged(twin)), rel=1e-3)
    assert_close_weights(run, twin)


def test_nodes_need_no_shared_disk(train, run, data, twin, tmp_path):
    clanker(*train, "--stop-at-step", 4).ok()
    there = [
        "--data-dir",
        shutil.copytree(data, tmp_path / "copy"),
        "--ckpt-dir",
        tmp_path / "unused",
    ]
    for result in finish(start_ranks(2, lambda rank: [*train, "--val-every", 20, *there * rank])):
        result.ok()
    assert not (tmp_path / "unused").exists()
    assert_close_weights(run, twin)
    alone = clanker("eval", run, "--max-tokens", 8192, "--json").json()
    assert status(run).val_nelbo == pytest.approx(alone["nelbo"], rel=1e-5)


def test_a_signal_to_one_rank_stops_all_at_one_step(train, run):
    hook = before_call(STEP, "if calls == 6: os.kill(os.getpid(), signal.SIGTERM)")
    results = finish(start_ranks(2, *train, *ENDLESS, hooks={1: hook}))
    assert [result.code for result in results] == [143, 0]
    assert steps_on_disk(run) == [6]


def test_a_skewed_clock_stops_all_at_one_step(train, run):
    hooks = {0: OWN_CLOCK, 1: OWN_CLOCK + before_call(STEP, "if calls == 5: spend(20)")}
    for result in finish(start_ranks(2, *train, *ENDLESS, "--hours", 20 / 3600, hooks=hooks)):
        result.ok()
    assert steps_on_disk(run) == [5]


def test_a_slow_writer_stalls_no_rank(train, run, tmp_path):
    gate = tmp_path / "gate"
    hook = before_call(WRITE, f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    ranks = start_ranks(
        2, *train, "--steps", 100, "--stop-at-step", 30, "--ckpt-every", 2, hooks={0: hook}
    )
    ranks[0].until(lambda: last_step(run) == 30)
    gate.touch()
    assert [result.code for result in finish(ranks)] == [0, 0]
    assert steps_on_disk(run) == [2, 30]


def test_a_failing_writer_ends_all_ranks(train, run):
    hook = before_call(WRITE, "raise OSError(5, 'Input/output error')")
    results = finish(start_ranks(2, *train, "--steps", 10**6, "--ckpt-every", 2, hooks={0: hook}))
    assert results[0].code == 1
    assert "could not be saved" in results[0].err
    assert all("Traceback" not in result.err for result in results)


def test_one_ranks_nan_changes_nothing_on_any(train, run):
    clanker(*train, "--stop-at-step", 4).ok()
    before = status(run).weights_sha256
    hook = before_call(STEP, "if calls == 1: args[1].weights[-1] = float('nan')")
    for result in finish(start_ranks(2, *train, "--stop-at-step", 5, hooks={1: hook})):
        result.ok()
    assert (status(run).step, status(run).weights_sha256) == (5, before)


def test_one_rank_running_out_of_memory_changes_nothing(train, run, twin):
    short = "if calls > 10 and len(args[1].tokens) == 64: raise torch.OutOfMemoryError()"
    hook = before_call("clanker.model:Network.forward", short)
    results = finish(start_ranks(2, *train, hooks={1: hook}))
    assert "micro-batch is now 1" in results[1].ok().err
    assert_close_weights(run, twin)


def test_a_refusal_on_rank_zero_ends_all_with_one_message(train, twin, run):
    shutil.copytree(twin, run)
    leader, other = finish(start_ranks(2, *train, "--batch", 6))
    leader.refused("--batch is 6")
    assert other.err == ""


def test_a_dead_rank_ends_the_others(train):
    hook = before_call(STEP, "if calls == 3: os.kill(os.getpid(), signal.SIGKILL)")
    leader, _ = finish(start_ranks(2, *train, *ENDLESS, hooks={1: hook}))
    assert leader.code == 1
    assert "Another rank has ended" in leader.err


@pytest.mark.slow
def test_torchruns_kill_does_not_cut_the_save(train, run, tmp_path):
    """Two nodes through torchrun's own flags. Its patience is a second, and the save takes five."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nfsync = os.fsync\n"
        f"slow = lambda: os.path.exists({str(tmp_path / 'slow')!r})\n"
        "os.fsync = lambda fd: time.sleep(2.5 * slow()) or fsync(fd)\n"
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--shutdown-timeout=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [ROOT / "train.py", *map(str, [*train[1:], *ENDLESS])]
    env = clean_environment() | {"PYTHONPATH": str(tmp_path)}
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={n}", *script], env=env) for n in (0, 1)]
    try:
        wait_for(lambda: last_step(run) > 3, 240)
        (tmp_path / "slow").touch()
        nodes[0].send_signal(signal.SIGTERM)
        nodes[0].wait(60)
        wait_for(lambda: not RunFolder(run).is_locked())
        assert steps_on_disk(run) == [last_step(run)]
    finally:
        for node in nodes:
            node.kill()
