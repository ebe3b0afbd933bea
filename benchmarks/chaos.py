"""Put one run through many SIGKILLs and lost disks, and compare it with an uninterrupted one.

Each life of the trainer is killed at a seeded random moment after it enters a chosen phase. Where
the kill really landed is read from a trace. The mirror is the tests' loopback Hub.
"""

import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.reporting import parser, show
from clanker.storage.run import RunFolder
from tests.support.commands import Command, clanker, twin_flags
from tests.support.hub import Hub
from tests.support.runs import documents, logged, status, write_jsonl

PHASES = ("restore", "step", "save", "upload")
_REPO = "chaos/run"
_STEPS_PER_KILL = 6
_WIPE_EVERY = 10
_SHAPE = ["--d-model", "64", "--d-ff", "256", "--n-layers", "2", "--seq-len", "64"]


def instrument(trace: str, last_step: int) -> None:
    """In the trainer: note each phase's start and end, and idle once `last_step` is done."""
    from clanker.mirror import history, writing
    from clanker.training import assembly, saver, session

    def note(line: str) -> None:
        with Path(trace).open("a") as file:
            file.write(f"{line} {time.time()}\n")

    def watch(owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            if name == "build_engine":
                note(f"resumed {arguments[0].counters.step}")
            while phase == "step" and arguments[0].counters.step >= last_step:
                time.sleep(1)
            note(f"enter {phase}")
            try:
                return original(*arguments, **options)
            finally:
                note(f"leave {phase}")

        setattr(owner, name, watched)

    watch(history.History, "newest_good", "restore")
    watch(assembly, "build_engine", "restore")
    watch(session.Session, "_step", "step")
    watch(saver.Saver, "_write", "save")
    watch(writing, "upload", "upload")


class Chaos:
    def __init__(self, scratch: Path, hub: Hub, kills: int, seed: int, store: str) -> None:
        self.hub, self.kills, self.random = hub, kills, random.Random(seed)
        self.box, self.trace = scratch / "box", scratch / "trace"
        self.run = self.box / "checkpoints/tiny"
        self.steps = _STEPS_PER_KILL * (kills + 1)
        corpus = write_jsonl(scratch / "corpus.jsonl", documents())
        self.command = ["launch", *twin_flags(corpus), *_SHAPE, "--steps", self.steps]
        self.mirror = [
            "--hf-repo",
            _REPO,
            "--hf-store",
            store,
            "--mirror-data",
            "--mirror-minutes",
            0,
        ]
        self.landed: Counter[str] = Counter()
        self.seconds = dict.fromkeys(PHASES, 0.01)  # how long each phase last took
        self.wipes = self.setbacks = 0

    def one_life(self, number: int) -> None:
        on_disk = RunFolder(self.run).newest_good()
        surviving = max([on_disk.step if on_disk else 0, *self.hub.steps(_REPO)])
        phase, entry = self.random.choice(PHASES), 1
        if number % _WIPE_EVERY == _WIPE_EVERY - 1 and not self.hub.steps(_REPO):
            phase, entry = "upload", 2
        elif phase != "upload":
            entry = self.random.randint(1, 2 if phase == "restore" else 3)
        self.trace.write_text("")
        self.box.mkdir(exist_ok=True)
        limit = _STEPS_PER_KILL * (number + 1)
        hook = f"from benchmarks.chaos import instrument; instrument({str(self.trace)!r}, {limit})"
        flags = [*self.command, *self.mirror, "--ckpt-every", 1]
        life = Command(*flags, env=self.hub.env(), cwd=self.box, hook=hook)
        self._await(life, lambda: self.trace.read_text().count(f"enter {phase}") >= entry)
        time.sleep(self.random.random() * self.seconds[phase])
        life.send(signal.SIGKILL)
        if (result := life.wait()).code != -signal.SIGKILL:
            raise SystemExit(f"The trainer ended by itself, with {result.code}:\n{result.err}")
        self._read_trace(surviving)
        if (number + 1) % _WIPE_EVERY == 0 and self.hub.steps(_REPO):
            shutil.rmtree(self.box)
            self.wipes += 1

    def _await(self, life: Command, condition: Callable[[], bool]) -> None:
        """A phase may never come again, such as a save once the life's steps are used up."""
        while not condition() and life.process.is_alive():
            lines = self.trace.read_text()
            idle = time.time() - self.trace.stat().st_mtime
            if (
                "enter step" in lines
                and lines.count("enter") == lines.count("leave")
                and idle > 0.5
            ):
                return
            time.sleep(0.001)

    def _read_trace(self, surviving: int) -> None:
        entered: dict[str, float] = {}
        for word, what, moment in map(str.split, self.trace.read_text().splitlines()):
            if word == "resumed":
                self.setbacks += int(what) < surviving
            elif word == "enter":
                entered[what] = float(moment)
            else:
                self.seconds[what] = float(moment) - entered.pop(what)
        self.landed.update(entered.keys())

    def finish(self) -> dict[str, Any]:
        self.box.mkdir(exist_ok=True)
        clanker(*self.command, *self.mirror, env=self.hub.env(), cwd=self.box).ok()
        clanker(*self.command, "--run", "twin", cwd=self.box).ok()
        twin = self.run.with_name("twin")
        return {
            "kills": self.kills,
            "identical": status(self.run).weights_sha256 == status(twin).weights_sha256,
            "same_losses": logged(self.run) == logged(twin),
            "resumed_below_newest": self.setbacks,
            "wipes": self.wipes,
            "steps": self.steps,
            "landed_in": {phase: self.landed[phase] for phase in PHASES},
        }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--kills", type=int, default=200)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--store", choices=["repo", "bucket"], default="repo")
    asked = options.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        chaos = Chaos(Path(scratch), Hub(scratch), asked.kills, asked.seed, asked.store)
        for number in range(asked.kills):
            chaos.one_life(number)
            print(f"Kill {number + 1}: {dict(chaos.landed)}", file=sys.stderr)
        results = chaos.finish()
    show(results, asked.json)
    covered = asked.kills < 100 or min(results["landed_in"].values()) >= asked.kills // 10
    sound = results["identical"] and results["same_losses"] and not results["resumed_below_newest"]
    sys.exit(0 if sound and covered else 1)


if __name__ == "__main__":
    main()
