"""Running the real command line in real processes.

They are forks of a server that has imported torch, which saves seconds on each. A `hook` is
Python source that runs in the child first: that is how faults are injected.
"""

import contextlib
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import forks
from tests.support.fork_server import environment_without_the_users_settings, start_servers

ROOT = Path(__file__).resolve().parents[2]
SHAPE = ["--size", "tiny", "--d-model", "32", "--n-layers", "1", "--n-heads", "2", "--d-ff", "64"]
SHAPE += ["--seq-len", "32", "--batch", "4"]
QUICK = [*SHAPE, "--val-every", "0", "--device", "cpu"]

# Whether the processes that a command starts are forks too. Those cannot be stopped with SIGSTOP.
fork_children = False
_MAIN = """
import os, signal, sys, time, torch
from pathlib import Path
from clanker.cli.main import main
sys.executable, arguments = {python!r}, sys.argv[1:]
exec({hook!r}, dict(os=os, time=time, signal=signal, torch=torch, Path=Path))
main(arguments=arguments)
"""


def twin_flags(corpus):
    """What makes a launcher train the `twin` run."""
    return [*QUICK, "--source", corpus, "--vocab-size", 300, "--steps", 20]


def clean_environment():
    """Nothing of the user's, and no way to the Hub unless a test gives one."""
    kept = environment_without_the_users_settings()
    return kept | {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *words):
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def json_lines(self):
        return [json.loads(line) for line in self.ok().out.splitlines()]


class Command:
    def __init__(self, *arguments, env=None, cwd=None, hook="", stdin=b""):
        self._scratch = tempfile.TemporaryDirectory()
        Path(self._scratch.name, "in").write_bytes(stdin)
        start_servers()
        afresh = not fork_children or "PYTHONPATH" in (env or {})  # which a fork would not read
        python = sys.executable if afresh else forks.python()
        with contextlib.ExitStack() as stack:
            streams = [
                stack.enter_context(Path(self._scratch.name, name).open(mode)).fileno()
                for name, mode in (("in", "r"), ("out", "w"), ("err", "w"))
            ]
            self.process = forks.Fork(
                "torch",
                _MAIN.format(python=python, hook=hook),
                ["clanker", *map(str, arguments)],
                clean_environment() | (env or {}),
                str(Path(cwd or self._scratch.name).absolute()),
                streams,
            )

    @property
    def out(self):
        return Path(self._scratch.name, "out").read_text()

    @property
    def err(self):
        return Path(self._scratch.name, "err").read_text()

    def send(self, number):
        self.process.send(number)

    def until(self, condition, seconds=120):
        seen = []  # it may hold for a moment only
        wait_for(
            lambda: seen.append(condition()) or seen[-1] or not self.process.is_alive(), seconds
        )
        assert seen[-1] or condition(), self.err
        return self

    def until_said(self, words):
        return self.until(lambda: words in self.err)

    def wait(self, seconds=240):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"It did not end within {seconds} s:\n{self.err}")
        return Result(self.process.exitcode, Path(self._scratch.name, "out").read_text(), self.err)


def clanker(*arguments, **settings):
    return Command(*arguments, **settings).wait()


def start_ranks(count, *arguments, hooks=None, env=None):
    """As torchrun would. `arguments` may be a function of the rank."""
    store = Path(tempfile.mkdtemp(), "store")
    shared = {"WORLD_SIZE": str(count), "_CLANKER_RENDEZVOUS": f"file://{store}", **(env or {})}
    return [
        Command(
            *(arguments[0](rank) if callable(arguments[0]) else arguments),
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            hook=(hooks or {}).get(rank, ""),
        )
        for rank in range(count)
    ]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain."
        time.sleep(0.01)
    return value


def before_call(target, body):
    """A hook that runs `body` before each call of `target`, with its number as `calls`."""
    module, _, name = target.partition(":")
    owner, _, attribute = f"module.{name}".rpartition(".")
    indented = "".join(f"    {line}\n" for line in body.splitlines())
    return (
        f"import importlib\nmodule = importlib.import_module({module!r})\n"
        "def wrap(original, count):\n"
        "  def wrapper(*args, **kwargs):\n"
        f"    count.append(1); calls = len(count)\n{indented}"
        "    return original(*args, **kwargs)\n"
        "  return wrapper\n"
        f"{owner}.{attribute} = wrap({owner}.{attribute}, [])\n"
    )


def gate_at(step, gate):
    """A hook that holds that step back until the file exists."""
    return before_call(
        STEP, f"while calls == {step} and not Path('{gate}').exists(): time.sleep(0.01)"
    )


STEP = "clanker.training.engines.pytorch.engine:TorchEngine.step"
WRITE = "clanker.training.engines.pytorch.state:write_tensors"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
# Saves are written in the background. With this hook none is skipped or cut off by the next step.
WAIT_FOR_SAVES = before_call(
    "clanker.training.session:Session._step", "if args[0].leader: args[0].leader.saver.wait()"
)

EPOCH = 2e9
# With this hook a command starts at EPOCH, and its clocks stand still until a later hook calls
# `spend(seconds)`. How busy the machine is then changes nothing.
OWN_CLOCK = (
    f"import clanker\nclock = [{EPOCH}]\nclanker._STARTED = clock[0]\n"
    "time.time = time.monotonic = lambda: clock[0]\n"
    "import itertools; time.process_time = itertools.count(0, 1e9).__next__  # it is never paused\n"
    "def spend(seconds): clock[0] += seconds\n"
)
